import dataclasses

import gymnasium as gym
import numpy as np
import pytest

import ndg_rl
from ndg_rl.models.model import Model, build_network

pettingzoo_test = pytest.importorskip("pettingzoo.test")


def count_characters(turn):
    return len(turn.text)


@pytest.fixture(scope="module")
def model(tiny_model):
    return ndg_rl.load_model(tiny_model, precision="fp32")


@pytest.mark.filterwarnings("ignore:Unknown reset option", "ignore:Action space for each agent")
@pytest.mark.parametrize(
    ("persona", "attention"), [("none", "none"), ("speaker-addressee", "none"), ("speaker", "both")]
)
def test_aec_env_passes_pettingzoo_api_and_seed_tests(model, persona, attention):
    config = dataclasses.replace(model.config, persona=persona, attention=attention)
    description = dataclasses.replace(model.description, config=config)
    untrained_model = Model(build_network(description, seed=0), model.tokenizer, description)
    speaker_arguments = {} if persona == "none" else {"speaker": "ann", "partner_speaker": "bob"}

    def make_env():
        return ndg_rl.envs.aec_env(model=untrained_model, max_turns=3, **speaker_arguments)

    pettingzoo_test.api_test(make_env(), num_cycles=10)
    pettingzoo_test.seed_test(make_env, num_cycles=10)


def test_aec_env_matches_gymnasium_self_play(model):
    arguments = {"model": model, "speaker": "ann", "partner_speaker": "bob", "max_turns": 3}
    env, single_env = ndg_rl.envs.aec_env(**arguments), gym.make("DialogSim-v0", partner="self", **arguments)
    env.reset(seed=3)
    expected, _ = single_env.reset(seed=3)
    texts = ["I sell soup.", "What about maps?", "No, boats bore me."]
    for name, action in zip(["speaker_0", "speaker_1", "speaker_0"], model.encode(texts), strict=True):
        assert env.agent_selection == name
        np.testing.assert_array_equal(env.observe(name), expected)
        env.step(action)
        expected, *expected_results = single_env.step(action)
        assert [
            env.rewards[name],
            env.terminations[name],
            env.truncations[name],
            env.infos[name],
        ] == expected_results
    assert env.truncations == {"speaker_0": True, "speaker_1": True}


def test_listener_observation_uses_listener_persona(model):
    env, swapped_env = ndg_rl.envs.aec_env(model=model), ndg_rl.envs.aec_env(model=model)
    env.reset(options={"history": ["Hi!"], "speaker": "ann", "partner_speaker": "bob"})
    swapped_env.reset(options={"history": ["Hi!"], "speaker": "bob", "partner_speaker": "ann"})
    np.testing.assert_array_equal(env.observe("speaker_1"), swapped_env.observe("speaker_0"))
    assert (env.observe("speaker_1") != env.observe("speaker_0")).any()


def test_dull_turn_terminates_both_agents_with_separate_rewards(model):
    env = ndg_rl.envs.aec_env(model=model, reward=count_characters, dull_replies=["Yeah."])
    env.reset(options={"history": ["Hi!"]})
    clone = env.unwrapped.fork()
    for action in model.encode(["I love tea.", "Yeah."]):
        env.step(action)
    final_results = {}
    for name in env.agent_iter():
        _, reward, terminated, _, info = env.last()
        final_results[name] = reward, terminated, info["said"], info["heard"], info["ending"]
        env.step(None)
    assert final_results == {
        "speaker_0": (11, True, "I love tea.", "Yeah.", "partner_dull"),
        "speaker_1": (5, True, "Yeah.", "", "dull"),
    }
    assert (clone.agents, clone.history, clone.last()[1]) == (["speaker_0", "speaker_1"], ("Hi!",), 0)


def test_aec_env_reports_partner_argument_and_unknown_option(model):
    with pytest.raises(ndg_rl.InputError, match="takes no partner"):
        ndg_rl.envs.aec_env(model=model, partner="supervised")
    with pytest.warns(UserWarning, match="Did you mean 'history'"):
        ndg_rl.envs.aec_env(model=model).reset(options={"histroy": ["Hi!"]})


def test_two_agents_example_trains_separate_policies(example_runner):
    policies = example_runner("two_agents", 1)["policies"].values()
    decoders = [policy.decoder for policy in policies] + [ndg_rl.load_model().network.decoder]
    weight_sums = {
        sum(parameter.double().sum().item() for parameter in decoder.parameters()) for decoder in decoders
    }
    assert len(weight_sums) == 3
