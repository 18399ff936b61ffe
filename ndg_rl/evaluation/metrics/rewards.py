"""Metrics of the rewards that transcripts record."""

from collections.abc import Sequence

from ndg_rl.envs.transcripts import Transcript
from ndg_rl.evaluation.metrics.intervals import Estimate, estimate_ratio


def estimate_reward_per_turn(transcripts: Sequence[Transcript], component: str = "total") -> Estimate:
    """Estimate the mean of the reward `component` over the agent's turns, bootstrapped over `transcripts`."""
    rewards = [[turn[component] for turn in transcript.rewards if turn] for transcript in transcripts]
    return estimate_ratio([*map(sum, rewards)], [*map(len, rewards)])
