"""The reward model's network: a BERT encoder that reads each turn alone, and a head that compares the turns."""

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ndg_rl.kernels.compiled import Array, as_array
from ndg_rl.kernels.layers import Dense, Dropout, Layer, skip_dropout
from ndg_rl.kernels.packing import Indices
from ndg_rl.kernels.products import Product
from ndg_rl.kernels.transformer import add_and_normalize, apply_gelu, attend_within_texts

HISTORY_TURN_COUNT = 2
REFERENCE_HISTORY_COUNT = 1024
WIDTH = 384

_VOCAB_SIZE, _POSITION_COUNT, _LAYER_COUNT, _HEAD_COUNT = 30_522, 512, 6, 12
_NORM_EPSILON = 1e-12
_SYNTAX_LAYER_COUNT = 4
"""The depth whose token states best separate real text from sampled text. Later layers encode mostly the topic."""
_MLP_WIDTH, _HEAD_WIDTH = 768, 256
_PRODUCT_SCALE, _MATCH_SCALE = 8.0, 0.5
_THRESHOLD_RANK, _RELEVANCE_SLOPE = 20, 6.0

_BERT_NAMES = {
    "token_embedding": ["embeddings.word_embeddings"],
    "position_embedding": ["embeddings.position_embeddings"],
    "embedding_norm": ["embeddings.LayerNorm"],
    "query": ["attention.self.query"],
    "key_value": ["attention.self.key", "attention.self.value"],
    "output": ["attention.output.dense"],
    "attention_norm": ["attention.output.LayerNorm"],
    "expand": ["intermediate.dense"],
    "contract": ["output.dense"],
    "feed_forward_norm": ["output.LayerNorm"],
}
"""For each pretrained module, the modules of a BERT checkpoint whose weights it concatenates."""


class ResidualNorm(nn.LayerNorm, Layer):
    """The layer normalization that follows a residual connection."""

    def normalize_sum(self, states: Array, updates: Array) -> None:
        """Replace the `[N, D]` `states` with the normalized `states + updates`."""
        gain, bias = self.get_derived("arrays", lambda: (as_array(self.weight), as_array(self.bias)))
        add_and_normalize(states, updates, gain, bias, self.eps)


class EncoderLayer(Layer):
    """A post-norm transformer layer."""

    def __init__(self) -> None:
        super().__init__()
        self.query, self.output = Dense(WIDTH, WIDTH), Dense(WIDTH, WIDTH)
        self.key_value = Dense(WIDTH, 2 * WIDTH)
        self.expand, self.contract = Dense(WIDTH, 4 * WIDTH), Dense(4 * WIDTH, WIDTH)
        self.attention_norm = ResidualNorm(WIDTH, _NORM_EPSILON)
        self.feed_forward_norm = ResidualNorm(WIDTH, _NORM_EPSILON)

    def forward(self, states: Tensor, token_mask: Tensor) -> Tensor:
        """Return the next `[B × T, D]` states. `token_mask` is `[B, T]`, and false on padding."""
        queries, keys, values = (
            rows.view(*token_mask.shape, _HEAD_COUNT, -1).transpose(1, 2)
            for rows in (self.query(states), *self.key_value(states).chunk(2, dim=1))
        )
        attended = functional.scaled_dot_product_attention(queries, keys, values, token_mask[:, None, None])
        states = self.attention_norm(states + self.output(attended.transpose(1, 2).reshape(states.shape)))
        return self.feed_forward_norm(states + self.contract(functional.gelu(self.expand(states))))

    def update_packed(self, states: Array, text_offsets: Indices) -> None:
        """Apply `forward` in place to `[N, D]` `states` without padding. Text i starts at row `text_offsets[i]`."""
        projections = self.get_derived("projection", self._build_projection).multiply_array(states)
        attended = attend_within_texts(projections, text_offsets)
        self.attention_norm.normalize_sum(states, self.output.get_product().multiply_array(attended))
        expanded = apply_gelu(self.expand.get_product().multiply_array(states))
        self.feed_forward_norm.normalize_sum(states, self.contract.get_product().multiply_array(expanded))

    def _build_projection(self) -> Product:
        """Return one product for the queries, the keys and the values."""
        parameters = zip(self.query.parameters(), self.key_value.parameters(), strict=True)
        return self.build_product(*map(torch.cat, parameters))


