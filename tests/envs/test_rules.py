"""Termination rules, partners, openers, personas and input validation."""

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ndg_rl
from ndg_rl import InputError, PluginError
from ndg_rl.envs import TextActions, simulate

ENV_ID = "DialogSim-v0"


@pytest.fixture(scope="module")
def model(tiny_model):
    return ndg_rl.load_model(tiny_model, "cpu", "fp32")


def create_scripted_agent(*replies):
    reply_iterator = iter(replies)
    return lambda histories: [next(reply_iterator) for _ in histories]


def run_steps(model, agent_texts, partner_texts, **arguments):
    env = TextActions(
        gym.make(
            ENV_ID,
            model=model,
            partner=create_scripted_agent(*partner_texts),
            dull_replies=["Me too."],
            **arguments,
        )
    )
    env.reset(options={"history": ["What about soup?"]})
    return [env.step(text) for text in agent_texts][-1][2:]


@pytest.mark.parametrize(
    ("agent_texts", "partner_texts", "expected_ending"),
    [
        (["tea"], ["cats"], ""),
        (["me TOO"], [], "dull"),
        ([""], [], "dull"),
        (["?!"], [], "dull"),
        (["tea"], ["Me too!"], "partner_dull"),
        (["tea"], ["what about SOUP"], "partner_repeat"),
        (["I love tea", "tea I love"], ["cats"], "repeat"),
        (["I love tea", "love tea"], ["cats", "rain"], "limit"),
        (["tea", "cats"], ["cats", "rain"], "limit"),
        (["tea", "maps"], ["cats", "cats"], "partner_repeat"),
    ],
)
def test_step_reports_termination_reason(model, agent_texts, partner_texts, expected_ending):
    terminated, truncated, info = run_steps(model, agent_texts, partner_texts, max_turns=4)
    assert (terminated, truncated, info["ending"]) == (
        expected_ending not in ("", "limit"),
        expected_ending == "limit",
        expected_ending,
    )


def test_partner_does_not_reply_after_max_turns(model):
    _, truncated, info = run_steps(model, ["tea", "maps"], ["cats"], max_turns=3)
    assert (truncated, info["heard"]) == (True, "")


def test_long_utterances_keep_full_text_and_count_as_truncated(model):
    info = run_steps(model, ["tea " * 50], ["cats " * 50])[-1]
    assert (info["said"], info["heard"], info["cut"]) == ("tea " * 50, "cats " * 50, 2.0)


def test_observation_matches_encoded_history(model):
    env = TextActions(gym.make(ENV_ID, model=model, partner=create_scripted_agent("cats")))
    env.reset(options={"history": ["Hi", "What about soup?"]})
    np.testing.assert_allclose(
        env.step("tea")[0],
        env.reset(options={"history": ["Hi", "What about soup?", "tea", "cats"]})[0],
        atol=1e-6,
    )


@pytest.mark.parametrize(
    "reward", ["default", "li2016", "mmi * informativeness + turns_before_dull - repetition"]
)
def test_valid_action_gives_finite_reward_and_valid_observation(model, reward):
    env = gym.make(ENV_ID, model=model, reward=reward)
    token_ids = st.sampled_from([0, 1]) | st.integers(0, model.config.vocab_size - 1)

    @given(st.lists(st.text(max_size=20), max_size=3), st.lists(token_ids, min_size=12, max_size=12))
    def check_step(history, action):
        assert env.reset(seed=0, options={"history": history})[0] in env.observation_space
        observation, reward_value, *_ = env.step(np.array(action))
        assert observation in env.observation_space
        assert np.isfinite(reward_value)
        assert reward != "default" or 0 <= reward_value <= 1

    check_step()


def test_step_ignores_tokens_after_end_token(model):
    env = gym.make(ENV_ID, model=model)
    results = []
    for trailing_token in (0, 300):
        env.reset(seed=0)
        results.append(env.step(np.array([290, 0] + [trailing_token] * 10))[1:])
    assert results[0] == results[1]


def test_speakers_are_set_by_constructor_or_reset_options(model):
    speakers = []

    def record_speaker(turn):
        speakers.append(turn.speaker)
        return 0

    env = TextActions(
        gym.make(
            ENV_ID, model=model, reward=record_speaker, partner="self", speaker="ann", partner_speaker="bob"
        )
    )
    observations = []
    for options in ({}, {"speaker": "cy"}, {}):
        observations.append(env.reset(options={"history": ["Hi"], **options})[0])
        env.step("tea")
        env.step("cats")
    assert speakers == ["ann", "bob", "cy", "bob", "ann", "bob"]
    assert not np.array_equal(observations[0], observations[1])


