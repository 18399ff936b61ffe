"""The data directory: one JSON Lines file per split, and a manifest that describes those files."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from ndg_rl import storage
from ndg_rl.corpus.dialogue import Dialogue, Episode, Record, ToolCall, build_dialogue
from ndg_rl.corpus.formats import jsonl
from ndg_rl.corpus.formats.json_values import read_json_lines
from ndg_rl.corpus.reading import read_records
from ndg_rl.corpus.settings import SPLITS, PrepareSettings
from ndg_rl.corpus.source import Source
from ndg_rl.errors import InputError, MissingPathError, make_unknown_name_error
from ndg_rl.transaction import complete_replacement, replace_files

DATA_FILES = (*(f"{split}.jsonl" for split in SPLITS), "data.json")
_ARCHIVE_SUFFIXES = (".gz", ".tar", ".tgz", ".zip")


def write_data_directory(
    directory: Path, indexed_lines: Iterable[tuple[int, bytes]], manifest_fields: Mapping[str, object]
) -> None:
    """Atomically write the split files and a manifest with `manifest_fields` to `directory`.

    Each item of `indexed_lines` is an index into `SPLITS` and an encoded line. A line whose index is out of range is
    skipped.
    """
    with replace_files(directory, DATA_FILES) as staging_directory:
        split_paths = [staging_directory / f"{split}.jsonl" for split in SPLITS]
        with contextlib.ExitStack() as exit_stack:
            split_files = [exit_stack.enter_context(path.open("wb")) for path in split_paths]
            for split_index, line in indexed_lines:
                if split_index < len(split_files):
                    split_files[split_index].write(line)
        file_sizes = {split: path.stat().st_size for split, path in zip(SPLITS, split_paths, strict=True)}
        storage.write_manifest(staging_directory, "data", {"bytes": file_sizes, **manifest_fields})


def read_split(directory: str | os.PathLike[str], split: str) -> Iterator[Dialogue]:
    """Stream the dialogues of `split`, which is "train", "valid" or "test".

    `directory` is validated when this function is called, before the first dialogue is read.
    """
    source = _open_split_file(Path(directory), split)
    return (build_dialogue(record.turns) for record in jsonl.read_records(source, read_json_lines(source)))


def read_episodes(
    source: str | os.PathLike[str], split: str, require_scenario: bool = True
) -> Iterator[Episode]:
    """Stream the episodes in `split` of the data directory `source`, or all episodes if it is a JSON Lines file.

    `source` may also be a corpus archive. Its dialogues belong to every split unless the corpus assigns one.
    Without `require_scenario`, a dialogue may lack one. Its side 0 then starts at the first turn that has rewards.
    """
    path = Path(source)
    file_source = Source.from_path(path) if path.is_file() else _open_split_file(path, split)
    if file_source.suffix in _ARCHIVE_SUFFIXES:
        all_records = read_records(path, PrepareSettings(), file_source.summary, None)
        records: Iterable[Record] = (record for record in all_records if record.split in (None, split))
    else:
        records = jsonl.read_records(file_source, read_json_lines(file_source))
    return _parse_episodes(file_source, records, require_scenario)


def _parse_episodes(source: Source, records: Iterable[Record], require_scenario: bool) -> Iterator[Episode]:
    for record in records:
        if require_scenario and not record.task:
            raise source.make_error(
                record.line_number, 'this dialogue has no "scenario", which a task requires.'
            )
        result_fields = record.results or {}
        rewarded_indices = (
            index for index, rewards in enumerate(result_fields.get("rewards", ())) if rewards
        )
        task_fields = record.task or {"scenario": None, "opener_turns": next(rewarded_indices, 1)}
        yield Episode(build_dialogue(record.turns), **task_fields)._replace(
            last_moves=tuple(task_fields.get("last_moves", ())),
            calls=tuple(
                ToolCall(call["turn"], call["text"], call["result"]) for call in task_fields.get("calls", ())
            ),
            outcome=result_fields.get("outcome"),
            rewards=tuple(result_fields.get("rewards", ())),
        )


def compute_data_fingerprint(directory: str | os.PathLike[str]) -> str:
    """Return a short hash of the split files' contents, independent of the location of `directory`."""
    complete_replacement(directory := Path(directory))
    existing_splits = [
        split for split in SPLITS if split == "train" or (directory / f"{split}.jsonl").exists()
    ]
    return storage.compute_fingerprint(
        *(part for split in existing_splits for part in (split, _open_split_file(directory, split).path))
    )


def _open_split_file(directory: Path, split: str) -> Source:
    """Return the file of `split`. If `directory` has a manifest, the file's size is checked and it is UTF-8."""
    if split not in SPLITS:
        raise make_unknown_name_error("split", split, SPLITS)
    complete_replacement(directory)
    path = directory / f"{split}.jsonl"
    if not path.is_file():
        reason = (
            f"{directory} has no {path.name}"
            if directory.is_dir()
            else f"There is no data directory at {directory}"
        )
        raise MissingPathError(f"{reason}. Create one with: ndg prepare CORPUS --out DATA")
    if not (directory / "data.json").exists():
        return Source.from_path(path)
    expected_sizes = storage.read_manifest(directory, "data").get("bytes")
    if not isinstance(expected_sizes, dict):
        raise InputError(
            f"{directory} is incomplete: data.json has no file sizes. Rerun ndg prepare with --overwrite."
        )
    if (file_size := path.stat().st_size) != expected_sizes.get(split):
        raise InputError(
            f"{path} is truncated or changed: it has {file_size} bytes; "
            f"data.json expects {expected_sizes.get(split)}. "
            "Rerun ndg prepare, or delete data.json if the edit was intentional."
        )
    return Source.from_path(path, "utf-8")
