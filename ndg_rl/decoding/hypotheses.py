"""Candidate replies with their score terms, and the objective that combines those terms."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ndg_rl.decoding.settings import Decoding
from ndg_rl.kernels.packing import Indices
from ndg_rl.models.config import MmiWeights
from ndg_rl.models.tokenizer import Tokens, compute_lengths

Scores = NDArray[np.float64]


class Hypotheses(NamedTuple):
    """N replies T to a batch of messages S. Each message has at least one reply."""

    message_indices: Indices
    """`[N]`: the index of each reply's message."""
    tokens: Tokens
    """`[N, T]`"""
    terms: dict[str, Scores]
    """`[N]` arrays. "forward" is log p(T|S) and "length" is |T|. If the objective requires them,
    "language_model" is log p of T's first tokens, and "backward" is log p(S|T)."""

    @classmethod
    def from_tokens(cls, message_indices: Indices, tokens: Tokens, **terms: Scores) -> Hypotheses:
        return cls(message_indices, tokens, {**terms, "length": compute_lengths(tokens).astype(np.float64)})

    def rank_rows(self, scores: Scores) -> Sequence[Indices]:
        """Return each message's row indices in descending order of `scores`. Ties keep their row order."""
        return np.split(
            np.lexsort((-scores, self.message_indices)), np.cumsum(np.bincount(self.message_indices))[:-1]
        )

    def select_best_tokens(self, scores: Scores) -> Tokens:
        """Return the `[B, T]` tokens of each message's best reply under the `[N]` `scores`."""
        return self.tokens[[row_indices[0] for row_indices in self.rank_rows(scores)]]


class Objective(NamedTuple):
    """The scoring function of which beam search and both MMI objectives (Li et al. 2016) are special cases:

    (1 - backward) log p(T|S) + backward log p(S|T) - antilm Σ_{k ≤ threshold} log p(t_k | t_<k) + bonus |T|
    """

    antilm: float = 0.0
    threshold: int = 0
    backward: float = 0.0
    bonus: float = 0.0

    @classmethod
    def from_decoding(cls, decoding_settings: Decoding, model_weights: MmiWeights) -> Objective:
        """Return the objective of `decoding_settings`, using `model_weights` for the fields that it leaves as None."""
        if decoding_settings.decode == "mmi-antilm":
            defaults = cls(
                model_weights.antilm_lambda, model_weights.antilm_threshold, bonus=model_weights.antilm_gamma
            )
            overrides = {"antilm": decoding_settings.mmi_lambda, "threshold": decoding_settings.mmi_threshold}
        elif decoding_settings.decode == "mmi-bidi":
            defaults = cls(backward=model_weights.bidi_lambda, bonus=model_weights.bidi_gamma)
            overrides = {"backward": decoding_settings.mmi_lambda}
        else:
            defaults, overrides = cls(), {}
        overrides["bonus"] = decoding_settings.length_bonus
        return defaults._replace(**{name: value for name, value in overrides.items() if value is not None})  # type: ignore[arg-type]

    def __call__(self, hypotheses: Hypotheses) -> Scores:
        weights = {
            "forward": 1 - self.backward,
            "backward": self.backward,
            "language_model": -self.antilm,
            "length": self.bonus,
        }
        return np.sum([weight * hypotheses.terms[name] for name, weight in weights.items() if weight], axis=0)
