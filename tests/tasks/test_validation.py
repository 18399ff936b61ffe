"""Tests that task validation rejects invalid tasks, and accepts valid ones without changing their behavior."""

import copy
import heapq
import json
import operator
import pickle
import random
import sys
from types import ModuleType

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ndg_rl
from ndg_rl.envs import Simulator, simulate
from ndg_rl.models.streams import seeded
from ndg_rl.tasks.runner import RESERVED_MEASURE_PREFIX, RESERVED_MEASURES
from ndg_rl.tasks.scenarios import freeze_scenario

TRAIN_SETTINGS = {"batch": 8, "validation_dialogues": 2, "updates": 1}


@pytest.fixture(scope="module")
def model(tiny_model):
    return ndg_rl.load_model(tiny_model, precision="fp32")


class ItemTask(ndg_rl.Task):
    max_turns = 3

    def draw(self, rng):
        return {"items": ["tea", "soup"], "count": int(rng.integers(100))}

    def outcome(self, scenario, history, side):
        return float(scenario["items"][0] in history[-1])


def make_task(base_class=ItemTask, **members):
    return type("Custom", (base_class,), members)


class ScriptedStepTask(ndg_rl.Task):
    """The partner answers "Up." until the agent names step 3."""

    def answer(self, scenario, history):
        return "Top." if history[-1] == "step 3" else "Up."

    def ending(self, scenario, history):
        return super().ending(scenario, history) or (history[-1] == "Top." and "won")

    def outcome(self, scenario, history, side):
        return float("Top." in history)


@pytest.mark.parametrize("opener", [["Climb."], ["Hi.", "Climb."]])
@pytest.mark.parametrize(
    ("task", "expected_ending"),
    [
        (ScriptedStepTask, "partner_won"),
        (make_task(ScriptedStepTask, ending=ndg_rl.Task.ending, max_turns=6), "limit"),
    ],
)
def test_scripted_answer_is_exempt_from_default_ending(model, task, expected_ending, opener):
    def reply_with_next_step(histories):
        return [f"step {history.count('Up.') + 1}" for history in histories]

    (transcript,) = simulate(
        reply_with_next_step, model=model, task=task, openers=[opener], dull_replies=["Up."]
    )
    assert transcript.texts == ["step 1", "Up.", "step 2", "Up.", "step 3", "Top."]
    assert (transcript.ending, transcript.outcome) == (expected_ending, [1, 1])


def test_default_ending_applies_to_agent_in_scripted_task(model):
    (transcript,) = simulate(
        lambda histories: ["step 1"], model=model, task=ScriptedStepTask, openers=["Climb."]
    )
    assert (transcript.texts, transcript.ending) == (["step 1", "Up.", "step 1"], "repeat")


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.text(), children, max_size=3),
    max_leaves=6,
)


@given(JSON_VALUES)
def test_frozen_scenario_equals_json_value(value):
    frozen_value = freeze_scenario(value)
    assert frozen_value == value == pickle.loads(pickle.dumps(frozen_value))
    assert json.dumps(frozen_value) == json.dumps(value) and repr(copy.deepcopy(frozen_value)) == repr(value)


@pytest.mark.parametrize("container", [[2, 1], {"a": 1}])
def test_frozen_container_rejects_mutating_methods(container):
    frozen_value = freeze_scenario(container)
    for name in set(dir(container)) - {"__init__", "__class__"}:
        for arguments in [(), (0,), ("a",), ("b",), (1,), ([3],), ({"b": 2},), (0, 5)]:
            mutable_copy = copy.copy(frozen_value)
            try:
                getattr(mutable_copy, name)(*arguments)
            except TypeError, LookupError, ValueError, AttributeError:
                continue
            if mutable_copy != container:
                with pytest.raises(TypeError, match="changes its scenario"):
                    getattr(frozen_value, name)(*arguments)
    assert frozen_value == container


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ({0: "tea"}, "key 0 is not a string"),
        ([{"a": {None: 1}}], "key None is not a string"),
        ({"position": (1, 2)}, r"tuple \(1, 2\)"),
        ({"a"}, "no JSON representation"),
        (np.array([np.inf]), "no JSON representation"),
    ],
)
def test_simulator_rejects_non_json_scenario(model, scenario, message):
    with pytest.raises(ndg_rl.PluginError, match=message):
        Simulator(model, task=make_task(draw=lambda self, rng: scenario))
    with pytest.raises(ndg_rl.PluginError, match=message):
        Simulator(model, task=ItemTask, scenarios=[scenario])


