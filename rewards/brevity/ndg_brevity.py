"""A reward in a separate package. After `pip install ./rewards/brevity`, use it as `--reward brevity`."""

MAX_WORD_COUNT = 8


def brevity(turn):
    """Return min(`MAX_WORD_COUNT` / word count, 1), or 0 if `turn` has no words."""
    return min(MAX_WORD_COUNT / len(turn.words), 1.0) if turn.words else 0.0
