"""The task plugin interface. This module does not import torch."""

from collections.abc import Container, Iterable, Mapping, Sequence
from contextvars import ContextVar
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from ndg_rl.errors import InputError
from ndg_rl.pools import PoolSource
from ndg_rl.tasks.optional_parameters import call_with_state
from ndg_rl.words import is_repetition

if TYPE_CHECKING:
    from torch import Tensor

    from ndg_rl.corpus import Episode
    from ndg_rl.models.model import Model

History = tuple[str, ...]

_MAX_REDRAW_ATTEMPTS = 2000

IS_SCRIPTED_TURN = ContextVar("is_scripted_turn", default=False)
"""Whether `ending` is being called on a turn of side 1 in a task that defines `answer`.

The speaker of the last turn cannot be derived from the history, because an opener may have any length.
"""


class Task:
    """Base class of tasks. Its defaults implement chit-chat; subclasses override the members that differ.

    Side 0 is the agent, and side 1 the partner. A `history` lists the turn texts, opener first. Side 0 takes
    the first turn after the opener. A scenario is a JSON value: its dicts have string keys, and it has no tuples.
    Methods receive it read-only. All dialogues share one instance, so a result must depend only on the arguments.

    Each episode also has a `state`: a read-only JSON value that is None at first, and that `call_tool` and scripted
    partners replace. Any method receives the current one if it has a parameter named `state`. A `history` has no tool
    calls, except that a scripted partner and `redraw` receive those of their own side.
    """

    name: str = ""
    """The task's name. It defaults to the class name."""
    max_turns: int = 8
    """The maximum number of turns after the opener, counting both sides."""
    model: str | None = None
    """The directory of the initial supervised model. None selects the bundled model."""
    max_calls: int = 3
    """The maximum number of tool calls before one turn. One more ends the dialogue with an empty turn."""
    partner: str | PoolSource | None = None
    """The default agent or pool for side 1, which the user can override."""
    held_out_partner: str | None = None
    """The default held-out partner of `ndg eval`. None selects a decoding method of the supervised model."""
    scripted_partners: Mapping[str, Any] = MappingProxyType({})
    """Partners by name: functions like `answer`, or `ReplyGenerator`s. A name is also valid as an agent."""
    partner_opens: bool = False
    """Whether the partner generates the opener when `opening` returns None."""
    temperature: float = 1.0
    """The sampling temperature of the supervised model."""
    training: Mapping[str, Any] = MappingProxyType({})
    """Defaults for `ndg train`, as fields of `TrainSettings`. The keys "lstm" and "language_model" hold further
    defaults for only that kind of policy."""
    pretraining: Mapping[str, Any] = MappingProxyType({})
    """Defaults for `ndg pretrain`, as fields of `ModelConfig` and `PretrainSettings`."""
    demonstrated_sides: tuple[int, ...] = (0, 1)
    """The sides whose turns and calls `ndg pretrain` trains the model to predict."""
    dull_replies: Container[str] = ()
    """The dull replies that `ending` checks. The simulator sets this attribute."""

    def draw(self, rng: np.random.Generator) -> Any:
        """Sample and return a scenario. `rng` must be the only source of randomness."""
        return None

    def brief(self, scenario: Any, side: int) -> str:
        """Return the private text that only `side` observes, or "" if there is none."""
        return ""

    def outcome(self, scenario: Any, history: History, side: int) -> float:
        """Return the terminal reward of `side`. If the task defines `last_move`, `history` ends with both moves."""
        return 0.0

    def opening(self, scenario: Any) -> Sequence[str] | None:
        """Return the turns before side 0's first, possibly an empty list, or None to sample a chit-chat opener."""
        return None

    def ending(self, scenario: Any, history: History) -> str | bool | None:
        """Return a reason string or True if the last turn of `history` ends the dialogue, and a falsy value if not.

        By default a dull or repeated turn ends it, except a turn of side 1 in a task that defines `answer`.
        """
        if IS_SCRIPTED_TURN.get():
            return ""
        if history[-1] in self.dull_replies:
            return "dull"
        return "repeat" if len(history) > 2 and is_repetition(history[-1], history[-3]) else ""

    def answer(self, scenario: Any, history: History) -> str | tuple[str, Any]:
        """Return side 1's next turn after `history`. Override this method to define a scripted partner.

        It may return `(text, new_state)`. Its optional parameters are `state`, the speaker's `side`, and `rng`, a NumPy
        generator that the episode's seed and the turn determine.
        """
        raise NotImplementedError

    def demonstrate(self, scenario: Any, history: History, rng: np.random.Generator) -> str:
        """Return side 0's next utterance by a careless script, which shows how to take part but not how to succeed.

        `--warm-up` imitates it when there is no data directory. Its optional parameters are those of `answer`.
        """
        raise NotImplementedError

    def call_tool(self, scenario: Any, state: Any, side: int, text: str) -> tuple[str, Any] | None:
        """Return `(result, new_state)` if the utterance `text` of `side` is a tool call, and None if it is speech.

        Only `side` observes a call and its result, and it acts again. A call does not count towards `max_turns`.
        """
        return None

    def fill_turn(self, scenario: Any, state: Any, side: int, text: str) -> str:
        """Return the turn `text` of `side` with its placeholders filled in, in a task with tools.

        Histories hold the result. Only the speaker's encoder state keeps the tokens that it generated.
        """
        return text

    def step_reward(self, scenario: Any, history: History, side: int) -> float:
        """Return the reward of the step that `side` has taken: a tool call, or a turn and the partner's answer.

        Its optional parameters are `state`, `previous_state`, and `call`, which is the step's `ToolCall` or None.
        """
        return 0.0

    def last_move(self, scenario: Any, history: History, side: int) -> str:
        """Return the private action of `side` after the dialogue. Use only information that `side` observes."""
        raise NotImplementedError

    def last_moves(
        self, scenarios: Sequence[Any], histories: Sequence[History], side: int, model: Model
    ) -> Sequence[str]:
        """Return `last_move` for a batch. `model` is the supervised model of `side`, with the weights from `fit`."""
        return [
            self.last_move(scenario, history, side)
            for scenario, history in zip(scenarios, histories, strict=True)
        ]

    def demonstrations(self, episode: Episode) -> Sequence[Episode]:
        """Return the episodes that replace `episode` in supervised training: itself, none, or augmented copies."""
        return [episode]

    def fit(self, model: Model, episodes: Iterable[Episode], seed: int) -> dict[str, Tensor] | None:
        """Return weights to save with `model` after pretraining. They are loaded as `model.task_weights`."""
        return None

    def measures(self, scenario: Any, history: History) -> Mapping[str, float]:
        """Return the metrics that `ndg eval` averages, ignoring NaN. `history` is the same as for `outcome`.

        Unless the result has a "success", that metric is whether the outcome of side 0 is above 0.
        """
        return {}

    def best_success(self, max_turns: int) -> float | None:
        """Return the maximum achievable success rate within `max_turns`, or None if it is unknown."""
        return None

    def variants(self, scenario: Any) -> Sequence[Any]:
        """Return the variants of a `scenario` from a data directory, such as itself and a copy with swapped sides."""
        return [scenario]

    def redraw(self, scenario: Any, history: History, side: int, rng: np.random.Generator) -> Any:
        """Sample a scenario that `side` cannot distinguish from `scenario`.

        Rollout planning uses it in place of `scenario`, so that the other side's private information does not leak.
        If the state holds such information too, return `(scenario, state)`.
        """
        brief = call_with_state(self.brief, scenario, side)
        for _ in range(_MAX_REDRAW_ATTEMPTS):
            candidate = call_with_state(self.draw, rng)
            if call_with_state(self.brief, candidate, side) == brief:
                return candidate
        raise InputError(
            f"None of {_MAX_REDRAW_ATTEMPTS} scenarios from `draw` gives side {side} the same brief as `scenario`. "
            "Define `redraw` to use rollouts with this task."
        )


class ChitChat(Task):
    """Open-domain dialogue without a goal. It ends at a turn that is dull or repeats its speaker's previous turn."""

    name = "chitchat"
    training = MappingProxyType(
        {"language_model": {"temperature": 0.7, "learning_rate": 8e-4, "kl_weight": 0.05}}
    )
