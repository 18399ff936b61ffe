"""Detect the role of each table column or JSON record key."""

import functools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from ndg_rl.corpus.source import Source
from ndg_rl.errors import make_unknown_name_error


def _expand_names(stems: str, suffixes: str = "") -> list[str]:
    return [stem + suffix for stem in stems.split() for suffix in ("", *suffixes.split())]


# Recognized column names, normalized by `normalize_column_name`, in descending order of likelihood.
_TEXT_KEYS = _expand_names("text utterance message content body msg sentence", "text body content s parts")
_TEXT_KEYS += _expand_names("line dialogue dialog comment transcript value parts opener openers")
_PAIR_KEYS = _expand_names(
    "instruction-output instruction-response prompt-response prompt-completion prompt-reply question-answer "
    "context-response history-response input-output input-response query-response source-target "
    "message-reply message-response text-reply text-response utterance-response user-assistant user-bot "
    "human-assistant human-bot"
)
_SPEAKER_STEMS = "speaker sender author character role from user name who person participant"
_SPEAKER_STEMS += " agent actor interlocutor party nickname nick"
_SPEAKER_KEYS = _expand_names(_SPEAKER_STEMS, "name username role id")
_DIALOGUE_KEYS = _expand_names(
    "conversation dialogue dialog conv convo chat session messagetree tree", "id no number name"
)
_CHANNEL_KEYS, _THREAD_KEYS = (
    _expand_names("channel room", "id name"),
    _expand_names("thread", "id no number name ts"),
)
_SCENE_KEYS = _expand_names("show movie film play season episode act scene", "id no number")
_TURN_NUMBER_KEYS = _expand_names("turn", "id no number index idx") + _expand_names(
    "utteranceidx utteranceindex messageindex"
)
_POSITION_KEYS = _expand_names("order position sequence seq")
_TIMESTAMP_KEYS = _expand_names(
    "timestamp timestampms ts datetime createdat created createtime sentat date time"
)
_PARENT_KEYS = _expand_names("parent parentmessage parentcomment parentpost", "id uuid")
_REPLY_TARGET_KEYS = _expand_names("replyto inreplyto inresponseto", "id messageid statusid tweetid")
_MESSAGE_ID_KEYS = _expand_names("messageid commentid utteranceid tweetid id uuid postid")
_METADATA_KEYS = {
    *_SPEAKER_KEYS,
    *_DIALOGUE_KEYS,
    *_CHANNEL_KEYS,
    *_THREAD_KEYS,
    *_SCENE_KEYS,
    *_TURN_NUMBER_KEYS,
    *_POSITION_KEYS,
    *_TIMESTAMP_KEYS,
}
NO_TEXT_COLUMN_MESSAGE = "none of {!s:.300} is a recognized text column name. Specify one with --text-column."


class Columns(NamedTuple):
    """The column names for each role. A row's text or speaker comes from the first listed column that it has."""

    text: list[str]
    reply: list[str]
    speaker: list[str]
    dialogue: list[str]
    order: list[str]
    split: list[str]
    id_and_parent_id: list[str]
    """The id column and the parent id column, if the rows form reply trees."""


@functools.lru_cache(4096)
def normalize_column_name(name: object) -> str:
    """Return `name` case-folded and without whitespace or punctuation."""
    return re.sub(r"[\W_]", "", str(name).casefold())


def find_pair_keys(keys: Collection[str]) -> list[str]:
    """Return the first recognized [prompt key, reply key] pair in `keys`, or an empty list."""
    return next(
        (
            pair_keys
            for pair_name in _PAIR_KEYS
            if (pair_keys := pair_name.split("-"))[0] in keys and pair_keys[1] in keys
        ),
        [],
    )


def is_text_key(name: object) -> bool:
    return normalize_column_name(name) in _TEXT_KEYS


def is_turn_record(item: object) -> bool:
    """Return whether `item` is a mapping with a recognized text key and a recognized speaker key."""
    keys = {*map(normalize_column_name, item)} if isinstance(item, Mapping) else set()
    return not (keys.isdisjoint(_TEXT_KEYS) or keys.isdisjoint(_SPEAKER_KEYS))


def score_header(column_names: Iterable[str], text_column: str | None = None) -> int:
    """Return 1 plus the number of recognized `column_names`, or 0 if none is a text column.

    If `text_column` is set, it is the only name that counts as a text column.
    """
    normalized_names = {*map(normalize_column_name, column_names)}
    text_keys = normalized_names.intersection(
        [normalize_column_name(text_column)] if text_column else _TEXT_KEYS + find_pair_keys(normalized_names)
    )
    return 1 + len(text_keys | (normalized_names & _METADATA_KEYS)) if text_keys else 0


