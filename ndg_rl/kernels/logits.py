"""Normalization of and sampling from `[N, V']` logits z at a temperature τ. For each row:

    p(t) = exp((z_t − max z) / τ) / Σ_v exp((z_v − max z) / τ)

Each function has a reference implementation in torch, which runs on a GPU. On the CPU, a compiled kernel processes
each row while it is in the cache.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from ndg_rl.kernels import compiled
from ndg_rl.kernels.compiled import (
    Array,
    ParallelKernel,
    as_array,
    compile_inline,
    exp,
    load_float,
    select_max,
    store_float,
)

BLOCK_SIZE = 64
"""Logits are padded with -inf to V', a multiple of this size, so that they split into equal blocks."""

MIN_TEMPERATURE = 1e-6
"""Lower temperatures are clamped to this value, which is effectively greedy and does not overflow scaled logits."""

MIN_LOG_PROB = -87.0
"""Log-probabilities are clamped to this value, below which a probability underflows in fp32."""

GREEDY_SENTINEL = -1.0
"""Passed instead of a uniform random number, this value selects the first token with the maximum logit."""


class Normalizers(NamedTuple):
    max_logits: Tensor
    """`[N]`: the maximum logit of each row."""
    log_sums: Tensor
    """`[N]`: the logarithm of each row's softmax denominator."""


def get_inverse_temperature(temperature: float) -> Any:
    return np.float32(1 / max(temperature, MIN_TEMPERATURE))


def _scale_logits(logits: Tensor, max_logits: Tensor, temperature: float) -> Tensor:
    return (logits.float() - max_logits) * float(get_inverse_temperature(temperature))


# A NaN may be ignored here. It still propagates through the sum of exponentials.
@compile_inline
def _find_max(row: Array) -> Any:
    maximum = load_float(row, 0)
    for k in range(len(row)):
        maximum = select_max(maximum, load_float(row, k))
    return maximum


@compile_inline
def _sum_exponentials(row: Array, max_logit: Any, inverse_temperature: Any) -> Any:
    total = np.float32(0)
    for k in range(len(row)):
        total += exp((load_float(row, k) - max_logit) * inverse_temperature)
    return total


@ParallelKernel
def _fill_normalizers(logits: Array, inverse_temperature: Any, max_logits: Array, log_sums: Array) -> None:
    for n in prange(len(logits)):
        max_logits[n] = _find_max(logits[n])
        log_sums[n] = np.log(_sum_exponentials(logits[n], max_logits[n], inverse_temperature))


