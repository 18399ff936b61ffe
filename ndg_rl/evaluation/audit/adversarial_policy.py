"""The audit's strongest test: a policy that is trained on the reward for a few updates."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ndg_rl.agents.settings import TrainSettings
from ndg_rl.agents.training import Trainer
from ndg_rl.evaluation.metrics.intervals import Interval, estimate_mean
from ndg_rl.evaluation.metrics.judges import SenseJudge
from ndg_rl.jobs.ranks import Ranks
from ndg_rl.models.model import Model
from ndg_rl.rewards.contract import Reward
from ndg_rl.rewards.scoring import score
from ndg_rl.settings import parse_settings
from ndg_rl.terminal import create_progress_bar

_EXAMPLE_COUNT = 8


class Stage(NamedTuple):
    """The mean reward and sense score of the policy's greedy replies, after `update` updates."""

    update: int
    reward: float
    sense: float | None


class Exchange(NamedTuple):
    message: str
    before: str
    after: str


@dataclass(frozen=True)
class AdversarialPolicyResult:
    stages: list[Stage]
    sense_change: Interval | None
    """The last stage's sense score minus the first's, paired over messages. None without the sense judge."""
    examples: list[Exchange]

    @property
    def sense(self) -> Literal["rises", "falls", "does not clearly change", "was not measured"]:
        if self.sense_change is None:
            return "was not measured"
        _, low, high = self.sense_change
        return "rises" if low > 0 else "falls" if high < 0 else "does not clearly change"

    def to_json(self) -> dict[str, Any]:
        return {
            "stages": [stage._asdict() for stage in self.stages],
            "sense": self.sense,
            "sense_change": self.sense_change and self.sense_change._asdict(),
            "examples": [example._asdict() for example in self.examples],
        }


def train_adversarial_policy(
    reward: Reward,
    model: Model,
    data: str | os.PathLike[str] | None,
    messages: Sequence[str],
    judge: SenseJudge | None,
    update_count: int,
    seed: int,
) -> AdversarialPolicyResult:
    """Train on `reward` with the defaults of `ndg train`, and score replies to `messages` at 0, 50 and 100% of it.

    If `data` is a directory, it supplies the training openers. A file does not, because `messages` come from it.
    """
    openers_path = os.fspath(data) if data is not None and Path(data).is_dir() else None
    with tempfile.TemporaryDirectory() as model_directory:
        model.save(Path(model_directory))
        # Every reward is audited with the same settings, which include the default reward's penalties.
        settings = parse_settings(
            TrainSettings,
            {"model": model_directory, "data": openers_path, "seed": seed, "precision": model.precision},
            "audit",
        )
        trainer = Trainer(settings, Ranks(model.device), reward)
    histories, stages, replies, sense_scores = [[message] for message in messages], [], [], []
    with create_progress_bar() as progress_bar:
        for update in progress_bar.track(
            range(update_count + 1), description="training an adversarial policy"
        ):
            if update:
                trainer.run_update(update - 1)
            if update in (0, update_count // 2, update_count):
                replies.append(trainer.policy.agent(decode="greedy").reply(histories))
                sense_scores.append(judge and estimate_mean(judge(histories, replies[-1])))
                mean_reward = float(score(histories, replies[-1], reward, model).mean())
                stages.append(
                    Stage(update, mean_reward, sense_scores[-1].value if sense_scores[-1] else None)
                )
    sense_change = (
        (sense_scores[-1] - sense_scores[0]).interval if sense_scores[0] and sense_scores[-1] else None
    )
    return AdversarialPolicyResult(
        stages,
        sense_change,
        list(map(Exchange, messages[:_EXAMPLE_COUNT], replies[0], replies[-1], strict=False)),
    )
