"""The arithmetic of Deal or No Deal: shares, valuations, briefs and Pareto optimality."""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

Share = tuple[int, ...]

ITEM_NAMES = ("book", "hat", "ball")
MAX_ITEM_COUNT = 4
TOTAL_VALUE = 10
SELECTION_TOKEN = "<selection>"
NO_DEAL_TOKEN = "<no_deal>"


def format_brief(counts: Sequence[int], values: Sequence[int]) -> str:
    rows = zip(counts, ITEM_NAMES, values, strict=True)
    return ", ".join(f"{count} {item}{'s' * (count > 1)} worth {value}" for count, item, value in rows)


def parse_brief(brief: str) -> tuple[Share, Share]:
    """Return the counts and the values that `format_brief` wrote."""
    numbers = tuple(map(int, re.findall(r"\d+", brief)))
    return numbers[::2], numbers[1::2]


def enumerate_shares(counts: Sequence[int]) -> list[Share]:
    return [*itertools.product(*(range(count + 1) for count in counts))]


def compute_share_value(share: Sequence[int], values: Sequence[int]) -> int:
    return sum(count * value for count, value in zip(share, values, strict=True))


def compute_complement(counts: Sequence[int], share: Sequence[int]) -> Share:
    return tuple(count - share_count for count, share_count in zip(counts, share, strict=True))


@functools.cache
def enumerate_valuations(counts: Share) -> list[Share]:
    all_valuations = itertools.product(range(TOTAL_VALUE + 1), repeat=3)
    return [values for values in all_valuations if compute_share_value(counts, values) == TOTAL_VALUE]


@functools.cache
def enumerate_opponent_valuations(counts: Share, side_values: Share) -> list[Share]:
    """Return the valuations that the other side can have, given `side_values`.

    Every item must have a nonzero value for at least one side, and at least one item for both sides.
    """
    return [
        opponent_values
        for opponent_values in enumerate_valuations(counts)
        if all(
            value or opponent_value
            for value, opponent_value in zip(side_values, opponent_values, strict=True)
        )
        and any(
            value and opponent_value
            for value, opponent_value in zip(side_values, opponent_values, strict=True)
        )
    ]


def parse_share(move: str) -> Share | None:
    return tuple(map(int, move.split())) or None


def is_pareto_optimal(scenario: dict[str, Any], points: Sequence[float]) -> bool:
    """Return whether no division in `scenario` gives one side more than its `points` and the other no less."""
    counts, (first_values, second_values) = scenario["counts"], scenario["values"]
    alternative_points = (
        (
            compute_share_value(share, first_values),
            compute_share_value(compute_complement(counts, share), second_values),
        )
        for share in enumerate_shares(counts)
    )
    return not any(
        first_points >= points[0]
        and second_points >= points[1]
        and first_points + second_points > sum(points)
        for first_points, second_points in alternative_points
    )
