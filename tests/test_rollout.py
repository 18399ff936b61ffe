"""Tests of `run_rollout` on integer states, against one episode at a time."""

from dataclasses import dataclass

import numpy as np
from hypothesis import given, settings, strategies

from ndg_rl.rollout import run_rollout


@dataclass(frozen=True)
class IntegerStates:
    values: np.ndarray

    def __len__(self):
        return len(self.values)

    def take(self, rows):
        return IntegerStates(self.values[rows])


@settings(max_examples=50, derandomize=True, deadline=None)
@given(strategies.lists(strategies.integers(1, 5), max_size=6), strategies.none() | strategies.integers(0, 6))
def test_each_episode_runs_until_done_or_max_steps(episode_lengths, max_steps):
    def decrement_states(states, rows, step_index):
        assert states.values.tolist() == [episode_lengths[row] - step_index for row in rows] != []
        return states.values, IntegerStates(states.values - 1), states.values == 1

    visited_values = [[] for _ in episode_lengths]
    for rows, values in run_rollout(
        IntegerStates(np.array(episode_lengths, int)), decrement_states, max_steps
    ):
        for row, value in zip(rows, values, strict=True):
            visited_values[row].append(value)
    assert visited_values == [
        list(range(episode_length, 0, -1))[:max_steps] for episode_length in episode_lengths
    ]


def test_branching_rows_index_a_complete_level():
    def append_digit(states, rows, step_index):
        values = (10 * states.values[:, None] + np.arange(3)).ravel()
        return values.tolist(), IntegerStates(values), ~np.isin(values, [11, 22])

    levels = run_rollout(IntegerStates(np.array([1, 2])), append_digit, branch_count=3)
    # Only nodes 1 and 5 of the first level continue. The children of node n are 3n, 3n + 1 and 3n + 2.
    assert [(rows.tolist(), values) for rows, values in levels] == [
        ([0, 1, 2, 3, 4, 5], [10, 11, 12, 20, 21, 22]),
        ([3, 4, 5, 15, 16, 17], [110, 111, 112, 220, 221, 222]),
    ]
