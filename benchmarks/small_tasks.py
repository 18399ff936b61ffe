"""Small tasks with an outcome only, for the bundled model. `benchmarks/sparse.py` trains on them."""

import numpy as np

import ndg_rl
from ndg_rl.tasks.contract import History
from ndg_rl.words import get_word_set


def get_side_words(history: History, side: int) -> set[str]:
    """Return the words of the turns of `side` in `history`, which starts with a one-turn opener."""
    return {word for turn in history[1 + side :: 2] for word in get_word_set(turn)}


class Subjects(ndg_rl.Task):
    """In 8 turns of self-play, each side must mention the subject of the brief, and none of the other three."""

    subjects = ("music", "dogs", "food", "school")

    def draw(self, rng: np.random.Generator) -> str:
        return self.subjects[rng.integers(len(self.subjects))]

    def brief(self, scenario: str, side: int) -> str:
        return f"Bring up {scenario}."

    def outcome(self, scenario: str, history: History, side: int) -> float:
        return float(get_side_words(history, side) & {*self.subjects} == {scenario})


class Elicit(Subjects):
    """The frozen supervised partner must mention the subject of side 0's brief, which side 0 may say too."""

    subjects = ("movies", "work", "family")
    partner = "supervised"
    temperature = 0.5

    def brief(self, scenario: str, side: int) -> str:
        return "" if side else f"Get your partner to talk about {scenario}."

    def outcome(self, scenario: str, history: History, side: int) -> float:
        return float(get_side_words(history, 1) & {*self.subjects} == {scenario})


class Farewell(ndg_rl.Task):
    """The dialogue must last all 6 turns, and only the last one may contain "good". There is no brief."""

    max_turns = 6

    def outcome(self, scenario: None, history: History, side: int) -> float:
        return float(["good" in get_word_set(turn) for turn in history[1:]] == [False] * 5 + [True])
