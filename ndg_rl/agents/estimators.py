"""Returns, baselines, penalties and losses for policy gradients, as pure functions."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ndg_rl.models.streams import fold_in
from ndg_rl.models.tokenizer import Tokens, compute_token_mask
from ndg_rl.words import words

_KL_PROPORTIONAL_GAIN, _KL_DERIVATIVE_GAIN = 0.15, 1.0
_MIN_ADVANTAGE_SCALE = 0.05
_TIE_TOLERANCE = 1e-6
_NGRAM_SIZE = 4
_NGRAM_FREQUENCY_SCALE, _REPLY_FREQUENCY_SCALE = 0.005, 0.015


def compute_kl_penalty(log_probs: Tensor, reference_log_probs: Tensor, weight: float = 1.0) -> Tensor:
    """Return β (log π(a) − log π_reference(a)), where β is `weight`.

    Its mean over sampled replies a is β KL(π ‖ π_reference).
    """
    return weight * (log_probs - reference_log_probs)


def estimate_update_kl(log_probs: Tensor, old_log_probs: Tensor) -> Tensor:
    """Return Σ_t (log π(a_t) − log π_old(a_t))² / 2 for `[N, T]` token log-probabilities of samples from π_old.

    Its mean is KL(π_old ‖ π) to second order, and it has a low variance (Schulman 2020).
    """
    return (log_probs - old_log_probs).square().sum(-1) / 2


def compute_discounted_returns(rewards: Tensor, discount: float, side_count: int = 1) -> Tensor:
    """Return G_t = r_t + γ G_{t+1} for `[D, S]` `rewards`, which must be 0 after the end of a dialogue.

    If `side_count` is 2, two separately rewarded sides alternate, and G_t = r_t + γ G_{t+2}.
    """
    returns = rewards.clone()
    for step in reversed(range(rewards.shape[1] - side_count)):
        returns[:, step] += discount * returns[:, step + side_count]
    return returns


def forward_fill_returns(returns: Tensor, step_mask: Tensor, side_count: int = 1) -> Tensor:
    """Forward-fill each side's `[D, S]` `returns` where `step_mask` is false.

    Finished episodes then stay in the baseline of the episodes that continue.
    """
    returns = returns.clone()
    for step in range(side_count, returns.shape[1]):
        returns[:, step] = returns[:, step].where(step_mask[:, step], returns[:, step - side_count])
    return returns


def compute_rloo_advantages(returns: Tensor) -> Tensor:
    """Subtract from each of the `[B, G]` `returns` the mean of the others in its group (Kool et al. 2019).

    This leave-one-out baseline is independent of the sample that it applies to, so the gradient is unbiased.
    """
    group_size = returns.shape[-1]
    return (returns - returns.mean(-1, keepdim=True)) * (group_size / (group_size - 1))


def compute_tie_mask(returns: Tensor) -> Tensor:
    """Return a `[...]` mask of the groups whose `[..., G]` `returns` are equal up to rounding errors."""
    return returns.amax(-1) - returns.amin(-1) <= _TIE_TOLERANCE * returns.abs().amax(-1)


def compute_state_advantages(returns: Tensor, state_ids: Tensor) -> Tensor:
    """Subtract from each of the `[N]` `returns` the mean of the others with its `state_ids` (Feng et al. 2025).

    A return that is alone in its state gets 0.
    """
    _, indices, counts = state_ids.unique(return_inverse=True, return_counts=True)
    sums = returns.new_zeros(len(counts)).index_add_(0, indices, returns)
    return (returns * counts[indices] - sums[indices]) / (counts[indices] - 1).clamp(min=1)


def compute_ngram_frequency_scores(tokens: Tokens, state_ids: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return, for `[N, T]` `tokens`, the `[N]` means of log(1 + f / 0.005) over each reply's 4-grams.

    The start of a reply counts as a token. f is the 4-gram's count in replies with other `state_ids`, divided by N.
    A per-turn reward cannot detect that a policy gives the same high-reward reply in every state.
    """
    padded_tokens, ngram_hashes = (
        np.pad(tokens, ((0, 0), (_NGRAM_SIZE - 1, 0))),
        np.zeros(tokens.shape, np.uint64),
    )
    for offset in range(_NGRAM_SIZE):
        ngram_hashes = fold_in(ngram_hashes, padded_tokens[:, offset : offset + tokens.shape[1]])
    mask = compute_token_mask(tokens)
    mask &= np.arange(tokens.shape[1]) >= np.minimum(_NGRAM_SIZE - 2, mask.sum(1, keepdims=True) - 1)
    row_indices = np.nonzero(mask)[0]
    total_counts, same_state_counts = (
        counts[inverse_indices]
        for keys in (ngram_hashes[mask], fold_in(ngram_hashes[mask], state_ids[row_indices]))
        for _, inverse_indices, counts in [np.unique(keys, return_inverse=True, return_counts=True)]
    )
    frequencies = (total_counts - same_state_counts) / len(tokens)
    return np.bincount(row_indices, np.log1p(frequencies / _NGRAM_FREQUENCY_SCALE)) / mask.sum(1)


