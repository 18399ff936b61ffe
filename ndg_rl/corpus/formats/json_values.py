"""Stream the values of a JSON Lines file, or the members of one large JSON array or object."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ndg_rl.corpus import limits
from ndg_rl.corpus.source import Source
from ndg_rl.errors import InputError

_DECODER = json.JSONDecoder(strict=False)
_NEXT_VALUE = re.compile(r"[^\s,:]|\Z")
_CHUNK_SIZE = 2**20


def read_json_values(source: Source) -> Iterator[tuple[int, Any]]:
    """Stream (line number, value) for the items of the top-level array in `source`, or its top-level values.

    Top-level values may be one per line or indented over several lines.
    """
    first_line, second_line, *_ = *source.read_head(), " ", " "
    is_indented = first_line in ("{", "[") or first_line.endswith(",")
    has_value_per_line = first_line[-1] in "]}" and second_line[0] in "[{"
    if has_value_per_line or (source.suffix in (".jsonl", ".ndjson") and not is_indented):
        return read_json_lines(source)
    return read_json_sequence(source, "[]" if first_line[0] == "[" else "")


def read_json_lines(source: Source) -> Iterator[tuple[int, Any]]:
    """Yield (line number, value) for each non-blank line of `source`."""
    for line_number, line in source.read_lines():
        try:
            yield line_number, _DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            raise _make_json_error(source, line_number, error) from None


def read_json_sequence(source: Source, brackets: str) -> Iterator[tuple[int, Any]]:
    """Yield (line number, value) for each value inside the outer `brackets` of `source`.

    Only a sliding window of the file is held in memory.
    """
    chunks = source.read_chunks(_CHUNK_SIZE)
    buffer, counted_offset, line_number = next(chunks, ""), 0, 1
    end_offset = buffer.find(brackets[0]) + 1 if brackets else 0
    while True:
        start_offset = next(_NEXT_VALUE.finditer(buffer, end_offset)).start()
        line_number, counted_offset = (
            line_number + buffer.count("\n", counted_offset, start_offset),
            start_offset,
        )
        try:
            value, end_offset = _DECODER.raw_decode(buffer, start_offset)
        except (ValueError, RecursionError) as error:
            error_offset = getattr(error, "pos", start_offset)
            is_truncated = len(buffer.rstrip()) - error_offset < 16 or str(error).startswith("Unterminated")
            if is_truncated and len(buffer) - start_offset > limits.MAX_LINE_LENGTH:
                raise source.make_error(line_number, limits.LINE_TOO_LONG_MESSAGE) from None
            if is_truncated and (chunk := next(chunks, "")):
                buffer, counted_offset, end_offset = buffer[start_offset:] + chunk, 0, 0
            elif buffer[start_offset:].rstrip() == brackets[1:]:
                return
            else:
                raise _make_json_error(
                    source, line_number + buffer.count("\n", start_offset, error_offset), error
                ) from None
        else:
            yield line_number, value


def _make_json_error(source: Source, line_number: int, error: Exception) -> InputError:
    if isinstance(error, RecursionError):
        return source.make_error(line_number, "the JSON is nested too deeply.")
    return source.make_error(
        line_number, f"the JSON is invalid or truncated ({getattr(error, 'msg', error)})."
    )
