"""Compare the sampled softmax with an explicit masked softmax."""

import numpy as np
import pytest
import torch
from torch import nn

import ndg_rl
from ndg_rl.kernels.shortlist import Shortlist
from ndg_rl.kernels.softmax import Head
from ndg_rl.models.config import PretrainSettings
from tests.conftest import TINY_CONFIG


def sample_zipf_log_frequencies(vocab_size, rng):
    return np.log(rng.permutation(1 / np.arange(1, vocab_size + 1)))


@pytest.mark.parametrize("seed", range(6))
def test_shortlist_log_probs_and_gradients_match_masked_softmax(seed):
    rng, _ = np.random.default_rng(seed), torch.manual_seed(seed)
    head, features = Head(nn.Parameter(torch.randn(37, 5))), torch.randn(11, 5, requires_grad=True)
    nn.init.normal_(head.bias)
    shortlist = Shortlist.from_frequencies(
        sample_zipf_log_frequencies(37, rng), [1, 4, 9, 20, 30, 36][seed], seed
    )
    targets = rng.integers(37, size=11)
    logits = features @ head.embedding.T + head.bias - torch.from_numpy(shortlist.log_inclusion_probs)
    is_candidate = np.isin(np.arange(37), shortlist.tokens) | (np.arange(37) == targets[:, None])
    expected = logits.masked_fill(torch.from_numpy(~is_candidate), -torch.inf).log_softmax(1)[
        np.arange(11), targets
    ]
    actual, weights = head.compute_shortlist_log_probs(shortlist, features, targets), torch.randn(11)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
    gradients = (
        torch.autograd.grad(log_probs @ weights, [features, *head.parameters()])
        for log_probs in (actual, expected)
    )
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


def test_shortlist_sampling_matches_inclusion_probabilities():
    log_frequency, weighted_counts = sample_zipf_log_frequencies(60, np.random.default_rng(0)), np.zeros(60)
    for seed in range(4000):
        tokens, log_inclusion_probs = Shortlist.from_frequencies(log_frequency, 20, seed)
        assert len(set(tokens)) == 20
        weighted_counts[tokens] += np.exp(-log_inclusion_probs[tokens])
    np.testing.assert_allclose(weighted_counts / 4000, 1, atol=0.13)


def test_shortlist_pretraining_matches_full_softmax_perplexity(tiny_data, tiny_model, tmp_path):
    settings = PretrainSettings(steps=150, batch_tokens=600, learning_rate=0.02, shortlist=40)
    validation_metrics = ndg_rl.pretrain(
        tiny_data, tmp_path, TINY_CONFIG, settings, device="cpu", precision="fp32"
    )
    assert validation_metrics == pytest.approx(ndg_rl.load_model(tiny_model).description.validation, rel=0.1)
