"""Scoring of saved dialogues under any reward."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ndg_rl.corpus import Dialogue, Episode, dialogue_to_json, formats, read_corpus
from ndg_rl.corpus.archives import find_sources
from ndg_rl.corpus.dialogue import build_dialogue
from ndg_rl.corpus.formats import jsonl
from ndg_rl.corpus.formats.json_values import read_json_values
from ndg_rl.corpus.source import Source
from ndg_rl.errors import InputError
from ndg_rl.models.model import ModelSource, load_model
from ndg_rl.models.speakers import infer_addressees
from ndg_rl.rewards.registry import RewardSource, resolve_reward
from ndg_rl.rewards.scoring import score_components

_DIALOGUE_BATCH_SIZE = 128
_REPLY_BATCH_SIZE = 1024


def read_saved_dialogues(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the dialogues at `path` as JSON, with a `rewards` key on the turns to score. Empty turns are kept.

    In a file from `ndg simulate`, those are the agent's turns. In a corpus, they are all turns but the first.
    """
    with tempfile.TemporaryDirectory(prefix="ndg-") as temporary_directory:
        candidate_sources = (
            find_sources(Source.from_path(path), Path(temporary_directory)) if path.exists() else []
        )
        sources = [source for source, _ in formats.detect_formats(candidate_sources, "auto")]
        is_simulated = [*map(_is_simulation_output, sources)]
        if any(is_simulated):
            if not all(is_simulated):
                raise InputError(
                    f"{path} contains both a corpus and output of ndg simulate. Score them separately."
                )
            for source in sources:
                yield from _read_simulated_dialogues(source)
            return
    yield from map(_mark_replies, read_corpus(path, keep_empty=True))


def _is_simulation_output(source: Source) -> bool:
    try:
        _, record = next(read_json_values(source), (0, None))
    except InputError:
        return False
    # A task's corpus has `opener_turns` too, but no `ending`.
    is_task_corpus = isinstance(record, dict) and "scenario" in record and record.keys() <= {*Episode._fields}
    return isinstance(record, dict) and "opener_turns" in record and not is_task_corpus


def _read_simulated_dialogues(source: Source) -> Iterator[dict[str, Any]]:
    for line_number, value in read_json_values(source):
        records = jsonl.read_records(source, [(line_number, value)])
        turns = dialogue_to_json(turn for record in records for turn in build_dialogue(record.turns))["turns"]
        if not (
            isinstance(value, dict) and "opener_turns" in value and len(value.get("turns", ())) == len(turns)
        ):
            raise source.make_error(
                line_number,
                'expected a dialogue from ndg simulate, with "opener_turns" and "turns", like the first record.',
            )
        reward_mask = (isinstance(turn, dict) and turn.get("rewards") is not None for turn in value["turns"])
        yield value | {
            "turns": [
                turn | {"rewards": {}} if has_rewards else turn
                for turn, has_rewards in zip(turns, reward_mask, strict=True)
            ]
        }


def _mark_replies(dialogue: Dialogue) -> dict[str, Any]:
    """Return `dialogue` as JSON, with an empty `rewards` object on every turn but the first."""
    record = dialogue_to_json(dialogue)
    for turn in record["turns"][1:]:
        turn["rewards"] = {}
    return record


def rescore_dialogues(
    dialogues: Iterable[Dialogue | dict[str, Any]],
    reward: RewardSource = "default",
    model: ModelSource = None,
) -> Iterator[dict[str, Any]]:
    """Yield each of `dialogues` as JSON, with the values of `reward` under the `rewards` key of its scored turns.

    Every turn but the first is scored, or the turns that `read_saved_dialogues` marked. A plugin's `turn.answer` is
    the next turn, or "", and `turn.done` is true for the last scored turn. Speakers unknown to `model` map to "anyone".
    """
    loaded_model, resolved_reward = load_model(model), resolve_reward(reward)
    for batch in itertools.batched(dialogues, _DIALOGUE_BATCH_SIZE, strict=False):
        records = [dialogue if isinstance(dialogue, dict) else _mark_replies(dialogue) for dialogue in batch]
        replies = (
            reply
            for record in records
            for reply in _iterate_marked_turns(record["turns"], set(loaded_model.speakers))
        )
        for rows in itertools.batched(replies, _REPLY_BATCH_SIZE, strict=False):
            turns, histories, answers, is_last, speakers, addressees = zip(*rows, strict=True)
            texts = [turn["text"] for turn in turns]
            scores = score_components(
                histories,
                texts,
                resolved_reward,
                loaded_model,
                speakers=speakers,
                addressees=addressees,
                answers=answers,
                done=is_last,
            )
            for index, turn in enumerate(turns):
                turn["rewards"] = {
                    name: float(values[index])
                    for name, values in {"total": scores.total, **scores.components}.items()
                }
        yield from records


def _iterate_marked_turns(turns: list[dict[str, Any]], known_speakers: set[str]) -> Iterator[tuple[Any, ...]]:
    """Yield `(turn, history, answer, is_last, speaker, addressee)` for each of `turns` that has a `rewards` key."""
    speakers, texts = [turn["speaker"] for turn in turns], (*(turn["text"] for turn in turns), "")
    marked_indices = [index for index, turn in enumerate(turns) if "rewards" in turn]
    addressees = infer_addressees(speakers)
    for index in marked_indices:
        names = (name if name in known_speakers else None for name in (speakers[index], addressees[index]))
        yield turns[index], texts[:index], texts[index + 1], index == marked_indices[-1], *names
