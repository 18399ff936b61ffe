"""Tests that an update uses on-policy replies for KL, all ranks' replies for frequencies, and at least one sample."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ndg_rl
from ndg_rl.agents.groups import Grpo
from ndg_rl.agents.policy import Policy
from ndg_rl.agents.settings import TrainSettings
from ndg_rl.agents.trainer import Trainer
from ndg_rl.envs import Simulator
from ndg_rl.jobs.ranks import Ranks
from ndg_rl.models.observations import to_arrays
from ndg_rl.models.streams import seeded


def make_trainer(model_directory, plugin=None, **overrides):
    settings = TrainSettings(str(model_directory), batch=16, max_turns=2, precision="fp32", **overrides)
    return Trainer(settings, Ranks("cpu"), reward=lambda turn: 1.0, algorithm=plugin)


@pytest.mark.parametrize("greedy_candidate", ["on", "off"])
def test_kl_and_entropy_average_only_sampled_candidates(tiny_model, greedy_candidate):
    algorithm = make_trainer(tiny_model, greedy_candidate=greedy_candidate, temperature=1).algorithm
    bias = algorithm.policy.decoder.head.bias.data
    bias += torch.randn(bias.shape, generator=torch.Generator().manual_seed(0))
    samples = algorithm.collect(0, seed=0)
    if greedy_candidate == "on":
        samples = samples[samples["dialogue"] % 4 != 0]
    log_probs, mean_metrics = (
        samples["action_log_prob"].sum(-1),
        algorithm.statistics.compute_means(Ranks("cpu")),
    )
    assert mean_metrics["kl"] == pytest.approx(
        (log_probs - samples["reference_log_prob"]).mean().item(), abs=1e-5
    )
    assert mean_metrics["entropy"] == pytest.approx(-log_probs.mean().item(), abs=1e-5)


def test_teacher_forced_replies_give_no_kl_estimate(tiny_model):
    trainer = make_trainer(tiny_model, algorithm="paper", mixer_updates=2, opener_share=0.01)
    # The forced prefix has 10 tokens at update 0, and none at update 1.
    assert ["kl" in trainer.run_update(index) for index in range(2)] == [False, True]


def test_frequency_penalty_matches_joint_batch_on_every_rank(tiny_model, monkeypatch):
    algorithm = make_trainer(tiny_model, stock_weight=0.01).algorithm
    samples = algorithm.collect(0, seed=0)
    state_ids = samples["dialogue"] // 4
    expected = algorithm.compute_penalized_rewards(samples, state_ids)
    # The shards have unequal sizes, and each rank numbers its states from 0.
    masks = [state_ids == 0, state_ids > 0]
    local_state_ids = [state_ids[mask] - state_ids[mask].min() for mask in masks]

    def gather_shards(output, _):
        output[:] = [
            (samples["utterance"][mask].numpy(), shard_state_ids.numpy())
            for mask, shard_state_ids in zip(masks, local_state_ids, strict=True)
        ]

    monkeypatch.setattr(torch.distributed, "all_gather_object", gather_shards)
    for rank, mask in enumerate(masks):
        algorithm.ranks = SimpleNamespace(world_size=2, rank=rank)
        torch.testing.assert_close(
            algorithm.compute_penalized_rewards(samples[mask], local_state_ids[rank]), expected[mask]
        )


@pytest.mark.parametrize("keys", [("action",), ("action", "advantage")])
def test_update_rejects_empty_samples(tiny_model, keys):
    class FilteringGrpo(Grpo):
        def collect(self, update, seed):
            return super().collect(update, seed).select(*keys)[:0]

    with pytest.raises(ndg_rl.PluginError, match="collect returned no samples at update 3"):
        make_trainer(tiny_model, FilteringGrpo).run_update(3)


class BriefTask(ndg_rl.Task):
    def brief(self, scenario, side):
        return "Mention tea."


@pytest.mark.parametrize("task", [None, BriefTask])
@pytest.mark.parametrize("fixture_name", ["tiny_model", "attention_model"])
def test_policy_and_agent_accept_simulator_observation(request, fixture_name, task):
    model = ndg_rl.load_model(request.getfixturevalue(fixture_name), precision="fp32")
    simulator, policy = Simulator(model, "question", task=task), Policy(model, task=task)
    observation = simulator.observe(simulator.start(seeded(0, np.arange(3))))
    actual, expected = map(policy.distribution, (observation, to_arrays(model, observation)))
    assert actual.batch_shape == (3,)
    assert actual.log_prob(expected.mode).equal(expected.log_prob(expected.mode))
    assert (policy.agent(decode="greedy").act(observation) == expected.mode.numpy()).all()
