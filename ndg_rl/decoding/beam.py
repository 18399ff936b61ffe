"""Batched beam search.

In shapes, B is the number of messages, n the number of active hypotheses, and V' the padded vocabulary size.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ndg_rl.decoding.hypotheses import Hypotheses
from ndg_rl.kernels import compiled
from ndg_rl.kernels.logits import BLOCK_SIZE, compute_block_maxima, compute_normalizers
from ndg_rl.models.decoder import Condition, Decoder, StepFunction
from ndg_rl.models.network import Network
from ndg_rl.models.tokenizer import END_TOKEN_ID

# Smaller than any difference between two token scores, and larger than the fp64 rounding error of a total score.
_TIE_BREAK_EPSILON = 2.0**-40


class SearchConfig(NamedTuple):
    """Parameters of a beam search on log p(T|S) - antilm_weight Σ_{k ≤ antilm_threshold} log p(t_k | t_<k).

    All hypotheses in a beam have the same length, so a length bonus cannot change which of them are retained.
    """

    width: int
    min_finished_count: int
    """A message's search stops once this many hypotheses have finished and no active one outscores the best."""
    sibling_penalty: float = 0.0
    antilm_weight: float = 0.0
    antilm_threshold: int = 0
    best_only: bool = False
    """Prune a hypothesis as soon as it cannot outscore the best finished one. The best hypothesis is unchanged."""


def apply_antilm_penalty(forward_log_probs: Tensor, lm_log_probs: Tensor, antilm_weight: float) -> Tensor:
    """Return log p(t | S, t_<k) − `antilm_weight` log p(t | t_<k) (Li et al. 2016), modifying both tensors."""
    # A token with zero probability under both models must stay at -inf, and not become NaN.
    return forward_log_probs.sub_(lm_log_probs.clamp_min_(-1e30), alpha=antilm_weight)


def _select_top_indices(scores: Tensor, top_count: int) -> Tensor:
    """Return the indices of the `top_count` highest fp64 `scores` in each row.

    Ties are broken towards the lower index, as in greedy decoding.
    """
    indices = torch.arange(scores.shape[1], dtype=scores.dtype, device=scores.device)
    return (
        scores.sub(indices, alpha=_TIE_BREAK_EPSILON).topk(min(top_count, len(indices)), sorted=False).indices
    )


class _Beams(NamedTuple):
    """K beam slots per message. An empty slot has a score of −inf and an arbitrary index."""

    indices: Tensor
    """`[B, K]`: row indices of the decoder state or, for children, indices into the flattened `[n, V']` scores."""
    scores: Tensor
    """`[B, K]`"""


