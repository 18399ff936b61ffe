"""Comparison of the int8 decoder with the fp32 decoder that it quantizes."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ndg_rl
from ndg_rl.decoding.sampling import Sampler, sample_tokens
from ndg_rl.kernels.int8 import Int8Product, RotatedInt8Product
from ndg_rl.kernels.layers import configure_layers
from ndg_rl.kernels.precision import resolve_precision
from ndg_rl.models.config import ModelConfig
from ndg_rl.models.model import Description, build_network
from ndg_rl.models.quantized import QuantizedDecoder, _create_rotation
from ndg_rl.models.streams import seeded
from ndg_rl.models.tuned_decoder import copy_decoder
from tests.models.test_kernels import assert_single_row_equals_batched, sample_normal
from tests.models.test_oracle import HISTORY, KINDS, REPLIES, SPEAKER_IDS, build_test_network, encode_history

pytestmark = pytest.mark.skipif(
    resolve_precision("auto", torch.device("cpu")) != "int8", reason="needs 8-bit products"
)


def build_decoder_pair(network):
    configure_layers(network, "fp32", is_frozen=True)
    condition = network.build_forward_condition(
        network.build_observation(encode_history(network, HISTORY), SPEAKER_IDS)
    )
    return network.decoder, QuantizedDecoder(network.decoder), condition


@given(st.integers(0, 110), st.integers(1, 70), st.integers(1, 140))
def test_int8_product_is_exact_on_quantization_levels(row_count, input_size, output_size):
    generator = torch.Generator().manual_seed(row_count)
    rows, weight = (
        torch.randint(-127, 128, (count, input_size), generator=generator)
        for count in (row_count, output_size)
    )
    weight[:, 0], bias = 127, torch.arange(output_size).float()
    actual = Int8Product(weight.float(), bias, torch.float32)(rows / 127)
    torch.testing.assert_close(actual, rows @ weight.T / 127 + bias, atol=1e-4, rtol=1e-6)


def test_rotated_product_keeps_small_columns_beside_outlier():
    rows, weight = sample_normal(0, 7, 256), sample_normal(1, 5, 256)
    # Without the rotation, the quantization step would be 100 / 127, and the error about 0.23 × √256 = 3.6.
    rows[:, 3], weight[:, 3], rows[0] = 100, 0, 0
    errors = RotatedInt8Product(weight, None, torch.float32)(rows) - rows @ weight.T
    assert errors.square().mean().sqrt() < 1.2
    assert not errors[0].any()


@pytest.mark.parametrize("feature_count", [1, 2, 7, 96])
def test_rotation_preserves_norm_and_mean(feature_count):
    rotation = _create_rotation(feature_count)
    torch.testing.assert_close(rotation @ rotation.T, torch.eye(feature_count))
    torch.testing.assert_close(rotation.sum(0), torch.ones(feature_count))


@pytest.mark.parametrize("architecture", KINDS)
def test_quantized_log_probs_match_fp32_for_every_architecture(architecture):
    network = build_test_network(architecture, is_frozen=True)
    network.decoder.gain.data *= torch.linspace(-0.2, 0.4, 10)
    exact_decoder, quantized_decoder, condition = build_decoder_pair(network)
    torch.testing.assert_close(
        *(decoder.compute_log_probs(condition, REPLIES) for decoder in (quantized_decoder, exact_decoder)),
        atol=0.1,
        rtol=0,
    )


def test_quantized_decoder_rebuilds_its_products_after_deepcopy():
    exact_decoder, quantized_decoder, condition = build_decoder_pair(
        build_test_network("word", is_frozen=True)
    )
    expected = quantized_decoder.compute_log_probs(condition, REPLIES)
    assert copy.deepcopy(quantized_decoder).compute_log_probs(condition, REPLIES).equal(expected)
    assert quantized_decoder.lstm.get_gate_table() is exact_decoder.lstm.get_gate_table()


def test_quantized_single_row_matches_batched():
    network = build_test_network("recurrent", is_frozen=True)
    assert_single_row_equals_batched(network, build_decoder_pair(network)[1], Sampler(), 0.03)


def test_quantization_does_not_clip_outlier_channel():
    network = build_network(Description(ModelConfig(70, 250, 12, max_tokens=7)), seed=0)
    network.decoder.output.bias.data[3] = 100
    exact_decoder, quantized_decoder, condition = build_decoder_pair(network)
    torch.testing.assert_close(
        *(decoder.compute_log_probs(condition, REPLIES) for decoder in (quantized_decoder, exact_decoder)),
        atol=0.1,
        rtol=0,
    )


@pytest.mark.parametrize(
    ("temperature", "logit_offset"), [(1.0, 0), (0.7, 0), (0.02, 0), (1.0, 100), (1.0, -150)]
)
def test_quantized_samples_match_distribution_for_extreme_logits(temperature, logit_offset):
    network = build_test_network("recurrent", is_frozen=True)
    network.decoder.gain.data *= 0.3
    network.decoder.head.bias.data += logit_offset
    exact_decoder, quantized_decoder, condition = build_decoder_pair(network)
    state = condition.select_rows(torch.zeros(8000, dtype=torch.long))
    sampled_tokens = sample_tokens(
        quantized_decoder, state, seeded(0, np.arange(8000)), Sampler(temperature)
    )[:, 0]
    first_tokens = np.pad(np.arange(70)[:, None], ((0, 0), (0, 6)))
    expected = exact_decoder.compute_log_probs(condition, first_tokens, np.zeros(70, np.int64), temperature)[
        :, 0
    ].exp()
    np.testing.assert_allclose(np.bincount(sampled_tokens, minlength=70) / 8000, expected, atol=0.025)


def test_quantized_samples_are_independent_of_batch():
    agent = ndg_rl.load_agent(device="cpu")
    histories, keys = [[f"I saw {film_count} films."] for film_count in range(150)], seeded(0, np.arange(150))
    batched_replies = agent.reply(histories, keys=keys)
    assert agent.reply(histories[:37], keys=keys[:37]) == batched_replies[:37]
    # Rows are duplicated because a single row uses a separate kernel, which is tested with a tolerance above.
    assert [
        agent.reply([histories[row]] * 2, keys=keys[[row] * 2])[0] for row in range(6)
    ] == batched_replies[:6]


def test_get_fast_decoder_returns_trainable_decoder_unchanged():
    model = ndg_rl.load_model(device="cpu")
    trainable_decoder = copy_decoder(model)
    assert model.get_fast_decoder(trainable_decoder) is trainable_decoder
    assert model.get_fast_decoder() is model.get_fast_decoder() is not model.network.decoder
