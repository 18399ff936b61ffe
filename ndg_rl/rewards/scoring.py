"""Reward computation for text histories and replies, outside an env."""

import functools
from collections.abc import Sequence

import numpy as np

from ndg_rl.models.model import ModelSource, SpeakerNames, load_model
from ndg_rl.rewards.batches import iterate_turn_batches
from ndg_rl.rewards.contract import RewardArray, RewardResult, Scorer
from ndg_rl.rewards.registry import RewardSource, resolve_reward

# `score` is often called in a loop, and the bundled model never changes.
_load_cached_model = functools.cache(load_model)


def score_components(
    histories: Sequence[Sequence[str]],
    replies: Sequence[str],
    reward: RewardSource = "default",
    model: ModelSource = None,
    *,
    speakers: SpeakerNames = None,
    addressees: SpeakerNames = None,
    answers: Sequence[str | None] | None = None,
    done: Sequence[bool] | None = None,
    dull_replies: Sequence[str] | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> RewardResult:
    """Return the total `reward` and its components for `replies` to `histories`, each of shape `[B]`.

    A plugin receives `answers` and `done` as `turn.answer` and `turn.done`.
    """
    scorer = Scorer(resolve_reward(reward))
    batches = iterate_turn_batches(
        _load_cached_model(None, device, precision)
        if model is None
        else load_model(model, device, precision),
        histories,
        replies,
        speakers=speakers,
        addressees=addressees,
        answers=answers,
        done=done,
        dull_replies=dull_replies,
    )
    results = [scorer(turns) for turns in batches]
    components = {
        name: np.concatenate([[], *(result.components[name] for result in results)])
        for name in scorer.components
    }
    return RewardResult(np.concatenate([[], *(result.total for result in results)]), components)


def score(
    histories: Sequence[Sequence[str]],
    replies: Sequence[str],
    reward: RewardSource = "default",
    model: ModelSource = None,
    **options: object,
) -> RewardArray:
    """Return the `[B]` rewards of `replies` to `histories`. `options` are passed to `score_components`."""
    return score_components(histories, replies, reward, model, **options).total  # type: ignore[arg-type]
