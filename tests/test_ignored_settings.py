"""Tests that a setting either takes effect or is rejected."""

import gzip
import io
import json
import shutil
import sys
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ndg_rl
from ndg_rl import InputError
from ndg_rl.agents.run import Run
from ndg_rl.decoding.settings import METHODS, Decoding
from ndg_rl.jobs.tensor_file import read_tensors, write_tensors
from ndg_rl.models.config import MmiWeights, PretrainSettings
from ndg_rl.models.model import write_description
from ndg_rl.rewards.contract import REGISTERED_REWARDS

BASE_OPTIONS = {"batch": 4, "max_turns": 2, "validation_dialogues": 2, "precision": "fp32"}
MESSAGE = "What about tea?"


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def run_directory(tiny_model, tmp_path_factory):
    """A run directory whose agent has the negated weights of the trained policy."""
    directory = ndg_rl.train(
        tmp_path_factory.mktemp("negated") / "run", model=tiny_model, updates=1, **BASE_OPTIONS
    ).directory
    weights = read_tensors(directory / "agent.safetensors")
    write_tensors(
        directory / "agent.safetensors",
        {name: -tensor if tensor.is_floating_point() else tensor for name, tensor in weights.items()},
    )
    return directory


def test_run_passed_as_model_provides_its_agent(ndg, run_directory, tmp_path, monkeypatch):
    agent_replies, supervised_replies = (
        ndg_rl.load_agent(source, decode="greedy", precision="fp32").reply([[MESSAGE]])
        for source in (run_directory, run_directory / "model")
    )
    assert agent_replies != supervised_replies
    assert ndg_rl.load_agent(model=run_directory, precision="fp32").reply([[MESSAGE]]) == agent_replies
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(MESSAGE.encode())))
    assert [
        json.loads(ndg("reply", "--model", run_directory, "--precision", "fp32", "--json")[1])["reply"]
    ] == agent_replies
    (tmp_path / "openers.txt").write_text(MESSAGE)
    flags = ("--openers", tmp_path / "openers.txt", "--greedy", "--turns", 1, "--precision", "fp32")
    ndg("simulate", "--model", run_directory, "--out", tmp_path / "out.jsonl", *flags)
    assert [read_jsonl(tmp_path / "out.jsonl")[0]["turns"][1]["text"]] == agent_replies


def test_training_rejects_run_as_initial_model(ndg, run_directory, tiny_data, tmp_path):
    assert (
        f"--init {run_directory}"
        in ndg("train", "--model", run_directory, "--out", tmp_path, "--updates", 1, "--batch", 4)[2]
    )
    assert (
        "would drop its agent"
        in ndg("pretrain", tiny_data, "--init", run_directory, "--out", tmp_path, "--steps", 1)[2]
    )


def test_agent_samples_at_training_temperature(run_directory):
    assert ndg_rl.load_agent(run_directory).decoding == Decoding("greedy", temperature=0.6)
    assert ndg_rl.load_agent(f"{run_directory}@sample").decoding == Decoding("sample", temperature=0.6)
    assert ndg_rl.load_agent(run_directory, temperature=1.0).decoding == Decoding("sample", temperature=1.0)


def test_resume_replaces_budget_in_any_unit(ndg, tiny_model, tmp_path):
    ndg_rl.train(tmp_path, model=tiny_model, minutes=1e-6, **BASE_OPTIONS)
    assert ndg("train", "--out", tmp_path, "--resume", "--updates", 3)[0] == 0
    assert len(Run(tmp_path).updates) == 3
    assert "already exhausted" in ndg("train", "--out", tmp_path, "--resume")[2]
    settings = ndg_rl.train(tmp_path, resume=True, minutes=1e-6).settings
    assert (settings.minutes, settings.updates) == (1e-6, None)


