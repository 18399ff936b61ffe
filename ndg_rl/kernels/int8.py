"""Matrix products in int8, with AVX-512 VNNI. They have no gradient.

The instruction multiplies unsigned by signed bytes, so an input is stored with a zero point of 128.
"""

import functools
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import prange
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor
from torch.nn import functional

from ndg_rl.kernels.compiled import (
    Array,
    ParallelKernel,
    allocate_aligned,
    as_array,
    as_tensor,
    compile_inline,
    load_float,
    select_max,
)
from ndg_rl.kernels.panels import INT8_PANEL_SIZE, TILE_ROWS, multiply_panels
from ndg_rl.kernels.products import Product
from ndg_rl.kernels.vectors import FLOAT, INT64, VectorBuilder

_INT8_MAX, _ZERO_POINT, _GROUP_SIZE = 127, 128, 4
_ROUNDING_OFFSET, _LEVEL_COUNT, _MIN_BOUND = np.array([_ZERO_POINT + 0.5, _INT8_MAX, 1e-12], np.float32)
_BLOCK_ROWS = 16 * TILE_ROWS
_HADAMARD_SIZE = 128


class PackedWeight(NamedTuple):
    """A quantized `[N, K]` weight and its bias, with N padded to a multiple of `INT8_PANEL_SIZE`."""

    panels: Array
    """`[N / 64, K / 4, 64]`: the weight, in groups of four values."""
    bias: Array
    scales: Array
    """`[N]`: the quantization scale of each row, divided by the input's 127 levels."""
    offsets: Array
    """`[N]`: the terms that cancel the input's zero point."""
    output_size: int
    """N before padding."""


@compile_inline
def _quantize_row(row: Array, factor: Any, quantized_row: Array) -> None:
    """Write `factor * row`, which must be in [-127, 127], to the uint8 `quantized_row`."""
    for k in range(len(row)):
        quantized_row[k] = np.int32(load_float(row, k) * factor + _ROUNDING_OFFSET)


@ParallelKernel
def _quantize_bounded_rows(rows: Array, quantized_rows: Array, bounds: Array) -> None:
    for n in prange(len(rows)):
        _quantize_row(rows[n], _LEVEL_COUNT, quantized_rows[n])
        bounds[n] = 1


