"""LSTM kernels for a batch size of 1, which process a whole sequence in one compiled call.

With a single row, Python's call overhead would exceed the cost of the arithmetic. These kernels use the same cell and
sampling functions as the batched kernels, and round at the same points.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload

from ndg_rl.kernels import int8, int16
from ndg_rl.kernels.cell import update_row
from ndg_rl.kernels.compiled import (
    JIT_OPTIONS,
    Array,
    compile_cached,
    compile_inline,
    load_float,
    store_float,
)
from ndg_rl.kernels.logits import sample_row
from ndg_rl.kernels.products import MatrixArrays

_EPSILON = np.float32(1e-5)


def _multiply_row(weight: MatrixArrays, row: Array) -> Array:
    values, out = np.empty(len(row), np.float32), np.empty(len(weight.bias), row.dtype)
    for k in range(len(row)):
        values[k] = load_float(row, k)
    for n in range(len(out)):
        weight_row, dot_product = weight.weight[n], np.float32(0)
        for k in range(len(values)):
            dot_product += load_float(weight_row, k) * values[k]
        store_float(out, n, dot_product + weight.bias[n])
    return out


def apply_linear(weight: Any, row: Array) -> Any:
    """Return `weight @ row + bias` in the dtype of `row`, where `weight` is the `arrays` of any `Product`."""


@overload(apply_linear, jit_options=JIT_OPTIONS, strict=False)
def _overload_apply_linear(weight: Any, row: Any) -> Any:
    return {
        MatrixArrays: _multiply_row,
        int16.PackedWeight: int16.multiply_row,
        int8.PackedWeight: int8.multiply_row,
    }[weight.instance_class]


class LstmArrays(NamedTuple):
    """The weights and the initial state of an LSTM layer."""

    gate_table: Array
    """`[V, 4H]`: the input projection of each token."""
    recurrent: Any
    hidden: Array
    cell: Array
    bias: Array


class OutputArrays(NamedTuple):
    """The parameters of `logits = head(clip(gain × layer_norm(dense(h) + offset), ±clip_limit))`."""

    dense: Any
    offset: Array
    gain: Array
    head: Any
    clip_limit: float = np.inf


@compile_cached
def encode_sequence(layer: LstmArrays, tokens: Array, hidden_states: Array, cell_states: Array) -> None:
    """Write the state of `layer` after each of the `[T]` `tokens` to `hidden_states` and `cell_states`."""
    hidden, cell, gates = layer.hidden, layer.cell, np.empty(len(layer.bias), np.float32)
    for step, token in enumerate(tokens):
        outputs = gates, hidden_states[step], cell_states[step]
        update_row(apply_linear(layer.recurrent, hidden), layer.gate_table[token], layer.bias, cell, outputs)
        _, hidden, cell = outputs


@compile_inline
def _compute_logits(output: OutputArrays, hidden: Array) -> Any:
    features, mean, variance = apply_linear(output.dense, hidden), np.float32(0), np.float32(0)
    feature_count, limit = np.float32(len(features)), np.float32(output.clip_limit)
    for k in range(len(features)):
        store_float(features, k, load_float(features, k) + load_float(output.offset, k))
        mean += load_float(features, k) / feature_count
    for k in range(len(features)):
        variance += (load_float(features, k) - mean) ** 2 / feature_count
    scale = np.float32(1) / np.sqrt(variance + _EPSILON)
    for k in range(len(features)):
        value = (load_float(features, k) - mean) * scale * load_float(output.gain, k)
        store_float(features, k, limit if value > limit else -limit if value < -limit else value)
    return apply_linear(output.head, features)


@compile_cached
def sample_sequence(
    layer: LstmArrays, output: OutputArrays, inverse_temperature: Any, uniforms: Array, end_token: int
) -> tuple[Array, Array]:
    """Return `[T]` sampled tokens and their log-probabilities, given `[T, 2]` `uniforms`.

    Positions after the first `end_token` are padded with `end_token` and a log-probability of 0.
    """
    tokens, log_probs = np.full(len(uniforms), end_token), np.zeros(len(uniforms), np.float32)
    token, hidden, cell = end_token, layer.hidden.copy(), layer.cell.copy()
    state = np.empty(len(layer.bias), np.float32), hidden, cell
    for step in range(len(uniforms)):
        update_row(apply_linear(layer.recurrent, hidden), layer.gate_table[token], layer.bias, cell, state)
        token, log_probs[step] = sample_row(
            _compute_logits(output, hidden), inverse_temperature, uniforms[step, 0], uniforms[step, 1]
        )
        tokens[step] = token
        if token == end_token:
            break
    return tokens, log_probs