def find_columns(
    sample_rows: list[dict[str, Any]], source: Source, line_number: int, is_nested: bool
) -> Columns:
    """Return the columns for every role except the split, given the first rows in `sample_rows`.

    Columns specified in `source.settings` take precedence. The others are detected by name.
    """
    settings, column_names = source.settings, [*dict.fromkeys(name for row in sample_rows for name in row)]
    values_by_key = {
        normalize_column_name(name): [str(row[name]).strip() for row in sample_rows if name in row]
        for name in column_names
    }
    unassigned_keys = set(values_by_key)

    def assign_columns(
        requested_name: str | None, candidate_keys: Iterable[str], max_count: int | None = 1
    ) -> list[str]:
        if requested_name == "":
            return []
        if requested_name and normalize_column_name(requested_name) not in values_by_key:
            raise source.make_error(
                line_number, make_unknown_name_error("column", requested_name, column_names)
            )
        keys = (
            [key for key in candidate_keys if key in unassigned_keys][:max_count]
            if requested_name is None
            else [normalize_column_name(requested_name)]
        )
        if keys and sum(normalize_column_name(name) == keys[0] for name in sample_rows[0]) > 1:
            raise source.make_error(line_number, f"two columns are named {keys[0]!r}. Rename one.")
        unassigned_keys.difference_update(keys[:1])
        return [name for key in keys for name in column_names if normalize_column_name(name) == key]

    pair_keys = (
        []
        if settings.speaker_column or unassigned_keys & {"speaker", "sender", "role"}
        else find_pair_keys(unassigned_keys)
    )
    # "utterance" and "line" are often row numbers, so numeric columns are ranked last.
    text_keys = sorted(
        (key for key in _TEXT_KEYS if key in unassigned_keys),
        key=lambda key: "".join(values_by_key[key]).isdigit(),
    )
    if not (text_columns := assign_columns(settings.text_column or None, pair_keys[:1] or text_keys, None)):
        raise source.make_error(line_number, NO_TEXT_COLUMN_MESSAGE.format(column_names))
    reply_columns = assign_columns(
        settings.reply_column,
        pair_keys[1:] if pair_keys[:1] == [normalize_column_name(text_columns[0])] else [],
    )
    # An "id" column with repeated values is not a row number. It identifies dialogues in a table, and speakers in a
    # JSON dialogue.
    id_keys = ["id"] if len({*values_by_key.get("id", ())}) < len(values_by_key.get("id", ())) else []
    speaker_columns = assign_columns(
        settings.speaker_column, [] if reply_columns else _SPEAKER_KEYS + id_keys * is_nested, None
    )
    dialogue_columns = [
        name for requested_name in settings.dialogue_columns for name in assign_columns(requested_name, [])
    ]
    if not settings.dialogue_columns:
        dialogue_columns = assign_columns(None, _DIALOGUE_KEYS)
        if not (dialogue_columns or is_nested):
            dialogue_columns = assign_columns(None, _CHANNEL_KEYS) + assign_columns(
                None, _THREAD_KEYS
            ) or assign_columns(None, id_keys)
        # Dialogue ids may restart in each episode. Without a scene column, "act" is a dialogue act label, such as
        # "question".
        has_scenes = any(key.startswith("scene") for key in unassigned_keys)
        dialogue_columns = (
            assign_columns(None, [key for key in _SCENE_KEYS if has_scenes or key[:3] != "act"], None)
            + dialogue_columns
        )
    # "order" may be a purchase order number, so it takes precedence over a timestamp only if it includes 0 or 1.
    counter_keys = [key for key in _POSITION_KEYS if {"0", "1"} & {*values_by_key.get(key, ())}]
    position_keys = [key for key in _POSITION_KEYS if len({*values_by_key.get(key, ())}) == len(sample_rows)]
    # Among the turns of a JSON dialogue, a plain "time" may be a duration.
    timestamp_keys = [
        key
        for key in _TIMESTAMP_KEYS
        if not (is_nested and key == "time" and ":" not in str(values_by_key.get(key)))
    ]
    order_keys = (
        _TURN_NUMBER_KEYS + counter_keys + timestamp_keys + position_keys
        if dialogue_columns or is_nested
        else timestamp_keys
    )
    order_columns = assign_columns(settings.order_column, order_keys)
    order_columns += assign_columns(
        None, ["time"] if [*map(normalize_column_name, order_columns)] == ["date"] else []
    )
    # A linear chat can also have messages that quote earlier ones, but they are fewer than half of the rows.
    reply_target_keys = [key for key in _REPLY_TARGET_KEYS if key in unassigned_keys and not is_nested]
    parent_keys = _PARENT_KEYS + [
        key
        for key in reply_target_keys
        if 2 * sum(value not in ("", "None") for value in values_by_key[key]) >= len(sample_rows)
    ]
    tree_id_columns = (
        []
        if reply_columns
        else assign_columns(None, _MESSAGE_ID_KEYS)[:1] + assign_columns(None, parent_keys)[:1]
    )
    return Columns(
        text_columns,
        reply_columns,
        speaker_columns,
        dialogue_columns,
        order_columns,
        [],
        tree_id_columns if len(tree_id_columns) == 2 else [],
    )
