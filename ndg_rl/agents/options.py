"""The `Options` dataclasses of the built-in algorithms. They are separate so that `--help` does not import torch.

`TrainSettings` inherits their fields, so each is also a flag. Algorithms that share an option share its base class.
"""

from dataclasses import dataclass
from typing import Literal

from ndg_rl.settings import Settings, bounded_field


@dataclass(frozen=True)
class GroupOptions(Settings):
    """The options of an algorithm that samples a group of candidates from one state."""

    candidates: int = bounded_field(4, low=2)
    """The number of replies sampled per state (grpo, lookahead, paper)."""


@dataclass(frozen=True)
class ForkOptions(GroupOptions):
    """The options of an algorithm that estimates a candidate's return by a rollout."""

    depth: int | None = bounded_field(None, low=1)
    """The rollout length of each candidate, in steps (grpo, lookahead). None means all steps with nonzero weight."""


@dataclass(frozen=True)
class CandidateOptions(ForkOptions):
    """The options of `ForkingAlgorithm.collect_candidates`."""

    greedy_candidate: Literal["auto", "on", "off"] = "auto"
    """Decode the first candidate greedily, which biases the gradient (grpo). auto means on at a discount of 0."""


@dataclass(frozen=True)
class ClipOptions(Settings):
    """The options of PPO's clipped objective."""

    clip: float = bounded_field(0.2, low=0, high=0.99, exclude_low=True)
    """The clipping range around 1 of a token's probability ratio (ppo, grpo)."""


@dataclass(frozen=True)
class GrpoOptions(ClipOptions, CandidateOptions):
    """The options of `grpo`."""

    credit: Literal["episode", "state"] = "state"
    """episode compares the dialogues of a group. state also compares its replies to equal histories: GiGPO (grpo)."""


@dataclass(frozen=True)
class PpoOptions(ClipOptions):
    """The options of `ppo`."""

    gae_lambda: float = bounded_field(0.9, low=0, high=1)
    """The λ of GAE, which trades bias against variance in the advantage (ppo)."""


@dataclass(frozen=True)
class PaperOptions(GroupOptions):
    """The options of `paper`."""

    mixer_updates: int = bounded_field(20, low=0)
    """The number of updates in the MIXER stage (paper)."""
    curriculum_updates: int = bounded_field(10, low=1)
    """The number of updates at each turn limit, starting from 2 turns (paper)."""
    opener_share: float = bounded_field(0.08, low=0, high=0.99, exclude_low=True)
    """The fraction of openers to use: those with the lowest probability of a dull reply (paper)."""
