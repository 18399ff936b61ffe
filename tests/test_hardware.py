"""Tests of device selection, kernel fallbacks and resuming on different hardware."""

import json

import pytest
import torch

import ndg_rl
from ndg_rl.agents.run import Run
from ndg_rl.jobs.ranks import Ranks
from ndg_rl.kernels import products
from ndg_rl.kernels.precision import resolve_device


def test_auto_device_is_cpu_when_gpu_is_available(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    assert resolve_device("auto") == Ranks("auto").device == torch.device("cpu")
    assert resolve_device("cuda") == torch.device("cuda", 0)


@pytest.mark.parametrize("command", ["demo", "audit", "score chats.txt"])
def test_command_validates_device_flag(ndg, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chats.txt").write_text("Hi!\nHello.\n")
    assert "Unknown device 'abacus'" in ndg(*command.split(), "--device", "abacus")[2]


def test_resume_on_different_hardware_logs_warning(ndg, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    ndg_rl.train(tmp_path, model=tiny_model, updates=1, batch=4, max_turns=2, validation_dialogues=2)
    assert "bit-exact" not in ndg("train", "--out", tmp_path, "--resume", "--updates", 2)[2]
    manifest = json.loads((tmp_path / "run.json").read_text())
    changed_hardware = {"precision": "int8", "ranks": 2, "hardware": {"device": "cuda", "threads": 64}}
    (tmp_path / "run.json").write_text(json.dumps(manifest | changed_hardware))
    status, _, stderr = ndg("train", "--out", tmp_path, "--resume", "--updates", 3)
    assert (status, len(Run(tmp_path).updates)) == (0, 3)
    assert all(
        text in stderr for text in ("not be bit-exact", "precision: was 'int8', now 'fp32'", "ranks: was 2")
    )


@pytest.mark.parametrize(
    "faulty_operator", [None, lambda *_: torch.zeros(8, 16)], ids=["missing", "incorrect"]
)
def test_model_falls_back_to_public_torch_operators(tiny_model, monkeypatch, request, faulty_operator):
    expected_log_probs = ndg_rl.load_model(tiny_model, precision="fp32").log_prob(
        [["Tea?"]], ["I love tea a lot."]
    )
    monkeypatch.setattr(products, "_multiply_packed", faulty_operator)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    products.supports_packed_weights.cache_clear()
    request.addfinalizer(products.supports_packed_weights.cache_clear)
    model = ndg_rl.load_model(tiny_model)
    assert model.precision == "bf16"
    assert model.log_prob([["Tea?"]], ["I love tea a lot."]) == pytest.approx(expected_log_probs, abs=0.2)
