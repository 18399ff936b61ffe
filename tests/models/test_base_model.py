"""Loading an adapter either restores the base weights and options of its training, or raises an error."""

import json
import shutil

import huggingface_hub
import pytest
import torch

from ndg_rl import InputError
from ndg_rl.models.adapter import ADAPTER_CONFIG_FILE, Adapter, load_adapter
from ndg_rl.models.language_model import LanguageModel
from tests.models.checkpoints import CPU, compute_plain_log_probs, save_checkpoint, transformers

peft = pytest.importorskip("peft")


def save_adapter(name, run_directory, **config_overrides):
    """Save a random adapter for the model `name` to `run_directory`, and return its log-probabilities."""
    adapter = Adapter(LanguageModel(name, CPU, "fp32"), 2)
    for weight in adapter.get_weights().values():
        weight.add_(0.1 * torch.randn(weight.shape))
    adapter.save(run_directory)
    (run_directory / ADAPTER_CONFIG_FILE).write_text(
        json.dumps(read_config(run_directory) | config_overrides)
    )
    return compute_log_probs(adapter)


def read_config(run_directory):
    return json.loads((run_directory / ADAPTER_CONFIG_FILE).read_text())


def compute_log_probs(adapter):
    return adapter.model.compute_log_probs([[5, 6]], [[7, 8]], 2)[0].tolist()


def compute_reloaded_log_probs(run_directory):
    return compute_log_probs(load_adapter(run_directory, CPU, "fp32"))


@pytest.fixture
def commit_publisher(tmp_path, monkeypatch):
    """A function that adds a commit of `maker/chat` to an offline hub cache, as the head of the main branch."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "cache" / "models--maker--chat"
    (repository / "refs").mkdir(parents=True)

    def publish_commit(seed):
        commit_hash = str(seed) * 40
        save_checkpoint(repository / "snapshots" / commit_hash, seed=seed)
        (repository / "refs" / "main").write_text(commit_hash)
        return commit_hash

    return publish_commit


def test_load_adapter_uses_stored_hub_commit(commit_publisher, tmp_path, monkeypatch):
    commit_hash = commit_publisher(1)
    expected = save_adapter("maker/chat", tmp_path)
    assert read_config(tmp_path)["revision"] == commit_hash
    assert commit_publisher(2) == LanguageModel("maker/chat", CPU, "fp32").revision
    assert compute_reloaded_log_probs(tmp_path) == expected
    monkeypatch.chdir(tmp_path)
    save_checkpoint(tmp_path / "maker" / "chat", seed=3)
    with pytest.raises(InputError, match="shadows the hub model 'maker/chat'"):
        compute_reloaded_log_probs(tmp_path)


@pytest.mark.parametrize(
    ("base_path", "run_path", "expected_location"),
    [
        ("home/store/chat", "home/runs/a", "{run}/../../store/chat"),
        ("home/store/chat", "runs/a", "~/store/chat"),
        ("store/chat", "home/runs/a", "ROOT/store/chat"),
    ],
)
def test_load_adapter_finds_local_model_from_any_working_directory(
    base_path, run_path, expected_location, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    save_checkpoint(tmp_path / base_path)
    monkeypatch.chdir((tmp_path / base_path).parent)
    expected = save_adapter("chat", tmp_path / run_path)
    location = read_config(tmp_path / run_path)["base_model_name_or_path"]
    assert location == expected_location.replace("ROOT", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    save_checkpoint(tmp_path / "chat", seed=1)
    (tmp_path / base_path / "README.md").write_text("It does not change the fingerprint.")
    assert compute_reloaded_log_probs(tmp_path / run_path) == expected


@pytest.mark.parametrize(
    "model_change", [{"seed": 1}, {"template": "{{ messages }}"}, {"rms_norm_eps": 0.1}, None]
)
def test_load_adapter_rejects_changed_or_missing_local_model(model_change, tmp_path):
    save_adapter(save_checkpoint(tmp_path / "base"), tmp_path)
    shutil.rmtree(tmp_path / "base")
    if model_change:
        save_checkpoint(tmp_path / "base", **model_change)
    with pytest.raises(InputError, match="base has changed" if model_change else "base does not exist"):
        compute_reloaded_log_probs(tmp_path)


@pytest.mark.parametrize(
    "lora_option", [{"lora_alpha": 7}, {"use_rslora": True}, {"alpha_pattern": {"v_proj": 9}}]
)
def test_load_adapter_applies_stored_scaling(lora_option, tmp_path):
    name = save_checkpoint(tmp_path / "base")
    default_log_probs = save_adapter(name, tmp_path, **lora_option)
    reference_network = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(name), tmp_path
    )
    expected = pytest.approx(compute_plain_log_probs(reference_network, [5, 6], [7, 8]).tolist(), abs=1e-4)
    assert compute_reloaded_log_probs(tmp_path) == expected and default_log_probs != expected


@pytest.mark.parametrize(
    ("name", "value"), [("init_lora_weights", "pissa"), ("megatron_core", "os"), ("lora_alpha", "high")]
)
def test_load_adapter_rejects_unsupported_option(name, value, tmp_path):
    save_adapter(save_checkpoint(tmp_path / "base"), tmp_path, **{name: value})
    with pytest.raises(InputError, match=name):
        compute_reloaded_log_probs(tmp_path)
