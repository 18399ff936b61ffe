"""Attention on the CPU in which each query reads only the keys at its own indices.

A node of a token tree attends to few of the tree's nodes, so a dense product with a mask wastes most of its work.
That product is the reference implementation, in `token_tree.py`. Shapes use Q for queries, K for keys, D for the
indices of a query, H for query heads and G for key heads. Each key head serves H / G consecutive query heads.
"""

from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import prange
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from ndg_rl.kernels.compiled import Array, ParallelKernel, as_array, compile_inline, exp

_FAST_MATH = ("reassoc", "contract")


def _as_vectors(tensor: Tensor) -> Array:
    """View the last axis of `tensor` as a record. Its length is then part of the Numba type, and known to LLVM."""
    array = as_array(tensor)
    return array.view([("values", array.dtype, array.shape[-1:])])[..., 0]


def _load_vector(builder: Any, record_type: Any, record: Any) -> Any:
    """Emit a load of `record`, which holds float32 or bfloat16 values, as a float32 vector."""
    field = record_type.typeof("values")
    float_type, int_type = (
        ir.VectorType(type_, field.shape[0]) for type_ in (ir.FloatType(), ir.IntType(32))
    )
    if field.dtype == numba.float32:
        return builder.load(builder.bitcast(record, float_type.as_pointer()), align=4)
    bits = builder.load(
        builder.bitcast(record, ir.VectorType(ir.IntType(16), int_type.count).as_pointer()), align=2
    )
    return builder.bitcast(builder.shl(builder.zext(bits, int_type), int_type(16)), float_type)


@intrinsic
def _define_dot(typing_context: Any, left: Any, right: Any) -> Any:
    """Return the dot product of the records `left` and `right`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = (_load_vector(builder, *pair) for pair in zip(signature.args, arguments, strict=True))
        products, scalar_type = builder.fmul(*vectors, flags=_FAST_MATH), ir.FloatType()
        reduce_sum = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(scalar_type, [scalar_type, products.type]),
            f"llvm.vector.reduce.fadd.v{products.type.count}f32",
        )
        return builder.call(reduce_sum, [scalar_type(-0.0), products], fastmath=_FAST_MATH)

    return numba.float32(left, right), generate


@intrinsic
def _define_add_scaled(typing_context: Any, out: Any, scale: Any, vector: Any) -> Any:
    """Add `scale` times the record `vector` to the float32 record `out`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        total, values = _load_vector(builder, out, arguments[0]), _load_vector(builder, vector, arguments[2])
        first_index, index_type = ir.IntType(32)(0), ir.VectorType(ir.IntType(32), total.type.count)
        scales = builder.insert_element(total.type(None), arguments[1], first_index)
        products = builder.fmul(
            builder.shuffle_vector(scales, scales, index_type(None)), values, flags=_FAST_MATH
        )
        pointer = builder.bitcast(arguments[0], total.type.as_pointer())
        builder.store(builder.fadd(total, products, flags=_FAST_MATH), pointer, align=4)

    return numba.void(out, numba.float32, vector), generate


_dot: Any = _define_dot
_add_scaled: Any = _define_add_scaled


@compile_inline
def _compute_scores(vectors: Array, rows: Array, indices: Array) -> Array:
    """Return the `[H / G, D]` dot products of `vectors` with `rows[indices]`."""
    scores = np.empty((len(vectors), len(indices)), np.float32)
    for position in range(len(indices)):
        row = rows[indices[position]]
        for head in range(len(vectors)):
            scores[head, position] = _dot(vectors[head], row)
    return scores


@compile_inline
def _compute_weights(queries: Array, keys: Array, indices: Array) -> Array:
    weights = _compute_scores(queries, keys, indices)
    for head in range(len(weights)):
        row = weights[head]
        maximum, total = row[0], np.float32(0)
        for position in range(len(row)):
            maximum = max(maximum, row[position])
        for position in range(len(row)):
            row[position] = exp(row[position] - maximum)
            total += row[position]
        for position in range(len(row)):
            row[position] /= total
    return weights


