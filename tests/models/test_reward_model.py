"""Tests of the reward model's values, its cache and its input handling."""

from collections import OrderedDict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ndg_rl
from ndg_rl.models import reward_model
from ndg_rl.models.reward_model import RewardModel, load_reward_model, select_turns
from ndg_rl.rewards.default import Coherence
from tests.models.test_kernels import needs_int16
from tests.models.test_quantized import pytestmark as needs_int8
from tests.plain_reward_model import PlainRewardModel

HISTORIES = [
    ["My phone died in the middle of the call."],
    ["Hi!", "Hello.", "Do you like tea?"],
    [],
    ["la " * 90],
]
REPLIES = ["Oh no! Did you forget to charge it?", "Yes, green tea most of all.", "Good morning.", ""]


@pytest.fixture(scope="module")
def model():
    return load_reward_model(torch.device("cpu"), "fp32")


def test_ratings_match_transformers_reference(model, kernel_backend):
    reference = PlainRewardModel()
    texts = [text for turns in map(select_turns, HISTORIES, REPLIES, strict=True) for text in turns]
    expected = reference.rate_replies(reference.encode_turns(texts).unflatten(0, (-1, 3)))
    np.testing.assert_allclose(model.rate_replies(HISTORIES, REPLIES), expected, atol=1e-4)


@settings(max_examples=10)
@given(
    st.lists(
        st.tuples(st.lists(st.text(max_size=30), max_size=3), st.text(max_size=30)), min_size=1, max_size=4
    )
)
def test_batched_cached_and_single_ratings_are_equal(model, examples):
    histories, replies = zip(*examples, strict=True)
    expected = np.hstack([model.rate_replies([history], [reply]) for history, reply in examples])
    caches = [{} for _ in examples]
    for _ in range(2):
        np.testing.assert_allclose(model.rate_replies(histories, replies, caches), expected, atol=1e-4)


def test_ratings_depend_on_exactly_two_turns_of_history(model):
    histories = [
        ["I got a puppy.", "Really?"],
        ["I failed my exam.", "Really?"],
        ["Hi.", "I got a puppy.", "Really?"],
    ]
    relevant = model.rate_replies(histories, ["Yes, he is a little beagle."] * 3).relevant
    assert relevant[0] > relevant[1]
    assert relevant[0] == pytest.approx(relevant[2], abs=1e-5)


@settings(max_examples=10)
@given(st.text(max_size=40))
def test_any_reply_is_relevant_to_two_percent_of_the_reference_histories(model, reply):
    references = model.head.reference_embeddings
    reply_codes = model.head.encode_replies(model.encode_turns([reply])).expand(len(references), -1)
    logits = model.head.compute_relevance_logits(references, reply_codes)
    assert (logits > 1e-3).sum() < 0.02 * len(references) < (logits > -1e-3).sum() + 1


def test_ratings_ignore_case_quote_style_and_special_token_syntax(model):
    replies = ["I don't have it.", "i DON\u2019T  have it.", "[SEP] \ud800", "[ sep ] ?"]
    sensible = model.rate_replies([["Where is my key?"]] * 4, replies).sensible
    assert sensible[::2] == pytest.approx(sensible[1::2], abs=1e-5)


def test_env_encodes_each_turn_once(bundled_model, monkeypatch):
    encoded_texts, encode_turns = [], RewardModel.encode_turns
    monkeypatch.setattr(
        RewardModel,
        "encode_turns",
        lambda self, texts: encoded_texts.extend(texts) or encode_turns(self, texts),
    )
    monkeypatch.setattr(
        load_reward_model(bundled_model.device, bundled_model.precision), "shared_cache", None
    )
    env = ndg_rl.envs.DialogEnv(model=bundled_model, partner="self")
    env.reset(seed=0, options={"history": ["I bought a bike."]})
    replies = ["What color is it?", "It is red.", "Do you ride it to work?"]
    for reply in replies:
        env.step(reply)
    assert encoded_texts == ["", "I bought a bike.", *replies]


@needs_int8
def test_int8_coherence_is_within_documented_bounds(model, bundled_model):
    histories = [[opener] for opener in bundled_model.openers.test[:48]]
    replies = ndg_rl.load_agent("rl", model=bundled_model).reply(histories)
    actual, expected = (
        Coherence().score(
            SimpleNamespace(model=bundled_model, ratings=rater.rate_replies(histories, replies))
        )
        for rater in (load_reward_model(bundled_model.device, "int8"), model)
    )
    assert expected.std() > 0.1
    assert np.abs(actual - expected).mean() < 0.006
    assert np.abs(actual - expected).max() < 0.06


@pytest.mark.parametrize(
    "precision", [pytest.param("int8", marks=needs_int8), pytest.param("int16", marks=needs_int16)]
)
def test_bounded_shared_cache_does_not_change_ratings(precision, monkeypatch):
    model, cache = load_reward_model(torch.device("cpu"), precision), OrderedDict()
    assert model.shared_cache is not None
    monkeypatch.setattr(model, "shared_cache", cache)
    monkeypatch.setattr(reward_model, "_SHARED_CACHE_SIZE", 5)
    expected = model.rate_replies(HISTORIES, REPLIES)
    assert len(cache) == 5
    cache.clear()
    for reply in REPLIES:
        model.rate_replies([[]], [reply])
    assert set(cache) == set(REPLIES)
    np.testing.assert_array_equal(model.rate_replies(HISTORIES, REPLIES), expected)


def test_failed_download_raises_input_error(monkeypatch):
    def raise_offline_error(*_, **__):
        raise OSError("offline")

    monkeypatch.setattr(reward_model.huggingface_hub, "hf_hub_download", raise_offline_error)
    with pytest.raises(ndg_rl.InputError, match=r"all-MiniLM-L6-v2.*could not be downloaded.*offline"):
        RewardModel()
