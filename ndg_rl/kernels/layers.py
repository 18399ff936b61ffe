"""Layers with a configurable precision. A frozen layer caches its packed weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ndg_rl.kernels.int16 import Int16Product
from ndg_rl.kernels.precision import DTYPES
from ndg_rl.kernels.products import Product

Dropout = Callable[[Tensor], Tensor]
"""A `SeededDropout` in supervised training, and `skip_dropout` otherwise."""


def skip_dropout(values: Tensor) -> Tensor:
    return values


class SeededDropout:
    """Dropout with a private seeded generator. It draws one random byte per element instead of four."""

    def __init__(self, rate: float, seed: int, device: torch.device) -> None:
        self.threshold = round(rate * 256)
        self.generator = torch.Generator(device).manual_seed(seed)

    def __call__(self, values: Tensor) -> Tensor:
        buffer = values.new_empty(-(-values.numel() // 8), dtype=torch.int64)
        random_bytes = buffer.random_(-(2**63), None, generator=self.generator).view(torch.uint8)
        keep_mask = random_bytes[: values.numel()].view(values.shape).ge_(self.threshold)
        return values * keep_mask.to(values.dtype).mul_(256 / (256 - self.threshold))


class Layer(nn.Module):
    """A module with a configurable precision. While frozen, it caches the values derived from its weights."""

    dtype = torch.float32
    """The dtype of the activations."""
    product_type: type[Product] = Product
    """The back end of the matrix products."""
    _cache: dict[str, Any] | None = None

    def build_product(self, weight: Tensor, bias: Tensor | None = None) -> Product:
        return self.product_type(weight, bias, self.dtype)

    @property
    def is_frozen(self) -> bool:
        return self._cache is not None

    def get_derived[T](self, name: str, build_value: Callable[[], T]) -> T:
        """Return `build_value()`, which is cached under `name` if the layer is frozen."""
        if self._cache is None:
            return build_value()
        if name not in self._cache:
            # The cached value outlives the caller's grad mode, and autograd rejects inference-mode tensors.
            with torch.inference_mode(False), torch.no_grad():
                self._cache[name] = build_value()
        return self._cache[name]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cache": None if self._cache is None else {}}


def configure_layers(module: nn.Module, precision: str, is_frozen: bool) -> None:
    """Set the `precision` of every layer in `module`, and freeze or unfreeze its weights."""
    module.requires_grad_(not is_frozen)
    for layer in module.modules():
        if isinstance(layer, Layer):
            layer.dtype = DTYPES[precision]
            layer.product_type = Int16Product if precision == "int16" else Product
            layer._cache = {} if is_frozen else None


class Dense(Layer):
    """A linear layer for inputs of shape `[N, input_size]`."""

    def __init__(self, input_size: int, output_size: int, use_bias: bool = True, gain: float = 1.0) -> None:
        super().__init__()
        bound = gain * (3 / input_size) ** 0.5
        self.weight = nn.Parameter(torch.empty(output_size, input_size).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(output_size)) if use_bias else None

    def get_product(self) -> Product:
        """Return the layer's `Product`, which a loop can call without the overhead of `nn.Module`."""
        return self.get_derived("product", lambda: self.build_product(self.weight, self.bias))

    def forward(self, rows: Tensor) -> Tensor:
        return self.get_product()(rows)


class PackedLinear(nn.Linear, Layer):
    """A frozen `nn.Linear` of a pretrained network. Calls without gradients use a packed copy of its weight."""

    @classmethod
    def convert_layers(cls, network: nn.Module) -> None:
        """Convert every `nn.Linear` of `network` in place. Their weights must not change afterwards."""
        for layer in network.modules():
            if type(layer) is nn.Linear:
                layer.__class__ = cls
                vars(layer).update(dtype=layer.weight.dtype, _cache={})

    def apply_product(self, product: Product, inputs: Tensor) -> Tensor:
        """Apply `product`, which has the shape of this layer, to the last axis of `inputs`."""
        rows = inputs.reshape(-1, self.in_features)
        return (product(rows) if len(rows) else super().forward(rows)).view(
            *inputs.shape[:-1], self.out_features
        )

    def forward(self, input: Tensor) -> Tensor:
        product = self.get_derived("product", lambda: self.build_product(self.weight, self.bias))
        return self.apply_product(product, input)
