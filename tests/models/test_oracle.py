"""Comparison of the optimized network with the plain PyTorch reference, with all axis sizes distinct."""

import numpy as np
import pytest
import torch

from ndg_rl.decoding.sampling import Sampler, sample_utterances
from ndg_rl.kernels.layers import configure_layers
from ndg_rl.models.config import ModelConfig
from ndg_rl.models.model import Description, build_network
from ndg_rl.models.streams import seeded
from ndg_rl.models.tokenizer import pad_rows
from tests.plain import PlainNetwork

KINDS = {
    "recurrent": {},
    "deep": {"layers": 2},
    "speaker": {"persona": "speaker", "window": 1},
    "addressee": {"persona": "speaker-addressee", "window": 3},
    "memory": {"attention": "memory", "window": 3},
    "word": {"attention": "word", "window": 2},
    "both": {"attention": "both", "window": 4, "layers": 2},
}
needs_int16 = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="needs AVX2")
ROW_COUNT, TURN_COUNT, WIDTH = 5, 3, 7
SPEAKER_IDS = np.array([[0, 0], [1, 2], [2, 1], [2, 0], [1, 1]])

pytestmark = pytest.mark.usefixtures("kernel_backend", "packed_weights")


def build_test_network(architecture, is_frozen):
    size_options = {
        "vocab_size": 70,
        "embedding_size": 10,
        "hidden_size": 12,
        "persona_size": 4,
        "max_tokens": WIDTH,
    }
    network = build_network(
        Description(ModelConfig(**size_options, **KINDS[architecture]), ("anyone", "x", "y")), seed=1
    )
    generator = torch.Generator().manual_seed(0)
    for parameter in network.parameters():
        parameter.data += 0.2 * torch.randn(parameter.shape, generator=generator)
    configure_layers(network, "fp32", is_frozen)
    return network


def generate_utterances(row_count, seed):
    """Return `row_count` rows, including an empty and a full one. They use 3 token ids, so prefixes are shared."""
    rng = np.random.default_rng(seed)
    lengths = [0, WIDTH, *rng.integers(WIDTH, size=row_count - 2)]
    return pad_rows([rng.integers(67, 70, length).tolist() for length in lengths], WIDTH)


HISTORY = generate_utterances(ROW_COUNT * TURN_COUNT, 0).reshape(ROW_COUNT, TURN_COUNT, WIDTH)
REPLIES = generate_utterances(ROW_COUNT, 1)


def encode_history(network, history):
    row_counts = np.full(len(history), history.shape[1] + 1)
    tokens = np.pad(history, ((0, 0), (1, 0), (0, 0))).reshape(-1, WIDTH)
    return network.encoder.encode_dialogues(tokens, row_counts, np.cumsum(row_counts) - 1)


def compute_actual_and_expected_log_probs(network, temperature=1.0):
    observation = network.build_observation(encode_history(network, HISTORY), SPEAKER_IDS)
    actual = network.decoder.compute_log_probs(
        network.build_forward_condition(observation), REPLIES, temperature=temperature
    )
    plain_network = PlainNetwork(network)
    state, memory = plain_network.build_observation(torch.from_numpy(HISTORY), torch.from_numpy(SPEAKER_IDS))
    torch.testing.assert_close(observation.state, state, atol=1e-5, rtol=0)
    return (
        actual,
        plain_network.compute_log_probs(state, torch.from_numpy(REPLIES), memory, temperature=temperature),
        plain_network,
    )


@pytest.mark.parametrize("is_frozen", [True, False])
@pytest.mark.parametrize("architecture", KINDS)
def test_forward_log_probs_match_reference(architecture, is_frozen):
    actual, expected, _ = compute_actual_and_expected_log_probs(build_test_network(architecture, is_frozen))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", KINDS)
