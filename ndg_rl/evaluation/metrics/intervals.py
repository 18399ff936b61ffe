"""Percentile bootstrap 95% confidence intervals.

The resamples depend only on the seed and the row count. Two estimates over the same rows are therefore paired, and
their difference or ratio has the paired interval: `(estimate_mean(a) - estimate_mean(b)).interval`.

A proportion of 0 or 1 is constant across resamples, so it gets the Wilson interval instead.
"""

import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ndg_rl.errors import InputError

RESAMPLE_COUNT = 1000
_Z_SCORE = NormalDist().inv_cdf(0.975)
_MAX_FIXED_POINT = 1e6

IndexArray = NDArray[np.int64]
FloatArray = NDArray[np.float64]


def format_number(value: float, spec: str) -> str:
    """Return `format(value, spec)` without a negative zero, and in scientific notation from a million up.

    A `spec` with a thousands separator is for a count, which keeps all of its digits.
    """
    if abs(value) >= _MAX_FIXED_POINT:
        spec = re.sub(r"(?<!,)\.\d+[f%]$", ".1e", spec)
    text = format(value, spec)
    return format(0.0, spec) if re.fullmatch(r" *-[0.]+%?", text) else text


class Interval(NamedTuple):
    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        value, low, high = (format_number(number, spec) for number in self)
        return f"{value} [{low}, {high}]"


@dataclass(frozen=True, eq=False)
class Estimate:
    """A point estimate of a statistic, and the statistic's value on each bootstrap resample."""

    value: float
    resampled_values: FloatArray

    @property
    def interval(self) -> Interval:
        """The 95% percentile interval, excluding resamples on which the statistic is not finite."""
        finite_values = self.resampled_values[np.isfinite(self.resampled_values)]
        low, high = np.quantile(finite_values, [0.025, 0.975]) if len(finite_values) else (np.nan, np.nan)
        return Interval(self.value, float(low), float(high))

    def __format__(self, spec: str) -> str:
        return format(self.interval, spec)

    def to_json(self) -> dict[str, float | None]:
        """Return the value and the bounds of `interval`, with None for any that is not finite."""
        return {
            name: value if math.isfinite(value) else None for name, value in self.interval._asdict().items()
        }

    def map(self, function: Callable[[FloatArray], FloatArray]) -> Estimate:
        """Return the estimate of an elementwise `function` of the statistic, such as `np.exp`."""
        with np.errstate(all="ignore"):
            return Estimate(float(function(np.array(self.value))), function(self.resampled_values))

    def _apply_operator(self, operand: Estimate | float, operation: Callable[[Any, Any], Any]) -> Estimate:
        value, resampled_values = (
            (operand.value, operand.resampled_values) if isinstance(operand, Estimate) else (operand, operand)
        )
        with np.errstate(all="ignore"):
            return Estimate(
                float(operation(np.float64(self.value), value)),
                operation(self.resampled_values, resampled_values),
            )

    def __sub__(self, operand: Estimate | float) -> Estimate:
        return self._apply_operator(operand, operator.sub)

    def __truediv__(self, operand: Estimate | float) -> Estimate:
        return self._apply_operator(operand, operator.truediv)


Metrics = dict[str, Estimate]


def format_estimate(estimate: Estimate, format_spec: str) -> str:
    """Return the value of `estimate` ± half the width of its interval, or "" if the value is not finite."""
    value, low, high = estimate.interval
    if not math.isfinite(value):
        return ""
    return f"{format_number(value, format_spec).removesuffix('%')} ± {format_number((high - low) / 2, format_spec)}"


def average_estimates(estimates: Sequence[Estimate], weights: Sequence[float] | None = None) -> Estimate:
    """Return the weighted mean of `estimates`, which must be over the same rows."""
    return Estimate(
        float(np.average([estimate.value for estimate in estimates], weights=weights)),
        np.average([estimate.resampled_values for estimate in estimates], axis=0, weights=weights),
    )


