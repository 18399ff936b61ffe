"""The cross-play matrix: each agent's metrics against each of several partners."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ndg_rl.evaluation.comparison.seeds import pool_seed_rows
from ndg_rl.evaluation.metrics.definitions import get_metric
from ndg_rl.evaluation.metrics.intervals import Estimate, Metrics, average_estimates, format_estimate
from ndg_rl.tables import Table

COPY_PARTNER = "self"
"""The partner that stands for a copy of the evaluated agent, with the same decoding."""


class CrossPlayRow(NamedTuple):
    """One agent's values of one metric."""

    cells: dict[str, Estimate]
    """The value against each partner. It is NaN if no dialogue defines the metric."""
    mean: Estimate
    worst_partner: str | None
    """The partner against which the value is worst, or None if the metric has no direction."""


@dataclass(frozen=True, repr=False)
class CrossPlay:
    metrics: dict[str, dict[str, Metrics]]
    """The estimates by agent name, partner name and metric key. All cells start from the same random keys."""
    partner_weights: dict[str, float]
    """The weight of each partner in an agent's mean."""
    groups: Mapping[str, Sequence[str]]
    """The agent names of each recipe that has several seeds, by recipe label."""

    def select_keys(self, columns: Sequence[str] = ()) -> list[str]:
        """Return the metric keys among `columns` that every cell has. The default is the main metrics."""
        cells = [cell for row in self.metrics.values() for cell in row.values()]
        available_keys = [key for key in cells[0] if all(key in cell for cell in cells)]
        if keys := [key for key in available_keys if key in columns or "all" in columns]:
            return keys
        if "outcome" not in available_keys:
            return ["reward"]
        is_success_redundant = all(cell["success"].value == cell["outcome"].value for cell in cells)
        return ["outcome"] if is_success_redundant else ["outcome", "success"]

    def compute_rows(self, key: str, include_seeds: bool = False) -> dict[str, CrossPlayRow]:
        """Return the matrix of the metric `key`. Seeds are pooled; `include_seeds` appends their own rows."""
        direction, weights = get_metric(key).direction, [*self.partner_weights.values()]
        cells_by_agent = {
            name: {partner: row[partner][key] for partner in self.partner_weights}
            for name, row in self.metrics.items()
        }
        # Each seed's mean is computed before pooling, so that its interval has the variance of those means.
        seed_means = {
            name: {"mean": average_estimates([*cells.values()], weights)}
            for name, cells in cells_by_agent.items()
        }
        means = seed_means | pool_seed_rows(seed_means, self.groups)
        rows = pool_seed_rows(cells_by_agent, self.groups) | (cells_by_agent if include_seeds else {})

        def find_worst_partner(cells: Metrics) -> str | None:
            values = np.array([direction * estimate.value for estimate in cells.values()])
            return [*cells][np.nanargmin(values)] if direction and not np.isnan(values).all() else None

        return {
            name: CrossPlayRow(cells, means[name]["mean"], find_worst_partner(cells))
            for name, cells in rows.items()
        }

    def build_table(self, key: str) -> Table:
        """Return the matrix of the metric `key`, with one row per agent and one column per partner."""
        metric, rows = get_metric(key), []
        for name, (cells, mean, worst_partner) in self.compute_rows(key).items():
            rows.append([name, *(format_estimate(cell, metric.format) for cell in (*cells.values(), mean))])
            if metric.direction:
                worst_case = (
                    worst_partner and f"{cells[worst_partner].value:{metric.format}} ({worst_partner})"
                )
                rows[-1].append(worst_case or "")
        header = [f"{metric.label} against", *self.partner_weights, "mean"]
        return Table("", header + ["worst case"] * bool(metric.direction), rows)

    def get_estimates(self, columns: Sequence[str] = ()) -> dict[str, Metrics]:
        """Return the cells, mean and worst case of `columns` under flat keys, for each group and each agent."""
        estimates: dict[str, Metrics] = {}
        for key in self.select_keys(columns):
            for name, (cells, mean, worst_partner) in self.compute_rows(key, include_seeds=True).items():
                row = estimates.setdefault(name, {})
                row |= {f"{key}[{partner}]": estimate for partner, estimate in cells.items()}
                row |= {f"mean_{key}": mean} | (
                    {f"worst_{key}": cells[worst_partner]} if worst_partner else {}
                )
        return estimates

    def to_json(self) -> dict[str, Any]:
        """Return the partners' weights, and the matrix of every metric with a row for each group and each agent."""
        return {
            "partners": self.partner_weights,
            "metrics": {
                key: {
                    name: {
                        "partners": {partner: estimate.to_json() for partner, estimate in cells.items()},
                        "mean": mean.to_json(),
                        "worst_case": worst_partner
                        and {"partner": worst_partner, **cells[worst_partner].to_json()},
                    }
                    for name, (cells, mean, worst_partner) in self.compute_rows(
                        key, include_seeds=True
                    ).items()
                }
                for key in self.select_keys(["all"])
            },
        }

    def __repr__(self) -> str:
        return "\n".join(repr(self.build_table(key)) for key in self.select_keys())
