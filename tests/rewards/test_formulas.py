"""Tests of the built-in rewards against closed-form values and the reference network."""

from math import exp, log

import numpy as np
import pytest
import torch

import ndg_rl
from ndg_rl import score, score_components
from tests.plain import PlainNetwork


@pytest.fixture(scope="module")
def model(tiny_model):
    return ndg_rl.load_model(tiny_model, "cpu", "fp32")


def test_li2016_matches_closed_form_on_unigram_model(tiny_model):
    """With zero gain, the decoder is a unigram model: p(end) = 1/2, p(tea) = 1/4, p(cats) = p(rain) = 1/8."""
    model = ndg_rl.load_model(tiny_model, "cpu", "fp32")
    decoder = model.network.decoder
    decoder.gain.zero_()
    decoder.head.bias.fill_(-100)
    decoder.head.bias[[0, *model.encode(["tea", "cats", "rain"])[:, 0]]] = torch.tensor(
        [1 / 2, 1 / 4, 1 / 8, 1 / 8]
    ).log()
    history, reply = ["tea tea cats", "rain"], "tea tea cats"
    result = score_components([history], [reply], "li2016", model, dull_replies=["tea", "cats rain"])
    ease = -((log(1 / 4) + log(1 / 2)) / 2 + (2 * log(1 / 8) + log(1 / 2)) / 3) / 2
    flow = -log(1)
    coherence = (2 * log(1 / 4) + log(1 / 8) + log(1 / 2)) / 4 + (log(1 / 8) + log(1 / 2)) / 2
    assert [values[0] for values in result.components.values()] == pytest.approx(
        [ease, flow, coherence], abs=1e-5
    )
    assert result.total[0] == pytest.approx(0.25 * ease + 0.25 * flow + 0.5 * coherence, abs=1e-5)
    assert score([history], [reply], "mmi", model)[0] == pytest.approx(exp(coherence / 2), abs=1e-5)


def test_li2016_matches_reference_network_on_truncated_history(model):
    reference_network, speaker_ids = PlainNetwork(model.network), torch.zeros(1, 2, dtype=torch.long)
    oldest_turn, previous_turn, message, reply = (
        "What about maps?",
        "Do you like tea?",
        "I love tea a lot.",
        "Tell me about cats.",
    )

    def encode_texts(*texts):
        return torch.from_numpy(model.encode(texts))

    def compute_mean_log_prob(observation, text, **options):
        log_probs = reference_network.compute_log_probs(observation, encode_texts(text), **options)
        return log_probs.sum().item() / (len(model.tokenizer.encode(text)) + 1)

    previous_vector, reply_vector = reference_network.encode_utterances(encode_texts(previous_turn, reply))[1]
    ease = -np.mean(
        [
            compute_mean_log_prob(
                reference_network.build_observation(encode_texts(reply)[None], speaker_ids)[0], dull_reply
            )
            for dull_reply in model.dull_replies
        ]
    )
    flow = -log(torch.cosine_similarity(previous_vector, reply_vector, 0).clamp_min(1e-3).item())
    coherence = compute_mean_log_prob(
        reference_network.build_observation(encode_texts(previous_turn, message)[None], speaker_ids)[0], reply
    ) + compute_mean_log_prob(reply_vector[None], message, is_backward=True)
    result = score_components(
        [[oldest_turn, previous_turn, message], [], [message]], [reply] * 3, "li2016", model
    )
    assert [values[0] for values in result.components.values()] == pytest.approx(
        [ease, flow, coherence], abs=1e-4
    )
    assert result.components["li2016_information_flow"][1:].tolist() == [0, 0]


def test_li2016_terms_have_expected_sign_and_order(model):
    history = [["Do you like tea?"]] * 2
    coherent_score, shuffled_score = score(
        history, ["I love tea a lot.", "a love I lot tea"], "li2016_coherence", model
    )
    assert shuffled_score < coherent_score < 0
    question_score, statement_score = score(
        history,
        ["What about cats?", "I love tea a lot."],
        "li2016_ease_of_answering",
        model,
        dull_replies=["Yeah."],
    )
    assert 0 < question_score < statement_score, "in this corpus, only questions are followed by a dull reply"


def test_question_repetition_and_informativeness_match_closed_form(model):
    histories = [["a b c d"]] * 4
    assert score(histories, ["Why?", "?", "No.", "Is it? Yes."], "question", model).tolist() == [1, 0, 0, 1]
    assert score(histories, ["x y x y x", "a b x y", "x", ""], "repetition", model).tolist() == [
        2 / 4,
        2 / 4,
        0,
        0,
    ]
    token_idf = model.network.rarity
    tea_idf, cats_idf = (token_idf[model.encode(["tea", "cats"])[:, 0]] / token_idf.max()).tolist()
    expected = [(tea_idf + cats_idf) / 3, (tea_idf + cats_idf) / 5, 0]
    assert score(
        histories[:3], ["tea cats", "tea cats tea tea", ""], "informativeness", model
    ) == pytest.approx(expected)


def test_turns_before_dull_counts_reply_and_rollout_turns(model):
    histories, replies = [["Hi"]] * 3, ["Yeah.", "Do you like tea?", "I love tea a lot."]
    assert score(histories, replies, "turns_before_dull", model, dull_replies=["never said"]).tolist() == [
        4,
        4,
        4,
    ]
    turn_counts = score(histories, replies, "turns_before_dull", model, dull_replies=["Yeah."])
    assert turn_counts[0] == 0
    assert turn_counts[1:].min() >= 1
