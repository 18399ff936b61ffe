"""Reader for CSV and TSV tables, as saved by spreadsheet programs."""

import csv
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ndg_rl.corpus import limits
from ndg_rl.corpus.dialogue import Record
from ndg_rl.corpus.formats.assembly import assemble_dialogues
from ndg_rl.corpus.formats.columns import NO_TEXT_COLUMN_MESSAGE, score_header
from ndg_rl.corpus.source import Source
from ndg_rl.errors import make_unknown_name_error

# The tab is tried first so that a single-column table is not split at its commas.
_SEPARATORS = "\t,;|"


class Header(NamedTuple):
    names: list[str]
    separator: str
    line_number: int


def matches_format(source: Source, head_lines: list[str]) -> bool:
    has_header = find_header(head_lines[:5], lambda names: score_header(names) > 2)
    return source.suffix in (".csv", ".tsv") or bool(has_header)


def read_records(source: Source) -> Iterator[Record]:
    text_column = source.settings.text_column
    if not (
        header := find_header(
            source.read_chunks(), lambda column_names: score_header(column_names, text_column)
        )
    ):
        column_names, _, line_number = find_header(source.read_chunks(), _score_unknown_header) or Header(
            [], ",", 1
        )
        column_names = [*filter(None, column_names)]
        column_error = (
            make_unknown_name_error("column", text_column, column_names)
            if text_column
            else NO_TEXT_COLUMN_MESSAGE.format(column_names)
        )
        raise source.make_error(line_number, f"{column_error} A table requires a header row.")
    # Trailing spaces make duplicate column names unique.
    column_names = [name + " " * header.names[:index].count(name) for index, name in enumerate(header.names)]
    # A row that ends before the text column is truncated.
    min_cell_count = next(
        cell_count
        for cell_count in itertools.count(1)
        if score_header(column_names[:cell_count], text_column)
    )
    rows = read_rows(source, header, min_cell_count)
    return assemble_dialogues(
        ((line_number, dict(zip(column_names, row, strict=True))) for line_number, row in rows), source
    )


def _score_unknown_header(names: list[str]) -> int:
    """Return the number of `names` if they look like a header row, or else 0.

    Header cells are short and non-numeric. Unlike in a title row, at least half of them are non-empty.
    """
    has_valid_names = all(
        len(name) < 40 and not name.isdigit() and name[-1:] not in (".", "!") for name in names
    )
    return len(names) if has_valid_names and 2 * sum(map(bool, names)) >= len(names) else 0


def find_header(lines: Iterable[str], score_names: Callable[[list[str]], int]) -> Header | None:
    """Return the header with the highest positive `score_names` result in the first 30 `lines`, or None.

    Each line is tried with each of `_SEPARATORS`. The first candidate is returned in a tie.
    """
    best_header, best_score = None, 0
    for line_number, line in enumerate(itertools.islice(lines, 30), 1):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line[:20_000].rstrip("\n")], delimiter=separator, skipinitialspace=True))
            if (score := score_names(names := [cell.strip() for cell in cells])) > best_score:
                best_header, best_score = Header(names, separator, line_number), score
    return best_header


def read_rows(source: Source, header: Header, min_cell_count: int = 0) -> Iterator[tuple[int, list[str]]]:
    """Yield (starting line number, cells) for each data row, padded to the width of `header` if it has names.

    A row may omit trailing cells, but must have at least `min_cell_count`. Empty rows and repeated headers are
    skipped.
    """
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_LINE_LENGTH))
    reader = _create_csv_reader(source, header, header.separator != "\t" or _has_quoting(source, header))
    column_count, next_line_number = len(header.names), header.line_number + 1
    try:
        for row in reader:
            line_number, next_line_number = next_line_number, header.line_number + reader.line_num + 1
            if not "".join(row).strip() or row == header.names:
                continue
            if column_count and len(row) != column_count:
                if len(row) < min_cell_count or "".join(row[column_count:]).strip():
                    hint = (
                        f"Quote text that contains {header.separator!r}."
                        if row[column_count:]
                        else "It may be truncated."
                    )
                    raise source.make_error(
                        line_number, f"this row has {len(row)} cell(s); expected {column_count}. {hint}"
                    )
                row = (row + [""] * column_count)[:column_count]
            yield line_number, row
    except csv.Error as error:
        raise source.make_error(
            next_line_number, f"a cell has unbalanced quotation marks ({error})."
        ) from None


def _has_quoting(source: Source, header: Header) -> bool:
    """Return whether the quotation marks in the TSV file `source` delimit cells.

    Spreadsheets quote TSV cells, but most other programs write quotation marks literally. The marks are treated as
    literal text if they are unbalanced, or if they would enclose an entire row in one cell.
    """
    cells = itertools.chain.from_iterable(_create_csv_reader(source, header, True))
    try:
        return not any("\n" in cell and cell.count("\t") >= max(1, len(header.names) - 1) for cell in cells)
    except csv.Error:
        return False


def _create_csv_reader(source: Source, header: Header, has_quoting: bool) -> Any:
    lines = itertools.islice(source.read_chunks(), header.line_number, None)
    quoting: Any = csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=header.separator, quoting=quoting, skipinitialspace=True, strict=True)
