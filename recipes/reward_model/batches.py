"""Training batches for the reward model: real replies, negatives made from them, and labelled replies."""

import itertools
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ndg_rl.models.reward_model import select_turns
from recipes.reward_model.data import Example, LabelledItem

UNKNOWN = np.nan
"""A target that adds nothing to the loss."""

# Targets for sensible and specific. "specific" is conditional on "sensible".
LABEL_TARGETS = ((0, UNKNOWN), (1, 0), (1, 1))
NEGATIVE_TARGETS = (0.04, UNKNOWN)
SHORT_REPLY_WORDS = 5
ONE_TURN_FRACTION = 0.3
SOURCE_BLOCK_COUNTS = {"corpus": 5, "written": 7}
LABELLED_ITEM_COUNT = 9
"""The labelled histories in a batch, for every two examples in a block."""


@dataclass
class Sources:
    groups: dict[str, Sequence[Sequence[Example]]]
    """For each key of `SOURCE_BLOCK_COUNTS`, its real examples in groups. A block is drawn from one group."""
    labelled: Sequence[LabelledItem]
    malformed: Sequence[Example]
    generic_replies: Sequence[str]


@dataclass
class Batch:
    text_indices: dict[str, int] = field(default_factory=dict)
    """The batch's distinct texts."""
    rows: list[list[int]] = field(default_factory=list)
    """For each example, the indices of its two history turns and its reply."""
    targets: list[tuple[float, float]] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    real_row_indices: list[int] = field(default_factory=list)
    """The rows of real replies, which are one another's negatives in the contrastive loss."""

    def add_example(
        self, history: Sequence[str], reply: str, targets: tuple[float, float], weight: float = 1.0
    ) -> None:
        indices = self.text_indices
        self.rows.append([indices.setdefault(text, len(indices)) for text in select_turns(history, reply)])
        self.targets.append(targets)
        self.weights.append(weight)

    def add_labelled(self, items: Sequence[LabelledItem]) -> None:
        for history, replies, labels in items:
            for reply, label in zip(replies, labels, strict=True):
                self.add_example(history, reply, LABEL_TARGETS[label])

    def add_real(self, examples: Sequence[Example], is_written: bool) -> None:
        """Add each of `examples`, and its history with the reply of the previous one as a negative."""
        for index, (history, reply) in enumerate(examples):
            # A short reply of a corpus may fit any message, so only a label can say whether it is sensible.
            is_long = reply.count(" ") >= SHORT_REPLY_WORDS
            targets = (
                0.97 if is_written or is_long else UNKNOWN,
                0.95 if is_written and is_long else UNKNOWN,
            )
            self.real_row_indices.append(len(self.rows))
            self.add_example(history, reply, targets, 0.5)
            other_history, other_reply = examples[index - 1]
            if other_reply.count(" ") >= SHORT_REPLY_WORDS and other_history[-1] != history[-1]:
                self.add_example(history, other_reply, NEGATIVE_TARGETS, 0.5)


def sample_examples(group: Sequence[Example], count: int, rng: random.Random) -> list[Example]:
    """Return `count` examples of `group`. Some lose their older turn, because an opener has none."""
    return [
        (history[-1:] if rng.random() < ONE_TURN_FRACTION else history, reply)
        for history, reply in rng.choices(group, k=count)
    ]


def sample_batch(sources: Sources, block_size: int, rng: random.Random) -> Batch:
    """Return 12 blocks of `block_size` real examples, with labelled and negative examples in proportion."""
    batch = Batch()
    for name, groups in sources.groups.items():
        for group in rng.choices(groups, [*map(len, groups)], k=SOURCE_BLOCK_COUNTS[name]):
            examples = sample_examples(group, block_size, rng)
            batch.add_real(examples, name == "written")
            for history, _ in itertools.islice(examples, 0, None, 12):
                batch.add_example(history, history[-1], NEGATIVE_TARGETS, 0.3)
                # A generic reply may be sensible here, but is never specific.
                batch.add_example(history, rng.choice(sources.generic_replies), (UNKNOWN, 0), 0.5)
    batch.add_labelled(rng.choices(sources.labelled, k=block_size * LABELLED_ITEM_COUNT // 2))
    for history, reply in rng.choices(sources.malformed, k=2 * block_size):
        batch.add_example(history, reply, NEGATIVE_TARGETS)
    return batch


def corrupt_reply(reply: str, other_turn: str, rng: random.Random) -> str:
    """Return `reply` with one defect of the kinds that a small policy produces. `other_turn` supplies foreign words."""
    words, foreign_words = reply.split() or ["a"], other_turn.split() or ["a"]
    index, foreign_index = rng.randrange(len(words)), rng.randrange(len(foreign_words))
    longest_index = max(range(len(words)), key=lambda position: len(words[position]) + 3 * rng.random())
    foreign_word = max(
        re.findall(r"[\w']+", other_turn) or ["a"], key=lambda word: len(word) + 3 * rng.random()
    )
    match rng.randrange(9):
        case 0:
            words = rng.sample(words, len(words))
        case 1 | 2:
            words[longest_index] = re.sub(r"[\w']+", foreign_word, words[longest_index], count=1)
        case 3 | 4:
            words = words[: index + 1] + foreign_words[foreign_index:]
        case 5:
            words = words + foreign_words
        case 6:
            words = foreign_words[: foreign_index + 1] + words[index:]
        case 7:
            words = words[: index + 1] + words[max(index - rng.randrange(4), 0) :]
        case _:
            words = words[: len(words) // 2 + 1] if rng.random() < 0.5 else words[:index] + words[index + 2 :]
    return " ".join(words)
