"""The kernel of the integer matrix products. A weight is packed into *panels* of rows, in memory access order.

An element of a panel or of an input row is a 32-bit group: two int16 values in an int32, which AVX2 multiplies, or
four 8-bit values in a uint32, which AVX-512 VNNI multiplies. One kernel handles all shapes, so the input rows are
never padded. The sums are exact, so a row's result does not depend on the other rows.
"""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from ndg_rl.kernels.compiled import Array, compile_inline
from ndg_rl.kernels.vectors import FLOAT, INT32, INT64, VectorBuilder

INT16_PANEL_SIZE, INT8_PANEL_SIZE, TILE_ROWS = 16, 64, 6
_CACHE_ELEMENT_COUNT = 2**15


def _accumulate_int16(vectors: VectorBuilder, sums: Any, inputs: Any, weights: Any) -> Any:
    operands = (
        vectors.builder.bitcast(pairs, ir.VectorType(ir.IntType(16), 16)) for pairs in (inputs, weights)
    )
    return vectors.builder.add(sums, vectors.call_intrinsic("llvm.x86.avx2.pmadd.wd", sums.type, *operands))


def _accumulate_int8(vectors: VectorBuilder, sums: Any, inputs: Any, weights: Any) -> Any:
    """Multiply unsigned `inputs` by signed `weights`."""
    return vectors.call_intrinsic("llvm.x86.avx512.vpdpbusd.512", sums.type, sums, inputs, weights)


@intrinsic(prefer_literal=True)
def _define_multiply_tile(
    typing_context: Any, row_count: Any, arrays: Any, first_row: Any, panel_index: Any
) -> Any:
    """Multiply `row_count` rows, starting at `first_row`, by the panel at `panel_index`."""
    accumulate, lane_count, panel_size = (
        (_accumulate_int8, 16, INT8_PANEL_SIZE)
        if arrays[0].dtype == numba.uint32
        else (_accumulate_int16, 8, INT16_PANEL_SIZE)
    )

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        vectors = VectorBuilder(context, builder, lane_count)
        inputs, panels, bias, out, row_scales, weight_scales, *offsets = vectors.unpack_arrays(
            arrays, arguments[1]
        )
        rows = [builder.add(arguments[2], INT64(offset)) for offset in range(row_count.literal_value)]
        lanes = [INT64(offset) for offset in range(0, panel_size, lane_count)]
        columns = [builder.add(builder.mul(arguments[3], INT64(panel_size)), lane) for lane in lanes]
        initial_sums = [
            vectors.load_vector(offsets[0], column) if offsets else ir.VectorType(INT32, lane_count)(None)
            for column in columns
        ]
        accumulators = [[cgutils.alloca_once_value(builder, sums) for sums in initial_sums] for _ in rows]
        with cgutils.for_range(builder, builder.extract_value(inputs.shape, 1)) as k:
            weights = [vectors.load_vector(panels, arguments[3], k.index, lane) for lane in lanes]
            for row, row_accumulators in zip(rows, accumulators, strict=True):
                value = vectors.broadcast_element(inputs, row, k.index)
                for weight, accumulator in zip(weights, row_accumulators, strict=True):
                    builder.store(accumulate(vectors, builder.load(accumulator), value, weight), accumulator)
        for row, row_accumulators in zip(rows, accumulators, strict=True):
            for column, accumulator in zip(columns, row_accumulators, strict=True):
                value = builder.sitofp(builder.load(accumulator), ir.VectorType(FLOAT, lane_count))
                value = builder.fmul(value, vectors.load_vector(weight_scales, column))
                value = builder.fmul(value, vectors.broadcast_element(row_scales, row))
                vectors.store_vector(builder.fadd(value, vectors.load_vector(bias, column)), out, row, column)

    return numba.void(row_count, arrays, numba.int64, numba.int64), generate_code


_multiply_tile: Any = _define_multiply_tile


@compile_inline
def multiply_panels(arrays: Any, start_panel: int, stop_panel: int) -> None:
    """Multiply all input rows by the panels in `range(start_panel, stop_panel)`.

    `arrays` holds the rows, the panels, the bias, the output, the quantization scales of the rows and of the weight,
    and optionally the initial value of each column's integer sum.
    """
    row_count = len(arrays[0])
    tiled_row_count, remainder = row_count - row_count % TILE_ROWS, row_count % TILE_ROWS
    for row in range(0, tiled_row_count, TILE_ROWS):
        for panel in range(start_panel, stop_panel):
            _multiply_tile(TILE_ROWS, arrays, row, panel)
    for panel in range(start_panel, stop_panel):
        if remainder & 4:
            _multiply_tile(4, arrays, tiled_row_count, panel)
        if remainder & 2:
            _multiply_tile(2, arrays, tiled_row_count, panel)
        if remainder & 1:
            _multiply_tile(1, arrays, row_count - 1, panel)


@compile_inline
def get_block_size(panels: Array) -> int:
    """Return the number of `panels` per block, such that a block stays in the cache while all rows are processed."""
    return max(min(_CACHE_ELEMENT_COUNT // max(panels.shape[1] * panels.shape[2], 1), len(panels) // 8), 1)
