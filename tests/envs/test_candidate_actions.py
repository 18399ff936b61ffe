import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import ndg_rl
from ndg_rl.envs import CandidateActions


@pytest.fixture(params=["tiny_model", "attention_model"])
def env_arguments(request):
    return {"model": request.getfixturevalue(request.param), "precision": "fp32", "reward": "question"}


def get_state(observation):
    return observation["state"] if isinstance(observation, dict) else observation


@pytest.mark.filterwarnings("ignore:.*unwrapped version")
def test_candidate_actions_passes_gymnasium_checker(env_arguments):
    check_env(CandidateActions(gym.make("DialogSim-v0", **env_arguments), 3), skip_render_check=True)


def test_action_selects_candidate_at_same_index(env_arguments):
    base_env, wrapped_env = (
        gym.make("DialogSim-v0", **env_arguments),
        CandidateActions(gym.make("DialogSim-v0", **env_arguments), 5),
    )
    (base_observation, _), (observation, info) = base_env.reset(seed=1), wrapped_env.reset(seed=1)
    model, state = base_env.unwrapped.model, get_state(base_observation)
    assert wrapped_env.action_space == gym.spaces.Discrete(5)
    assert len(set(info["candidates"])) > 1
    np.testing.assert_array_equal(get_state(observation)[: len(state)], state)
    expected_vectors = model.encode_histories([[text] for text in info["candidates"]]).vectors[:, -1]
    np.testing.assert_allclose(
        get_state(observation)[len(state) :].reshape(5, -1), expected_vectors, atol=1e-5
    )
    *_, step_info = wrapped_env.step(3)
    assert (step_info["said"], step_info["heard"]) == (
        info["candidates"][3],
        base_env.step(step_info["said"])[-1]["heard"],
    )


def test_vector_wrapper_matches_single_wrapper(env_arguments):
    envs = CandidateActions(gym.make_vec("DialogSim-v0", 3, **env_arguments), 4)
    envs.reset(seed=7)
    observations, rewards, _, _, infos = envs.step(np.array([0, 3, 2]))
    assert observations in envs.observation_space
    single_env = CandidateActions(gym.make("DialogSim-v0", **env_arguments), 4)
    single_env.reset(seed=8)
    observation, reward, _, _, info = single_env.step(3)
    assert (reward, info["candidates"]) == (rewards[1], tuple(infos["candidates"][1]))
    np.testing.assert_allclose(get_state(observations)[1], get_state(observation), atol=1e-5)


def test_final_observation_includes_candidate_vectors(env_arguments):
    envs = CandidateActions(
        gym.make_vec("DialogSim-v0", 2, autoreset_mode="SameStep", max_turns=1, **env_arguments)
    )
    envs.reset(seed=0)
    infos = envs.step(np.array([0, 7]))[-1]
    assert [observation in envs.single_observation_space for observation in infos["final_obs"]] == [
        True,
        True,
    ]


@pytest.mark.parametrize("action", [-1, 8, 1.0, "hello", [1, 2], True])
def test_step_rejects_invalid_action(tiny_model, action):
    env = CandidateActions(gym.make("DialogSim-v0", model=tiny_model))
    env.reset(seed=0)
    with pytest.raises(ndg_rl.InputError, match="integers from 0 to 7"):
        env.step(action)


def test_wrapper_rejects_invalid_arguments_and_step_before_reset(tiny_model):
    with pytest.raises(ndg_rl.InputError, match="`candidate_count` must be an integer from 1 to 1024; got 0"):
        CandidateActions(gym.make("DialogSim-v0", model=tiny_model), 0)
    with pytest.raises(ndg_rl.InputError, match="wraps DialogSim-v0"):
        CandidateActions(gym.make("CartPole-v1"))
    with pytest.raises(ndg_rl.InputError, match="reset"):
        CandidateActions(gym.make("DialogSim-v0", model=tiny_model)).step(0)
