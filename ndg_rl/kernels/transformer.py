"""The CPU kernels of a frozen transformer encoder in fp32, apart from its matrix products.

The tokens of all texts are the rows of one matrix, without padding. Text i has the rows from `text_offsets[i]` to
`text_offsets[i + 1]`, and its result does not depend on the other texts. The torch reference is `EncoderLayer.forward`.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import prange
from numba.core import cgutils
from numba.extending import intrinsic

from ndg_rl.kernels.compiled import Array, ParallelKernel, allocate_aligned, compile_inline, exp, select_max
from ndg_rl.kernels.packing import Indices
from ndg_rl.kernels.vectors import FLOAT, VectorBuilder

_HEAD_SIZE = 32
_SCORE_SCALE, _HALF, _ONE, _MIN_EXPONENT = np.array([_HEAD_SIZE**-0.5, 0.5, 1, -40], np.float32)
_ERFC_COEFFICIENTS = tuple(
    np.array(
        [0.3275911 / 2**0.5, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429], np.float32
    )
)
"""Formula 7.1.26 of Abramowitz and Stegun, for erfc(x / √2). Its error is below 1.5e-7."""


@intrinsic
def _define_multiply_heads(typing_context: Any, arrays: Any, indices: Any) -> Any:
    """Return the dot product of two head vectors of the matrix `arrays[0]`. `indices` has their rows and columns."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        vectors, index_values = (
            VectorBuilder(context, builder, _HEAD_SIZE),
            cgutils.unpack_tuple(builder, arguments[1]),
        )
        (matrix,) = vectors.unpack_arrays(arrays, arguments[0])
        products = builder.fmul(
            vectors.load_vector(matrix, *index_values[:2]), vectors.load_vector(matrix, *index_values[2:])
        )
        name = f"llvm.vector.reduce.fadd.v{_HEAD_SIZE}f32"
        return vectors.call_intrinsic(name, FLOAT, FLOAT(-0.0), products, flags=["reassoc"])

    return numba.float32(arrays, indices), generate_code


@intrinsic
def _define_average_heads(typing_context: Any, arrays: Any, indices: Any) -> Any:
    """Write the head vectors at `matrix[:, column]`, averaged with `weights[head]`, to `out[row, out_column]`."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        vectors = VectorBuilder(context, builder, _HEAD_SIZE)
        weights, matrix, out = vectors.unpack_arrays(arrays, arguments[0])
        head, column, row, out_column = cgutils.unpack_tuple(builder, arguments[1])
        value_sum, weight_sum = (
            cgutils.alloca_once_value(builder, ir.VectorType(FLOAT, _HEAD_SIZE)(None)) for _ in range(2)
        )
        with cgutils.for_range(builder, builder.extract_value(weights.shape, 1)) as j:
            weight, value = (
                vectors.broadcast_element(weights, head, j.index),
                vectors.load_vector(matrix, j.index, column),
            )
            builder.store(vectors.multiply_add(weight, value, builder.load(value_sum)), value_sum)
            builder.store(builder.fadd(weight, builder.load(weight_sum)), weight_sum)
        vectors.store_vector(
            builder.fdiv(builder.load(value_sum), builder.load(weight_sum)), out, row, out_column
        )

    return numba.void(arrays, indices), generate_code


_multiply_heads: Any = _define_multiply_heads
_average_heads: Any = _define_average_heads


@compile_inline
def _exponentiate(exponent: Any) -> Any:
    """Return e^`exponent`, but at least e^−40, because a product with a smaller value can be a slow denormal."""
    return exp(_MIN_EXPONENT if exponent < _MIN_EXPONENT else exponent)


@compile_inline
def _attend_within_text(projections: Array, out: Array) -> None:
    token_count, width = out.shape
    weights = np.empty((width // _HEAD_SIZE, token_count), np.float32)
    max_scores, flat_weights = np.empty(len(weights), np.float32), weights.ravel()
    for query in range(token_count):
        max_scores[:] = -np.inf
        for key in range(token_count):
            for head in range(len(weights)):
                score = _multiply_heads(
                    (projections,), (query, head * _HEAD_SIZE, key, width + head * _HEAD_SIZE)
                )
                weights[head, key], max_scores[head] = score, select_max(score, max_scores[head])
        for head in range(len(weights)):
            for key in range(token_count):
                weights[head, key] -= max_scores[head]
        for k in range(len(flat_weights)):
            flat_weights[k] = _exponentiate(flat_weights[k] * _SCORE_SCALE)
        for head in range(len(weights)):
            _average_heads(
                (weights, projections, out), (head, 2 * width + head * _HEAD_SIZE, query, head * _HEAD_SIZE)
            )


@ParallelKernel
def _attend_within_texts(projections: Array, text_offsets: Indices, out: Array) -> None:
    for index in prange(len(text_offsets) - 1):
        start, stop = text_offsets[index], text_offsets[index + 1]
        _attend_within_text(projections[start:stop], out[start:stop])


def attend_within_texts(projections: Array, text_offsets: Indices) -> Array:
    """Return `[N, D]` self-attention outputs from the `[N, 3D]` queries, keys and values, in heads of 32 columns."""
    out = allocate_aligned((len(projections), projections.shape[1] // 3))
    _attend_within_texts(2 * out.size, projections, text_offsets, out)
    return out


@ParallelKernel
def _add_and_normalize(states: Array, updates: Array, gain: Array, bias: Array, epsilon: Any) -> None:
    for n in prange(len(states)):
        row, update, total, squared_total = states[n], updates[n], np.float32(0), np.float32(0)
        for k in range(len(row)):
            row[k] += update[k]
        for k in range(len(row)):
            total += row[k]
        mean = total / np.float32(len(row))
        for k in range(len(row)):
            squared_total += (row[k] - mean) * (row[k] - mean)
        scale = _ONE / np.sqrt(squared_total / np.float32(len(row)) + epsilon)
        for k in range(len(row)):
            row[k] = (row[k] - mean) * scale * gain[k] + bias[k]


def add_and_normalize(states: Array, updates: Array, gain: Array, bias: Array, epsilon: float) -> None:
    """Replace the `[N, D]` `states` with the layer normalization of `states + updates`."""
    _add_and_normalize(states.size // 2, states, updates, gain, bias, np.float32(epsilon))


@ParallelKernel
def _apply_gelu(rows: Array) -> None:
    for n in prange(len(rows)):
        row, (p, a1, a2, a3, a4, a5) = rows[n], _ERFC_COEFFICIENTS
        for k in range(len(row)):
            magnitude = abs(row[k])
            t = _ONE / (_ONE + p * magnitude)
            erfc = (
                t
                * (a1 + t * (a2 + t * (a3 + t * (a4 + t * a5))))
                * _exponentiate(-_HALF * magnitude * magnitude)
            )
            row[k] = _HALF * (row[k] + magnitude - magnitude * erfc)


def apply_gelu(rows: Array) -> Array:
    """Apply the GELU to `rows` in place, and return them."""
    _apply_gelu(rows.size // 2, rows)
    return rows
