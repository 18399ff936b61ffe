"""Dynamic validation of a task. The simulator runs it before the first dialogue."""

import copy
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ndg_rl.corpus.dialogue import ToolCall, build_view
from ndg_rl.decoding.protocol import ReplyGenerator
from ndg_rl.errors import InputError, PluginError
from ndg_rl.introspection import walk_code
from ndg_rl.models.model import Model, ModelSource, tokenize_briefs
from ndg_rl.models.streams import seeded
from ndg_rl.rewards.dull_replies import DullReplies
from ndg_rl.rewards.registry import RewardSource, resolve_reward
from ndg_rl.tasks.contract import History
from ndg_rl.tasks.registry import TaskSource, load_task, load_task_model
from ndg_rl.tasks.runner import ObjectArray, TaskRunner, to_object_array

_DIALOGUE_COUNT = 16
_MAX_PROBE_TURNS = 32
_MAX_PROBE_CALLS = 3
_PROBE_TEXTS = ("Is it a cat?", "No.", "Is it a cat?", "", "\u5f88\u597d \U0001f642", "la " * 80)

Trace = list[tuple[str, Any]]
"""The name and result of each method call in one dialogue."""


def check_task(
    task: TaskSource,
    model: ModelSource = None,
    *,
    scenarios: Iterable[Any] | None = None,
    reward: RewardSource | None = None,
    texts: Iterable[str] = (),
) -> None:
    """Raise `PluginError` unless every method is deterministic, returns the right type and mutates no shared state.

    The check runs 16 dialogues of `task` twice, with turns that include an empty, an overlong and a repeated one.
    Pass `scenarios` for a task without `draw`, and `reward` for a task without `outcome`. `texts` are more
    utterances to try, such as valid tool calls.
    """
    loaded_task = load_task(task)
    supervised_model = load_task_model(loaded_task, model, precision="fp32")
    task_runner = TaskRunner(loaded_task, DullReplies(supervised_model))
    if reward is None:
        task_runner.require_outcome()
    else:
        resolve_reward(reward)
    frozen_scenarios = None if scenarios is None else [*map(task_runner.freeze_scenario, scenarios)]
    if frozen_scenarios == []:
        raise InputError("`scenarios` must be non-empty; got 0 scenarios.")
    extra_texts = [texts] if isinstance(texts, str) else [*texts]
    if not all(isinstance(text, str) for text in extra_texts):
        raise InputError(f"`texts` must be a list of strings; got {extra_texts!r:.80}.")
    models = (supervised_model, supervised_model)
    probe_task(task_runner, models, loaded_task.max_turns, frozen_scenarios, extra_texts=extra_texts)


def probe_task(
    task_runner: TaskRunner,
    models: Sequence[Model],
    max_turns: int,
    scenarios: Sequence[Any] | None = None,
    openers: Sequence[History] | None = None,
    extra_texts: Sequence[str] = (),
) -> None:
    """Run the same dialogues in forward and in reverse order, and raise `PluginError` if any result differs.

    `models` compute the two sides' last moves. `scenarios` and `openers` default to those of the task.
    """
    indices, random_keys = range(_DIALOGUE_COUNT), seeded(0, np.arange(_DIALOGUE_COUNT))
    if scenarios is None:
        scenarios = [*task_runner.draw_scenarios(random_keys)]
        if [*task_runner.draw_scenarios(random_keys[::-1])[::-1]] != scenarios:
            raise PluginError(
                f"In the task '{task_runner.name}', `draw` returned different scenarios for the same seed. "
                "It must take all of its randomness from rng."
            )
    scenario_batch = to_object_array([scenarios[index % len(scenarios)] for index in indices])
    scenario_snapshot = copy.deepcopy([*scenario_batch])
    tokenize_briefs(models[0].tokenizer, task_runner.get_briefs(scenario_batch))

    def trace_dialogue(index: int) -> Trace:
        opener = openers[index % len(openers)] if openers else None
        probe = _ProbeDialogue(task_runner, scenario_batch[index : index + 1], index, extra_texts)
        return probe.run(models, max_turns, opener)

    first_traces = [trace_dialogue(index) for index in indices]
    # C functions such as `heapq.heappop` bypass the methods of a read-only list.
    if [*scenario_batch] != scenario_snapshot:
        raise PluginError(
            f"The task '{task_runner.name}' changes its scenario; `scenario` must be read-only, "
            "because forked dialogues share it."
        )
    for index in reversed(indices):
        for (method, first_result), (_, second_result) in zip(
            first_traces[index], trace_dialogue(index), strict=False
        ):
            if first_result != second_result:
                raise PluginError(
                    f"In the task '{task_runner.name}', {method} returned {first_result!r:.60} and then "
                    f"{second_result!r:.60} for the same arguments. "
                    "It must depend only on them: put any randomness into the scenario, or use a script's `rng`."
                )


