"""Sort the rows of a dialogue by turn number or timestamp."""

import contextlib
import re
from datetime import UTC, datetime

from ndg_rl.corpus.source import Source

# Matches a date such as 01/02/03, whose first number may be any of `_LEADING_DATE_FIELDS`.
_SHORT_DATE = re.compile(r"(?<![\d:./-])(\d\d?)([./-])\d\d?\2\d")
_LEADING_DATE_FIELDS = ("month", "day", "year")
_SENTINEL_DATE = datetime(4, 1, 1)
_SECONDS_PER_DAY = 86_400


def sort_chronologically(timestamps: list[str], source: Source, line_number: int) -> list[int]:
    """Return the row indices sorted by `timestamps`, oldest first, for the dialogue at `line_number`.

    Every date format that parses all `timestamps` is tried. If the formats disagree, return the file order or its
    reverse when one of them gives that order, and otherwise raise `InputError`. Unparseable timestamps keep the
    file order, unless `order_column` is set.
    """
    candidate_orders = []
    for leading_field in _LEADING_DATE_FIELDS:
        with contextlib.suppress(ValueError, ArithmeticError):
            candidate_orders.append(
                _argsort_keys([_parse_sort_key(timestamp, leading_field) for timestamp in timestamps])
            )
    if candidate_orders and candidate_orders.count(candidate_orders[0]) == len(candidate_orders):
        return candidate_orders[0]
    file_order = [*range(len(timestamps))]
    for row_order, description in (
        (file_order, "the file's order"),
        (file_order[::-1], "the reverse of the file's order"),
    ):
        if row_order in candidate_orders or not (candidate_orders or source.settings.order_column):
            source.summary.add_note(
                f"Rows with ambiguous timestamps use {description}. Check that it is oldest first."
            )
            return row_order
    raise source.make_error(
        line_number,
        f"timestamps such as {timestamps[0][:40]!r} make the row order ambiguous. "
        'Format them as 2024-12-31 23:59, or keep the file order with --order-column "".',
    )


def _argsort_keys(sort_keys: list[float]) -> list[int]:
    # In a newest-first export, messages with equal timestamps are also in reverse order.
    is_descending = sort_keys[0] > sort_keys[-1] and sort_keys == sorted(sort_keys, reverse=True)
    return sorted(range(len(sort_keys))[:: -1 if is_descending else 1], key=sort_keys.__getitem__)


def _parse_sort_key(timestamp: str, leading_field: str) -> float:
    if re.fullmatch(r"[-+]?\d+(\.\d*)?([eE]\+?\d+)?", timestamp):
        return float(timestamp)
    with contextlib.suppress(ValueError):
        parsed_time = datetime.fromisoformat(timestamp)
        return parsed_time.replace(tzinfo=parsed_time.tzinfo or UTC).timestamp()
    from dateutil.parser import parse

    short_date_match = _SHORT_DATE.search(timestamp)
    parser_options = (
        {"dayfirst": leading_field == "day", "yearfirst": leading_field == "year"} if short_date_match else {}
    )
    parsed_time = parse(
        timestamp[:100], default=_SENTINEL_DATE, tzinfos=lambda _, offset: offset or 0, **parser_options
    )
    if parsed_time.date() == _SENTINEL_DATE.date() and ":" in timestamp:
        # Without a date, 23:59 may precede 00:01, so one of the interpretations starts the day at noon.
        return (parsed_time.timestamp() + (leading_field == "day") * _SECONDS_PER_DAY / 2) % _SECONDS_PER_DAY
    if parsed_time.year == _SENTINEL_DATE.year or (
        short_date_match and int(short_date_match[1]) != getattr(parsed_time, leading_field) % 100
    ):
        raise ValueError(f"{timestamp!r} is not a date whose first field is the {leading_field}.")
    return parsed_time.timestamp()
