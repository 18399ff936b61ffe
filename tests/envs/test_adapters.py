"""Conformance of the env adapters to their libraries, and equivalence between the adapters."""

import json
import pickle
import subprocess
import sys
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import check_env, data_equivalence
from torchrl.envs.utils import check_env_specs

import ndg_rl
from ndg_rl.envs import TextActions, TorchRLEnv

ENV_ID = "DialogSim-v0"


@pytest.fixture(scope="module", params=["flat", "words"])
def model(request, tiny_model, attention_model):
    return ndg_rl.load_model(tiny_model if request.param == "flat" else attention_model, "cpu", "fp32")


@pytest.fixture(scope="module")
def flat_model(tiny_model):
    return ndg_rl.load_model(tiny_model, "cpu", "fp32")


def get_state(observation):
    return observation["state"] if isinstance(observation, dict) else observation


def test_envs_pass_gymnasium_and_torchrl_checkers(model):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(gym.make(ENV_ID, model=model, render_mode="ansi").unwrapped)
    check_env_specs(TorchRLEnv(3, model=model, reference_temperature=0.8))


def test_bundled_env_passes_gymnasium_checker():
    env = gym.make(ENV_ID).unwrapped
    check_env(env, skip_render_check=True)
    assert env.model.config.vocab_size == env.action_space.nvec[0]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_native_vector_env_matches_sync_vector_env(model, mode):
    native_envs = gym.make_vec(ENV_ID, 4, model=model, autoreset_mode=mode)
    sync_envs = gym.make_vec(ENV_ID, 4, "sync", {"autoreset_mode": mode}, model=model)
    agent, done_count = ndg_rl.load_agent(model=model), 0
    native_result, sync_result = native_envs.reset(seed=7), sync_envs.reset(seed=7)
    for _ in range(12):
        assert native_result[0] in native_envs.observation_space
        np.testing.assert_allclose(get_state(native_result[0]), get_state(sync_result[0]), atol=1e-5)
        for key in ("said", "heard", "ending"):
            assert list(native_result[-1][key]) == list(sync_result[-1][key])
        actions = agent.act(native_result[0])
        native_result, sync_result = native_envs.step(actions), sync_envs.step(actions)
        for actual, expected in zip(native_result[1:4], sync_result[1:4], strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4)
        for row in np.flatnonzero(native_result[-1].get("_final_obs", [])):
            np.testing.assert_allclose(
                *(get_state(result[-1]["final_obs"][row]) for result in (native_result, sync_result)),
                atol=1e-5,
            )
            assert native_result[-1]["final_info"]["said"][row] == sync_result[-1]["final_info"]["said"][row]
        done_count += (native_result[2] | native_result[3]).sum()
    assert done_count > 8


def test_torchrl_env_matches_vector_env(model):
    vector_env, env = (
        gym.make_vec(ENV_ID, 4, model=model, autoreset_mode="SameStep"),
        TorchRLEnv(4, model=model),
    )
    env.set_seed(7)
    observations, tensordict, agent = vector_env.reset(seed=7)[0], env.reset(), ndg_rl.load_agent(model=model)
    snapshots = []
    for _ in range(10):
        np.testing.assert_allclose(tensordict["observation"], get_state(observations), atol=1e-5)
        snapshots.append((tensordict["observation"], tensordict["observation"].clone()))
        actions = agent.act(observations)
        observations, rewards, terminated, truncated, _ = vector_env.step(actions)
        step_output, tensordict = env.step_and_maybe_reset(
            tensordict.set("action", torch.from_numpy(actions))
        )
        for key, values in (("reward", rewards), ("terminated", terminated), ("truncated", truncated)):
            np.testing.assert_allclose(step_output["next", key][:, 0], values, atol=1e-5)
    assert all(tensor.equal(snapshot) for tensor, snapshot in snapshots), "a buffer was reused"


def test_masked_reset_preserves_unselected_envs(flat_model):
    envs = gym.make_vec(ENV_ID, 3, model=flat_model, autoreset_mode="Disabled", openers=["Hi", "Tea?"])
    envs.reset(seed=0)
    observations_before = envs.step(flat_model.encode(["one thing", "two things", "three things"]))[0]
    histories, options = envs.histories, {"reset_mask": np.array([False, True, False]), "history": ["Soup?"]}
    observations_after, info = envs.reset(options=options)
    assert envs.histories == [histories[0], ("Soup?",), histories[2]]
    assert (observations_after == observations_before).all(1).tolist() == [True, False, True]
    assert info["_heard"].tolist() == options["reset_mask"].tolist()


def test_vector_env_uses_independent_random_stream_per_env(flat_model):
    def get_partner_replies(seeds):
        envs = gym.make_vec(
            ENV_ID, len(seeds), model=flat_model, partner=ndg_rl.load_agent(model=flat_model, temperature=3)
        )
        envs.reset(seed=seeds, options={"history": ["Hi"]})
        return list(envs.step(flat_model.encode(["Do you like tea or soup?"] * len(seeds)))[-1]["heard"])

    batch_replies = get_partner_replies([5, 6, 7, 5])
    assert len(set(batch_replies)) == 3
    assert batch_replies[0] == batch_replies[3]
    assert get_partner_replies([7]) == [batch_replies[2]]