def compute_reply_frequency_scores(texts: Sequence[str], state_ids: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return g / 0.015 for N `texts`. g is the count of the same word sequence with other `state_ids`, divided by N.

    The score is linear in g, so it mainly affects the few most frequent replies.
    """
    pairs = list(zip(map(words, texts), state_ids.tolist(), strict=True))
    total_counts, same_state_counts = Counter(reply for reply, _ in pairs), Counter(pairs)
    other_state_counts = np.array([total_counts[pair[0]] - same_state_counts[pair] for pair in pairs])
    return other_state_counts / len(pairs) / _REPLY_FREQUENCY_SCALE


def compute_proportional_penalty(rewards: Tensor, costs: Tensor) -> Tensor:
    """Return |`rewards`| (1 − exp(−`costs`)), for non-negative `costs`.

    The penalty is a fraction of the reward, so a penalized high-reward reply still outranks an incoherent one.
    """
    return rewards.abs() * -(-costs).expm1()


def compute_first_occurrence_mask(candidates: Tensor) -> Tensor:
    """Return a `[..., A]` mask of the `[..., A, T]` `candidates` that differ from all earlier candidates."""
    is_equal = (candidates.unsqueeze(-2) == candidates.unsqueeze(-3)).all(-1)
    return ~is_equal.tril(-1).any(-1)


def center_costs(costs: Tensor, scores: Tensor) -> Tensor:
    """Subtract from the `[..., A]` `costs` their mean under the softmax of `scores`, which is treated as constant.

    The result has the same gradient through that softmax, and adds nothing to the value of the state.
    """
    return costs - (scores.detach().softmax(-1) * costs).sum(-1, keepdim=True)


def compute_lookahead_values(scores: list[Tensor], rewards: list[Tensor], discount: float) -> Tensor:
    """Return the `[B]` root values Σ w(r) Q(r), where Q(r) = R(r) + γ Σ w(r') Q(r') (Li's talk, 2016).

    Item d of `scores` and `rewards` is tree level d, with shape `[B, A^d, A]`. w is the softmax of `scores` over a
    state's A candidates, so a score of −inf masks a duplicate. `rewards` must be 0 below a terminal node.
    """
    values = None
    for level_scores, level_rewards in zip(scores[::-1], rewards[::-1], strict=True):
        q_values = (
            level_rewards if values is None else level_rewards + discount * values.view_as(level_rewards)
        )
        values = (level_scores.softmax(-1) * q_values).sum(-1)
    assert values is not None
    return values[:, 0]


def adapt_kl_weight(weight: float, kl: float, previous_kl: float, target: float) -> float:
    """Return `weight` increased if `kl` is above `target`, and decreased if below (Ziegler et al. 2019).

    Proportional control alone oscillates, because the policy lags. A term in `kl` − `previous_kl` damps it.
    """
    error, previous_error = (min(max(kl_value / target - 1, -1), 1) for kl_value in (kl, previous_kl))
    log_factor = _KL_PROPORTIONAL_GAIN * error + _KL_DERIVATIVE_GAIN * (error - previous_error)
    return min(max(weight * math.exp(log_factor), 1e-6), 1e6)


def compute_mixer_prefix_length(update_index: int, update_count: int, max_length: int) -> int:
    """Return the number of teacher-forced tokens, annealed from `max_length` to 0 (Ranzato et al. 2016)."""
    return max_length * (update_count - 1 - update_index) // max(update_count - 1, 1)


def compute_mixer_loss(log_probs: Tensor, advantages: Tensor, forced_mask: Tensor) -> Tensor:
    """Return −Σ log π(t) over `forced_mask`, plus −A Σ log π(t) over the sampled tokens (Ranzato et al. 2016)."""
    return -(log_probs * torch.where(forced_mask, 1.0, advantages)).sum()


def normalize_advantages(advantages: Tensor, mean_square: float) -> Tensor:
    """Divide `advantages` by the root of `mean_square`, which is computed over the entire update, or by 0.05 if larger.

    The floor keeps an update whose returns barely differ from getting the weight of one with a learning signal.
    """
    return (advantages.double() / max(mean_square**0.5, _MIN_ADVANTAGE_SCALE)).float()
