"""Goals, and the rule for success. The rule reads the public turns and the tools' state, so it holds for any user."""

import functools
import random
import re
from collections.abc import Mapping
from typing import NamedTuple

from ndg_rl.errors import InputError
from ndg_rl.tasks.booking.database import (
    ANY,
    CONSTRAINTS,
    DETAILS,
    FACTS,
    VALUES,
    Record,
    Scenario,
    State,
    satisfies,
)
from ndg_rl.tasks.contract import History

MAX_AGENT_TURNS = 10
MAX_MISSES = 2
"""The number of unsuitable offers and reports of no match that the user tolerates."""
SUCCESS = "success"

_NO_MATCH_REPORT = re.compile(
    r"\b(nothing|no (match|matches|such|restaurants?|results?))\b|(n't|not) find", re.IGNORECASE
)
_SLOT_KEYWORD = re.compile(
    r"\b(?:(?P<food>food|cuisine)|(?P<area>area|where|location|part of town)|(?P<price>price|budget)"
    r"|(?P<day>day|date)|(?P<time>time)|(?P<people>people|how many|guests|party))\b",
    re.IGNORECASE,
)


def draw_scenario(seed: int) -> dict[str, object]:
    """Return the goal of `seed`. The seed also determines the database and the scripted users' choices."""
    rng = random.Random(f"goal {seed}")
    constraints = {slot: rng.choice(VALUES[slot]) for slot in CONSTRAINTS}
    if rng.random() < 0.5:
        constraints[rng.choice(CONSTRAINTS)] = ANY
    slot = rng.choice([slot for slot in CONSTRAINTS if constraints[slot] != ANY])
    first_choice = {slot: rng.choice([value for value in VALUES[slot] if value != constraints[slot]])}
    has_table = rng.random() < 0.5
    return {
        "seed": seed,
        "constraints": constraints,
        "first_choice": first_choice,
        "table": {slot: rng.choice(VALUES[slot]) for slot in DETAILS} if has_table else {},
        "facts": [] if has_table else rng.sample(FACTS, rng.choice((1, 1, 2, 2, 3))),
    }


def validate_scenario(scenario: object) -> None:
    """Raise `InputError` unless `scenario` has the form that `draw_scenario` returns."""

    def has_known_values(record: Record) -> bool:
        return all(value in VALUES.get(slot, ()) for slot, value in record.items())

    match scenario:
        case {
            "seed": int(),
            "constraints": Mapping() as constraints,
            "first_choice": Mapping() as first_choice,
            "table": Mapping() as table,
            "facts": [*facts],
        }:
            preferences = {slot: value for slot, value in constraints.items() if value != ANY}
            if (
                constraints.keys() == {*CONSTRAINTS}
                and len(first_choice) == 1
                and first_choice.keys() <= preferences.keys()
                and ({*table}, bool(facts)) in (({*DETAILS}, False), (set(), True))
                and all(fact in FACTS for fact in facts)
                and all(map(has_known_values, (preferences, first_choice, table)))
            ):
                return
    raise InputError(f"The scenario is {scenario!r:.200}; expected one such as {draw_scenario(0)}.")


@functools.lru_cache(maxsize=2**12)
def parse_questions(text: str) -> tuple[str, ...]:
    """Return the slots that the agent's `text` asks about, in their order of first mention."""
    return tuple(dict.fromkeys(str(match.lastgroup) for match in _SLOT_KEYWORD.finditer(text)))


@functools.lru_cache(maxsize=2**12)
def reports_no_match(text: str) -> bool:
    return bool(_NO_MATCH_REPORT.search(text))


class Progress(NamedTuple):
    offer: Record | None
    """The restaurant that the agent named last."""
    is_accepted: bool
    """Whether `offer` satisfies the goal's constraints."""
    has_new_offer: bool
    """Whether the agent's last turn made a new offer, or was a miss."""
    miss_count: int
    missing_facts: list[str]
    ending: str
    """`SUCCESS`, a reason for failure, or "" if the dialogue can continue."""


def compute_progress(scenario: Scenario, history: History, state: State) -> Progress:
    """Evaluate the agent's turns, which are at the odd indices of the public `history`."""
    offer, is_accepted, has_new_offer, miss_count = None, False, False, 0
    told_facts, has_wrong_fact = set[str](), False
    for text in history[1::2]:
        previous_offer, previous_miss_count = offer, miss_count
        named_restaurants = [restaurant for restaurant in state["found"] if restaurant["name"] in text]
        for restaurant in sorted(named_restaurants, key=lambda restaurant: text.rfind(restaurant["name"])):
            offer, is_accepted = restaurant, satisfies(restaurant, scenario["constraints"])
            miss_count += not is_accepted
        miss_count += not (named_restaurants or is_accepted) and reports_no_match(text)
        has_new_offer = offer is not previous_offer or miss_count > previous_miss_count
        if offer is not previous_offer:
            told_facts.clear()
        for fact in FACTS:
            owners = [restaurant for restaurant in state["found"] if restaurant[fact] in text]
            if owners and offer in owners and fact in scenario["facts"]:
                told_facts.add(fact)
            elif owners:
                has_wrong_fact = True
    missing_facts = [fact for fact in scenario["facts"] if fact not in told_facts]
    ending = ""
    if miss_count > MAX_MISSES:
        ending = "too_many_misses"
    elif has_wrong_fact:
        ending = "wrong_fact"
    elif not _has_valid_bookings(scenario, state):
        ending = "wrong_booking"
    elif offer and is_accepted and not missing_facts and _is_table_confirmed(scenario, history, state, offer):
        ending = SUCCESS
    return Progress(offer, is_accepted, has_new_offer, miss_count, missing_facts, ending)


def _has_valid_bookings(scenario: Scenario, state: State) -> bool:
    """Return whether there is no booking, or only one, with the goal's details at a restaurant that satisfies it."""
    match state["bookings"]:
        case []:
            return True
        case [booking] if scenario["table"] and satisfies(booking, scenario["table"]):
            return any(
                restaurant["name"] == booking["name"] and satisfies(restaurant, scenario["constraints"])
                for restaurant in state["found"]
            )
    return False


def _is_table_confirmed(scenario: Scenario, history: History, state: State, offer: Record) -> bool:
    """Return whether the goal has no table, or the agent gave the reference of a booking at `offer`."""
    return not scenario["table"] or any(
        booking["name"] == offer["name"] and booking["reference"] in text
        for booking in state["bookings"]
        for text in history[1::2]
    )
