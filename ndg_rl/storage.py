"""Result files and directories: format versions, atomic writes, locks and overwrite protection."""

import contextlib
import errno
import hashlib
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ndg_rl.errors import InputError, MissingPathError
from ndg_rl.migrations import upgrade_manifest
from ndg_rl.transaction import complete_replacement

FORMAT_VERSIONS = {"data": 1, "model": 1, "training": 1, "run": 1, "reward": 1, "sweep": 1}
_PARTIAL_SUFFIX = ".partial"
_LOCK_SUFFIX = ".lock"
_RELATIVE_PATH_PREFIX = "{run}/"
_RESULT_FILE_PATTERN = re.compile(
    r"(model/)?((model|tokenizer)\.json|\w+\.safetensors)|(data|training|run|reward)\.json|(train|valid|test|log)\.jsonl"
)
"""Matches the relative paths of the files that make up a data, model or run directory."""


@contextlib.contextmanager
def annotate_disk_full_errors(path: Path) -> Iterator[None]:
    """Set `path` as the file name of a disk-full `OSError`, which the operating system raises without one."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) and error.filename is None:
            error.filename = str(path)
        raise


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is synced to disk and renamed to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}{_PARTIAL_SUFFIX}")
    try:
        with annotate_disk_full_errors(path):
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def replace_non_finite(value: Any) -> Any:
    """Return `value` with None for each NaN or infinity in it, which JSON cannot represent."""
    if isinstance(value, Mapping):
        return {key: replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, value: object) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(
            json.dumps(value, indent=2, ensure_ascii=False) + "\n",
            encoding="utf-8",
            errors="backslashreplace",
        )


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`. Raise `InputError` if the file is missing or contains anything else."""
    if not path.is_file():
        raise MissingPathError(f"{path} is missing.")
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is corrupt or truncated: {error}") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} is corrupt: it contains a {type(value).__name__}; expected a JSON object.")
    return value


def write_manifest(directory: Path, kind: str, fields: Mapping[str, object]) -> None:
    """Write `fields` and the current format version to `<kind>.json`, which identifies the kind of `directory`."""
    write_json(directory / f"{kind}.json", {"format_version": FORMAT_VERSIONS[kind], **fields})


def read_manifest(directory: Path, kind: str) -> dict[str, Any]:
    """Return the fields of `<kind>.json` in `directory`. Raise if this release does not support its format version."""
    manifest_path = directory / f"{kind}.json"
    if directory.name == "model":
        # The copy inside a run or a fitted reward is replaced together with its parent.
        complete_replacement(directory.parent)
    complete_replacement(directory)
    if not directory.is_dir():
        raise MissingPathError(f"There is no {kind} directory at {directory}.")
    if not manifest_path.is_file():
        raise MissingPathError(f"{directory} is not a {kind} directory: it has no {manifest_path.name}.")
    manifest_fields = read_json(manifest_path)
    format_version = manifest_fields.pop("format_version", None)
    if not isinstance(format_version, int) or format_version < 1:
        raise InputError(
            f"{manifest_path} is corrupt: format_version is {format_version!r}; expected a positive integer."
        )
    if format_version > FORMAT_VERSIONS[kind]:
        raise InputError(
            f"{directory} has {kind} format {format_version}, and this ndg_rl reads up to {FORMAT_VERSIONS[kind]}. "
            "Upgrade ndg_rl."
        )
    return upgrade_manifest(kind, manifest_fields)


def to_portable_path(source: str, directory: Path) -> str:
    """Return the path `source` in the form stored in `directory`, which may be shared and has no absolute paths.

    An absolute path becomes relative to `directory`. If the relative path would still reveal the absolute one,
    only its base name is returned.
    """
    if not Path(source).is_absolute():
        return source
    path, base_directory = Path(source).resolve(), directory.resolve()
    ancestors = (base_directory, *base_directory.parents)
    common_ancestor = next((ancestor for ancestor in ancestors if path.is_relative_to(ancestor)), None)
    if (
        common_ancestor is None
        or common_ancestor == common_ancestor.parent
        or common_ancestor in Path.home().parents
    ):
        return path.name
    return _RELATIVE_PATH_PREFIX + Path(os.path.relpath(path, base_directory)).as_posix()


def resolve_portable_path(stored_path: str, directory: Path) -> str:
    """Return the path that `stored_path`, a result of `to_portable_path`, refers to from `directory`."""
    return (
        os.path.normpath(directory.resolve() / stored_path.removeprefix(_RELATIVE_PATH_PREFIX))
        if stored_path.startswith(_RELATIVE_PATH_PREFIX)
        else stored_path
    )


