"""The Twenty Questions task, with a limit of eight questions."""

import functools
from types import MappingProxyType

import numpy as np

from ndg_rl.errors import make_unknown_name_error
from ndg_rl.models.model import BUNDLED_DIRECTORY
from ndg_rl.tasks.contract import History, Task
from ndg_rl.tasks.things import ATTRIBUTES, ENTITIES, add_article
from ndg_rl.words import get_word_set

YES, NO, INVALID_QUESTION_ANSWER = "Yes.", "No.", "Ask about one thing."
MAX_QUESTIONS = 8
_EARLY_GUESS_PROBABILITY, _INFORMATIVE_PROBABILITY = 0.3, 0.6

_TOPIC_BY_KEYWORD = {
    **{word: name for name, attribute in ATTRIBUTES.items() for word in attribute.keywords.split()},
    **{entity: entity for entity in ENTITIES},
}
_NEGATIONS = frozenset(["not", "no", "never", "isn't", "doesn't", "can't", "smaller"])
_PERSON_WORDS = frozenset(["person", "human", "man", "woman", "me", "you"])


@functools.lru_cache(maxsize=2**14)
def parse_topic(question: str) -> str | None:
    """Return the single attribute or entity in `question`, or None if keyword matching could answer it incorrectly."""
    question_words = get_word_set(question)
    topics = {_TOPIC_BY_KEYWORD[word] for word in question_words if word in _TOPIC_BY_KEYWORD}
    # In "Does it live in water?", "live" is a verb and does not refer to the attribute "alive".
    topics -= {"alive"} if len(topics) > 1 and "live" in question_words else set()
    if (
        len(topics) != 1
        or question_words & _NEGATIONS
        or ("than" in question_words and not question_words & _PERSON_WORDS)
    ):
        return None
    return topics.pop()


def answer_question(question: str, entity: str) -> str:
    if (topic := parse_topic(question)) is None:
        return INVALID_QUESTION_ANSWER
    return YES if topic == entity or topic in ENTITIES[entity] else NO


def get_consistent_entities(history: History) -> list[str]:
    """Return the entities that are consistent with every answer in `history`, which starts with the opener."""
    pairs = [pair for pair in zip(history[1::2], history[2::2], strict=False) if pair[1] in (YES, NO)]
    return [
        entity
        for entity in ENTITIES
        if all(answer_question(question, entity) == answer for question, answer in pairs)
    ]


def compute_max_wins(entity_mask: int, question_count: int, attribute_masks: tuple[int, ...]) -> int:
    """Return the exact number of entities in `entity_mask` that an optimal strategy names within `question_count`.

    Sets of entities are bit masks. With g a guessed entity and A one of `attribute_masks`, the recurrence is
    wins(S, k) = max(1 + wins(S − {g}, k − 1), wins(S ∩ A, k − 1) + wins(S − A, k − 1)).
    """

    @functools.cache
    def count_wins(candidate_mask: int, remaining_turn_count: int) -> int:
        if not candidate_mask or remaining_turn_count <= 1:
            return int(candidate_mask > 0 and remaining_turn_count == 1)
        # Each additional turn at most doubles the win count, so the search can stop at that upper bound.
        upper_bound, best_win_count = min(candidate_mask.bit_count(), 2 ** (remaining_turn_count - 1)), 0
        subset_masks = {candidate_mask & mask for mask in attribute_masks} - {0, candidate_mask}
        for mask in sorted(
            subset_masks, key=lambda mask: abs(2 * mask.bit_count() - candidate_mask.bit_count())
        ):
            win_count = count_wins(mask, remaining_turn_count - 1) + count_wins(
                candidate_mask ^ mask, remaining_turn_count - 1
            )
            if (best_win_count := max(best_win_count, win_count)) == upper_bound:
                return best_win_count
        guess_masks = (
            1 << bit_index
            for bit_index in range(candidate_mask.bit_length())
            if candidate_mask >> bit_index & 1
        )
        if best_win_count > min(candidate_mask.bit_count() - 1, 2 ** (remaining_turn_count - 2)):
            return best_win_count
        return max(
            best_win_count,
            *(
                1 + count_wins(candidate_mask ^ guess_mask, remaining_turn_count - 1)
                for guess_mask in guess_masks
            ),
        )

    return count_wins(entity_mask, question_count)


