"""Reader for DailyDialog (Li et al. 2017): one dialogue per line, with each turn terminated by `__eou__`."""

import re
from collections.abc import Iterator

from ndg_rl.corpus.dialogue import Record
from ndg_rl.corpus.formats import table
from ndg_rl.corpus.source import Source

_END_OF_TURN = "__eou__"
_DETOKENIZATION_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        ("[\u2018\u2019\u2032]", "'"),
        ("\u3002", "."),
        (r"(?i)(?<=\w) ?' ?(?=(?:s|t|m|d|ll|re|ve|am|clock)\b)", "'"),
        (r"(?<!\S)' ([^']+) '(?!\w)", r"'\1'"),
        (r"(?<=s) ' (?=[a-z])", "' "),
        (r'" ?([^"]*?) ?"', r'"\1"'),
        ("- -", "--"),
        (r" (?=[,.!?;:%)\u201d])", ""),
        (r"(?<=[(\u201c]) |(?<=[$£¥]) (?=\d)", ""),
        # The corpus often has no space between two sentences.
        (r"(?<=[a-z]{2}[.?!])(?=[A-Z])(?!D\b)", " "),
    )
]


def matches_format(source: Source, head_lines: list[str]) -> bool:
    return _END_OF_TURN in head_lines[0] or (
        _END_OF_TURN in "".join(head_lines[:3]) and not table.matches_format(source, head_lines)
    )


def read_records(source: Source) -> Iterator[Record]:
    for line_number, line in source.read_lines():
        if _END_OF_TURN not in line:
            raise source.make_error(
                line_number, f"this line has no {_END_OF_TURN}; expected one after each DailyDialog turn."
            )
        yield Record(
            [("", _detokenize_text(text)) for text in line.removesuffix(_END_OF_TURN).split(_END_OF_TURN)],
            line_number,
        )


def _detokenize_text(text: str) -> str:
    text = " ".join(text.split())
    for pattern, replacement in _DETOKENIZATION_RULES:
        text = pattern.sub(replacement, text)
    return text
