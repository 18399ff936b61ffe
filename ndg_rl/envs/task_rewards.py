"""The task's part of a step's reward: the outcomes of finished dialogues, and the step rewards."""

from collections.abc import Sequence

import numpy as np

from ndg_rl.decoding.protocol import ReplyGenerator
from ndg_rl.envs.dialogues import Dialogues
from ndg_rl.envs.partner_pool import PartnerPool
from ndg_rl.envs.transition import BoolArray
from ndg_rl.models.model import Model
from ndg_rl.rewards.contract import RewardArray, Scorer
from ndg_rl.rewards.turns import Turns
from ndg_rl.tasks.contract import History
from ndg_rl.tasks.runner import TaskRunner


def get_last_move_models(model: Model, partner: ReplyGenerator | None) -> tuple[Model, Model]:
    """Return the model that predicts each side's last move: the partner's own, if it has weights for that."""
    partner_model = partner.model if partner else None
    return model, partner_model if partner_model and partner_model.task_weights is not None else model


def compute_outcomes(
    task_runner: TaskRunner,
    model: Model,
    partner: ReplyGenerator | None,
    dialogues: Dialogues,
    done: BoolArray,
) -> tuple[RewardArray, list[History]]:
    """Return the `[B, 2]` outcomes and the last moves. They are 0 and empty where `done` is false."""
    outcomes = np.zeros((len(dialogues), 2))
    last_moves: list[History] = [()] * len(dialogues)
    if not (task_runner.has_outcome and done.any()):
        return outcomes, last_moves
    all_histories, all_rows = dialogues.public_histories, np.arange(len(dialogues))
    groups = partner.group_rows(dialogues) if isinstance(partner, PartnerPool) else [(partner, all_rows)]
    # Members that share a model share a batch, because a small batch costs almost as much as a large one.
    masks_by_models: dict[tuple[Model, Model], BoolArray] = {}
    for member, member_rows in groups:
        masks_by_models.setdefault(get_last_move_models(model, member), np.zeros_like(done))[member_rows] = (
            True
        )
    for models, member_mask in masks_by_models.items():
        if not len(rows := np.flatnonzero(member_mask & done)):
            continue
        scenarios, states = dialogues.scenarios[rows], dialogues.states[rows]
        histories = [all_histories[row] for row in rows]
        for row, moves in zip(
            rows, task_runner.get_last_moves(scenarios, histories, models, states), strict=True
        ):
            last_moves[row] = moves
        outcomes[rows] = task_runner.compute_outcomes(
            scenarios, [all_histories[row] + last_moves[row] for row in rows], states
        )
    return outcomes, last_moves


def compute_step_rewards(
    task_runner: TaskRunner,
    dialogues: Dialogues,
    next_dialogues: Dialogues,
    tool_results: Sequence[str | None],
) -> RewardArray | None:
    """Return the `[B]` values of the task's `step_reward`, or None if it defines none."""
    if not task_runner.has_step_reward:
        return None
    step_calls = [
        None if result is None else calls[-1]
        for result, calls in zip(tool_results, next_dialogues.calls, strict=True)
    ]
    return task_runner.compute_step_rewards(
        dialogues.scenarios,
        next_dialogues.public_histories,
        dialogues.sides.tolist(),
        next_dialogues.states,
        dialogues.states,
        step_calls,
    )


def compute_other_side_reward(scorer: Scorer, turns: Turns, outcomes: RewardArray) -> RewardArray:
    """Return the `[B]` reward that the outcomes of the sides that did not speak in `turns` are worth under `scorer`."""
    other_side_outcomes, zeros = outcomes[range(len(turns)), 1 - turns.sides], np.zeros(len(turns))
    if not (turns.has_read_outcomes and other_side_outcomes.any()):
        return zeros
    return (
        scorer(turns.replace_outcomes(other_side_outcomes)).total
        - scorer(turns.replace_outcomes(zeros)).total
    )