def compute_normalizers(logits: Tensor, temperature: float = 1.0) -> Normalizers:
    if not compiled.uses_compiled_kernels(logits):
        max_logits = logits.amax(1).float()
        return Normalizers(
            max_logits, _scale_logits(logits, max_logits[:, None], temperature).exp_().sum(1).log_()
        )
    outputs = np.empty((2, len(logits)), np.float32)
    _fill_normalizers(logits.numel() // 2, as_array(logits), get_inverse_temperature(temperature), *outputs)
    return Normalizers(*map(torch.from_numpy, outputs))


def gather_log_probs(
    logits: Tensor, normalizers: Normalizers, flat_indices: Tensor, temperature: float
) -> Tensor:
    """Return log-probabilities at `flat_indices` of `logits`, at `temperature`."""
    max_logits, log_sums = (tensor.index_select(0, flat_indices // logits.shape[1]) for tensor in normalizers)
    scaled_logits = _scale_logits(logits.take(flat_indices), max_logits, temperature)
    return scaled_logits.sub_(log_sums).clamp_min_(MIN_LOG_PROB)


@ParallelKernel
def _fill_weighted_probabilities(
    logits: Array, inverse_temperature: Any, max_logits: Array, factors: Array, out: Array
) -> None:
    for n in prange(len(logits)):
        row, out_row, max_logit, factor = logits[n], out[n], max_logits[n], factors[n]
        for k in range(len(row)):
            store_float(out_row, k, factor * exp((load_float(row, k) - max_logit) * inverse_temperature))


def compute_weighted_probabilities(
    logits: Tensor, normalizers: Normalizers, weights: Tensor, temperature: float
) -> Tensor:
    """Return the `[N, V']` softmax of `logits`, with each row multiplied by its element of the `[N]` `weights`."""
    factors = weights * (-normalizers.log_sums).exp()
    if not compiled.uses_compiled_kernels(logits):
        scaled_logits = _scale_logits(logits, normalizers.max_logits[:, None], temperature)
        return scaled_logits.exp_().mul_(factors[:, None]).to(logits.dtype)
    out = logits.new_empty(logits.shape)
    _fill_weighted_probabilities(
        out.numel() // 2,
        as_array(logits),
        get_inverse_temperature(temperature),
        *map(as_array, (normalizers.max_logits, factors, out)),
    )
    return out


class _SelectedLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, flat_indices: Tensor, temperature: float) -> Tensor:
        normalizers, ctx.temperature = compute_normalizers(logits, temperature), temperature
        log_probs = gather_log_probs(logits, normalizers, flat_indices, temperature)
        ctx.save_for_backward(logits, flat_indices, log_probs, *normalizers)
        return log_probs

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor, None, None]:
        logits, flat_indices, log_probs, *normalizers = ctx.saved_tensors
        weights = output_gradients[0] * float(get_inverse_temperature(ctx.temperature))
        rows = flat_indices // logits.shape[1]
        row_weights = weights.new_zeros(len(logits)).index_add_(0, rows, weights)
        d_logits = compute_weighted_probabilities(
            logits, Normalizers(*normalizers), -row_weights, ctx.temperature
        )
        # For a likely token the two terms nearly cancel, so they are subtracted before rounding to bfloat16.
        d_logits.view(-1)[flat_indices] = (weights - row_weights[rows] * log_probs.exp()).to(logits.dtype)
        return d_logits, None, None


def select_log_probs(logits: Tensor, flat_indices: Tensor, temperature: float) -> Tensor:
    """Return differentiable log-probabilities at `flat_indices` of `logits`, with no `[N, V]` tensor in float32."""
    unique_indices, inverse_indices = flat_indices.unique(return_inverse=True)
    log_probs: Tensor = _SelectedLogProbs.apply(logits, unique_indices, temperature)
    return log_probs[inverse_indices]


@ParallelKernel
def _fill_block_maxima(blocks: Array, maxima: Array) -> None:
    for n in prange(len(blocks)):
        maxima[n] = _find_max(blocks[n])


def compute_block_maxima(logits: Tensor) -> Tensor:
    """Return the maximum of each block of `logits`, with shape `[N, V' / BLOCK_SIZE]`."""
    blocks = logits.reshape(-1, BLOCK_SIZE)
    if not compiled.uses_compiled_kernels(logits):
        return blocks.amax(1).float().view(len(logits), -1)
    maxima = torch.empty(len(blocks))
    _fill_block_maxima(blocks.numel() // 4, as_array(blocks), maxima.numpy())
    return maxima.view(len(logits), -1)


@compile_inline
def _invert_row_cdf(weights: Array, uniform: Any) -> int:
    """Return the first index at which the cumulative sum of `weights` exceeds `uniform` times their total.

    An index with zero weight is never selected, even after rounding errors.
    """
    remaining_mass, selected_index = np.float64(0), 0
    for weight in weights:
        remaining_mass += weight
    remaining_mass *= uniform
    for k in range(len(weights)):
        if weights[k] > 0:
            remaining_mass, selected_index = remaining_mass - weights[k], k
            if remaining_mass < 0:
                break
    return selected_index


@compile_inline
def sample_row(
    row: Array, inverse_temperature: Any, block_uniform: Any, token_uniform: Any
) -> tuple[int, float]:
    """Apply `sample_tokens` to one `row` of logits."""
    max_logit = _find_max(row)
    weights, block_sums = np.empty(len(row), np.float32), np.empty(len(row) // BLOCK_SIZE, np.float32)
    for k in range(len(row)):
        weights[k] = exp((load_float(row, k) - max_logit) * inverse_temperature)
    total = np.float32(0)
    for block in range(len(block_sums)):
        block_weights, block_sum = weights[block * BLOCK_SIZE :], np.float32(0)
        for k in range(BLOCK_SIZE):
            block_sum += block_weights[k]
        block_sums[block], total = block_sum, total + block_sum
    token = 0
    if block_uniform == GREEDY_SENTINEL:
        while token < len(row) - 1 and load_float(row, token) < max_logit:
            token += 1
    else:
        token = BLOCK_SIZE * _invert_row_cdf(block_sums, block_uniform)
        token += _invert_row_cdf(weights[token : token + BLOCK_SIZE], token_uniform)
    # Non-finite logits select token 0, which is valid in every vocabulary.
    return token if total > 0 else 0, (load_float(row, token) - max_logit) * inverse_temperature - np.log(
        total
    )


@ParallelKernel
def _sample_rows(
    logits: Array, inverse_temperature: Any, uniforms: Array, tokens: Array, log_probs: Array
) -> None:
    for n in prange(len(logits)):
        tokens[n], log_probs[n] = sample_row(logits[n], inverse_temperature, uniforms[n, 0], uniforms[n, 1])


def _invert_cdf(weights: Tensor, uniforms: Tensor) -> Tensor:
    cumulative_weights = weights.cumsum(-1)
    return torch.searchsorted(cumulative_weights, uniforms * cumulative_weights[:, -1:], right=True)


def sample_tokens(logits: Tensor, uniforms: Tensor, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
    """Return `[N]` tokens sampled from `logits` and their log-probabilities, given `[N, 2]` `uniforms` in [0, 1).

    The CDF is inverted in two levels, first over blocks and then within the selected block, which avoids a cumulative
    sum over the whole vocabulary.
    """
    if not compiled.uses_compiled_kernels(logits):
        max_logits, greedy_tokens = logits.max(1, keepdim=True)
        scaled_logits = _scale_logits(logits, max_logits, temperature)
        block_uniforms, token_uniforms = uniforms.chunk(2, 1)
        blocks = scaled_logits.exp().view(len(logits), -1, BLOCK_SIZE)
        block_sums = blocks.sum(2)
        block_indices = _invert_cdf(block_sums, block_uniforms)
        block_weights = blocks.gather(1, block_indices[:, :, None].expand(-1, 1, BLOCK_SIZE))[:, 0]
        offsets = _invert_cdf(block_weights, token_uniforms)
        token_ids = greedy_tokens.where(
            block_uniforms == GREEDY_SENTINEL, block_indices * BLOCK_SIZE + offsets
        )
        return token_ids[:, 0], scaled_logits.gather(1, token_ids)[:, 0] - block_sums.sum(1).log()
    rows = as_array(logits)
    tokens, log_probs = np.empty(len(rows), np.int64), np.empty(len(rows), np.float32)
    _sample_rows(
        rows.size // 2, rows, get_inverse_temperature(temperature), as_array(uniforms), tokens, log_probs
    )
    return torch.from_numpy(tokens), torch.from_numpy(log_probs)
