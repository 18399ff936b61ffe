"""Compare the compiled CPU kernels with their reference implementations."""

import multiprocessing
import sys
import types

import numba
import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import ndg_rl
from ndg_rl.decoding.sampling import GREEDY, Sampler, sample_utterances
from ndg_rl.kernels import compiled, logits
from ndg_rl.kernels.int16 import Int16Product
from ndg_rl.kernels.layers import configure_layers
from ndg_rl.kernels.products import Product
from ndg_rl.models.streams import seeded
from tests.models.test_oracle import REPLIES, ROW_COUNT, build_test_network, needs_int16

pytestmark = pytest.mark.usefixtures("packed_weights")

SIZES, SEEDS = st.integers(0, 150), st.integers(0, 99)


def sample_normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_product_close(actual, left_matrix, right_matrix):
    """Assert that `actual` equals `left @ right.T` within 1e-4 times the product of the two rows' norms."""
    norm_products = left_matrix.double().norm(dim=1)[:, None] * right_matrix.double().norm(dim=1)
    assert ((actual - left_matrix.double() @ right_matrix.double().T).abs() <= 1e-4 * norm_products).all()


@needs_int16
@example(0, 5, 9, 0, 1.0)
@given(SIZES, SIZES, SIZES, SEEDS, st.sampled_from([1e-20, 1.0, 1e25]))
def test_int16_product_and_gradients_approximate_float64(row_count, input_size, output_size, seed, scale):
    inputs, weight = (
        sample_normal(seed, row_count, input_size).requires_grad_(),
        sample_normal(seed + 1, output_size, input_size).requires_grad_(),
    )
    bias, output_gradient = (
        torch.zeros(output_size, requires_grad=True),
        sample_normal(seed + 2, row_count, output_size) * scale,
    )
    outputs = Int16Product(weight, bias, torch.float32)(inputs)
    outputs.backward(output_gradient)
    assert_product_close(outputs, inputs, weight)
    assert_product_close(inputs.grad, output_gradient, weight.T)
    assert_product_close(weight.grad, output_gradient.T, inputs.T)
    assert bias.grad.equal(output_gradient.sum(0))


@needs_int16
def test_int16_product_avoids_overflow_and_propagates_nan():
    rows = torch.stack(
        [torch.ones(5000), torch.eye(1, 5000)[0], torch.zeros(5000), torch.full((5000,), torch.nan)]
    )
    actual = Int16Product(rows[:2], torch.tensor([0.0, 7.0]), torch.float32)(rows)
    expected = torch.tensor([[5000, 8], [1, 8], [0, 7], [torch.nan] * 2])
    torch.testing.assert_close(actual, expected, rtol=0.003, atol=0, equal_nan=True)


@needs_int16
@given(st.integers(1, 13), SEEDS)
def test_int16_product_is_batch_invariant(row_count, seed):
    rows, linear_kernel = (
        sample_normal(seed, row_count, 37),
        Int16Product(sample_normal(0, 21, 37), sample_normal(1, 21), torch.float32),
    )
    assert linear_kernel(rows).equal(torch.cat([linear_kernel(row) for row in rows.split(1)]))


@needs_int16
def test_int16_product_rejects_rows_of_wrong_width():
    with pytest.raises(ValueError, match="is 6; expected 5"):
        Int16Product(sample_normal(0, 3, 5), None, torch.float32)(sample_normal(1, 2, 6))


@given(SEEDS, st.sampled_from([1e-9, 0.3, 1.0, 40.0]), st.sampled_from([torch.float32, torch.bfloat16]))
def test_logit_kernels_match_torch_reference(seed, temperature, dtype):
    rows = (8 * sample_normal(seed, 9, 192) + 300 * sample_normal(seed, 9, 1)).to(dtype)
    rows[:, 150:] = -torch.inf
    uniforms = torch.rand(9, 2, generator=torch.Generator().manual_seed(seed))
    uniforms[0] = logits.GREEDY_SENTINEL

    def compute_all_outputs():
        normalizers = logits.compute_normalizers(rows, temperature)
        weighted_probabilities = logits.compute_weighted_probabilities(
            rows, normalizers, sample_normal(1, 9), temperature
        )
        return (
            *normalizers,
            weighted_probabilities,
            logits.compute_block_maxima(rows),
            *logits.sample_tokens(rows, uniforms, temperature),
        )

    compiled_outputs = compute_all_outputs()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiled, "uses_compiled_kernels", lambda tensor: False)
        torch.testing.assert_close(compiled_outputs, compute_all_outputs())