class TurnEncoder(Layer):
    """The architecture of all-MiniLM-L6-v2, with a second output that pools the states of a middle layer."""

    def __init__(self) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(_VOCAB_SIZE, WIDTH)
        self.position_embedding = nn.Embedding(_POSITION_COUNT, WIDTH)
        self.embedding_norm = ResidualNorm(WIDTH, _NORM_EPSILON)
        self.layers = nn.ModuleList(EncoderLayer() for _ in range(_LAYER_COUNT))
        self.token_projection = Dense(WIDTH, WIDTH)

    @torch.no_grad()
    def load_pretrained(self, bert_weights: Mapping[str, Tensor]) -> None:
        """Set all weights except those of `token_projection` from a BERT checkpoint."""
        for name, parameter in self.named_parameters():
            *layer_path, module_name, kind = name.split(".")
            prefix = f"encoder.layer.{layer_path[1]}." if layer_path else ""
            if bert_names := _BERT_NAMES.get(module_name):
                parameter.copy_(torch.cat([bert_weights[f"{prefix}{part}.{kind}"] for part in bert_names]))
        # Every token is in segment 0.
        self.position_embedding.weight += bert_weights["embeddings.token_type_embeddings.weight"][0]

    def forward(self, tokens: Tensor, token_mask: Tensor) -> Tensor:
        """Return the `[B, 2D]` vectors of `[B, T]` `tokens`: the unit sentence vector, then the syntax features."""
        states = self.token_embedding(tokens) + self.position_embedding.weight[: tokens.shape[1]]
        states = self.embedding_norm(states).flatten(0, 1).to(self.dtype)
        for layer in self.layers[:_SYNTAX_LAYER_COUNT]:
            states = layer(states, token_mask)
        token_features = functional.gelu(self.token_projection(states))
        for layer in self.layers[_SYNTAX_LAYER_COUNT:]:
            states = layer(states, token_mask)
        state_sums, feature_sums = (
            (rows.view(*tokens.shape, WIDTH) * token_mask[:, :, None]).sum(1, dtype=torch.float32)
            for rows in (states, token_features)
        )
        syntax_features = feature_sums * token_mask.sum(1, keepdim=True).rsqrt()
        return torch.cat([functional.normalize(state_sums), syntax_features], dim=1)

    def encode_packed(self, rows: Sequence[Sequence[int]]) -> Array:
        """Return `forward` of the non-empty token `rows`, from the kernels for a frozen fp32 CPU encoder."""
        lengths = np.array([len(row) for row in rows])
        offsets = np.concatenate([[0], lengths.cumsum()])
        states = as_array(self.token_embedding(torch.from_numpy(np.concatenate(rows))))
        positions = np.arange(len(states)) - offsets[:-1].repeat(lengths)
        self.embedding_norm.normalize_sum(states, as_array(self.position_embedding.weight)[positions])
        for index, layer in enumerate(self.layers):
            if index == _SYNTAX_LAYER_COUNT:
                token_features = apply_gelu(self.token_projection.get_product().multiply_array(states))
            cast(EncoderLayer, layer).update_packed(states, offsets)
        bags = torch.arange(len(states)), torch.from_numpy(offsets[:-1])
        state_sums, feature_sums = (
            functional.embedding_bag(bags[0], torch.from_numpy(values), bags[1], mode="sum").numpy()
            for values in (states, token_features)
        )
        sentence_vectors = state_sums / np.linalg.norm(state_sums, axis=1, keepdims=True)
        return np.hstack([sentence_vectors, feature_sums / np.sqrt(lengths[:, None], dtype=np.float32)])


