"""A per-turn reward function. Use it as `--reward "default + 0.2 * rewards/asks.py:asks"`."""


def asks(turn):
    return float(turn.text.endswith("?"))
