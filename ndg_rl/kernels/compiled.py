"""Numba support for the CPU kernels. Each kernel is compiled on first use, and its machine code is cached on disk.

A kernel fuses about a dozen torch operations, each of which would allocate a temporary tensor. Each kernel is
defined next to its reference implementation in torch, which runs on a GPU.
"""

import hashlib
import sys
import threading
import types
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic, overload
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]

# Reassociation lets LLVM vectorize reductions. Infinities keep their IEEE semantics.
JIT_OPTIONS: Any = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
_MIN_PARALLEL_NANOSECONDS = {"omp": 2**16, "tbb": 2**18, "workqueue": 2**19}
"""For each Numba threading layer, the minimum run time that amortizes the overhead of a parallel launch."""

compile_inline: Any = numba.njit(forceinline=True, **JIT_OPTIONS)
"""Decorator that compiles a small function and inlines it into the kernels that call it."""


def _hash_sources(directory: Path) -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(directory.glob("*.py"))))).hexdigest()[:16]


_SOURCE_HASH = _hash_sources(Path(__file__).parent)


def uses_compiled_kernels(tensor: Tensor) -> bool:
    return tensor.is_cpu


def compile_cached(function: Any, parallel: bool = False) -> Any:
    """Compile `function`, and cache its machine code on disk until any source file of this package changes."""
    # Numba names a cache file after `__qualname__`. It ignores `parallel`, and checks only the file that defines
    # `function`, although the machine code includes the functions that it calls.
    clone = types.FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    clone.__qualname__ += f"_{'parallel' if parallel else 'serial'}_{_SOURCE_HASH}"
    try:
        return numba.njit(clone, cache=True, parallel=parallel, **JIT_OPTIONS)
    except RuntimeError:  # No cache directory is writable.
        return numba.njit(clone, parallel=parallel, **JIT_OPTIONS)


class _ThreadConfig(threading.local):
    """Keeps Numba's thread count equal to torch's."""

    thread_count, min_nanoseconds = 1, 0

    def should_parallelize(self, nanoseconds: int) -> bool:
        # On macOS, loading a second OpenMP runtime in addition to torch's can crash the process.
        if (
            nanoseconds < _MIN_PARALLEL_NANOSECONDS["omp"]
            or (thread_count := torch.get_num_threads()) == 1
            or sys.platform == "darwin"
        ):
            return False
        if thread_count != self.thread_count:
            numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
            # Numba's first use of OpenMP changes the OpenMP thread count, which torch shares.
            torch.set_num_threads(thread_count)
            self.thread_count = thread_count
            self.min_nanoseconds = _MIN_PARALLEL_NANOSECONDS[numba.threading_layer()]
        return nanoseconds >= self.min_nanoseconds


class ParallelKernel:
    """A kernel with a `prange` loop, compiled in a serial and a parallel version.

    The first argument of a call is the estimated run time in nanoseconds, which selects the version. The remaining
    arguments are passed to the kernel.
    """

    _thread_config, _lock = _ThreadConfig(), threading.Lock()

    def __init__(self, function: Any) -> None:
        self._serial_kernel = compile_cached(function)
        self._parallel_kernel = compile_cached(function, parallel=True)

    def __call__(self, estimated_nanoseconds: int, *arguments: Any) -> None:
        if self._thread_config.should_parallelize(estimated_nanoseconds):
            with self._lock:
                self._parallel_kernel(*arguments)
        else:
            self._serial_kernel(*arguments)


def as_array(tensor: Tensor) -> Array:
    """Return `tensor` as a C-contiguous array, sharing its memory if possible.

    NumPy has no bfloat16, so that dtype is viewed as uint16, which `load_float` and `store_float` convert.
    """
    tensor = tensor.detach() if tensor.requires_grad else tensor
    array = (tensor.view(torch.uint16) if tensor.dtype is torch.bfloat16 else tensor).numpy()
    return array if array.flags.c_contiguous else as_array(tensor.contiguous())


def as_tensor(array: Array) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if tensor.dtype is torch.uint16 else tensor


def allocate_aligned(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Array:
    """Return an uninitialized array that starts at a cache line, which NumPy's allocator does not guarantee."""
    return as_array(torch.empty(shape, dtype=dtype))


@intrinsic
def _define_bitcast(typing_context: Any, value: Any) -> Any:
    """Reinterpret the bits of a float32 `value` as a uint32, or of a uint32 `value` as a float32."""
    result_type = numba.uint32 if value == numba.float32 else numba.float32
    return result_type(value), lambda context, builder, _, arguments: builder.bitcast(
        arguments[0], context.get_value_type(result_type)
    )


@intrinsic
def _define_select_max(typing_context: Any, first: Any, second: Any) -> Any:
    """Return the greater of two float32 values that are not NaN. LLVM vectorizes this, but not a comparison."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        float_type = arguments[0].type
        function = builder.module.declare_intrinsic(
            "llvm.maxnum", [float_type], ir.FunctionType(float_type, [float_type] * 2)
        )
        return builder.call(function, arguments, fastmath=("nnan", "nsz"))

    return numba.float32(numba.float32, numba.float32), generate_code


_bitcast: Any = _define_bitcast
select_max: Any = _define_select_max


def load_float(row: Array, index: int) -> Any:
    """Return `row[index]` as a float32. Only compiled code can call this function."""


@overload(load_float, strict=False)
def _overload_load_float(row: Any, index: Any) -> Any:
    if row.dtype == numba.uint16:
        return lambda row, index: _bitcast(np.uint32(np.uint32(row[index]) << np.uint32(16)))
    return lambda row, index: np.float32(row[index])


def store_float(row: Array, index: int, value: Any) -> None:
    """Set `row[index]` to `value`, rounded to the dtype of `row`. Only compiled code can call this function."""


@overload(store_float, strict=False)
def _overload_store_float(row: Any, index: Any, value: Any) -> Any:
    def store_bfloat16(row: Any, index: Any, value: Any) -> None:
        bits = _bitcast(np.float32(value))
        row[index] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16

    def store_float32(row: Any, index: Any, value: Any) -> None:
        row[index] = value

    return store_bfloat16 if row.dtype == numba.uint16 else store_float32


_MIN_EXPONENT, _LOG2_E, _ONE = np.array([-127, np.log2(np.e), 1], np.float32)
_EXP2_COEFFICIENTS = tuple(
    np.polynomial.Chebyshev.interpolate(np.exp2, 6, (-0.5, 0.5))
    .convert(kind=np.polynomial.Polynomial)
    .coef.astype(np.float32)
)


@compile_inline
def exp(x: Any) -> Any:
    """Return e^x for `x` < 88, as 2^n 2^f with an integer n and a polynomial approximation of 2^f.

    Unlike the C library's `exp`, this function can be vectorized.
    """
    exponent = x * _LOG2_E
    exponent = _MIN_EXPONENT if exponent < _MIN_EXPONENT else exponent
    n = np.rint(exponent)
    f, (_, c1, c2, c3, c4, c5, c6) = exponent - n, _EXP2_COEFFICIENTS
    mantissa = _ONE + f * (c1 + f * (c2 + f * (c3 + f * (c4 + f * (c5 + f * c6)))))
    return mantissa * _bitcast(np.uint32((np.int32(n) + 127) << 23))