def test_pretraining_resumes_with_new_budget_and_stored_precision(ndg, tiny_data, tmp_path):
    flags = ("--embedding-size", 8, "--hidden-size", 8, "--batch-tokens", 200, "--precision", "fp32")
    ndg("pretrain", tiny_data, "--out", tmp_path, "--minutes", 1e-6, *flags)
    assert ndg("pretrain", tiny_data, "--out", tmp_path, "--resume", "--steps", 3)[0] == 0
    assert [row["step"] for row in read_jsonl(tmp_path / "log.jsonl")] == [1, 3]
    assert json.loads((tmp_path / "training.json").read_text())["precision"] == "fp32"


def test_fine_tuning_inherits_dull_replies_and_keeps_best_model(tiny_data, tiny_model, tmp_path):
    parent_directory, initial_model = (
        shutil.copytree(tiny_model, tmp_path / "parent"),
        ndg_rl.load_model(tiny_model),
    )
    overrides = {"dull_replies": ("Whatever.",), "mmi": MmiWeights(bidi_lambda=0.125)}
    write_description(parent_directory, replace(initial_model.description, **overrides))
    for name, learning_rate in (("default", None), ("diverging", 50.0)):
        settings = PretrainSettings(steps=2, batch_tokens=200, learning_rate=learning_rate)
        perplexities = ndg_rl.pretrain(
            tiny_data, tmp_path / name, None, settings, init=parent_directory, precision="fp32"
        )
    assert perplexities["per_token"] == pytest.approx(
        initial_model.description.validation["per_token"], rel=1e-3
    )
    tuned_model = ndg_rl.load_model(tmp_path / "default")
    assert (tuned_model.dull_replies, tuned_model.description.mmi.bidi_lambda) == (("Whatever.",), 0.125)
    assert (
        json.loads((tmp_path / "default" / "training.json").read_text())["settings"]["learning_rate"] == 0.001
    )


@pytest.mark.parametrize(
    "command",
    [
        "reply --decode beam --mmi-lambda 0.5",
        "reply --decode mmi-bidi --mmi-threshold 2",
        "reply --decode beam --mmi-temperature 0.5",
        "reply --decode mmi-bidi --mmi-temperature 0.5 --sibling-penalty 1",
        "reply --decode beam --temperature 0.5",
        "reply --decode greedy --top-k 3",
        "reply --beam-width 3",
        "reply --decode beam --candidates lines.txt --beam-width 3",
        "chat --sibling-penalty 1",
        "attention Hi --reply Hello --decode beam",
        "speakers --decode beam",
        "speakers --count 1",
        "speakers --consistency --addressee ann",
    ],
)
def test_command_rejects_flag_without_effect(ndg, tiny_model, command):
    exit_code, _, stderr = ndg(*command.split(), "--model", tiny_model)
    assert (exit_code, "no effect" in stderr) == (1, True)


DECODING_OPTIONS = {
    "temperature": 0.5,
    "top_k": 3,
    "beam_width": 4,
    "mmi_lambda": 0.25,
    "mmi_threshold": 2,
    "length_bonus": 1,
}


@given(st.sampled_from(METHODS), st.sampled_from(sorted(DECODING_OPTIONS)), st.sampled_from(METHODS))
def test_accepted_decoding_option_is_set_and_allows_method_change(first_method, name, second_method):
    try:
        decoding_settings = Decoding().with_options(decode=first_method, **{name: DECODING_OPTIONS[name]})
    except InputError:
        assert (first_method, name) not in (
            ("sample", "top_k"),
            ("beam", "beam_width"),
            ("mmi-bidi", "mmi_lambda"),
        )
    else:
        assert first_method != "greedy"
        assert (
            getattr(decoding_settings, name),
            decoding_settings.with_options(decode=second_method).decode,
        ) == (
            DECODING_OPTIONS[name],
            second_method,
        )


def test_custom_reward_does_not_shadow_built_in_name(tiny_model, tmp_path, monkeypatch):
    def question(turn):  # The name collides with a built-in reward.
        return 7

    monkeypatch.setitem(REGISTERED_REWARDS, "question", question)
    with pytest.raises(InputError, match="names both"):
        ndg_rl.score([["Hi"]], ["Why?"], "question", tiny_model)
    assert ndg_rl.score([["Hi"]], ["Why?"], question, tiny_model).tolist() == [7]
    (tmp_path / "plugin.py").write_text("import ndg_rl\n@ndg_rl.reward\ndef question(turn): return 5\n")
    assert ndg_rl.score(
        [["Hi"]], ["Why?"], f"{tmp_path}/plugin.py:question + question", tiny_model
    ).tolist() == [6]


