"""Find the column or JSON key that assigns each record to a split."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ndg_rl.corpus.dialogue import SPLIT_NAMES, parse_split_label
from ndg_rl.corpus.formats.columns import normalize_column_name
from ndg_rl.corpus.source import Source
from ndg_rl.errors import make_unknown_name_error

_EXPLICIT_NAME = re.compile(r".*splits?(name|type|id|label)?")
_LIKELY_NAME = re.compile(r".*(split.*|partition|subset|fold|dataset)|set(name|type)?")
_ERROR_HINT = 'Specify the split column with --split-column, or pass --split-column "" if there is none.'


class SplitColumn(NamedTuple):
    name: str
    is_strict: bool
    """Whether a value that is not a split name raises an error."""

    def parse_split(self, value: object, source: Source, line_number: int) -> str | None:
        """Return the split that `value` names, or None for an empty value."""
        label = _to_label(value)
        if not self.is_strict:
            return SPLIT_NAMES.get(label)
        if not (split := parse_split_label(label)) and label and not source.settings.resplit:
            raise source.make_error(
                line_number, f"{self.name!r} is {label[:40]!r}; expected train, valid or test. {_ERROR_HINT}"
            )
        return split


@functools.lru_cache(4096)
def is_explicit_split_name(name: object) -> bool:
    return bool(_EXPLICIT_NAME.fullmatch(normalize_column_name(name)))


def find_split_column(
    sample_rows: Sequence[Mapping[str, Any]], source: Source, line_number: int, is_optional: bool = False
) -> SplitColumn | None:
    """Return the column that `source.settings.split_column` specifies, or else the most likely one in `sample_rows`.

    Unless `is_optional` is true, a specified column that is missing from `sample_rows` raises `InputError`.
    """
    column_names = [*dict.fromkeys(name for row in sample_rows for name in row)]
    if (requested_column := source.settings.split_column) is not None:
        matching_names = [
            name
            for name in column_names
            if requested_column and normalize_column_name(name) == normalize_column_name(requested_column)
        ]
        if requested_column and not matching_names and not is_optional:
            raise source.make_error(
                line_number, make_unknown_name_error("column", requested_column, column_names)
            )
        return SplitColumn(matching_names[0], True) if matching_names else None
    labels_by_column = {name: [_to_label(row.get(name)) for row in sample_rows] for name in column_names}
    ranks_by_column = {
        name: rank for name in column_names if (rank := _rank_column(name, labels_by_column[name]))
    }
    if not ranks_by_column:
        return None
    best_name, *tied_names = (
        name for name, rank in ranks_by_column.items() if rank == max(ranks_by_column.values())
    )
    for tied_name in () if source.settings.resplit else tied_names:
        if [*map(parse_split_label, labels_by_column[tied_name])] != [
            *map(parse_split_label, labels_by_column[best_name])
        ]:
            raise source.make_error(
                line_number, f"{best_name!r} and {tied_name!r} assign different splits. {_ERROR_HINT}"
            )
    return SplitColumn(best_name, ranks_by_column[best_name] > 1)


def _rank_column(name: str, labels: list[str]) -> int:
    """Return the confidence that column `name` contains splits: 2 to 4 by name, 1 by `labels` alone, otherwise 0."""
    if is_explicit_split_name(name):
        return 4 if normalize_column_name(name) == "split" else 3
    labels = [*filter(None, labels)]
    if _LIKELY_NAME.fullmatch(normalize_column_name(name)) and 2 * sum(
        map(bool, map(parse_split_label, labels))
    ) > len(labels):
        return 2
    # "valid" or "dev" alone may be a status or an environment.
    splits = {SPLIT_NAMES.get(label) for label in labels}
    return int("train" in splits and None not in splits)


def _to_label(value: object) -> str:
    return str(value)[:100].strip().lower() if isinstance(value, str | int) else ""
