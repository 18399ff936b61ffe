"""Return-weighted regression (Peters and Schaal 2007): the offline baseline, which imitates good logged dialogues."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ndg_rl.corpus import Episode
from ndg_rl.errors import InputError

_MAX_STANDARD_SCORE = 3.0


def get_logged_return(episode: Episode) -> float:
    """Return the sum of side 0's logged rewards in `episode` or, if it has none, side 0's logged outcome."""
    turn_rewards = [rewards for rewards in episode.rewards[episode.opener_turns :: 2] if rewards is not None]
    values: list[Any] = [
        rewards.get("total") if isinstance(rewards, dict) else rewards for rewards in turn_rewards
    ]
    values = values or (episode.outcome[:1] if isinstance(episode.outcome, list) else [episode.outcome])
    if not (values and all(isinstance(value, numbers.Real) and math.isfinite(value) for value in values)):
        raise InputError(
            '--warm-up-return-weight requires a finite "outcome", or "rewards" with a "total", in every dialogue of '
            f"--data; got {values!r:.80} in the one that starts with {episode.turns[0].text!r:.80}."
        )
    return float(sum(values))


def compute_return_weights(returns: NDArray[np.float64], strength: float) -> NDArray[np.float64]:
    """Return `[N]` weights with a mean of 1, proportional to exp(`strength` z), where z standardizes `returns`.

    z is clipped to ±3, so that one outlier does not get all the weight.
    """
    scores = ((returns - returns.mean()) / (returns.std() or 1)).clip(
        -_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE
    )
    weights = np.exp(strength * (scores - scores.max()))
    return weights / weights.mean()


def resample_by_return(episodes: Sequence[Episode], strength: float) -> list[Episode]:
    """Repeat each of `episodes` by its weight, rounded up or down, so that their number is unchanged.

    This equals weighting the loss, and spends no gradient pass on dialogues whose weight is near 0.
    """
    if not episodes:
        return []
    weights = compute_return_weights(np.array([*map(get_logged_return, episodes)]), strength)
    return [episodes[index] for index in np.searchsorted(weights.cumsum(), np.arange(len(episodes)) + 0.5)]