@pytest.mark.parametrize(
    "clone_env", [operator.methodcaller("fork"), copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))]
)
def test_scenario_mutation_in_clone_raises_and_preserves_original(model, clone_env):
    env = gym.make("DialogSim-v0", model=model, task=ConditionalMutationTask, partner="self").unwrapped
    env.reset(seed=0)
    with pytest.raises(ndg_rl.PluginError, match=r"changes its scenario.*test_validation.py, line"):
        clone_env(env).step("discard")
    assert env.step("tea")[1:3] == (1, True)


class ConditionalMutationTask(ItemTask):
    def ending(self, scenario, history):
        if history[-1] == "discard":
            scenario["items"].pop(0)
        return True


def test_reward_cannot_mutate_scenario(model):
    simulator = Simulator(model, lambda turn: turn.scenario.pop("count"), task=ItemTask)
    dialogues = simulator.start(seeded(0, np.arange(1)), scenarios=[{"items": ["tea"], "count": 1}])
    with pytest.raises(ndg_rl.PluginError, match="changes its scenario"):
        simulator.step(dialogues, simulator.utter(["tea"], (1,)))


def draw_into_attribute(self, rng):
    self.secret = float(rng.random())
    return {"items": ["tea"]}


def pop_heap(self, scenario, history):
    return not (scenario["items"] and heapq.heappop(scenario["items"]))


def count_calls(self, scenario, history, side):
    self.calls.append(history)
    return len(self.calls)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (make_task(ndg_rl.Task, draw=ItemTask.draw, reward=ItemTask.outcome), "`draw` but not `outcome`"),
        (make_task(ndg_rl.Task, brief=lambda *_: "Hi."), "`brief` but not `outcome`"),
        (make_task(ndg_rl.Task, outcomes=ItemTask.outcome), "Did you mean `outcome`"),
        (make_task(ndg_rl.Task, max_turn=2), "Did you mean `max_turns`"),
        (make_task(ndg_rl.Task, last_move=lambda *_: ""), "only if it also defines `outcome`"),
        (make_task(measures=lambda *_: {"outcome": 7}), "'outcome' shadows a column"),
        (make_task(measures=lambda *_: {"stranger_success": 1}), "shadows a column"),
        (make_task(measures=lambda *_: {"cost": np.inf}), "finite numbers or NaN"),
        (make_task(ending=lambda self, scenario, history: scenario.update(count=0)), "changes its scenario"),
        (make_task(ending=pop_heap, outcome=lambda *_: 0), "changes its scenario"),
        (make_task(outcome=lambda *_: sys.exit()), "SystemExit"),
        (make_task(draw=draw_into_attribute), "reassigns `self.secret`"),
        (make_task(outcome=count_calls, calls=[]), "outcome returned .* and then"),
        (make_task(answer=lambda *_: str(random.random())), "answer returned .* and then"),
    ],
)
def test_invalid_task_is_rejected_before_output_is_written(model, tiny_model, tmp_path, task, message):
    with pytest.raises(ndg_rl.PluginError, match=message):
        ndg_rl.check_task(task, model)
    with pytest.raises(ndg_rl.PluginError, match=message):
        gym.make("DialogSim-v0", model=model, task=task)
    with pytest.raises(ndg_rl.PluginError, match=message):
        ndg_rl.train(tmp_path / "run", model=tiny_model, task=task, **TRAIN_SETTINGS)
    assert not (tmp_path / "run").exists()


