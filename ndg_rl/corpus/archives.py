"""List the files of an input, which may be a file, a directory or an archive, including nested archives."""

import bz2
import gzip
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import IO, Any

from ndg_rl.corpus import limits
from ndg_rl.corpus.source import Source
from ndg_rl.errors import InputError, MissingPathError

_DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".tgz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_CORRUPTION_ERRORS = (EOFError, OSError, RuntimeError, ValueError, zlib.error, lzma.LZMAError)


def find_sources(
    input_source: Source, temporary_directory: Path, output_directory: Path | None = None
) -> list[Source]:
    """Return the files of `input_source`, sorted by name, excluding hidden files and those in `output_directory`.

    Archives are extracted into `temporary_directory`.
    """
    if not (path := input_source.path).exists():
        raise MissingPathError(f"There is no file or directory at {path}.")
    if not path.is_dir() and not path.is_file():
        raise InputError(
            f"{path} is a pipe or a device; expected a file or directory. Save its contents to a file first."
        )
    file_paths = (
        sorted(file_path for file_path in path.rglob("*") if file_path.is_file()) if path.is_dir() else [path]
    )
    if output_directory and path.resolve() in output_directory.resolve().parents:
        file_paths = [
            file_path for file_path in file_paths if file_path.parent.resolve() != output_directory.resolve()
        ]
    root_name = PurePosixPath(path.resolve().name if path.is_dir() else path.name)
    sources: list[Source] = []
    for index, file_path in enumerate(file_paths):
        relative_path = PurePosixPath(file_path.relative_to(path).as_posix())
        if not _is_hidden(relative_path):
            source = replace(
                input_source, path=file_path, display_name=str(file_path), name=root_name / relative_path
            )
            sources += _ArchiveExtractor(source, temporary_directory / str(index)).extract_files(source, 0)
    sources_by_name = {source.name: source for source in sources}
    for source in sources:
        source.sources_by_name = sources_by_name
    return sorted(sources, key=lambda source: source.name)


def _is_hidden(name: PurePosixPath) -> bool:
    return any(part.startswith((".", "__MACOSX", "~$")) and part != ".." for part in name.parts)


class _ArchiveExtractor:
    """Extracts an archive and its nested archives under one limit on total size and file count.

    Members are written under sequential numbers and links are not followed, so no member name can resolve to a path
    outside `temporary_directory`.
    """

    def __init__(self, root_source: Source, temporary_directory: Path) -> None:
        self.root_source, self.temporary_directory = root_source, temporary_directory
        proportional_limit = max(
            limits.RATIO_EXEMPT_BYTES, limits.MAX_COMPRESSION_RATIO * root_source.path.stat().st_size
        )
        self.byte_limit = min(proportional_limit, limits.MAX_EXTRACTED_BYTES)
        self.byte_count = self.file_count = 0

    def extract_files(self, source: Source, depth: int) -> list[Source]:
        if source.suffix not in (".zip", ".tar", *_DECOMPRESSORS):
            return [source]
        if depth > limits.MAX_ARCHIVE_DEPTH:
            raise InputError(
                f"{source.display_name}: archive nesting exceeds the depth limit of {limits.MAX_ARCHIVE_DEPTH}."
            )
        try:
            members = list(self._extract_members(source))
        except InputError:
            raise
        except (*_CORRUPTION_ERRORS, tarfile.TarError, zipfile.BadZipFile) as error:
            raise InputError(f"{source.display_name} cannot be extracted: {error}") from error
        if depth:
            source.path.unlink()
        return [file for member in members for file in self.extract_files(member, depth + 1)]

    def _extract_members(self, source: Source) -> Iterator[Source]:
        if source.suffix in _DECOMPRESSORS:
            name = source.name.with_suffix(".tar" if source.suffix == ".tgz" else "")
            path = self._write_member(_DECOMPRESSORS[source.suffix](source.path))
            yield replace(source, path=path, name=name)
            return
        for member_name, stream in (_open_zip_members if source.suffix == ".zip" else _open_tar_members)(
            source.path
        ):
            relative_path = PurePosixPath(member_name.replace("\\", "/").lstrip("/"))
            path = self._write_member(stream)
            if not _is_hidden(relative_path):
                yield replace(
                    source,
                    path=path,
                    display_name=f"{source.display_name}/{relative_path}",
                    name=source.name / relative_path,
                )

    def _write_member(self, stream: IO[bytes]) -> Path:
        self.file_count += 1
        if self.file_count > limits.MAX_ARCHIVE_FILES:
            raise InputError(
                f"{self.root_source.display_name} exceeds the limit of {limits.MAX_ARCHIVE_FILES:,} files."
            )
        self.temporary_directory.mkdir(parents=True, exist_ok=True)
        path = self.temporary_directory / str(self.file_count)
        with stream, path.open("wb") as file:
            while block := stream.read(2**20):
                self.byte_count += len(block)
                if self.byte_count > self.byte_limit:
                    raise InputError(
                        f"{self.root_source.display_name} extracts to more than {self.byte_limit:,} bytes, "
                        "the limit for its size. If you trust the archive, extract it manually."
                    )
                file.write(block)
        return path


def _open_zip_members(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if not member.filename.endswith("/"):
                yield member.filename, archive.open(member)


def _open_tar_members(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    with tarfile.open(path, "r:") as archive:
        for member in archive:
            if member.isfile() and (stream := archive.extractfile(member)):
                yield member.name, stream
