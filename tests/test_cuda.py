"""Tests on a CUDA device. All other tests run on the CPU, which `device="auto"` selects."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import ndg_rl
from ndg_rl.agents.registry import ALGORITHMS
from ndg_rl.decoding.sampling import Sampler, _decode_batch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_simulate_on_gpu_matches_cpu(tiny_model):
    models = [ndg_rl.load_model(tiny_model, device, "fp32") for device in ("cuda", "cpu")]
    assert models[0].device.type == "cuda"
    gpu_transcripts, cpu_transcripts = (ndg_rl.envs.simulate(count=8, model=model) for model in models)
    assert [transcript.texts for transcript in gpu_transcripts] == [
        transcript.texts for transcript in cpu_transcripts
    ]
    np.testing.assert_allclose(
        *(
            [transcript.rewards[0]["total"] for transcript in transcripts]
            for transcripts in (gpu_transcripts, cpu_transcripts)
        ),
        atol=1e-3,
    )


def test_sampling_does_not_synchronize_with_gpu(tiny_model):
    model = ndg_rl.load_model(tiny_model, "cuda")
    condition, step = (
        model.network.build_forward_condition(model.build_observation([["Hi"]] * 4)),
        model.network.decoder.create_step_function(),
    )
    uniform_draws, prefix = (
        torch.rand(12, 4, 2, device="cuda"),
        torch.zeros(4, 0, dtype=torch.long, device="cuda"),
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        tokens, _ = _decode_batch(step, condition, uniform_draws, Sampler(), prefix)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert tokens.shape == (12, 4)


@pytest.mark.parametrize("method", ["greedy", "beam", "mmi-antilm", "mmi-bidi"])
@pytest.mark.parametrize("fixture_name", ["tiny_model", "attention_model"])
def test_decoding_on_gpu_matches_cpu(request, fixture_name, method):
    histories = [["Do you like tea?"], ["What about cats?", "Yeah.", "Tell me about maps."]]
    gpu_replies, cpu_replies = (
        ndg_rl.load_agent(
            request.getfixturevalue(fixture_name), device=device, precision="fp32", decode=method
        )(histories)
        for device in ("cuda", "cpu")
    )
    assert gpu_replies == cpu_replies


def test_vector_env_rewards_on_gpu_match_cpu():
    rewards = []
    for device in ("cuda", "cpu"):
        envs = gym.make_vec("DialogSim-v0", 8, device=device, precision="fp32")
        agent = ndg_rl.load_agent("supervised", model=envs.unwrapped.model, decode="greedy")
        rewards.append(envs.step(agent.act(envs.reset(seed=0)[0]))[1])
    np.testing.assert_allclose(*rewards, atol=1e-3)


class Topic(ndg_rl.Task):
    max_turns = 3

    def draw(self, rng):
        return str(rng.choice(["tea", "cats"]))

    def brief(self, scenario, side):
        return scenario

    def outcome(self, scenario, history, side):
        return float(scenario in history[-1 - side])


@pytest.mark.parametrize("task", [None, Topic])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_gpu_training_changes_weights_and_resumes_on_cpu(tiny_model, tmp_path, algorithm, task):
    settings = {
        "model": tiny_model,
        "algorithm": algorithm,
        "task": task,
        "batch": 256,
        "validation_dialogues": 4,
    }
    ndg_rl.train(tmp_path, updates=2, device="cuda", **settings)
    initial_bias = ndg_rl.load_model(tiny_model).network.decoder.head.bias
    assert not load_file(tmp_path / "checkpoint.safetensors")["head.bias"].equal(initial_bias)
    assert len(ndg_rl.train(tmp_path, updates=3, resume=True, **settings).updates) == 3


def test_pretraining_lowers_perplexity(tiny_data, tmp_path):
    settings = {
        "vocab_size": 400,
        "embedding_size": 24,
        "hidden_size": 40,
        "batch_tokens": 600,
        "learning_rate": 0.02,
    }
    assert ndg_rl.pretrain(tiny_data, tmp_path, device="cuda", steps=150, **settings)["per_word"] < 3


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_language_model_uses_gpu_by_default(tiny_llama, tiny_model, tmp_path, algorithm):
    settings = {
        "model": tiny_model,
        "reward": lambda turn: float("e" in turn.text),
        "max_turns": 2,
        "updates": 2,
    }
    run = ndg_rl.train(tmp_path, policy=f"hf:{tiny_llama}", algorithm=algorithm, reply_tokens=8, **settings)
    assert abs(run.updates[0]["kl"]) < 0.2 and run.updates[1]["kl"] != run.updates[0]["kl"]
    assert ndg_rl.load_agent(run).network.device.type == "cuda"
