"""Unrolling of one LSTM layer: a single step, all nodes of a `Packing`, and backpropagation through time."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ndg_rl.kernels import compiled, one_row
from ndg_rl.kernels.cell import backpropagate_rows, update_cell, update_rows
from ndg_rl.kernels.compiled import Array, as_array, as_tensor, compile_cached, load_float
from ndg_rl.kernels.packing import Indices, Packing, to_device
from ndg_rl.kernels.products import Product

_NANOSECONDS_PER_UNIT = 6


class LstmState(NamedTuple):
    """The state of one LSTM layer for a batch of B rows."""

    hidden: Tensor
    """`[B, H]`: the hidden state."""
    cell: Tensor
    """`[B, H]`: the cell state, in fp32."""
    bias: Tensor | None = None
    """`[B, 4H]`: a bias that is added to the gate pre-activations at every step."""

    def select_rows(self, indices: Tensor) -> LstmState:
        return LstmState(*(None if tensor is None else tensor.index_select(0, indices) for tensor in self))  # type: ignore[arg-type]


@compile_cached
def _gather_unique_rows(rows: Array, indices: Indices) -> tuple[Array, Indices]:
    """Return the `rows` at the unique values of `indices`, and the inverse indices that restore `rows[indices]`."""
    output_indices, unique_count = np.full(len(rows), -1), 0
    unique_rows, inverse_indices = np.empty((len(indices), rows.shape[1]), rows.dtype), np.empty_like(indices)
    for n, index in enumerate(indices):
        if output_indices[index] < 0:
            source, destination = rows[index], unique_rows[unique_count]
            for k in range(len(source)):
                destination[k] = source[k]
            output_indices[index], unique_count = unique_count, unique_count + 1
        inverse_indices[n] = output_indices[index]
    return unique_rows[:unique_count], inverse_indices


@compile_cached
def _scatter_add_rows(rows: Array, indices: Indices, out: Array) -> None:
    for n, index in enumerate(indices):
        source, destination = rows[n], out[index]
        for k in range(len(destination)):
            destination[k] += load_float(source, k)


@functools.lru_cache(maxsize=16)
def _get_placeholder_arrays(width: int, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """Return a `[1, width]` zero bias, and a `[0, width]` array that makes `update_rows` discard the gates."""
    return np.zeros((1, width), dtype), np.empty((0, width), np.float32)


def _unroll_on_cpu(
    inputs: Tensor,
    input_indices: Indices,
    initial_state: LstmState,
    recurrent: Product,
    levels: list[slice],
    parent_indices: Indices,
    bias_indices: Indices,
    gates: Array | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the hidden and cell states of all nodes. Node i adds row `bias_indices[i]` of `initial_state.bias`."""
    gate_table, hidden, cell = as_array(inputs), as_array(initial_state.hidden), as_array(initial_state.cell)
    zero_bias, empty_gates = _get_placeholder_arrays(gate_table.shape[1], gate_table.dtype)
    biases, bias_indices = (
        (zero_bias, np.zeros_like(bias_indices))
        if initial_state.bias is None
        else (as_array(initial_state.bias), bias_indices)
    )
    hidden_states, cell_states = (
        np.empty((len(input_indices), cell.shape[1]), array.dtype) for array in (hidden, cell)
    )
    if len(levels) == len(input_indices) and gates is None:
        layer = one_row.LstmArrays(
            gate_table,
            recurrent.arrays,
            hidden[parent_indices[0]],
            cell[parent_indices[0]],
            biases[bias_indices[0]],
        )
        one_row.encode_sequence(layer, input_indices, hidden_states, cell_states)
        return as_tensor(hidden_states), torch.from_numpy(cell_states)
    for level in levels:
        # Sibling nodes share the recurrent product of their parent.
        unique_hidden, recurrent_indices = _gather_unique_rows(hidden, level_parents := parent_indices[level])
        kernel_inputs = (
            recurrent.multiply_array(unique_hidden),
            recurrent_indices,
            gate_table,
            input_indices[level],
            biases,
            bias_indices[level],
            cell,
            level_parents,
        )
        hidden, cell = hidden_states[level], cell_states[level]
        level_gates = empty_gates if gates is None else gates[level]
        update_rows(_NANOSECONDS_PER_UNIT * cell.size, *kernel_inputs, level_gates, hidden, cell)
    return as_tensor(hidden_states), torch.from_numpy(cell_states)


def step_lstm(
    inputs: Tensor,
    state: LstmState,
    recurrent: Product,
    parent_indices: Tensor | None = None,
    input_indices: Tensor | None = None,
) -> LstmState:
    """Return the state after one step. On the CPU, the result has no gradient.

    Row i continues row `parent_indices[i]` of `state`, and adds row `input_indices[i]` of `inputs` to its gate
    pre-activations. Both indices default to i.
    """
    if not compiled.uses_compiled_kernels(inputs):
        state = state if parent_indices is None else state.select_rows(parent_indices)
        preactivations = recurrent(state.hidden) + (
            inputs if input_indices is None else inputs.index_select(0, input_indices)
        )
        preactivations = preactivations if state.bias is None else preactivations + state.bias
        return LstmState(*update_cell(preactivations, state.cell), state.bias)
    parent_rows = np.arange(len(state.cell)) if parent_indices is None else as_array(parent_indices)
    input_rows = np.arange(len(parent_rows)) if input_indices is None else as_array(input_indices)
    bias = (
        state.bias
        if parent_indices is None or state.bias is None
        else state.bias.index_select(0, parent_indices)
    )
    return LstmState(
        *_unroll_on_cpu(inputs, input_rows, state, recurrent, [slice(None)], parent_rows, parent_rows), bias
    )


