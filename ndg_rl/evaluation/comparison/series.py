"""A run's logged values as series over the number of sampled replies, from which learning curves are drawn."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeGuard

Points = list[tuple[float, float]]


def extract_series(log: Iterable[Mapping[str, Any]]) -> dict[str, Points]:
    """Return the finite values of each column of `log`, as `(cumulative reply count, value)` points."""
    series: dict[str, Points] = {}
    reply_count = 0
    for row in log:
        reply_count += row["replies"] if is_finite_number(row.get("replies")) else 0
        validation_metrics = {f"validation/{key}": value for key, value in get_validation(row).items()}
        for name, value in {**row, **validation_metrics}.items():
            if is_finite_number(value):
                series.setdefault(name, []).append((reply_count, value))
    return series


def get_validation(row: Mapping[str, Any]) -> Mapping[str, Any]:
    return validation if isinstance(validation := row.get("validation"), dict) else {}


def is_finite_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and math.isfinite(value)
