"""Inspect a JSON value to find the wrappers around its dialogues, their turn lists and their split labels."""

from collections.abc import Mapping
from typing import Any

from ndg_rl.corpus.dialogue import SPLIT_NAMES
from ndg_rl.corpus.formats.columns import (
    find_pair_keys,
    is_text_key,
    is_turn_record,
    normalize_column_name,
    score_header,
)
from ndg_rl.corpus.formats.split_column import SplitColumn, find_split_column, is_explicit_split_name
from ndg_rl.corpus.formats.trees import find_replies_key
from ndg_rl.corpus.source import Source

TURNS_KEYS = ("turns", "messages", "conversations", "conversation", "dialogue", "dialog", "utterances")
_MAX_WRAPPER_DEPTH = 4


def is_pair(item: Any, sequence_type: Any = list | tuple) -> bool:
    has_two_items = isinstance(item, sequence_type) and len(item) == 2
    return has_two_items and isinstance(item[0], str | int | None) and isinstance(item[1], str | None)


def flatten_record(item: Any) -> dict[str, Any]:
    """Return `item` as a table row. For example, {"author": {"name": ...}} becomes the column "author.name"."""
    if not isinstance(item, Mapping):
        return {"speaker": item[0], "text": item[1]} if is_pair(item) else {"text": item}
    cells = {str(name): cell for name, cell in item.items() if not isinstance(cell, dict)}
    nested_objects = ((name, cell) for name, cell in item.items() if isinstance(cell, dict))
    return cells | {f"{name}.{key}": value for name, cell in nested_objects for key, value in cell.items()}


def find_turn_list(value: Any, source: Source) -> tuple[str, Any]:
    """Return the key and the list of turns in `value`. The list is None if `value` is not a dialogue."""
    if not isinstance(value, Mapping):
        return "", value if isinstance(value, list | tuple) else None
    lists_by_key = {
        normalize_column_name(key): member
        for key, member in value.items()
        if isinstance(member, list | tuple)
    }
    requested_key = (
        "" if source.settings.reply_column else normalize_column_name(source.settings.text_column or "")
    )
    if key := next((key for key in (requested_key, *TURNS_KEYS) if key and key in lists_by_key), ""):
        return key, lists_by_key[key]
    # Under a key such as "content", records with speakers are turns; other records are parts of one turn.
    has_reply = source.settings.reply_column or (
        lists_by_key and find_pair_keys({*map(normalize_column_name, value)})
    )
    for key, items in () if has_reply else lists_by_key.items():
        if items and is_text_key(key) and all(map(is_turn_record, items)):
            return key, items
    return "", None


def unwrap_value(
    value: Any, source: Source, line_number: int, depth: int = 0
) -> list[tuple[Any, str | None]]:
    """Return the dialogues, trees and rows in `value`, if it has any, each with the split that a wrapper assigns."""
    turns_key, items = find_turn_list(value, source)
    children: list[tuple[Any, str | None]]
    if items is None and not score_header(flatten_record(value), source.settings.text_column):
        if _has_alternative_replies(value):
            return []
        # `value` maps ids or split names to dialogues, or has one list of dialogues among other fields.
        members = value.items() if isinstance(value, Mapping) and depth < _MAX_WRAPPER_DEPTH else ()
        children = []
        for name, member in members:
            first_item = member[0] if member and isinstance(member, list) else member
            split = SPLIT_NAMES.get(normalize_column_name(name).removesuffix("set").removesuffix("data"))
            is_container = isinstance(first_item, dict) or (
                split and first_item and isinstance(first_item, list) and not is_pair(first_item)
            )
            if is_container and unwrap_value(first_item, source, line_number, depth + 1):
                children.append((member, split))
        if not children or (len(children) not in (1, len(value)) and not all(split for _, split in children)):
            return []
    elif not items or is_pair(items[0]) or depth > _MAX_WRAPPER_DEPTH:
        return [(value, None)]
    elif find_turn_list(items[0], source)[1] is None:
        has_pair_rows = (
            depth
            and not turns_key
            and find_pair_keys({*map(normalize_column_name, flatten_record(items[0]))})
        )
        has_trees = all(find_replies_key(item) is not None for item in items) and any(
            has_replies(item, source) for item in items
        )
        if not (has_pair_rows or has_trees):
            return [(value, None)]
        children = [(item, None) for item in items]
    else:
        children = [(item, None) for item in items]
    child_ids = {id(child) for child, _ in children}
    members = value.items() if isinstance(value, Mapping) else ()
    metadata = {name: member for name, member in members if id(member) not in child_ids}
    wrapper_split = read_record_split(metadata, None, source, line_number)
    return [
        (item, split or child_split or wrapper_split)
        for child, child_split in children
        for item, split in unwrap_value(child, source, line_number, depth + 1) or [(child, None)]
    ]


def _has_alternative_replies(value: Any) -> bool:
    """Return whether `value` has a sentence under an unrecognized key, and a list of alternative replies to it."""
    if (replies_key := find_replies_key(value)) is None or normalize_column_name(replies_key) == "comments":
        return False
    return any(isinstance(field, str) and (" " in field or "?" in field) for field in value.values())


def get_metadata(value: Any) -> dict[str, Any]:
    """Return the flattened fields of the dialogue or wrapper `value`, excluding texts, lists and task data."""
    if not isinstance(value, Mapping) or value.keys() == {"turns"}:
        return {}
    fields = {key: field for key, field in value.items() if key not in ("scenario", "outcome", "state")}
    return {
        name: cell
        for name, cell in flatten_record(fields).items()
        if not (type(cell) is list or is_text_key(name))
    }


def read_record_split(
    value: Any, split_column: SplitColumn | None, source: Source, line_number: int
) -> str | None:
    """Return the split in `split_column` of `value`, or else in a key of `value` whose name indicates a split."""
    cells = get_metadata(value)
    if not (split_column and split_column.name in cells):
        requested_column = source.settings.split_column
        candidate_cells = {
            name: cell for name, cell in cells.items() if requested_column or is_explicit_split_name(name)
        }
        split_column = (
            find_split_column([candidate_cells], source, line_number, is_optional=True)
            if candidate_cells
            else None
        )
    return split_column.parse_split(cells[split_column.name], source, line_number) if split_column else None


def has_replies(value: Any, source: Source) -> bool:
    replies_key = find_replies_key(value)
    return replies_key is not None and any(
        score_header(flatten_record(reply), source.settings.text_column) for reply in value[replies_key]
    )
