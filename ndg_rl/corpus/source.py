"""An input file, with encoding detection and line-based reading."""

import functools
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from ndg_rl.corpus import limits
from ndg_rl.corpus.settings import PrepareSettings
from ndg_rl.corpus.summary import Summary
from ndg_rl.errors import InputError, MissingPathError

_SAMPLE_BYTES = 2**22
_HEAD_CHARACTERS = 2**16
# Matches the UTF-8 bytes of accents, quotation marks and emoji, which Windows-1252 would decode incorrectly.
_UTF_8_SEQUENCES = re.compile(rb"\xc3[\x80-\xbf]|\xe2\x80|\xf0\x9f")


def detect_encoding(sample: bytes) -> str:
    """Return the encoding of a file that starts with `sample`: a Unicode encoding or Windows-1252.

    Detection of other code pages is unreliable. For those, this returns "utf-8", so that decoding raises an error.
    """
    from chardet import EncodingEra, detect

    encoding_era = EncodingEra.MODERN_WEB | EncodingEra.LEGACY_MAC
    detected_encoding = detect(
        sample, encoding_era=encoding_era, max_bytes=_SAMPLE_BYTES, compat_names=False
    )["encoding"]
    if not detected_encoding or detected_encoding.startswith(("utf-8", "utf-16", "utf-32")):
        return detected_encoding or "utf-8"
    is_cp1252_compatible = sample.decode(detected_encoding, "replace") == sample.decode("cp1252", "replace")
    return (
        "cp1252"
        if is_cp1252_compatible and not (sample.isascii() or _UTF_8_SEQUENCES.search(sample))
        else "utf-8"
    )


@dataclass(eq=False)
class Source:
    path: Path
    """The location of the file on disk."""
    display_name: str
    """The name used in error messages. It is empty for dialogues passed from Python."""
    name: PurePosixPath
    """The path starting at the name of the user's input, without a compression suffix."""
    settings: PrepareSettings
    summary: Summary
    """The summary in which the reader counts dropped items."""
    sources_by_name: dict[PurePosixPath, Source] = field(default_factory=dict, repr=False)
    """All files of the same input, keyed by `name`."""
    is_used: bool = False

    @classmethod
    def from_path(cls, path: Path, encoding: str | None = None) -> Source:
        """Return a standalone source for `path`, whose split labels are not validated."""
        settings = PrepareSettings(encoding=encoding, resplit=True)
        return cls(path, str(path), PurePosixPath(path.name), settings, Summary())

    @classmethod
    def from_required_file(cls, path: str | os.PathLike[str], description: str) -> Source:
        """Return `from_path(path)`. Raise an error that contains `description` if `path` is not a file."""
        if not Path(path).is_file():
            raise MissingPathError(f"There is no {description} at {path}.")
        return cls.from_path(Path(path))

    @property
    def suffix(self) -> str:
        return self.name.suffix.lower()

    def make_error(self, line_number: int, message: object) -> InputError:
        return InputError(
            f"{f'{self.display_name}, line' if self.display_name else 'Dialogue'} {line_number}: {message}"
        )

    def find_sibling(self, name: str, level_count: int = 1) -> Source | None:
        """Return the file `name` in the nearest of this file's first `level_count` parent directories, or None."""
        for parent in self.name.parents[:level_count]:
            if sibling := self.sources_by_name.get(parent / name):
                sibling.is_used = True
                return sibling
        is_extracted = self.display_name != str(self.path)
        for directory in () if is_extracted else self.path.absolute().parents[:level_count]:
            if (directory / name).is_file():
                return Source.from_path(directory / name, self.settings.encoding)
        return None

    @functools.cached_property
    def encoding(self) -> str:
        with self.path.open("rb") as file:
            return self.settings.encoding or detect_encoding(file.read(_SAMPLE_BYTES + 1))

    def read_chunks(self, chunk_size: int | None = None) -> Iterator[str]:
        """Yield the decoded text in chunks of `chunk_size` characters, or by line if it is None.

        Line endings are normalized to "\\n".
        """
        line_number = 1
        with self.path.open(encoding=self.encoding, errors="surrogateescape") as file:
            read_text = file.read if chunk_size else file.readline
            try:
                while text := read_text(chunk_size or limits.MAX_LINE_LENGTH + 1):
                    if len(text) > limits.MAX_LINE_LENGTH:
                        raise self.make_error(line_number, limits.LINE_TOO_LONG_MESSAGE)
                    if "\0" in text:
                        raise self._make_decoding_error(
                            line_number + text.count("\n", 0, text.index("\0")), "has a NUL"
                        )
                    if not text.isascii():
                        text.encode()  # Raises on the surrogate escapes of undecodable bytes.
                        text = text.replace("\ufeff", "")
                    yield text
                    line_number += text.count("\n") if chunk_size else 1
            except UnicodeEncodeError as error:
                raise self._make_decoding_error(
                    line_number + error.object.count("\n", 0, error.start)
                ) from None
            except UnicodeError:
                raise self._make_decoding_error(line_number) from None

    def read_lines(self) -> Iterator[tuple[int, str]]:
        """Yield (line number, stripped line) for each non-blank line."""
        for line_number, line in enumerate(self.read_chunks(), 1):
            if line := line.strip():
                yield line_number, line

    def read_head(self) -> list[str]:
        """Return up to 50 leading non-blank lines, for format detection. The last line may be truncated."""
        text = next(self.read_chunks(_HEAD_CHARACTERS), "")
        return list(itertools.islice(filter(None, map(str.strip, text.split("\n"))), 50))

    def _make_decoding_error(self, line_number: int, error_description: str = "") -> InputError:
        error_hint = (
            "Save the file as UTF-8, or run ndg prepare with its --encoding, such as cp1252 or cp1251."
        )
        return self.make_error(
            line_number, f"this line {error_description or f'is not {self.encoding}'}. {error_hint}"
        )
