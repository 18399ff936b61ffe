"""Measure the results of Li's talk and papers. docs/papers.md describes the data and each row.

    python -m benchmarks.papers data --out runs/papers
    python -m benchmarks.papers data --out runs/papers --rows friends context --seeds 0 --device cuda

Run a command again to resume it, or to tally the sheets that it wrote.
"""

import functools
from collections.abc import Callable

import tyro

from benchmarks.papers import consistency, facts, from_scratch, mmi, perplexity, reinforcement
from benchmarks.papers.study import Study
from ndg_rl import InputError, storage
from ndg_rl.errors import make_unknown_name_error

EXPERIMENTS: dict[str, Callable[[Study], None]] = {
    "consistency": consistency.measure_consistency,
    "facts": facts.measure_facts,
    "mmi": mmi.measure_mmi,
    "backward": mmi.measure_backward_model,
    "friends": perplexity.measure_friends,
    "chitchat": perplexity.measure_chitchat,
    "context": perplexity.measure_context,
    "paper": functools.partial(reinforcement.measure_recipe, recipe="paper"),
    "lookahead": functools.partial(reinforcement.measure_recipe, recipe="lookahead"),
    "friends-scratch": from_scratch.measure_friends,
    "context-scratch": from_scratch.measure_context,
}


def run_experiments(
    study: tyro.conf.OmitArgPrefixes[Study], rows: tuple[str, ...] = tuple(EXPERIMENTS)
) -> None:
    """Print the tables of the experiments that `rows` names."""
    for name in set(rows) - EXPERIMENTS.keys():
        raise make_unknown_name_error("row", name, EXPERIMENTS)
    if study.overrides and len(rows) > 1:
        raise InputError(f"--overrides applies to one row; got --rows {' '.join(rows)}.")
    with storage.lock_directory(study.out):
        for name in rows:
            EXPERIMENTS[name](study)


if __name__ == "__main__":
    try:
        tyro.cli(run_experiments)
    except InputError as error:
        raise SystemExit(str(error)) from None