def _guess_calls(task_runner: TaskRunner, scenario: Any) -> list[str]:
    """Return texts that are likely tool calls: each string constant of `call_tool`, then a word of `scenario`."""
    code = getattr(task_runner.task.call_tool, "__code__", None)
    constants = [value for nested_code in walk_code(code) for value in nested_code.co_consts] if code else []
    scenario_words = ["", *re.findall(r"\w+", json.dumps(scenario, ensure_ascii=False))[:4]]
    return [
        f"{prefix.rstrip()} {word}"
        for prefix in constants
        if isinstance(prefix, str) and len(prefix.split()) == 1
        for word in scenario_words
    ]


class _ProbeDialogue:
    """One dialogue of probe texts. `index` selects the order of the texts, and the scripted partner of side 1."""

    def __init__(
        self, task_runner: TaskRunner, scenario_row: ObjectArray, index: int, extra_texts: Sequence[str]
    ) -> None:
        self.task_runner, self.scenario_row, self.index = task_runner, scenario_row, index
        self.history: History = ()
        self.calls: list[ToolCall] = []
        self.state_row = to_object_array([None])
        self.trace: Trace = []
        # The scenario's JSON text is the input most likely to reach the task's success branch.
        self.texts = (*_PROBE_TEXTS, json.dumps(scenario_row[0], ensure_ascii=False)[:200], *extra_texts)
        self.call_texts = [*extra_texts, *_guess_calls(task_runner, scenario_row[0])]
        names = [
            name for name, script in task_runner.scripts.items() if not isinstance(script, ReplyGenerator)
        ]
        self.script_name = names[index % len(names)] if names else None

    def run(self, models: Sequence[Model], max_turns: int, opener: History | None) -> Trace:
        """Return the dialogue's trace. As in the simulator, `outcome` and `measures` get a terminal history."""
        task_runner, scenario_row = self.task_runner, self.scenario_row
        opening = task_runner.get_openings(scenario_row)[0]
        self.trace += [("opening", opening), ("brief", task_runner.get_briefs(scenario_row))]
        if opener is None and opening is None and task_runner.task.partner_opens and self.script_name:
            self._take_turn(-1)
        else:
            self.history = next(turns for turns in (opener, opening, ("Hello!",)) if turns is not None)
        for turn_index in range(min(max_turns, _MAX_PROBE_TURNS)):
            self._take_turn(turn_index)
            (ending,) = task_runner.get_endings(
                scenario_row, [self.history], [turn_index % 2], self.state_row
            )
            self.trace.append(("ending", ending))
            if ending or turn_index + 1 == max_turns:
                break
        else:
            return self.trace
        if task_runner.has_outcome:
            (moves,) = task_runner.get_last_moves(scenario_row, [self.history], models, self.state_row)
            history = self.history + moves
            self.trace += [
                ("last_move", moves),
                ("outcome", task_runner.compute_outcomes(scenario_row, [history], self.state_row).tolist()),
                ("measures", repr(task_runner.compute_measures(scenario_row[0], history, self.state_row[0]))),
            ]
        return self.trace

    def _take_turn(self, turn_index: int) -> None:
        """Take steps until one is speech. As in the simulator, a call beyond the limit becomes an empty turn."""
        task_runner, side = self.task_runner, turn_index % 2
        for call_count in itertools.count():
            previous_state_row, call = self.state_row, None
            text = self._select_text(turn_index, call_count)
            (result,), state_row = task_runner.call_tools(self.scenario_row, self.state_row, [side], [text])
            self.trace.append(("call_tool", (result, state_row[0])))
            if result is not None and call_count < task_runner.task.max_calls:
                self.calls.append(call := ToolCall(len(self.history), text, result))
                self.state_row = state_row
            else:
                texts = [text if result is None else ""]
                self.history += (*task_runner.fill_turns(self.scenario_row, self.state_row, [side], texts),)
                self.trace.append(("fill_turn", self.history[-1]))
            rewards = task_runner.compute_step_rewards(
                self.scenario_row, [self.history], [side], self.state_row, previous_state_row, [call]
            )
            self.trace.append(("step_reward", rewards.item()))
            if call is None:
                return

    def _select_text(self, turn_index: int, call_count: int) -> str:
        if turn_index % 2 and (name := self.script_name):
            view = build_view(self.history, self.calls, len(self.history))
            keys = seeded(0, self.index, turn_index + 1, call_count)
            (text,), self.state_row = self.task_runner.run_script(
                name, self.scenario_row, [view], [1], self.state_row, keys
            )
            self.trace.append(("answer" if name == "scripted" else name, (text, self.state_row[0])))
            return text
        if call_count < (self.index + turn_index) % _MAX_PROBE_CALLS and (
            call_texts := self._find_calls(turn_index % 2)
        ):
            return call_texts[(self.index + len(self.calls)) % len(call_texts)]
        return self.texts[(self.index + turn_index) % len(self.texts)]

    def _find_calls(self, side: int) -> list[str]:
        """Return the `call_texts` that the task takes for calls of `side` in the current state."""
        rows = np.zeros(len(self.call_texts), np.int64)
        results, _ = self.task_runner.call_tools(
            self.scenario_row[rows], self.state_row[rows], [side] * len(rows), self.call_texts
        )
        return [text for text, result in zip(self.call_texts, results, strict=True) if result is not None]