def test_gradients_match_reference(architecture):
    network = build_test_network(architecture, is_frozen=False)
    actual, expected, plain_network = compute_actual_and_expected_log_probs(network, temperature=0.7)
    weights = torch.randn(actual.shape, generator=torch.Generator().manual_seed(0))
    (actual * weights).sum().backward()
    (expected * weights).sum().backward()
    # The embedding's gradient depends on the backward pass of every LSTM.
    compared_names = [
        name for name, _ in network.named_parameters() if plain_network.get_weight(name).grad is not None
    ]
    assert "decoder.lstm.embedding" in compared_names
    for name in compared_names:
        torch.testing.assert_close(
            network.get_parameter(name).grad, plain_network.get_weight(name).grad, atol=2e-4, rtol=1e-3
        )
    scale = torch.tensor([1, 1, 0.5, 1]).repeat_interleave(12)[:, None]
    for layer, expected_gradient in [
        (network.encoder.utterance.lstm_layers[0].recurrent, plain_network.utterance.weight_hh_l0.grad),
        (network.decoder.lstm.lstm_layers[0].recurrent, plain_network.forward_lstm.weight_hh_l0.grad),
        (network.decoder.bridge.gates, plain_network.forward_lstm.weight_ih_l0.grad[:, 10:]),
    ]:
        torch.testing.assert_close(layer.weight.grad, expected_gradient * scale, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [("fp32", 1e-4), pytest.param("int16", 0.002, marks=needs_int16), ("bf16", 0.08)],
)
@pytest.mark.parametrize("condition_indices", [None, np.arange(60) % ROW_COUNT], ids=["rows", "trie"])
@pytest.mark.parametrize("architecture", ["recurrent", "deep"])
def test_gradients_match_fp32_across_precisions_and_prefix_sharing(
    architecture, condition_indices, precision, tolerance
):
    tokens, weights = (
        generate_utterances(60, 2),
        torch.randn(60, WIDTH, generator=torch.Generator().manual_seed(0)),
    )

    def compute_gradients(precision, condition_indices):
        network = build_test_network(architecture, is_frozen=False)
        configure_layers(network, precision, is_frozen=False)
        condition = network.build_forward_condition(
            network.build_observation(encode_history(network, HISTORY), SPEAKER_IDS)
        )
        condition = (
            condition.select_rows(torch.arange(60) % ROW_COUNT) if condition_indices is None else condition
        )
        (network.decoder.compute_log_probs(condition, tokens, condition_indices) * weights).sum().backward()
        return [parameter.grad for parameter in network.parameters() if parameter.grad is not None]

    for gradient, expected_gradient in zip(
        compute_gradients(precision, condition_indices), compute_gradients("fp32", None), strict=True
    ):
        assert (gradient - expected_gradient).norm() < tolerance * expected_gradient.norm()


def test_backward_and_language_model_log_probs_match_reference():
    network = build_test_network("deep", is_frozen=True)
    plain_network, replies, messages = PlainNetwork(network), torch.from_numpy(REPLIES), HISTORY[:, -1]
    actual = network.decoder.compute_log_probs(
        network.build_backward_condition(network.encoder.encode_utterances(REPLIES)), messages
    )
    expected = plain_network.compute_log_probs(
        plain_network.encode_utterances(replies)[1], torch.from_numpy(messages), is_backward=True
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    actual = network.decoder.compute_log_probs(
        network.get_language_model_condition(), REPLIES, np.zeros(ROW_COUNT, np.int64)
    )
    torch.testing.assert_close(
        actual, plain_network.compute_log_probs(torch.zeros(ROW_COUNT, 24), replies), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("architecture", ["recurrent", "both"])
def test_prefix_sharing_preserves_log_probs(architecture):
    network = build_test_network(architecture, is_frozen=True)
    condition = network.build_forward_condition(
        network.build_observation(encode_history(network, HISTORY), SPEAKER_IDS)
    )
    tokens, condition_indices = (
        generate_utterances(60, 2),
        np.random.default_rng(0).integers(ROW_COUNT, size=60),
    )
    shared_log_probs = network.decoder.compute_log_probs(condition, tokens, condition_indices)
    unshared_log_probs = network.decoder.compute_log_probs(
        condition.select_rows(torch.from_numpy(condition_indices)), tokens
    )
    if condition.memory is None:
        assert (
            len(network.decoder.compute_states(condition, tokens, condition_indices).states)
            < 0.7 * (unshared_log_probs != 0).sum()
        )
    torch.testing.assert_close(shared_log_probs, unshared_log_probs, atol=1e-5, rtol=0)


@pytest.mark.parametrize("architecture", KINDS)
def test_extend_context_equals_encode_dialogues(architecture):
    network = build_test_network(architecture, is_frozen=True)
    context = encode_history(network, HISTORY[:, :0])
    for turn_index in range(TURN_COUNT):
        context = network.encoder.extend_context(context, HISTORY[:, turn_index])
    for actual, expected in zip(context, encode_history(network, HISTORY), strict=True):
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("architecture", KINDS)
def test_sampled_log_probs_equal_teacher_forced_log_probs(architecture):
    network = build_test_network(architecture, is_frozen=False)
    network.decoder.head.bias.data[0] += 4
    with torch.no_grad():
        condition = network.build_forward_condition(
            network.build_observation(encode_history(network, HISTORY), SPEAKER_IDS)
        )
        samples = sample_utterances(network.decoder, condition, seeded(0, np.arange(ROW_COUNT)), Sampler(0.8))
        teacher_forced_log_probs = network.decoder.compute_log_probs(
            condition, samples.tokens, temperature=0.8
        )
    torch.testing.assert_close(samples.log_probs, teacher_forced_log_probs, atol=1e-5, rtol=0)
