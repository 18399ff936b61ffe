"""Compute the tables of docs/benchmark.md.

python -m benchmarks.reference_returns table chitchat runs/reference
python -m benchmarks.reference_returns table twenty_questions runs/reference
python -m benchmarks.reference_returns table deal runs/reference --model models/deal
"""

from collections import Counter
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import tyro

import ndg_rl
from benchmarks.sense import CONSTANT_REPLIES
from ndg_rl.terminal import log_message, print_table

ROOT = Path(__file__).parents[1]
SCRIPTED_POLICIES = {
    "chitchat": ("select_fixed_lines", "echo_keyword"),
    "twenty_questions": ("bisect_things",),
    "booking": ("ignore_user",),
    "deal": ("repeat_demand", "reword_demand"),
    "deal_without_repeats": ("repeat_demand", "reword_demand"),
}
ALGORITHMS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "ppo": {"algorithm": "ppo"},
    "reinforce": {"algorithm": "reinforce"},
    "lookahead": {"algorithm": "lookahead"},
    "paper": {"algorithm": "paper", "mixer_updates": 5, "curriculum_updates": 2},
    "dpo": {"config": [ROOT / "agents" / "dpo.toml"]},
    "best_of_n": {"config": [ROOT / "agents" / "best_of_n.toml"]},
}
CHITCHAT_SETTINGS = {"batch": 64, "validate_every": 100, "validation_dialogues": 32}


def print_returns(
    task: str,
    output_directory: Path,
    /,
    model: str | None = None,
    algorithms: tuple[str, ...] = tuple(ALGORITHMS),
    replies: int = 10_000,
    seed: int = 0,
) -> None:
    """Train or resume each of `algorithms` for `replies` replies in `output_directory`, and benchmark every policy."""
    config, rng = ndg_rl.load_model(model or ndg_rl.load_task(task).model).config, np.random.default_rng(seed)
    policies: dict[str, Any] = {
        "random": lambda observations: rng.integers(
            config.vocab_size, size=(len(observations), config.max_tokens)
        ),
        **{name: f"{ROOT / 'benchmarks' / 'scripts.py'}:{name}" for name in SCRIPTED_POLICIES[task]},
        **{name: name for name in ("supervised@sample", "supervised")},
    }
    if task == "booking":
        policies["rules"] = "rules"
    is_chitchat = task == "chitchat"
    if is_chitchat:
        policies |= {name: name for name in ("supervised@mmi-bidi", "rl")}
    for name in algorithms:
        settings = ALGORITHMS[name] | (CHITCHAT_SETTINGS if is_chitchat else {"task": task, "model": model})
        policies[name] = ndg_rl.train(
            output_directory / f"{task}-{name}-{seed}", replies=replies, seed=seed, resume=True, **settings
        )
    rows = []
    for name, policy in policies.items():
        result = ndg_rl.run_benchmark(policy, task, model=model)
        rows.append((name, f"{result.mean_return:.3f}", "[{:.3f}, {:.3f}]".format(*result.interval)))
        log_message("  ".join(rows[-1]))
    print_table(f"{task}, fingerprint {result.fingerprint}", ("policy", "mean return", "95% interval"), rows)


def search_fixed_replies(pool_size: int = 60, history_count: int = 48) -> None:
    """Print the best fixed reply per turn, among `CONSTANT_REPLIES` and the `rl` agent's `pool_size` most common."""
    transcripts = ndg_rl.envs.simulate("rl", 1000)
    counts = Counter(text for transcript in transcripts for text in transcript.texts)
    candidates = [*CONSTANT_REPLIES, *(text for text, _ in counts.most_common(pool_size))]
    envs = gym.make_vec("DialogSim-v0", history_count)
    envs.reset(seed=0)
    for _ in range(envs.unwrapped.simulator.max_turns // 2):
        best_reply = max(
            candidates, key=lambda text: envs.unwrapped.fork().step([text] * history_count)[1].mean()
        )
        print(f"{envs.step([best_reply] * history_count)[1].mean():.3f} {best_reply!r}")


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"table": print_returns, "search-lines": search_fixed_replies})
