"""Read access to a run directory and its log."""

import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ndg_rl import storage
from ndg_rl.agents.settings import TrainSettings
from ndg_rl.errors import InputError
from ndg_rl.jobs.job import LOG_FILE
from ndg_rl.jobs.snapshot_files import find_snapshot_directories
from ndg_rl.models.pretrained_source import resolve_location, store_location
from ndg_rl.plugins import references_user_code, strip_directories
from ndg_rl.pools import list_partner_sources, map_partner_names
from ndg_rl.settings import parse_settings
from ndg_rl.tables import Table
from ndg_rl.transaction import complete_replacement

_PathConverter = Callable[[str, Path], str]

_PATH_FIELDS = ("model", "init", "data")
PLUGIN_FIELDS = ("reward", "partner", "algorithm", "task")
_METRIC_LABELS = {
    "score": "reward a dialogue",
    "outcome": "outcome, greedy",
    "success": "success, greedy",
    "sampled_reward": "reward a turn, sampling",
    "greedy_reward": "reward a turn, greedy",
    "turns": "turns before a dull or repeated one",
    "distinct_2": "distinct-2 of first replies",
    "commonest_share": "share of the commonest reply",
}


def make_portable(settings: TrainSettings, run_directory: Path) -> TrainSettings:
    """Return `settings` as they are stored in `run_directory`, without machine-specific paths."""
    overrides: dict[str, Any] = {
        name: strip_directories(source) for name in PLUGIN_FIELDS if (source := getattr(settings, name))
    }
    if settings.partner:
        overrides["partner"] = map_partner_names(settings.partner, strip_directories)
    return _convert_paths(
        replace(settings, **overrides), run_directory, storage.to_portable_path, store_location
    )


def _convert_paths(
    settings: TrainSettings, run_directory: Path, convert_path: _PathConverter, convert_policy: _PathConverter
) -> TrainSettings:
    overrides: dict[str, Any] = {
        name: convert_path(path, run_directory) for name in _PATH_FIELDS if (path := getattr(settings, name))
    }
    if settings.partner:
        overrides["partner"] = map_partner_names(
            settings.partner, lambda name: convert_path(name, run_directory)
        )
    if settings.reward:
        # A path in a reward formula refers to a fitted reward.
        overrides["reward"] = re.sub(
            r"(?<![^\s+*])(/|\{run\}/)[^\s+*]+",
            lambda path_match: convert_path(path_match[0], run_directory),
            settings.reward,
        )
    policy_source = (
        settings.policy and f"hf:{convert_policy(settings.policy.removeprefix('hf:'), run_directory)}"
    )
    return replace(settings, **overrides, policy=policy_source)


def _format_metric(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"


class Run(os.PathLike[str]):
    """A run directory. It is path-like, so it can be passed as a path, as in `load_agent(run)`."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory)

    def __fspath__(self) -> str:
        return str(self.directory)

    def __repr__(self) -> str:
        return f"Run({str(self.directory)!r})"

    def to_table(self) -> Table:
        """Return a table of the validation metrics of the initial policy and of the saved agent."""
        if not (validations := self.validations):
            return Table(f"{self.directory} has no validation", ("",), [])
        initial_metrics, best_metrics = validations[0], self.best or validations[-1]
        # Release 0.1.0 never saved the initial policy, and logged a score per turn instead of per dialogue.
        rows = [
            (label, _format_metric(initial_metrics[name]), _format_metric(best_metrics[name]))
            for name, label in _METRIC_LABELS.items()
            if name in initial_metrics and (name != "score" or initial_metrics["kept"])
        ]
        header = ("", "start", f"update {best_metrics['update']}")
        return Table(f"Validation of {self.directory}", header, rows)

    def _repr_html_(self) -> str:
        return self.to_table()._repr_html_()

    @property
    def manifest(self) -> dict[str, Any]:
        """The contents of `run.json`: settings, precision, fingerprints and versions."""
        return storage.read_manifest(self.directory, "run")

    @property
    def settings(self) -> TrainSettings:
        settings = parse_settings(TrainSettings, self.manifest.get("settings"), self.directory / "run.json")
        return _convert_paths(settings, self.directory, storage.resolve_portable_path, resolve_location)

    @property
    def fingerprints(self) -> dict[str, Any]:
        """The non-empty fingerprints of the run's inputs, by input name."""
        fingerprints = self.manifest.get("fingerprints")
        if not isinstance(fingerprints, dict):
            return {}
        return {name: fingerprint for name, fingerprint in fingerprints.items() if fingerprint}

    @property
    def is_trained(self) -> bool:
        """Whether the run has training settings. A directory from `Agent.save` has none."""
        return self.settings.reward is not None

    @property
    def is_finished(self) -> bool:
        """Whether the log ends with a validation at the end of the budget, or there is no log, as after `save`."""
        if not (self.directory / LOG_FILE).exists():
            return True
        rows = list(self.read_log())
        if not rows or "validation" not in rows[-1] or not rows[-1].get("update"):
            return False
        # The time budget is checked after the last row is logged, so allow for the duration of one more update.
        last_seconds, earlier_seconds = (row.get("seconds", 0) for row in (rows[-1], rows[-3:][0]))
        reply_count = sum(row.get("replies") or 0 for row in rows)
        elapsed_seconds = 2 * last_seconds - earlier_seconds
        return self.settings.get_budget_fraction(rows[-1]["update"], reply_count, elapsed_seconds) >= 1

    def get_resume_settings(self) -> TrainSettings:
        """Return the stored settings, with the run's copy of the model and with plugin files reset to defaults.

        A plugin file is executed only if the user passes it again. Otherwise resuming reports a changed setting.
        """
        settings = self.settings
        overrides = {
            name: getattr(TrainSettings, name)
            for name in PLUGIN_FIELDS
            for source in (
                list_partner_sources(settings.partner) if name == "partner" else [getattr(settings, name)]
            )
            if source and (references_user_code(source) or source.startswith("hf:"))
        }
        if (self.directory / "model" / "model.json").is_file():
            overrides["model"] = str(self.directory / "model")
        return replace(settings, **overrides)

    def read_log(self) -> Iterator[dict[str, Any]]:
        """Yield the rows of the log, skipping an incomplete last line."""
        path = self.directory / LOG_FILE
        complete_replacement(self.directory)
        lines = path.read_bytes().split(b"\n")[:-1] if path.is_file() else []
        for line_number, line in enumerate(lines, start=1):
            try:
                yield dict(json.loads(line))
            except (ValueError, TypeError, RecursionError) as error:
                raise InputError(
                    f"{path}, line {line_number} is corrupt: {error}; expected a JSON object."
                ) from error

    @property
    def updates(self) -> list[dict[str, Any]]:
        """The log rows of the updates, in order."""
        return [row for row in self.read_log() if "validation" not in row]

    @property
    def validations(self) -> list[dict[str, Any]]:
        """The metrics of each validation, with its `"update"`. The first validation is of the initial policy."""
        return [
            {"update": row["update"], **row["validation"]} for row in self.read_log() if "validation" in row
        ]

    @property
    def snapshots(self) -> dict[int, Path]:
        """The directories of the snapshots, by ascending update count. `load_agent` opens each."""
        directories = find_snapshot_directories(self.directory)
        return {update: path for update, path in directories.items() if (path / "run.json").is_file()}

    @property
    def best(self) -> dict[str, Any] | None:
        """The validation metrics of the saved agent, or None if no agent was saved."""
        return next((row for row in reversed(self.validations) if row["kept"]), None)
