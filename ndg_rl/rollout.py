"""The rollout loop. Training, simulation, planning and rewards all run episodes through `run_rollout`."""

from collections.abc import Callable, Iterator
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

type Rows = NDArray[np.int64]


class StateBatch(Protocol):
    """The immutable states of a batch of episodes, such as `Dialogues`."""

    def __len__(self) -> int: ...

    def take(self, rows: Rows) -> Self: ...


def run_rollout[States: StateBatch, Output](
    states: States,
    step: Callable[[States, Rows, int], tuple[Output, States, NDArray[np.bool_]]],
    max_steps: int | None = None,
    branch_count: int = 1,
) -> Iterator[tuple[Rows, Output]]:
    """Call `step` on the unfinished episodes until all are done, or `max_steps` times. Yield `(rows, output)` per step.

    Args:
        states: The B initial states.
        step: A function from `(active_states, rows, step_index)` to `(output, next_states, done)`. For each row of its
            result, `rows` has the index of that episode in `states`.
        max_steps: The maximum number of steps. None is unlimited.
        branch_count: The number of consecutive rows that `step` returns per state. If it is above 1, the rollout is a
            tree, and `rows` index the B × `branch_count` ** (`step_index` + 1) nodes of a complete level.
    """
    rows = active_indices = np.arange(len(states))
    step_index = 0
    while len(active_indices) and (max_steps is None or step_index < max_steps):
        rows = (rows[active_indices, None] * branch_count + np.arange(branch_count)).ravel()
        output, states, done = step(states.take(active_indices), rows, step_index)
        yield rows, output
        active_indices, step_index = np.flatnonzero(~done), step_index + 1
