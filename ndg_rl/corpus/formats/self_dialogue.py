"""Reader for the Self-dialogue Corpus (Fainberg et al. 2018): Mechanical Turk results, one dialogue per row."""

import re
from collections.abc import Iterator

from ndg_rl.corpus.dialogue import Record
from ndg_rl.corpus.formats.columns import normalize_column_name
from ndg_rl.corpus.formats.table import find_header, read_rows
from ndg_rl.corpus.source import Source

_SENTENCE_COLUMN = re.compile(r"answersentence(\d{1,4})")


def _count_sentence_columns(column_names: list[str]) -> int:
    return sum(bool(_SENTENCE_COLUMN.fullmatch(normalize_column_name(name))) for name in column_names)


def matches_format(source: Source, head_lines: list[str]) -> bool:
    return find_header(head_lines, _count_sentence_columns) is not None


def read_records(source: Source) -> Iterator[Record]:
    if not (header := find_header(source.read_chunks(), _count_sentence_columns)):
        raise source.make_error(
            1, "expected the Self-dialogue columns Answer.sentence1, Answer.sentence2, ..."
        )
    column_keys = [normalize_column_name(name) for name in header.names]
    sentence_columns = sorted(
        (int(match[1]), key) for key in column_keys if (match := _SENTENCE_COLUMN.fullmatch(key))
    )
    blocklist_source = source.find_sibling("blocked_workers.txt", level_count=3)
    blocked_workers = (
        {worker_id for _, worker_id in blocklist_source.read_lines()} if blocklist_source else set()
    )
    for line_number, row in read_rows(
        source, header, 1 + max(column_keys.index(key) for _, key in sentence_columns)
    ):
        cells = dict(zip(column_keys, map(str.strip, row), strict=True))
        if cells.get("reject"):
            source.summary.dropped_dialogues["rejected by the corpus's makers"] += 1
        elif cells.get("workerid") in blocked_workers:
            source.summary.dropped_dialogues["by a blocked worker"] += 1
        else:
            yield Record(
                [("", "" if cells[key] == "{}" else cells[key]) for _, key in sentence_columns], line_number
            )
