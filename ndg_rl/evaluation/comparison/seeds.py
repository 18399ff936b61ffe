"""Grouping of runs that differ only by seed into a recipe, whose interval includes the between-seed variance."""

import os
import re
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ndg_rl.agents.run import Run
from ndg_rl.decoding.settings import split_method_suffix
from ndg_rl.evaluation.metrics.intervals import RESAMPLE_COUNT, Estimate, Metrics, average_estimates
from ndg_rl.jobs.destination import is_staging_directory
from ndg_rl.models.model import is_run
from ndg_rl.words import find_common_prefix

# `model` and `data` are paths, so they are compared by the fingerprints of their contents instead.
_IGNORED_SETTINGS = ("seed", "model", "data", "checkpoint_seconds")


def find_run(source: object) -> Run | None:
    """Return the run that the agent spec `source` refers to, or None if it does not refer to a run directory."""
    directory = (
        split_method_suffix(os.fspath(source), {})[0] if isinstance(source, str | os.PathLike) else None
    )
    return Run(directory) if directory and is_run(directory) else None


def list_run_directories(source: object) -> list[Path]:
    """Return the run directories directly inside `source`, such as a sweep's, excluding staging directories.

    The list is empty if `source` is itself a run, or is not a directory.
    """
    if not isinstance(source, str | os.PathLike) or not os.path.isdir(source) or is_run(source):  # noqa: PTH112
        return []
    return sorted(path for path in Path(source).iterdir() if is_run(path) and not is_staging_directory(path))


def get_exclusion_reason(run: Run) -> str | None:
    """Return why `run` cannot count as a seed of its recipe, or None if it can."""
    if is_staging_directory(run.directory):
        return "staging"
    return None if run.is_finished else "unfinished"


def group_runs_by_recipe(sources: Mapping[str, Any]) -> dict[str, list[str]]:
    """Map a label to the agent names of each recipe that has more than one seed in `sources`."""
    names_by_recipe: dict[str, dict[int, str]] = defaultdict(dict)
    for name, source in sources.items():
        if (run := find_run(source)) and run.manifest.get("settings") and not get_exclusion_reason(run):
            settings = {
                key: value for key, value in asdict(run.settings).items() if key not in _IGNORED_SETTINGS
            }
            input_fingerprints = (run.fingerprints, run.manifest.get("inputs") or None)
            recipe_key = repr((settings, input_fingerprints, split_method_suffix(os.fspath(source), {})[1]))
            names_by_recipe[recipe_key].setdefault(run.settings.seed, name)
    groups: dict[str, list[str]] = {}
    for names in (
        [*names_by_seed.values()] for names_by_seed in names_by_recipe.values() if len(names_by_seed) > 1
    ):
        stem = re.sub(r"[-_/. ]*(seed)?[-_= ]*\d*$", "", find_common_prefix(names), count=1)
        label = f"{stem or names[0]} ({len(names)} seeds)"
        groups[label + "'" * (label in groups)] = names
    return groups


def pool_seed_estimates(estimates: Sequence[Estimate], label: str) -> Estimate:
    """Return the mean of n per-seed `estimates`. Each resample adds t_{n−1} s / √n, for their standard deviation s.

    With few seeds, Student's t is wide: three seeds give ± 2.5 s. `label` seeds the t samples, so that those of
    two recipes are independent.
    """
    values, generator = (
        [estimate.value for estimate in estimates],
        np.random.default_rng(zlib.crc32(ascii(label).encode())),
    )
    quantiles = np.sort(generator.standard_t(len(values) - 1, 50 * RESAMPLE_COUNT))[25::50]
    seed_noise = generator.permutation(quantiles) * np.std(values, ddof=1) / len(values) ** 0.5
    mean = average_estimates(estimates)
    return Estimate(mean.value, mean.resampled_values + seed_noise)


def pool_seed_rows(metrics: Mapping[str, Metrics], groups: Mapping[str, Sequence[str]]) -> dict[str, Metrics]:
    """Return `metrics`, with the rows that each of `groups` names pooled into one row under the group's label."""
    rows, labels_by_name = {}, {name: label for label, names in groups.items() for name in names}
    for name, estimates in metrics.items():
        if (label := labels_by_name.get(name)) is None:
            rows[name] = estimates
        elif label not in rows:
            seed_rows = [metrics[run_name] for run_name in groups[label]]
            keys = [key for key in estimates if all(key in row for row in seed_rows)]
            rows[label] = {key: pool_seed_estimates([row[key] for row in seed_rows], label) for key in keys}
    return rows