def estimate_statistic(
    statistic: Callable[[IndexArray], float],
    row_count: int,
    seed: int = 0,
    remove_bias: bool = False,
    trial_count: int | None = None,
) -> Estimate:
    """Bootstrap `statistic`, a function of row indices below `row_count`.

    A resample repeats rows, which lowers a count of distinct items. `remove_bias` corrects such a bias by shifting
    the resampled values so that their mean is the point estimate, and clips them at 0. `trial_count` is the number
    of rows on which a proportion is defined, if that is less than `row_count`.
    """
    if row_count < 1:
        raise InputError(f"Cannot estimate a statistic of {row_count} rows; expected at least 1 row.")
    resampled_values = np.array([*map(statistic, _draw_resamples(row_count, seed))], np.float64)
    value = float(statistic(np.arange(row_count)))
    if value in (0, 1) and (resampled_values[np.isfinite(resampled_values)] == value).all():
        return Estimate(value, abs(value - _draw_wilson_offsets(trial_count or row_count, seed)))
    if remove_bias:
        resampled_values = (resampled_values + (value - resampled_values.mean())).clip(0)
    return Estimate(value, resampled_values)


def _draw_resamples(row_count: int, seed: int) -> Iterator[IndexArray]:
    """Yield `RESAMPLE_COUNT` arrays of row indices. Short ones are drawn in batches, which amortizes a call's cost."""
    generator, batch_size = np.random.default_rng(seed % 2**64), max(2**16 // row_count, 1)
    for start in range(0, RESAMPLE_COUNT, batch_size):
        yield from generator.integers(row_count, size=(min(batch_size, RESAMPLE_COUNT - start), row_count))


def _draw_wilson_offsets(trial_count: int, seed: int) -> FloatArray:
    """Return Wilson's bound for 0 successes, z² / (n + z²), at shuffled normal quantiles z, and 0 for z < 0."""
    quantile_levels = np.linspace(0, 1, RESAMPLE_COUNT).clip(0.5, 1 - 0.5 / RESAMPLE_COUNT)
    squared_z_scores = np.square([*map(NormalDist().inv_cdf, quantile_levels)])
    return np.random.default_rng(seed % 2**64).permutation(
        squared_z_scores / (trial_count + squared_z_scores)
    )


def estimate_from_sums(statistic: Callable[[FloatArray], Any], columns: ArrayLike, seed: int = 0) -> Estimate:
    """Bootstrap `statistic`, a function of the `[K]` sums of the `[N, K]` array `columns`."""
    column_values = np.asarray(columns, np.float64)
    with np.errstate(all="ignore"):
        return estimate_statistic(
            lambda indices: statistic(np.bincount(indices, minlength=len(column_values)) @ column_values),
            len(column_values),
            seed,
            trial_count=int(column_values.any(-1).sum()),
        )


def estimate_ratio(numerators: ArrayLike, denominators: ArrayLike, seed: int = 0) -> Estimate:
    """Bootstrap Σ `numerators` / Σ `denominators`, such as a loss per token."""
    return estimate_from_sums(
        lambda sums: sums[0] / sums[1], np.stack([numerators, denominators], axis=1), seed
    )


def estimate_mean(values: ArrayLike, seed: int = 0) -> Estimate:
    return estimate_ratio(values, np.ones(np.shape(values)), seed)


def compute_wilson_interval(proportion: float, trial_count: float) -> Interval:
    """Return the 95% score interval of `proportion` (Wilson 1927), which has non-zero width even at 0 and 1."""
    correction = _Z_SCORE**2 / trial_count
    margin = math.sqrt(correction * proportion * (1 - proportion) + correction**2 / 4)
    low, high = ((proportion + correction / 2 + sign * margin) / (1 + correction) for sign in (-1, 1))
    return Interval(proportion, max(low, 0.0), min(high, 1.0))
