"""The hierarchical encoder: a vector for each utterance, and a context vector over those vectors.

Every dialogue starts with an empty utterance, which also pads a window that extends before the first turn.
The first turn therefore needs no special case, and the attention memory is never empty.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ndg_rl.kernels.layers import Dense, Dropout, Layer, skip_dropout
from ndg_rl.kernels.lstm import Lstm, TokenLstm
from ndg_rl.kernels.packing import Indices, Packing, to_device
from ndg_rl.kernels.unrolling import LstmState, step_lstm
from ndg_rl.models.config import ModelConfig
from ndg_rl.models.tokenizer import Tokens, compute_lengths, compute_token_mask


class Context(NamedTuple):
    """The encoder's state for `B` dialogues. `K` is the window size, and at least 2."""

    tokens: Tokens
    """`[B, K, T]`: the last `K` utterances, oldest first."""
    vectors: Tensor
    """`[B, K, H]`: the vectors of those utterances."""
    summary: Tensor
    """`[B, H]`: the context LSTM's hidden state, or the memory network's output."""
    cell: Tensor
    """`[B, H]`: the context LSTM's cell state. It is `[B, 0]` with a window, which is re-encoded at each turn."""

    def select_rows(self, row_indices: Indices) -> Context:
        device_indices = to_device(row_indices, self.summary.device)
        return Context(
            self.tokens[row_indices], *(tensor.index_select(0, device_indices) for tensor in self[1:])
        )

    @staticmethod
    def concatenate(contexts: list[Context]) -> Context:
        tokens, *tensors = zip(*contexts, strict=True)
        return Context(np.concatenate(tokens), *map(torch.cat, tensors))


class WordMemory(NamedTuple):
    """The decoder's attention memory over the `M` tokens of the history."""

    values: Tensor
    """`[B, M, E]`: the attention keys and values."""
    prior: Tensor
    """`[B, M]`: the bias that is added to the attention scores; −inf on padding."""
    positions: Indices
    """`[B, M]`: each token's position in the flattened `[window, T]` history."""


