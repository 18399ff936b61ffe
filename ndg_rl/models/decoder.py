"""The decoder: one LSTM that acts as the forward, backward or language model, depending on its condition."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ndg_rl.kernels import compiled, one_row
from ndg_rl.kernels.compiled import as_array
from ndg_rl.kernels.layers import Dense, Dropout, Layer, skip_dropout
from ndg_rl.kernels.lstm import TokenLstm
from ndg_rl.kernels.packing import Indices, Packing, to_device
from ndg_rl.kernels.shortlist import Shortlist
from ndg_rl.kernels.softmax import Head
from ndg_rl.kernels.unrolling import LstmState
from ndg_rl.models.config import ModelConfig
from ndg_rl.models.encoder import WordMemory
from ndg_rl.models.tokenizer import END_TOKEN_ID, Tokens, compute_lengths

_BRIEF_STD = 0.25
"""The standard deviation of whitened brief vectors. It approximates that of the encoder's states."""
_RELATIVE_VARIANCE_EPSILON = 1e-3
"""The fraction of the largest variance that is added to all, so that whitening does not amplify rounding errors."""


class Condition(NamedTuple):
    """The decoder's conditioning inputs and recurrent state for a batch of `B` rows."""

    carries: Sequence[LstmState]
    """The LSTM state of each layer."""
    features: Tensor
    """`[B, E]`: the bias that is added to the output features at every step."""
    memory: WordMemory | None = None
    """The attention memory. A row whose memory index is out of range gets a zero attention output."""
    memory_indices: Tensor | None = None
    """`[B]`: each row's index into `memory`. None means that row `i` uses index `i`."""
    is_rotated: bool = False
    """Whether `features` are in the basis of a `QuantizedDecoder`."""

    def select_rows(self, row_indices: Tensor) -> Condition:
        """Return the rows at `row_indices`, in that order. Indices may repeat."""
        return self._replace_carries([carry.select_rows(row_indices) for carry in self.carries], row_indices)

    def _replace_carries(self, carries: Sequence[LstmState], row_indices: Tensor | None) -> Condition:
        """Return a condition with `carries` and the conditioning inputs at `row_indices`, or all if None."""
        if row_indices is None:
            return Condition(carries, self.features, self.memory, self.memory_indices, self.is_rotated)
        memory_indices = (
            None
            if self.memory is None
            else row_indices
            if self.memory_indices is None
            else self.memory_indices[row_indices]
        )
        return Condition(
            carries, self.features.index_select(0, row_indices), self.memory, memory_indices, self.is_rotated
        )

    @staticmethod
    def concatenate(conditions: Sequence[Condition]) -> Condition:
        """Concatenate initial `conditions` along the batch axis. Only the first may have a memory."""
        layers = zip(*(condition.carries for condition in conditions), strict=True)
        carries = [
            LstmState(*(None if field[0] is None else torch.cat(field) for field in zip(*layer, strict=True)))  # type: ignore[arg-type]
            for layer in layers
        ]
        features = torch.cat([condition.features for condition in conditions])
        return Condition(carries, features, conditions[0].memory)


StepFunction = Callable[[Tensor, Condition, Tensor | None], tuple[Tensor, Condition]]
"""Maps `[B]` input tokens and a state to the `[B, V']` next-token logits and the new state.

The first input is `END_TOKEN_ID`. The last argument holds each token's parent row in the state; None means that
token `i` continues row `i`.
"""

Featurizer = Callable[[Tensor, Tensor, WordMemory | None, Tensor | None], Tensor]
"""Maps `[B, H]` hidden states, an output bias, a memory and memory indices to the head's `[B, E]` input."""


class Bridge(Layer):
    """Projects a vector to a `Condition`: the initial state, and per-step biases of the gates and the output."""

    def __init__(self, config: ModelConfig, input_size: int, persona_size: int = 0) -> None:
        super().__init__()
        self.persona_size, self.layer_count = persona_size, config.layers
        self.start = Dense(input_size, config.hidden_size)
        self.gates = Dense(config.hidden_size + persona_size, 4 * config.hidden_size, use_bias=False)
        self.features = Dense(input_size, config.embedding_size, use_bias=False, gain=0.3)

    def forward(
        self, inputs: Tensor, memory: WordMemory | None = None, brief_offsets: Sequence[Tensor] | None = None
    ) -> Condition:
        """Return the condition for `[B, input_size]` `inputs`.

        The three `brief_offsets` are added to the initial cell state, the gate bias and the output bias.
        """
        inputs = inputs.to(self.dtype)
        cell, features = self.start(inputs).float(), self.features(inputs)
        if brief_offsets is not None:
            cell, features = cell + brief_offsets[0], features + brief_offsets[2]
        hidden = (2 * cell.sigmoid() - 1).to(self.dtype)
        bias = self.gates(torch.cat([hidden, inputs[:, inputs.shape[1] - self.persona_size :]], dim=1))
        bias = bias if brief_offsets is None else bias + brief_offsets[1]
        carries = [
            LstmState(hidden, cell, None if layer_index else bias) for layer_index in range(self.layer_count)
        ]
        return Condition(carries, features, memory)


