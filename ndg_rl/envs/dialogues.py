"""The immutable state of a batch of dialogues. A step returns a new state, and the previous one stays valid."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ndg_rl.corpus.dialogue import ToolCall, build_view
from ndg_rl.kernels.packing import Indices, to_device
from ndg_rl.models.encoder import Context
from ndg_rl.models.reward_model import VectorCache
from ndg_rl.models.streams import Keys, fold_in
from ndg_rl.tasks.runner import ObjectArray, to_object_array

# Labels that `fold_in` combines with a dialogue's key to derive independent random streams.
PARTNER_STREAM = 0
AGENT_STREAM = 1
NEXT_TURN_STREAM = 2
OPENER_STREAM = 3
FORK_STREAM = 4
SCENARIO_STREAM = 5
CANDIDATES_STREAM = 6
POOL_STREAM = 7


class Briefs(NamedTuple):
    """The private information of each side of B dialogues."""

    texts: ObjectArray
    """`[B, 2]`"""
    vectors: Tensor
    """`[B, 2, H]`"""

    def take(self, rows: Indices) -> Briefs:
        return Briefs(self.texts[rows], self.vectors.index_select(0, to_device(rows, self.vectors.device)))


class ToolHistory(NamedTuple):
    """What B dialogues of a task with tools hold besides the view of the next speaker."""

    public_histories: ObjectArray
    """`[B]`: the texts of the turns, without calls and results."""
    calls: ObjectArray
    """`[B]`: a tuple of both sides' `ToolCall`s, oldest first."""
    listener_context: Context
    """The encoder state of the view of the side that does not speak next."""

    def take(self, rows: Indices) -> ToolHistory:
        return ToolHistory(
            self.public_histories[rows], self.calls[rows], self.listener_context.select_rows(rows)
        )

    @staticmethod
    def from_histories(histories: Sequence[tuple[str, ...]], context: Context) -> ToolHistory:
        return ToolHistory(to_object_array(histories), to_object_array([()] * len(histories)), context)

    @staticmethod
    def concatenate(batches: Sequence[ToolHistory]) -> ToolHistory:
        histories, calls, contexts = zip(*batches, strict=True)
        return ToolHistory(np.concatenate(histories), np.concatenate(calls), Context.concatenate([*contexts]))


