"""A reward that reads the partner's answer. Use it as `rewards/draws_out.py:draws_out`."""

TARGET_WORD_COUNT = 12


def draws_out(turn):
    """Return the word count of `turn.answer` divided by `TARGET_WORD_COUNT`, capped at 1."""
    return min(len(turn.answer.split()) / TARGET_WORD_COUNT, 1.0)
