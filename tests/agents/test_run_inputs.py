"""Tests that `--init` inherits the agent's settings, a warm-up is saved, and resuming compares every input."""

import functools
import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import ndg_rl
from ndg_rl import InputError
from ndg_rl.agents.input_fingerprints import fingerprint_inputs
from ndg_rl.agents.resolution import resolve_settings
from ndg_rl.agents.settings import TrainSettings
from ndg_rl.jobs.tensor_file import read_tensors, write_tensors
from ndg_rl.models.model import write_description
from tests.test_stored_640e273 import STORED_DIRECTORY

BASE_OPTIONS = {
    "reward": "question",
    "batch": 4,
    "max_turns": 2,
    "validation_dialogues": 1,
    "precision": "fp32",
}
LORA_RUN = STORED_DIRECTORY / "lora_run"


def test_init_inherits_language_model_settings_from_run_and_saved_agent(tmp_path):
    pytest.importorskip("peft")
    ndg_rl.load_agent(LORA_RUN, device="cpu").save(tmp_path / "saved")
    expected = (f"hf:{STORED_DIRECTORY / 'base_model'}", 2, "Answer as a pirate.", 8)
    for init in (LORA_RUN, tmp_path / "saved"):
        for base_settings in (None, TrainSettings()):
            settings = resolve_settings(base_settings, init=init, reward="question")[0]
            assert (settings.policy, settings.lora_rank, settings.system, settings.reply_tokens) == expected
    assert (
        resolve_settings(None, init=LORA_RUN, reward="question", system="Be brief.")[0].system == "Be brief."
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"policy": "hf:other"}, "--policy is hf:other, but"),
        ({"lora_rank": 16}, "--lora-rank is 16, but .* has 2"),
        ({"init": "hf:other"}, "pass it as --policy"),
        ({"init": f"{LORA_RUN}@sample"}, "no decoding method"),
    ],
)
def test_init_rejects_conflicting_settings(overrides, message):
    with pytest.raises(InputError, match=message):
        resolve_settings(None, **{"init": LORA_RUN, "reward": "question", **overrides})


