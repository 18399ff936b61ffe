"""Reader for MultiWOZ (Budzianowski et al. 2018) in ConvLab-3's format, for the task `booking`.

A dialogue's scenario holds one user's sentence per dialogue act, with its values replaced by `{slot}`. The sentence
is the dialogue's own if it has that act, and otherwise is sampled from the same split.
"""

import random
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ndg_rl.corpus.dialogue import SPLIT_NAMES, Record
from ndg_rl.corpus.formats.json_values import read_json_sequence
from ndg_rl.corpus.source import Source
from ndg_rl.words import words

_CONSTRAINTS = {"food": "food", "area": "area", "price range": "price"}
_DETAILS = {"book day": "day", "book time": "time", "book people": "people"}
_FACT_PATTERNS = {"address": "address", "phone": "phone", "postcode": r"post ?code|postal"}
_TABLE = re.compile(r"book|reserv|table", re.IGNORECASE)
_SLOT_NOUN = re.compile(r"food|cuisine|type|area|town|location|where|price|cost", re.IGNORECASE)
_NO_PREFERENCE = re.compile(r"(n't|not) (really )?(matter|care|mind)|preference", re.IGNORECASE)
_COMMON_VALUE = re.compile(
    r"\d|north|south|\beast|\bwest|cent(re|er)|expensive|cheap|moderate|(mon|tues|wednes|thurs|fri|satur|sun)day",
    re.IGNORECASE,
)
_MISLABELLED_VALUES = frozenset(["ask", "many", "person", "restaurant", "restaurants", "yes"])
"""Ordinary words that the corpus annotates as a name or a food."""
_FIELD = re.compile(r"\{\w+\}")


def matches_format(source: Source, head_lines: list[str]) -> bool:
    return bool(re.match(r'\[\s*\{\s*"dataset"\s*:\s*"multiwoz', "".join(head_lines[:3])))


def read_records(source: Source) -> Iterator[Record]:
    """Yield the dialogues whose only domain is the restaurant."""
    records, dialogue_templates, known_values = [], [], set[str]()
    for line_number, dialogue in read_json_sequence(source, "[]"):
        try:
            if {*dialogue["domains"]} - {"general"} != {"restaurant"}:
                source.summary.dropped_dialogues["not about restaurants alone"] += 1
                continue
            turns = [(str(turn["speaker"]), str(turn["utterance"])) for turn in dialogue["turns"]]
            records.append(Record(turns, line_number, SPLIT_NAMES[dialogue["data_split"]]))
            dialogue_templates.append([*filter(None, map(_extract_template, dialogue["turns"]))])
            known_values.update(
                " ".join(words(act["value"]))
                for turn in dialogue["turns"]
                for act in turn["dialogue_acts"]["non-categorical"]
                if act["slot"] in ("name", "food") and "start" in act
            )
        except AttributeError, KeyError, TypeError:
            raise source.make_error(
                line_number,
                'expected a dialogue of ConvLab-3, with "data_split", "domains" and annotated "turns".',
            ) from None
    known_values -= _MISLABELLED_VALUES
    dialogue_templates = [
        [(act, template) for act, template in templates if not _has_literal_value(template, known_values)]
        for templates in dialogue_templates
    ]
    split_templates: dict[str | None, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for record, templates in zip(records, dialogue_templates, strict=True):
        for act, template in templates:
            split_templates[record.split][act].append(template)
    for index, (record, templates) in enumerate(zip(records, dialogue_templates, strict=True)):
        rng = random.Random(index)
        sampled_templates = {act: rng.choice(texts) for act, texts in split_templates[record.split].items()}
        scenario = {"seed": index, "sentences": sampled_templates | dict(templates)}
        yield record._replace(task={"scenario": scenario, "opener_turns": 1})


def _has_literal_value(template: str, known_values: set[str]) -> bool:
    """Return whether `template` has a value that the annotation missed, which could contradict a goal."""
    text = _FIELD.sub("", template)
    tokens = words(text)
    phrases = (" ".join(tokens[start : start + size]) for start in range(len(tokens)) for size in (1, 2, 3))
    return bool(_COMMON_VALUE.search(text)) or not known_values.isdisjoint(phrases)


def _extract_template(turn: dict[str, Any]) -> tuple[str, str] | None:
    """Return the act and the template of a user's `turn`, or None if its text and annotation do not fit one act."""
    if turn["speaker"] != "user":
        return None
    text = " ".join(turn["utterance"].split())
    acts = [act for group in turn["dialogue_acts"].values() for act in group]
    values = {act["slot"]: act.get("value", "") for act in acts if act["intent"] == "inform"}
    requests = {act["slot"] for act in acts if act["intent"] == "request"}
    mentioned_facts = {fact for fact, pattern in _FACT_PATTERNS.items() if re.search(pattern, text.lower())}
    if requests != mentioned_facts or bool(requests) == bool(values) or "{" in text:
        return None
    slots = [(_CONSTRAINTS | _DETAILS).get(slot, "") for slot in values]
    has_table = bool(_TABLE.search(text))
    if requests and not has_table:
        intent, slots, values = "request", [*requests], {}
    elif values and values.keys() <= _DETAILS.keys():
        intent = "book" if has_table else "inform"
    elif has_table or not values.keys() <= _CONSTRAINTS.keys():
        return None
    elif [*values.values()] == ["dontcare"]:
        intent, slots, values = "any", slots if _SLOT_NOUN.search(text) else [], {}
    else:
        intent = "inform" if turn["utt_idx"] else "open"
    for slot, value in zip(slots, values.values(), strict=False):
        if (template := _replace_value(text, slot, value)) is None:
            return None
        text = template
    if intent != "any" and _NO_PREFERENCE.search(text):
        return None
    return " ".join([intent, *sorted(slots)]), text


def _replace_value(text: str, slot: str, value: str) -> str | None:
    """Return `text` with `value` replaced by a field for `slot`, or None if `text` does not contain it."""

    def get_field(match: re.Match[str]) -> str:
        return "{priced}" if match[1] else f"{{{slot.title() if match[0][0].isupper() else slot}}}"

    template, count = re.subn(rf"(?i)(?<![\w:]){re.escape(value)}(ly priced)?(?![\w:])", get_field, text)
    return template if count and value else None
