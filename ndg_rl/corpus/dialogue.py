"""Dialogue types, and their conversion to and from JSON values."""

import itertools
import json
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}
TASK_KEYS = ("scenario", "opener_turns", "last_moves", "calls")
RESULT_KEYS = ("outcome", "ending", "lasted", "partner")


class Turn(NamedTuple):
    speaker: str
    text: str


Dialogue = tuple[Turn, ...]
# A (speaker, text) pair before cleaning. The speaker is "" if the corpus does not specify one.
RawTurn = tuple[str, str]


class ToolCall(NamedTuple):
    """A call of a task's tool, and its result. Only the caller observes them."""

    turn: int
    """The index, among all public turns, of the caller's turn that follows the call."""
    text: str
    result: str


def interleave_calls[T](
    turns: Sequence[T], calls: Iterable[ToolCall], convert_call: Callable[[ToolCall], tuple[T, T]]
) -> tuple[T, ...]:
    """Return `turns` with the two items of `convert_call` inserted for each of `calls`, which must be in order."""
    items = list(turns)
    for index, call in enumerate(calls):
        position = call.turn + 2 * index
        items[position:position] = convert_call(call)
    return tuple(items)


def build_view(history: Sequence[str], calls: Iterable[ToolCall], turn_index: int) -> tuple[str, ...]:
    """Return the public `history` as the speaker of the turn `turn_index` observes it, with its own `calls`."""
    own_calls = (call for call in calls if (call.turn - turn_index) % 2 == 0)
    return interleave_calls(history, own_calls, lambda call: (call.text, call.result))


class Episode(NamedTuple):
    """A dialogue of a task, with the scenario in which it was played."""

    turns: Dialogue
    scenario: Any
    opener_turns: int = 1
    """The index of side 0's first turn."""
    last_moves: tuple[str, ...] = ()
    """The final moves of side 0 and side 1 after the dialogue, if the task defines them."""
    outcome: Any = None
    """The recorded outcome. `ndg simulate` writes a list with one outcome per side."""
    rewards: tuple[Any, ...] = ()
    """The recorded rewards of each turn, or None for a turn without rewards. It is empty if no turn has rewards."""
    calls: tuple[ToolCall, ...] = ()
    """The tool calls of both sides, in order. They are not among `turns`."""

    def to_view(self, side: int) -> Episode:
        """Return the episode as `side` observes it: each of its calls and the result are two more turns."""
        if not self.calls:
            return self
        side_calls = [call for call in self.calls if (call.turn - self.opener_turns) % 2 == side]

        def convert_call(call: ToolCall) -> tuple[Turn, Turn]:
            addressee = self.turns[call.turn - 1 if call.turn else min(1, len(self.turns) - 1)].speaker
            return Turn(self.turns[call.turn].speaker, call.text), Turn(addressee, call.result)

        return self._replace(
            turns=interleave_calls(self.turns, side_calls, convert_call),
            opener_turns=self.opener_turns + 2 * sum(call.turn < self.opener_turns for call in side_calls),
            rewards=self.rewards and interleave_calls(self.rewards, side_calls, lambda _: (None, None)),
            calls=(),
        )


class Record(NamedTuple):
    """A dialogue as parsed by a format reader, with its line number and metadata."""

    turns: Sequence[RawTurn]
    line_number: int
    split: str | None = None
    """The split that the corpus assigns to the dialogue."""
    group_key: str | None = None
    """A key shared by dialogues that must be in the same split, such as the branches of one conversation."""
    task: dict[str, Any] | None = None
    """The values of `TASK_KEYS`, if the dialogue has a scenario."""
    is_plain_lines: bool = False
    """Whether the turns are only consecutive lines or rows, which may be unrelated messages."""
    results: dict[str, Any] | None = None
    """The values of `RESULT_KEYS`, and under "rewards" a list with one item per turn."""


class SpeakerNameCache(dict[str, str]):
    """Maps each speaker name, ignoring case and surrounding whitespace, to its first spelling in the input."""

    def canonicalize_name(self, name: str) -> str:
        return self.setdefault(name.strip().casefold(), name.strip())


def dialogue_to_json(dialogue: Iterable[Turn]) -> dict[str, Any]:
    """Return the JSON object that represents `dialogue` on disk."""
    return {"turns": [{"speaker": speaker, "text": text} for speaker, text in dialogue]}


def build_dialogue(turns: Iterable[RawTurn]) -> Dialogue:
    """Return `turns` as a `Dialogue`, naming an unnamed speaker "a" at even indices and "b" at odd indices."""
    return tuple([Turn(speaker or "ab"[index % 2], text) for index, (speaker, text) in enumerate(turns)])


