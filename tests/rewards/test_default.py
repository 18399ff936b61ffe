import numpy as np
import pytest
import torch

import ndg_rl
from ndg_rl.rewards import lstm_scores
from tests.plain_simulator import PlainSimulator, split_words

HISTORIES = [
    ["Have you seen any good films lately?", "Yes, I saw the new Star Wars last night."],
    ["Do you follow football?", "I do, I am a big fan of the Patriots."],
    ["What kind of music do you like?", "Mostly classic rock, like the Beatles."],
]
REPLIES = [
    "Was it as good as the original trilogy?",
    "Tom Brady is a great quarterback.",
    "Which of their songs is your favorite?",
]


@pytest.mark.parametrize(
    ("model_source", "is_english"), [("tiny_model", False), ("attention_model", False), ("bundled", True)]
)
def test_default_reward_matches_reference_implementation(request, model_source, is_english):
    model = ndg_rl.load_model(
        model_source if model_source == "bundled" else request.getfixturevalue(model_source), "cpu", "fp32"
    )
    model.is_english = is_english
    histories = [["Do you like tea?", "No, tea bore me."]] * 5
    replies = ["What about cats?", "Yeah.", "do you like soup", "rain rain and maps and maps", ""]
    reference_simulator = PlainSimulator(model, 1)
    state_before = reference_simulator.create_empty_state(5)
    for texts in zip(*histories, strict=True):
        state_before = reference_simulator.append_turn(state_before, torch.from_numpy(model.encode(texts)))
    state_after = reference_simulator.append_turn(state_before, torch.from_numpy(model.encode(replies)))
    expected = reference_simulator.compute_reward_components(
        state_before,
        state_after,
        replies,
        [[set(split_words(text)) for text in history] for history in histories],
    )
    result = ndg_rl.score_components(histories, replies, "default", model)
    np.testing.assert_allclose(list(result.components.values()), torch.stack(expected), atol=1e-4)
    np.testing.assert_allclose(result.total, torch.stack(expected).prod(0), atol=1e-4)


def test_information_flow_matches_closed_form(tiny_model):
    replies = ["x y", "a b x y", "a b c y", "a b c d e", "x x", "x y x y"]
    two_word_factor, four_word_factor = 1 - np.exp(-2 / 2), 1 - np.exp(-4 / 2)
    expected = [
        two_word_factor,
        four_word_factor * (0.8 - 0.5) / 0.4,
        four_word_factor * (0.8 - 0.75) / 0.4,
        0,
        (1 - np.exp(-1 / 2)) * 0.15,
        two_word_factor * 0.15,
    ]
    assert ndg_rl.score([["a b c d", "f g h"]] * 6, replies, "information_flow", tiny_model) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    "make_adversarial_reply",
    [
        lambda row: REPLIES[row - 1],
        lambda row: HISTORIES[row][-1],
        lambda row: f"Well, {HISTORIES[row][0].lower()}",
        lambda row: " ".join(f"{word} {word}" for word in REPLIES[row].split()),
        lambda row: " ".join(reversed(REPLIES[row].split())),
        lambda row: "xq zzv plorf wub",
        lambda row: "...",
        lambda row: "I really do not know.",
        lambda row: "That is a good point. What else?",
    ],
)
def test_default_reward_ranks_relevant_reply_above_adversarial_reply(bundled_model, make_adversarial_reply):
    relevant_scores, adversarial_scores = (
        ndg_rl.score(HISTORIES, texts, model=bundled_model)
        for texts in (REPLIES, [make_adversarial_reply(row) for row in range(3)])
    )
    assert (relevant_scores > adversarial_scores).all()
    assert (adversarial_scores >= 0).all()


def test_default_reward_is_near_zero_for_gibberish_after_gibberish(bundled_model):
    tokens = np.random.default_rng(0).integers(2, bundled_model.config.vocab_size, size=(3, 8, 31))
    *history_turns, replies = map(bundled_model.decode, tokens)
    histories = [*zip(*history_turns, strict=True)]
    assert ndg_rl.score(histories, replies, "lm_default", bundled_model).max() < 0.001


def test_information_flow_allows_overlap_with_short_turn(bundled_model):
    assert ndg_rl.score([["Hi!"]], ["Hi, how are you today?"], "information_flow", bundled_model)[0] > 0.9


def test_default_reward_ranks_sensible_reply_above_surprising_reply(bundled_model):
    replies = ["Oh no, I'm sorry to hear that.", "Oh, that's cool! What happened to the cat?"]
    sensible_score, surprising_score = ndg_rl.score(
        [["My phone died in the middle of the call."]] * 2, replies, model=bundled_model
    )
    assert sensible_score > 2 * surprising_score


def test_default_reward_ranks_specific_reply_above_generic_reply(bundled_model):
    replies = ["Lucky you! Did you get to see Rome?", "Oh wow. That's cool."]
    specific_score, generic_score = ndg_rl.score(
        [["I just got back from Italy."]] * 2, replies, model=bundled_model
    )
    assert specific_score > 2 * generic_score


def test_coherence_is_mmi_coherence_in_another_language(tmp_path):
    turns = ["Hola, ¿qué tal estás hoy?", "Muy bien, gracias por preguntar.", "Me alegro mucho de verte."]
    ndg_rl.prepare([[f"{turn} {index}" for turn in turns] for index in range(60)], tmp_path / "data")
    sizes = {"embedding_size": 8, "hidden_size": 8, "vocab_size": 320, "batch_tokens": 200}
    ndg_rl.pretrain(tmp_path / "data", tmp_path / "model", steps=1, **sizes)
    result = ndg_rl.score_components([turns[:1]], turns[1:2], "coherence + mmi_coherence", tmp_path / "model")
    assert result.components["coherence"] == result.components["mmi_coherence"]


def test_lm_default_is_independent_of_the_lstm(tiny_model, bundled_model, real_reward_model):
    scores = [ndg_rl.score(HISTORIES, REPLIES, "lm_default", model) for model in (tiny_model, bundled_model)]
    assert scores[0] == pytest.approx(scores[1], abs=0.02)


def test_alive_is_zero_for_dull_or_repeated_reply(tiny_model):
    rewards = ndg_rl.score(
        [["tea and cats", "soup"]] * 3, ["maps", "Yeah.", "Cats and tea!"], "alive", tiny_model
    )
    assert rewards.tolist() == [1, 0, 0]


def test_default_reward_computes_only_the_dull_score_in_english(bundled_model, monkeypatch):
    requested_names, compute_chunk = [], lstm_scores._compute_chunk
    monkeypatch.setattr(
        lstm_scores,
        "_compute_chunk",
        lambda turns, names, rows: requested_names.append(names) or compute_chunk(turns, names, rows),
    )
    ndg_rl.score([["Hi!"]], ["I love tea."], model=bundled_model)
    assert requested_names == [{"dull"}]