def test_async_vector_env_matches_native_episode_statistics(tiny_model, fork_server):
    arguments = {"model": str(tiny_model), "precision": "fp32", "device": "cpu", "max_turns": 2}
    returns = []
    for mode, options in (("async", {"context": fork_server.get_start_method()}), ("vector_entry_point", {})):
        envs = gym.wrappers.vector.RecordEpisodeStatistics(
            gym.make_vec(ENV_ID, 2, mode, options, **arguments)
        )
        observations, _ = envs.reset(seed=0)
        _, rewards, _, _, info = envs.step(ndg_rl.load_agent(tiny_model, precision="fp32").act(observations))
        assert info["episode"]["r"] == pytest.approx(rewards)
        returns.append((rewards, list(info["heard"])))
        envs.close()
    assert returns[0][0] == pytest.approx(returns[1][0], abs=1e-5)
    assert returns[0][1] == returns[1][1]


def test_pickled_env_produces_same_step_in_subprocess(flat_model, tmp_path):
    (tmp_path / "long.py").write_text("def count_characters(turn):\n    return len(turn.text)\n")
    env = TextActions(gym.make(ENV_ID, model=flat_model, reward=f"{tmp_path}/long.py:count_characters"))
    env.reset(seed=0)
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).step('Do you like tea?')[1:])"
    completed_process = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps(env), capture_output=True, check=True
    )
    assert completed_process.stdout.decode().strip() == str(env.step("Do you like tea?")[1:])


def test_env_spec_round_trips_through_json(tiny_model):
    env = gym.make(ENV_ID, model=str(tiny_model), reward={"default": 1.0, "question": 0.5}, max_turns=4)
    restored_env = gym.make(EnvSpec.from_json(env.spec.to_json()))
    assert data_equivalence(env.reset(seed=1), restored_env.reset(seed=1), exact=True)


def test_fork_reproduces_transitions_unless_seeded(flat_model):
    partner = ndg_rl.load_agent(model=flat_model, temperature=3)
    env = gym.make(ENV_ID, model=flat_model, partner=partner, dull_replies=["Yeah."]).unwrapped
    env.reset(seed=0)
    clone, reseeded_clone, action = env.fork(), env.fork(seed=1), flat_model.encode(["What about soup?"])[0]
    clone_result = clone.step(action)
    assert len(env.history) == 1
    assert data_equivalence(env.step(action), clone_result, exact=True)
    assert reseeded_clone.step(action)[-1]["heard"] != clone_result[-1]["heard"]


def test_info_has_same_keys_and_builtin_types_on_reset_and_step(flat_model):
    env = gym.make(ENV_ID, model=flat_model)
    reset_info, (_, reward, terminated, _, step_info) = (
        env.reset(seed=0)[1],
        env.step(env.action_space.sample()),
    )
    assert reset_info.keys() == step_info.keys()
    assert json.loads(json.dumps(step_info)) == step_info
    assert {type(value) for info in (reset_info, step_info) for value in info["rewards"].values()} == {float}
    assert (type(reward), type(terminated)) == (float, bool)


def test_vector_reward_follows_mo_gymnasium_api(flat_model):
    env = gym.make(ENV_ID, model=flat_model, vector_reward=True, disable_env_checker=True)
    env.reset(seed=0)
    _, reward, _, _, info = env.step(flat_model.encode(["Do you like tea?"])[0])
    assert reward in env.unwrapped.reward_space
    assert env.unwrapped.reward_dim == 3
    assert reward == pytest.approx([info["rewards"][name] for name in env.unwrapped.reward_names])


def test_render_escapes_control_codes_and_preserves_markup(flat_model, capsys):
    expected_lines = ["partner: \\x1b[2J[red]Hi", "  agent: Yeah."]
    for mode in ("ansi", "human"):
        env = TextActions(gym.make(ENV_ID, model=flat_model, render_mode=mode))
        env.reset(options={"history": ["\x1b[2J[red]Hi"]})
        env.step("Yeah.")
        assert (env.render() or capsys.readouterr().out).splitlines() == expected_lines


def test_gymnasium_env_does_not_import_optional_libraries(tiny_model):
    script = (
        "import sys, ndg_rl, gymnasium; assert 'torch' not in sys.modules;"
        f"env = gymnasium.make('DialogSim-v0', model={str(tiny_model)!r});"
        "env.reset(); env.step(env.action_space.sample());"
        "print(sorted({'torchrl', 'tensordict', 'transformers', 'matplotlib'} & set(sys.modules)))"
    )
    completed_process = subprocess.run(
        [sys.executable, "-W", "error", "-c", script], capture_output=True, text=True, check=True
    )
    assert (completed_process.stdout, completed_process.stderr) == ("[]\n", "")
