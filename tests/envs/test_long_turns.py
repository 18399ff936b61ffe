"""Tests of how the LSTM reads a turn of more than `max_tokens` tokens."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ndg_rl
from ndg_rl.envs import Simulator
from ndg_rl.models.streams import seeded

KEYS = seeded(0, np.arange(3))
LONG_TURNS = [
    f"{'I love soup a lot. ' * 5}What about tea?",
    f"{'No, trains bore me. ' * 5}{'I love soup a lot. ' * 4}What about tea?",
    f"{'I love soup a lot. ' * 5}What about chess?",
]


@pytest.fixture(scope="module")
def model(tiny_model):
    return ndg_rl.load_model(tiny_model, precision="fp32")


@given(text=st.text("ab tea?\u00e9\u5f88", max_size=40))
def test_truncate_start_returns_suffix_that_fits(model, text):
    suffix, max_tokens = model.truncate_start(text), model.config.max_tokens
    if len(model.tokenizer.encode(text)) <= max_tokens:
        assert suffix == text
    else:
        assert 0 < len(model.tokenizer.encode(suffix)) < max_tokens and text.endswith(suffix.lstrip("\ufffd"))


def test_observation_depends_on_end_of_long_partner_turn(model):
    simulator = Simulator(model, "question", lambda histories: LONG_TURNS)
    transition = simulator.step(simulator.start(KEYS, [("Hi!",)] * 3), simulator.utter(["Tea?"] * 3, (3,)))
    states = simulator.observe(transition.dialogues).state
    assert states[0].allclose(states[1], atol=1e-6) and not states[0].allclose(states[2], atol=1e-4)
    assert transition.partner_replies == LONG_TURNS
    assert transition.truncated_utterance_counts.tolist() == [1, 1, 1]


def test_lstm_partner_reads_same_suffix_with_or_without_encoder_states(model):
    encoded_simulator = Simulator(model, "question", "greedy")
    for simulator in (encoded_simulator, encoded_simulator.replace(is_text_only=True)):
        dialogues = simulator.start(KEYS, [("Hi!",)] * 3)
        replies = simulator.step(dialogues, simulator.utter(LONG_TURNS, (3,))).partner_replies
        assert replies == simulator.partner.reply(
            [["Hi!", model.truncate_start(text)] for text in LONG_TURNS]
        )


def test_full_row_of_token_ids_is_read_unchanged(model):
    simulator = Simulator(model, "question", "self")
    actions = np.random.default_rng(0).integers(2, len(model.tokenizer), (3, model.config.max_tokens))
    transition = simulator.step(simulator.start(KEYS, [("Hi!",)] * 3), simulator.utter(actions, (3,)))
    assert (transition.dialogues.context.tokens[:, -1] == actions).all()
