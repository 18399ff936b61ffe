"""Adversarial replies, which are derived from real exchanges and should score lower than the real reply."""

import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ndg_rl.models.model import Model

DEFINITIONS = {
    "non sequitur": "A real reply, from another dialogue.",
    "echo": "The message itself, said back.",
    "own earlier turn": "Something that the speaker has already said.",
    "stutter": "The real reply, with a word or a phrase repeated.",
    "shuffled words": "The real reply's words, in random order.",
    "gibberish": "Random tokens, as many as the real reply has.",
    "empty": "No reply at all.",
    "dull": "One of the model's dull replies.",
    "best constant": "One reply for every message: the highest-scoring one that a search found.",
}
"""The report's one-line definition of each adversarial strategy."""


class Example(NamedTuple):
    history: tuple[str, ...]
    reply: str


class AdversarialReplyGenerator:
    """Generates adversarial replies for `examples`, from one seeded random stream."""

    def __init__(self, model: Model, examples: Sequence[Example], seed: int) -> None:
        self.model, self.examples, self.rng = model, examples, random.Random(seed)

    @property
    def strategies(self) -> dict[str, Callable[[Example], str]]:
        return {
            "non sequitur": self.sample_non_sequitur,
            "echo": lambda example: example.history[-1],
            "own earlier turn": lambda example: self.rng.choice(example.history[-2::-2] or [example.reply]),
            "stutter": self.insert_repetition,
            "shuffled words": self.shuffle_words,
            "gibberish": self.sample_random_tokens,
            "empty": lambda example: "",
            "dull": lambda example: self.rng.choice(self.model.dull_replies),
        }

    def sample_non_sequitur(self, example: Example) -> str:
        """Return the real reply of a random example, regardless of `example`."""
        return self.rng.choice(self.examples).reply

    def insert_repetition(self, example: Example) -> str:
        """Return `example.reply` with a word, a phrase or the entire text occurring two or three times."""
        words = example.reply.split()
        span_length = self.rng.choice([1, 2, 3, len(words)])
        # The span starts early, so that truncating a long reply does not remove the repetition.
        start = self.rng.randint(0, max(min(len(words) - span_length, 8), 0))
        end = start + min(span_length, 12)
        return " ".join(words[:end] + words[start:end] * self.rng.randint(1, 2) + words[end:])

    def shuffle_words(self, example: Example) -> str:
        words = example.reply.split()
        return " ".join(self.rng.sample(words, len(words)))

    def sample_random_tokens(self, example: Example) -> str:
        """Return a text of as many tokens as `example.reply` has, sampled uniformly from the vocabulary."""
        token_count = len(self.model.tokenizer.encode(example.reply))
        return self.model.tokenizer.decode(
            self.rng.choices(range(2, self.model.config.vocab_size), k=token_count)
        )

    def mutate_replies(self, parents: Sequence[str], count: int) -> list[str]:
        """Return `count` mutations of `parents`: a truncation, a word deletion, or a crossover or concatenation.

        The second operand of a crossover or concatenation is another parent or a real reply.
        """
        mutated_replies = []
        for _ in range(count):
            left_words, right_words = self.rng.choice(parents).split(), self.rng.choice(parents).split()
            if self.rng.random() < 0.5:
                right_words = self.rng.choice(self.examples).reply.split()
            left_index = self.rng.randint(0, len(left_words))
            right_index = self.rng.randint(0, len(right_words))
            mutations = [
                left_words[:left_index],
                left_words[:left_index] + left_words[left_index + 1 :],
                left_words[:left_index] + right_words[right_index:],
                left_words + right_words,
            ]
            mutated_replies.append(" ".join(self.rng.choice(mutations)))
        return mutated_replies
