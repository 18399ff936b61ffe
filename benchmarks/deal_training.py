"""The training stages of benchmarks/deal.py. Each resumes, or does nothing if it is complete."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

import ndg_rl
from benchmarks.deal_game import sample_schedule
from benchmarks.deal_phrases import Phrases, RandomizedPartner
from benchmarks.deal_teacher import DISCOUNT, REPETITION_PENALTY, WORDING, Teacher, train_teacher
from ndg_rl.agents.run import Run
from ndg_rl.corpus import Episode
from ndg_rl.jobs.tensor_file import read_tensors, write_tensors
from ndg_rl.models.model import TASK_FILE, Model, is_run
from ndg_rl.tasks.deal import Deal
from ndg_rl.tasks.deal_partners import Strategy

TEACHER_UPDATES, WARM_UP_STEPS, POOL_UPDATES, SINGLE_PARTNER_UPDATES = 300, 3500, 30, 20


class _WarmUpTask(Deal):
    """Imitates side 0 alone, and keeps the share classifier of the model directory `parent_model`."""

    demonstrated_sides = (0,)

    def __init__(self, parent_model: Path) -> None:
        self.parent_model = parent_model

    def demonstrations(self, episode: Episode) -> list[Episode]:
        # The teacher lists items in a fixed order, which permuted names would break.
        return [episode]

    def fit(self, model: Model, episodes: Iterable[Episode], seed: int) -> dict[str, Tensor]:
        return read_tensors(self.parent_model / TASK_FILE)


def _resume_training(output_directory: Path, **settings: Any) -> Run:
    if is_run(output_directory) and (run := Run(output_directory)).is_finished:
        return run
    return ndg_rl.train(output_directory, resume=True, **settings)


def sample_training_strategies() -> list[Strategy]:
    rng = np.random.default_rng(0)
    return [sample_schedule(rng) for _ in range(4000)]


def load_teacher(path: Path, scenarios: Sequence[Any], strategies: Sequence[Strategy]) -> Teacher:
    """Return the teacher in the file `path`. If there is none, first train one against `strategies`."""
    if not path.is_file():
        write_tensors(path, train_teacher(scenarios, strategies, TEACHER_UPDATES).state_dict())
    teacher = Teacher().requires_grad_(False)
    teacher.load_state_dict(read_tensors(path))
    return teacher


def train_warm_up(model: Path, demonstrations: Path, output_directory: Path) -> None:
    """Fine-tune the whole network. `--warm-up` would freeze the encoder, which reads counts and values poorly."""
    if not (output_directory / TASK_FILE).is_file():
        ndg_rl.pretrain(
            demonstrations,
            output_directory,
            task=_WarmUpTask(model),
            init=model,
            resume=True,
            decay_steps=WARM_UP_STEPS,
            validate_every=WARM_UP_STEPS // 7,
            batch_tokens=1280,
            learning_rate=0.006,
            weight_decay=0.03,
            dropout=0.0,
            backward_share=0.0,
            blank_share=0.0,
        )


def is_repeated_offer(turn: Any) -> float:
    """Return 1 if the reply equals an earlier turn of its speaker, apart from the refusal before it."""
    offers = [text.removeprefix(WORDING.refusal) for text in (turn.text, *turn.history[-2::-2])]
    return float(offers[0] in offers[1:])


def train_against_pool(
    warm_up: Path, model: Path, phrases: Phrases, data: Path, output_directory: Path, seed: int
) -> Run:
    """Train from the model directory `warm_up`. `model` is the supervised model, which is a member of the pool."""
    # The supervised partner yields to a repeated demand, so without the penalty RL unlearns the concessions.
    # Without the discount, two copies of the policy each wait for the other to concede.
    return _resume_training(
        output_directory,
        task="deal",
        model=warm_up,
        data=data,
        partner={
            model: 6,
            RandomizedPartner(phrases): 1,
            **dict.fromkeys(("firm", "conceder", "deadline", "snapshots"), 1),
        },
        reward={"outcome": 1, is_repeated_offer: -REPETITION_PENALTY},
        discount=DISCOUNT,
        temperature=1.1,
        learning_rate=0.005,
        max_update_kl=0.3,
        minibatch=384,
        kl_weight=0.03,
        snapshots=3,
        validate_every=POOL_UPDATES,
        validation_dialogues=128,
        seed=seed,
        updates=POOL_UPDATES,
    )


def train_against_supervised(model: Path, data: Path, output_directory: Path) -> Run:
    """Train with the task's defaults, from the supervised model and against it alone, as the paper does."""
    return _resume_training(
        output_directory,
        task="deal",
        model=model,
        data=data,
        updates=SINGLE_PARTNER_UPDATES,
        validate_every=SINGLE_PARTNER_UPDATES,
        validation_dialogues=128,
    )
