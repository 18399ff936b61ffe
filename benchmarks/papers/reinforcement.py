"""The paper's RL recipe and the talk's look-ahead, against the supervised model. All agents decode greedily."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ndg_rl
from benchmarks.papers.sheets import measure_sense, sample_sheet_exchanges
from benchmarks.papers.study import Study, format_seed_mean, load_or_compute
from ndg_rl import load_agent, load_model
from ndg_rl.corpus import read_split, sample_items
from ndg_rl.envs.transcripts import simulate
from ndg_rl.evaluation.metrics.intervals import Metrics, average_estimates, estimate_mean
from ndg_rl.evaluation.metrics.text import compute_text_metrics
from ndg_rl.rewards.dull_replies import DullReplies
from ndg_rl.settings import read_toml
from ndg_rl.terminal import print_table

RECIPE_DIRECTORY = Path(__file__).parents[2] / "agents"
RECIPE_OVERRIDES: dict[str, dict[str, Any]] = {
    "paper": {"replies": 30_000},
    # agents/lookahead.toml adds `default` to the talk's reward. This row measures the method without it.
    "lookahead": {
        "replies": 20_000,
        "reward": "mmi * informativeness * alive",
        "kl_weight": 0.001,
        "learning_rate": 0.0015,
        "validation_dialogues": 64,
    },
}
MAX_TURNS = 8
METRIC_FORMATS = {"turns": ".2f", "distinct_2": ".3f", "commonest": ".1%", "loops": ".0%", "words": ".1f"}


def train_agent(study: Study, recipe: str, seed: int) -> Path:
    """Train on the Self-dialogue corpus with `agents/<recipe>.toml`, unless `study.out` has that run."""
    recipe_settings = read_toml(RECIPE_DIRECTORY / f"{recipe}.toml") | RECIPE_OVERRIDES[recipe]
    settings = study.apply_overrides(recipe_settings) | {"seed": seed}
    directory, data = study.get_path(recipe, settings), str(study.data / "bundled" / "self_dialogue")

    def run_training() -> dict[str, Any]:
        ndg_rl.train(directory, resume=True, device=study.device, model=study.model, data=data, **settings)
        return settings

    load_or_compute(directory.with_suffix(".json"), run_training)
    return directory


def generate_dialogues(study: Study, source: str | Path, openers: Sequence[str]) -> dict[str, Any]:
    """Return the self-play dialogues of the agent `source` from `openers`, and its replies for the sense sheet."""
    histories = [[message] for message, _ in sample_sheet_exchanges(study)]

    def run_agent() -> dict[str, Any]:
        agent = load_agent(source, model=study.model, device=study.device, decode="greedy")
        # The reward does not affect the dialogues, and this one is the cheapest.
        transcripts = simulate(agent, openers=openers, reward="question", max_turns=MAX_TURNS)
        return {
            "openers": [transcript.opener for transcript in transcripts],
            "dialogues": [transcript.texts for transcript in transcripts],
            "turn_counts": [transcript.lasted for transcript in transcripts],
            "sheet_replies": agent.reply(histories),
        }

    path = study.get_path(f"dialogues-{Path(source).name}", [openers, histories])
    return load_or_compute(path.with_suffix(".json"), run_agent)


def measure_recipe(study: Study, recipe: str) -> None:
    dialogues = sample_items(
        read_split(study.data / "bundled" / "self_dialogue", study.split), study.message_count
    )
    openers = [dialogue[0].text for dialogue in dialogues]
    sources = {"supervised": "supervised"} | {
        f"{recipe}, seed {seed}": train_agent(study, recipe, seed) for seed in study.seeds
    }
    results = {name: generate_dialogues(study, source, openers) for name, source in sources.items()}
    dull_replies = DullReplies(load_model(study.model, study.device))
    metrics: list[Metrics] = [
        compute_text_metrics(result["openers"], result["dialogues"], dull_replies)
        | {"turns": estimate_mean(result["turn_counts"])}
        for result in results.values()
    ]
    baseline, *seed_metrics = metrics
    rows = [
        (
            key,
            format(baseline[key], format_spec),
            format(average_estimates([values[key] for values in seed_metrics]), format_spec),
            format_seed_mean([values[key] / baseline[key] for values in seed_metrics], ".2f"),
        )
        for key, format_spec in METRIC_FORMATS.items()
    ]
    print_table(f"Self-play from {len(openers):,} openers", ("metric", "supervised", recipe, "ratio"), rows)
    measure_sense(study, recipe, {name: result["sheet_replies"] for name, result in results.items()})
