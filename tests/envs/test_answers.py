"""A reward's `turn.answer` contains only text that the configured partner generated."""

import gymnasium as gym
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ndg_rl
from ndg_rl.envs import TextActions, simulate


@pytest.fixture(scope="module")
def model(tiny_model):
    return ndg_rl.load_model(tiny_model, "cpu", "fp32")


def get_answer_length(turn):
    return len(turn.answer)


def test_turn_answer_is_partner_reply_or_empty(model):
    text_lists = st.lists(
        st.sampled_from(["tea", "cats and maps", "I don't know.", ""]), min_size=3, max_size=3
    )

    @given(text_lists, text_lists, st.integers(1, 5))
    def check_rewards(agent_texts, answers, max_turns):
        partner_texts = []

        def generate_replies(histories):
            partner_texts.append(answers.pop())
            return partner_texts[-1:]

        env_arguments = {"max_turns": max_turns, "dull_replies": ["I don't know."], "openers": ["Soup?"]}
        env = TextActions(
            gym.make(
                "DialogSim-v0",
                model=model,
                partner=generate_replies,
                reward=get_answer_length,
                **env_arguments,
            )
        )
        env.reset(seed=0)
        for text in agent_texts:
            partner_texts.clear()
            _, reward, terminated, truncated, _ = env.step(text)
            assert reward == len("".join(partner_texts))
            if terminated or truncated:
                break

    check_rewards()


def test_self_play_fallback_partner_replies_only_to_non_terminal_turns(model):
    env_arguments = {
        "model": model,
        "reward": get_answer_length,
        "openers": ["Hi"],
        "max_turns": 1,
        "dull_replies": ["Yeah."],
    }
    dull_transcript, active_transcript = (
        simulate(lambda _, text=text: [text], **env_arguments)[0] for text in ("Yeah.", "What about tea?")
    )
    assert dull_transcript.rewards[0]["total"] == 0 < active_transcript.rewards[0]["total"]


def test_aec_env_delays_answer_reward_until_next_turn(model):
    pytest.importorskip("pettingzoo")
    env = ndg_rl.envs.aec_env(model=model, reward=get_answer_length, max_turns=3)
    env.reset(seed=0, options={"history": ["Soup?"]})
    rewards = []
    for text in ("tea", "cats and maps", "rain"):
        env.step(model.encode([text])[0])
        rewards.append([env.rewards[name] for name in ("speaker_0", "speaker_1")])
    assert rewards == [[0, 0], [len("cats and maps"), 0], [0, len("rain")]]
    assert env.infos["speaker_1"]["rewards"] == {"get_answer_length": len("rain")}


def test_evaluate_computes_reward_with_configured_partner(model):
    def generate_replies(histories):
        return ["xyzzy"] * len(histories)

    def is_expected_answer(turn):
        return turn.answer == "xyzzy"

    agents = {"constant": lambda histories: ["tea and boats"] * len(histories)}
    evaluation_options = {"count": 2, "max_turns": 2, "mmi": False, "judges": False}
    results = ndg_rl.evaluate(
        agents, model=model, reward=is_expected_answer, partner=generate_replies, **evaluation_options
    ).to_json()
    assert (results["agents"]["constant"]["reward"]["value"], results["reward_partner"]) == (
        1,
        "generate_replies",
    )
