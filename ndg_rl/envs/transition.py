"""The result of a step of the simulator."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ndg_rl.envs.dialogues import Dialogues
from ndg_rl.kernels.packing import Indices
from ndg_rl.rewards.contract import RewardArray
from ndg_rl.rewards.turns import Turns
from ndg_rl.tasks.contract import History

BoolArray = NDArray[np.bool_]


class TurnResult(NamedTuple):
    dialogues: Dialogues
    """The dialogues, with the new utterances appended."""
    endings: list[str]
    """For each row, the termination reason, or "". In chit-chat a reason is "dull" or "repeat"."""


@dataclass(frozen=True, eq=False)
class Transition:
    """The result of one step of B dialogues. A step is a tool call, or a turn and the partner's answer."""

    dialogues: Dialogues
    reward: RewardArray
    components: dict[str, RewardArray]
    terminated: BoolArray
    truncated: BoolArray
    partner_replies: list[str | None]
    """The partner's texts, or None where it did not reply."""
    tool_results: list[str | None]
    """The results of the agent's tool calls, or None where it took a turn."""
    endings: list[str]
    """The task's reason or "call_limit", prefixed with "partner_" for a partner's turn; "limit"; or "" if not done."""
    truncated_utterance_counts: Indices
    """`[B]`: the number of the step's utterances and results that reached `max_tokens` without an end token."""
    turns: Turns
    """The agent's utterances, with their texts and the frozen models' scores."""
    outcomes: RewardArray
    """`[B, 2]`: the task's outcome for each side where the dialogue is done, and 0 elsewhere."""
    last_moves: list[History]
    """Both sides' private moves, where the dialogue is done and the task defines them."""
    other_side_reward: RewardArray
    """`[B]`: in self-play, the reward that the other side's outcome adds to that side's last turn."""

    @property
    def done(self) -> BoolArray:
        return self.terminated | self.truncated

    @property
    def heard_texts(self) -> list[str]:
        """For each row, the tool's result, the partner's reply, or "" if there is neither."""
        return [
            result or reply or ""
            for result, reply in zip(self.tool_results, self.partner_replies, strict=True)
        ]
