"""Conformance of the env and the policy to Gymnasium and TorchRL conventions."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.objectives import A2CLoss, ClipPPOLoss, ReinforceLoss

import ndg_rl
from ndg_rl.agents.policy import Critic, Policy
from ndg_rl.envs import TorchRLEnv


@pytest.fixture(scope="module")
def model(tiny_model):
    return ndg_rl.load_model(tiny_model, precision="fp32")


@pytest.mark.parametrize("loss_class", [ClipPPOLoss, A2CLoss, ReinforceLoss])
def test_torchrl_losses_produce_gradients_with_default_arguments(model, loss_class):
    # The critic starts at 0, so the gradient is nonzero only if a reward is.
    env, policy = TorchRLEnv(2, model=model, reward=lambda turn: 1.0), Policy(model, seed=0)
    env.set_seed(0)
    loss_module = loss_class(policy, Critic(model))
    loss_terms = loss_module(env.rollout(2, policy, break_when_any_done=False))
    sum(loss_term.sum() for name, loss_term in loss_terms.items() if name.startswith("loss_")).backward()
    assert policy.decoder.head.bias.grad.any()


def test_policy_respects_exploration_type_and_collector_seed(model):
    def collect_replies(seed):
        env = TorchRLEnv(16, model=model, openers=["Do you like tea?"], partner="self")
        collector = Collector(env, Policy(model), frames_per_batch=16, auto_register_policy_transforms=False)
        collector.set_seed(seed)
        return model.decode(next(iter(collector))["action"][:, 0].numpy())

    assert collect_replies(0) == collect_replies(0) != collect_replies(1)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        actions = Policy(model)(TorchRLEnv(16, model=model, openers=["Do you like tea?"]).reset())["action"]
    assert set(model.decode(actions.numpy())) == {
        *ndg_rl.Agent(model).using(decode="greedy")([["Do you like tea?"]])
    }


def test_step_mask_preserves_state_of_done_envs(model):
    env = TorchRLEnv(
        2, model=model, partner="self", openers=["Hi."], max_turns=3, reward=lambda turn: len(turn.history)
    )
    action_texts = iter([["", "tea"], ["maps", "cats"], ["rain", "soup"]])
    rollout = env.rollout(
        3,
        lambda tensordict: tensordict.set("action", torch.as_tensor(model.encode(next(action_texts)))),
        break_when_any_done=False,
        break_when_all_done=True,
    )
    assert env.histories == [("Hi.", ""), ("Hi.", "tea", "cats", "soup")]
    # TorchRL's `rollout` pads a finished row with copies of its last step, and discards the env's output for that row.
    # The env's reward for a masked row is 0, which the direct `step` below checks.
    assert rollout["next", "reward"][..., 0].tolist() == [[1, 1, 1], [1, 2, 3]]
    assert rollout["next", "done"][0].all()
    masked_input = env.reset().update(
        {"action": rollout["action"][:, 1], "_step": torch.tensor([False, True])}
    )
    assert env.step(masked_input)["next", "reward"][:, 0].tolist() == [0, 1] and env.histories[0] == ("Hi.",)


def run_episode(env, **reset_arguments):
    opener = env.reset(**reset_arguments)[1]["heard"]
    return np.array([opener, env.step(env.action_space.sample() * 0 + 300)[-1]["heard"]]).tolist()


@pytest.mark.parametrize("make_env", [gym.make, gym.make_vec])
def test_np_random_determines_episode_and_seed_reproduces_it(model, make_env):
    first_env, second_env = (
        make_env("DialogSim-v0", model=model, disable_env_checker=True, max_turns=4) for _ in range(2)
    )
    assert run_episode(first_env) == run_episode(second_env, seed=first_env.unwrapped.np_random_seed)
    episodes = []
    for seed in (1, 1, 2, 3, 4):
        first_env.unwrapped.np_random = np.random.default_rng(seed)
        episodes.append(run_episode(first_env))
    assert episodes[0] == episodes[1] and episodes[2:] != episodes[:1] * 3
    if make_env is gym.make:
        second_env.unwrapped.np_random = copy.deepcopy(first_env.np_random)
        assert [run_episode(first_env) for _ in range(3)] == [run_episode(second_env) for _ in range(3)]


@pytest.mark.parametrize("is_flattened", [False, True])
def test_step_error_reports_frame_stacking(model, is_flattened):
    env = gym.wrappers.FrameStackObservation(gym.make("DialogSim-v0", model=model), 3)
    env = gym.wrappers.FlattenObservation(env) if is_flattened else env
    with pytest.raises(ndg_rl.InputError, match="stacked frames"):
        env.step(ndg_rl.Agent(model).act(env.reset(seed=0)[0]))
