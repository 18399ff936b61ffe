"""Reader for JSON and Python values: dialogues, such as chat `messages`, and records that are table rows."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ndg_rl.corpus.dialogue import (
    Episode,
    Record,
    episode_to_json,
    parse_results,
    parse_task,
)
from ndg_rl.corpus.formats.assembly import assemble_dialogues
from ndg_rl.corpus.formats.columns import NO_TEXT_COLUMN_MESSAGE, normalize_column_name, score_header
from ndg_rl.corpus.formats.json_structure import (
    TURNS_KEYS,
    find_turn_list,
    flatten_record,
    get_metadata,
    has_replies,
    is_pair,
    read_record_split,
    unwrap_value,
)
from ndg_rl.corpus.formats.json_values import read_json_values
from ndg_rl.corpus.formats.split_column import find_split_column
from ndg_rl.corpus.formats.trees import find_replies_key, split_nested_branches
from ndg_rl.corpus.source import Source

# Distinguishes a sentence from a name: it has final punctuation, or two lowercase words after the first word.
_SENTENCE = re.compile(r"[.?!\u2026\u3002\uff01\uff1f\u061f\u0964]\s*$| [^\W\dA-Z]\S* (\S+ )*[^\W\dA-Z]")


_STRING = r'"(?:[^"\\]|\\.)*"'


class _Entry(NamedTuple):
    """A dialogue, reply tree or table row, extracted from its wrappers."""

    line_number: int
    value: Any
    split: str | None
    """The split that a wrapper assigns."""
    key: str
    items: Any
    """The dialogue's list of turns, stored under `key`, or None for a tree or a row."""


def matches_format(source: Source, head_lines: list[str]) -> bool:
    head_text = "".join(head_lines)
    # Many .json files are not corpora, so the suffix alone is insufficient.
    if source.suffix == ".json":
        has_rows = re.search(r"\[\s*\{", head_text) and score_header(re.findall(r'"([^"]*)"\s*:', head_text))
        has_lists = re.search(rf'^\[\s*\[\s*[\["{{]|"({"|".join(TURNS_KEYS)})"\s*:\s*\[', head_text)
        return bool(has_rows or has_lists or is_string_array(head_lines))
    is_json = re.match(r'[\[\s]*\{\s*"|\[[\[\s]*"[^"]*"\s*[,\]]', head_text)
    return source.suffix in (".jsonl", ".ndjson") or bool(is_json)


def is_string_array(head_lines: list[str]) -> bool:
    """Return whether `head_lines` start a single array of strings, as opposed to one array per line."""
    has_array_per_line = len(head_lines) > 1 and head_lines[1].startswith("[")
    return not has_array_per_line and bool(re.match(rf"\[\s*{_STRING}\s*[,\]]", "".join(head_lines)))


def read_records(
    source: Source, numbered_values: Iterable[tuple[int, Any]] | None = None
) -> Iterator[Record]:
    """Yield the dialogues in `source`, or in the (line number, value) pairs of `numbered_values` if it is passed."""
    entries = _read_entries(source, read_json_values(source) if numbered_values is None else numbered_values)
    first_entries = list(itertools.islice(entries, 50))
    # A pair of strings is (speaker, text), unless most first elements are sentences: then it is (prompt, reply).
    first_elements = [
        str(item[0]) for entry in first_entries for item in entry.items or () if is_pair(item, list)
    ]
    sentences = {text for text in first_elements if _SENTENCE.search(text[:200])}
    has_exchange_pairs = source.settings.speaker_column == "" or len(sentences) > len(first_elements) / 2
    has_trees = any(entry.items is None and has_replies(entry.value, source) for entry in first_entries)

    def is_row(entry: _Entry) -> bool:
        return entry.items is None and not (has_trees and isinstance(entry.value, Mapping))

    sample_rows = [get_metadata(entry.value) for entry in first_entries if not is_row(entry)]
    # `settings.split_column` may also name a key of a wrapper, or of the turns.
    split_column, requested_key = None, normalize_column_name(source.settings.split_column or "")
    if sample_rows:
        turn_keys = (
            normalize_column_name(name)
            for entry in first_entries
            for item in (entry.items or ())[:1]
            for name in flatten_record(item)
        )
        is_optional = (
            not requested_key or requested_key in turn_keys or any(entry.split for entry in first_entries)
        )
        split_column = find_split_column(sample_rows, source, first_entries[0].line_number, is_optional)
    entry_groups = itertools.groupby(
        itertools.chain(first_entries, entries), lambda entry: (is_row(entry), entry.split)
    )
    for (is_row_group, wrapper_split), entry_group in entry_groups:
        if is_row_group:
            for record in assemble_dialogues(
                ((entry.line_number, flatten_record(entry.value)) for entry in entry_group), source
            ):
                yield record._replace(split=record.split or wrapper_split) if wrapper_split else record
            continue
        for entry in entry_group:
            split = read_record_split(entry.value, split_column, source, entry.line_number) or wrapper_split
            records = (
                _read_tree(entry, source)
                if entry.items is None
                else _read_dialogue(entry, source, has_exchange_pairs)
            )
            for record in records:
                yield record._replace(split=split) if split else record