@compile_inline
def _gather_rows(weights: Array, rows: Array, indices: Array, out: Array) -> None:
    """Add `weights @ rows[indices]` to `out`."""
    for position in range(len(indices)):
        row = rows[indices[position]]
        for head in range(len(out)):
            _add_scaled(out[head], weights[head, position], row)


@compile_inline
def _scatter_rows(weights: Array, vectors: Array, indices: Array, out: Array) -> None:
    """Add `weights.T @ vectors` to `out[indices]`."""
    for head in range(len(vectors)):
        for position in range(len(indices)):
            _add_scaled(out[indices[position]], weights[head, position], vectors[head])


@ParallelKernel
def _fill_outputs(
    indices: Array, counts: Array, queries: Array, keys: Array, values: Array, out: Array
) -> None:
    for n in prange(len(queries)):
        row_indices = indices[n, : counts[n]]
        for key_head in range(keys.shape[1]):
            weights = _compute_weights(queries[n, key_head], keys[:, key_head], row_indices)
            _gather_rows(weights, values[:, key_head], row_indices, out[n, key_head])


@ParallelKernel
def _fill_gradients(
    indices: Array,
    counts: Array,
    queries: Array,
    keys: Array,
    values: Array,
    d_out: Array,
    d_queries: Array,
    d_keys: Array,
    d_values: Array,
) -> None:
    # Queries share keys, so only different key heads can be written in parallel.
    for key_head in prange(keys.shape[1]):
        for n in range(len(queries)):
            row_indices = indices[n, : counts[n]]
            weights = _compute_weights(queries[n, key_head], keys[:, key_head], row_indices)
            d_scores = _compute_scores(d_out[n, key_head], values[:, key_head], row_indices)
            for head in range(len(weights)):
                mean = np.float32(0)
                for position in range(len(row_indices)):
                    mean += weights[head, position] * d_scores[head, position]
                for position in range(len(row_indices)):
                    d_scores[head, position] = weights[head, position] * (d_scores[head, position] - mean)
            _gather_rows(d_scores, keys[:, key_head], row_indices, d_queries[n, key_head])
            _scatter_rows(d_scores, queries[n, key_head], row_indices, d_keys[:, key_head])
            _scatter_rows(weights, d_out[n, key_head], row_indices, d_values[:, key_head])


class _SparseAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, indices: Array, counts: Array, queries: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        ctx.index_arrays = indices, counts
        ctx.save_for_backward(queries, keys, values)
        out = queries.new_zeros(*queries.shape[:-1], values.shape[-1])
        vectors = map(_as_vectors, (queries, keys, values, out))
        _fill_outputs(queries.numel() * indices.shape[1] // 16, indices, counts, *vectors)
        return out

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs, (indices, counts) = ctx.saved_tensors, ctx.index_arrays
        gradients = [torch.zeros(tensor.shape) for tensor in inputs]
        vectors = map(_as_vectors, (*inputs, *output_gradients, *gradients))
        _fill_gradients(inputs[0].numel() * indices.shape[1] // 6, indices, counts, *vectors)
        return None, None, *gradients


def compute_sparse_attention(
    queries: Tensor, keys: Tensor, values: Tensor, indices: Array, counts: Array, scale: float
) -> Tensor:
    """Return the `[Q, H, size]` attention of `queries` to the `[K, G, size]` `keys` and `values`.

    Query n reads the rows `indices[n, :counts[n]]`. `indices` is `[Q, D]`, and each of `counts` must be positive.
    """
    grouped_queries = (queries.float() * scale).unflatten(1, (keys.shape[1], -1))
    outputs: Tensor = _SparseAttention.apply(indices, counts, grouped_queries, keys, values)
    return outputs.flatten(1, 2).to(queries.dtype)
