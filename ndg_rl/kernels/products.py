"""Matrix products in floating point. Parameters are fp32; each product has its own precision.

`Product` packs its weight for oneDNN on an x86 CPU. Under autograd and on other devices, it calls torch's `linear`.
Its subclasses are in `int16.py` and `int8.py`. `benchmarks/kernels.py` times each against the next simpler back end.
"""

import functools
import platform
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ndg_rl.kernels.compiled import Array, as_array, as_tensor

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")


@functools.lru_cache(maxsize=8192)
def get_bucket_size(row_count: int) -> int:
    """Round `row_count` up to one of a small set of sizes, because oneDNN takes 2 ms to compile each new shape."""
    if row_count <= 8:
        return 1 << (row_count - 1).bit_length()
    granularity = min(max(8, 1 << (row_count.bit_length() - 4)), 128)
    return -(-row_count // granularity) * granularity


def pad_to_bucket(rows: Tensor) -> Tensor:
    """Pad the `[N, K]` `rows` with zeros to `get_bucket_size(N)` rows. Only CPU tensors are padded."""
    padding = get_bucket_size(rows.shape[0]) - rows.shape[0] if rows.is_cpu else 0
    return functional.pad(rows, (0, 0, 0, padding)) if padding else rows


def _pack_weight(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 256)


def _multiply_packed(rows: Tensor, packed_weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(rows, packed_weight, bias, "none", [], "")


def _matches_reference_product(multiply: Callable[[Tensor, Tensor], Tensor]) -> bool:
    """Return whether `multiply(rows, weight)` approximates `rows @ weight.T` for values in [-1, 1].

    This probes private torch operators, which any release may change or remove.
    """
    rows, weight = torch.linspace(-1, 1, 8 * 64).view(8, 64), torch.linspace(-1, 1, 16 * 64).view(16, 64)
    try:
        with torch.no_grad():
            return torch.allclose(multiply(rows, weight).float(), rows @ weight.T, rtol=0.02, atol=0.3)
    except AttributeError, RuntimeError, TypeError:
        return False


@functools.cache
def supports_packed_weights(dtype: torch.dtype) -> bool:
    return _HAS_ONEDNN and _matches_reference_product(
        lambda rows, weight: _multiply_packed(rows.to(dtype), _pack_weight(weight.to(dtype)), None)
    )


class MatrixArrays(NamedTuple):
    """The NumPy arrays of the product `weight @ row + bias`."""

    weight: Array
    bias: Array


class Product:
    """Computes `rows @ weight.T + bias` for `[N, K]` rows. Calls without gradients reuse a packed weight."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.dtype, self.parameters = dtype, (weight, bias)
        self.weight = weight.to(dtype)
        self.bias = None if bias is None else bias.to(dtype)

    def __call__(self, rows: Tensor) -> Tensor:
        row_count, rows = rows.shape[0], pad_to_bucket(rows.to(self.dtype))
        if rows.is_cpu and not self._requires_grad(rows) and supports_packed_weights(self.dtype):
            out = _multiply_packed(rows, self._packed_weight, self.bias)
        else:
            out = functional.linear(rows, self.weight, self.bias)
        return out if out.shape[0] == row_count else out[:row_count]

    @functools.cached_property
    def _packed_weight(self) -> Tensor:
        return _pack_weight(self.weight.detach())

    @functools.cached_property
    def arrays(self) -> Any:
        """The parameters in the format of the `weight` argument of `one_row.apply_linear`."""
        bias = np.zeros(len(self.weight), np.float32) if self.bias is None else as_array(self.bias.float())
        return MatrixArrays(as_array(self.weight), bias)

    def _requires_grad(self, rows: Tensor) -> bool:
        return torch.is_grad_enabled() and any(
            tensor is not None and tensor.requires_grad for tensor in (rows, self.weight, self.bias)
        )

    def multiply_array(self, rows: Array) -> Array:
        """Apply the product to a NumPy array of `rows`, without gradients."""
        return as_array(self(as_tensor(rows)))

    @functools.cached_property
    def transposed(self) -> Self:
        """The product with the transposed weight, which maps the output gradient to the input gradient."""
        return type(self)(self.weight.detach().t(), None, self.dtype)

    def select_outputs(self, output_indices: Tensor) -> Self:
        """Return a product that computes only the output columns at `output_indices`."""
        weight, bias = self.parameters
        return type(self)(weight[output_indices], None if bias is None else bias[output_indices], self.dtype)

    def compute_weight_gradient(self, d_out: Tensor, rows: Tensor) -> Tensor:
        """Return `d_out.T @ rows`, where `d_out` is the gradient of the output for `rows`."""
        return pad_to_bucket(d_out).t() @ pad_to_bucket(rows)
