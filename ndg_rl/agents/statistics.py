"""Accumulation of the per-update metrics that are written to the log."""

import math
from collections import defaultdict, deque
from typing import Any

import torch

from ndg_rl.envs.simulator import Transition
from ndg_rl.jobs.ranks import Ranks

_SAMPLE_DIALOGUE_COUNT = 3


class Statistics:
    def __init__(self) -> None:
        self.sums: dict[str, float] = defaultdict(float)
        self.counts: dict[str, float] = defaultdict(float)
        self.dialogues: deque[dict[str, Any]] = deque(maxlen=_SAMPLE_DIALOGUE_COUNT)
        """Some of the dialogues that finished last, in the corpus format."""

    def add(self, **metrics: Any) -> None:
        """Accumulate `metrics`, whose means over the update are logged. Every process must add the same names."""
        for name, values in metrics.items():
            tensor = torch.as_tensor(values).detach().double()
            self.sums[name] += tensor.sum().item()
            self.counts[name] += tensor.numel()

    def add_transition(self, transition: Transition) -> None:
        rewards = transition.reward
        components = {f"rewards/{name}": values for name, values in transition.components.items()}
        self.add(reward=rewards, reward_spread=rewards**2, terminated=transition.terminated, **components)
        self.add(replies=transition.done, outcome=transition.outcomes[transition.done, 0])
        done_rows = transition.done.nonzero()[0].tolist()
        # Adjacent rows are often forks of one state.
        for row in done_rows[:: max(len(done_rows) // _SAMPLE_DIALOGUE_COUNT, 1)]:
            self.dialogues.append(_convert_dialogue(transition, row))

    def compute_means(self, ranks: Ranks) -> dict[str, float]:
        """Return the means over all `ranks`, with the reply count and the standard deviation of the reward."""
        sums, counts = (
            ranks.all_reduce_sum([accumulator[name] for name in self.sums])
            for accumulator in (self.sums, self.counts)
        )
        means = {
            name: metric_sum / value_count
            for name, metric_sum, value_count in zip(self.sums, sums, counts, strict=True)
            if value_count
        }
        if "reward" in means:
            means["reward_spread"] = math.sqrt(max(means["reward_spread"] - means["reward"] ** 2, 0))
        return means | {"replies": counts[[*self.sums].index("replies")]}


def _convert_dialogue(transition: Transition, row: int) -> dict[str, Any]:
    dialogues = transition.dialogues
    history, calls = (
        dialogues.public_histories[row],
        dialogues.tool_history and dialogues.tool_history.calls[row],
    )
    return {
        "turns": [{"text": text} for text in history],
        "opener_turns": len(history) - int(dialogues.turn_counts[row]),
        "scenario": dialogues.scenarios[row],
        "calls": [call._asdict() for call in calls or ()],
        "outcome": transition.outcomes[row].tolist() if "outcome" in transition.components else None,
    }