@intrinsic
def _define_rotate_row(typing_context: Any, arrays: Any, row_index: Any) -> Any:
    """Write the block Walsh-Hadamard transform of `arrays[0][row_index]` to `arrays[1]`, and return its max norm."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        vectors, lanes = VectorBuilder(context, builder, _HADAMARD_SIZE), range(_HADAMARD_SIZE)
        rows, out = vectors.unpack_arrays(arrays, arguments[0])
        vector_type, suffix = ir.VectorType(FLOAT, _HADAMARD_SIZE), f"v{_HADAMARD_SIZE}f32"
        maxima = cgutils.alloca_once_value(builder, vector_type(None))
        with cgutils.for_range_slice(builder, INT64(0), out.nitems, INT64(_HADAMARD_SIZE)) as (start, _):
            block = vectors.load_vector(rows, arguments[1], start)
            for stride in (1 << bit for bit in range(_HADAMARD_SIZE.bit_length() - 1)):
                signs = vector_type([-1.0 if lane & stride else 1.0 for lane in lanes])
                block = vectors.multiply_add(
                    block, signs, vectors.permute_lanes(block, [lane ^ stride for lane in lanes])
                )
            vectors.store_vector(block, out, start)
            operands = builder.load(maxima), vectors.call_intrinsic(f"llvm.fabs.{suffix}", vector_type, block)
            builder.store(
                vectors.call_intrinsic(f"llvm.maxnum.{suffix}", vector_type, *operands, flags=["nnan"]),
                maxima,
            )
        return vectors.call_intrinsic(
            f"llvm.vector.reduce.fmax.{suffix}", FLOAT, builder.load(maxima), flags=["nnan"]
        )

    return numba.float32(arrays, numba.int64), generate_code


_rotate_row: Any = _define_rotate_row


@ParallelKernel
def _quantize_rotated_rows(rows: Array, quantized_rows: Array, bounds: Array) -> None:
    for tile in prange(-(-len(rows) // TILE_ROWS)):
        rotated_row = np.empty(rows.shape[1], np.float32)
        for n in range(tile * TILE_ROWS, min((tile + 1) * TILE_ROWS, len(rows))):
            bounds[n] = select_max(_rotate_row((rows, rotated_row), n), _MIN_BOUND)
            _quantize_row(rotated_row, _LEVEL_COUNT / bounds[n], quantized_rows[n])


@ParallelKernel
def _multiply_rows(
    groups: Array, bounds: Array, out: Array, panels: Array, bias: Array, scales: Array, offsets: Array
) -> None:
    """Multiply each block of rows by each panel. Threads get different rows if there are enough blocks."""
    for index in prange(-(-len(groups) // _BLOCK_ROWS) * len(panels)):
        block, panel = divmod(np.int64(index), len(panels))
        start, stop = block * _BLOCK_ROWS, (block + 1) * _BLOCK_ROWS
        arrays = groups[start:stop], panels, bias, out[start:stop], bounds[start:stop], scales, offsets
        multiply_panels(arrays, panel, panel + 1)


def multiply_row(weight: PackedWeight, row: Array) -> Array:
    """Apply an `Int8Product` to a single `[K]` row. Only compiled code can call this function."""
    panels, bias, scales, offsets, output_size = weight
    groups, out = np.empty((1, panels.shape[1]), np.uint32), np.empty((1, len(bias)), row.dtype)
    _quantize_row(row, _LEVEL_COUNT, groups[0].view(np.uint8))
    multiply_panels((groups, panels, bias, out, np.ones(1, np.float32), scales, offsets), 0, len(panels))
    return out[0, :output_size]


class Int8Product(Product):
    """A `Product` that quantizes its weight and its input to int8. The input values must be in [-1, 1]."""

    _quantize_rows = _quantize_bounded_rows

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(weight, bias, torch.float32)
        self.dtype = dtype

    def __call__(self, rows: Tensor) -> Tensor:
        return as_tensor(self.multiply_array(as_array(rows)))

    @functools.cached_property
    def arrays(self) -> PackedWeight:
        output_size, input_size = self.weight.shape
        row_padding = -output_size % INT8_PANEL_SIZE
        weight = functional.pad(self.weight.detach(), (0, -input_size % _GROUP_SIZE, 0, row_padding))
        bias = functional.pad(torch.zeros(output_size) if self.bias is None else self.bias, (0, row_padding))
        scales = weight.abs().amax(1).clamp_min(1e-12) / _INT8_MAX
        quantized_weight = (weight / scales[:, None]).round().to(torch.int8)
        panels = quantized_weight.contiguous().view(torch.int32).unflatten(0, (-1, INT8_PANEL_SIZE)).mT
        offsets = -_ZERO_POINT * quantized_weight.sum(1, dtype=torch.int32)
        return PackedWeight(
            as_array(panels), as_array(bias), as_array(scales / _INT8_MAX), as_array(offsets), output_size
        )

    def multiply_array(self, rows: Array) -> Array:
        *weight_arrays, output_size = weight = self.arrays
        if rows.shape[1] != self.weight.shape[1]:
            raise ValueError(f"`rows.shape[1]` is {rows.shape[1]}; expected {self.weight.shape[1]}.")
        groups, bounds = (
            np.empty((len(rows), weight.panels.shape[1]), np.uint32),
            np.empty(len(rows), np.float32),
        )
        out = allocate_aligned((len(rows), len(weight.bias)), self.dtype)
        self._quantize_rows(rows.size, rows, groups.view(np.uint8), bounds)
        _multiply_rows((len(rows) + 8) * weight.panels.size // 32, groups, bounds, out, *weight_arrays)
        return out if output_size == len(weight.bias) else out[:, :output_size].copy()


class RotatedInt8Product(Int8Product):
    """An `Int8Product` for fp32 inputs of any magnitude, with one quantization scale for each row. Its output is fp32.

    A Walsh-Hadamard transform of each 128 columns of both matrices spreads outliers over the columns, and leaves the
    product unchanged (Ashkboos et al. 2024, QuaRot).
    """

    _quantize_rows = _quantize_rotated_rows

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        transform = functools.reduce(
            torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * (_HADAMARD_SIZE.bit_length() - 1)
        )
        rotated_weight = weight.unflatten(1, (-1, _HADAMARD_SIZE)) @ (transform / _HADAMARD_SIZE)
        super().__init__(rotated_weight.flatten(1), bias, torch.float32)
