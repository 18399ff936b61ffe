"""The files of a run's snapshots, `snapshots/UPDATE/`. Other files in those directories are never removed."""

import contextlib
import re
from collections.abc import Container, Sequence
from pathlib import Path

from ndg_rl.transaction import require_inside

SNAPSHOT_DIRECTORY = "snapshots"


def find_snapshot_directories(run_directory: Path) -> dict[int, Path]:
    """Return the snapshot directories of `run_directory`, by ascending update count."""
    paths = run_directory.glob(f"{SNAPSHOT_DIRECTORY}/*/")
    return dict(sorted((int(path.name), path) for path in paths if re.fullmatch("0|[1-9][0-9]*", path.name)))


def find_snapshot_files(
    run_directory: Path, file_names: Sequence[str], kept_updates: Container[int] = ()
) -> list[str]:
    """Return the paths, relative to `run_directory`, of the `file_names` in snapshots other than `kept_updates`."""
    return [
        f"{SNAPSHOT_DIRECTORY}/{update}/{name}"
        for update, directory in find_snapshot_directories(run_directory).items()
        for name in file_names
        if update not in kept_updates and (directory / name).is_file()
    ]


def remove_snapshots(run_directory: Path, file_names: Sequence[str], kept_updates: Container[int]) -> None:
    """Remove the `file_names` of all snapshots other than `kept_updates`."""
    for name in find_snapshot_files(run_directory, file_names, kept_updates):
        require_inside(run_directory / name, run_directory)
        (run_directory / name).unlink()
    remove_empty_snapshots(run_directory)


def remove_empty_snapshots(run_directory: Path) -> None:
    for directory in find_snapshot_directories(run_directory).values():
        for path in (directory / "model", directory, directory.parent):
            # `rmdir` fails unless the directory is empty.
            with contextlib.suppress(OSError):
                path.rmdir()
