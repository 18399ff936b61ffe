"""Explicit SIMD vectors in LLVM IR, for loops that Numba does not vectorize or does not keep in registers."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

INT32, INT64, FLOAT = ir.IntType(32), ir.IntType(64), ir.FloatType()


class VectorBuilder:
    """Emits operations on vectors of `lane_count` elements. An array must be C-contiguous, and no index is checked."""

    def __init__(self, context: Any, builder: Any, lane_count: int) -> None:
        self.context, self.builder, self.lane_count = context, builder, lane_count

    def unpack_arrays(self, array_types: Any, arrays: Any) -> list[Any]:
        """Return the arrays of the tuple `arrays`, whose Numba type is `array_types`."""
        return [
            self.context.make_array(array_type)(self.context, self.builder, array)
            for array_type, array in zip(array_types, cgutils.unpack_tuple(self.builder, arrays), strict=True)
        ]

    def get_pointer(self, array: Any, flat_index: Any, *inner_indices: Any) -> Any:
        for axis, index in enumerate(inner_indices, 1):
            axis_size = self.builder.extract_value(array.shape, axis)
            flat_index = self.builder.add(self.builder.mul(flat_index, axis_size), index)
        return self.builder.gep(array.data, [flat_index])

    def load_vector(self, array: Any, *indices: Any) -> Any:
        """Return the elements of `array` that start at `indices`."""
        pointer = self.get_pointer(array, *indices)
        vector_type = ir.VectorType(array.data.type.pointee, self.lane_count)
        return self.builder.load(self.builder.bitcast(pointer, vector_type.as_pointer()), align=1)

    def store_vector(self, vector: Any, array: Any, *indices: Any) -> None:
        """Write the float `vector` to `array` at `indices`. A uint16 `array` receives bfloat16 values."""
        builder = self.builder
        if array.data.type.pointee != FLOAT:
            bits = builder.bitcast(vector, ir.VectorType(INT32, self.lane_count))
            parity = builder.and_(builder.lshr(bits, bits.type(16)), bits.type(1))
            bits = builder.lshr(builder.add(builder.add(bits, bits.type(0x7FFF)), parity), bits.type(16))
            vector = builder.trunc(bits, ir.VectorType(array.data.type.pointee, self.lane_count))
        pointer = builder.bitcast(self.get_pointer(array, *indices), vector.type.as_pointer())
        builder.store(vector, pointer, align=1)

    def broadcast_element(self, array: Any, *indices: Any) -> Any:
        value = self.builder.load(self.get_pointer(array, *indices))
        vector = self.builder.insert_element(
            ir.VectorType(value.type, self.lane_count)(None), value, INT32(0)
        )
        return self.permute_lanes(vector, [0] * self.lane_count)

    def permute_lanes(self, vector: Any, source_lanes: list[int]) -> Any:
        return self.builder.shuffle_vector(
            vector, vector, ir.VectorType(INT32, self.lane_count)(source_lanes)
        )

    def multiply_add(self, first: Any, second: Any, addend: Any) -> Any:
        return self.call_intrinsic(f"llvm.fmuladd.v{self.lane_count}f32", first.type, first, second, addend)

    def call_intrinsic(self, name: str, result_type: Any, *operands: Any, flags: Sequence[str] = ()) -> Any:
        function_type = ir.FunctionType(result_type, [operand.type for operand in operands])
        return self.builder.call(
            cgutils.get_or_insert_function(self.builder.module, function_type, name), operands, fastmath=flags
        )
