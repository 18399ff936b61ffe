"""Reader for ConvoKit's `utterances.jsonl`, in which a conversation is a reply tree."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ndg_rl.corpus.dialogue import Record
from ndg_rl.corpus.formats.grouping import group_rows
from ndg_rl.corpus.formats.json_values import read_json_sequence, read_json_values
from ndg_rl.corpus.formats.split_column import find_split_column
from ndg_rl.corpus.formats.trees import Node, split_branches
from ndg_rl.corpus.source import Source


class _Utterance(NamedTuple):
    conversation_id: str
    line_number: int
    id: str
    parent_id: str | None
    timestamp: float | None
    speaker: str
    text: str


def matches_format(source: Source, head_lines: list[str]) -> bool:
    head_text = "".join(head_lines)
    has_fields = all(
        re.search(rf'"({key_pattern})"\s*:', head_text)
        for key_pattern in ("reply[-_]to", "conversation_id|root")
    )
    return source.name.name == "utterances.jsonl" or (has_fields and '"turns"' not in head_text)


def read_records(source: Source) -> Iterator[Record]:
    splits_by_conversation = _read_splits(source)
    for utterance_rows in group_rows(source, map(tuple, _read_utterances(source))):
        utterances = [_Utterance(*row) for row in utterance_rows]
        if all(utterance.timestamp is not None for utterance in utterances):
            utterances.sort(key=lambda utterance: utterance.timestamp or 0)
        for branch in _split_conversation(utterances, source):
            turns = [(utterance.speaker, utterance.text) for utterance in branch]
            yield Record(
                turns,
                branch[0].line_number,
                splits_by_conversation.get(branch[0].conversation_id),
                branch[0].conversation_id,
            )


def _read_utterances(source: Source) -> Iterator[_Utterance]:
    for line_number, fields in read_json_values(source):
        # "root" and "user" are the names in ConvoKit's older corpora.
        has_required_fields = (
            type(fields) is dict and "id" in fields and isinstance(fields.get("text", 0), str | None)
        )
        if (
            not has_required_fields
            or (conversation_id := fields.get("conversation_id", fields.get("root"))) is None
        ):
            raise source.make_error(
                line_number, 'a ConvoKit utterance requires the keys "id", "conversation_id" and "text".'
            )
        parent_id, timestamp = fields.get("reply-to", fields.get("reply_to")), fields.get("timestamp")
        speaker = fields.get("speaker", fields.get("user"))
        utterance_id, speaker_name = str(fields["id"]), "" if speaker is None else str(speaker)
        # Some corpora mark the root as a reply to itself.
        parent_id = None if parent_id is None or str(parent_id) == utterance_id else str(parent_id)
        timestamp = timestamp if isinstance(timestamp, int | float) else None
        yield _Utterance(
            str(conversation_id),
            line_number,
            utterance_id,
            parent_id,
            timestamp,
            speaker_name,
            fields["text"] or "",
        )


def _split_conversation(utterances: list[_Utterance], source: Source) -> Iterator[list[_Utterance]]:
    if all(utterance.parent_id is None for utterance in utterances):
        yield utterances
        return
    nodes = [Node(utterance.id, utterance.parent_id, utterance.line_number) for utterance in utterances]
    for _, branch_indices in split_branches(nodes, source):
        yield [utterances[index] for index in branch_indices]


def _read_splits(source: Source) -> dict[str, str | None]:
    """Return the split of each conversation id, from the `conversations.json` in the directory of `source`."""
    if not (metadata_source := source.find_sibling("conversations.json")) or not metadata_source.read_head():
        return {}
    # The object is streamed as alternating keys and values.
    members = itertools.batched(read_json_sequence(metadata_source, "{}"), 2, strict=False)
    metadata_by_conversation: dict[str, tuple[int, dict[str, Any]]] = {}
    for member in members:
        (line_number, conversation_id), (_, fields) = member[0], member[-1]
        if isinstance(fields, dict):
            metadata_by_conversation[str(conversation_id)] = (
                line_number,
                fields["meta"] if isinstance(fields.get("meta"), dict) else fields,
            )
    metadata_source.settings = source.settings
    split_column = find_split_column(
        [cells for _, cells in itertools.islice(metadata_by_conversation.values(), 50)], metadata_source, 1
    )
    if not split_column:
        return {}
    return {
        conversation_id: split_column.parse_split(cells.get(split_column.name), metadata_source, line_number)
        for conversation_id, (line_number, cells) in metadata_by_conversation.items()
    }
