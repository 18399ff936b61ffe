"""Batched calls to the methods of a `Task`, with validation of their results."""

import contextlib
import copy
import math
import numbers
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from ndg_rl.corpus import Episode, ToolCall
from ndg_rl.errors import InputError, PluginError
from ndg_rl.models.model import Model
from ndg_rl.models.streams import Keys
from ndg_rl.plugins import wrap_plugin_errors
from ndg_rl.pools import to_partner_setting
from ndg_rl.tasks.contract import IS_SCRIPTED_TURN, History, Task
from ndg_rl.tasks.definition import overrides_any
from ndg_rl.tasks.optional_parameters import call_with_state, get_parameter_names, map_rows
from ndg_rl.tasks.scenarios import freeze_scenario

ObjectArray = NDArray[np.object_]

DEMONSTRATOR = "demonstrator"
"""The agent name of `Task.demonstrate`."""
RESERVED_MEASURES = (
    "all",
    "drift",
    "length",
    "outcome",
    "partner_outcome",
    "perplexity",
    "repeats",
    "reward",
)
"""Column names of `ndg eval`, which a task's `measures` would shadow."""
RESERVED_MEASURE_PREFIX = "stranger_"


def to_object_array(values: Sequence[Any]) -> ObjectArray:
    """Return `values` as an object array of shape `[B]`, even if its elements are lists."""
    return np.fromiter(values, object, len(values))


def _repeat_per_side(values: Iterable[Any]) -> list[Any]:
    return [value for value in values for _ in range(2)]


def _create_generators(random_keys: Keys) -> Iterator[np.random.Generator]:
    return map(np.random.default_rng, random_keys.tolist())


