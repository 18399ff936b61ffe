"""A batched reward that reads the frozen models' scores. Use it as `rewards/specific.py:Specific`."""

import numpy as np

import ndg_rl


class Specific(ndg_rl.Reward):
    """Scores the PMI of the reply and its history, in nats per token, clipped to [0, 1]."""

    name = "specific"
    needs = ("forward", "language_model")

    def score(self, turns):
        pmi = (turns.forward - turns.language_model).sum(1)  # [B, T] log-probabilities, 0 on padding
        return np.clip(pmi / turns.lengths, 0, 1)
