"""Measure each throughput and its baseline in one run. The machine should otherwise be idle.

python -m benchmarks.speed                          # the env against plain PyTorch, and start-up
bash benchmarks/peers/install.sh
python -m benchmarks.speed --data data/dailydialog  # and against OpenNMT-py and ParlAI
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch
import tyro

import ndg_rl
from benchmarks import against_peers
from benchmarks.against_peers import ResultRow
from benchmarks.clock import Workload, estimate_max_throughput, measure_throughputs
from benchmarks.simulator import (
    PPO_SETTINGS,
    build_fixed_depth_workload,
    build_plain_ppo_workload,
    build_plain_workload,
    build_single_env_workload,
    build_torchrl_workload,
    build_untrained_model,
    build_update_workload,
    build_vector_env_workload,
    score_question,
)
from ndg_rl.agents.settings import TrainSettings
from ndg_rl.tasks.twenty_questions import TwentyQuestions
from ndg_rl.terminal import log_message, print_table

BenchmarkGroup = Literal["env", "variants", "features", "costs", "peers"]

_ROOT = Path(__file__).parents[1]
_FIRST_STEP_SCRIPT = (
    "import gymnasium, ndg_rl; env = gymnasium.make('DialogSim-v0'); "
    "env.reset(); env.step(env.action_space.sample())"
)
_MEMORY_SCRIPT = """
import resource, ndg_rl
from benchmarks.simulator import build_vector_env_workload
workload = build_vector_env_workload(ndg_rl.load_model(), {})
for _ in range(5): workload()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20)
"""


def compare_workloads(
    baseline: Workload, workloads: dict[str, Workload], seconds: float, baseline_name: str = "plain"
) -> Iterator[ResultRow]:
    baseline_rate, *measured_rates = measure_throughputs(baseline, *workloads.values(), seconds=seconds)
    for (name, workload), rate in zip(workloads.items(), measured_rates, strict=True):
        yield name, rate, baseline_name, baseline_rate, estimate_max_throughput(workload, seconds / 8)


def benchmark_envs(seconds: float) -> Iterator[ResultRow]:
    model = ndg_rl.load_model()
    workloads = {
        "steps, 256 envs, vector env": build_vector_env_workload(model, 256),
        "steps, 256 envs, TorchRLEnv": build_torchrl_workload(model, 256),
        "steps, 256 envs, NextStep autoreset": build_vector_env_workload(model, 256, "NextStep"),
    }
    workloads["steps, 256 envs, in fp32"] = build_vector_env_workload(
        ndg_rl.load_model(precision="fp32"), 256
    )
    yield from compare_workloads(build_plain_workload(model, 256), workloads, seconds)
    # With one env, the matrix products run inside compiled kernels, where they cannot be counted.
    baseline, workloads = (
        build_plain_workload(model, 1),
        {"steps, gym.make": build_single_env_workload(model)},
    )
    yield *next(compare_workloads(baseline, workloads, seconds))[:-1], None
    yield from compare_workloads(
        build_plain_ppo_workload(model),
        {"steps in a whole PPO update": build_update_workload(PPO_SETTINGS)},
        seconds,
    )


def benchmark_variants(seconds: float) -> Iterator[ResultRow]:
    model = ndg_rl.load_model()
    yield from compare_workloads(
        build_plain_workload(model, 16), {"steps, 16 envs": build_vector_env_workload(model, 16)}, seconds
    )
    # The plain baseline is no faster beyond 256 envs, and its logits would need gigabytes of memory.
    plugin_workload = build_vector_env_workload(model, 256, reward={"default": 1, score_question: 1})
    workloads = {
        "steps, 4,096 envs": build_vector_env_workload(model, 4096),
        "steps, with a plain-function plugin": plugin_workload,
    }
    yield from compare_workloads(build_plain_workload(model, 256), workloads, seconds, "plain, 256 envs")
    # In a long dialogue, the bundled model generates short closing turns, which would inflate the rate at turn 50.
    early_workload, late_workload = (
        build_fixed_depth_workload(build_untrained_model(model), 256, turn_count) for turn_count in (2, 50)
    )
    yield from compare_workloads(
        early_workload, {"steps at turn 50": late_workload}, seconds, "ours at turn 2"
    )
    for name, env_count, overrides in (
        (
            "2 layers of 512, 25,000 tokens",
            64,
            {"layers": 2, "hidden_size": 512, "embedding_size": 512, "vocab_size": 25_000},
        ),
        ("speaker-addressee", 256, {"persona": "speaker-addressee"}),
        ("both attentions", 256, {"attention": "both"}),
    ):
        variant_model = build_untrained_model(model, **overrides)
        yield from compare_workloads(
            build_plain_workload(variant_model, env_count),
            {f"steps, {env_count} envs, {name}": build_vector_env_workload(variant_model, env_count)},
            seconds,
        )


def benchmark_features(seconds: float) -> Iterator[ResultRow]:
    model, task = ndg_rl.load_model(), f"{_ROOT / 'examples' / 'topic_task.py'}:Topic"
    workloads = {
        "steps in a task": build_vector_env_workload(model, 256, task=task, max_turns=8),
        "steps in a task, with the default reward too": build_vector_env_workload(
            model, 256, task=task, max_turns=8, reward="outcome + default"
        ),
    }
    yield from compare_workloads(
        build_vector_env_workload(model, 256), workloads, seconds, "ours in chit-chat"
    )
    grpo_settings = TrainSettings(batch=64, learning_rate=1e-5)
    plugin_workload = build_update_workload(
        replace(grpo_settings, algorithm=f"{_ROOT / 'agents' / 'best_of_n.py'}:best_of_n")
    )
    yield from compare_workloads(
        build_update_workload(grpo_settings),
        {"replies in a plugin's update": plugin_workload},
        seconds,
        "our GRPO",
    )

    def build_question_workload(agent: str, env_count: int) -> Workload:
        options = {"task": "twenty_questions", "model": question_model}
        return lambda: sum(
            len(transcript.texts[::2]) for transcript in ndg_rl.envs.simulate(agent, env_count, **options)
        )

    question_model = ndg_rl.load_model(TwentyQuestions.model)
    rollout_workloads = {"questions chosen by rollouts": build_question_workload("supervised@rollouts", 8)}
    yield from compare_workloads(
        build_question_workload("supervised", 256), rollout_workloads, seconds, "ours by sampling"
    )


def _measure_duration(action: Callable[[], object]) -> str:
    start_time = time.perf_counter()
    action()
    return f"{time.perf_counter() - start_time:.2f} s"


def _run_python(*arguments: str) -> str:
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stdout


def measure_costs() -> Iterator[tuple[str, str]]:
    yield "import ndg_rl", _measure_duration(lambda: _run_python("-c", "import ndg_rl"))
    yield "ndg --help", _measure_duration(lambda: _run_python("-m", "ndg_rl", "--help"))
    timing_script = (
        f"import time, torch; start = time.perf_counter(); {_FIRST_STEP_SCRIPT}; "
        "print(time.perf_counter() - start)"
    )
    yield (
        "gym.make and a first step, beyond importing torch",
        f"{float(_run_python('-c', timing_script)):.2f} s",
    )
    for env_count in (256, 4096):
        yield (
            f"peak memory, {env_count:,} envs",
            f"{float(_run_python('-c', _MEMORY_SCRIPT.format(env_count))):.2f} GiB",
        )
    yield "audit, 500 dialogues", _measure_duration(ndg_rl.audit)
    yield (
        "eval of one agent, 1,000 openers, no MMI or judges",
        _measure_duration(lambda: ndg_rl.evaluate("rl", mmi=False, judges=False)),
    )
    with tempfile.TemporaryDirectory() as directory:
        yield (
            "report on one run",
            _measure_duration(lambda: ndg_rl.report(["rl"], Path(directory) / "report.html")),
        )


def main(
    parts: tuple[BenchmarkGroup, ...] = ("env", "variants", "features", "costs", "peers"),
    seconds: float = 5.0,
    data: Path | None = None,
    peers: Path = Path(".venv-peers/bin/python"),
    opennmt_seconds: float = 600,
    parlai_seconds: float = 600,
) -> None:
    """Run the benchmarks in `parts`, measuring each throughput for `seconds`.

    The peer benchmarks require `data`. The peers train for `opennmt_seconds` and `parlai_seconds`.
    """
    # Costs are measured first, because a child process reports its parent's peak memory if that is larger.
    cost_rows = list(measure_costs()) if "costs" in parts else []
    row_generators = {
        "env": benchmark_envs(seconds),
        "variants": benchmark_variants(seconds),
        "features": benchmark_features(seconds),
    }
    if data is not None:
        row_generators["peers"] = against_peers.benchmark_peers(
            data, peers, {"OpenNMT-py": opennmt_seconds, "ParlAI": parlai_seconds}, seconds
        )
    table_rows = []
    for name, rate, baseline_name, baseline_rate, max_rate in (
        row for group in parts for row in row_generators.get(group, ())
    ):
        table_rows.append(
            (
                name,
                f"{rate:,.1f}",
                baseline_name,
                f"{baseline_rate:,.1f}",
                f"{rate / baseline_rate:.1f}x",
                f"{rate / max_rate:.0%}" if max_rate else "",
            )
        )
        log_message("  ".join(table_rows[-1]))
    model = ndg_rl.load_model()
    title = f"Rates a second: {model.device}, {torch.get_num_threads()} threads, {model.precision}"
    print_table(title, ("work", "ours", "against", "its rate", "ratio", "in matrix products"), table_rows)
    if cost_rows:
        print_table("Costs", ("what", "cost"), cost_rows)


if __name__ == "__main__":
    tyro.cli(main)