def has_results(path: Path) -> bool:
    """Return whether `path` is a non-empty file, or a directory with entries other than lock and temporary files."""
    if path.is_dir():
        return any(entry.name != _LOCK_SUFFIX and entry.suffix != _PARTIAL_SUFFIX for entry in path.iterdir())
    return path.is_file() and path.stat().st_size > 0


def check_overwrite(path: Path, overwrite: bool, extra_advice: str = "") -> None:
    """Raise if `path` contains results and `overwrite` is false. `extra_advice` adds an option to the message."""
    if not overwrite and has_results(path):
        raise InputError(
            f"{path} already contains results. Choose another path{extra_advice}, or pass --overwrite."
        )


def check_outputs_are_not_inputs(outputs: Iterable[Path], inputs: Iterable[object]) -> None:
    """Raise if one of `outputs` is one of `inputs` or a result file inside one. Non-path inputs are ignored."""
    existing_outputs = [output for output in outputs if output.exists()]
    for path in (path for source in inputs for path in _extract_paths(source)):
        for output in existing_outputs:
            relative_path = (
                output.resolve().is_relative_to(path) and output.resolve().relative_to(path).as_posix()
            )
            if output.samefile(path) or _RESULT_FILE_PATTERN.fullmatch(relative_path or ""):
                raise InputError(f"{output} is an input of this command. Choose another --out.")


def _extract_paths(source: object) -> list[Path]:
    """Return the existing paths in `source`: a path, `run@greedy`, or `file.py:name` alone or in a formula."""
    if not isinstance(source, str | os.PathLike):
        return []
    source_text = os.fspath(source)
    candidate_paths = [
        source_text,
        source_text.rpartition("@")[0],
        source_text.rpartition(":")[0],
        *re.findall(r"[^\s+*]+\.py(?=:)", source_text),
    ]
    # Unlike pathlib, `os.path` does not raise on a long formula or an unknown ~user.
    return [Path(name).resolve() for name in map(os.path.expanduser, candidate_paths) if os.path.exists(name)]  # noqa: PTH110


def check_file_ownership(directory: Path, kinds: Iterable[str], names: Iterable[str]) -> None:
    """Raise if `directory` contains one of the files `names` but no manifest of one of the `kinds`."""
    for kind in kinds:
        with contextlib.suppress(InputError):
            if "format_version" in read_json(directory / f"{kind}.json"):
                return
    for name in names:
        if has_results(directory / name):
            raise InputError(
                f"{directory / name} was not written by this command, which would replace it. "
                "Choose another --out."
            )


@contextlib.contextmanager
def _acquire_lock(lock_path: Path, protected_path: Path) -> Iterator[None]:
    import filelock

    lock_path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(lock_path)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"Another process is writing {protected_path}.") from None
    try:
        yield
    finally:
        # On Windows, unlinking fails while the lock is held, and releasing it removes the file.
        with contextlib.suppress(OSError):
            lock_path.unlink()
        lock.release()


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and hold its exclusive write lock. The lock is released if the process is killed."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file; expected an output directory. Choose another path.")
    with _acquire_lock(directory / _LOCK_SUFFIX, directory), annotate_disk_full_errors(directory):
        complete_replacement(directory)
        yield


def check_output_file(path: Path, overwrite: bool, inputs: Iterable[object] = ()) -> None:
    """Raise if `path` is a directory, is one of `inputs`, or contains results while `overwrite` is false."""
    if path.is_dir():
        raise InputError(f"{path} is a directory; expected an output file.")
    check_outputs_are_not_inputs([path], inputs)
    check_overwrite(path, overwrite)


@contextlib.contextmanager
def open_output_path(path: Path, overwrite: bool, is_streaming: bool = False) -> Iterator[Path]:
    """Lock `path` and yield a path to write to, which atomically replaces `path` if the block succeeds.

    If `is_streaming` is true and `path` has no results, it is written in place, so other processes can read it
    as it grows.
    """
    if path.exists() and not path.is_file():
        with annotate_disk_full_errors(path):
            yield path  # A pipe or a device, such as /dev/stdout.
        return
    path = path.resolve() if path.is_symlink() else path
    with _acquire_lock(path.with_name(f".{path.name}{_LOCK_SUFFIX}"), path), annotate_disk_full_errors(path):
        check_overwrite(path, overwrite)
        is_in_place = is_streaming and not has_results(path)
        with contextlib.nullcontext(path) if is_in_place else write_atomically(path) as target_path:
            yield target_path


def compute_fingerprint(*parts: Path | bytes | str) -> str:
    """Return a 16-digit hexadecimal hash of `parts`, in order. A `Path` contributes the contents of its file."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, Path):
            with part.open("rb") as file:
                hasher.update(hashlib.file_digest(file, "sha256").digest())
        else:
            hasher.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return hasher.hexdigest()[:16]
