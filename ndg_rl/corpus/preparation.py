"""Convert a corpus to a data directory in two passes, without holding its text in memory."""

import itertools
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from json.encoder import encode_basestring
from pathlib import Path

from ndg_rl import storage
from ndg_rl.corpus.data_directory import DATA_FILES, write_data_directory
from ndg_rl.corpus.dialogue import Record, build_dialogue, chunk_turns
from ndg_rl.corpus.reading import Inputs, read_records
from ndg_rl.corpus.settings import SPLITS, PrepareSettings
from ndg_rl.corpus.summary import Summary
from ndg_rl.errors import InputError

_DEFAULT_SETTINGS = PrepareSettings()
_SPEAKER_CHECK_TURN_COUNT = 100_000


def prepare(
    inputs: Inputs,
    out: str | os.PathLike[str],
    settings: PrepareSettings = _DEFAULT_SETTINGS,
    overwrite: bool = False,
) -> Summary:
    """Write `out`/{train,valid,test}.jsonl and data.json, without duplicates or leakage between splits.

    `inputs` is a path, an iterable of paths, or an iterable of dialogues. If an error occurs, any existing data in
    `out` is left unchanged.
    """
    from ndg_rl.corpus.splitting import Splitter  # Lazy import: it loads NumPy, which is slow.

    out, summary = Path(out), Summary()
    splitter = Splitter(settings, summary)
    with storage.lock_directory(out), tempfile.TemporaryFile(dir=out) as spool_file:
        storage.check_overwrite(out, overwrite)
        storage.check_file_ownership(out, ["data"], DATA_FILES)
        records = _filter_multi_turn_records(
            read_records(_check_input_paths(out, inputs), settings, summary, out), summary
        )
        for record in _chunk_small_corpus(records, settings, summary):
            splitter.add_record(record)
            spool_file.write(_encode_json_line(record))
        if not spool_file.tell():
            drop_counts = summary.dropped_dialogues + summary.dropped_turns
            detail_messages = summary.format_messages() + [
                f"Dropped ({reason}): {count:,}." for reason, count in drop_counts.items()
            ]
            raise InputError(" ".join(["The input has no dialogue of two turns or more.", *detail_messages]))
        split_indices = splitter.assign_splits()
        spool_file.seek(0)
        # Data directories are distributed, so the manifest must not contain local paths.
        vocabulary_name = settings.vocabulary and Path(settings.vocabulary).name
        manifest_fields = {
            "settings": vars(settings) | {"vocabulary": vocabulary_name},
            "summary": summary.to_json(),
        }
        write_data_directory(out, zip(split_indices.tobytes(), spool_file, strict=True), manifest_fields)
    return summary


def _check_input_paths(output_directory: Path, inputs: Inputs) -> Iterator[object]:
    for item in [inputs] if isinstance(inputs, str | os.PathLike | Mapping) else inputs:
        if isinstance(item, str | os.PathLike):
            storage.check_outputs_are_not_inputs([output_directory / name for name in DATA_FILES], [item])
        yield item


def _filter_multi_turn_records(records: Iterator[Record], summary: Summary) -> Iterator[Record]:
    """Yield the `records` that have at least two turns.

    After the last one, raise `InputError` if an inferred speaker column has too many distinct values to be names.
    """
    speakers: list[str] = []
    for record in records:
        if len(record.turns) < 2:
            summary.dropped_dialogues["fewer than two turns"] += 1
            continue
        summary.first_dialogue = summary.first_dialogue or build_dialogue(record.turns)
        if len(speakers) < _SPEAKER_CHECK_TURN_COUNT:
            speakers += [speaker for speaker, _ in record.turns]
        yield record
    # Other formats specify the speaker field, and a forum thread can have a new speaker in every turn.
    is_speaker_inferred = summary.formats.keys() <= {"table", "jsonl"}
    if is_speaker_inferred and len(speakers) >= 20 and len(set(speakers)) > 0.9 * len(speakers):
        raise InputError(
            f"Nearly every turn has a new speaker, such as {speakers[1][:60]!r}, so the column is probably wrong. "
            'Specify it with --speaker-column, or pass --speaker-column "" if there is none.'
        )


def _chunk_small_corpus(
    records: Iterator[Record], settings: PrepareSettings, summary: Summary
) -> Iterator[Record]:
    """Return `records`, divided into shorter dialogues if there are too few to put one in every split."""
    first_records = list(itertools.islice(records, len(SPLITS)))
    turns_per_split = sum(len(record.turns) for record in first_records) // len(SPLITS)
    is_too_few = len(first_records) < 1 + bool(settings.valid) + bool(settings.test)
    if (
        is_too_few
        and turns_per_split >= 2
        and not any(record.task or record.results for record in first_records)
    ):
        chunk_size = min(settings.piece_turns, turns_per_split)
        first_records = [
            record._replace(turns=chunk)
            for record in first_records
            for chunk in chunk_turns(record.turns, chunk_size)
        ]
        summary.add_note(
            f"There were too few dialogues to split, so they were divided into chunks of {chunk_size} turns."
        )
    return itertools.chain(first_records, records)


def _encode_json_line(record: Record) -> bytes:
    """Return `record` as one JSON line: the output of `dialogue_to_json`, plus any task and result fields.

    Formatting the line directly is several times faster than `json.dumps`.
    """
    turn_objects = [
        f'{{"speaker": {encode_basestring(speaker or "ab"[index % 2])}, "text": {encode_basestring(text)}}}'
        for index, (speaker, text) in enumerate(record.turns)
    ]
    extra_fields = (record.task or {}) | (record.results or {})
    for index, rewards in enumerate(extra_fields.pop("rewards", ())):
        if rewards is not None:
            turn_objects[index] = f'{turn_objects[index][:-1]}, "rewards": {json.dumps(rewards)}}}'
    extra_fields_json = f", {json.dumps(extra_fields)[1:-1]}" if extra_fields else ""
    return f'{{"turns": [{", ".join(turn_objects)}]{extra_fields_json}}}\n'.encode()
