"""The output layer, which maps the decoder's features x to a distribution over the vocabulary.

    p(t) = exp(z_t / τ) / Σ_v exp(z_v / τ),  where z = W x + b and τ is the temperature

The logits z of a whole batch would not fit in the CPU cache, so they are computed in chunks of rows.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ndg_rl.kernels.layers import Layer
from ndg_rl.kernels.logits import (
    BLOCK_SIZE,
    MIN_TEMPERATURE,
    Normalizers,
    compute_normalizers,
    compute_weighted_probabilities,
    gather_log_probs,
)
from ndg_rl.kernels.packing import Indices, to_device
from ndg_rl.kernels.products import Product
from ndg_rl.kernels.shortlist import Shortlist

_MAX_CPU_LOGITS = 2**22
_MAX_CPU_ROWS = 1024
_MAX_GPU_LOGITS = 2**28


def get_chunk_row_count(vocab_size: int, device: torch.device) -> int:
    """Return the number of rows of `vocab_size` logits to compute per chunk on `device`."""
    logit_budget = (
        min(_MAX_CPU_LOGITS, _MAX_CPU_ROWS * vocab_size) if device.type == "cpu" else _MAX_GPU_LOGITS
    )
    return max(256, 1 << ((logit_budget // vocab_size).bit_length() - 1))


class _Chunk(NamedTuple):
    logits: Tensor
    """`[C, V']`: the logits of the chunk's C nodes."""
    normalizers: Normalizers
    flat_indices: Tensor
    """The indices of those nodes' targets in the flattened `logits`."""

    def gather_target_log_probs(self, temperature: float) -> Tensor:
        return gather_log_probs(self.logits, self.normalizers, self.flat_indices, temperature)


def _iterate_chunks(
    features: Tensor, product: Product, nodes: Indices, targets: Indices, temperature: float
) -> Iterator[_Chunk]:
    vocab_size = product.weight.shape[0]
    chunk_size = get_chunk_row_count(vocab_size, features.device)
    offsets = np.searchsorted(nodes, np.arange(0, len(features) + chunk_size, chunk_size)).tolist()
    flat_indices = to_device(nodes % chunk_size * vocab_size + targets, features.device)
    for index, logits in enumerate(map(product, features.split(chunk_size))):
        yield _Chunk(
            logits,
            compute_normalizers(logits, temperature),
            flat_indices[offsets[index] : offsets[index + 1]],
        )


class _LogProbFunction(torch.autograd.Function):
    """Computes target log-probabilities, with the gradient d log p(t) / d logits = (onehot(t) − p) / τ.

    `chunk_arguments` are the arguments of `_iterate_chunks` after `features`.
    """

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor, *chunk_arguments: Any) -> Tensor:
        ctx.product, ctx.nodes, _, ctx.temperature = chunk_arguments
        ctx.chunks = list(_iterate_chunks(features, *chunk_arguments))
        ctx.save_for_backward(features)
        return torch.cat([chunk.gather_target_log_probs(ctx.temperature) for chunk in ctx.chunks])

    @staticmethod
    def backward(ctx: Any, d_log_probs: Tensor) -> tuple[Tensor | None, ...]:
        (features,), product, chunk_size = ctx.saved_tensors, ctx.product, len(ctx.chunks[0].logits)
        d_log_probs = d_log_probs / max(ctx.temperature, MIN_TEMPERATURE)
        nodes = to_device(ctx.nodes, features.device)
        d_nodes = d_log_probs.new_zeros(len(features)).index_add_(0, nodes, d_log_probs, alpha=-1)
        d_features, d_bias = [], d_log_probs.new_zeros(len(product.weight))
        d_weight = d_log_probs.new_zeros(product.weight.shape) if ctx.needs_input_grad[1] else None
        for chunk, inputs, d_rows, d_targets in zip(
            ctx.chunks,
            features.split(chunk_size),
            d_nodes.split(chunk_size),
            d_log_probs.to(features.dtype).split([len(chunk.flat_indices) for chunk in ctx.chunks]),
            strict=True,
        ):
            d_logits = compute_weighted_probabilities(
                chunk.logits, chunk.normalizers, d_rows, ctx.temperature
            )
            d_logits.view(-1).index_add_(0, chunk.flat_indices, d_targets)
            d_features.append(product.transposed(d_logits))
            d_bias.add_(d_logits.sum(0))
            if d_weight is not None:
                d_weight.add_(product.compute_weight_gradient(d_logits, inputs))
        return torch.cat(d_features), d_weight, d_bias, *[None] * 4


