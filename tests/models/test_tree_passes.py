"""The fast paths of a language model, each against its plain equivalent."""

import copy

import numpy as np
import pytest
import torch
from torch.nn import functional

from ndg_rl.kernels import compiled
from ndg_rl.kernels.logits import select_log_probs
from ndg_rl.kernels.sparse_attention import compute_sparse_attention
from ndg_rl.models import language_model
from ndg_rl.models.adapter import Adapter
from ndg_rl.models.frozen_layers import find_frozen_layers
from ndg_rl.models.language_model import Generator, LanguageModel
from tests.models.checkpoints import CPU, compute_plain_log_probs, save_checkpoint

pytest.importorskip("peft")

PROMPTS = [[*range(40, 49)], [*range(40, 46), 90], [70, 71]]
REPLIES = [[50, 51, 52], [50, 53, 54], [55, 56, 57]]


def force_replies(generator):
    return generator(PROMPTS, np.zeros((3, 3), np.float32), 1.0, np.ones(3, bool), REPLIES).log_probs


def compute_expected_log_probs(network):
    return torch.stack(
        [compute_plain_log_probs(network, *pair) for pair in zip(PROMPTS, REPLIES, strict=True)]
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    name = save_checkpoint(tmp_path_factory.mktemp("base"), "mistral", num_hidden_layers=3, sliding_window=5)
    model = LanguageModel(name, CPU, "fp32")
    for weight in Adapter(model, 2).get_weights().values():
        weight.add_(0.1 * torch.randn(weight.shape))
    return model


def test_sparse_attention_matches_masked_attention_with_gradients():
    torch.manual_seed(0)
    inputs = [torch.randn(*shape, 8, requires_grad=True) for shape in ((3, 6), (5, 2), (5, 2))]
    indices, counts = np.array([[0, -1, -1], [4, 2, 0], [3, 1, 0]]), np.array([1, 3, 2])
    mask = torch.tensor([[1, 0, 0, 0, 0], [1, 0, 1, 0, 1], [0, 1, 0, 1, 0]], dtype=torch.bool)
    actual = compute_sparse_attention(*inputs, indices, counts, 0.3)
    expected = functional.scaled_dot_product_attention(
        *(tensor.transpose(0, 1) for tensor in inputs), mask, scale=0.3, enable_gqa=True
    ).transpose(0, 1)
    torch.testing.assert_close(actual, expected)
    output_gradient = torch.randn(expected.shape)
    torch.testing.assert_close(
        *(torch.autograd.grad(out, inputs, output_gradient) for out in (actual, expected))
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_select_log_probs_matches_log_softmax_for_repeated_and_likely_tokens(dtype):
    logits = torch.tensor([[0, 1, 2, 8, 1], [3, 1, 0, 2, 2.0]], dtype=dtype, requires_grad=True)
    flat_indices, weights = torch.tensor([3, 5, 8, 5]), torch.tensor([1.0, 2.0, -3.0, 0.5])
    actual = select_log_probs(logits, flat_indices, 0.8)
    expected = (logits.float() / 0.8).log_softmax(-1).take(flat_indices)
    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(log_probs, logits, weights) for log_probs in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=0.01)


def test_dense_attention_of_gpus_matches_transformers(model, monkeypatch):
    monkeypatch.setattr(compiled, "uses_compiled_kernels", lambda _: False)
    expected = compute_expected_log_probs(model.network)
    for actual in (force_replies(Generator(model)), model.compute_log_probs(PROMPTS, REPLIES, 3)):
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_long_prompt_is_split_into_passes_and_full_cache_is_dropped(model, monkeypatch):
    monkeypatch.setattr("ndg_rl.kernels.token_tree._MAX_CACHED_PASS_NODES", 3)
    monkeypatch.setattr(language_model, "_MAX_CACHED_NODES", 0)
    generator = Generator(model, 2)
    expected = compute_expected_log_probs(model.network)
    torch.testing.assert_close(force_replies(generator), expected, atol=1e-4, rtol=0)
    assert generator.tree.tokens == [70, 71, 55, 56]


@pytest.mark.parametrize("is_sampled", [True, False])
def test_frozen_layers_run_once_and_leave_top_gradients_unchanged(model, is_sampled):
    network = model.network
    generator, calls = Generator(model, frozen_layers=find_frozen_layers(network, 1)), []
    if is_sampled:
        force_replies(generator)
    with network.model.layers[1].mlp.register_forward_hook(lambda *_: calls.append(1)):
        actual = model.compute_log_probs(PROMPTS, REPLIES, 3, generator=generator)
    expected = compute_expected_log_probs(network)
    assert len(calls) == (not is_sampled)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    weights = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
    gradients = (
        torch.autograd.grad(log_probs.sum(), [*weights.values()], allow_unused=True)
        for log_probs in (actual, expected)
    )
    for name, actual_gradient, expected_gradient in zip(weights, *gradients, strict=True):
        if "layers.2." in name:
            torch.testing.assert_close(actual_gradient, expected_gradient, atol=1e-4, rtol=1e-3)
        else:
            assert actual_gradient is None


def test_no_layer_is_frozen_if_all_are_trained(model):
    assert find_frozen_layers(model.network, 3) is None


def test_network_with_packed_weights_can_be_copied(model):
    with torch.no_grad():
        expected = compute_expected_log_probs(model.network)
        assert compute_expected_log_probs(copy.deepcopy(model.network)).equal(expected)
