"""Atomic replacement of several files in one directory.

The new files are written to a journal inside the directory. Renaming the journal commits them, and they are then
moved into place. If a kill interrupts that, the next reader or writer completes it.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from ndg_rl.errors import InputError

_JOURNAL = ".replacement"
_WRITE_SECTION, _REMOVE_SECTION = "written", "removed"
"""The journal's subdirectories: the new files, and an empty marker for each file to remove."""


@contextlib.contextmanager
def replace_files(directory: Path, names: Sequence[str]) -> Iterator[Path]:
    """Yield an empty directory whose files replace those in `directory`. `names` that it lacks are removed.

    The caller must hold `storage.lock_directory(directory)`.
    """
    journal_directory = directory / f"{_JOURNAL}.partial"
    shutil.rmtree(journal_directory, ignore_errors=True)
    try:
        (journal_directory / _WRITE_SECTION).mkdir(parents=True)
        yield journal_directory / _WRITE_SECTION
        for name in names:
            if (directory / name).exists() and not (journal_directory / _WRITE_SECTION / name).exists():
                (marker_path := journal_directory / _REMOVE_SECTION / name).parent.mkdir(
                    parents=True, exist_ok=True
                )
                marker_path.touch()
        for section, relative_path in _iter_entries(journal_directory, directory):
            with (journal_directory / section / relative_path).open("rb+") as file:
                os.fsync(file.fileno())
        journal_directory.rename(directory / _JOURNAL)
    finally:
        shutil.rmtree(journal_directory, ignore_errors=True)
    complete_replacement(directory)


def complete_replacement(directory: Path) -> None:
    """Apply the committed journal of `directory`, if it has one. Several processes may do so at once."""
    journal_directory = directory / _JOURNAL
    if not journal_directory.is_dir():
        return
    try:
        for section, relative_path in _iter_entries(journal_directory, directory):
            journal_path, target_path = journal_directory / section / relative_path, directory / relative_path
            target_path.parent.mkdir(parents=True, exist_ok=True)
            # The source is missing if another process has applied this entry.
            with contextlib.suppress(FileNotFoundError):
                if section == _WRITE_SECTION:
                    journal_path.replace(target_path)
                else:
                    target_path.replace(journal_path)
    except OSError as error:
        raise InputError(f"An interrupted replacement of {directory} cannot be completed: {error}") from error
    shutil.rmtree(journal_directory, ignore_errors=True)


def _iter_entries(journal_directory: Path, directory: Path) -> Iterator[tuple[str, Path]]:
    """Yield the section and relative path of each file in `journal_directory`. Raise if one is outside `directory`."""
    for section in (_WRITE_SECTION, _REMOVE_SECTION):
        for parent, _, names in (journal_directory / section).walk():
            for name in names:
                relative_path = (parent / name).relative_to(journal_directory / section)
                require_inside(parent / name, directory)
                require_inside(directory / relative_path, directory)
                yield section, relative_path


def require_inside(path: Path, directory: Path) -> None:
    """Raise if replacing `path` would change a file outside `directory`."""
    if not path.parent.resolve().is_relative_to(directory.resolve()):
        raise InputError(
            f"{path} cannot be replaced: a symbolic link resolves it to a path outside {directory}."
        )
