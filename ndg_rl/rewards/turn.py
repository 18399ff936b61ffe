"""The input of a per-turn reward function."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ndg_rl.rewards.turns import Turns


@dataclass(frozen=True, slots=True)
class Turn:
    """One row of a `Turns` batch, which is the argument of a per-turn reward function."""

    text: str
    history: tuple[str, ...]
    """The turns before the reply, oldest first."""
    _batch: Turns = field(repr=False)
    _row: int = field(repr=False)

    @property
    def words(self) -> tuple[str, ...]:
        """The lowercased words of `text`."""
        return self._batch.words[self._row]

    @property
    def answer(self) -> str:
        """The partner's answer, or "" if it took no turn. Without a partner, the supervised model samples one."""
        return self._batch.answers[self._row]

    @property
    def done(self) -> bool:
        """Whether the dialogue ends with this step."""
        return bool(self._batch.done[self._row])

    @property
    def speaker(self) -> str:
        return self._batch.model.speakers[self._batch.speaker_ids[self._row, 0]]

    @property
    def scenario(self) -> Any:
        """The task's scenario, or None in chit-chat."""
        return None if self._batch.task is None else self._batch.task.scenarios[self._row]

    @property
    def state(self) -> Any:
        """The task's state after this step."""
        task = self._batch.task
        return None if task is None or task.states is None else task.states[self._row]

    @property
    def is_call(self) -> bool:
        """Whether `text` is a tool call. `answer` is then its result."""
        return bool(self._batch.is_call[self._row])

    @property
    def side(self) -> int:
        return int(self._batch.sides[self._row])

    @property
    def outcome(self) -> float:
        """The speaker's task outcome if the dialogue ends with this step, and otherwise 0."""
        return float(self._batch.outcomes[self._row])