def _read_entries(source: Source, numbered_values: Iterable[tuple[int, Any]]) -> Iterator[_Entry]:
    for line_number, value in numbered_values:
        value = episode_to_json(value) if isinstance(value, Episode) else value
        for unwrapped_value, split in unwrap_value(value, source, line_number) or [(value, None)]:
            yield _Entry(line_number, unwrapped_value, split, *find_turn_list(unwrapped_value, source))


def _read_tree(entry: _Entry, source: Source) -> Iterator[Record]:
    if not score_header(cells := flatten_record(entry.value), source.settings.text_column):
        raise source.make_error(entry.line_number, NO_TEXT_COLUMN_MESSAGE.format([*cells]))
    # The tree structure determines the turn order, and only the root specifies the split.
    source = replace(source, settings=replace(source.settings, order_column="", split_column=""))
    group_key = None
    for branch in split_nested_branches(entry.value, source, entry.line_number):
        group_key = group_key or ascii(branch[0])
        for record in assemble_dialogues(
            ((entry.line_number, flatten_record(item)) for item in branch), source, is_nested=True
        ):
            yield record._replace(group_key=group_key)


def _read_dialogue(entry: _Entry, source: Source, has_exchange_pairs: bool) -> list[Record]:
    line_number, value, _, turns_key, turn_items = entry
    if turns_key != "turns":
        return _read_turns(turn_items, turns_key, source, line_number, has_exchange_pairs)
    make_error = functools.partial(source.make_error, line_number)
    result_fields = parse_results(value, turn_items, make_error) or None
    task_fields = (
        parse_task(value, len(turn_items), make_error) if value.get("scenario") is not None else None
    )
    if not task_fields and not (result_fields and "rewards" in result_fields):
        records = _read_turns(turn_items, turns_key, source, line_number, has_exchange_pairs)
        return [record._replace(results=result_fields) for record in records] if result_fields else records
    # A turn's index determines its side and its rewards, so a dropped turn is replaced by an empty one.
    records_by_turn = (_read_turns([item], turns_key, source, line_number, False) for item in turn_items)
    turns = [
        next((turn for record in turn_records for turn in record.turns), ("", ""))
        for turn_records in records_by_turn
    ]
    return [Record(turns, line_number, task=task_fields, results=result_fields)]


def _read_turns(
    turn_items: Any, turns_key: str, source: Source, line_number: int, has_exchange_pairs: bool
) -> list[Record]:
    """Return the dialogue in the turn list `turn_items`, or several if the turns have dialogue ids or parent ids."""
    if turns_key == normalize_column_name(
        source.settings.text_column
    ):  # --text-column names this list, not a key in it.
        source = replace(source, settings=replace(source.settings, text_column=None))
    column_flags, turns = source.settings.column_flags, []
    column_flags.pop("split_column", None)
    is_native_format = turns_key == "turns" and not column_flags
    for turn_item in turn_items:
        is_plain_turn = (
            is_native_format
            and type(turn_item) is dict
            and (len(turn_item) == 2 or find_replies_key(turn_item) is None)
        )
        if is_plain_turn and type(turn_item.get("speaker")) is type(turn_item.get("text")) is str:
            turns.append((turn_item["speaker"], turn_item["text"]))
        elif any(column_flags.values()) or not (isinstance(turn_item, str) or is_pair(turn_item)):
            return [
                *assemble_dialogues(
                    ((line_number, flatten_record(row)) for row in turn_items), source, is_nested=True
                )
            ]
        elif isinstance(turn_item, str):
            turns.append(("", turn_item))
        else:
            first_element, text = "" if turn_item[0] is None else str(turn_item[0]), turn_item[1] or ""
            speaker = "" if "speaker_column" in column_flags else first_element
            turns += (
                [("a", first_element), ("b", text)]
                if has_exchange_pairs and type(turn_item) is list
                else [(speaker, text)]
            )
    return [Record(turns, line_number)]
