"""Dynamic validation of a reward plugin, to run before training."""

from collections.abc import Sequence

import numpy as np

from ndg_rl.errors import PluginError
from ndg_rl.models.model import ModelSource, load_model
from ndg_rl.rewards.registry import RewardSource, resolve_reward
from ndg_rl.rewards.scoring import score_components

_PROBES: list[tuple[tuple[str, ...], str]] = [
    (("Have you seen the new film?",), "Yes, twice. Did you like it?"),
    (("Hi!", "Hello."), "I don't know."),
    (("Where do you live?",), ""),
    ((), "Good morning!"),
    (("",), "..."),
    (("Tea?", "No.", "Coffee?", "Never."), "Tea?"),
    (("Say something.",), "la " * 80),
    (("\u00bfQu\u00e9 tal?",), "\u5f88\u597d \U0001f642 <b>\n\ufffd"),
    (("Who won the game last night?", "Our team did."), "Great, I thought that they would lose 3 to 1."),
]


def check_reward(reward: RewardSource, model: ModelSource = None, tolerance: float = 1e-3) -> None:
    """Raise `PluginError` unless `reward` returns one finite number per turn, independent of the batch.

    The probe turns are scored twice, then in a permuted order, then one at a time; the results must agree within
    `tolerance`. They include an empty reply, an overlong reply and an empty history. If `model` is a name or a
    path, it is loaded in fp32.
    """
    resolved_reward, scoring_model = resolve_reward(reward), load_model(model, precision="fp32")

    def score_probes(rows: Sequence[int]) -> np.ndarray:
        histories, replies = zip(*(_PROBES[row] for row in rows), strict=True)
        done_flags = [row % 2 == 0 for row in rows]
        return score_components(histories, replies, resolved_reward, scoring_model, done=done_flags).total

    all_rows = list(range(len(_PROBES)))
    permutation = all_rows[3::-1] + all_rows[5:] + all_rows[4:5]
    expected_scores = score_probes(all_rows)
    trials = {
        "is not deterministic: on a second call": score_probes(all_rows),
        "depends on the order of the batch: after a permutation": score_probes(permutation)[
            np.argsort(permutation)
        ],
        "depends on the other rows of the batch: at batch size 1": np.concatenate(
            [score_probes([row]) for row in all_rows]
        ),
    }
    for violation, scores in trials.items():
        is_close = np.isclose(expected_scores, scores, rtol=tolerance, atol=tolerance)
        if len(mismatched_rows := np.flatnonzero(~is_close)):
            row = mismatched_rows[0]
            raise PluginError(
                f"The reward '{resolved_reward.label}' {violation}, "
                f"the reply {_PROBES[row][1]!r:.60} scored {scores[row]:g}; expected {expected_scores[row]:g}."
            )
