"""Tree attention: a transformer forward pass over many sequences that computes shared prefixes once, without padding.

The sequences form a prefix tree, whose nodes are flattened into one sequence. A node's position id is its depth, and
it attends only to itself and its ancestors, so its output equals that of a separate forward pass over its sequence.
"""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ndg_rl.errors import import_extra
from ndg_rl.kernels import compiled
from ndg_rl.kernels.packing import Indices
from ndg_rl.kernels.products import get_bucket_size
from ndg_rl.kernels.sparse_attention import compute_sparse_attention

ROOT = -1
_ATTENTION_NAME = "ndg_token_tree"
_MAX_CACHED_PASS_NODES = 512


class TokenTree:
    """A prefix tree of tokens. With `use_kv_cache`, each forward pass computes only new nodes."""

    def __init__(self, use_kv_cache: bool = False) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.depths: list[int] = []
        self.children: dict[tuple[int, int], int] = {}
        self.use_kv_cache, self.cached_node_count = use_kv_cache, 0
        self.buffers: dict[Hashable, Tensor] = {}
        """The cached tensors, such as each layer's keys and values. Their first axis is indexed by node."""

    def __len__(self) -> int:
        return len(self.tokens)

    def add_node(self, parent: int, token: int) -> int:
        """Return the child of `parent` for `token`, creating it if there is none."""
        if (node := self.children.get((parent, token))) is None:
            node = self.children[parent, token] = len(self)
            self.tokens.append(token)
            self.parents.append(parent)
            self.depths.append(0 if parent == ROOT else self.depths[parent] + 1)
        return node

    def add_path(self, tokens: Sequence[int]) -> list[int]:
        node = ROOT
        return [node := self.add_node(node, token) for token in tokens]

    def find_cached_nodes(self, other_tree: TokenTree) -> list[int] | None:
        """Return the cached node with the same path as each node of `other_tree`, or None if any is missing."""
        nodes: list[int] = []
        for parent, token in zip(other_tree.parents, other_tree.tokens, strict=True):
            node = self.children.get((ROOT if parent == ROOT else nodes[parent], token), len(self))
            if node >= self.cached_node_count:
                return None
            nodes.append(node)
        return nodes

    def compute_logits(self, network: Any, output_nodes: Sequence[int]) -> Tensor:
        """Return the `[len(output_nodes), V]` logits of `network` at `output_nodes`, which must be sorted and unique.

        The pass covers those nodes and the uncached ones.
        """
        nodes = np.union1d(np.arange(self.cached_node_count, len(self)), output_nodes)
        pass_count = -(-len(nodes) // _MAX_CACHED_PASS_NODES) if self.use_kv_cache else 1
        logits = [
            _TreePass(self, pass_nodes, network).compute_logits(np.isin(pass_nodes, output_nodes))
            for pass_nodes in np.array_split(nodes, pass_count)
        ]
        self.cached_node_count = len(self) * self.use_kv_cache
        return logits[0] if pass_count == 1 else torch.cat(logits)


def pad_nodes(nodes: Indices) -> Indices:
    """Repeat the last of `nodes` up to a bucket size, which saves padding the input of every matrix product."""
    return np.pad(nodes, (0, get_bucket_size(len(nodes)) - len(nodes)), "edge")


class _TreePass:
    """One forward pass over `nodes` of `tree`, with the mask and attention functions that transformers calls."""

    def __init__(self, tree: TokenTree, nodes: Indices, network: Any) -> None:
        self.tree, self.network, self.implementation = tree, network, network.config._attn_implementation
        self._node_count, self._nodes = len(nodes), pad_nodes(nodes)
        self._device_nodes = torch.from_numpy(nodes).to(network.device)
        self._depths = np.array([tree.depths[node] for node in self._nodes])
        parents, ancestors = np.array([*tree.parents, ROOT]), [self._nodes]
        for _ in range(self._depths.max()):
            ancestors.append(parents[ancestors[-1]])
        self._ancestors = np.stack(ancestors, 1)
        """`[Q, D]`: each node, its parent and so on, padded with `ROOT`."""
        self._is_sparse = self.implementation == "sdpa" and compiled.uses_compiled_kernels(self._device_nodes)
        self._key_nodes = np.unique(self._ancestors)[int(ROOT in self._ancestors) :]
        self._attention_count = 0

    def compute_logits(self, is_output: Any) -> Tensor:
        config, device = self.network.config, self.network.device
        tokens = torch.tensor([[self.tree.tokens[node] for node in self._nodes]], device=device)
        with _CURRENT_PASS.set(self):
            config._attn_implementation = _ATTENTION_NAME
            try:
                logits: Tensor = self.network(
                    tokens,
                    # Without a padding mask, transformers infers packed sequences from the positions.
                    attention_mask=torch.ones_like(tokens),
                    position_ids=torch.from_numpy(self._depths[None]).to(device),
                    logits_to_keep=torch.from_numpy(np.flatnonzero(is_output)).to(device),
                    use_cache=False,
                ).logits
            finally:
                config._attn_implementation = self.implementation
        return logits.squeeze(0)

    def cache_rows(self, name: Hashable, rows: Tensor) -> Tensor:
        """Write this pass's `rows` to the tree's buffer `name`, and return the rows of all nodes."""
        tree = self.tree
        if not tree.use_kv_cache:
            return rows
        if len(buffer := tree.buffers.get(name, rows[:0])) < len(tree):
            tree.buffers[name] = rows.new_empty(len(tree) * 3 // 2, *rows.shape[1:])
            tree.buffers[name][: len(buffer)] = buffer
        return tree.buffers[name].index_copy_(0, self._device_nodes, rows[: self._node_count])

    def create_mask(self, mask_function: Callable[..., Tensor], dtype: torch.dtype, **_: Any) -> Tensor:
        """Return the mask of the ancestors that `mask_function`, such as a sliding window, allows at their depths.

        It is boolean and `[1, 1, Q, D]` for sparse attention, and otherwise additive and `[1, 1, Q, key nodes]`.
        """
        device = self.network.device
        query_depths = torch.from_numpy(self._depths[:, None]).to(device)
        key_depths, zero = (
            query_depths - torch.arange(self._ancestors.shape[1], device=device),
            query_depths[:1] * 0,
        )
        is_visible = (key_depths >= 0) & mask_function(zero, zero, query_depths, key_depths.clamp_min(0))
        if self._is_sparse:
            return is_visible[None, None]
        columns = torch.from_numpy(np.searchsorted(self._key_nodes, self._ancestors)).to(device)
        mask = torch.full((len(columns), len(self._key_nodes)), -torch.inf, dtype=dtype, device=device)
        mask[is_visible.nonzero()[:, 0], columns[is_visible]] = 0
        return mask[None, None]

    def compute_attention(
        self, module: Any, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, **options: Any
    ) -> Any:
        """Return the `[1, Q, heads, size]` output for inputs of shape `[1, heads, Q, size]`."""
        if self.implementation not in ("eager", "sdpa") or options.get("position_bias") is not None:
            raise NotImplementedError(
                f"The attention implementation is {self.implementation!r}; "
                "`TokenTree` requires 'eager' or 'sdpa', without a `position_bias`."
            )
        self._attention_count += 1
        keys, values = (
            self.cache_rows((name, self._attention_count), tensor.squeeze(0).transpose(0, 1))
            for name, tensor in (("keys", keys), ("values", values))
        )
        scale = options.get("scaling") or queries.shape[-1] ** -0.5
        if self._is_sparse:
            # A window hides only the most distant ancestors, so a count describes it.
            counts, queries = mask.numpy()[0, 0].sum(1), queries.squeeze(0).transpose(0, 1)
            return compute_sparse_attention(queries, keys, values, self._ancestors, counts, scale)[None], None
        keys, values = (tensor[self._key_nodes].transpose(0, 1)[None] for tensor in (keys, values))
        if self.implementation == "eager":
            # Soft-capping and attention sinks exist only in the architecture's own function.
            eager_attention = sys.modules[type(module).__module__].eager_attention_forward
            return eager_attention(module, queries, keys, values, mask, **options)
        attention_output = functional.scaled_dot_product_attention(
            queries, keys, values, mask, scale=scale, enable_gqa=keys.shape[1] != queries.shape[1]
        )
        return attention_output.transpose(1, 2).contiguous(), None


_CURRENT_PASS: ContextVar[_TreePass] = ContextVar("tree_pass")


def cache_rows(name: Hashable, rows: Tensor) -> None:
    """During `TokenTree.compute_logits`, store `rows`, one for each input token, in the tree's buffer `name`."""
    _CURRENT_PASS.get().cache_rows(name, rows)


def register_tree_attention() -> None:
    """Register the functions of `TokenTree.compute_logits` with transformers."""
    transformers = import_extra("transformers", "transformers")
    transformers.AttentionInterface.register(
        _ATTENTION_NAME,
        lambda *arguments, **options: _CURRENT_PASS.get().compute_attention(*arguments, **options),
    )
    transformers.AttentionMaskInterface.register(
        _ATTENTION_NAME, lambda **options: _CURRENT_PASS.get().create_mask(**options)
    )


def group_by_prefix(
    sequences: Sequence[Sequence[int]], max_nodes: int, max_rows: int
) -> Iterator[tuple[list[int], int]]:
    """Yield groups of indices into `sequences` that share prefixes, each with the node count of its tree.

    A group ends when it would exceed `max_nodes` or `max_rows`.
    """
    rows: list[int] = []
    node_count = 0
    for row in sorted(range(len(sequences)), key=lambda index: tuple(sequences[index])):
        tokens, previous_tokens = sequences[row], sequences[rows[-1]] if rows else ()
        prefix_length = next(
            (
                position
                for position, (token, previous_token) in enumerate(zip(tokens, previous_tokens, strict=False))
                if token != previous_token
            ),
            min(len(tokens), len(previous_tokens)),
        )
        if rows and (node_count + len(tokens) - prefix_length > max_nodes or len(rows) == max_rows):
            yield rows, node_count
            rows, node_count, prefix_length = [], 0, 0
        rows.append(row)
        node_count += len(tokens) - prefix_length
    if rows:
        yield rows, node_count
