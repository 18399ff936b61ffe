"""A terminal reward for vocabulary size. Use it as `rewards/covers_ground.py:covers_ground`."""

from ndg_rl.words import words

TARGET_WORD_COUNT = 50


def covers_ground(turn):
    """Return 0 before the terminal step, and then the distinct word count over `TARGET_WORD_COUNT`, capped at 1."""
    if not turn.done:
        return 0.0
    distinct_words = {word for text in (*turn.history, turn.text) for word in words(text)}
    return min(len(distinct_words) / TARGET_WORD_COUNT, 1.0)
