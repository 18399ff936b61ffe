"""Matrix products in int16. One AVX2 instruction multiplies twice as many int16 values as float32 values.

Each row of both matrices is scaled to an L2 norm of 32,000 and rounded. By the Cauchy-Schwarz inequality, the dot
product of two such rows fits in an int32. It is therefore exact, and a row's result does not depend on the other rows
of the batch. The quantization error is about a tenth of bfloat16's.

Two adjacent int16 values are stored as one int32 *pair*, because `pmaddwd` multiplies two pairs elementwise and adds
the two products.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from ndg_rl.kernels.compiled import Array, ParallelKernel, as_array, compile_inline
from ndg_rl.kernels.panels import INT16_PANEL_SIZE as PANEL_SIZE
from ndg_rl.kernels.panels import get_block_size, multiply_panels
from ndg_rl.kernels.products import Product

_TARGET_NORM, _MIN_NORM = 32_000.0, 1e-30
_BLOCK_COLUMNS = 8 * PANEL_SIZE


class PackedWeight(NamedTuple):
    """A quantized `[N, K]` weight and its bias, with N padded to a multiple of `PANEL_SIZE`."""

    panels: Array
    """`[N / 16, K / 2, 16]`: the pairs of the weight."""
    bias: Array
    output_size: int
    """N before padding."""
    scales: Array
    """`[N]`: the quantization scale of each row."""


@compile_inline
def _compute_scale(squared_norm: float) -> Any:
    norm = np.sqrt(squared_norm)
    return np.float32((_MIN_NORM if norm < _MIN_NORM else norm) / _TARGET_NORM)


@compile_inline
def _quantize_row(row: Array, pairs: Array) -> Any:
    """Write the quantized `row` to `pairs`, and return its quantization scale."""
    quantized_row, squared_norm = pairs.view(np.int16), 0.0
    for k in range(len(row)):
        squared_norm += np.float64(row[k]) * np.float64(row[k])
    scale = _compute_scale(squared_norm)
    quantized_row[len(row) :], inverse_scale = 0, np.float32(1) / scale
    for k in range(len(row)):
        quantized_row[k] = np.int32(np.rint(row[k] * inverse_scale))
    return scale


@ParallelKernel
def _quantize_rows(weight: Array, panels: Array, scales: Array) -> None:
    for panel_index in prange(len(panels)):
        first_row, panel = panel_index * PANEL_SIZE, panels[panel_index]
        pairs = np.empty(panels.shape[1], np.int32)
        for row in range(first_row, min(first_row + PANEL_SIZE, len(weight))):
            scales[row] = _quantize_row(weight[row], pairs)
            for k in range(len(pairs)):
                panel[k, row - first_row] = pairs[k]


@compile_inline
def _quantize_column_block(matrix: Array, first_column: int, panels: Array, scales: Array) -> None:
    width = min(_BLOCK_COLUMNS, matrix.shape[1] - first_column)
    squared_norms, inverse_scales = np.zeros(width), np.empty(width, np.float32)
    for k in range(len(matrix)):
        row = matrix[k, first_column:]
        for column in range(width):
            squared_norms[column] += np.float64(row[column]) * np.float64(row[column])
    for column in range(width):
        scales[first_column + column] = _compute_scale(squared_norms[column])
        inverse_scales[column] = np.float32(1) / scales[first_column + column]
    pairs = np.zeros(_BLOCK_COLUMNS, np.int32)
    for k in range(0, len(matrix), 2):
        even_row, odd_row, has_odd_row = (
            matrix[k, first_column:],
            matrix[min(k + 1, len(matrix) - 1), first_column:],
            k + 1 < len(matrix),
        )
        for column in range(width):
            high_bits = (
                np.int32(np.rint(odd_row[column] * inverse_scales[column])) << 16 if has_odd_row else 0
            )
            pairs[column] = high_bits | np.int32(np.rint(even_row[column] * inverse_scales[column])) & 0xFFFF
        for start in range(0, width, PANEL_SIZE):
            destination, source = panels[(first_column + start) // PANEL_SIZE, k // 2], pairs[start:]
            for column in range(PANEL_SIZE):
                destination[column] = source[column]


@ParallelKernel
def _quantize_columns(matrix: Array, panels: Array, scales: Array) -> None:
    for block in prange(-(-matrix.shape[1] // _BLOCK_COLUMNS)):
        _quantize_column_block(matrix, block * _BLOCK_COLUMNS, panels, scales)


@ParallelKernel
def _quantize_and_multiply(rows: Array, panels: Array, bias: Array, out: Array, scales: Array) -> None:
    """Quantize `rows` and multiply them by `panels` into `out`."""
    pairs, row_scales = np.empty((len(rows), panels.shape[1]), np.int32), np.empty(len(rows), np.float32)
    for row in prange(len(rows)):
        row_scales[row] = _quantize_row(rows[row], pairs[row])
    block_size = get_block_size(panels)
    for block in prange(-(-len(panels) // block_size)):
        first_panel = block * block_size
        multiply_panels(
            (pairs, panels, bias, out, row_scales, scales),
            first_panel,
            min(first_panel + block_size, len(panels)),
        )


def multiply_row(weight: PackedWeight, row: Array) -> Array:
    """Return `weight @ row + bias` for a single `[K]` row. Only compiled code can call this function."""
    panels, bias, output_size, scales = weight
    pairs, out = np.empty((1, panels.shape[1]), np.int32), np.empty((1, len(bias)), np.float32)
    row_scales = np.full(1, _quantize_row(row, pairs[0]))
    multiply_panels((pairs, panels, bias, out, row_scales, scales), 0, len(panels))
    return out[0, :output_size]


class Int16Product(Product):
    """A `Product` that multiplies in int16. Its input and output are fp32."""

    def __call__(self, rows: Tensor) -> Tensor:
        if self._requires_grad(rows):
            return _ProductFunction.apply(rows, self.weight, self.bias, self)
        return torch.from_numpy(self.multiply_array(as_array(rows)))

    @functools.cached_property
    def arrays(self) -> PackedWeight:
        output_size, input_size = self.weight.shape
        panels = np.empty((-(-output_size // PANEL_SIZE), -(-input_size // 2), PANEL_SIZE), np.int32)
        bias, scales = np.zeros((2, len(panels) * PANEL_SIZE), np.float32)
        bias[:output_size] = 0 if self.bias is None else as_array(self.bias)
        # A transposed view is packed by columns, which avoids a slow transposing copy.
        if not self.weight.is_contiguous() and self.weight.t().is_contiguous():
            _quantize_columns(self.weight.numel(), as_array(self.weight.t()), panels, scales)
        else:
            _quantize_rows(self.weight.numel(), as_array(self.weight), panels, scales)
        return PackedWeight(panels, bias, output_size, scales)

    def multiply_array(self, rows: Array) -> Array:
        panels, bias, output_size, scales = self.arrays
        if rows.shape[1] != self.weight.shape[1]:
            raise ValueError(f"`rows.shape[1]` is {rows.shape[1]}; expected {self.weight.shape[1]}.")
        out = np.empty((len(rows), len(bias)), np.float32)
        _quantize_and_multiply((len(rows) + 2) * panels.size // 32, rows, panels, bias, out, scales)
        return out if output_size == len(bias) else out[:, :output_size].copy()

    def compute_weight_gradient(self, d_out: Tensor, rows: Tensor) -> Tensor:
        # Transposing the left operand copies it, so the narrower matrix is used as the left operand.
        if d_out.shape[1] <= rows.shape[1]:
            return Int16Product(rows.detach().t(), None, self.dtype)(d_out.t())
        return Int16Product(d_out.t(), None, self.dtype)(rows.detach().t()).t()


class _ProductFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, product: Product) -> Tensor:
        ctx.product = product
        ctx.save_for_backward(rows if weight.requires_grad else None)
        return product(rows)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        needs_rows_grad, needs_weight_grad, needs_bias_grad, _ = ctx.needs_input_grad
        return (
            ctx.product.transposed(d_out) if needs_rows_grad else None,
            ctx.product.compute_weight_gradient(d_out, *ctx.saved_tensors) if needs_weight_grad else None,
            d_out.sum(0) if needs_bias_grad else None,
            None,
        )
