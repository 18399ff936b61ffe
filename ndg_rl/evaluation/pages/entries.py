"""The report's view of run directories: their logs, their settings, and their grouping into recipes."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple

from ndg_rl.agents.run import Run
from ndg_rl.agents.settings import TrainSettings
from ndg_rl.errors import InputError
from ndg_rl.evaluation.comparison.agent_sources import assign_agent_names
from ndg_rl.evaluation.comparison.seeds import group_runs_by_recipe, list_run_directories
from ndg_rl.evaluation.comparison.series import extract_series, get_validation, is_finite_number
from ndg_rl.evaluation.metrics.definitions import Metric
from ndg_rl.models.model import BUNDLED_DIRECTORY
from ndg_rl.tasks.contract import ChitChat

# The Okabe-Ito palette, which is safe for color blindness, followed by three more colors.
_COLORS = ("#0072b2", "#e69f00", "#cc79a7", "#009e73", "#d55e00", "#56b4e9", "#6a3d9a", "#8c564b", "#444444")


class RunEntry:
    """The settings, log and warnings of one run in the report."""

    def __init__(self, name: str, source: str) -> None:
        self.name, self.run = name, Run(BUNDLED_DIRECTORY / "agent" if source == "rl" else source)
        # An absolute path with a method suffix cannot be parsed as a decoding method or a plugin file.
        self.agent = f"{source if source == 'rl' else self.run.directory.resolve()}@greedy"
        self.settings = self.run.settings
        self.has_settings = bool(self.run.manifest["settings"])
        """False for a directory that `Agent.save` wrote."""
        self.task = self.settings.task or ChitChat.name
        self.log = [row for row in self.run.read_log() if is_finite_number(row.get("update"))]
        self.series = extract_series(self.log)
        self.components: dict[str, Metric] = {}
        """The components of the run's reward, if the reward could be loaded."""
        self.notes: list[str] = []
        """Caveats that the report shows with the run's results."""
        if self.has_settings and not self.run.is_finished:
            self.notes.append("The run is unfinished: it is still training, or was interrupted.")
        if policy := self.settings.policy:
            self.notes.append(
                f"The policy was initialized from {policy}. The supervised baselines use the env's model."
            )
        self.collapse_message = self._find_logged_collapse()
        """A description of the run's mode collapse, or an empty string."""

    @property
    def reply_count(self) -> float:
        return sum(count for _, count in self.series.get("replies", []))

    def get_max_value(self, column: str) -> float:
        return max((value for _, value in self.series.get(column, [])), default=0)

    @property
    def saved_update(self) -> float | None:
        """The update at which the agent in the run directory was saved."""
        return max((row["update"] for row in self.log if get_validation(row).get("kept")), default=None)

    def _find_logged_collapse(self) -> str:
        """Return a message if the validation at `saved_update`, or else the last one, logged a collapse."""
        validation_rows = [row for row in self.log if get_validation(row) and row["update"]]
        saved_rows = [row for row in validation_rows if row["update"] == self.saved_update]
        for row in [*saved_rows, *validation_rows[-1:]]:
            validation, update = get_validation(row), row["update"]
            if validation.get("collapsed") and is_finite_number(
                fraction := validation.get("commonest_share")
            ):
                reply = validation.get("commonest_reply", "")
                message = format_collapse_message(reply, fraction, f"at update {update:,}")
                return message + " The saved agent is from an earlier update." * (update != self.saved_update)
        return ""


class Recipe(NamedTuple):
    """A group of runs that differ only by their seed."""

    label: str
    color: str
    entries: list[RunEntry]


def format_collapse_message(reply: str, fraction: float, location_text: str) -> str:
    return f"Mode collapse: {location_text}, {fraction:.0%} of the replies were “{reply}”."


def read_entries(sources: Sequence[str | os.PathLike[str]]) -> list[RunEntry]:
    """Return one entry for each distinct run in `sources`. A directory of runs expands to all of them."""
    paths: dict[str, str] = {}
    for source in [os.fspath(path) for path in sources]:
        child_runs = {
            run.name if len(sources) == 1 else str(run): run for run in list_run_directories(source)
        }
        paths |= {name: str(run.resolve()) for name, run in child_runs.items()} or {source: source}
    entries: dict[str, RunEntry] = {}
    for name, path in assign_agent_names(paths).items():
        entry = RunEntry(name, str(path))
        entries.setdefault(entry.agent, entry)
    if not entries:
        raise InputError("`runs` is empty; expected at least one run directory.")
    return list(entries.values())


def group_entries_by_recipe(entries: Sequence[RunEntry]) -> list[Recipe]:
    groups = group_runs_by_recipe({entry.name: entry.agent for entry in entries})
    labels_by_name = {name: label for label, names in groups.items() for name in names}
    entries_by_label: dict[str, list[RunEntry]] = {}
    for entry in entries:
        entries_by_label.setdefault(labels_by_name.get(entry.name, entry.name), []).append(entry)
    return [
        Recipe(label, _COLORS[index % len(_COLORS)], recipe_entries)
        for index, (label, recipe_entries) in enumerate(entries_by_label.items())
    ]


def find_differing_settings(columns: Sequence[Sequence[TrainSettings]]) -> dict[str, list[str]]:
    """Return the values of each setting that differs between `columns`. A column has the seeds of one recipe."""
    flat_columns = [[_flatten_settings(settings) for settings in column] for column in columns]
    rows = {
        name: [
            ", ".join(dict.fromkeys(fields.get(name, "not set") for fields in column))
            for column in flat_columns
        ]
        for name in dict.fromkeys(name for column in flat_columns for fields in column for name in fields)
    }
    return {name: values for name, values in rows.items() if len(set(values)) > 1}


def _flatten_settings(settings: TrainSettings) -> dict[str, str]:
    fields = asdict(settings)
    fields |= {f"options {name}": value for name, value in fields.pop("options").items()}
    return {name: str(value) for name, value in fields.items() if value not in (None, ())}
