"""A replacement for the reward model, whose encoder would take most of the time of a test on a tiny LSTM."""

import functools
import zlib

import numpy as np

from ndg_rl.models.reward_model import Ratings, select_turns
from ndg_rl.rewards.turns import Turns

MAX_TINY_HIDDEN_SIZE = 64
REAL_RATINGS = Turns.ratings


def compute_ratings(turns):
    """Return the real ratings, or for a tiny LSTM, values in [0.5, 1) that hash the same three turns."""
    if turns.model.config.hidden_size > MAX_TINY_HIDDEN_SIZE:
        return REAL_RATINGS.func(turns)
    examples = map(select_turns, turns.histories, turns.texts, strict=True)
    hashes = np.array([zlib.crc32(ascii(example).encode()) for example in examples], np.int64)
    return Ratings(*(0.5 + (hashes >> shift & 255) / 512 for shift in (0, 8, 16)))


def install_tiny_reward_model():
    Turns.ratings = functools.cached_property(compute_ratings)
    Turns.ratings.__set_name__(Turns, "ratings")