@pytest.mark.parametrize("invalid_logit", [torch.nan, torch.inf])
def test_sample_tokens_returns_token_zero_for_non_finite_logits(invalid_logit):
    rows = torch.full((2, 128), invalid_logit).masked_fill(torch.arange(128) >= 70, -torch.inf)
    tokens, log_probs = logits.sample_tokens(rows, torch.tensor([[0.99, 0.99], [logits.GREEDY_SENTINEL] * 2]))
    assert tokens.tolist() == [0, 0] and log_probs.isnan().all()


@pytest.mark.parametrize("token", [-1, 70])
def test_encoder_rejects_out_of_range_token(token):
    with pytest.raises(IndexError, match="0 to 69"):
        build_test_network("recurrent", is_frozen=True).encoder.encode_utterances(
            np.where(REPLIES == 68, token, REPLIES)
        )


def compute_log_probs(model):
    return model.log_prob(
        [[f"Tea for {guest_count}?"] for guest_count in range(400)], ["I love tea a lot."] * 400
    )


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_kernels_support_multiple_threads_and_fork(tiny_model, request):
    model, thread_count = ndg_rl.load_model(tiny_model), torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(thread_count))
    torch.set_num_threads(1)
    expected = compute_log_probs(model)
    torch.set_num_threads(2)
    np.testing.assert_allclose(compute_log_probs(model), expected, atol=0.02)
    assert torch.get_num_threads() == 2
    if "fork" in multiprocessing.get_all_start_methods():
        child = multiprocessing.get_context("fork").Process(target=compute_log_probs, args=[model])
        child.start()
        child.join(60)
        assert child.exitcode == 0


@given(SIZES, st.integers(1, 150), st.integers(1, 150), SEEDS)
def test_fp32_product_matches_torch_for_any_shape(row_count, input_size, output_size, seed):
    inputs, weight, bias = (
        sample_normal(seed, row_count + 1, input_size),
        sample_normal(seed + 1, output_size, input_size),
        sample_normal(2, output_size),
    )
    actual = Product(weight, bias, torch.float32)(inputs)
    torch.testing.assert_close(actual, inputs @ weight.T + bias, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [("fp32", 1e-4), pytest.param("int16", 5e-3, marks=needs_int16), ("bf16", 0.15)],
)
@pytest.mark.parametrize("sampler", [Sampler(0.8), GREEDY], ids=["sampled", "greedy"])
def test_single_row_kernels_match_batched_kernels(precision, tolerance, sampler):
    network = build_test_network("recurrent", is_frozen=True)
    configure_layers(network, precision, is_frozen=True)
    assert_single_row_equals_batched(network, network.decoder, sampler, tolerance)


def assert_single_row_equals_batched(network, decoder, sampler, tolerance):
    keys, rows = seeded(0, np.arange(ROW_COUNT)), torch.arange(ROW_COUNT)
    vectors = network.encoder.encode_utterances(REPLIES)
    single_row_vectors = torch.cat([network.encoder.encode_utterances(row[None]) for row in REPLIES])
    torch.testing.assert_close(single_row_vectors, vectors, atol=tolerance, rtol=0)
    condition = network.build_backward_condition(vectors)
    assert decoder.supports_single_row_kernel(
        condition.select_rows(rows[:1])
    ) and not decoder.supports_single_row_kernel(condition)
    single_row_outputs = [
        sample_utterances(decoder, condition.select_rows(row), keys[row.numpy()], sampler)
        for row in rows.split(1)
    ]
    tokens, log_probs = (
        np.concatenate([output.tokens for output in single_row_outputs]),
        torch.cat([output.log_probs for output in single_row_outputs]),
    )
    expected = decoder.compute_log_probs(condition, tokens, temperature=sampler.temperature or 1)
    torch.testing.assert_close(log_probs, expected, atol=tolerance, rtol=0)
    # Rounding in bf16 may change a sampled token.
    assert tolerance > 0.01 or (tokens == sample_utterances(decoder, condition, keys, sampler).tokens).all()


def test_cached_kernel_is_recompiled_after_callee_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    caller_path, callee_path = tmp_path / "caller.py", tmp_path / "callee.py"
    caller_path.write_text("def call_kernel():\n    return get_constant()\n")

    def load_and_run(constant):
        """Load both files again, as a new process does. Return the kernel's result and its cache hit count."""
        callee_path.write_text(f"def get_constant():\n    return {constant}\n")
        monkeypatch.setattr(compiled, "_SOURCE_HASH", compiled._hash_sources(tmp_path))
        module = types.ModuleType("caller")
        monkeypatch.setitem(sys.modules, "caller", module)
        for path in (callee_path, caller_path):
            exec(compile(path.read_text(), path, "exec"), vars(module))
        module.get_constant = compiled.compile_inline(module.get_constant)
        kernel = compiled.compile_cached(module.call_kernel)
        return kernel(), kernel.stats.cache_hits.total()

    assert [load_and_run(constant) for constant in (1, 1, 2)] == [(1, 0), (1, 1), (2, 0)]
