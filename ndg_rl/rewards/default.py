"""The default reward: the product of the three criteria of Li et al. 2016, each corrected and mapped to [0, 1].

In a sum, a policy can maximize two terms at the expense of the third. A product is high only if all three are.
"""

from itertools import pairwise

import numpy as np

from ndg_rl.rewards.contract import Product, Reward
from ndg_rl.rewards.lstm_features import compute_backward_pmi
from ndg_rl.rewards.turns import FloatArray, Turns
from ndg_rl.words import REPETITION_THRESHOLD, count_repeated_bigrams

SOFT_WORD_LIMIT = 40
REPETITION_FACTOR, REPETITION_WORD_COUNT = 0.15, 5
GENERIC_FACTOR, SENSIBLE_EXPONENT = 0.4, 4
LIKELIHOOD_WEIGHT, LOGISTIC_MIDPOINT, LOGISTIC_SCALE = 0.3, 2.0, 4.0


def logistic(values: FloatArray) -> FloatArray:
    return np.exp(-np.logaddexp(0, -values.astype(np.float64)))


class Brevity(Reward):
    """Scores 1 / (1 + (word count / 40)^4), and 0 for a reply that is dull or has no words."""

    name = "lm_ease_of_answering"

    def score(self, turns: Turns) -> FloatArray:
        return ~turns.is_dull / (1 + (np.array([*map(len, turns.words)]) / SOFT_WORD_LIMIT) ** 4)


class EaseOfAnswering(Brevity):
    """Rewards a reply a that is unlikely to get a dull answer.

    It is `Brevity` / (1 + P(dull | history, a) / (`tolerance` × P(dull))). The −log p of Li et al. 2016 is
    unbounded, and is highest for out-of-distribution text. This is bounded, and normalized by the prior P(dull), so
    it applies to any corpus.
    """

    name = "ease_of_answering"
    needs = ("dull",)

    def __init__(self, tolerance: float = 20.0) -> None:
        self.tolerance = tolerance

    def score(self, turns: Turns) -> FloatArray:
        dull_log_probs = np.logaddexp.reduce(turns.dull.sum(2), axis=1)
        ease_factor = logistic(np.log(self.tolerance) + turns.dull_replies.log_prob - dull_log_probs)
        return ease_factor * super().score(turns)


class InformationFlow(Reward):
    """Rewards new content: novelty × (1 − exp(−distinct word count / `typical_words`)) × 0.15^repetitions.

    Novelty falls linearly from 1 to 0 as the reply's word overlap with an earlier turn rises from `free_overlap`
    to 0.8. A repetition is a word that occurs twice in succession, or a repeated bigram. It counts
    (5 / word count)² in a reply of over 5 words, where it is often natural. Li et al. 2016 compare encoder states
    with one turn only, which misses copies of the partner's turn, longer cycles, and repetition within the reply.
    """

    name = "information_flow"

    def __init__(self, free_overlap: float = 0.4, typical_words: float = 2.0) -> None:
        self.free_overlap, self.typical_words = free_overlap, typical_words

    def score(self, turns: Turns) -> FloatArray:
        novelty = ((REPETITION_THRESHOLD - turns.overlaps) / (REPETITION_THRESHOLD - self.free_overlap)).clip(
            0, 1
        )
        repetition_counts = [
            count_repeated_bigrams(words) + sum(word == next_word for word, next_word in pairwise(words))
            for words in turns.words
        ]
        content_factor = 1 - np.exp(
            -np.array([len(set(words)) for words in turns.words]) / self.typical_words
        )
        word_counts = np.maximum([*map(len, turns.words)], REPETITION_WORD_COUNT)
        repetitions = np.array(repetition_counts) * (REPETITION_WORD_COUNT / word_counts) ** 2
        return novelty * content_factor * REPETITION_FACTOR**repetitions


class MmiCoherence(Reward):
    """Scores σ((0.3 log p(a | history) + log p(q | a) − log p(q) − 2) / 4) under the LSTM, in any language.

    The log-likelihood is summed over tokens, because a small model's error rate grows with reply length.
    """

    name = "mmi_coherence"
    needs = ("forward", "backward", "message_language_model")

    def score(self, turns: Turns) -> FloatArray:
        mmi_scores = LIKELIHOOD_WEIGHT * turns.forward.sum(1) + compute_backward_pmi(turns).sum(1)
        return logistic((mmi_scores - LOGISTIC_MIDPOINT) / LOGISTIC_SCALE)


class Coherence(MmiCoherence):
    """Scores sensible⁴ × relevant × (0.4 + 0.6 specific), from `Turns.ratings`.

    Without the power, a specific reply that is probably wrong would outscore a generic one that is certainly right.
    The reward model reads English only, so a model in another language gets `MmiCoherence`.
    """

    name = "coherence"

    def get_required_scores(self, turns: Turns) -> tuple[str, ...]:
        return () if turns.model.is_english else self.needs

    def score(self, turns: Turns) -> FloatArray:
        if not turns.model.is_english:
            return super().score(turns)
        sensible, specific, relevant = turns.ratings
        return sensible**SENSIBLE_EXPONENT * relevant * (GENERIC_FACTOR + (1 - GENERIC_FACTOR) * specific)


class Sense(Reward):
    """Scores the reward model's probability that an English reply is sensible, whether or not it is generic."""

    name = "sense"

    def score(self, turns: Turns) -> FloatArray:
        return turns.ratings.sensible


DEFAULT_REWARD = Product(EaseOfAnswering(), InformationFlow(), Coherence(), name="default")
LM_DEFAULT_REWARD = Product(Brevity(), *DEFAULT_REWARD.children[1:], name="lm_default")
"""`default` without the LSTM's prediction of a dull answer. In English, it depends on the text alone."""
