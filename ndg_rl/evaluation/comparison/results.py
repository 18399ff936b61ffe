"""The result of `evaluate`, and its conversion to tables, JSON and files."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ndg_rl import storage
from ndg_rl.agents.run import Run
from ndg_rl.envs.transcripts import Transcript
from ndg_rl.errors import make_unknown_name_error
from ndg_rl.evaluation.comparison.conditions import Conditions
from ndg_rl.evaluation.comparison.cross_play import CrossPlay
from ndg_rl.evaluation.comparison.exports import FIGURE_SUFFIXES, check_exports, save_learning_curves
from ndg_rl.evaluation.comparison.seeds import pool_seed_rows
from ndg_rl.evaluation.metrics.definitions import BEST_RESPONSE_METRICS, get_metric
from ndg_rl.evaluation.metrics.intervals import Estimate, format_estimate
from ndg_rl.tables import Table

REFERENCE_AGENT = "supervised greedy"
HUMAN_AGENT = "people"

_DEFAULT_CHAT_COLUMNS = ("sense", "turns", "reward", "distinct_2", "commonest")
_DEFAULT_TASK_COLUMNS = ("outcome", "success", "stranger_outcome", "length", "drift")


@dataclass(frozen=True, repr=False)
class Comparison:
    metrics: dict[str, dict[str, Estimate]]
    """The available metrics of each agent, by agent name and metric key."""
    transcripts: dict[str, list[Transcript]]
    """Each agent's dialogues, from the same openers and scenarios."""
    held_out_partner: str
    reward_partner: str = "self"
    """The partner in the dialogues on which the reward was measured."""
    groups: dict[str, list[str]] = field(default_factory=dict)
    """The agent names of each recipe that has several seeds, by recipe label."""
    runs: dict[str, Run] = field(default_factory=dict)
    """The training run of each agent that has one."""
    best_success: float | None = None
    """The maximum achievable success rate, if the task defines it."""
    conditions: Conditions | None = None
    """The reward, turn limit and data that the dialogues were generated with."""
    cross_play: CrossPlay | None = None
    """The metrics against each partner, if there are several."""
    best_response_transcripts: dict[str, list[Transcript]] = field(default_factory=dict)
    """The dialogues of each agent's best response, which is side 0, with that agent."""

    @functools.cached_property
    def rows(self) -> dict[str, dict[str, Estimate]]:
        """`metrics`, with the seeds of each of `groups` pooled into one row."""
        return pool_seed_rows(self.metrics, self.groups)

    def select_columns(self, names: Sequence[str] = ()) -> list[str]:
        """Return the metric keys `names`: all keys if it contains "all", or the default keys if it is empty."""
        available_keys = list(dict.fromkeys(key for estimates in self.metrics.values() for key in estimates))
        for name in set(names) - {*available_keys, "all"}:
            raise make_unknown_name_error("column", name, available_keys)
        default_keys = _DEFAULT_TASK_COLUMNS if "outcome" in available_keys else _DEFAULT_CHAT_COLUMNS
        if "all" in names:
            return available_keys
        return list(names) or [key for key in default_keys if key in available_keys]

    def table(self, columns: Sequence[str] = ()) -> Table:
        """Return a table of `columns`, in which each cell is a value ± half the width of its 95% interval."""
        keys = self.select_columns(columns)
        rows = [
            [name, *(format_estimate(row[key], get_metric(key).format) if key in row else "" for key in keys)]
            for name, row in self.rows.items()
        ]
        return Table("", ["", *(get_metric(key).label for key in keys)], rows)

    def build_partner_tables(self, columns: Sequence[str] = ()) -> list[Table]:
        """Return the cross-play matrices of `columns` and the best responses' table, if they were computed."""
        cross_play = self.cross_play
        tables = [*map(cross_play.build_table, cross_play.select_keys(columns))] if cross_play else []
        if keys := [key for key in self.select_columns(["all"]) if key in BEST_RESPONSE_METRICS]:
            table = self.table(keys)
            tables.append(replace(table, rows=[row for row in table.rows if any(row[1:])]))
        return tables

    @property
    def primary_key(self) -> str:
        """The key of the metric by which agents are ranked."""
        return next(key for key in self.select_columns() if key != "turns")

    def format_conclusion(self, names: Sequence[str] = ()) -> str:
        """Return a sentence on the paired difference between the two best of `names`, or of all agents."""
        metric = get_metric(self.primary_key)
        estimates = {
            name: self.rows[name][self.primary_key] for name in names or self.rows if name != HUMAN_AGENT
        }
        best_name, second_name = sorted(estimates, key=lambda name: -estimates[name].value)[:2]
        difference = estimates[best_name] - estimates[second_name]
        conclusion = (
            f"{best_name} outperforms {second_name}"
            if difference.interval.low > 0
            else f"{best_name} and {second_name} do not differ significantly"
        )
        return f"By {metric.label}, {conclusion}: the paired difference is {difference:+{metric.format}}."

    def export(
        self, path: str | os.PathLike[str], columns: Sequence[str] = (), overwrite: bool = False
    ) -> None:
        """Write `path`: the tables as .tex or .md, all values as .csv, or the learning curves as .pdf or .svg."""
        export_comparison(self, path, columns, overwrite)

    def __repr__(self) -> str:
        return "\n".join(map(repr, [self.table(), *self.build_partner_tables()]))

    def _repr_html_(self) -> str:
        return "".join(table._repr_html_() for table in [self.table(), *self.build_partner_tables()])

    def to_json(self, dialogue_count: int = 5) -> dict[str, Any]:
        """Return the metrics, and each agent's first `dialogue_count` dialogues.

        Each metric has its 95% interval and its paired difference from `REFERENCE_AGENT`.
        """
        reference_metrics = self.metrics[REFERENCE_AGENT]

        def serialize_row(row: dict[str, Estimate]) -> dict[str, Any]:
            return {
                key: estimate.to_json()
                | (
                    {"difference": (estimate - reference_metrics[key]).to_json()}
                    if key in reference_metrics
                    else {}
                )
                for key, estimate in row.items()
            }

        def serialize_dialogues(transcripts_by_name: dict[str, list[Transcript]]) -> dict[str, Any]:
            return {
                name: [transcript.to_json() for transcript in transcripts[:dialogue_count]]
                for name, transcripts in transcripts_by_name.items()
            }

        return {
            "openers": len(self.transcripts[REFERENCE_AGENT]),
            "conditions": self.conditions and asdict(self.conditions),
            "stranger": self.held_out_partner,
            "reward_partner": self.reward_partner,
            "best_success": self.best_success,
            "agents": {name: serialize_row(row) for name, row in self.metrics.items()},
            "groups": {
                label: {"runs": names, "metrics": serialize_row(self.rows[label])}
                for label, names in self.groups.items()
            },
            "dialogues": serialize_dialogues(self.transcripts),
            "cross_play": self.cross_play and self.cross_play.to_json(),
            "best_response_dialogues": serialize_dialogues(self.best_response_transcripts),
        }


