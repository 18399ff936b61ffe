"""Loading of the openers and scenarios from which dialogues start."""

import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ndg_rl.corpus import read_episodes, read_openers, read_split, sample_items
from ndg_rl.errors import InputError
from ndg_rl.models.model import Model
from ndg_rl.tasks.contract import History, Task
from ndg_rl.tasks.definition import overrides_any
from ndg_rl.tasks.runner import TaskRunner

ScenarioSource = str | os.PathLike[str] | Iterable[Any]
OpenerSource = str | os.PathLike[str] | Iterable[str | Sequence[str]]

MAX_OPENER_COUNT = 200_000


def to_history(value: object) -> History:
    """Convert `value`, a single message or a list of turns, to a `History`."""
    turns = [value] if isinstance(value, str) else value
    if not isinstance(turns, list | tuple) or not all(isinstance(text, str) for text in turns):
        raise InputError(
            f'A history must be a list of strings, such as ["Hi!", "Hello."]; got {value!r:.80}.'
        )
    return tuple(map(str, turns))


def load_openers(source: OpenerSource, split: str = "train", use_all_turns: bool = False) -> list[History]:
    """Load openers from `source`: a file, a data directory's `split`, or an iterable of messages or histories.

    A stored dialogue contributes its first turn or, with `use_all_turns`, every turn that has a reply.
    """
    if isinstance(source, str | os.PathLike):
        dialogues = read_split(source, split) if Path(source).is_dir() else read_openers(source)
        turns = (
            turn
            for dialogue in dialogues
            for turn in dialogue[: max(len(dialogue) - 1, 1) if use_all_turns else 1]
        )
        max_count = MAX_OPENER_COUNT if Path(source).is_dir() else sys.maxsize - 1
        openers: list[History] = sample_items(((turn.text,) for turn in turns), max_count)
    else:
        openers = [to_history(opener) for opener in (source if isinstance(source, Iterable) else [source])]
    if not openers:
        raise InputError(f"There are no openers in {source!s:.200}; expected at least one.")
    return openers


def get_held_out_openers(model: Model, task: Task) -> list[History] | None:
    """Return the test openers of `model`, or None if it has none or `task` defines how dialogues open."""
    if model.openers is None or task.partner_opens or overrides_any(task, "opening"):
        return None
    return [(text,) for text in model.openers.test]


def load_scenarios(source: ScenarioSource, task_runner: TaskRunner, split: str = "train") -> list[Any]:
    """Load scenarios from `source`: a dialogue file, a data directory's `split`, or an iterable of scenarios."""
    if isinstance(source, str | os.PathLike):
        stored_scenarios = (episode.scenario for episode in read_episodes(source, split))
        scenarios = task_runner.expand_variants(sample_items(stored_scenarios, MAX_OPENER_COUNT))
    else:
        scenarios = [*map(task_runner.freeze_scenario, source)]
    if not scenarios:
        raise InputError(f"There are no scenarios in {source!s:.200}; expected at least one.")
    return scenarios


def load_start_arguments(
    data_path: str | os.PathLike[str] | None, task_runner: TaskRunner, split: str, use_all_turns: bool = False
) -> dict[str, Any]:
    """Return the `Simulator` keyword arguments for the path `data_path`, which is the value of `--data`.

    The result has "scenarios" if the task has a goal and `data_path` contains scenarios, and otherwise "openers".
    """
    if data_path is None:
        return {}
    if task_runner.has_goal and _has_scenarios(data_path, split):
        return {"scenarios": load_scenarios(data_path, task_runner, split)}
    return {"openers": load_openers(data_path, split, use_all_turns)}


def _has_scenarios(data_path: str | os.PathLike[str], split: str) -> bool:
    try:
        return next(read_episodes(data_path, split), None) is not None
    except InputError:
        return False