def test_component_named_total_does_not_replace_total(tiny_model):
    def total(turn):  # The name collides with the key of the summed reward.
        return 1

    (transcript,) = ndg_rl.envs.simulate(model=tiny_model, count=1, max_turns=1, reward={total: 3})
    assert transcript.rewards == [{"total": 3, "total_2": 1}]


def make_turn(speaker, text, **extra_fields):
    return {"speaker": speaker, "text": text, **extra_fields}


REWARD_FIELDS = {"rewards": {"total": 0}}
SIMULATED_DIALOGUE = {
    "turns": [
        make_turn("a", "Hi"),
        make_turn("b", "Why?", **REWARD_FIELDS),
        make_turn("a", "Why not?"),
        make_turn("b", "", **REWARD_FIELDS),
    ],
    "opener_turns": 1,
}


@pytest.mark.parametrize("input_format", ["lines", "array", "gzip", "directory"])
def test_score_includes_only_agent_turns_including_empty(ndg, tiny_model, tmp_path, input_format):
    content = (
        json.dumps([SIMULATED_DIALOGUE], indent=2)
        if input_format == "array"
        else json.dumps(SIMULATED_DIALOGUE)
    )
    path = tmp_path / {"array": "saved.json", "gzip": "saved.jsonl.gz"}.get(input_format, "saved.jsonl")
    path.write_bytes(gzip.compress(content.encode()) if input_format == "gzip" else content.encode())
    stdout = ndg(
        "score",
        tmp_path if input_format == "directory" else path,
        "--model",
        tiny_model,
        "--reward",
        "question",
        "--json",
    )[1]
    # One of the agent's two replies is a question. The partner's question is not scored.
    assert json.loads(stdout) == {"replies": 2, "means": {"total": 0.5, "question": 0.5}}


def test_score_includes_empty_corpus_replies_and_rejects_mixed_sources(ndg, tiny_model, tmp_path):
    (tmp_path / "corpus.jsonl").write_text(json.dumps({"turns": ["Hi", "", "Why?"]}))
    flags = ("score", tmp_path, "--model", tiny_model, "--reward", "question", "--json")
    assert json.loads(ndg(*flags)[1]) == {"replies": 2, "means": {"total": 0.5, "question": 0.5}}
    (tmp_path / "saved.jsonl").write_text(json.dumps(SIMULATED_DIALOGUE))
    assert "Score them separately" in ndg(*flags)[2]


def test_agent_rejects_transformed_observations_and_accepts_rounding_and_padding(tiny_model):
    agent = ndg_rl.load_agent(tiny_model, decode="greedy", precision="fp32")
    env = gym.make("DialogSim-v0", model=agent.model)
    observation, normalized_observation = (
        env.reset(seed=0)[0],
        gym.wrappers.NormalizeObservation(env).reset(seed=0)[0],
    )
    for invalid_observation in (
        normalized_observation,
        observation * 2,
        np.stack([observation, normalized_observation]),
    ):
        with pytest.raises(InputError, match="NormalizeObservation"):
            agent.act(invalid_observation)
    rounded_observation = torch.from_numpy(observation).bfloat16().float().numpy()
    actions = agent.act(np.stack([observation, rounded_observation, np.zeros_like(observation)]))
    assert actions[0].tolist() == actions[1].tolist() == agent.act(observation).tolist()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"persona_size": 8}, "needs --persona"),
        ({"patience": 2, "decay_steps": 5}, "--patience has no effect"),
    ],
)
def test_pretraining_rejects_unused_setting(tmp_path, overrides, message):
    ndg_rl.prepare(([f"tea {index}", f"soup {index}"] for index in range(100)), tmp_path / "data")
    with pytest.raises(InputError, match=message):
        ndg_rl.pretrain(tmp_path / "data", tmp_path / "model", steps=1, **overrides)
    assert not (tmp_path / "model").exists()
