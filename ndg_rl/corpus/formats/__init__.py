"""The registry of corpus formats, and format detection for the files of an input."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ndg_rl.corpus.dialogue import Record
from ndg_rl.corpus.formats import (
    chitchat,
    convokit,
    cornell,
    dailydialog,
    deal,
    jsonl,
    li2016,
    multiwoz,
    parlai,
    self_dialogue,
    subtitles,
    table,
    text,
)
from ndg_rl.corpus.source import Source
from ndg_rl.errors import InputError, make_unknown_name_error


class Format(NamedTuple):
    matches_format: Callable[[Source, list[str]], bool]
    """Returns whether a file has this format, given its source and its first lines (at least one)."""
    read_records: Callable[[Source], Iterator[Record]]
    """Streams the file's dialogues, and counts dropped items in the source's summary."""


# Detection tries the formats in this order.
FORMATS = {
    "chitchat": Format(chitchat.matches_format, chitchat.read_records),
    "convokit": Format(convokit.matches_format, convokit.read_records),
    "multiwoz": Format(multiwoz.matches_format, multiwoz.read_records),
    "jsonl": Format(jsonl.matches_format, jsonl.read_records),
    "cornell": Format(cornell.matches_format, cornell.read_records),
    "dailydialog": Format(dailydialog.matches_format, dailydialog.read_records),
    "deal": Format(deal.matches_format, deal.read_records),
    "parlai": Format(parlai.matches_format, parlai.read_records),
    "convai2": Format(
        parlai.matches_numbered_format, functools.partial(parlai.read_records, is_numbered=True)
    ),
    "li2016": Format(li2016.matches_format, li2016.read_records),
    "subtitles": Format(subtitles.matches_format, subtitles.read_records),
    "self-dialogue": Format(self_dialogue.matches_format, self_dialogue.read_records),
    "table": Format(table.matches_format, table.read_records),
    "text": Format(text.matches_format, text.read_records),
}
_ALIASES = {
    **dict.fromkeys(("json", "messages", "sharegpt"), "jsonl"),
    **dict.fromkeys(("csv", "tsv"), "table"),
    **dict.fromkeys(("srt", "vtt"), "subtitles"),
}
_TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".srt", ".vtt")
_DOCUMENTATION_FILE = re.compile(r"(?i)(readme|licen[cs]e|notice|copying|changelog)\b")


def detect_formats(sources: list[Source], format: str) -> list[tuple[Source, str]]:
    """Return (source, format name) for each of `sources` to read. `format` is a format name or "auto"."""
    requested_format = format.lower().replace("_", "-")
    requested_format = _ALIASES.get(requested_format, requested_format)
    if requested_format != "auto" and requested_format not in FORMATS:
        raise make_unknown_name_error("format", format, ["auto", *FORMATS])
    if len(sources) == 1:
        return [
            (
                sources[0],
                _detect_single_file_format(sources[0]) if requested_format == "auto" else requested_format,
            )
        ]
    candidate_sources = [source for source in sources if not _DOCUMENTATION_FILE.match(source.name.name)]
    source_formats = {
        source: format_name
        for source in candidate_sources
        if (format_name := _detect_member_format(source, requested_format))
    }
    if not source_formats and requested_format != "auto":
        source_formats = dict.fromkeys(candidate_sources, requested_format)
    # Next to a structured corpus, plain text and string arrays are labels or notes. So is every other file in a
    # ConvoKit directory.
    unstructured_sources = {
        source
        for source, format_name in source_formats.items()
        if format_name == "text" or (source.suffix == ".json" and jsonl.is_string_array(source.read_head()))
    }
    if len(unstructured_sources) < len(source_formats):
        convokit_directories = {
            source.name.parent for source, format_name in source_formats.items() if format_name == "convokit"
        }
        source_formats = {
            source: format_name
            for source, format_name in source_formats.items()
            if format_name == "convokit"
            or (source not in unstructured_sources and source.name.parent not in convokit_directories)
        }
    return list(source_formats.items())


def _find_matching_format(source: Source, format_names: list[str]) -> str | None:
    head_lines = source.read_head()
    return next(
        (
            format_name
            for format_name in format_names
            if head_lines and FORMATS[format_name].matches_format(source, head_lines)
        ),
        None,
    )


def _detect_single_file_format(source: Source) -> str:
    if source.suffix in (".xlsx", ".xls", ".ods", ".parquet"):
        raise InputError(f"{source.display_name} is not a text file. Save it as CSV.")
    return _find_matching_format(source, list(FORMATS)) or ("jsonl" if source.suffix == ".json" else "text")


def _detect_member_format(source: Source, requested_format: str) -> str | None:
    try:
        format_name = _find_matching_format(
            source, list(FORMATS) if requested_format == "auto" else [requested_format]
        )
    except InputError:
        if source.suffix in _TEXT_SUFFIXES:
            raise
        return None
    # The Cornell reader reads both of its files, so only the conversations file is listed.
    return None if format_name == "cornell" and source.name.name == cornell.LINES_FILE else format_name
