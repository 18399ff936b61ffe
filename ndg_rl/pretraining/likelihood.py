"""The supervised objective. In an epoch, each turn trains one of the three models that share the decoder."""

import math
import re

import numpy as np
import torch
from torch import Tensor

from ndg_rl.jobs.ranks import Ranks
from ndg_rl.kernels.layers import Dropout, skip_dropout
from ndg_rl.kernels.packing import Indices, to_device
from ndg_rl.kernels.shortlist import Shortlist
from ndg_rl.models.config import PretrainSettings
from ndg_rl.models.decoder import Condition
from ndg_rl.models.network import Network
from ndg_rl.models.streams import draw_uniforms, seeded
from ndg_rl.models.tokenizer import END_TOKEN_ID, Tokenizer, compute_lengths, pad_rows
from ndg_rl.pretraining.dataset import Batch, TokenizedSplit, count_scored_words

FORWARD, LANGUAGE_MODEL, BACKWARD = range(3)
_MAX_VALIDATION_TOKENS = 300_000
_VALIDATION_BATCH_TOKENS = 8192


def to_casual_text(text: str) -> str:
    """Lowercase `text` and remove clause-final punctuation, to resemble informal typing."""
    return re.sub(r"[,.!?]+(?=\s|$)", "", text.lower()) or text


def assign_roles(
    batch: Batch, settings: PretrainSettings, epoch: int, tokenizer: Tokenizer
) -> tuple[Batch, Indices]:
    """Return `batch` with some speakers masked and some encoder inputs lowercased, and each target's role.

    A role is `FORWARD`, `LANGUAGE_MODEL` or `BACKWARD`. All draws are hashes of the seed, `epoch` and the turn
    index, so they do not depend on batch boundaries or on sharding across ranks.
    """
    role_draws, *speaker_draws, casual_draws = draw_uniforms(
        seeded(settings.seed, epoch, batch.turn_indices), 4
    ).T
    roles = np.where(role_draws < settings.blank_share, LANGUAGE_MODEL, FORWARD)
    roles[(role_draws >= 1 - settings.backward_share) & batch.has_reply] = BACKWARD
    if not (roles == FORWARD).any():
        # Every weight must have a gradient in every step. This case arises only in very small batches.
        roles[0] = FORWARD
    encoder_tokens, casual_rows = batch.tokens.copy(), batch.target_rows[casual_draws < settings.casual_share]
    if len(casual_rows):
        casual_texts = [*map(to_casual_text, tokenizer.decode_rows(encoder_tokens[casual_rows]))]
        encoder_tokens[casual_rows] = pad_rows(tokenizer.encode_batch(casual_texts), encoder_tokens.shape[1])
    speaker_ids = batch.speaker_ids * (np.stack(speaker_draws, axis=1) >= settings.anyone_share)
    return batch._replace(encoder_tokens=encoder_tokens, speaker_ids=speaker_ids), roles


def compute_role_losses(
    network: Network,
    batch: Batch,
    roles: Indices,
    dropout: Dropout = skip_dropout,
    target_indices: Indices | None = None,
    shortlist: Shortlist | None = None,
) -> Tensor:
    """Return the `[3]` summed negative log-likelihoods of `batch`, one for each role.

    `roles[i]` applies to target `target_indices[i]`, or to target `i` if `target_indices` is None.
    """
    target_indices = np.arange(len(roles)) if target_indices is None else target_indices
    role_indices = [target_indices[roles == role] for role in (FORWARD, LANGUAGE_MODEL, BACKWARD)]
    forward_indices, unconditional_indices, backward_indices = role_indices
    context_rows = np.concatenate(
        [batch.target_rows[forward_indices] - 1, batch.target_rows[backward_indices] + 1]
    )
    # A dialogue's last turn needs encoding only if it conditions the backward model.
    unused_rows = np.setdiff1d(np.cumsum(batch.row_counts) - 1, context_rows)
    encoder_tokens = batch.encoder_tokens.copy()
    encoder_tokens[unused_rows] = END_TOKEN_ID
    context = network.encoder.encode_dialogues(encoder_tokens, batch.row_counts, context_rows, dropout)
    brief_vectors = None
    if batch.brief_tokens is not None and batch.brief_ids is not None:
        brief_ids = to_device(batch.brief_ids[forward_indices], network.device)
        brief_vectors = network.encoder.encode_mean_pooled(batch.brief_tokens)[brief_ids]
    observation = network.build_observation(
        context.select_rows(np.arange(len(forward_indices))),
        batch.speaker_ids[forward_indices],
        brief_vectors,
    )
    conditions = [
        network.build_forward_condition(observation, dropout=dropout),
        network.get_language_model_condition().select_rows(
            to_device(np.zeros_like(unconditional_indices), network.device)
        ),
        network.build_backward_condition(dropout(context.vectors[len(forward_indices) :, -1])),
    ]
    condition = Condition.concatenate(conditions)
    tokens = batch.tokens[batch.target_rows[np.concatenate(role_indices)]]
    if shortlist is None:
        log_probs = network.decoder.compute_log_probs(condition, tokens, dropout=dropout)
    else:
        log_probs = network.decoder.compute_shortlist_log_probs(condition, tokens, shortlist, dropout)
    losses = -log_probs.sum(1)
    return torch.stack([role_losses.sum() for role_losses in losses.split([*map(len, role_indices)])])


class Validation:
    """Computes perplexities on a fixed subset of the held-out `split`."""

    def __init__(self, split: TokenizedSplit, tokenizer: Tokenizer, ranks: Ranks) -> None:
        epoch_plan = split.plan_epoch(_VALIDATION_BATCH_TOKENS, seed=0)[
            : _MAX_VALIDATION_TOKENS // _VALIDATION_BATCH_TOKENS
        ]
        self.batches = [
            split.build_batch(chunk_indices) for chunk_indices in epoch_plan[ranks.rank :: ranks.world_size]
        ]
        self._ranks, self._counts = ranks, np.zeros(3)
        for batch in self.batches:
            rows = batch.tokens[batch.target_rows]
            lengths = compute_lengths(rows)
            word_count = sum(
                count_scored_words(tokenizer, row[row != 0].tolist(), split.max_tokens) for row in rows
            )
            self._counts += np.array([word_count, lengths.sum(), lengths[batch.has_reply].sum()])

    @torch.no_grad()
    def compute_perplexities(self, network: Network) -> dict[str, float]:
        """Return the perplexities of `network` on the batches of all ranks. Every rank must call it."""
        losses = torch.zeros(3, dtype=torch.float64, device=network.device)
        for batch in self.batches:
            all_indices = np.arange(len(batch.target_rows))
            role_indices = [all_indices, all_indices, all_indices[batch.has_reply]]
            roles = np.repeat([FORWARD, LANGUAGE_MODEL, BACKWARD], [len(indices) for indices in role_indices])
            losses += compute_role_losses(network, batch, roles, target_indices=np.concatenate(role_indices))
        forward_loss, unconditional_loss, backward_loss, word_count, token_count, backward_token_count = (
            self._ranks.all_reduce_sum([*losses.tolist(), *self._counts])
        )
        ratios = {
            "per_word": (forward_loss, word_count),
            "per_token": (forward_loss, token_count),
            "blank_per_token": (unconditional_loss, token_count),
            "backward_per_token": (backward_loss, backward_token_count),
        }
        return {name: math.exp(min(loss / max(count, 1), 700)) for name, (loss, count) in ratios.items()}