class RatingHead(nn.Module):
    """Compares the code of a history with the code of a reply. A code can be computed once, and used in many pairs.

    The first D elements of a code are its embedding. The dot product of two embeddings is their match score, which
    is trained contrastively. The other elements are additive terms of the classifier's hidden layer.
    """

    reference_embeddings: Tensor
    """The embeddings of a fixed sample of training histories."""

    def __init__(self) -> None:
        super().__init__()
        self.history_mlp, self.reply_mlp = TurnMlp(HISTORY_TURN_COUNT), TurnMlp(1)
        self.log_scale = nn.Parameter(torch.tensor(2.6))
        self.interaction, self.output = Dense(WIDTH, _HEAD_WIDTH), nn.Linear(_HEAD_WIDTH + 1, 2)
        self.register_buffer("reference_embeddings", torch.zeros(REFERENCE_HISTORY_COUNT, WIDTH))

    def encode_histories(self, turn_vectors: Tensor, dropout: Dropout = skip_dropout) -> Tensor:
        """Return the codes of histories from their `[B, 2, 2D]` turn vectors, oldest first."""
        embeddings, terms = self.history_mlp(turn_vectors, dropout)
        return torch.cat([embeddings * self.log_scale.exp(), terms], dim=1)

    def encode_replies(self, turn_vectors: Tensor, dropout: Dropout = skip_dropout) -> Tensor:
        """Return the codes of replies from their `[B, 2D]` turn vectors."""
        return torch.cat(self.reply_mlp(turn_vectors[:, None], dropout), dim=1)

    def classify_pairs(self, history_codes: Tensor, reply_codes: Tensor) -> Tensor:
        """Return the `[B, 2]` logits of "sensible" and "specific"."""
        products = history_codes[:, :WIDTH] * reply_codes[:, :WIDTH]
        terms = history_codes[:, WIDTH:] + reply_codes[:, WIDTH:]
        hidden = functional.gelu(terms + self.interaction(_PRODUCT_SCALE * products))
        return self.output(torch.cat([hidden, _MATCH_SCALE * products.sum(1, keepdim=True)], dim=1))

    def compute_relevance_logits(self, history_codes: Tensor, reply_codes: Tensor) -> Tensor:
        """Return `[B]` logits that are positive where a match score is in the reply's top 2% over the references.

        Each reply has its own threshold, so no reply can be relevant to most histories.
        """
        reply_embeddings = reply_codes[:, :WIDTH]
        thresholds = (reply_embeddings @ self.reference_embeddings.T).topk(_THRESHOLD_RANK).values[:, -1]
        return _RELEVANCE_SLOPE * ((history_codes[:, :WIDTH] * reply_embeddings).sum(1) - thresholds)


class TurnMlp(nn.Module):
    """Maps `turn_count` turn vectors to a unit embedding and to terms for the classifier."""

    def __init__(self, turn_count: int) -> None:
        super().__init__()
        self.hidden = Dense(2 * WIDTH * turn_count, _MLP_WIDTH, gain=0.6)
        self.output = Dense(_MLP_WIDTH, WIDTH + _HEAD_WIDTH, gain=0.2)
        self.turn_weights = nn.Parameter(torch.arange(1, turn_count + 1) / turn_count)

    def forward(self, turn_vectors: Tensor, dropout: Dropout) -> tuple[Tensor, Tensor]:
        """The embedding is a weighted sum of the sentence vectors in `[B, K, 2D]` `turn_vectors`, plus a residual."""
        sentence_vectors, syntax_features = turn_vectors.chunk(2, dim=2)
        features = torch.cat([sentence_vectors * WIDTH**0.5, syntax_features], dim=2).flatten(1)
        outputs = self.output(dropout(functional.gelu(self.hidden(dropout(features))))).float()
        weighted_sums = (sentence_vectors * self.turn_weights[:, None]).sum(1)
        return functional.normalize(weighted_sums + outputs[:, :WIDTH] * WIDTH**-0.5), outputs[:, WIDTH:]