class Encoder(Layer):
    def __init__(self, config: ModelConfig, embedding: nn.Parameter) -> None:
        super().__init__()
        self.config = config
        hidden_size = config.hidden_size
        self.retained_turn_count = max(config.window or 0, 2)
        self.utterance = TokenLstm(embedding, hidden_size, config.layers)
        for layer in self.utterance.lstm_layers:
            layer.initialize_chrono_biases(max_steps=20)
        if config.attends_to_sentences:
            self.query = Dense(hidden_size, hidden_size, gain=0.5)
            self.sentence_recency = nn.Parameter(torch.zeros(config.window or 0))
        else:
            self.dialogue = Lstm(hidden_size, hidden_size)
        if config.attends_to_words:
            self.word = Dense(hidden_size, config.embedding_size, gain=0.3)
            self.word_recency = nn.Parameter(torch.zeros(config.window or 0))

    @property
    def device(self) -> torch.device:
        return self.utterance.embedding.device

    def _compute_states(
        self, tokens: Tokens, dropout: Dropout, share_prefixes: bool
    ) -> tuple[Tensor, Indices, Packing]:
        lengths = compute_lengths(tokens)
        packing = Packing.from_lengths(lengths, np.zeros_like(lengths), tokens if share_prefixes else None)
        node_tokens = tokens[packing.node_rows, packing.node_steps]
        initial_states = [layer.create_zero_state(1) for layer in self.utterance.lstm_layers]
        return self.utterance(node_tokens, initial_states, packing, dropout), node_tokens, packing

    def encode_utterances(
        self, tokens: Tokens, dropout: Dropout = skip_dropout, share_prefixes: bool = False
    ) -> Tensor:
        """Return the `[B, H]` final hidden states of `[B, T]` `tokens`.

        `share_prefixes` computes common prefixes once, which is faster if many rows have them.
        """
        states, _, packing = self._compute_states(tokens, dropout, share_prefixes)
        return states.index_select(0, to_device(packing.last_nodes, self.device))

    def encode_mean_pooled(self, tokens: Tokens) -> Tensor:
        """Return the `[B, H]` mean hidden states of `tokens`.

        Unlike the final state, the mean retains the beginning of a long text.
        """
        states, _, packing = self._compute_states(tokens, skip_dropout, share_prefixes=True)
        node_indices = to_device(packing.node_indices[packing.slot_rows, packing.slot_steps], self.device)
        state_sums = states.new_zeros(len(tokens), states.shape[1], dtype=torch.float32).index_add(
            0, to_device(packing.slot_rows, self.device), states.float().index_select(0, node_indices)
        )
        return (state_sums / to_device(compute_lengths(tokens), self.device)[:, None]).to(self.dtype)

    def encode_dialogues(
        self, tokens: Tokens, row_counts: Indices, last_indices: Indices, dropout: Dropout = skip_dropout
    ) -> Context:
        """Return the contexts that end with the utterances at `last_indices` of `tokens`.

        `tokens` holds concatenated dialogues. Dialogue `i` has `row_counts[i]` rows, of which the first is empty.
        """
        vectors = self.encode_utterances(tokens, dropout, share_prefixes=dropout is skip_dropout)
        first_indices = np.cumsum(row_counts) - row_counts
        dialogue_indices = np.repeat(np.arange(len(row_counts)), row_counts)[last_indices]
        recent_indices = np.maximum(
            last_indices[:, None] + np.arange(1 - self.retained_turn_count, 1),
            first_indices[dialogue_indices, None],
        )
        recent_vectors = vectors.index_select(0, to_device(recent_indices.ravel(), self.device)).view(
            len(last_indices), self.retained_turn_count, -1
        )
        if self.config.window:
            return self._encode_window(tokens[recent_indices], recent_vectors, dropout)
        # All dialogues share their first step, whose input is the empty utterance.
        prefix_keys = (
            np.outer(np.arange(len(row_counts)), np.arange(row_counts.max()) > 0)
            if dropout is skip_dropout
            else None
        )
        packing = Packing.from_lengths(row_counts, np.zeros_like(row_counts), prefix_keys)
        inputs = vectors.index_select(
            0, to_device(first_indices[packing.node_rows] + packing.node_steps, self.device)
        )
        node_indices = to_device(
            packing.node_indices[dialogue_indices, last_indices - first_indices[dialogue_indices]],
            self.device,
        )
        states = self.dialogue(dropout(inputs), self.dialogue.create_zero_state(1), packing)
        hidden, cell, _ = states.select_rows(node_indices)
        return Context(tokens[recent_indices], recent_vectors, hidden, cell)

    def extend_context(self, context: Context, tokens: Tokens) -> Context:
        """Return `context` with the `[B, T]` utterances `tokens` appended, at a cost independent of its length."""
        vectors = self.encode_utterances(tokens, share_prefixes=True)
        recent_tokens = np.concatenate([context.tokens[:, 1:], tokens[:, None]], axis=1)
        recent_vectors = torch.cat([context.vectors[:, 1:], vectors[:, None]], dim=1)
        if self.config.window:
            return self._encode_window(recent_tokens, recent_vectors, skip_dropout)
        state = LstmState(context.summary, context.cell)
        next_state = step_lstm(self.dialogue.input(vectors), state, self.dialogue.recurrent.get_product())
        return Context(recent_tokens, recent_vectors, next_state.hidden, next_state.cell)

    def _encode_window(self, tokens: Tokens, recent_vectors: Tensor, dropout: Dropout) -> Context:
        row_count, window_size = len(recent_vectors), self.config.window or 0
        sentence_vectors = recent_vectors[:, -window_size:]
        if self.config.attends_to_sentences:
            weights = self.compute_sentence_log_weights(sentence_vectors).exp()
            summary = (weights[:, :, None] * sentence_vectors).sum(1).clamp(-1, 1).to(self.dtype)
        else:
            packing = Packing.from_lengths(np.full(row_count, window_size), np.zeros(row_count, np.int64))
            inputs = dropout(sentence_vectors.transpose(0, 1).reshape(row_count * window_size, -1))
            summary = self.dialogue(inputs, self.dialogue.create_zero_state(1), packing).hidden[-row_count:]
        return Context(tokens, recent_vectors, summary, summary[:, :0])

    def compute_sentence_log_weights(self, sentence_vectors: Tensor) -> Tensor:
        """Return `[B, window]` log softmax(u·c_i) over the `[B, window, H]` `sentence_vectors` c_i.

        The query u is a projection of the last vector.
        """
        scores = (sentence_vectors.float() * self.query(sentence_vectors[:, -1])[:, None]).sum(-1)
        return (scores + self.sentence_recency).log_softmax(-1)

    def build_word_memory(self, history: Tokens, dropout: Dropout = skip_dropout) -> WordMemory:
        """Encode a `[B, window, T]` `history`. With sentence attention, a token's prior is its sentence's weight."""
        row_count, window_size, max_tokens = history.shape
        states, node_tokens, packing = self._compute_states(
            history.reshape(-1, max_tokens), dropout, share_prefixes=True
        )
        embeddings = self.utterance.embedding.index_select(0, to_device(node_tokens, self.device))
        values = self.word(dropout(states)) + embeddings.to(self.dtype)
        token_mask = compute_token_mask(history).reshape(row_count, -1)
        positions = np.argsort(~token_mask, axis=1, kind="stable")[
            :, : -(-token_mask.sum(1).max() // 16) * 16
        ]
        memory_mask = np.take_along_axis(token_mask, positions, 1)
        turn_indices, step_indices = np.divmod(positions * memory_mask, max_tokens)
        node_indices = packing.node_indices[
            np.arange(row_count)[:, None] * window_size + turn_indices, step_indices
        ]
        turn_prior = self.word_recency.expand(row_count, -1)
        if self.config.attends_to_sentences:
            sentence_vectors = states.index_select(0, to_device(packing.last_nodes, self.device))
            turn_prior = turn_prior + self.compute_sentence_log_weights(
                sentence_vectors.view(row_count, window_size, -1)
            )
        prior = turn_prior.gather(1, to_device(turn_indices, self.device))
        return WordMemory(
            values.index_select(0, to_device(node_indices.ravel(), self.device)).view(
                *node_indices.shape, -1
            ),
            prior.masked_fill(to_device(~memory_mask, self.device), -torch.inf),
            positions,
        )
