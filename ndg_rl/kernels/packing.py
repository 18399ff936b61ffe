"""Schedules that run an LSTM over variable-length sequences without computing on padding.

A *node* is one LSTM step. Nodes are stored level by level. The parent of a node is in the previous level, or is an
initial state for a node of level 0. A *slot* is a non-padding position of a `[B, T]` batch.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]


def to_device(array: NDArray[np.generic], device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


@dataclass(frozen=True)
class Packing:
    levels: list[slice]
    """The range of node indices of each level."""
    parent_indices: Indices
    """`[N]`: the index of each node's parent within the previous level."""
    node_indices: Indices
    """`[B, T']`: the node of each slot, where T' is the maximum row length."""
    node_rows: Indices
    """`[N]`: the index of one row that contains each node."""
    node_initial_states: Indices
    """`[N]`: the index of the initial state that each node descends from."""
    node_steps: Indices
    """`[N]`: the level of each node."""
    slot_rows: Indices
    """`[M]`: the row of each slot. Slots are sorted by node index."""
    slot_steps: Indices
    """`[M]`: the time step of each slot."""
    last_nodes: Indices
    """`[B]`: the final node of each row."""

    @classmethod
    def from_lengths(
        cls, lengths: Indices, initial_state_indices: Indices, tokens: Indices | None = None
    ) -> Packing:
        """Pack rows of the given `lengths`, where row r starts from initial state `initial_state_indices[r]`.

        If the `[B, T]` `tokens` are given, rows share the nodes of their common prefix, as in a trie.
        """
        if len(lengths) == 1:
            return _pack_single_row(int(lengths[0]), int(initial_state_indices[0]))
        steps = np.arange(lengths.max())
        if tokens is None:
            order = np.argsort(-lengths, kind="stable")
            is_slot = is_new_node = steps[:, None] < lengths[order]
        else:
            keys = np.where(steps < lengths[:, None], tokens[:, : len(steps)], -1)
            keys = np.concatenate([initial_state_indices[:, None], keys], axis=1).astype(np.int32)
            order = np.argsort(keys.view(f"V{keys.strides[0]}").ravel(), kind="stable")
            keys = keys[order]
            is_slot = steps[:, None] < lengths[order]
            is_new_node = is_slot.copy()
            is_new_node[:, 1:] &= np.logical_or.accumulate(keys[1:] != keys[:-1], axis=1).T[1:]
        # Shape [T', B], in sorted order. A slot that does not create a node shares the node of the previous row.
        sorted_nodes = np.cumsum(is_new_node).reshape(is_new_node.shape) - 1
        node_steps, node_columns = np.nonzero(is_new_node)
        slot_steps, slot_columns = np.nonzero(is_slot)
        level_offsets = np.concatenate([[0], sorted_nodes[:, -1] + 1])
        parent_indices = sorted_nodes[node_steps - 1, node_columns] - level_offsets[node_steps - 1]
        parent_indices[: level_offsets[1]] = initial_state_indices[order[node_columns[: level_offsets[1]]]]
        node_indices = np.empty_like(sorted_nodes.T)
        node_indices[order] = sorted_nodes.T
        return cls(
            levels=[slice(start, stop) for start, stop in pairwise(level_offsets.tolist())],
            parent_indices=parent_indices,
            node_indices=node_indices,
            node_rows=order[node_columns],
            node_initial_states=initial_state_indices[order[node_columns]],
            node_steps=node_steps,
            slot_rows=order[slot_columns],
            slot_steps=slot_steps,
            last_nodes=node_indices[np.arange(len(lengths)), lengths - 1],
        )


def _pack_single_row(length: int, initial_state_index: int) -> Packing:
    """Return the packing of a single row, which has `length` levels of one node each."""
    steps, zeros = np.arange(length), np.zeros(length, np.int64)
    levels = [slice(step, step + 1) for step in range(length)]
    parent_indices, node_initial_states = initial_state_index * (steps == 0), zeros + initial_state_index
    return Packing(
        levels, parent_indices, steps[None], zeros, node_initial_states, steps, zeros, steps, steps[-1:]
    )