def unroll_lstm(
    inputs: Tensor,
    input_indices: Indices | None,
    initial_state: LstmState,
    recurrent: Product,
    packing: Packing,
) -> LstmState:
    """Return the state at each node of `packing`.

    Node i adds row `input_indices[i]` of `inputs` to its gate pre-activations, or row i if `input_indices` is None.
    """
    if not compiled.uses_compiled_kernels(inputs):
        level_sizes, states = [level.stop - level.start for level in packing.levels], [initial_state]
        if input_indices is not None:
            inputs = inputs.index_select(0, to_device(input_indices, inputs.device))
        for level_inputs, parent_indices in zip(
            inputs.split(level_sizes),
            to_device(packing.parent_indices, inputs.device).split(level_sizes),
            strict=True,
        ):
            states.append(step_lstm(level_inputs, states[-1], recurrent, parent_indices))
        return LstmState(
            torch.cat([state.hidden for state in states[1:]]), torch.cat([state.cell for state in states[1:]])
        )
    input_indices = np.arange(len(inputs)) if input_indices is None else input_indices
    # The compiled kernels do not check bounds.
    for name, indices, row_count in (
        ("input_indices", input_indices, len(inputs)),
        ("packing.node_initial_states", packing.node_initial_states, len(initial_state.cell)),
    ):
        if indices.view(np.uint64).max() >= row_count:
            raise IndexError(
                f"`{name}` has values from {indices.min()} to {indices.max()}; expected 0 to {row_count - 1}."
            )
    tensors = inputs, recurrent.weight, *initial_state
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
        return LstmState(*_UnrollFunction.apply(*tensors, recurrent, packing, input_indices))
    schedule = packing.levels, packing.parent_indices, packing.node_initial_states
    return LstmState(*_unroll_on_cpu(inputs, input_indices, initial_state, recurrent, *schedule))


def _sum_by_index(rows: Tensor, indices: Indices, output_count: int) -> Tensor:
    """Return the `[output_count, K]` sums of `rows` grouped by `indices`, which is the gradient of a table lookup.

    Unlike `index_add_`, `embedding_bag` accumulates in fp32 and in a deterministic order.
    """
    order = np.argsort(indices, kind="stable")
    offsets = np.searchsorted(indices[order], np.arange(output_count))
    return functional.embedding_bag(torch.from_numpy(order), rows, torch.from_numpy(offsets), mode="sum")


class _UnrollFunction(torch.autograd.Function):
    """Backpropagation through time, which computes the weight gradient of all steps in one matrix product."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
        *state_tensors, recurrent, packing, input_indices = arguments
        initial_state = LstmState(*state_tensors)
        ctx.gates = torch.empty(len(input_indices), inputs.shape[1]).numpy()
        schedule = packing.levels, packing.parent_indices, packing.node_initial_states
        hidden, cell = _unroll_on_cpu(inputs, input_indices, initial_state, recurrent, *schedule, ctx.gates)
        ctx.recurrent, ctx.packing = recurrent, packing
        ctx.input_indices, ctx.input_count = input_indices, len(inputs)
        ctx.save_for_backward(initial_state.hidden, initial_state.cell, hidden, cell)
        ctx.set_materialize_grads(False)
        return hidden, cell

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        packing: Packing = ctx.packing
        initial_hidden, initial_cell, hidden, cell = ctx.saved_tensors
        initial_count, levels, cell_states = len(initial_cell), packing.levels, as_array(cell)
        # The rows of each gradient are the initial states, followed by the nodes.
        d_states = [cell.new_zeros(initial_count + len(cell), cell.shape[1]) for _ in d_outputs]
        for d_state, d_output in zip(d_states, d_outputs, strict=True):
            if d_output is not None:
                d_state[initial_count:] = d_output
        offsets = np.array([0, *(initial_count + level.start for level in levels)])
        d_hidden, d_cell = (np.split(d_state.numpy(), offsets[1:]) for d_state in d_states)
        d_preactivations = hidden.new_empty(ctx.gates.shape)
        d_preactivation_array = as_array(d_preactivations)
        for step, level in reversed(list(enumerate(levels))):
            parent_indices, d_h, d_c = packing.parent_indices[level], d_hidden[step + 1], d_cell[step + 1]
            previous_cells = cell_states[levels[step - 1]] if step else as_array(initial_cell)
            d_level = d_preactivation_array[level]
            arrays = ctx.gates[level], previous_cells, parent_indices, cell_states[level], d_h, d_c, d_level
            backpropagate_rows(_NANOSECONDS_PER_UNIT * d_h.size, *arrays)
            if step or any(ctx.needs_input_grad[2:4]):
                _scatter_add_rows(
                    ctx.recurrent.transposed.multiply_array(d_level), parent_indices, d_hidden[step]
                )
                _scatter_add_rows(d_c, parent_indices, d_cell[step])
        parent_rows = torch.from_numpy(packing.parent_indices + offsets[packing.node_steps])
        needs_inputs_grad, needs_weight_grad, _, _, needs_bias_grad = ctx.needs_input_grad[:5]
        return (
            _sum_by_index(d_preactivations, ctx.input_indices, ctx.input_count)
            if needs_inputs_grad
            else None,
            ctx.recurrent.compute_weight_gradient(
                d_preactivations, torch.cat([initial_hidden, hidden]).index_select(0, parent_rows)
            )
            if needs_weight_grad
            else None,
            *(d_state[:initial_count] for d_state in d_states),
            _sum_by_index(d_preactivations, packing.node_initial_states, initial_count)
            if needs_bias_grad
            else None,
            *[None] * 3,
        )