class Head(Layer):
    """The output layer, whose weight is tied to the token `embedding`."""

    def __init__(self, embedding: nn.Parameter) -> None:
        super().__init__()
        self.embedding = embedding
        self.bias = nn.Parameter(torch.zeros(len(embedding)))

    def pad_parameters(self) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias, padded to a multiple of `BLOCK_SIZE` with zero-probability tokens."""
        padding = -len(self.bias) % BLOCK_SIZE
        if not padding:
            return self.embedding, self.bias
        return functional.pad(self.embedding, (0, 0, 0, padding)), functional.pad(
            self.bias, (0, padding), value=-torch.inf
        )

    def get_product(self) -> Product:
        """Return the product from `[N, E]` features to `[N, V']` logits, where V' is the padded vocabulary size."""
        return self.get_derived("product", lambda: self.build_product(*self.pad_parameters()))

    def forward(self, features: Tensor, nodes: Indices, targets: Indices, temperature: float = 1.0) -> Tensor:
        """Return the `[M]` log-probabilities of `targets[m]` at row `nodes[m]` of the `[N, E]` `features`.

        `nodes` must be sorted.
        """
        product = self.get_product()
        chunk_arguments = product, nodes, targets, temperature
        if torch.is_grad_enabled() and features.requires_grad:
            return _LogProbFunction.apply(features, *product.parameters, *chunk_arguments)
        chunks = _iterate_chunks(features, *chunk_arguments)
        return torch.cat([chunk.gather_target_log_probs(temperature) for chunk in chunks])

    def compute_upper_bounds(
        self, features: Tensor, targets: Indices, candidate_token_ids: Indices
    ) -> Tensor:
        """Return `[N]` upper bounds on the log-probabilities of `targets`, from a softmax over `candidate_token_ids`.

        `candidate_token_ids` must be sorted and include all `targets`.
        """
        product = self.get_product().select_outputs(to_device(candidate_token_ids, features.device))
        target_columns = np.searchsorted(candidate_token_ids, targets)
        chunks = _iterate_chunks(features, product, np.arange(len(targets)), target_columns, 1.0)
        return torch.cat([chunk.gather_target_log_probs(1.0) for chunk in chunks])

    def compute_shortlist_log_probs(self, shortlist: Shortlist, features: Tensor, targets: Indices) -> Tensor:
        """Return the `[N]` log-probabilities of `targets`, each normalized over `shortlist` and that target."""
        device = features.device
        columns, missing_indices = shortlist.locate_targets(targets)
        tokens = to_device(np.concatenate([shortlist.tokens, targets[missing_indices]]), device)
        split_sizes = [len(shortlist.tokens), len(missing_indices)]
        weight, missing_weight = self.embedding.index_select(0, tokens).split(split_sizes)
        corrected_bias = self.bias - to_device(shortlist.log_inclusion_probs, device)
        bias, missing_bias = corrected_bias.index_select(0, tokens).split(split_sizes)
        log_probs = _LogProbFunction.apply(
            features, weight, bias, self.build_product(weight, bias), np.arange(len(targets)), columns, 1.0
        )
        # The odds of a missing target against the shortlist are its odds against the shortlist's first token,
        # multiplied by the probability of that token.
        rows = to_device(missing_indices, device)
        log_odds = (
            (features.index_select(0, rows) * (missing_weight - weight[0])).sum(1) + missing_bias - bias[0]
        )
        return log_probs.index_copy(0, rows, functional.logsigmoid(log_odds + log_probs[rows]))

    def compute_entropy(self, features: Tensor, temperature: float = 1.0) -> Tensor:
        """Return the `[N]` entropies of the next-token distributions for the `[N, E]` `features`."""
        product = self.get_product()
        entropies = []
        for chunk in features.split(get_chunk_row_count(len(self.bias), features.device)):
            logits = product(chunk)[:, : len(self.bias)].float()
            log_probs = (logits / max(temperature, MIN_TEMPERATURE)).log_softmax(-1)
            entropies.append(-(log_probs.exp() * log_probs).sum(-1))
        return torch.cat(entropies)
