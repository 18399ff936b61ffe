"""Read any supported input as a stream of cleaned dialogues."""

import itertools
import os
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from ndg_rl.corpus import formats, limits
from ndg_rl.corpus.archives import find_sources
from ndg_rl.corpus.cleaning import clean_record
from ndg_rl.corpus.dialogue import Dialogue, Record, build_dialogue, infer_split_from_path
from ndg_rl.corpus.formats import jsonl
from ndg_rl.corpus.scrubbing import Pseudonyms, scrub_json, scrub_path
from ndg_rl.corpus.settings import PrepareSettings
from ndg_rl.corpus.source import Source
from ndg_rl.corpus.summary import Summary
from ndg_rl.errors import InputError, import_extra
from ndg_rl.terminal import printable

Inputs = str | os.PathLike[str] | Iterable[object]
_DEFAULT_SETTINGS = PrepareSettings()
_COLUMN_FORMATS = {"table", "jsonl"}
_FORMATS_BY_FLAG = {"split_column": {*_COLUMN_FORMATS, "convokit"}, "vocabulary": {"li2016"}}


def read_corpus(
    inputs: Inputs,
    settings: PrepareSettings = _DEFAULT_SETTINGS,
    summary: Summary | None = None,
    keep_empty: bool = False,
) -> Iterator[Dialogue]:
    """Stream the cleaned dialogues of `inputs`, including duplicates and single-turn dialogues.

    `inputs` is any input that `prepare` accepts. Dropped items are counted in `summary`, if it is passed. If
    `keep_empty` is true, turns without text are retained.
    """
    records = read_records(inputs, replace(settings, resplit=True), summary or Summary(), None, keep_empty)
    return (build_dialogue(record.turns) for record in records)


def read_openers(path: str | os.PathLike[str]) -> list[Dialogue]:
    """Return the dialogues in the file at `path`. In a plain list of messages, each is a single-turn dialogue."""
    source = Source.from_required_file(path, "openers file")
    openers: list[Dialogue] = []
    try:
        for record in read_records(source.path, source.settings, source.summary, None):
            is_message_list = record.is_plain_lines and len({speaker for speaker, _ in record.turns}) == 1
            openers += (
                [build_dialogue([turn]) for turn in record.turns]
                if is_message_list
                else [build_dialogue(record.turns)]
            )
    except InputError as error:
        raise InputError(
            f"{error} Openers can be a .txt file, or a data directory from ndg prepare."
        ) from None
    if not openers:
        raise InputError(f"{path} contains no openers; expected one message or one JSON dialogue per line.")
    return openers


def read_records(
    inputs: Inputs,
    settings: PrepareSettings,
    summary: Summary,
    output_directory: Path | None,
    keep_empty: bool = False,
) -> Iterator[Record]:
    """Yield the cleaned records of `inputs` that have at least one turn.

    `output_directory` is skipped if it is inside an input directory.
    """
    input_source, pseudonyms = Source(Path(), "", PurePosixPath(), settings, summary), Pseudonyms(summary)
    for source, record in _read_raw_records(inputs, input_source, output_directory):
        if len(record.turns) > limits.MAX_DIALOGUE_TURNS:
            raise source.make_error(record.line_number, limits.TOO_MANY_TURNS_MESSAGE)
        cleaned_record = clean_record(record, source, pseudonyms, keep_empty)
        if not cleaned_record.turns:
            summary.dropped_dialogues["no text"] += 1
        elif record.task and len(cleaned_record.turns) != len(record.turns):
            summary.dropped_dialogues["of a task, and a dropped or joined turn would swap its sides"] += 1
        elif settings.scrub and (record.task or record.results):
            try:
                task_fields, result_fields = scrub_json(
                    [cleaned_record.task, cleaned_record.results], summary, pseudonyms
                )
            except RecursionError:
                raise source.make_error(
                    record.line_number, "the JSON is nested too deeply to scrub."
                ) from None
            yield cleaned_record._replace(task=task_fields, results=result_fields)
        else:
            yield cleaned_record


def _read_raw_records(
    inputs: Inputs, input_source: Source, output_directory: Path | None
) -> Iterator[tuple[Source, Record]]:
    """Yield (source, record) pairs. The source of a dialogue passed from Python is `input_source`."""
    numbered_inputs = enumerate([inputs] if isinstance(inputs, str | os.PathLike | Mapping) else inputs, 1)
    for is_path_group, item_group in itertools.groupby(
        numbered_inputs, lambda item: isinstance(item[1], str | os.PathLike)
    ):
        if not is_path_group:
            yield from ((input_source, record) for record in jsonl.read_records(input_source, item_group))
            continue
        for _, input_path in item_group:
            yield from _read_path(
                replace(input_source, path=_resolve_input_path(input_path)), output_directory
            )
    _check_format_flags(input_source.settings, input_source.summary.formats)


def _check_format_flags(settings: PrepareSettings, format_names: Collection[str]) -> None:
    """Raise if `settings` has a column or vocabulary flag that none of the formats `format_names` reads."""
    for flag_name in [*settings.column_flags, *["vocabulary"] * bool(settings.vocabulary)]:
        if format_names and _FORMATS_BY_FLAG.get(flag_name, _COLUMN_FORMATS).isdisjoint(format_names):
            raise InputError(
                f"--{flag_name.replace('_', '-')} does not apply to {' or '.join(format_names)}. "
                "Remove it, or set --format."
            )


def _resolve_input_path(name: Any) -> Path:
    path = Path(name).expanduser()
    # A directory named "chitchat" is usually the output of an earlier `ndg prepare chitchat`.
    if name == "chitchat" and not path.is_file() and not (path / "dataset.json").is_file():
        return Path(str(import_extra("chitchat_dataset", "chitchat").__file__)).with_name("dataset.json")
    return path


def _read_path(input_source: Source, output_directory: Path | None) -> Iterator[tuple[Source, Record]]:
    with tempfile.TemporaryDirectory(prefix="ndg-") as temporary_directory:
        sources = find_sources(input_source, Path(temporary_directory), output_directory)
        if not (source_formats := formats.detect_formats(sources, input_source.settings.format)):
            raise InputError(
                f"{input_source.path} contains no dialogues in a known format. Specify one with --format."
            )
        for source, format_name in source_formats:
            yield from ((source, record) for record in _read_file(source, format_name))
        for source in sources:
            if not source.is_used:
                _add_file_note("Skipped", source)


def _read_file(source: Source, format_name: str) -> Iterator[Record]:
    source.summary.formats[format_name] += 1
    source.is_used = True
    if source.encoding == "cp1252" and not source.settings.encoding:
        _add_file_note("Not UTF-8, so read as Windows-1252 (--encoding names another)", source)
    split, record = infer_split_from_path(source.name), None
    for record in formats.FORMATS[format_name].read_records(source):
        yield record._replace(split=split) if split and not record.split else record
    if record is None:
        _add_file_note("No dialogues in", source)


def _add_file_note(note: str, source: Source) -> None:
    """Record `note` for `source`, scrubbing its path if the `scrub` setting is enabled.

    The summary is stored in the data directory, and an exported chat's file name often identifies a participant.
    """
    display_path = scrub_path(source.name) if source.settings.scrub else source.name
    source.summary.files.setdefault(note, []).append(printable(str(display_path)))
