"""Tests of the pure functions in `estimators` against manually computed values."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from ndg_rl.agents.estimators import (
    adapt_kl_weight,
    compute_discounted_returns,
    compute_first_occurrence_mask,
    compute_lookahead_values,
    compute_mixer_prefix_length,
    compute_ngram_frequency_scores,
    compute_proportional_penalty,
    compute_reply_frequency_scores,
    compute_rloo_advantages,
    forward_fill_returns,
)


def test_lookahead_values_match_manual_computation():
    scores = [torch.tensor([[[1.0, 3.0]]]).log(), torch.tensor([[[1.0, 1.0], [1.0, 0.0]]]).log()]
    rewards = [torch.tensor([[[4.0, 8.0]]]), torch.tensor([[[2.0, 6.0], [10.0, 99.0]]])]
    root_value = compute_lookahead_values(scores, rewards, 0.5)
    assert root_value.item() == pytest.approx(1 / 4 * (4 + 0.5 * (2 + 6) / 2) + 3 / 4 * (8 + 0.5 * 10))
    # If the second candidate is terminal, its children have no reward.
    rewards[1][0, 1] = 0
    root_value = compute_lookahead_values(scores, rewards, 0.5)
    assert root_value.item() == pytest.approx(1 / 4 * (4 + 0.5 * (2 + 6) / 2) + 3 / 4 * 8)


def test_ngram_frequency_scores_count_only_other_states():
    """Only the 4-gram "start 5 6 7" occurs in both states: twice in state 0 and once in state 1."""
    tokens = np.array([[5, 6, 7, 8], [5, 6, 7, 8], [5, 6, 7, 0], [9, 0, 0, 0]])
    one_match_score, two_match_score = np.log(1 + 1 / 4 / 0.005), np.log(1 + 2 / 4 / 0.005)
    assert compute_ngram_frequency_scores(tokens, np.array([0, 0, 1, 1])) == pytest.approx(
        [one_match_score / 2, one_match_score / 2, two_match_score / 2, 0]
    )


def test_reply_frequency_scores_and_penalty_match_manual_computation():
    scores = compute_reply_frequency_scores(["Me too.", "me too", "ME TOO!", "Tea?"], np.array([0, 0, 1, 1]))
    assert scores * 4 * 0.015 == pytest.approx([1, 1, 2, 0])
    penalty = compute_proportional_penalty(
        torch.tensor([0.8, -0.8, 0.8]), torch.tensor([2.0, 2.0, 0.0]) * np.log(2)
    )
    assert penalty.tolist() == pytest.approx([0.6, 0.6, 0])


MATRICES = arrays(np.float64, array_shapes(min_dims=2, max_dims=2, min_side=2), elements=st.floats(-100, 100))


@given(MATRICES, st.floats(0, 1))
def test_returns_equal_discounted_sum_of_future_rewards(rewards, discount):
    step_count, reward_tensor = rewards.shape[1], torch.tensor(rewards)
    expected = [rewards[:, step:] @ discount ** np.arange(step_count - step) for step in range(step_count)]
    assert compute_discounted_returns(reward_tensor, discount).numpy() == pytest.approx(
        np.stack(expected, 1), abs=1e-9
    )
    assert (reward_tensor.numpy() == rewards).all()


@given(MATRICES, st.floats(-100, 100))
def test_rloo_advantages_subtract_leave_one_out_mean_and_are_shift_invariant(returns, shift):
    baselines = [np.delete(returns, column, 1).mean(1) for column in range(returns.shape[1])]
    advantages = compute_rloo_advantages(torch.tensor(returns + shift)).numpy()
    assert advantages == pytest.approx(returns - np.stack(baselines, 1), abs=1e-9)


def test_rloo_advantages_match_manual_computation():
    assert compute_rloo_advantages(torch.tensor([[1.0, 2.0, 6.0]])).tolist() == [[1 - 4, 2 - 3.5, 6 - 1.5]]


def test_first_occurrence_mask_excludes_duplicates():
    candidates = torch.tensor([[1, 2], [1, 3], [1, 2], [1, 3]])
    assert compute_first_occurrence_mask(candidates).tolist() == [True, True, False, False]


def test_mixer_prefix_length_anneals_to_zero():
    assert [compute_mixer_prefix_length(update_index, 4, 9) for update_index in range(4)] == [9, 6, 3, 0]


def test_kl_weight_has_proportional_and_derivative_terms():
    steady_state_weights = [adapt_kl_weight(1.0, kl, kl, target=2.0) for kl in (0, 1, 2, 3, 50)]
    assert np.log(steady_state_weights) == pytest.approx([-0.15, -0.075, 0, 0.075, 0.15])
    # KL equals the target, after an increase of half the target.
    assert np.log(adapt_kl_weight(1.0, 2, 1, target=2.0)) == pytest.approx(0.5)


def test_two_sided_returns_are_discounted_and_forward_filled_per_side():
    rewards = torch.tensor([[1.0, 10, 2, 20, 4], [0, 0, 8, 30, 0]])
    returns = compute_discounted_returns(rewards, 0.5, side_count=2)
    assert returns.tolist() == [[1 + 1 + 1, 10 + 10, 2 + 2, 20, 4], [4, 15, 8, 30, 0]]
    step_mask = torch.arange(5) < torch.tensor([[5], [4]])
    assert forward_fill_returns(returns, step_mask, side_count=2)[:, 4].tolist() == [4, 8]
