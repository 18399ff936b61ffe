"""Reader for Cornell Movie-Dialogs (Danescu-Niculescu-Mizil and Lee 2011): a lines and a conversations file."""

import re
from collections.abc import Iterator

from ndg_rl.corpus.dialogue import Record
from ndg_rl.corpus.source import Source
from ndg_rl.errors import MissingPathError

LINES_FILE = "movie_lines.txt"
_CONVERSATIONS_FILE = "movie_conversations.txt"
_SEPARATOR = "+++$+++"


def matches_format(source: Source, head_lines: list[str]) -> bool:
    return _is_lines_file(head_lines) or bool(
        re.match(r"u\d+ \S{7} u\d+ \S{7} m\d+ \+\+\+\$\+\+\+ ", head_lines[0])
    )


def read_records(source: Source) -> Iterator[Record]:
    is_lines_file = _is_lines_file(source.read_head())
    lines_source = source if is_lines_file else source.find_sibling(LINES_FILE)
    conversations_source = source.find_sibling(_CONVERSATIONS_FILE) if is_lines_file else source
    if lines_source is None or conversations_source is None:
        raise MissingPathError(
            f"{source.display_name}: expected {LINES_FILE} and {_CONVERSATIONS_FILE} in the same directory."
        )
    # A name such as JACK is a different character in each film.
    turns_by_id = {
        line_id: (f"{character_name} ({movie_id})", re.sub(r"(?i)</?[biu]>", "", text))
        for _, (line_id, _, movie_id, character_name, text) in _read_fields(lines_source, 5)
    }
    unused_ids = set(turns_by_id)
    for line_number, (*_, id_list_text) in _read_fields(conversations_source, 4):
        line_ids = re.findall(r"\w+", id_list_text)
        if not id_list_text.endswith("]"):
            raise conversations_source.make_error(
                line_number, "the list of line ids is truncated; expected a closing ']'."
            )
        if missing_ids := [line_id for line_id in line_ids if line_id not in turns_by_id]:
            raise conversations_source.make_error(
                line_number, f"line id {missing_ids[0]} is not in {lines_source.display_name}."
            )
        unused_ids.difference_update(line_ids)
        yield Record([turns_by_id[line_id] for line_id in line_ids], line_number)
    if unused_ids:
        source.summary.dropped_turns["in no conversation"] += len(unused_ids)


def _is_lines_file(head_lines: list[str]) -> bool:
    return any(re.match(r"L\d+ \+\+\+\$\+\+\+ ", line) for line in head_lines[:1])


def _read_fields(source: Source, field_count: int) -> Iterator[tuple[int, list[str]]]:
    for line_number, line in source.read_lines():
        fields = [field.strip() for field in line.split(_SEPARATOR, field_count - 1)]
        if len(fields) != field_count:
            raise source.make_error(
                line_number, f"expected {field_count} fields separated by {_SEPARATOR}; got {len(fields)}."
            )
        yield line_number, fields
