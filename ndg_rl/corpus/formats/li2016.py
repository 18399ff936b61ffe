"""Reader for the files of Li et al.'s reference code: `source|target`, as 1-based vocabulary line numbers."""

import re
from collections.abc import Iterator
from pathlib import Path

from ndg_rl.corpus.dialogue import Record
from ndg_rl.corpus.source import Source
from ndg_rl.errors import MissingPathError

_VOCABULARY_FILE = "movie_25000"
_ID_PAIR_LINE = re.compile(r"[0-9 ]+\|[0-9 ]+")


def matches_format(source: Source, head_lines: list[str]) -> bool:
    return any(map(_ID_PAIR_LINE.fullmatch, head_lines[:3]))


def read_records(source: Source) -> Iterator[Record]:
    vocabulary_path = source.settings.vocabulary
    vocabulary_source = (
        Source.from_path(Path(vocabulary_path)) if vocabulary_path else source.find_sibling(_VOCABULARY_FILE)
    )
    if vocabulary_source is None or not vocabulary_source.path.is_file():
        raise MissingPathError(
            f"{source.display_name} contains word ids, but their vocabulary file is missing. "
            f"Put {_VOCABULARY_FILE} in the same directory, or pass its path with --vocabulary."
        )
    words_by_id = {
        str(line_number): word.strip() for line_number, word in enumerate(vocabulary_source.read_chunks(), 1)
    }
    file_name = source.name.name.lower()
    for line_number, line in source.read_lines():
        if not _ID_PAIR_LINE.fullmatch(line):
            raise source.make_error(line_number, "expected two sequences of word ids separated by '|'.")
        turns = []
        for word_ids in map(str.split, line.split("|")):
            speaker = word_ids.pop(0) if "speaker" in file_name else ""
            try:
                turns.append((speaker, " ".join([words_by_id[word_id] for word_id in word_ids])))
            except KeyError as error:
                raise source.make_error(
                    line_number, f"id {error} is not a line number in {vocabulary_source.display_name}."
                ) from None
        # The files for the backward model put the reply first.
        yield Record(turns[::-1] if file_name.startswith("s_given_t") else turns, line_number)
