"""A single LSTM layer, and a stacked LSTM over token ids."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor, nn

from ndg_rl.kernels.layers import Dense, Dropout, Layer, skip_dropout
from ndg_rl.kernels.packing import Indices, Packing, to_device
from ndg_rl.kernels.unrolling import LstmState, step_lstm, unroll_lstm


class Lstm(Layer):
    """A single LSTM layer."""

    def __init__(self, input_size: int, hidden_size: int, gain: float = 1.0) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.input = Dense(input_size, 4 * hidden_size, gain=gain)
        self.recurrent = Dense(hidden_size, 4 * hidden_size, use_bias=False, gain=0.6)
        assert self.input.bias is not None
        nn.init.ones_(self.input.bias[hidden_size : 2 * hidden_size])

    def initialize_chrono_biases(self, max_steps: int) -> None:
        """Initialize the gate biases for time constants of 1 to `max_steps` steps (Tallec & Ollivier 2018)."""
        assert self.input.bias is not None
        i, f, _, _ = self.input.bias.detach().chunk(4)
        i.copy_(-f.uniform_(1, max_steps).log_())

    def create_zero_state(self, row_count: int) -> LstmState:
        cell = self.input.weight.new_zeros(row_count, self.hidden_size)
        return LstmState(cell.to(self.dtype), cell)

    def forward(self, inputs: Tensor, initial_state: LstmState, packing: Packing) -> LstmState:
        """Return the state at each node of `packing`, given the nodes' `[N, K]` `inputs`."""
        return unroll_lstm(self.input(inputs), None, initial_state, self.recurrent.get_product(), packing)


StepFunction = Callable[[Tensor, Sequence[LstmState], Tensor | None], list[LstmState]]


class TokenLstm(Layer):
    """A stacked LSTM over token ids. The first layer's input projection is a table lookup."""

    def __init__(self, embedding: nn.Parameter, hidden_size: int, layer_count: int) -> None:
        super().__init__()
        self.embedding = embedding
        self.layers = nn.ModuleList(
            Lstm(hidden_size, hidden_size) if depth else Lstm(embedding.shape[1], hidden_size, gain=3)
            for depth in range(layer_count)
        )

    @property
    def lstm_layers(self) -> list[Lstm]:
        return list(self.layers._modules.values())  # type: ignore[arg-type]

    def get_gate_table(self) -> Tensor:
        """Return the first layer's input projection of every token embedding, with shape `[V, 4H]`."""
        projection = self.lstm_layers[0].input
        return projection.get_derived("gate_table", lambda: projection(self.embedding))

    def forward(
        self,
        tokens: Indices,
        initial_states: Sequence[LstmState],
        packing: Packing,
        dropout: Dropout = skip_dropout,
    ) -> Tensor:
        """Return the top layer's `[N, H]` hidden state at each node of `packing`, given the nodes' `[N]` `tokens`.

        Each distinct token is projected once, so all of its occurrences share one `dropout` mask.
        """
        first_layer, *upper_layers = self.lstm_layers
        if not self.is_frozen:
            unique_tokens, input_indices = np.unique(tokens, return_inverse=True)
            embeddings = self.embedding.index_select(0, to_device(unique_tokens, self.embedding.device))
            gate_table = first_layer.input(dropout(embeddings.to(self.dtype)))
        else:
            gate_table, input_indices = self.get_gate_table(), tokens
        hidden_states = unroll_lstm(
            gate_table, input_indices, initial_states[0], first_layer.recurrent.get_product(), packing
        ).hidden
        for layer, initial_state in zip(upper_layers, initial_states[1:], strict=True):
            hidden_states = layer(dropout(hidden_states), initial_state, packing).hidden
        return hidden_states

    def build_step_function(self) -> StepFunction:
        """Return a function that applies `step_lstm` to every layer for `[B]` tokens, using the current weights."""
        input_products = [layer.input.get_product() for layer in self.lstm_layers]
        recurrent_products = [layer.recurrent.get_product() for layer in self.lstm_layers]
        gate_table = self.get_gate_table() if self.is_frozen else None

        def step_layers(
            tokens: Tensor, states: Sequence[LstmState], parent_indices: Tensor | None
        ) -> list[LstmState]:
            next_states: list[LstmState] = []
            for state, input_product, recurrent in zip(
                states, input_products, recurrent_products, strict=True
            ):
                if next_states or gate_table is None:
                    inputs = input_product(next_states[-1].hidden if next_states else self.embedding[tokens])
                    input_indices = None
                else:
                    inputs, input_indices = gate_table, tokens
                next_states.append(step_lstm(inputs, state, recurrent, parent_indices, input_indices))
            return next_states

        return step_layers