class BriefBridge(Layer):
    """Projects a brief's vector to `Bridge` offsets. It is zero-initialized, so it has no effect until trained."""

    centre: Tensor
    whitening: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.output_sizes = [config.hidden_size, 4 * config.hidden_size, config.embedding_size]
        with torch.random.fork_rng(devices=[]):
            self.dense = Dense(config.hidden_size, sum(self.output_sizes), use_bias=False, gain=0)
        self.register_buffer("centre", torch.zeros(config.hidden_size))
        self.register_buffer("whitening", torch.eye(config.hidden_size))

    def fit_whitening(self, brief_vectors: Tensor) -> None:
        """Fit ZCA whitening to `[N, H]` representative `brief_vectors`, equalizing variance in all directions.

        Briefs share most of their words, so the signal to learn lies in small differences between their vectors.
        """
        self.centre.copy_(brief_vectors.float().mean(0))
        centered_vectors = (brief_vectors - self.centre).double()
        variances, eigenvectors = torch.linalg.eigh(
            centered_vectors.T @ centered_vectors / len(brief_vectors)
        )
        if variances[-1] > 1e-8:
            inverse_stds = (variances + _RELATIVE_VARIANCE_EPSILON * variances[-1]).rsqrt()
            whitening = eigenvectors * inverse_stds @ eigenvectors.T
            self.whitening.copy_(
                whitening * _BRIEF_STD / (centered_vectors @ whitening).square().mean().sqrt()
            )

    def forward(self, brief_vectors: Tensor) -> Sequence[Tensor]:
        return self.dense((brief_vectors - self.centre) @ self.whitening).split(self.output_sizes, dim=1)


