"""The complete network: the encoder, decoder, backward bridge and speaker embeddings, with tied token embeddings."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ndg_rl.kernels.layers import Dense, Dropout, Layer, skip_dropout
from ndg_rl.kernels.packing import Indices, to_device
from ndg_rl.models.config import ModelConfig
from ndg_rl.models.decoder import Bridge, Condition, Decoder
from ndg_rl.models.encoder import Context, Encoder
from ndg_rl.models.tokenizer import Tokens


class Observation(NamedTuple):
    """The inputs on which a speaker's next turn is conditioned."""

    state: Tensor
    """`[B, S]` in [-1, 1]: the concatenated vectors of the last utterance, the context and, if any, the speaker."""
    history: Tokens | None = None
    """`[B, window, T]`: the most recent turns, if the model has word attention."""
    brief: Tensor | None = None
    """`[B, H]` in [-1, 1]: the vector of the speaker's brief, if the task has briefs."""

    def select_rows(self, row_indices: slice | Indices) -> Observation:
        optional_fields = (None if field is None else field[row_indices] for field in self[1:])
        return Observation(self.state[row_indices], *optional_fields)  # type: ignore[arg-type]

    def deduplicate_rows(self) -> tuple[Observation, Indices | None]:
        """Return the unique rows and each original row's index among them.

        Return `(self, None)` if there is a `history`, or if more than 90% of the rows are unique.
        """
        if self.history is not None:
            return self, None
        features = self.state if self.brief is None else torch.cat([self.state, self.brief], dim=1)
        rows = features.float().contiguous().cpu().numpy()
        _, unique_indices, inverse_indices = np.unique(
            rows.view(f"V{rows.itemsize * rows.shape[1]}")[:, 0], return_index=True, return_inverse=True
        )
        if len(unique_indices) > 0.9 * len(rows):
            return self, None
        return self.select_rows(unique_indices), inverse_indices

    @staticmethod
    def concatenate(observations: list[Observation]) -> Observation:
        histories = [observation.history for observation in observations if observation.history is not None]
        brief_vectors = [observation.brief for observation in observations if observation.brief is not None]
        return Observation(
            torch.cat([observation.state for observation in observations]),
            np.concatenate(histories) if histories else None,
            torch.cat(brief_vectors) if brief_vectors else None,
        )


class Personas(Layer):
    """Speaker embeddings. Index 0 is the generic speaker, "anyone"."""

    def __init__(self, config: ModelConfig, speaker_count: int) -> None:
        super().__init__()
        persona_size = config.persona_size
        self.table = nn.Parameter(torch.randn(speaker_count, persona_size) * 0.05)
        self.pair = (
            Dense(2 * persona_size, persona_size, use_bias=False)
            if config.persona == "speaker-addressee"
            else None
        )

    def forward(self, speaker_ids: Indices) -> Tensor:
        """Return `[B, P]` tanh(v_i) or tanh(W1 v_i + W2 v_j), for the `[B, 2]` pairs (i, j) in `speaker_ids`."""
        vectors = self.table.index_select(0, to_device(speaker_ids.ravel(), self.table.device)).view(
            len(speaker_ids), 2, -1
        )
        return (vectors[:, 0] if self.pair is None else self.pair(vectors.flatten(1))).tanh().to(self.dtype)


class Network(Layer):
    frequency: Tensor
    """`[V]`: each token's log-probability under a unigram model of the training data."""
    rarity: Tensor
    """`[V]`: each token's inverse document frequency, with a turn as the document."""

    def __init__(self, config: ModelConfig, speaker_count: int = 1) -> None:
        super().__init__()
        self.config = config
        embedding = nn.Parameter(torch.randn(config.vocab_size, config.embedding_size) * 0.06)
        self.decoder = Decoder(config, embedding)
        self.encoder = Encoder(config, embedding)
        self.backward_bridge = Bridge(config, config.hidden_size)
        self.personas = None if config.persona == "none" else Personas(config, speaker_count)
        self.register_buffer("frequency", torch.full((config.vocab_size,), 1 / config.vocab_size).log())
        self.register_buffer("rarity", torch.ones(config.vocab_size))

    @property
    def device(self) -> torch.device:
        return self.decoder.device

    def build_observation(
        self, context: Context, speaker_ids: Indices, brief_vectors: Tensor | None = None
    ) -> Observation:
        """Return the next speaker's observation. `speaker_ids` holds `[B, 2]` speaker and addressee ids."""
        state_vectors = [context.vectors[:, -1], context.summary]
        if self.personas is not None:
            state_vectors.append(self.personas(speaker_ids))
        history = context.tokens[:, -(self.config.window or 0) :] if self.config.attends_to_words else None
        return Observation(torch.cat(state_vectors, dim=1), history, brief_vectors)

    def build_forward_condition(
        self, observation: Observation, decoder: Decoder | None = None, dropout: Dropout = skip_dropout
    ) -> Condition:
        """Return the condition for p(reply | history). `decoder` is the network's decoder or a copy of it."""
        memory = (
            None
            if observation.history is None
            else self.encoder.build_word_memory(observation.history, dropout)
        )
        decoder = decoder or self.decoder
        brief_offsets = (
            None if decoder.brief is None or observation.brief is None else decoder.brief(observation.brief)
        )
        return decoder.bridge(dropout(observation.state), memory, brief_offsets)

    def get_language_model_condition(self) -> Condition:
        """Return the single-row condition for the unconditional model p(utterance)."""
        return self.get_derived(
            "language_model", lambda: self.decoder.bridge(self.frequency.new_zeros(1, self.config.state_size))
        )

    def build_backward_condition(self, reply_vectors: Tensor) -> Condition:
        """Return the condition for p(message | reply), given `[B, H]` `reply_vectors`."""
        return self.backward_bridge(reply_vectors)