class TwentyQuestions(Task):
    """The partner has one of 64 entities as its secret. The agent has eight questions, including the final guess.

    - **Scenario**: the entity's name. Only side 1's brief contains it.
    - **Partner**: scripted. It answers yes or no to a question that names one attribute or one entity.
    - **Ending**: "won", as soon as a question names the secret entity and no other topic.
    - **Outcome**: 1 to both sides for a win, and otherwise 0.
    """

    name = "twenty_questions"
    max_turns = 2 * MAX_QUESTIONS - 1
    model = str(BUNDLED_DIRECTORY / "twenty_questions")
    training = MappingProxyType(
        {
            "lstm": {
                "kl_weight": 0.003,
                "temperature": 0.7,
                "learning_rate": 0.002,
                "validate_every": 50,
                "validation_dialogues": 256,
            },
            "language_model": {
                "reply_tokens": 12,
                "warm_up": 100,
                "batch": 256,
                "minibatch": 384,
                "learning_rate": 3e-4,
                "temperature": 1.2,
                "kl_weight": 0.02,
                "validate_every": 6,
                "validation_dialogues": 64,
            },
        }
    )
    pretraining = MappingProxyType(
        {"vocab_size": 640, "embedding_size": 64, "hidden_size": 160, "max_tokens": 12, "dropout": 0.0}
        | {
            "backward_share": 0.02,
            "blank_share": 0.02,
            "weight_decay": 0.01,
            "batch_tokens": 2048,
            "decay_steps": 14_000,
            "validate_every": 3500,
        }
    )

    def draw(self, rng: np.random.Generator) -> str:
        return [*ENTITIES][rng.integers(len(ENTITIES))]

    def brief(self, scenario: str, side: int) -> str:
        if not isinstance(scenario, str) or scenario not in ENTITIES:
            raise make_unknown_name_error("entity", scenario, ENTITIES)
        if side:
            return f"Answer yes or no about {add_article(scenario)}."
        return "Find out what your partner is thinking of. Ask one yes-or-no question, or guess."

    def opening(self, scenario: str) -> list[str]:
        return ["I am thinking of something."]

    def answer(self, scenario: str, history: History) -> str:
        return answer_question(history[-1], scenario)

    def demonstrate(self, scenario: str, history: History, rng: np.random.Generator) -> str:
        """Guess a consistent entity, often too early, or ask a random new question, which is often uninformative."""
        entities = get_consistent_entities(history) or [*ENTITIES]
        if len(entities) == 1 or len(history) >= self.max_turns or rng.random() < _EARLY_GUESS_PROBABILITY:
            return f"Is it {add_article(entities[rng.integers(len(entities))])}?"
        names = [name for name, attribute in ATTRIBUTES.items() if attribute.question not in history]
        if rng.random() < _INFORMATIVE_PROBABILITY:
            names = [
                name for name in names if len({name in ENTITIES[entity] for entity in entities}) > 1
            ] or names
        return ATTRIBUTES[names[rng.integers(len(names))]].question

    def ending(self, scenario: str, history: History) -> str:
        return "won" if len(history) % 2 == 0 and parse_topic(history[-1]) == scenario else ""

    def outcome(self, scenario: str, history: History, side: int) -> float:
        return float(self.ending(scenario, history) == "won")

    def redraw(self, scenario: str, history: History, side: int, rng: np.random.Generator) -> str:
        entities = [scenario] if side else get_consistent_entities(history) or [*ENTITIES]
        return entities[rng.integers(len(entities))]

    def best_success(self, max_turns: int) -> float:
        attribute_masks = (
            sum(1 << index for index, attributes in enumerate(ENTITIES.values()) if name in attributes)
            for name in ATTRIBUTES
        )
        win_count = compute_max_wins(2 ** len(ENTITIES) - 1, -(-max_turns // 2), tuple(attribute_masks))
        return win_count / len(ENTITIES)
