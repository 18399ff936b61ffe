"""The LSTM cell and its gradient. With σ the logistic function and the gates in the order of `nn.LSTM`:

    i, f, g, o = σ, σ, tanh, σ of the four chunks of (W x + U h + b)
    c' = f c + i g
    h' = o tanh(c')

The pre-activation of g and the cell state c are stored multiplied by 2. Since tanh(x) = 2σ(2x) − 1, one sigmoid loop
then computes all four gates.
"""

from typing import Any

import numpy as np
from numba import prange
from torch import Tensor

from ndg_rl.kernels.compiled import Array, ParallelKernel, compile_inline, exp, load_float, store_float

_HALF, _ONE, _TWO, _FOUR, _MAX_EXPONENT = np.array([0.5, 1, 2, 4, 60], np.float32)


def update_cell(preactivations: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """Return h' and c', given the `[B, 4H]` gate `preactivations` and the `[B, H]` previous `cell` state."""
    i, f, g, o = preactivations.float().sigmoid().chunk(4, 1)
    cell = f * cell + i * (4 * g - 2)
    return (o * (cell / 2).tanh()).to(preactivations.dtype), cell


@compile_inline
def _compute_sigmoid(x: Any) -> Any:
    return _ONE / (_ONE + exp(_MAX_EXPONENT if x < -_MAX_EXPONENT else -x))


@compile_inline
def _split_gates(gates: Array) -> tuple[Array, Array, Array, Array]:
    size = len(gates) // 4
    return gates[:size], gates[size : 2 * size], gates[2 * size : 3 * size], gates[3 * size :]


@compile_inline
def update_row(
    recurrent_term: Array, input_term: Array, bias: Array, previous_cell: Array, outputs: tuple[Array, ...]
) -> None:
    """Apply `update_cell` to one row, and write the gates, h' and c' to the three arrays of `outputs`."""
    gates, hidden, cell = outputs
    for k in range(len(gates)):
        gates[k] = _compute_sigmoid(
            load_float(recurrent_term, k) + load_float(input_term, k) + load_float(bias, k)
        )
    i, f, g, o = _split_gates(gates)
    for k in range(len(cell)):
        cell[k] = f[k] * previous_cell[k] + i[k] * (_FOUR * g[k] - _TWO)
    for k in range(len(cell)):
        store_float(hidden, k, o[k] * (_TWO * _compute_sigmoid(cell[k]) - _ONE))


@ParallelKernel
def update_rows(
    recurrent_terms: Array,
    recurrent_indices: Array,
    input_terms: Array,
    input_indices: Array,
    biases: Array,
    bias_indices: Array,
    previous_cells: Array,
    parent_indices: Array,
    gates: Array,
    hidden: Array,
    cell: Array,
) -> None:
    """Apply `update_cell` on the CPU, and write the results to `gates`, `hidden` and `cell`.

    The other arguments are pairs of a table and the row of that table that each output row reads. The first three
    tables sum to the pre-activations. If `gates` has zero rows, the gate activations are discarded.
    """
    for n in prange(len(cell)):
        row_gates = gates[n] if len(gates) else np.empty(gates.shape[1], np.float32)
        outputs = row_gates, hidden[n], cell[n]
        update_row(
            recurrent_terms[recurrent_indices[n]],
            input_terms[input_indices[n]],
            biases[bias_indices[n]],
            previous_cells[parent_indices[n]],
            outputs,
        )


@compile_inline
def _backpropagate_row(
    gates: Array, previous_cell: Array, cell: Array, d_h: Array, d_c: Array, d_preactivations: Array
) -> None:
    i, f, g, o = _split_gates(gates)
    d_i, d_f, d_g, d_o = _split_gates(d_preactivations)
    for k in range(len(cell)):
        tanh_cell = _TWO * _compute_sigmoid(cell[k]) - _ONE
        d_c[k] += d_h[k] * o[k] * _HALF * (_ONE - tanh_cell * tanh_cell)
        store_float(d_o, k, d_h[k] * tanh_cell * o[k] * (_ONE - o[k]))
    for k in range(len(cell)):
        store_float(d_i, k, d_c[k] * (_FOUR * g[k] - _TWO) * i[k] * (_ONE - i[k]))
        store_float(d_g, k, d_c[k] * _FOUR * i[k] * g[k] * (_ONE - g[k]))
    for k in range(len(cell)):
        store_float(d_f, k, d_c[k] * previous_cell[k] * f[k] * (_ONE - f[k]))
        d_c[k] *= f[k]


@ParallelKernel
def backpropagate_rows(
    gates: Array,
    previous_cells: Array,
    parent_indices: Array,
    cell: Array,
    d_hidden: Array,
    d_cell: Array,
    d_preactivations: Array,
) -> None:
    """Compute `d_preactivations` from `d_hidden` and `d_cell`, the gradients of h' and c'.

    `d_cell` is overwritten with the gradient of the previous cell state.
    """
    for n in prange(len(cell)):
        _backpropagate_row(
            gates[n], previous_cells[parent_indices[n]], cell[n], d_hidden[n], d_cell[n], d_preactivations[n]
        )
