"""Reader for ParlAI's two text formats, in which each line contains an utterance and its reply.

One format has `key:value` fields and ends an episode with `episode_done:True`. The ConvAI2 format numbers the lines
of each dialogue.
"""

import itertools
import re
from collections.abc import Iterator

from ndg_rl.corpus import limits
from ndg_rl.corpus.dialogue import RawTurn, Record
from ndg_rl.corpus.source import Source

_PERSONA = re.compile(r"(?i)(your|partner's) persona:")
_NUMBERED_LINE = re.compile(r"(\d{1,9})[^\S\t]+([^\t]*)\t?([^\t]*)")
# The episode index, the line number, the text, and the labels separated by |.
_Exchange = tuple[int, int, str, str]


def matches_format(source: Source, head_lines: list[str]) -> bool:
    key_patterns = ("text", "(labels|eval_labels|episode_done)")
    return any(
        all(re.search(rf"(?i)(^|\t){key_pattern}:", line) for key_pattern in key_patterns)
        for line in head_lines[:3]
    )


def matches_numbered_format(source: Source, head_lines: list[str]) -> bool:
    matches = filter(None, map(_NUMBERED_LINE.match, head_lines[:3]))
    return any(match[1] == "1" and (match[3] or _PERSONA.match(match[2])) for match in matches)


def read_records(source: Source, is_numbered: bool = False) -> Iterator[Record]:
    """Yield one record per episode of `source`, dropping persona lines and all labels but the first."""
    for _, exchanges in itertools.groupby(
        (_read_numbered_exchanges if is_numbered else _read_field_exchanges)(source),
        lambda exchange: exchange[0],
    ):
        episode_exchanges = list(itertools.islice(exchanges, limits.MAX_DIALOGUE_TURNS + 1))
        turns: list[RawTurn] = []
        for _, _, text, labels_text in episode_exchanges:
            lines, (label, *alternative_labels) = text.split("\\n"), labels_text.split("|")
            utterance_lines = [line for line in lines if not _PERSONA.match(line)]
            source.summary.dropped_turns.update(["persona line"] * (len(lines) - len(utterance_lines)))
            source.summary.dropped_turns.update(["alternative label"] * len(alternative_labels))
            raw_turns = (turn for turn in (("a", " ".join(utterance_lines)), ("b", label)) if turn[1])
            turns += [
                (speaker, re.sub(r"\\[nt]", " ", utterance).replace("__PIPE__", "|"))
                for speaker, utterance in raw_turns
            ]
        yield Record(turns, episode_exchanges[0][1])


def _read_field_exchanges(source: Source) -> Iterator[_Exchange]:
    episode_index = 0
    for line_number, line in source.read_lines():
        field_partitions = [field.partition(":") for field in line.split("\t") if field.strip()]
        fields = {key.strip().lower(): value.strip() for key, _, value in field_partitions}
        if not all(colon for _, colon, _ in field_partitions) or fields.keys().isdisjoint(("text", "labels")):
            raise source.make_error(
                line_number, "expected tab-separated ParlAI key:value fields, including text or labels."
            )
        yield (
            episode_index,
            line_number,
            fields.get("text", ""),
            fields.get("labels", fields.get("eval_labels", "")),
        )
        episode_index += fields.get("episode_done", "").lower() in ("true", "1")


def _read_numbered_exchanges(source: Source) -> Iterator[_Exchange]:
    episode_index = previous_number = 0
    for line_number, line in source.read_lines():
        if not (match := _NUMBERED_LINE.match(line)) or int(match[1]) not in (1, previous_number + 1):
            raise source.make_error(
                line_number, f"expected the number {previous_number + 1}, or 1 for a new dialogue, then text."
            )
        previous_number = int(match[1])
        episode_index += previous_number == 1
        yield episode_index, line_number, match[2], match[3]
