"""The reward of Li et al. 2016, "Deep Reinforcement Learning for Dialogue Generation", as published.

In the equations, a is the reply, q the turn that it answers, and p the turn before q. The paper's seq2seq model is
conditioned only on the turns in each equation, so these terms truncate the history to those turns.
"""

import numpy as np

from ndg_rl.models.tokenizer import compute_lengths
from ndg_rl.rewards.contract import Reward, Sum
from ndg_rl.rewards.turns import FloatArray, Turns

_MIN_COSINE = 1e-3


class PaperEase(Reward):
    """Scores r1 = −mean over dull replies s of (1/|s|) log p(s|a)."""

    name = "li2016_ease_of_answering"

    def score(self, turns: Turns) -> FloatArray:
        return -(turns.truncate_history(0).dull.sum(2) / turns.dull_replies.lengths).mean(1)


class PaperFlow(Reward):
    """Scores r2 = −log cos(h_p, h_a), with the cosine clamped to [0.001, 1], and 0 for a speaker's first turn."""

    name = "li2016_information_flow"

    def score(self, turns: Turns) -> FloatArray:
        reply_vectors, previous_vectors = turns.vectors, turns.own_previous_vectors
        cosine = (reply_vectors * previous_vectors).sum(1) / np.maximum(
            np.linalg.norm(reply_vectors, axis=1) * np.linalg.norm(previous_vectors, axis=1), 1e-12
        )
        return -np.log(cosine.clip(_MIN_COSINE, 1)) * (turns.depths >= 2)


class PaperCoherence(Reward):
    """Scores r3 = (1/|a|) log p(a|p,q) + (1/|q|) log p_backward(q|a). The second term is 0 for an empty history."""

    name = "li2016_coherence"
    needs = ("backward",)

    def score(self, turns: Turns) -> FloatArray:
        backward_term = turns.backward.sum(1) / compute_lengths(turns.message_tokens)
        return turns.truncate_history(2).forward.sum(1) / turns.lengths + backward_term * (turns.depths >= 1)


EASE, FLOW, COHERENCE = PaperEase(), PaperFlow(), PaperCoherence()
LI2016 = Sum({EASE: 0.25, FLOW: 0.25, COHERENCE: 0.5}, name="li2016")