class TaskRunner:
    def __init__(self, task: Task, dull_replies: Container[str] = ()) -> None:
        self.task = copy.copy(task)
        self.task.dull_replies = dull_replies
        self.name = task.name or type(task).__name__
        self.has_briefs, self.has_outcome = overrides_any(task, "brief"), overrides_any(task, "outcome")
        self.is_scripted = overrides_any(task, "answer")
        self.has_goal = overrides_any(task, "draw", "brief", "outcome", "call_tool")
        self.has_tools = overrides_any(task, "call_tool")
        self.has_placeholders = overrides_any(task, "fill_turn")
        self.has_step_reward = overrides_any(task, "step_reward")
        self.scripts = ({"scripted": self.task.answer} if self.is_scripted else {}) | {
            **self.task.scripted_partners
        }
        """The task's scripted partners by name. That of `answer` is "scripted"."""
        self.agent_scripts = (
            {DEMONSTRATOR: self.task.demonstrate} if overrides_any(task, "demonstrate") else {}
        ) | self.scripts
        """The scripts that are valid as agents: `scripts`, and that of `demonstrate`."""
        self.has_draw = overrides_any(task, "draw")
        self.is_validated = False
        """Whether the simulators that share this object have run the task checker."""
        self._attributes, self._assigned_names = dict(vars(self.task)), set[str]()

    @property
    def default_reward(self) -> str:
        if not self.has_outcome:
            return "default"
        return "outcome + step_reward" if self.has_step_reward else "outcome"

    @property
    def max_steps_per_turn(self) -> int:
        """The maximum number of a side's consecutive steps: its tool calls and then its turn."""
        return 1 + self.task.max_calls * self.has_tools

    def require_outcome(self) -> None:
        """Raise `PluginError` if the task has a goal and no `outcome`. Call it if `reward` is None."""
        if self.has_goal and not self.has_outcome:
            method = "draw" if self.has_draw else "brief" if self.has_briefs else "call_tool"
            raise PluginError(
                f"The task '{self.name}' defines `{method}` but not `outcome`, so its "
                "reward is undefined. Define outcome(self, scenario, history, side), or pass a reward (--reward)."
            )

    def get_default_partner(self, fallback: str) -> str:
        """Return the task's default agent or pool formula for side 1, or `fallback` if it specifies none."""
        if not (partner := self.task.partner):
            return "scripted" if self.is_scripted else fallback
        return cast(str, to_partner_setting(partner))

    @contextlib.contextmanager
    def _guard_task_call(self) -> Iterator[None]:
        """Wrap the task's exceptions in `PluginError`, and reject reassignment of its attributes."""
        try:
            with wrap_plugin_errors(f"The task '{self.name}'"):
                yield
        except PluginError as error:
            if self.has_draw or "'NoneType'" not in str(error.__cause__):
                raise
            raise PluginError(
                f"{error}. It defines no `draw`, so its scenario is None unless `scenarios` or --data supplies one."
            ) from error.__cause__
        for name, value in vars(self.task).items():
            if name in self._attributes and value is self._attributes[name]:
                continue
            # One assignment is allowed, for lazy initialization.
            if name in self._assigned_names:
                raise PluginError(
                    f"The task '{self.name}' reassigns `self.{name}`, but all dialogues share one instance. "
                    "Return that data from `draw`, derive it from `history`, or keep it in `state`."
                )
            self._attributes[name] = value
            self._assigned_names.add(name)

    def _make_result_error(self, method: str, expected: str, result: object) -> PluginError:
        return PluginError(f"In the task '{self.name}', {method} must return {expected}, not {result!r:.80}.")

    def _validate_texts(self, method: str, values: Sequence[Any]) -> list[str]:
        for value in values:
            if not isinstance(value, str):
                raise self._make_result_error(method, "a string", value)
        return [*map(str, values)]

    def _validate_numbers(self, method: str, values: Sequence[Any]) -> NDArray[np.float64]:
        for value in values:
            if not isinstance(value, numbers.Real | np.bool_) or not math.isfinite(value):
                raise self._make_result_error(method, "a finite number", value)
        return np.array(values, np.float64)

    def freeze_scenario(self, scenario: Any, kind: str = "scenario") -> Any:
        """Return `scenario` as a read-only JSON value, or raise a `PluginError` that calls it a `kind`."""
        try:
            return freeze_scenario(scenario)
        except (InputError, RecursionError) as error:
            raise PluginError(f"A {kind} of the task '{self.name}' must be JSON: {error}.") from None

    def draw_scenarios(self, random_keys: Keys) -> ObjectArray:
        if not self.has_draw:
            return np.full(len(random_keys), None)
        with self._guard_task_call():
            return to_object_array(
                [
                    self.freeze_scenario(call_with_state(self.task.draw, np.random.default_rng(key)))
                    for key in random_keys.tolist()
                ]
            )

    def redraw_scenarios(
        self,
        scenarios: ObjectArray,
        histories: Sequence[History],
        sides: Sequence[int],
        states: ObjectArray,
        random_keys: Keys,
    ) -> tuple[ObjectArray, ObjectArray]:
        """Return scenarios and states that `sides`, which have observed `histories`, cannot tell from the true ones."""
        if not overrides_any(self.task, "draw", "redraw") and any(
            scenario is not None for scenario in scenarios
        ):
            raise PluginError(
                f"Rollout planning resamples scenarios, so the task '{self.name}' must define `draw` or `redraw`."
            )
        with self._guard_task_call():
            generators = _create_generators(random_keys)
            results = map_rows(self.task.redraw, scenarios, histories, sides, generators, state=states)
            new_scenarios, new_states = self._split_states("redraw", results, states)
            return to_object_array([*map(self.freeze_scenario, new_scenarios)]), new_states

    def _split_states(
        self, method: str, results: Sequence[Any], states: ObjectArray
    ) -> tuple[list[Any], ObjectArray]:
        """Return the values in `results` and the new states. A result is a value, or `(value, new_state)`."""
        values, new_states = list(results), states.copy()
        for row, result in enumerate(results):
            if isinstance(result, tuple):
                if len(result) != 2:
                    raise self._make_result_error(method, "a value or a pair (value, new_state)", result)
                values[row], new_states[row] = result[0], self.freeze_scenario(result[1], "state")
        return values, new_states

    def select_demonstrations(self, episodes: Iterable[Episode]) -> Iterator[Episode]:
        """Yield the episodes that supervised training imitates in place of `episodes`."""
        for episode in episodes:
            with self._guard_task_call():
                demonstrations = [*call_with_state(self.task.demonstrations, episode)]
            yield from demonstrations

    def expand_variants(self, scenarios: Sequence[Any]) -> list[Any]:
        with self._guard_task_call():
            frozen_scenarios = map(self.freeze_scenario, scenarios)
            return [
                self.freeze_scenario(variant)
                for scenario in frozen_scenarios
                for variant in call_with_state(self.task.variants, scenario)
            ]

    def get_briefs(self, scenarios: Sequence[Any] | ObjectArray) -> list[str]:
        """Return a flat list with the briefs of sides 0 and 1 for each of `scenarios`, in that order."""
        with self._guard_task_call():
            columns = _repeat_per_side([*map(self.freeze_scenario, scenarios)]), (0, 1) * len(scenarios)
            return self._validate_texts(
                "brief", map_rows(self.task.brief, *columns, state=[None] * 2 * len(scenarios))
            )

    def get_openings(self, scenarios: ObjectArray) -> list[History | None]:
        with self._guard_task_call():
            openings = map_rows(self.task.opening, scenarios, state=[None] * len(scenarios))
            turn_lists = [[opening] if isinstance(opening, str) else opening for opening in openings]
            return [
                None if turns is None else tuple(self._validate_texts("opening", turns))
                for turns in turn_lists
            ]

    def get_endings(
        self, scenarios: ObjectArray, histories: Sequence[History], sides: Sequence[int], states: ObjectArray
    ) -> list[str]:
        """Return the ending reason for each of `histories`, or "". `sides` are the speakers of the last turns."""
        get_ending, endings = self.task.ending, []
        uses_state = "state" in get_parameter_names(get_ending)
        with self._guard_task_call():
            for scenario, history, side, state in zip(scenarios, histories, sides, states, strict=True):
                with IS_SCRIPTED_TURN.set(self.is_scripted and side == 1):
                    ending = (
                        call_with_state(get_ending, scenario, history, state=state)
                        if uses_state
                        else get_ending(scenario, history)
                    )
                endings.append(ending if isinstance(ending, str) else "task" if ending else "")
        return endings

    def run_script(
        self,
        name: str,
        scenarios: ObjectArray,
        histories: Sequence[History],
        sides: Sequence[int],
        states: ObjectArray,
        random_keys: Keys,
    ) -> tuple[list[str], ObjectArray]:
        """Return the next utterances of the function `agent_scripts[name]`, and the states after them."""
        label, generators = "answer" if name == "scripted" else name, _create_generators(random_keys)
        with self._guard_task_call():
            results = map_rows(
                self.agent_scripts[name], scenarios, histories, state=states, side=sides, rng=generators
            )
            texts, new_states = self._split_states(label, results, states)
        return self._validate_texts(label, texts), new_states

    def call_tools(
        self, scenarios: ObjectArray, states: ObjectArray, sides: Sequence[int], texts: Sequence[str]
    ) -> tuple[list[str | None], ObjectArray]:
        """Return the result of each of `texts`, which is None for speech, and the states after them."""
        with self._guard_task_call():
            outputs = [*map(self.task.call_tool, scenarios, states, sides, texts, strict=True)]
            for output in outputs:
                match output:
                    case None | tuple([str(), _]):
                        continue
                raise self._make_result_error(
                    "call_tool", "None or a pair (result, new_state) whose result is a string", output
                )
            return self._split_states("call_tool", outputs, states)

    def fill_turns(
        self, scenarios: ObjectArray, states: ObjectArray, sides: Sequence[int], texts: Sequence[str]
    ) -> list[str]:
        with self._guard_task_call():
            filled_texts = [*map(self.task.fill_turn, scenarios, states, sides, texts, strict=True)]
        return self._validate_texts("fill_turn", filled_texts)

    def compute_step_rewards(
        self,
        scenarios: ObjectArray,
        histories: Sequence[History],
        sides: Sequence[int],
        states: ObjectArray,
        previous_states: ObjectArray,
        calls: Sequence[ToolCall | None],
    ) -> NDArray[np.float64]:
        """Return the `[B]` rewards of the steps of `sides`. `histories` and `states` are those after the steps."""
        optional_columns = {"state": states, "previous_state": previous_states, "call": calls}
        with self._guard_task_call():
            rewards = map_rows(self.task.step_reward, scenarios, histories, sides, **optional_columns)
        return self._validate_numbers("step_reward", rewards)

    def get_last_moves(
        self,
        scenarios: ObjectArray,
        histories: Sequence[History],
        models: Sequence[Model],
        states: ObjectArray,
    ) -> list[History]:
        """Return both sides' last moves for each of `histories`, or () per dialogue if the task defines none."""
        task = self.task
        if not overrides_any(task, "last_move", "last_moves"):
            return [()] * len(histories)
        with self._guard_task_call():
            moves_by_side = [
                call_with_state(task.last_moves, [*scenarios], histories, side, model, state=[*states])
                if overrides_any(task, "last_moves")
                else map_rows(task.last_move, scenarios, histories, [side] * len(histories), state=states)
                for side, model in enumerate(models)
            ]
            for moves in moves_by_side:
                if len(moves) != len(histories):
                    raise self._make_result_error(
                        "last_moves", f"one move for each of {len(histories)} dialogues", moves
                    )
            return list(
                zip(*(self._validate_texts("last_move", moves) for moves in moves_by_side), strict=True)
            )

    def compute_outcomes(
        self, scenarios: Iterable[Any], histories: Sequence[History], states: Iterable[Any]
    ) -> NDArray[np.float64]:
        """Return the outcomes of sides 0 and 1 for the terminal `histories` and `states`, of shape `[B, 2]`."""
        with self._guard_task_call():
            outcomes = map_rows(
                self.task.outcome,
                _repeat_per_side(map(self.freeze_scenario, scenarios)),
                _repeat_per_side(histories),
                (0, 1) * len(histories),
                state=_repeat_per_side(states),
            )
        return self._validate_numbers("outcome", outcomes).reshape(-1, 2)

    def compute_measures(self, scenario: Any, history: History, state: Any) -> dict[str, float]:
        scenario = self.freeze_scenario(scenario)
        with self._guard_task_call():
            raw_measures = {
                "success": call_with_state(self.task.outcome, scenario, history, 0, state=state) > 0,
                **call_with_state(self.task.measures, scenario, history, state=state),
            }
            measures = {str(name): float(value) for name, value in raw_measures.items()}
        for name, value in measures.items():
            if name in RESERVED_MEASURES or name.startswith(RESERVED_MEASURE_PREFIX):
                raise PluginError(
                    f"In the task '{self.name}', the measure '{name}' shadows a column of ndg eval. Rename it."
                )
            if math.isinf(value):
                raise self._make_result_error("measures", "finite numbers or NaN", {name: value})
        return measures

    def get_best_success(self, max_turns: int) -> float | None:
        """Return the task's upper bound on the success rate within `max_turns`, if it has one."""
        with self._guard_task_call():
            return cast(float | None, call_with_state(self.task.best_success, max_turns))
