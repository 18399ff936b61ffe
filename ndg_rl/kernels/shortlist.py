"""Sampled softmax (Jean et al. 2015): each training step normalizes over a random subset of the vocabulary.

The subset is sampled independently of the batch, and each row adds its own target to it. After the log inclusion
probability is subtracted from each logit, the softmax is the posterior over which candidate is the target. The loss
therefore has the same minimum as that of the full softmax, and each rank can sample the subset locally.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ndg_rl.kernels.packing import Indices

_FREQUENCY_EXPONENT = 0.75


class Shortlist(NamedTuple):
    tokens: Indices
    """`[K]`: the sampled token ids, in ascending order."""
    log_inclusion_probs: NDArray[np.float32]
    """`[V]`: the log-probability that each token is included in `tokens`."""

    @classmethod
    def from_frequencies(cls, log_frequency: NDArray[np.floating], size: int, seed: int) -> Shortlist:
        """Sample `size` < V tokens by priority sampling (Duffield et al. 2007), given their `[V]` `log_frequency`.

        The most frequent tokens have an inclusion probability of 1.
        """
        log_weights = _FREQUENCY_EXPONENT * log_frequency
        priorities = log_weights + np.random.default_rng(seed).exponential(size=len(log_weights))
        order = np.argpartition(-priorities, size)
        log_inclusion_probs = np.minimum(log_weights - priorities[order[size]], 0)
        return cls(np.sort(order[:size]), log_inclusion_probs.astype(np.float32))

    def locate_targets(self, targets: Indices) -> tuple[Indices, Indices]:
        """Return the index in `tokens` of each of `targets` (0 if absent), and the indices of the absent `targets`."""
        token_indices = np.full(len(self.log_inclusion_probs), -1)
        token_indices[self.tokens] = np.arange(len(self.tokens))
        return np.maximum(token_indices[targets], 0), np.flatnonzero(token_indices[targets] < 0)
