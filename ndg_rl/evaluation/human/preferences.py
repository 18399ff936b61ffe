"""Reading and writing of preference pairs, in TRL's conversational format."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ndg_rl import storage
from ndg_rl.corpus.formats.json_values import read_json_values
from ndg_rl.corpus.formats.speech import extract_text_parts
from ndg_rl.corpus.source import Source
from ndg_rl.words import find_common_prefix

_ROLE_LABEL_PATTERN = re.compile(r"(?:\A\s*|\n)(?:Human|User|Assistant):")
_SENTENCE_END_PATTERN = re.compile(r"[.?!]\s|[\n\u3002\uff01\uff1f]")


class Preference(NamedTuple):
    history: tuple[str, ...]
    chosen: str
    rejected: str

    def to_json(self) -> dict[str, Any]:
        """Return a TRL record, in which roles alternate and the prompt's last turn has the role "user"."""
        roles = [("assistant", "user")[(len(self.history) - index) % 2] for index in range(len(self.history))]
        return {
            "prompt": [
                {"role": role, "content": text} for role, text in zip(roles, self.history, strict=True)
            ],
            "chosen": [{"role": "assistant", "content": self.chosen}],
            "rejected": [{"role": "assistant", "content": self.rejected}],
        }


def write_preferences(pairs: Iterable[Preference], output_path: Path, overwrite: bool) -> None:
    with storage.open_output_path(output_path, overwrite) as path:
        lines = (json.dumps(pair.to_json(), ensure_ascii=False) + "\n" for pair in pairs)
        path.write_text("".join(lines), encoding="utf-8", errors="backslashreplace")


def read_preferences(path: str | os.PathLike[str]) -> Iterator[Preference]:
    """Yield the pairs in `path`, JSON Lines in any TRL format: text or messages, explicit or implicit prompt."""
    source = Source.from_required_file(path, "file of pairs")
    for line_number, value in read_json_values(source):
        try:
            fields = {name.lower(): field for name, field in value.items()}
            prompt, chosen, rejected = (
                _parse_turns(field, source, line_number)
                for field in (fields.get("prompt") or [], fields["chosen"], fields["rejected"])
            )
            if prompt[1:] and not prompt[-1]:  # A transcript's prompt ends with the reply's label.
                prompt.pop()
            if chosen[:-1] != rejected[:-1]:
                raise source.make_error(
                    line_number, "chosen and rejected may differ only in their last message."
                )
            if not prompt and len(chosen) == 1 and isinstance(fields["chosen"], str):
                yield _split_shared_prompt(chosen[0], rejected[0])
            else:
                yield Preference(tuple(chosen[:-1] or prompt), chosen[-1], rejected[-1])
        except AttributeError, KeyError, TypeError, IndexError:
            raise source.make_error(
                line_number, 'expected an object with "prompt", "chosen" and "rejected".'
            ) from None


def _parse_turns(value: Any, source: Source, line_number: int) -> list[str]:
    """Return the texts of a list of messages, of a "Human: ... Assistant: ..." transcript, or of one plain text."""
    if not isinstance(value, str):
        contents = (message["content"] for message in value if message.get("role") != "system")
        return [" ".join(extract_text_parts(content, source, line_number)).strip() for content in contents]
    if not _ROLE_LABEL_PATTERN.match(value):
        return [value.strip()]
    return [text.strip() for text in _ROLE_LABEL_PATTERN.split(value)[1:]]


def _split_shared_prompt(chosen: str, rejected: str) -> Preference:
    """Split off the common prefix of `chosen` and `rejected` as the prompt, at its last sentence or word boundary."""
    common_prefix = find_common_prefix([chosen, rejected])
    boundaries = [*_SENTENCE_END_PATTERN.finditer(common_prefix)] or [*re.finditer(r"\s", common_prefix)]
    prompt_length = boundaries[-1].end() if boundaries else 0
    history = (chosen[:prompt_length].strip(),) if prompt_length else ()
    return Preference(history, chosen[prompt_length:].strip(), rejected[prompt_length:].strip())
