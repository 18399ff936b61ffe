"""The restaurant database, its two tools, and the placeholders that refer to their results."""

import functools
import itertools
import random
import re
from collections.abc import Mapping, Sequence
from typing import Any

RESTAURANT_COUNT = 110
ANY = "any"
"""The value of a constraint on which the user has no preference."""

CONSTRAINTS, DETAILS, FACTS = (
    ("food", "area", "price"),
    ("day", "time", "people"),
    ("address", "phone", "postcode"),
)
VALUES = {
    "food": "british chinese french greek indian italian japanese korean mexican spanish thai turkish".split(),  # noqa: SIM905
    "area": ["centre", "east", "north", "south", "west"],
    "price": ["cheap", "moderate", "expensive"],
    "day": ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"],
    "time": ["12:00", "12:30", "13:00", "18:00", "18:30", "19:00", "19:30", "20:00"],
    "people": ["2", "3", "4", "5", "6", "7", "8"],
}
SLOT_BY_VALUE = {value: slot for slot, values in VALUES.items() for value in values}
NO_MATCH = "No match."

Record = Mapping[str, str]
"""A restaurant or a booking, by slot."""
Scenario = Mapping[str, Any]
State = Mapping[str, Any]
"""`found` lists the restaurants that searches returned, `current` is the last search's, and `bookings` the tables."""
INITIAL_STATE: State = {"found": [], "current": None, "bookings": []}

_CALL = re.compile(r"\s*(search|book)\b(.*)", re.DOTALL)
_PLACEHOLDER = re.compile(r"\[(\w+)\]")
_CATEGORIES = [
    dict(zip(CONSTRAINTS, values, strict=True))
    for values in itertools.product(*(VALUES[slot] for slot in CONSTRAINTS))
]
_NAME_PREFIXES = ("Bistro", "Cafe", "Casa", "Chez", "La")
_SYLLABLES = [consonant + vowel for consonant in "bdlmnrstvz" for vowel in "aeio"]
_STREETS = ("Bridge", "Castle", "Church", "Market", "Mill", "Park", "Station", "Victoria")


def satisfies(record: Record, constraints: Record) -> bool:
    return all(value in (ANY, record[slot]) for slot, value in constraints.items())


def draw_categories(scenario: Scenario) -> list[Record]:
    """Return the food, area and price of each restaurant of `scenario`. At least one satisfies its constraints."""
    rng = random.Random(scenario["seed"])
    categories: list[Record] = [*rng.choices(_CATEGORIES, k=RESTAURANT_COUNT)]
    index = rng.randrange(RESTAURANT_COUNT)
    categories[index] = {
        slot: categories[index][slot] if value == ANY else value
        for slot, value in scenario["constraints"].items()
    }
    return categories


@functools.lru_cache(maxsize=2**10)
def draw_identity(seed: int, index: int) -> Record:
    """Return the name and facts of the restaurant at `index` in the database of `seed`."""
    rng = random.Random(f"{seed} {index}")
    return {
        "name": f"{rng.choice(_NAME_PREFIXES)} {''.join(rng.choices(_SYLLABLES, k=3)).title()}",
        "address": f"{rng.randrange(10, 100)} {rng.choice(_STREETS)} Road",
        "phone": f"555-{rng.randrange(1000, 10_000)}",
        "postcode": f"CB{rng.randrange(10, 100)}{''.join(rng.choices('ABDEFG', k=2))}",
    }


def parse_call(text: str) -> tuple[str, list[str]] | None:
    """Return the tool's name and the lowercase arguments in `text`, or None if `text` is speech."""
    match = _CALL.match(text)
    return (match[1], re.findall(r"\w+(?::\w+)?", match[2].lower())) if match else None


def run_tool(scenario: Scenario, state: State, tool: str, arguments: Sequence[str]) -> tuple[str, State]:
    """Return the result of `tool`, which is "search" or "book", and the new state. An error leaves it unchanged."""
    slots, values = CONSTRAINTS if tool == "search" else DETAILS, dict[str, str]()
    for argument in arguments:
        if argument == ANY:
            continue
        if (slot := SLOT_BY_VALUE.get(argument)) is None or slot not in slots:
            return f"Error: {argument[:20]} is not a value of {', '.join(slots)}.", state
        if values.setdefault(slot, argument) != argument:
            return f"Error: give one value of {slot}.", state
    return (_search_restaurants if tool == "search" else _book_table)(scenario, state, values)


def _search_restaurants(scenario: Scenario, state: State, constraints: Record) -> tuple[str, State]:
    categories, required_items = draw_categories(scenario), constraints.items()
    indices = [index for index, category in enumerate(categories) if required_items <= category.items()]
    if not indices:
        return NO_MATCH, {**state, "current": None}
    restaurant = {**draw_identity(scenario["seed"], indices[0]), **categories[indices[0]]}
    result = (
        "Found {}. First: {name}, {food}, {area}, {price}, {address}, phone {phone}, postcode {postcode}."
    )
    return result.format(len(indices), **restaurant), {
        **state,
        "found": _append_unique(state["found"], restaurant),
        "current": restaurant,
    }


def _book_table(scenario: Scenario, state: State, details: Record) -> tuple[str, State]:
    if state["current"] is None:
        return "Error: find a restaurant first.", state
    if missing_slots := [slot for slot in DETAILS if slot not in details]:
        return f"Error: missing {', '.join(missing_slots)}.", state
    booking = {"name": state["current"]["name"], **{slot: details[slot] for slot in DETAILS}}
    booking["reference"] = f"R{random.Random(f'{scenario["seed"]} {booking}').randrange(10_000, 100_000)}"
    bookings = _append_unique(state["bookings"], booking)
    return f"Booked. Reference {booking['reference']}.", {**state, "bookings": bookings}


def _append_unique(records: Sequence[Record], record: Record) -> list[Record]:
    return [*(other for other in records if other != record), record]


def fill_placeholders(text: str, state: State) -> str:
    """Replace each `[slot]` in `text` by its value in the last search's restaurant or the last booking, if any."""
    if "[" not in text:
        return text
    values = _get_placeholder_values(state)
    return _PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), text)


def restore_placeholders(text: str, state: State) -> str:
    """Invert `fill_placeholders` for the slots whose values differ in every database."""
    values = _get_placeholder_values(state)
    for slot in ("name", *FACTS, "reference"):
        text = text.replace(values[slot], f"[{slot}]") if slot in values else text
    return text


def _get_placeholder_values(state: State) -> Record:
    return {**(state["bookings"][-1] if state["bookings"] else {}), **(state["current"] or {})}