def test_validation_accepts_constants_caches_and_copies(model):
    class CachingTask(ndg_rl.Task):
        max_turns, mode, answers, table = 2, "lower", ("tea",), None

        def draw(self, rng):
            return {"items": ["soup", "tea"]}

        def ending(self, scenario, history):
            return False

        def outcome(self, scenario, history, side):
            self.table = self.table or dict.fromkeys(self.answers, 1)
            last_item = copy.deepcopy(scenario)["items"].pop()
            # Index 2 exists only once the dialogue has ended.
            return self.table[last_item] * (getattr(history[2], self.mode)() == last_item)

    (transcript,) = simulate(lambda histories: ["TEA"], 1, model=model, task=CachingTask)
    assert transcript.outcome == [1, 1]


def get_first_name(task, rng):
    return task.names[0]


def wrap_without_metadata(method):
    return lambda *args: method(*args)


class NamePicker:
    def pick_name(self, task):
        return task.names[0]


name_module = ModuleType("name_module")
name_module.get_first_name = get_first_name


@pytest.mark.parametrize(
    "draw",
    [
        lambda self, rng: get_first_name(self, None),
        lambda self, rng: name_module.get_first_name(self, None),
        lambda self, rng: NamePicker().pick_name(self),
        wrap_without_metadata(get_first_name),
    ],
    ids=["function", "module", "class", "decorator"],
)
def test_load_task_accepts_member_referenced_outside_class(draw):
    assert ndg_rl.load_task(make_task(ndg_rl.Task, draw=draw, names=["Ann"])).draw(None) == "Ann"
    with pytest.raises(ndg_rl.PluginError, match="Did you mean `max_turns`"):
        ndg_rl.load_task(make_task(ndg_rl.Task, draw=draw, names=["Ann"], max_turn=2))


def test_task_without_outcome_runs_with_explicit_reward(model):
    task, reward = make_task(ndg_rl.Task, draw=lambda self, rng: 5, max_turns=1), lambda turn: turn.scenario
    ndg_rl.check_task(task, model, reward=reward)
    (transcript,) = simulate(lambda histories: ["tea"], 1, model=model, task=task, reward=reward)
    assert transcript.rewards[0]["total"] == 5


class DataScenarioTask(ndg_rl.Task):
    max_turns = 1

    def brief(self, scenario, side):
        return scenario["word"]

    def outcome(self, scenario, history, side):
        return len(scenario["word"])


def test_task_without_draw_trains_and_evaluates_on_data_scenarios(tiny_model, tmp_path):
    dialogues = (
        {"turns": [f"Hi {index}", "Tea."], "scenario": {"word": f"secret{index}"}} for index in range(10, 70)
    )
    ndg_rl.prepare(dialogues, tmp_path / "data")
    run = ndg_rl.train(
        tmp_path / "run", model=tiny_model, task=DataScenarioTask, data=tmp_path / "data", **TRAIN_SETTINGS
    )
    assert run.updates[0]["outcome"] == run.best["outcome"] == len("secret10")
    assert "secret" not in (tmp_path / "run" / "log.jsonl").read_text()
    comparison = ndg_rl.evaluate([tmp_path / "run"], tmp_path / "data", task=DataScenarioTask, count=2)
    for metrics in comparison.metrics.values():
        assert metrics["outcome"].value == len("secret10")
        unreserved_names = {name for name in metrics if not name.startswith(RESERVED_MEASURE_PREFIX)}
        assert unreserved_names - {*RESERVED_MEASURES} == {"success"}


def test_task_without_draw_requires_scenarios(model):
    scenario = {"word": "tea"}
    ndg_rl.check_task(DataScenarioTask, model, scenarios=[scenario])
    env = gym.make("DialogSim-v0", model=model, task=DataScenarioTask).unwrapped
    with pytest.raises(ndg_rl.PluginError, match="defines no `draw`"):
        env.reset(seed=0)
    env.reset(options={"scenario": scenario})
    assert env.step("Hi.")[1] == 3
    with pytest.raises(ndg_rl.PluginError, match="define `draw` or `redraw`"):
        simulate("rollouts", model=model, task=DataScenarioTask, scenarios=[scenario])