def compute_attention(
    queries: Tensor, memory: WordMemory, memory_indices: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the `[B, E]` outputs and `[B, M]` weights of Luong attention for `[B, E]` `queries`.

    Query `i` attends to row `memory_indices[i]` of `memory`, or to row `i` if `memory_indices` is None.
    """
    group_count = len(memory.values)
    if memory_indices is None and len(queries) == group_count:
        weights = (queries[:, None] @ memory.values.mT + memory.prior[:, None]).softmax(-1)
        return (weights.to(queries.dtype) @ memory.values)[:, 0], weights[:, 0]
    if memory_indices is None:
        memory_indices = torch.arange(len(queries), device=queries.device)
    # Queries with the same memory index are grouped into one matrix, so that `memory` is not copied.
    query_indices = torch.nonzero(memory_indices < group_count)[:, 0]
    query_indices = query_indices[memory_indices[query_indices].argsort(stable=True)]
    query_counts = torch.bincount(memory_indices[query_indices], minlength=group_count)
    group_size = 1 << (max(int(query_counts.max()), 1) - 1).bit_length()
    flat_indices = memory_indices[query_indices] * group_size + torch.arange(
        len(query_indices), device=query_indices.device
    )
    flat_indices -= (query_counts.cumsum(0) - query_counts)[memory_indices[query_indices]]
    grouped_queries = (
        queries.new_zeros(group_count * group_size, queries.shape[1])
        .index_copy(0, flat_indices, queries[query_indices])
        .view(group_count, group_size, -1)
    )
    weights = (grouped_queries @ memory.values.mT + memory.prior[:, None]).softmax(-1)
    outputs, weights = (
        tensor.new_zeros(len(queries), tensor.shape[2]).index_copy(
            0, query_indices, tensor.flatten(0, 1)[flat_indices]
        )
        for tensor in (weights.to(queries.dtype) @ memory.values, weights)
    )
    return outputs, weights


class DecoderStates(NamedTuple):
    """The result of a teacher-forced pass, with one entry for each of the `N` nodes of `packing`."""

    packing: Packing
    states: Tensor
    """`[N, H]`: the hidden states."""
    condition_indices: Tensor
    """`[N]`: the row of the condition from which each node descends."""

    def get_memory_indices(self, condition: Condition) -> Tensor:
        if condition.memory_indices is None:
            return self.condition_indices
        return condition.memory_indices[self.condition_indices]


class Decoder(Layer):
    def __init__(self, config: ModelConfig, embedding: nn.Parameter) -> None:
        super().__init__()
        self.config = config
        embedding_size = config.embedding_size
        self.bridge = Bridge(config, config.state_size, config.persona_width)
        self.lstm = TokenLstm(embedding, config.hidden_size, config.layers)
        self.output = Dense(config.hidden_size, embedding_size)
        self.gain = nn.Parameter(torch.full((embedding_size,), 16 / embedding_size**0.5))
        self.head = Head(embedding)
        if config.attends_to_words:
            self.query = Dense(config.hidden_size, embedding_size)
            self.attended = Dense(embedding_size, embedding_size, use_bias=False)
            # Embeddings are tied, so with identity initialization attention to a token raises that token's logit.
            nn.init.eye_(self.attended.weight)
        self.brief = BriefBridge(config) if config.briefs else None

    @property
    def device(self) -> torch.device:
        return self.gain.device

    def _convert_condition(self, condition: Condition) -> Condition:
        """Return `condition` with its `features` in this decoder's basis."""
        return condition

    def _create_featurizer(self) -> Featurizer:
        project_output, layer_norm_weight = self.output.get_product(), self.gain.to(self.dtype)
        if self.config.attends_to_words:
            project_query, project_attention = self.query.get_product(), self.attended.get_product()

        def compute_features(
            states: Tensor, bias: Tensor, memory: WordMemory | None, memory_indices: Tensor | None
        ) -> Tensor:
            features = project_output(states) + bias
            if memory is not None:
                features = features + project_attention(
                    compute_attention(project_query(states), memory, memory_indices)[0]
                )
            return functional.layer_norm(features, layer_norm_weight.shape, layer_norm_weight)

        return compute_features

    def create_step_function(self) -> StepFunction:
        """Return the step function for sampling and search. It uses the current weights and has no gradient."""
        step_lstm, compute_features = self.lstm.build_step_function(), self._create_featurizer()
        compute_logits = self.head.get_product()

        def step_decoder(
            tokens: Tensor, state: Condition, parent_indices: Tensor | None
        ) -> tuple[Tensor, Condition]:
            state = self._convert_condition(state)
            state = state._replace_carries(step_lstm(tokens, state.carries, parent_indices), parent_indices)
            hidden = state.carries[-1].hidden
            return compute_logits(
                compute_features(hidden, state.features, state.memory, state.memory_indices)
            ), state

        return step_decoder

    def supports_single_row_kernel(self, condition: Condition) -> bool:
        """Return whether `one_row.sample_sequence` can replace the step function for `condition`."""
        is_supported = self.is_frozen and self.config.layers == 1 and condition.memory is None
        return (
            is_supported
            and len(condition.features) == 1
            and compiled.uses_compiled_kernels(condition.features)
        )

    def get_single_row_inputs(self, condition: Condition) -> tuple[one_row.LstmArrays, one_row.OutputArrays]:
        """Return the weights and the state of `condition` as the arrays that `one_row.sample_sequence` takes."""
        recurrent_arrays, dense_arrays, head_arrays = (
            layer.get_product().arrays
            for layer in (self.lstm.lstm_layers[0].recurrent, self.output, self.head)
        )
        gate_table, layer_norm_weight = self.get_derived(
            "arrays", lambda: (as_array(self.lstm.get_gate_table()), as_array(self.gain.to(self.dtype)))
        )
        state = (as_array(tensor)[0] for tensor in condition.carries[0] if tensor is not None)
        return one_row.LstmArrays(gate_table, recurrent_arrays, *state), one_row.OutputArrays(
            dense_arrays,
            as_array(self._convert_condition(condition).features)[0],
            layer_norm_weight,
            head_arrays,
        )

    def compute_states(
        self,
        condition: Condition,
        tokens: Tokens,
        condition_indices: Indices | None = None,
        dropout: Dropout = skip_dropout,
    ) -> DecoderStates:
        """Run the LSTM on `[B, T]` `tokens` with teacher forcing.

        Row `i` uses row `condition_indices[i]` of `condition`, or row `i` if `condition_indices` is None. With
        `condition_indices`, a prefix that several rows share under the same condition is computed once.
        """
        inputs = np.roll(tokens, 1, axis=1)
        inputs[:, 0] = END_TOKEN_ID
        prefix_keys = None if condition_indices is None else inputs
        condition_indices = np.arange(len(tokens)) if condition_indices is None else condition_indices
        packing = Packing.from_lengths(compute_lengths(tokens), condition_indices, prefix_keys)
        node_tokens = inputs[packing.node_rows, packing.node_steps]
        states = dropout(self.lstm(node_tokens, condition.carries, packing, dropout))
        return DecoderStates(packing, states, to_device(packing.node_initial_states, self.device))

    def _compute_features(self, condition: Condition, outputs: DecoderStates) -> Tensor:
        condition = self._convert_condition(condition)
        bias = condition.features.float() if condition.features.requires_grad else condition.features
        bias = bias.index_select(0, outputs.condition_indices).to(self.dtype)
        return self._create_featurizer()(
            outputs.states, bias, condition.memory, outputs.get_memory_indices(condition)
        )

    def compute_log_probs(
        self,
        condition: Condition,
        tokens: Tokens,
        condition_indices: Indices | None = None,
        temperature: float = 1.0,
        dropout: Dropout = skip_dropout,
    ) -> Tensor:
        """Return the `[B, T]` log-probabilities of `tokens`, including the end token, with 0 on padding.

        See `compute_states` for `condition_indices`.
        """
        outputs = self.compute_states(condition, tokens, condition_indices, dropout)
        row_indices, step_indices = outputs.packing.slot_rows, outputs.packing.slot_steps
        features = self._compute_features(condition, outputs)
        log_probs = self.head(
            features,
            outputs.packing.node_indices[row_indices, step_indices],
            tokens[row_indices, step_indices],
            temperature,
        )
        return _unpack_values(log_probs, outputs.packing, tokens)

    def compute_upper_bounds(
        self, condition: Condition, tokens: Tokens, candidate_token_ids: Indices
    ) -> Tensor:
        """Return `[B, T]` upper bounds of `compute_log_probs`, normalizing against `candidate_token_ids` only.

        See `Head.compute_upper_bounds`.
        """
        outputs = self.compute_states(condition, tokens)
        targets = tokens[outputs.packing.slot_rows, outputs.packing.slot_steps]
        features = self._compute_features(condition, outputs)
        upper_bounds = self.head.compute_upper_bounds(features, targets, candidate_token_ids)
        return _unpack_values(upper_bounds, outputs.packing, tokens)

    def compute_shortlist_log_probs(
        self, condition: Condition, tokens: Tokens, shortlist: Shortlist, dropout: Dropout
    ) -> Tensor:
        """Return `compute_log_probs` with the softmax over `shortlist` instead of the full vocabulary."""
        outputs = self.compute_states(condition, tokens, dropout=dropout)
        targets = tokens[outputs.packing.slot_rows, outputs.packing.slot_steps]
        features = self._compute_features(condition, outputs)
        log_probs = self.head.compute_shortlist_log_probs(shortlist, features, targets)
        return _unpack_values(log_probs, outputs.packing, tokens)

    def compute_entropies(self, condition: Condition, tokens: Tokens, temperature: float = 1.0) -> Tensor:
        """Return the `[B, T]` entropies at the positions of `tokens`, including the end token, with 0 on padding."""
        outputs = self.compute_states(condition, tokens)
        entropies = self.head.compute_entropy(self._compute_features(condition, outputs), temperature)
        return _unpack_values(entropies, outputs.packing, tokens)

    def compute_word_attention(self, condition: Condition, tokens: Tokens) -> Tensor:
        """Return the `[B, T, M]` attention weights over `condition.memory` for `tokens`, with 0 on padding."""
        assert condition.memory is not None
        outputs = self.compute_states(condition, tokens)
        _, weights = compute_attention(
            self.query(outputs.states), condition.memory, outputs.get_memory_indices(condition)
        )
        return _unpack_values(weights, outputs.packing, tokens)


def _unpack_values(values: Tensor, packing: Packing, tokens: Tokens) -> Tensor:
    """Scatter `values`, one for each non-padding position of `tokens`, into a zero-padded `[B, T, ...]` tensor."""
    flat_indices = to_device(packing.slot_rows * tokens.shape[1] + packing.slot_steps, values.device)
    flat_values = values.new_zeros(tokens.size, *values.shape[1:]).index_copy(0, flat_indices, values)
    return flat_values.view(*tokens.shape, *values.shape[1:])
