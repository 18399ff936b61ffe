"""The last move of Deal or No Deal: a classifier that predicts one side's share from its view of the dialogue."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ndg_rl.errors import InputError
from ndg_rl.jobs.tensor_file import copy_tensors, get_named_tensors
from ndg_rl.kernels.layers import Dense, Dropout, Layer, SeededDropout, configure_layers, skip_dropout
from ndg_rl.kernels.lstm import Lstm
from ndg_rl.kernels.packing import Packing, to_device
from ndg_rl.models.model import TASK_FILE, Model
from ndg_rl.models.tokenizer import END_TOKEN_ID, pad_rows
from ndg_rl.tasks.deal_rules import MAX_ITEM_COUNT, Share

_SHARES = np.array([*itertools.product(range(MAX_ITEM_COUNT + 1), repeat=3)])
_NO_DEAL_INDEX = len(_SHARES)
_EMBEDDING_SIZE, _HIDDEN_SIZE, _MAX_ITEM_VALUE = 64, 96, 10
_MAX_INPUT_TOKENS = 160
_EPOCH_COUNT, _BATCH_SIZE, _LEARNING_RATE, _DROPOUT_RATE = 2, 64, 6e-3, 0.1


class SideView(NamedTuple):
    """The information that one side observes."""

    counts: Share
    values: Share
    history: tuple[str, ...]
    is_first_speaker: bool


class ShareClassifier(Layer):
    """A bidirectional LSTM over the dialogue, with one attention head per item type (Lewis et al. 2017)."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, _EMBEDDING_SIZE)
        self.speakers = nn.Embedding(2, _EMBEDDING_SIZE)
        self.goal = nn.EmbeddingBag(6 * (_MAX_ITEM_VALUE + 1), _EMBEDDING_SIZE, mode="mean")
        self.onwards = Lstm(_EMBEDDING_SIZE, _HIDDEN_SIZE)
        self.backwards = Lstm(_EMBEDDING_SIZE, _HIDDEN_SIZE)
        self.keys, self.attention = Dense(2 * _HIDDEN_SIZE, _EMBEDDING_SIZE), nn.Linear(_EMBEDDING_SIZE, 3)
        self.hidden = nn.Linear(3 * 2 * _HIDDEN_SIZE + _EMBEDDING_SIZE, 2 * _HIDDEN_SIZE)
        # Per item, logits for the count taken and for the count remaining, because "all the hats" fixes the latter.
        self.output = nn.Linear(2 * _HIDDEN_SIZE, 2 * 3 * (MAX_ITEM_COUNT + 1) + 1)

    def forward(
        self, rows: Sequence[list[int]], goal_features: np.ndarray, dropout: Dropout = skip_dropout
    ) -> Tensor:
        """Return `[B, 126]` logits: one per share, and a last one for no deal.

        An element of `rows` is 2 × token ID, plus 1 if this side is its speaker. `goal_features` is `[B, 6]`: the item
        counts, then this side's values.
        """
        device, lengths = self.output.weight.device, np.array([*map(len, rows)])
        padded_rows = pad_rows(rows, lengths.max())
        packing = Packing.from_lengths(lengths, np.zeros_like(lengths))
        row_indices, positions = packing.node_rows, packing.node_steps
        reversed_indices = to_device(
            packing.node_indices[row_indices, lengths[row_indices] - 1 - positions], device
        )
        node_inputs = to_device(padded_rows[row_indices, positions], device)
        node_rows = to_device(row_indices, device)
        goal_embedding = self.goal(
            to_device(goal_features.clip(0, _MAX_ITEM_VALUE) + np.arange(6) * (_MAX_ITEM_VALUE + 1), device)
        )
        inputs = dropout(self.tokens(node_inputs // 2) + self.speakers(node_inputs % 2))
        forward_states = self.onwards(inputs, self.onwards.create_zero_state(1), packing).hidden
        backward_states = self.backwards(
            inputs[reversed_indices], self.backwards.create_zero_state(1), packing
        ).hidden[reversed_indices]
        states = dropout(torch.cat([forward_states, backward_states], dim=1))
        attention_weights = self.attention(self.keys(states).float().tanh()).clamp(-30, 30).exp()
        weighted_sums = attention_weights.new_zeros(len(rows), 3, states.shape[1]).index_add(
            0, node_rows, attention_weights[:, :, None] * states[:, None]
        )
        attended_states = (
            weighted_sums
            / attention_weights.new_zeros(len(rows), 3).index_add(0, node_rows, attention_weights)[:, :, None]
        )
        logits = self.output(
            dropout(self.hidden(torch.cat([attended_states.flatten(1), goal_embedding], dim=1)).tanh())
        )
        taken_logits, remainder_logits = logits[:, :-1].view(len(rows), 2, 3, -1).unbind(1)
        remainders = to_device((goal_features[:, None, :3] - _SHARES).transpose(0, 2, 1).copy(), device)
        shares = to_device(_SHARES.T.copy(), device).expand_as(remainders)
        share_logits = (
            taken_logits.gather(2, shares) + remainder_logits.gather(2, remainders.clamp_min(0))
        ).sum(1)
        return torch.cat(
            [share_logits.masked_fill((remainders < 0).any(1), -math.inf), logits[:, -1:]], dim=1
        )

    @torch.inference_mode()
    def predict_shares(self, model: Model, views: Sequence[SideView]) -> list[Share | None]:
        """Return the most probable feasible share for each of `views`, or None for no deal."""
        # The forks of a dialogue are often equal.
        if not (unique_views := [*dict.fromkeys(views)]):
            return []
        class_indices = self(*_encode_views(model, unique_views)).argmax(1).tolist()
        shares_by_view = {
            view: None if index == _NO_DEAL_INDEX else tuple(_SHARES[index].tolist())
            for view, index in zip(unique_views, class_indices, strict=True)
        }
        return [shares_by_view[view] for view in views]


def _encode_views(model: Model, views: Sequence[SideView]) -> tuple[list[list[int]], np.ndarray]:
    texts = list(dict.fromkeys(text for view in views for text in view.history))
    token_offsets = {
        text: [2 * token_id for token_id in (*token_ids, END_TOKEN_ID)]
        for text, token_ids in zip(texts, model.encode_untruncated(texts), strict=True)
    }
    rows = [
        [
            offset + (index + view.is_first_speaker) % 2
            for index, text in enumerate(view.history)
            for offset in token_offsets[text]
        ][-_MAX_INPUT_TOKENS:]
        for view in views
    ]
    return rows, np.array([(*view.counts, *view.values) for view in views])


def _create_classifier(model: Model, seed: int) -> ShareClassifier:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return ShareClassifier(model.config.vocab_size).to(model.device)


def fit_share_classifier(
    model: Model, examples: Sequence[tuple[SideView, Share | None]], seed: int
) -> dict[str, Tensor]:
    """Fit a classifier to the (view, share) pairs in `examples` by maximum likelihood, and return its weights."""
    classifier, (views, shares) = _create_classifier(model, seed), zip(*examples, strict=True)
    configure_layers(classifier, model.precision, is_frozen=False)
    rows, goal_features = _encode_views(model, views)
    share_indices = {tuple(share): index for index, share in enumerate(_SHARES.tolist())}
    targets = torch.tensor(
        [share_indices.get(share, _NO_DEAL_INDEX) for share in shares], device=model.device
    )
    generator, dropout = np.random.default_rng(seed), SeededDropout(_DROPOUT_RATE, seed, model.device)
    batches = [
        batch_indices
        for _ in range(_EPOCH_COUNT)
        for batch_indices in np.array_split(generator.permutation(len(rows)), -(-len(rows) // _BATCH_SIZE))
    ]
    optimizer = torch.optim.AdamW(classifier.parameters(), _LEARNING_RATE, weight_decay=0.05, fused=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(batches))
    for batch_indices in batches:
        optimizer.zero_grad()
        logits = classifier([rows[index] for index in batch_indices], goal_features[batch_indices], dropout)
        functional.cross_entropy(logits.clamp_min(-1e4), targets[batch_indices]).backward()
        torch.nn.utils.clip_grad_norm_(classifier.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
    return get_named_tensors(classifier)


def get_share_classifier(model: Model) -> ShareClassifier:
    """Return the share classifier in `model.task_weights`. It is built on first use and cached."""

    def load_classifier() -> ShareClassifier:
        if model.task_weights is None:
            raise InputError(
                f"The model has no {TASK_FILE}, which the task 'deal' requires for the last move. "
                "Train one with: ndg pretrain DATA --task deal"
            )
        classifier = _create_classifier(model, 0)
        copy_tensors(get_named_tensors(classifier), model.task_weights, TASK_FILE)
        configure_layers(classifier, model.precision, is_frozen=True)
        return classifier

    return model.network.get_derived("share_classifier", load_classifier)
