"""The report's ranking of agents, and their paired differences on each metric."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ndg_rl.evaluation.comparison.results import HUMAN_AGENT, Comparison
from ndg_rl.evaluation.metrics.definitions import Metric, get_metric
from ndg_rl.evaluation.metrics.intervals import Interval
from ndg_rl.evaluation.metrics.rewards import estimate_reward_per_turn
from ndg_rl.evaluation.pages.entries import RunEntry
from ndg_rl.evaluation.pages.glossary import COMPONENT_PREFIX

_MAX_BUDGET_RATIO = 1.5
_DIFFERENCE_LABELS = {
    1: {1: "better", -1: "worse"},
    -1: {1: "worse", -1: "better"},
    0: {1: "higher", -1: "lower"},
}
"""The label of a significant difference, by the metric's direction and then the difference's sign."""


class Difference(NamedTuple):
    interval: Interval
    label: str
    """Either "better" or "worse"; "higher" or "lower" for a metric with no direction; "" if `interval` includes 0."""


class Leaderboard:
    """The rankings and differences in `comparison`. Each of `components` gets a row below the reward's."""

    def __init__(
        self, comparison: Comparison, entries: Sequence[RunEntry], components: Mapping[str, Metric]
    ) -> None:
        self.entries, self.groups = entries, comparison.groups
        self.metrics = {
            name: estimates
            | {
                COMPONENT_PREFIX + component: estimate_reward_per_turn(
                    comparison.transcripts[name], component
                )
                for component in components
                if name in comparison.transcripts
            }
            for name, estimates in comparison.metrics.items()
        }
        self.rows = replace(comparison, metrics=self.metrics).rows
        self.primary_key = comparison.primary_key
        self.definitions: dict[str, Metric] = {}
        keys = [self.primary_key, *comparison.select_columns(), *comparison.select_columns(["all"])]
        for key in dict.fromkeys(keys):
            if not self._is_duplicate_metric(key):
                self.definitions[key] = get_metric(key)
            if key == "reward":
                self.definitions |= {COMPONENT_PREFIX + name: metric for name, metric in components.items()}
        run_names = [entry.name for entry in entries]
        self.recipes = [name for name in self.rows if name in run_names or name in self.groups]
        self.ranking = sorted(self.recipes, key=lambda name: -self.rows[name][self.primary_key].value)
        self.baselines = [name for name in self.rows if name not in (*self.recipes, HUMAN_AGENT)]
        self.best_baseline = self.find_best_agent(self.baselines, self.primary_key)
        name_pairs = [self.ranking[:2]] * (len(self.recipes) > 1) + [[self.ranking[0], self.best_baseline]]
        self.conclusions = [comparison.format_conclusion(pair) for pair in name_pairs]
        """Sentences that compare the two best recipes, if there are several, and the best recipe and baseline."""
        self.best_by_success = [
            self.find_best_agent(agent_names, "success")
            for agent_names in (self.recipes, self.baselines)
            if any(self._is_measured(name, "success") for name in agent_names)
        ]
        """The recipe and the baseline with the highest success rates, if the task measures success."""
        self.overall_ranking = sorted(
            [*self.ranking, *self.baselines], key=lambda name: -self.rows[name][self.primary_key].value
        )

    def _is_measured(self, name: str, key: str) -> bool:
        return key in self.rows[name] and math.isfinite(self.rows[name][key].value)

    def find_best_agent(self, names: Sequence[str], key: str) -> str:
        """Return the first of `names` with the highest value of the metric `key`."""
        return max(
            names, key=lambda name: self.rows[name][key].value if self._is_measured(name, key) else -math.inf
        )

    def _is_duplicate_metric(self, key: str) -> bool:
        """Return whether `key` is a held-out-partner metric that equals its base metric for every agent."""
        base_key = key.removeprefix("stranger_")
        return base_key != key and all(
            base_key in row and np.array_equal(row[key].value, row[base_key].value, equal_nan=True)
            for row in self.metrics.values()
            if key in row
        )

    @property
    def has_held_out_rows(self) -> bool:
        return any(key.startswith("stranger_") for key in self.definitions)

    def compute_difference(self, name: str, baseline_name: str, key: str) -> Difference | None:
        if name == baseline_name or key not in self.rows[name] or key not in self.rows[baseline_name]:
            return None
        interval = (self.rows[name][key] - self.rows[baseline_name][key]).interval
        sign = (interval.low > 0) - (interval.high < 0)
        return Difference(interval, _DIFFERENCE_LABELS[self.definitions[key].direction].get(sign, ""))

    def find_metrics(self, name: str, label: str, baseline_name: str) -> list[str]:
        """Return the metrics on which the difference of `name` from `baseline_name` has `label`, such as "better"."""
        differences = {key: self.compute_difference(name, baseline_name, key) for key in self.definitions}
        return [
            self.definitions[key].label
            for key, difference in differences.items()
            if difference and difference.label == label
        ]

    @property
    def warnings(self) -> list[str]:
        """The caveats on the ranking, such as unequal training budgets or too few seeds."""
        trained_entries, warnings = [entry for entry in self.entries if entry.has_settings], []
        differences = [
            self.compute_difference(name, self.best_baseline, self.primary_key) for name in self.recipes
        ]
        if len(self.recipes) > 1 and not any(
            difference and difference.label == "better" for difference in differences
        ):
            warnings.append(
                f"No run is significantly better than {self.best_baseline} "
                f"by {self.definitions[self.primary_key].label}."
            )
        if self.primary_key == "reward" and len({entry.settings.reward for entry in trained_entries}) > 1:
            warnings.append(
                "The runs were trained on different rewards. "
                "All are evaluated on one reward, which favours the runs that were trained on it."
            )
        reply_counts = [entry.reply_count for entry in trained_entries]
        if (
            len(self.recipes) > 1
            and reply_counts
            and max(reply_counts) > _MAX_BUDGET_RATIO * min(reply_counts)
        ):
            warnings.append(
                f"The runs sampled from {min(reply_counts):,.0f} to {max(reply_counts):,.0f} replies, "
                "so a difference may be due to the training budget."
            )
        if len(self.recipes) > 1 and not set(self.recipes) <= set(self.groups):
            warnings.append(
                "Where a recipe has one seed, its interval excludes the variance between training runs. "
                "Another seed may change the ranking."
            )
        if any(len(run_names) == 2 for run_names in self.groups.values()):
            warnings.append("Two seeds give very wide intervals. A third seed narrows them substantially.")
        return warnings