@dataclass(frozen=True, eq=False)
class Dialogues:
    histories: list[tuple[str, ...]]
    """What each dialogue's next speaker has observed, oldest first: the turns, and its own calls and their results."""
    context: Context
    """The encoder state of `histories`."""
    speaker_ids: Indices
    """`[B, 2]`: the persona ids of the next speaker and of the addressee."""
    turn_counts: Indices
    """`[B]`: the number of turns since the opener."""
    keys: Keys
    """`[B]`: the key of each dialogue's random stream."""
    scenarios: ObjectArray
    """`[B]`"""
    vector_caches: list[VectorCache]
    """The reward model's cache for each dialogue, which its forks share. See also `RewardModel.shared_cache`."""
    states: ObjectArray
    """`[B]`: the task's state."""
    episode_keys: Keys
    """`[B]`: the key from which each dialogue started. Forks keep it, so they keep their member of a partner pool."""
    briefs: Briefs | None = None
    tool_history: ToolHistory | None = None

    def __len__(self) -> int:
        return len(self.histories)

    def __deepcopy__(self, memo: dict[int, object]) -> Dialogues:
        # The value is immutable, and a deep copy would make its scenarios writable.
        return self

    @property
    def sides(self) -> Indices:
        """`[B]`: the side, 0 or 1, of the next speaker."""
        return self.turn_counts % 2

    @property
    def is_encoded(self) -> bool:
        """Whether `context` and the brief vectors hold encoder states. In a text-only simulator their width is 0."""
        return self.context.summary.shape[1] > 0

    @property
    def public_histories(self) -> list[tuple[str, ...]]:
        """The turns that both sides have observed: `histories` without calls and results."""
        return self.histories if self.tool_history is None else self.tool_history.public_histories.tolist()

    @property
    def calls(self) -> list[tuple[ToolCall, ...]]:
        """Each dialogue's tool calls, of both sides."""
        return [()] * len(self) if self.tool_history is None else self.tool_history.calls.tolist()

    def swap_views(self) -> Dialogues:
        """Exchange `histories` and `context` for those of the side that does not speak next."""
        if (tool_history := self.tool_history) is None:
            return self
        return replace(
            self,
            histories=[
                build_view(history, calls, len(history) - 1)
                for history, calls in zip(self.public_histories, self.calls, strict=True)
            ],
            context=tool_history.listener_context,
            tool_history=tool_history._replace(listener_context=self.context),
        )

    def view_as(self, side: int) -> Dialogues:
        """Return the dialogues with the `histories` and `context` of `side`. The result is only for observing."""
        if self.tool_history is None or not len(rows := np.flatnonzero(self.sides != side)):
            return self
        return self.put(rows, self.take(rows).swap_views())

    def get_brief_texts(self) -> list[str]:
        """Return the brief of each dialogue's next speaker, or empty strings if there are no briefs."""
        return [""] * len(self) if self.briefs is None else [*self.briefs.texts[range(len(self)), self.sides]]

    def get_brief_vectors(self, sides: Indices | None = None) -> Tensor | None:
        """Return the `[B, H]` brief vectors of `sides`, which defaults to the next speakers' sides."""
        if self.briefs is None:
            return None
        flat_indices = 2 * np.arange(len(self)) + (self.sides if sides is None else sides)
        return self.briefs.vectors.flatten(0, 1).index_select(
            0, to_device(flat_indices, self.briefs.vectors.device)
        )

    def take(self, rows: Indices) -> Dialogues:
        """Return the dialogues at the indices `rows`, in that order, with their random keys unchanged."""
        if len(rows) == len(self) and (rows == np.arange(len(self))).all():
            return self
        return Dialogues(
            [self.histories[row] for row in rows.tolist()],
            self.context.select_rows(rows),
            self.speaker_ids[rows],
            self.turn_counts[rows],
            self.keys[rows],
            self.scenarios[rows],
            [self.vector_caches[row] for row in rows.tolist()],
            self.states[rows],
            self.episode_keys[rows],
            self.briefs and self.briefs.take(rows),
            self.tool_history and self.tool_history.take(rows),
        )

    def put(self, rows: Indices, replacements: Dialogues) -> Dialogues:
        """Return a copy with `replacements` at the indices `rows`, which must be in ascending order."""
        if len(rows) == len(self):
            return replacements
        source_indices = np.arange(len(self))
        source_indices[rows] = len(self) + np.arange(len(rows))
        return Dialogues.concatenate([self, replacements]).take(source_indices)

    def fork(self, copy_count: int) -> Dialogues:
        """Repeat each dialogue `copy_count` times consecutively, with an independent random stream per copy."""
        forks = self.take(np.repeat(np.arange(len(self)), copy_count))
        copy_indices = np.tile(np.arange(copy_count), len(self))
        return replace(forks, keys=fold_in(fold_in(forks.keys, FORK_STREAM), copy_indices))

    @staticmethod
    def concatenate(batches: Sequence[Dialogues]) -> Dialogues:
        batch_briefs = [batch.briefs for batch in batches if batch.briefs]
        tool_histories = [batch.tool_history for batch in batches if batch.tool_history]
        return Dialogues(
            [history for batch in batches for history in batch.histories],
            Context.concatenate([batch.context for batch in batches]),
            np.concatenate([batch.speaker_ids for batch in batches]),
            np.concatenate([batch.turn_counts for batch in batches]),
            np.concatenate([batch.keys for batch in batches]),
            np.concatenate([batch.scenarios for batch in batches]),
            [cache for batch in batches for cache in batch.vector_caches],
            np.concatenate([batch.states for batch in batches]),
            np.concatenate([batch.episode_keys for batch in batches]),
            Briefs(
                np.concatenate([briefs.texts for briefs in batch_briefs]),
                torch.cat([briefs.vectors for briefs in batch_briefs]),
            )
            if batch_briefs
            else None,
            ToolHistory.concatenate(tool_histories) if tool_histories else None,
        )