def export_comparison(
    comparison: Comparison,
    output_path: str | os.PathLike[str],
    columns: Sequence[str],
    overwrite: bool,
    before_replace: Callable[[Path], None] | None = None,
) -> None:
    """Write `comparison` to `output_path`, in the format of its suffix.

    `before_replace` is called with the complete temporary file, before it is renamed to `output_path`.
    """
    check_exports([output_path], overwrite)
    suffix = Path(output_path).suffix.lower()
    with storage.open_output_path(Path(output_path), overwrite) as temporary_path:
        if suffix in FIGURE_SUFFIXES:
            grouped_names = {name for names in comparison.groups.values() for name in names}
            groups = comparison.groups | {
                name: [name] for name in comparison.runs if name not in grouped_names
            }
            save_learning_curves(
                {label: [comparison.runs[name] for name in names] for label, names in groups.items()},
                temporary_path,
                suffix,
            )
        elif suffix == ".csv":
            temporary_path.write_text(
                _build_numeric_table(comparison, columns or ["all"]).to_csv(), encoding="utf-8"
            )
        else:
            tables = [comparison.table(columns), *comparison.build_partner_tables(columns)]
            render_table = Table.to_latex if suffix == ".tex" else Table.to_markdown
            temporary_path.write_text("\n".join(map(render_table, tables)), encoding="utf-8")
        if before_replace and temporary_path.is_file():
            before_replace(temporary_path)


def _build_numeric_table(comparison: Comparison, columns: Sequence[str]) -> Table:
    """Return the values and bounds of `columns`, with a row for each group and for each agent, seeds included."""
    keys, estimates = comparison.select_columns(columns), comparison.rows | comparison.metrics
    if comparison.cross_play:
        partner_estimates = comparison.cross_play.get_estimates(columns)
        keys += dict.fromkeys(key for row in partner_estimates.values() for key in row)
        estimates = {name: row | partner_estimates.get(name, {}) for name, row in estimates.items()}
    rows = [
        [
            name,
            len(comparison.groups.get(name, [name])),
            *(value for key in keys for value in (row[key].interval if key in row else [None] * 3)),
        ]
        for name, row in estimates.items()
    ]
    return Table(
        "", ["agent", "seeds", *(key + suffix for key in keys for suffix in ("", "_low", "_high"))], rows
    )
