"""Tests of the precedence of settings, and of the options of algorithms."""

from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ndg_rl
from ndg_rl.agents.options import GroupOptions, GrpoOptions
from ndg_rl.agents.resolution import LANGUAGE_MODEL_DEFAULTS, Layer, merge_settings
from ndg_rl.agents.settings import TrainSettings

SOURCE_TEMPERATURES = {"task": 0.1, "init": 0.2, "recipe": 0.3, "flag": 0.4}


@given(st.sets(st.sampled_from([*SOURCE_TEMPERATURES])))
def test_last_source_of_a_setting_takes_precedence(sources):
    fields = {
        source: {"temperature": temperature} if source in sources else {}
        for source, temperature in SOURCE_TEMPERATURES.items()
    }
    task = type("CustomTask", (ndg_rl.Task,), {"training": fields["task"]})()
    layers = [Layer(source, fields[source]) for source in ("recipe", "flag")]
    settings = merge_settings(task, None, fields["init"], layers)
    assert settings.temperature == max(map(SOURCE_TEMPERATURES.get, sources), default=0.6)
    assert merge_settings(task, settings) == settings


@pytest.mark.parametrize("base_settings", [None, TrainSettings()])
@pytest.mark.parametrize(
    ("task_name", "expected"),
    [
        ("chitchat", (LANGUAGE_MODEL_DEFAULTS.get("reward", "default"), 3, None)),
        ("deal", ("outcome", ndg_rl.load_task("deal").max_turns, 1.0)),
    ],
)
def test_task_rules_override_policy_defaults(base_settings, task_name, expected):
    settings = merge_settings(ndg_rl.load_task(task_name), base_settings, {"policy": "hf:name"})
    assert (settings.reward, settings.max_turns, settings.discount) == expected


@pytest.mark.parametrize(("policy", "expected"), [(None, (0.2, 5, 3)), ("hf:name", (0.2, 4, 9))])
def test_task_defaults_apply_to_both_kinds_of_policy(policy, expected):
    training = {"kl_weight": 0.2, "epochs": 3, "lstm": {"candidates": 5}}
    training |= {"language_model": {"candidates": 4, "epochs": 9}}
    settings = merge_settings(
        type("CustomTask", (ndg_rl.Task,), {"training": training})(), None, {"policy": policy}
    )
    assert (settings.kl_weight, settings.candidates, settings.epochs) == expected


def test_inherited_options_come_from_flags_and_others_from_options():
    @dataclass(frozen=True)
    class Options(GroupOptions):
        clip: float = 5.0
        beta: float = 0.1

    settings = TrainSettings(candidates=3, clip=0.5, options={"beta": 0.7})
    assert settings.build_options(Options) == Options(candidates=3, clip=5.0, beta=0.7)
    assert TrainSettings(clip=0.5).build_options(GrpoOptions) == GrpoOptions(clip=0.5)
    with pytest.raises(ndg_rl.InputError, match="Pass --clip instead"):
        TrainSettings(options={"clip": 0.5}).build_options(GrpoOptions)


@pytest.mark.parametrize(
    "name", ["batch", "candidates", "depth", "clip", "gae_lambda", "mixer_updates", "opener_share"]
)
def test_settings_validate_the_fields_of_every_base_class(name):
    with pytest.raises(ndg_rl.InputError, match=f"{name} must be"):
        TrainSettings(**{name: -1})