def parse_split_label(label: str) -> str | None:
    """Return the split that `label` names, as in "dialogues_dev.txt", or None unless it names exactly one."""
    split_names = {
        SPLIT_NAMES[word] for word in re.findall(r"[^\W\d_]+", label.lower()) if word in SPLIT_NAMES
    }
    return split_names.pop() if len(split_names) == 1 else None


def infer_split_from_path(path: PurePath) -> str | None:
    """Return the split named by a word in the file name of `path`, or else by a parent directory's full name."""
    directory_splits = (
        SPLIT_NAMES.get(directory.name.lower().partition(".")[0]) for directory in path.parents
    )
    return parse_split_label(path.name) or next(filter(None, directory_splits), None)


def chunk_turns[T](turns: Iterable[T], chunk_size: int) -> Iterator[list[T]]:
    """Yield `turns` in chunks of `chunk_size`. A single trailing turn is appended to the last chunk."""
    iterator = iter(turns)
    chunk = list(itertools.islice(iterator, chunk_size))
    while len(next_chunk := list(itertools.islice(iterator, chunk_size))) > 1:
        yield chunk
        chunk = next_chunk
    if chunk:
        yield chunk + next_chunk


def parse_task(
    dialogue_fields: Mapping[str, Any], turn_count: int, make_error: Callable[[str], Exception]
) -> dict[str, Any]:
    """Validate and return the `TASK_KEYS` of `dialogue_fields`. `make_error` creates the error for an invalid one."""
    task_fields = {key: dialogue_fields[key] for key in TASK_KEYS if dialogue_fields.get(key) is not None}
    opener_turn_count, last_moves = task_fields.get("opener_turns", 1), task_fields.get("last_moves", ())
    if type(opener_turn_count) is not int or opener_turn_count < 0:
        raise make_error(
            f'"opener_turns" must be a non-negative integer; got {reprlib.repr(opener_turn_count)}.'
        )
    if not isinstance(last_moves, list | tuple) or [type(move) for move in last_moves] not in (
        [],
        [str, str],
    ):
        raise make_error(f'"last_moves" must be a list of two strings; got {reprlib.repr(last_moves)}.')
    _validate_calls(task_fields.get("calls", ()), turn_count, make_error)
    _require_json(task_fields, make_error)
    return task_fields


def _validate_calls(calls: Any, turn_count: int, make_error: Callable[[str], Exception]) -> None:
    min_turn_index = 0
    for call in calls if isinstance(calls, list | tuple) else [calls]:
        match call:
            case {"turn": int(turn_index), "text": str(), "result": str()} if (
                call is not calls and min_turn_index <= turn_index < turn_count
            ):
                min_turn_index = turn_index
            case _:
                raise make_error(
                    '"calls" must be a list of objects with the strings "text" and "result", and a "turn" from 0 to '
                    f"{turn_count - 1} in ascending order; got {reprlib.repr(call)}."
                )


def parse_results(
    dialogue_fields: Mapping[str, Any], turn_items: Sequence[Any], make_error: Callable[[str], Exception]
) -> dict[str, Any]:
    """Return the `RESULT_KEYS` fields of the dialogue `dialogue_fields`, and the rewards in `turn_items`, if any."""
    result_fields = {key: dialogue_fields[key] for key in RESULT_KEYS if dialogue_fields.get(key) is not None}
    rewards = [item.get("rewards") if type(item) is dict else None for item in turn_items]
    if rewards.count(None) < len(rewards):
        result_fields["rewards"] = rewards
    _require_json(result_fields, make_error)
    return result_fields


def episode_to_json(episode: Episode) -> dict[str, Any]:
    """Return the JSON object that represents `episode` on disk, with the rewards stored in each turn."""
    fields = episode._asdict()
    if calls := fields.pop("calls"):
        fields["calls"] = [ToolCall(*call)._asdict() for call in calls]
    if rewards := fields.pop("rewards"):
        turns = zip(dialogue_to_json(episode.turns)["turns"], rewards, strict=False)
        fields["turns"] = [turn | {"rewards": reward} for turn, reward in turns] + [
            *episode.turns[len(rewards) :]
        ]
    return fields


def _require_json(fields: Mapping[str, Any], make_error: Callable[[str], Exception]) -> None:
    for key, value in fields.items():
        try:
            json.dumps(value, sort_keys=True)
        except (TypeError, ValueError, RecursionError) as cause:
            raise make_error(f'"{key}" is not JSON-serializable ({cause}).') from None