def _select_best_children(token_scores: Tensor, parents: _Beams, beam_width: int) -> _Beams:
    """Return the `beam_width` best children, scored as the parent's score plus the `[n, V']` `token_scores`.

    The best children lie in the vocabulary blocks with the highest maxima. `topk` is slow, so it runs only on those.
    """
    block_maxima = compute_block_maxima(token_scores)[parents.indices] + parents.scores[:, :, None]
    blocks_per_row, top_indices = (
        block_maxima.shape[2],
        _select_top_indices(block_maxima.flatten(1), beam_width),
    )
    parent_slots = top_indices // blocks_per_row
    block_indices = parents.indices.gather(1, parent_slots) * blocks_per_row + top_indices % blocks_per_row
    block_scores = (
        token_scores.view(-1, BLOCK_SIZE)
        .index_select(0, block_indices.view(-1))
        .view(*block_indices.shape, BLOCK_SIZE)
    )
    total_scores = block_scores.double().add_(parents.scores.gather(1, parent_slots)[:, :, None]).flatten(1)
    top_indices = _select_top_indices(total_scores, beam_width)
    return _Beams(
        block_indices.gather(1, top_indices // BLOCK_SIZE) * BLOCK_SIZE + top_indices % BLOCK_SIZE,
        total_scores.gather(1, top_indices),
    )


def _select_diverse_children(
    token_scores: Tensor, parents: _Beams, beam_width: int, sibling_penalty: float
) -> _Beams:
    """Select children as `_select_best_children` does, subtracting `sibling_penalty` per higher-scoring sibling."""
    vocab_size = token_scores.shape[1]
    top_scores, tokens = (
        tensor[parents.indices] for tensor in token_scores.float().topk(min(beam_width, vocab_size))
    )
    total_scores = top_scores + parents.scores[:, :, None]
    sibling_ranks = torch.arange(total_scores.shape[2], dtype=total_scores.dtype, device=total_scores.device)
    top_indices = _select_top_indices((total_scores - sibling_penalty * sibling_ranks).flatten(1), beam_width)
    flat_indices = tokens + parents.indices[:, :, None] * vocab_size
    return _Beams(
        flat_indices.flatten(1).gather(1, top_indices), total_scores.flatten(1).gather(1, top_indices)
    )


def _compact_beams(scores: Tensor) -> tuple[Tensor | slice, _Beams, Tensor | slice]:
    """Remove the hypotheses whose `[B, K]` `scores` are −inf.

    Return the flat indices of the active hypotheses, their beams, and the indices of the active messages.
    """
    # On a GPU, reading which hypotheses have finished would synchronize with the host, so all rows stay active.
    if not compiled.uses_compiled_kernels(scores):
        row_indices = torch.arange(scores.numel(), device=scores.device).view_as(scores)
        return slice(None), _Beams(row_indices, scores), slice(None)
    is_active = scores > -torch.inf
    active_counts, active_indices = is_active.sum(1), is_active.view(-1).nonzero()[:, 0]
    active_messages, slot_indices = active_counts.nonzero()[:, 0], torch.arange(int(active_counts.max()))
    is_occupied = slot_indices < active_counts[active_messages, None]
    row_indices = (
        (active_counts.cumsum(0) - active_counts)[active_messages, None] + slot_indices
    ) * is_occupied
    beams = _Beams(row_indices, scores.view(-1)[active_indices][row_indices].where(is_occupied, -torch.inf))
    return active_indices, beams, active_messages


def _step_decoder(
    step_function: StepFunction, tokens: Tensor, state: Condition, parent_indices: Tensor
) -> tuple[Tensor, Condition]:
    if (memory := state.memory) is None or compiled.uses_compiled_kernels(parent_indices):
        return step_function(tokens, state, parent_indices)
    # Grouping rows by attention memory would also synchronize with the host. The rows of one message stay
    # contiguous, so the memory is expanded only once.
    if len(memory.values) != len(parent_indices):
        memory = memory._replace(values=memory.values[parent_indices], prior=memory.prior[parent_indices])
    return step_function(
        tokens, state.select_rows(parent_indices)._replace(memory=memory, memory_indices=None), None
    )


@torch.inference_mode()
def run_beam_search(
    network: Network, decoder: Decoder, condition: Condition, config: SearchConfig
) -> Hypotheses:
    """Return every hypothesis that finishes inside the beam, for each row of `condition`.

    A hypothesis finishes at `END_TOKEN_ID` or at `max_tokens`. The anti-LM term uses `network.decoder`.
    """
    device, max_tokens, message_count = decoder.device, decoder.config.max_tokens, len(condition.features)
    step_function, lm_step_function = decoder.create_step_function(), network.decoder.create_step_function()
    message_indices = parent_indices = torch.arange(message_count, device=device)
    state = condition
    lm_state = network.get_language_model_condition().select_rows(torch.zeros_like(message_indices))
    tokens = torch.full_like(message_indices, END_TOKEN_ID)
    sequences = torch.full((message_count, max_tokens), END_TOKEN_ID, dtype=torch.int32, device=device)
    lm_scores = torch.zeros(message_count, dtype=torch.float64, device=device)
    beams = _Beams(message_indices[:, None], lm_scores[:, None])
    finished_counts, best_scores = torch.zeros_like(message_indices), torch.full_like(lm_scores, -torch.inf)
    use_sibling_penalty = config.sibling_penalty and config.width > 1
    step_outputs = []
    for position in range(max_tokens):
        logits, state = _step_decoder(step_function, tokens, state, parent_indices)
        if use_antilm := position < config.antilm_threshold:
            lm_logits, lm_state = _step_decoder(lm_step_function, tokens, lm_state, parent_indices)
            lm_log_probs = lm_logits.float().log_softmax(-1)
            token_scores = apply_antilm_penalty(
                logits.float().log_softmax(-1), lm_log_probs, config.antilm_weight
            )
        else:
            # All children of a row share its log-normalizer, so it is subtracted from the parent's score.
            token_scores, (max_logits, log_sums) = logits, compute_normalizers(logits)
            beams = _Beams(beams.indices, beams.scores - (max_logits.double() + log_sums)[beams.indices])
        if use_sibling_penalty:
            flat_indices, scores = _select_diverse_children(
                token_scores, beams, config.width, config.sibling_penalty
            )
        else:
            flat_indices, scores = _select_best_children(token_scores, beams, config.width)
        # With fewer valid children than `width`, the remaining indices may point into the vocabulary padding.
        is_valid = scores > -torch.inf
        parent_indices = flat_indices // logits.shape[1]
        tokens = (flat_indices % logits.shape[1]).where(is_valid, END_TOKEN_ID)
        lm_scores = lm_scores.take(parent_indices) + (lm_log_probs.take(flat_indices) if use_antilm else 0)
        sequences = sequences.index_select(0, parent_indices.view(-1)).view(*parent_indices.shape, max_tokens)
        sequences[:, :, position] = tokens

        is_finished = ((tokens == END_TOKEN_ID) | (position == max_tokens - 1)) & is_valid
        step_outputs.append(
            (is_finished, message_indices[:, None].expand_as(is_finished), sequences, scores, lm_scores)
        )
        finished_counts = finished_counts + is_finished.sum(1)
        best_scores = torch.maximum(best_scores, scores.where(is_finished, -torch.inf).amax(1))
        # A score can still increase before `antilm_threshold`.
        can_prune = (finished_counts >= config.min_finished_count) & (position + 1 >= config.antilm_threshold)
        is_active = ~is_finished & (scores > best_scores.where(can_prune, -torch.inf)[:, None])
        # Under a sibling penalty, even a dominated hypothesis can displace a better one from the beam.
        if use_sibling_penalty or not config.best_only:
            is_active = ~is_finished & is_active.any(1, keepdim=True)
        active_indices, beams, active_messages = _compact_beams(scores.where(is_active, -torch.inf))
        parent_indices, tokens, sequences, lm_scores = (
            tensor.flatten(0, 1)[active_indices] for tensor in (parent_indices, tokens, sequences, lm_scores)
        )
        message_indices, finished_counts, best_scores = (
            tensor[active_messages] for tensor in (message_indices, finished_counts, best_scores)
        )
        if not len(message_indices):
            break

    finished_mask, *columns = (
        torch.cat([tensor.flatten(0, 1) for tensor in column]) for column in zip(*step_outputs, strict=True)
    )
    final_message_indices, final_tokens, final_scores, final_lm_scores = (
        column[finished_mask].cpu().numpy() for column in columns
    )
    score_terms = {"forward": final_scores + config.antilm_weight * final_lm_scores} | (
        {"language_model": final_lm_scores} if config.antilm_weight else {}
    )
    return Hypotheses.from_tokens(final_message_indices, final_tokens.astype("int64"), **score_terms)