@pytest.fixture(scope="module")
def trained_run(tiny_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs") / "run"
    return ndg_rl.train(
        directory, model=tiny_model, updates=1, speaker="ann", temperature=0.9, **BASE_OPTIONS
    )


def test_init_inherits_the_temperature_and_persona(trained_run):
    settings = resolve_settings(None, init=trained_run)[0]
    assert (settings.temperature, settings.speaker) == (0.9, "ann")


@pytest.mark.parametrize(
    ("budget_settings", "expected"), [({}, 260), ({"updates": 7}, 7), ({"minutes": 1}, None)]
)
def test_default_budget_is_added_to_the_warm_up(budget_settings, expected):
    assert resolve_settings(None, warm_up=160, **budget_settings)[0].updates == expected


@pytest.mark.parametrize("policy_type", ["lstm", "lora"])
def test_warm_up_policy_is_saved_and_becomes_kl_reference(tiny_model, tiny_data, tmp_path, policy_type):
    """The reward decreases with each call, so no validation score exceeds the first."""
    call_count = [0]

    def compute_decreasing_reward(turn):
        call_count[0] += 1
        return -call_count[0]

    settings = BASE_OPTIONS | {
        "reward": compute_decreasing_reward,
        "max_turns": 1,
        "warm_up": 2,
        "learning_rate": 0.05,
    }
    if policy_type == "lora":
        pytest.importorskip("peft")
        settings |= {"policy": f"hf:{STORED_DIRECTORY / 'base_model'}", "reply_tokens": 4}
    run = ndg_rl.train(tmp_path, model=tiny_model, data=tiny_data, updates=3, device="cpu", **settings)
    assert [(row["update"], row["kept"]) for row in run.validations] == [(0, True), (2, True), (3, False)]
    assert run.updates[2]["kl"] == pytest.approx(0, abs=1e-3)
    # The reference is restored from the checkpoint, and is not updated with the policy.
    ndg_rl.train(tmp_path, resume=True, updates=4, reward=compute_decreasing_reward, device="cpu")
    assert abs(run.updates[3]["kl"]) > 1e-2


class FixedOutcomeTask(ndg_rl.Task):
    def __init__(self, amount):
        self.amount = amount

    def outcome(self, scenario, history, side):
        return self.amount


def make_partner(text):
    return lambda histories: [text] * len(histories)


def scale_length(turn, scale):
    return scale * len(turn.text)


@pytest.mark.parametrize(
    ("field_name", "make_plugin", "values", "path"),
    [
        ("task", FixedOutcomeTask, (1.0, -5.0), "task.amount"),
        ("partner", make_partner, ("Yes.", "No."), "partner.text"),
        ("reward", lambda scale: functools.partial(scale_length, scale=scale), (1, 2), "reward.scale"),
    ],
)
def test_resume_compares_the_parameters_of_a_plugin_object(
    tiny_model, tmp_path, field_name, make_plugin, values, path
):
    def run_training(value):
        settings = BASE_OPTIONS | {field_name: make_plugin(value)}
        return ndg_rl.train(tmp_path, model=tiny_model, updates=1, resume=True, **settings)

    run_training(values[0]), run_training(values[0])
    with pytest.raises(InputError, match=f"inputs.{path}: was"):
        run_training(values[1])


def test_resume_compares_only_lambda_source(tiny_model, tmp_path):
    run_training = functools.partial(ndg_rl.train, tmp_path, model=tiny_model, resume=True, **BASE_OPTIONS)
    run_training(reward=lambda turn: 1, partner=lambda histories: ["Yes."] * len(histories), updates=1)
    run = run_training(partner=lambda histories: ["Yes."] * len(histories), reward=lambda turn: 1, updates=2)
    assert len(run.updates) == 2
    with pytest.raises(InputError, match=r"inputs\.partner\.code: was") as error_info:
        run_training(reward=lambda turn: 1, partner=lambda histories: ["No."] * len(histories), updates=3)
    assert "inputs.reward" not in str(error_info.value)


def test_resume_rejects_added_partial_keyword(tiny_model, tmp_path):
    def compute_reward(turn, scale=1):
        return scale

    run_training = functools.partial(
        ndg_rl.train, tmp_path, model=tiny_model, updates=1, resume=True, **BASE_OPTIONS
    )
    run_training(reward=functools.partial(compute_reward))
    with pytest.raises(InputError, match=r"inputs\.reward\.args: was"):
        run_training(reward=functools.partial(compute_reward, scale=2))


@pytest.mark.parametrize(
    "decorator",
    [
        staticmethod,
        classmethod,
        property,
        functools.cached_property,
        functools.cache,
        functools.partialmethod,
    ],
)
def test_fingerprints_cover_decorated_methods(decorator):
    def compute_fingerprints(text):
        task = type("Custom", (ndg_rl.Task,), {"reply": decorator(make_partner(text))})
        return fingerprint_inputs({"task": task})

    assert compute_fingerprints("Yes.") == compute_fingerprints("Yes.") != compute_fingerprints("No.")


def test_resume_rejects_edited_partner_file(tiny_model, tmp_path):
    plugin_path = tmp_path / "partner.py"
    settings = {
        "model": tiny_model,
        "partner": f"{plugin_path}:generate_replies",
        "updates": 1,
        "resume": True,
        **BASE_OPTIONS,
    }
    plugin_path.write_text("def generate_replies(histories): return ['Yes.'] * len(histories)\n")
    ndg_rl.train(tmp_path / "run", **settings)
    plugin_path.write_text(plugin_path.read_text().replace("Yes", "No"))
    with pytest.raises(InputError, match=r"inputs\.partner\.code: was"):
        ndg_rl.train(tmp_path / "run", **settings)


def test_resume_rejects_changed_partner_dull_replies_and_init(trained_run, tiny_model, tmp_path):
    partner_directory, model_directory = (
        shutil.copytree(trained_run, tmp_path / "partner"),
        shutil.copytree(tiny_model, tmp_path / "m"),
    )
    ndg_rl.train(
        tmp_path / "run", model=model_directory, partner=partner_directory, updates=1, **BASE_OPTIONS
    )
    weights = read_tensors(partner_directory / "agent.safetensors")
    write_tensors(
        partner_directory / "agent.safetensors", {name: 2 * weight for name, weight in weights.items()}
    )
    write_description(
        model_directory, replace(ndg_rl.load_model(model_directory).description, dull_replies=("Whatever.",))
    )
    with pytest.raises(InputError) as error_info:
        ndg_rl.train(tmp_path / "run", resume=True, model=model_directory, init=trained_run)
    for name in ("settings.init", "inputs.model.dull_replies", "inputs.partner.decoder"):
        assert f"{name}: was" in str(error_info.value)


def test_resume_rejects_changed_base_model(tmp_path):
    pytest.importorskip("peft")
    directory = shutil.copytree(STORED_DIRECTORY.parent, tmp_path / "stored") / STORED_DIRECTORY.name
    # Release 640e273 recorded no revision. Resuming records it.
    ndg_rl.train(directory / "lora_run", resume=True, device="cpu")
    config_path = directory / "base_model" / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"rms_norm_eps": 0.1}))
    with pytest.raises(InputError, match="has changed"):
        ndg_rl.train(directory / "lora_run", resume=True, device="cpu")


JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda items: st.lists(items, max_size=3) | st.dictionaries(st.text(max_size=2), items, max_size=3),
    max_leaves=5,
)


@example([], {})
@given(JSON_VALUES, JSON_VALUES)
def test_fingerprints_are_equal_iff_parameters_are_equal(first_value, second_value):
    def compute_fingerprints(value):
        return fingerprint_inputs({"task": SimpleNamespace(amount=json.loads(json.dumps(value)))})

    assert compute_fingerprints(first_value) == compute_fingerprints(first_value)
    assert (compute_fingerprints(first_value) == compute_fingerprints(second_value)) == (
        first_value == second_value
    )


def test_fingerprints_handle_arrays_tensors_sets_and_cycles():
    def compute_fingerprints(value):
        task = FixedOutcomeTask({"value": value})
        task.amount["owner"] = task
        return fingerprint_inputs({"task": task})["task.amount"]

    for make_value in (np.array, torch.tensor, set):
        assert (
            compute_fingerprints(make_value([1, 2]))
            == compute_fingerprints(make_value([1, 2]))
            != compute_fingerprints(make_value([1, 3]))
        )
