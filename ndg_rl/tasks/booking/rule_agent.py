"""A rule-based agent that reads keywords. It is the baseline and, with mistakes, the demonstrator."""

import functools
import random
import re
from dataclasses import dataclass, field

from ndg_rl.tasks.booking.database import (
    ANY,
    CONSTRAINTS,
    DETAILS,
    FACTS,
    NO_MATCH,
    SLOT_BY_VALUE,
    VALUES,
    Record,
    parse_call,
)
from ndg_rl.tasks.booking.rules import parse_questions
from ndg_rl.tasks.booking.wording import join_phrases
from ndg_rl.tasks.contract import History

_VALUE = re.compile(rf"\b({'|'.join(SLOT_BY_VALUE)})(?:ly)?\b(?!:)")
_NO_PREFERENCE = re.compile(r"\b(any|anything|anywhere|whatever|care|matter|mind|preference)\b")
_TABLE = re.compile(r"\b(book|reserv|table)")
_FACT_PATTERNS = {"address": "address", "phone": r"phone|their number", "postcode": r"post ?code|postal"}
_NOUNS = {"price": "price range", "people": "party size", "phone": "phone number"}
_QUESTIONS = ("What {} would you like?", "Which {} do you prefer?")
_OFFERS = ("I recommend [name].", "How about [name]?")
_NO_MATCH_REPORT = "Sorry, I found nothing like that."
_CONFIRMATION = "Your table is booked. The reference is [reference]."


@functools.lru_cache(maxsize=2**12)
def parse_values(text: str) -> Record:
    return {SLOT_BY_VALUE[value]: value for value in _VALUE.findall(text.lower())}


@functools.lru_cache(maxsize=2**12)
def parse_requests(text: str) -> tuple[str, ...]:
    return tuple(fact for fact, pattern in _FACT_PATTERNS.items() if re.search(pattern, text.lower()))


@dataclass
class Beliefs:
    values: dict[str, str] = field(default_factory=dict)
    has_changed: bool = False
    """Whether the user has replaced a value since the last search."""
    has_restaurant: bool = False
    needs_table: bool = False
    facts: list[str] = field(default_factory=list)
    """The facts that the user has asked for."""


def track_beliefs(history: History) -> Beliefs:
    """Return what the user has stated in `history`, which is the agent's view and includes its calls."""
    beliefs = Beliefs()
    for agent_text, text in zip(("", *history[1::2]), history[::2], strict=False):
        if call := parse_call(agent_text):
            if call[0] == "search":
                beliefs.has_restaurant, beliefs.has_changed = text.startswith("Found"), False
            continue
        values = {**parse_values(text)}
        beliefs.has_changed |= any(beliefs.values.get(slot, value) != value for slot, value in values.items())
        beliefs.needs_table |= bool(_TABLE.search(text.lower()) or values.keys() & DETAILS)
        beliefs.facts += [fact for fact in parse_requests(text) if fact not in beliefs.facts]
        unanswered = [
            slot for slot in parse_questions(agent_text) if slot in CONSTRAINTS and slot not in values
        ]
        if unanswered and (not values or _NO_PREFERENCE.search(text.lower())):
            values[unanswered[0]] = ANY
        beliefs.values |= values
    return beliefs


@dataclass(frozen=True)
class RuleAgent:
    """Asks for the missing constraints, searches, offers, and then gives facts or books.

    Each field is the probability of a mistake at a turn where it is possible.
    """

    skip_question: float = 0.0
    """Search although a constraint is unknown."""
    ignore_change: float = 0.0
    """Repeat the last offer after the user replaces a constraint."""
    guess_details: float = 0.0
    """Book with random values for the unknown details."""
    give_all_facts: float = 0.0
    """Give all facts, whichever the user asked for."""

    def write_turn(self, history: History, rng: random.Random) -> str:
        """Return the call or the turn, with placeholders, that follows the agent's view `history`."""
        beliefs = track_beliefs(history)
        if len(history) > 1 and parse_call(history[-2]):
            if history[-1].startswith("Booked"):
                return _CONFIRMATION
            return _NO_MATCH_REPORT if history[-1] == NO_MATCH else rng.choice(_OFFERS)
        if beliefs.has_restaurant and (facts := parse_requests(history[-1])):
            facts = FACTS if rng.random() < self.give_all_facts else facts
            return (
                join_phrases([f"the {_NOUNS.get(fact, fact)} is [{fact}]" for fact in facts]).capitalize()
                + "."
            )
        if beliefs.has_changed and rng.random() < self.ignore_change:
            return rng.choice(_OFFERS) if beliefs.has_restaurant else _NO_MATCH_REPORT
        is_booking = beliefs.has_restaurant and beliefs.needs_table
        slots = DETAILS if is_booking else CONSTRAINTS
        missing_nouns = [_NOUNS.get(slot, slot) for slot in slots if slot not in beliefs.values]
        if missing_nouns and rng.random() >= (self.guess_details if is_booking else self.skip_question):
            return rng.choice(_QUESTIONS).format(join_phrases(missing_nouns))
        if is_booking:
            return " ".join(
                ["book", *(beliefs.values.get(slot) or rng.choice(VALUES[slot]) for slot in slots)]
            )
        return " ".join(["search", *(beliefs.values.get(slot, ANY) for slot in slots)])


CARELESS_AGENT = RuleAgent(skip_question=0.5, ignore_change=0.6, guess_details=0.4, give_all_facts=0.6)
