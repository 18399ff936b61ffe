"""Tests of extreme numeric values, full disks and unknown keyword arguments."""

import math
import resource
import signal
import sys
import types

import pytest
from safetensors.torch import load_file

import ndg_rl

SMALL_RUN_SETTINGS = {"batch": 32, "max_turns": 2, "validation_dialogues": 2, "updates": 2}


@pytest.mark.parametrize("algorithm", ["grpo", "ppo", "lookahead"])
def test_reward_scale_1e19_preserves_update_direction(tiny_model, tmp_path, algorithm):
    settings = {
        "model": tiny_model,
        "algorithm": algorithm,
        "kl_weight": 0,
        "precision": "fp32",
        **SMALL_RUN_SETTINGS,
    }
    initial_bias, bias_deltas = ndg_rl.load_model(tiny_model).network.decoder.head.bias, []
    for scale in (1, 1e19):
        ndg_rl.train(
            tmp_path / str(scale), reward=lambda turn, scale=scale: scale * len(turn.words), **settings
        )
        bias_deltas.append(
            load_file(tmp_path / str(scale) / "checkpoint.safetensors")["head.bias"] - initial_bias
        )
    assert (
        bias_deltas[0].any()
        and bias_deltas[0] @ bias_deltas[1] > 0.5 * bias_deltas[0].norm() * bias_deltas[1].norm()
    )


def test_temperature_1e_minus_40_matches_greedy_decoding(tiny_model, tmp_path):
    histories = [["Do you like tea?"], ["Yeah."]]
    low_temperature_agent, greedy_agent = (
        ndg_rl.load_agent(tiny_model, precision="fp32", **options)
        for options in ({"temperature": 1e-40}, {"decode": "greedy"})
    )
    assert low_temperature_agent(histories) == greedy_agent(histories)
    assert math.isfinite(
        ndg_rl.train(tmp_path, model=tiny_model, temperature=1e-40, **SMALL_RUN_SETTINGS).updates[-1]["kl"]
    )


def test_none_reward_error_reports_row(tiny_model):
    with pytest.raises(ndg_rl.PluginError, match="None in row 1, for the reply 'No'"):
        ndg_rl.score(
            [["Tea?"]] * 2, ["Yes", "No"], lambda turn: 1 if turn.text == "Yes" else None, tiny_model
        )


def test_unknown_keyword_raises_input_error(tiny_model, tmp_path):
    with pytest.raises(ndg_rl.InputError, match="learning_rat"):
        ndg_rl.train(tmp_path, learning_rat=1)
    with pytest.raises(ndg_rl.InputError, match="Did you mean 'temperature'"):
        ndg_rl.load_agent(tiny_model, temprature=1)


def test_disk_full_error_reports_file_path(ndg, tiny_model, tmp_path):
    """Simulate a full disk with `RLIMIT_FSIZE`, whose error also has no file name."""
    original_limits, original_handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, original_limits[1]))
    try:
        status, _, stderr = ndg("train", "--model", tiny_model, "--out", tmp_path / "run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
        signal.signal(signal.SIGXFSZ, original_handler)
    assert status == 1 and str(tmp_path / "run" / "model" / "weights.safetensors") in stderr


def test_train_ignores_tensorboard_namespace_package(tiny_model, tmp_path, monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "tensorboard"]:
        monkeypatch.delitem(sys.modules, name)
    namespace_package = types.ModuleType("tensorboard")
    namespace_package.__path__ = [str(tmp_path)]
    monkeypatch.setitem(sys.modules, "tensorboard", namespace_package)
    run = ndg_rl.train(tmp_path / "run", model=tiny_model, **SMALL_RUN_SETTINGS)
    assert len(run.updates) == 2 and not (run.directory / "tensorboard").exists()