def test_openers_load_from_files_directories_and_lists(model, tiny_data, tmp_path):
    (tmp_path / "openers.txt").write_text("Tea?\n\nSoup?\n")
    assert [transcript.opener for transcript in simulate(model=model, openers=tmp_path / "openers.txt")] == [
        ("Tea?",),
        ("Soup?",),
    ]
    assert simulate(model=model, openers=[["a", "b"]])[0].opener == ("a", "b")
    envs = gym.make_vec(ENV_ID, 30, model=model, openers=tiny_data)
    assert {text.split()[0] for text in envs.reset(seed=0)[1]["heard"]} == {"Do", "What", "Tell"}


@pytest.mark.parametrize("partner", ["self", "echo"])
def test_transcript_counts_turns_before_first_repetition(model, partner):
    agent = create_scripted_agent("tea", "cats", "maps", "cats", "rain", "soup")
    arguments = {
        "model": model,
        "openers": ["Hi"],
        "max_turns": 6,
        "partner": agent if partner == "echo" else partner,
    }
    (transcript,) = simulate(agent, stop=False, **arguments)
    assert (transcript.lasted, transcript.ending.removeprefix("partner_"), len(transcript.texts)) == (
        3,
        "repeat",
        6,
    )


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (np.zeros(5, int), r"shape \(12,\), not \(5,\)"),
        (np.zeros((1, 12), int), r"shape \(12,\), not \(1, 12\)"),
        (np.full(12, 9999), "9999, outside the range"),
        (np.full(12, -1), "-1, outside the range"),
        (np.zeros(12), "integer token ids"),
        (["Hello"], "takes one text"),
    ],
)
def test_invalid_action_raises_and_preserves_state(model, action, message):
    env = gym.make(ENV_ID, model=model).unwrapped
    env.reset(seed=0)
    with pytest.raises(InputError, match=message):
        env.step(action)
    assert len(env.history) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"reward": "coherance"}, "Unknown reward 'coherance'. Did you mean 'coherence'"),
        ({"model": "nowhere"}, "no model directory at nowhere"),
        ({"partner": "nowhere"}, "no agent at nowhere"),
        ({"openers": "nowhere.txt"}, "no openers file"),
        ({"openers": []}, "no openers"),
        ({"speaker": "bobby"}, "Did you mean 'bob'"),
        ({"max_turns": 0}, "max_turns"),
        ({"max_turn": 3}, "Did you mean 'max_turns'"),
        ({"precision": "fp8"}, "Unknown precision"),
        ({"dull_replies": []}, "dull replies is empty"),
    ],
)
def test_make_reports_invalid_argument(tiny_model, arguments, message):
    with pytest.raises(InputError, match=message):
        gym.make(ENV_ID, **{"model": tiny_model, **arguments})


@pytest.mark.parametrize(
    ("partner", "message"),
    [
        (lambda histories: 1 / 0, "raised ZeroDivisionError"),
        (lambda histories: "Hi", "must return a list"),
        (lambda histories: [None], "must return a list"),
    ],
)
def test_partner_error_includes_partner_name(model, partner, message):
    env = TextActions(gym.make(ENV_ID, model=model, partner=partner))
    env.reset(seed=0)
    with pytest.raises(PluginError, match=f"The partner '<lambda>' {message}"):
        env.step("tea and boats")


def test_agent_rejects_observations_of_another_model(model, tiny_model):
    modified_model = ndg_rl.load_model(tiny_model)
    modified_model.network.rarity += 1
    env, agent = gym.make(ENV_ID, model=modified_model), ndg_rl.load_agent(model=model)
    with pytest.raises(InputError, match="another model"):
        agent.act(env.reset()[0])
    with pytest.raises(InputError, match="do not end in"):
        agent.act(np.zeros(3))
    with pytest.raises(InputError, match="another model"):
        agent.act(env.observation_space.sample())
    assert agent.act(gym.make(ENV_ID, model=model).observation_space.sample()) in env.action_space


def test_partner_can_be_agent_of_another_model(model, attention_model):
    (transcript,) = simulate(model=model, partner=attention_model, openers=["Hi"], max_turns=2, stop=False)
    assert [rewards is None for rewards in transcript.rewards] == [False, True]
