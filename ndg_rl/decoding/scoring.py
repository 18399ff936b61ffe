"""Batched computation of forward and backward log-probabilities of replies."""

from collections.abc import Iterator

import numpy as np
import torch

from ndg_rl.decoding.hypotheses import Hypotheses, Objective, Scores
from ndg_rl.kernels.packing import Indices
from ndg_rl.kernels.softmax import get_chunk_row_count
from ndg_rl.models.decoder import Condition, Decoder
from ndg_rl.models.model import Model
from ndg_rl.models.tokenizer import Tokens

_MAX_BATCH_SIZE = 8192
_CANDIDATE_TOKEN_COUNT, _ROUNDING_TOLERANCE = 768, 0.01


def iter_batch_slices(model: Model, item_count: int, rows_per_item: int = 1) -> Iterator[slice]:
    """Split `item_count` items of `rows_per_item` rows into slices whose logits fit the cache."""
    max_rows = min(2 * get_chunk_row_count(model.config.vocab_size, model.device), _MAX_BATCH_SIZE)
    batch_size = max(max_rows // rows_per_item, 1)
    return (slice(start_index, start_index + batch_size) for start_index in range(0, item_count, batch_size))


def sum_log_probs(log_probs: torch.Tensor) -> Scores:
    return log_probs.detach().sum(1).double().cpu().numpy()


@torch.inference_mode()
def compute_sequence_log_probs(
    model: Model,
    decoder: Decoder,
    condition: Condition,
    tokens: Tokens,
    condition_indices: Indices,
    prefix_length: int | None = None,
) -> Scores:
    """Return the `[N]` log-probabilities of the rows of `tokens`, or of their first `prefix_length` tokens."""
    batch_log_probs = [
        decoder.compute_log_probs(condition, tokens[batch_slice], condition_indices[batch_slice])
        for batch_slice in iter_batch_slices(model, len(tokens))
    ]
    return sum_log_probs(torch.cat(batch_log_probs)[:, :prefix_length])


class BackwardModel:
    """Computes log p(message | reply) for N pairs, without conditioning on a speaker."""

    @torch.inference_mode()
    def __init__(self, model: Model, replies: Tokens, messages: Tokens) -> None:
        self.model, self.messages = model, messages
        self.reply_vectors = model.network.encoder.encode_utterances(replies, share_prefixes=True)

    @torch.inference_mode()
    def __call__(
        self, pair_indices: Indices | None = None, candidate_token_ids: Indices | None = None
    ) -> Scores:
        """Return the log-probabilities of the pairs at `pair_indices`, or of all pairs.

        With `candidate_token_ids`, return upper bounds instead: see `Decoder.compute_upper_bounds`.
        """
        model, decoder = self.model, self.model.get_fast_decoder()
        pair_indices = np.arange(len(self.messages)) if pair_indices is None else pair_indices
        batch_log_probs = []
        for batch_slice in iter_batch_slices(model, len(pair_indices), 2):
            condition = model.network.build_backward_condition(self.reply_vectors[pair_indices[batch_slice]])
            messages = self.messages[pair_indices[batch_slice]]
            batch_log_probs.append(
                decoder.compute_log_probs(condition, messages)
                if candidate_token_ids is None
                else decoder.compute_upper_bounds(condition, messages, candidate_token_ids)
            )
        return sum_log_probs(torch.cat(batch_log_probs))

    def score_with_pruning(self, hypotheses: Hypotheses, objective: Objective) -> Scores:
        """Return exact scores for the `hypotheses` that may maximize `objective`, and −inf for the others.

        This is branch and bound. A softmax over only the most frequent tokens gives a cheap upper bound, and a reply
        is pruned if its bound is below the exact score of another reply to the same message.
        """
        token_priority = self.model.network.frequency.cpu().numpy().copy()
        message_token_ids = np.unique(self.messages)
        if (
            len(token_priority) < 2 * _CANDIDATE_TOKEN_COUNT
            or len(message_token_ids) > _CANDIDATE_TOKEN_COUNT
        ):
            return self()
        token_priority[message_token_ids] = np.inf

        def compute_total_scores(backward_scores: Scores) -> Scores:
            return objective(hypotheses._replace(terms=hypotheses.terms | {"backward": backward_scores}))

        candidate_token_ids = np.sort(np.argsort(-token_priority)[:_CANDIDATE_TOKEN_COUNT])
        upper_bounds = compute_total_scores(self(candidate_token_ids=candidate_token_ids))
        top_rows = np.array([row_indices[0] for row_indices in hypotheses.rank_rows(upper_bounds)])
        exact_scores = np.full(len(upper_bounds), -np.inf)
        exact_scores[top_rows] = self(top_rows)
        lower_bounds = compute_total_scores(exact_scores)[top_rows][hypotheses.message_indices]
        is_unresolved = (upper_bounds > lower_bounds - _ROUNDING_TOLERANCE) & np.isinf(exact_scores)
        if len(unresolved_rows := np.flatnonzero(is_unresolved)):
            exact_scores[unresolved_rows] = self(unresolved_rows)
        return exact_scores
