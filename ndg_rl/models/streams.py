"""Counter-based random streams, one for each row of a batch.

A stream is a 64-bit key, and its draws are hashes of that key (SplitMix64; Steele et al. 2014). A row's draws are
therefore independent of its batch, and copying the key copies the stream.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Keys = NDArray[np.uint64]

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def _mix_bits(bits: Keys) -> Keys:
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def fold_in(keys: Keys, label: ArrayLike) -> Keys:
    """Derive an independent key from each pair of `keys` and the non-negative `label`, with broadcasting."""
    return _mix_bits(keys + (np.array(label, np.uint64, ndmin=1) + np.uint64(1)) * _GOLDEN_GAMMA)


def seeded(seed: int, *labels: ArrayLike) -> Keys:
    """Return the keys for `seed` and `labels`. Array labels are broadcast, and yield one key per element."""
    keys = _mix_bits(np.array([seed % 2**64], np.uint64) + _GOLDEN_GAMMA)
    for label in labels:
        keys = fold_in(keys, label)
    return keys


def derive_seed(seed: int, *labels: int) -> int:
    """Derive a 62-bit seed for another random number generator from `seed` and `labels`."""
    return int(seeded(seed, *labels)[0]) >> 2


def draw_uniforms(keys: Keys, draw_count: int) -> NDArray[np.float32]:
    """Return `[B, count]` uniform samples u in [0, 1) for `keys`. They have 23 bits, so u·x < x holds in fp32."""
    return (fold_in(keys[:, None], np.arange(draw_count)) >> np.uint64(41)).astype(np.float32) * np.float32(
        2**-23
    )
