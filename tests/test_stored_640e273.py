"""Directories written by release 640e273, with the outputs that it gave. They are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import ndg_rl
from ndg_rl.agents.run import Run
from ndg_rl.tasks.deal import Deal

STORED_DIRECTORY = Path(__file__).parent / "stored" / "640e273"
EXPECTED_OUTPUTS = json.loads((STORED_DIRECTORY / "expected.json").read_text())
HISTORIES, REPLIES = EXPECTED_OUTPUTS["histories"], EXPECTED_OUTPUTS["replies"]


@pytest.fixture
def stored_copy(tmp_path):
    """The LoRA run refers to `../base_model` and `../../v1/data`, so both releases are copied."""
    return shutil.copytree(STORED_DIRECTORY.parent, tmp_path / "stored") / STORED_DIRECTORY.name


def test_model_with_a_sense_head_gives_the_recorded_log_probs():
    assert (STORED_DIRECTORY / "sense_model" / "sense.safetensors").is_file()
    model, expected = (
        ndg_rl.load_model(STORED_DIRECTORY / "sense_model", precision="fp32"),
        EXPECTED_OUTPUTS["sense_model"],
    )
    assert model.fingerprint == expected["fingerprint"]
    assert model.log_prob(HISTORIES, REPLIES) == pytest.approx(expected["log_probs"], abs=1e-3)


def test_overwrite_replaces_a_model_and_removes_its_sense_head(stored_copy, tiny_data):
    directory = stored_copy / "sense_model"
    sizes = {"embedding_size": 8, "hidden_size": 8, "vocab_size": 400, "batch_tokens": 200}
    ndg_rl.pretrain(tiny_data, directory, overwrite=True, steps=1, **sizes)
    assert ndg_rl.load_model(directory).config.hidden_size == 8
    assert not (directory / "sense.safetensors").exists()


def test_fitted_reward_gives_the_recorded_scores():
    model = ndg_rl.load_model(STORED_DIRECTORY / "sense_model", precision="fp32")
    scores = ndg_rl.score(HISTORIES, REPLIES, str(STORED_DIRECTORY / "reward"), model)
    assert scores == pytest.approx(EXPECTED_OUTPUTS["reward"]["scores"], abs=1e-3)


def test_task_model_gives_the_recorded_reply_and_last_moves():
    agent = ndg_rl.load_agent(STORED_DIRECTORY / "task_model", precision="fp32", decode="greedy")
    expected = EXPECTED_OUTPUTS["task_model"]
    assert agent.model.fingerprint == expected["fingerprint"]
    assert agent.reply([[]], briefs=[expected["brief"]]) == [expected["reply"]]
    scenarios, histories = [expected["scenario"]], [tuple(expected["history"])]
    last_moves = [Deal().last_moves(scenarios, histories, side, agent.model)[0] for side in (0, 1)]
    assert last_moves == expected["last_moves"]


def test_lora_run_gives_the_recorded_log_probs_and_replies(stored_copy):
    pytest.importorskip("peft")
    agent = ndg_rl.load_agent(stored_copy / "lora_run", precision="fp32", device="cpu")
    expected = EXPECTED_OUTPUTS["lora_run"]
    with torch.no_grad():
        log_probs = agent.language_model.compute_log_probs(
            [expected["prompt"]], [expected["continuation"]], 4
        )
    assert log_probs[0].tolist() == pytest.approx(expected["log_probs"], abs=1e-3)
    assert (agent.settings.system, agent.settings.max_tokens) == ("Answer as a pirate.", 8)
    assert agent.reply(HISTORIES) == expected["replies"]


def test_lora_run_resumes_with_one_upgrade_notice(stored_copy, capsys):
    pytest.importorskip("peft")
    run = ndg_rl.train(stored_copy / "lora_run", resume=True, updates=5, device="cpu")
    ndg_rl.train(run.directory, resume=True, updates=5, device="cpu")
    assert capsys.readouterr().err.count("started with release 0.1.0") == 1
    assert [row["update"] for row in run.updates] == [1, 2, 3, 4, 5]
    assert run.updates[:4] == Run(STORED_DIRECTORY / "lora_run").updates


def test_overwrite_replaces_a_lora_run_and_removes_its_adapter_and_sense_head(stored_copy, tiny_model):
    settings = {"reward": "question", "updates": 1, "batch": 4, "max_turns": 1, "validation_dialogues": 1}
    run = ndg_rl.train(stored_copy / "lora_run", model=tiny_model, overwrite=True, **settings)
    assert isinstance(ndg_rl.load_agent(run), ndg_rl.Agent)
    assert not [*run.directory.glob("adapter_*"), *run.directory.glob("model/sense.safetensors")]
