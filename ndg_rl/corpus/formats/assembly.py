"""Assemble rows into dialogues. A row is a table line or a JSON record, and contains one or more turns."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any
from unicodedata import normalize

from ndg_rl.corpus import limits
from ndg_rl.corpus.dialogue import RawTurn, Record, SpeakerNameCache, build_dialogue, chunk_turns
from ndg_rl.corpus.formats.columns import Columns, find_columns, is_turn_record, normalize_column_name
from ndg_rl.corpus.formats.grouping import group_rows
from ndg_rl.corpus.formats.order import sort_chronologically
from ndg_rl.corpus.formats.speech import (
    SYSTEM_MESSAGE_REASON,
    drop_non_speech_turns,
    extract_text_parts,
    is_speech,
)
from ndg_rl.corpus.formats.split_column import find_split_column
from ndg_rl.corpus.formats.text import has_speaker_labels, parse_labelled_turns
from ndg_rl.corpus.formats.trees import Node, contains_reply_text, split_branches
from ndg_rl.corpus.source import Source

# A row's line number, and its cells by column name.
Row = tuple[int, dict[str, Any]]
# A parsed row: its dialogue key (starting with the split), line number, timestamp, turns and, in a reply tree, its id
# and its parent's id.
_Message = tuple[list[str], int, str, list[RawTurn], list[str]]
_TURN_SEPARATOR = re.compile(r"__eo[ut]__|\|\|\||</s>|<eos>|\[SEP\]")
_LIST_LITERAL = re.compile(r"(?s)\[['\"{].*\]$")


def assemble_dialogues(rows: Iterable[Row], source: Source, is_nested: bool = False) -> Iterator[Record]:
    """Yield the dialogues in `rows`. `is_nested` is whether `rows` is the turn list of a JSON dialogue."""
    row_iterator, chunk_size = iter(rows), source.settings.piece_turns
    if not (first_rows := list(itertools.islice(row_iterator, 50))):
        return
    columns = find_columns([cells for _, cells in first_rows], source, first_rows[0][0], is_nested)
    assigned_columns = {*columns.text, *columns.reply, *columns.speaker}
    sample_rows = [
        {name: cell for name, cell in cells.items() if name not in assigned_columns}
        for _, cells in first_rows
    ]
    if split_column := find_split_column(sample_rows, source, first_rows[0][0], is_optional=is_nested):
        # Within one JSON dialogue, only a column whose name indicates a split may separate its turns.
        columns = columns._replace(split=[split_column.name] * (split_column.is_strict or not is_nested))
    displayed_columns = columns._replace(text=columns.text[:1], speaker=columns.speaker[:1])
    role_descriptions = (
        f"{role}: {' + '.join(column_names)}"
        for role, column_names in zip(
            ("text", "reply", "speaker", "dialogue", "order", "split", "link"), displayed_columns, strict=True
        )
        if column_names
    )
    source.summary.add_note(f"Columns read as {', '.join(role_descriptions)}.")
    sample_texts = [
        str(_get_first_cell(cells, columns.text))
        for _, cells in first_rows
        if not (columns.speaker or is_nested)
    ]
    has_dialogue_cells = sum(map(_contains_turns, sample_texts)) > len(first_rows) / 2
    messages = _parse_messages(
        itertools.chain(first_rows, row_iterator), source, columns, has_dialogue_cells, is_nested
    )
    if split_column and columns.split:
        # "dev" and "Validation" name the same split, so rows are grouped by the parsed split, not the raw label.
        messages = (
            (
                [split_column.parse_split(dialogue_key[0], source, line_number) or "", *dialogue_key[1:]],
                line_number,
                timestamp,
                turns,
                id_and_parent_id,
            )
            for dialogue_key, line_number, timestamp, turns, id_and_parent_id in messages
        )
    if is_transcript := not (
        columns.dialogue or columns.reply or columns.id_and_parent_id or has_dialogue_cells or is_nested
    ):
        source.summary.add_note(
            f"Rows were split every {chunk_size} turns. Pass --dialogue-columns to group them instead."
        )
    message_groups: Iterable[list[_Message]] = ([message] for message in messages)
    if columns.dialogue or columns.id_and_parent_id or (columns.split and (is_transcript or is_nested)):
        message_groups = group_rows(source, messages)
    elif is_transcript or is_nested:
        message_groups = chunk_turns(messages, limits.MAX_DIALOGUE_TURNS + 1)
    for message_group in message_groups:
        dialogue_keys, line_numbers, timestamps, turn_lists, _ = zip(*message_group, strict=True)
        row_order = (
            sort_chronologically([*timestamps], source, line_numbers[0])
            if len({*timestamps}) > 1
            else range(len(message_group))
        )
        split = (dialogue_keys[0][0] or None) if columns.split else None
        if columns.id_and_parent_id and _is_tree(message_group, source, columns, is_nested):
            yield from _read_tree([message_group[index] for index in row_order], source, split)
            continue
        turns = _concatenate_turns([turn_lists[index] for index in row_order])
        turns = [*build_dialogue(turns)] if columns.reply else drop_non_speech_turns(turns, source.summary)
        # Rows whose contexts start with the same two turns come from the same dialogue.
        group_key = str(turns[:2]) if columns.reply and len(message_group) == 1 and len(turns) > 2 else None
        for chunk in chunk_turns(turns, chunk_size) if is_transcript else [turns]:
            yield Record(chunk, line_numbers[0], split, group_key, is_plain_lines=is_transcript)


def _is_tree(message_group: list[_Message], source: Source, columns: Columns, is_nested: bool) -> bool:
    """Return whether the parent ids in `message_group` define a reply tree.

    Raise `InputError` if no parent id matches a row and no other column identifies the dialogue.
    """
    id_pairs = [id_and_parent_id for *_, id_and_parent_id in message_group]
    row_ids = {row_id for row_id, _ in id_pairs} - {""}
    has_edge = any(parent_id in row_ids and parent_id != row_id for row_id, parent_id in id_pairs)
    if columns.dialogue or is_nested:
        return has_edge and 2 * sum(bool(parent_id) for _, parent_id in id_pairs) >= len(id_pairs)
    if not has_edge and any(parent_id for _, parent_id in id_pairs):
        id_column, parent_column = columns.id_and_parent_id
        raise source.make_error(
            message_group[0][1],
            f"no value of {parent_column!r} is in {id_column!r}, so the rows form no reply tree. "
            "Specify the dialogue column with --dialogue-columns.",
        )
    return True


def _read_tree(message_group: list[_Message], source: Source, split: str | None) -> Iterator[Record]:
    nodes = [
        Node(row_id, parent_id or None, line_number)
        for _, line_number, _, _, (row_id, parent_id) in message_group
    ]
    line_by_id: dict[str, int] = {}
    for node in nodes:
        if node.id and node.id in line_by_id:
            raise source.make_error(
                node.line_number,
                f"the id {node.id[:40]!r} is also on line {line_by_id[node.id]}, so its replies are ambiguous. "
                "Specify the dialogue column with --dialogue-columns.",
            )
        line_by_id[node.id] = node.line_number
    for root_index, branch_indices in split_branches(nodes, source):
        turns = drop_non_speech_turns(
            [turn for index in branch_indices for turn in message_group[index][3]], source.summary
        )
        group_key = ascii((message_group[root_index][0], nodes[root_index].id, message_group[root_index][3]))
        yield Record(turns, nodes[branch_indices[0]].line_number, split, group_key)


def _reject_nested_turns(cells: dict[str, Any], columns: Columns, source: Source, line_number: int) -> None:
    """Raise `InputError` if `cells` has nested turns, which would be lost by reading the row as one turn."""
    for name, cell in cells.items():
        if not cell or name in columns.text or (type(cell) is not list and "." not in name):
            continue
        nested_record = cell[0] if type(cell) is list and isinstance(cell[0], dict) else {}
        # An attachment also has a text and an author, but under different keys than the row.
        has_same_keys = all(
            any(column_name.partition(".")[0] in nested_record for column_name in column_names)
            for column_names in (columns.text, columns.speaker)
        )
        if (
            has_same_keys
            or contains_reply_text(name, cell)
            or (not columns.speaker and is_turn_record(nested_record))
        ):
            raise source.make_error(
                line_number,
                f"this record has text in {columns.text[0]!r} and nested turns in {name!r}. "
                "Specify which to read with --text-column.",
            )


def _parse_messages(
    rows: Iterable[Row], source: Source, columns: Columns, has_dialogue_cells: bool, is_nested: bool
) -> Iterator[_Message]:
    dialogue_key: list[str] = []
    timestamp, speaker_names = "", SpeakerNameCache()
    for line_number, cells in rows:
        if not is_nested and cells.keys().isdisjoint(columns.text + columns.speaker):
            raise source.make_error(
                line_number, f"this record has no {columns.text[0]!r}, unlike earlier records."
            )
        dialogue_key = _compute_dialogue_key(cells, columns.split + columns.dialogue, dialogue_key)
        # A row without a timestamp inherits the previous row's, so that it is sorted after that row.
        timestamp = (
            " ".join(str(_get_first_cell(cells, [name])) for name in columns.order).strip() or timestamp
        )
        speaker_cell, text = _get_first_cell(cells, columns.speaker), _get_first_cell(cells, columns.text)
        if isinstance(speaker_cell, list):
            raise source.make_error(line_number, "the speaker is a list; expected one record per turn.")
        speaker = speaker_names.canonicalize_name(str(speaker_cell))
        # A spreadsheet or a data frame writes 7 as 7.0 in a column that has empty cells.
        id_and_parent_id = [
            str(_get_first_cell(cells, [name])).strip().removesuffix(".0")
            for name in columns.id_and_parent_id
        ]
        if not (columns.reply or source.settings.text_column):
            _reject_nested_turns(cells, columns, source, line_number)
        turns: list[RawTurn] = []
        if not is_speech(cells if is_nested else {"subtype": cells.get("subtype")}):
            source.summary.dropped_turns[SYSTEM_MESSAGE_REASON] += 1
        elif has_dialogue_cells or columns.reply:
            text_parts = extract_text_parts(text, source, line_number)
            if has_dialogue_cells and isinstance(text, str) and _LIST_LITERAL.match(text):
                raise source.make_error(
                    line_number, "the text cell contains a serialized list. Save the table as JSON Lines."
                )
            turns = [
                turn
                for text_part in text_parts
                for turn in _parse_cell_turns(text_part, speaker, source, has_dialogue_cells)
            ]
            reply = _TURN_SEPARATOR.sub(
                "", " ".join(extract_text_parts(_get_first_cell(cells, columns.reply), source, line_number))
            )
            turns = (turns or [(speaker, "")]) + [("", reply.strip())] * bool(columns.reply)
        elif speaker or is_nested or all(cells.get(name) is None for name in columns.speaker):
            turns = [(speaker, " ".join(extract_text_parts(text, source, line_number)))]
        else:
            source.summary.dropped_turns["no speaker"] += 1
        # A dropped row is still yielded if it has an id, to connect its replies to its parent.
        if turns or id_and_parent_id:
            yield dialogue_key, line_number, timestamp, turns, id_and_parent_id


def _get_first_cell(cells: dict[str, Any], column_names: list[str]) -> Any:
    return next((cells[name] for name in column_names if cells.get(name) is not None), "")


def _contains_turns(cell: str) -> bool:
    return has_speaker_labels(cell.split("\n")) or bool(
        _TURN_SEPARATOR.search(cell) or _LIST_LITERAL.match(cell)
    )


def _parse_cell_turns(cell: str, speaker: str, source: Source, allow_speaker_labels: bool) -> list[RawTurn]:
    """Return the turns in `cell`, which contains an entire dialogue or the context of a reply."""
    if allow_speaker_labels and has_speaker_labels(lines := cell.split("\n")):
        return parse_labelled_turns([*filter(None, map(str.strip, lines))], source.summary)
    return [(speaker, text) for text in map(str.strip, _TURN_SEPARATOR.split(cell)) if text]


def _compute_dialogue_key(
    cells: dict[str, Any], column_names: list[str], previous_key: list[str]
) -> list[str]:
    """Return the row's dialogue key: the values of `cells` in the columns `column_names`.

    An empty cell inherits its value from `previous_key`, because a spreadsheet writes a merged cell's value only in
    its first row.
    """
    key_values = [normalize("NFKC", str(_get_first_cell(cells, [name]))).strip() for name in column_names]
    for index, name in enumerate(column_names):
        # In a channel, an empty thread cell means that the message belongs to no thread.
        is_unthreaded = (
            index and normalize_column_name(name).startswith("thread") and cells.get(column_names[index - 1])
        )
        if (
            previous_key
            and cells.get(name) is not None
            and key_values[:index] == previous_key[:index]
            and not is_unthreaded
        ):
            key_values[index] = key_values[index] or previous_key[index]
    return key_values


def _concatenate_turns(turn_lists: list[list[RawTurn]]) -> list[RawTurn]:
    """Concatenate the turns of `turn_lists`. If every row overlaps the previous row, each overlap is included once."""
    start_indices = [0] + [
        max(
            (
                overlap_length
                for overlap_length in range(1, len(texts))
                if previous_texts[-overlap_length:] == texts[:overlap_length]
            ),
            default=0,
        )
        for previous_texts, texts in itertools.pairwise(
            [text for _, text in turn_list] for turn_list in turn_lists
        )
    ]
    is_chain = all(start_indices[1:])
    return [
        turn
        for turn_list, start_index in zip(turn_lists, start_indices, strict=True)
        for turn in turn_list[start_index if is_chain else 0 :]
    ]
