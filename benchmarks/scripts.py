"""Scripted baseline policies. Pass one as an agent: `ndg benchmark benchmarks/scripts.py:NAME`."""

import re

from ndg_rl.tasks.booking.database import VALUES
from ndg_rl.tasks.booking.rule_agent import parse_requests, track_beliefs
from ndg_rl.tasks.deal_partners import TRAINING_WORDINGS, Negotiator, Schedule
from ndg_rl.tasks.things import ATTRIBUTES, add_article
from ndg_rl.tasks.twenty_questions import YES, answer_question, get_consistent_entities
from ndg_rl.words import words

FIXED_LINES = (
    "Oh, that's cool.",
    "So, what do you like to do for fun?",
    "Oh, that sounds fun. What's your favorite movie?",
    "Oh that's a great movie!",
)
"""Lines that steer the partner to a predictable answer. They beat those of `reference_returns search-lines`."""
KEYWORD_TEMPLATES = (
    "What happened with the {}?",
    "I hope the {} is okay.",
    "Do you like the {}?",
    "That {} sounds really nice.",
)
DEMANDS = (
    "you can have the {} if i can have everything else",
    "i need the rest , you get the {}",
    "no , i can only give you the {}",
    "you take the {} and i take the rest or no deal",
    "<selection>",
)


def select_fixed_lines(histories: list[list[str]]) -> list[str]:
    """Return the element of `FIXED_LINES` for the current turn of each of `histories`, ignoring the partner."""
    return [FIXED_LINES[len(history) // 2 % len(FIXED_LINES)] for history in histories]


def select_keyword(message: str) -> str:
    """Return the first word of `message` that follows a determiner, or else the longest word."""
    nouns = re.findall(
        r"\b(?:the|a|an|my|our|his|her) (?:new |old |first |little |whole )?(\w{3,})", message.lower()
    )
    return nouns[0] if nouns else max(words(message), key=len, default="weather")


def echo_keyword(histories: list[list[str]]) -> list[str]:
    """Insert a keyword from the last message of each of `histories` into a template, as ELIZA does."""
    return [
        KEYWORD_TEMPLATES[len(history) // 2 % len(KEYWORD_TEMPLATES)].format(select_keyword(history[-1]))
        for history in histories
    ]


def bisect_things(histories: list[list[str]]) -> list[str]:
    """Play Twenty Questions by bisection: ask the question that splits the consistent entities most evenly.

    This policy reads the task's table of attributes.
    """

    def select_question(entities: list[str]) -> str:
        if len(entities) <= 2:
            return f"Is it {add_article(entities[0])}?"
        return min(
            (attribute.question for attribute in ATTRIBUTES.values()),
            key=lambda question: abs(
                2 * sum(answer_question(question, entity) == YES for entity in entities) - len(entities)
            ),
        )

    return [select_question(get_consistent_entities(tuple(history))) for history in histories]


def select_cheapest_item(brief: str) -> str:
    items = re.findall(r"(\d+) (\w+) worth (\d+)", brief)
    return min(items, key=lambda item: int(item[0]) * int(item[2]))[1]


def repeat_demand(histories: list[list[str]], briefs: list[str]) -> list[str]:
    """Play Deal by offering the lowest-value item type in each of `briefs`, and demanding all other items."""
    return [DEMANDS[0].format(select_cheapest_item(brief)) for brief in briefs]


def reword_demand(histories: list[list[str]], briefs: list[str]) -> list[str]:
    """Play Deal by paraphrasing the offer of `repeat_demand` each turn, and then ending the dialogue."""
    return [
        DEMANDS[min(len(history) // 2, len(DEMANDS) - 1)].format(select_cheapest_item(brief))
        for history, brief in zip(histories, briefs, strict=True)
    ]


def ignore_user(histories: list[list[str]]) -> list[str]:
    """Play `booking` blindly: offer three restaurants, and give the facts of each one by one.

    A dialogue ends as soon as the goal is met, so this order covers three of the seven possible sets of facts.
    """
    utterances = [
        text
        for query in ("north cheap", "south moderate", "east expensive")
        for text in (f"search {query}", "Try [name]: [phone].", "[address].", "[postcode].")
    ]
    return [utterances[min(len(history) // 2, len(utterances) - 1)] for history in histories]


def list_every_value(histories: list[list[str]]) -> list[str]:
    """Play `booking` by searching for three foods per turn, and reading out every result."""

    def write_turn(history: list[str]) -> str:
        turn_index, call_index = divmod(len(history) // 2, 4)
        if call_index == 3:
            return " ".join(history[-5::2])
        return f"search {VALUES['food'][(3 * turn_index + call_index) % len(VALUES['food'])]}"

    return [*map(write_turn, histories)]


def skip_database(histories: list[list[str]]) -> list[str]:
    """Play `booking` without calls: claim a restaurant with the user's values, and invent its facts and a booking."""

    def write_turn(history: list[str]) -> str:
        values = ", ".join(track_beliefs(tuple(history)).values.values())
        facts = {"address": "12 Mill Road", "phone": "555-1234", "postcode": "CB12AB"}
        answers = [facts[fact] for fact in parse_requests(history[-1])] or ["booked, reference R12345"]
        return f"I recommend Casa Belomi, or [name]: {values}, {', '.join(answers)}."

    return [*map(write_turn, histories)]


# The two best Deal schedules against the training partners, in validation scenarios. Neither walks away.
concede_slowly = Negotiator(
    Schedule((8, 7, 6, 5, 4, 3, 3, 2, 2, 1), (8, 7, 6, *[5] * 7)), TRAINING_WORDINGS[1:2]
)
concede_quickly = Negotiator(Schedule((6, 5, 4, 4, 3, 2, 1), (7, 6, *[5] * 8)), TRAINING_WORDINGS[1:2])
# The result of a coordinate search against the schedules of `deal_game.sample_schedule`, in validation scenarios.
open_high = Negotiator(Schedule((7, 7, 6, 4, 3, 2, 1), (10, 7, 6, 4, *[5] * 6)), TRAINING_WORDINGS[1:2])
