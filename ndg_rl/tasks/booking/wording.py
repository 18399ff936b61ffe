"""How users put an intent into words: from templates, or from real people's sentences."""

import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from ndg_rl.errors import InputError
from ndg_rl.tasks.booking.database import ANY, Record

Intent = Literal["open", "inform", "change", "correct", "reject", "book", "request"]

_NO_PREFERENCE_SENTENCE = "I have no preference."
"""MultiWOZ's validation and test dialogues have no sentence for this act."""
_ARTICLE = re.compile(r"\b([Aa])n? (?=([A-Za-z]))")


class Wording(Protocol):
    def write_turn(self, intent: Intent, slots: Sequence[str], values: Record, rng: random.Random) -> str:
        """Return a turn that expresses `intent` about `slots`. `values` holds everything that the user may state."""


def join_phrases(phrases: Sequence[str]) -> str:
    """Return `phrases` as an English list, such as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(phrases[:-1]), *phrases[-1:]]))


def fill_template(template: str, values: Record) -> str:
    """Fill `{slot}`, the capitalized `{Slot}` and the adjective `{priced}` in `template` from `values`."""
    fields = {**values, **{slot.title(): value.title() for slot, value in values.items()}}
    if price := values.get("price"):
        fields["priced"] = "moderately priced" if price == "moderate" else price
    return re.sub(r"\{(\w+)\}", lambda match: fields.get(match[1], match[0]), template)


def _correct_articles(text: str) -> str:
    return _ARTICLE.sub(lambda match: f"{match[1]}{'n' * (match[2].lower() in 'aeio')} ", text)


@dataclass(frozen=True)
class Templates:
    """A wording that inserts one phrase per slot into a sentence. "|" separates the alternatives of a template."""

    sentences: Mapping[str, str]
    """For each intent, and for "book_bare" and "details", sentences with `{}` for the list of phrases."""
    phrases: Mapping[str, str]
    no_preference: str
    """Sentences with `{}` for the name of a slot."""
    prefixes: str = ""
    suffixes: str = ""
    use_conjunction: bool = True

    def write_turn(self, intent: Intent, slots: Sequence[str], values: Record, rng: random.Random) -> str:
        def select(template: str) -> str:
            return rng.choice(template.split("|"))

        phrases = [select(self.phrases[slot]) for slot in slots if values.get(slot) != ANY]
        phrase_list = join_phrases(phrases) if self.use_conjunction else ", ".join(phrases)
        key: str = intent
        if intent == "book" and not slots:
            key = "book_bare"
        elif intent == "inform" and {"day", "time", "people"}.issuperset(slots):
            key = "details"
        sentences = [select(self.sentences[key]).replace("{}", phrase_list)] if phrases or not slots else []
        sentences += [select(self.no_preference).format(slot) for slot in slots if values.get(slot) == ANY]
        text = " ".join(filter(None, [select(self.prefixes), *sentences, select(self.suffixes)]))
        return _correct_articles(fill_template(text, values))


@dataclass(frozen=True)
class RealSentences:
    """A wording that retrieves people's sentences, as `corpus.formats.multiwoz` stores them in a scenario."""

    templates: Mapping[str, str]
    """A sentence for each dialogue act, which is an intent followed by its slots, as in "inform area food"."""

    def write_turn(self, intent: Intent, slots: Sequence[str], values: Record, rng: random.Random) -> str:
        remaining_slots, sentences = {slot for slot in slots if values.get(slot) != ANY}, list[str]()
        allowed_slots = {*slots} if intent == "request" else {slot for slot in values if values[slot] != ANY}
        while remaining_slots:
            is_specific = intent == "request" or (intent in ("open", "book") and not sentences)
            act = self._select_act(intent if is_specific else "inform", remaining_slots, allowed_slots)
            sentences.append(self.templates[act])
            remaining_slots -= {*act.split()}
        for slot in slots:
            if values.get(slot) == ANY:
                acts = [act for act in (ANY, f"{ANY} {slot}") if act in self.templates]
                sentences.append(self.templates[rng.choice(acts)] if acts else _NO_PREFERENCE_SENTENCE)
        return _correct_articles(fill_template(" ".join(sentences), values))

    def _select_act(self, intent: str, slots: set[str], allowed_slots: set[str]) -> str:
        """Return the act of `intent` that covers most of `slots`, with the fewest others of `allowed_slots`."""
        if (exact_act := " ".join([intent, *sorted(slots)])) in self.templates:
            return exact_act
        scores = {}
        for act in self.templates:
            act_intent, *act_slots = act.split()
            if act_intent == intent and allowed_slots.issuperset(act_slots) and slots & {*act_slots}:
                scores[act] = len(slots & {*act_slots}), -len(act_slots)
        if scores:
            return max(scores, key=scores.__getitem__)
        if intent in ("open", "book"):
            return self._select_act("inform", slots, allowed_slots)
        raise InputError(f"The scenario has no sentence for '{exact_act}'; it has {[*self.templates]}.")


TERSE = Templates(
    {
        "open": "{}|restaurant, {}|need {}",
        "inform": "{}",
        "details": "{}",
        "correct": "no, {}|wrong, {}",
        "book": "book, {}|table, {}|ok book {}",
        "book_bare": "book it|table please",
        "request": "{}?|ok, {}?",
    },
    {
        **{slot: f"{{{slot}}}" for slot in ("food", "area", "price", "day", "time")},
        "people": "{people}|{people} people",
        **{fact: fact for fact in ("address", "phone", "postcode")},
    },
    "any {}|{} whatever",
    use_conjunction=False,
)
FORMAL = Templates(
    {
        "open": "I would like {}.|Could you find me {}?|Good evening. I am hoping for {}.",
        "inform": "I would prefer {}.|Let us say {}.",
        "details": "It would be {}.|Let us say {}.",
        "change": "Actually, I would rather have {}.|On second thought, make that {}.|I have changed my mind: {}.",
        "correct": "No, I asked for {}.|That will not do. I need {}.",
        "book": "Excellent. Please reserve a table {}.|Could you make a booking {}?",
        "request": "Excellent. May I have {}?|Could you tell me {}?",
    },
    {
        "food": "{Food} food|{Food} cuisine",
        "area": "a restaurant in the {area}|the {area} of town",
        "price": "something {priced}|the {price} price range",
        "day": "on {Day}",
        "time": "at {time}",
        "people": "for {people} people|for a party of {people}",
        "address": "the address",
        "phone": "the phone number|the telephone number",
        "postcode": "the postcode",
    },
    "I have no preference about the {}.|The {} does not matter.",
)
CASUAL = Templates(
    {
        "open": "Hi, I'm after {}.|Hey, got {}?|I feel like {}.",
        "inform": "Oh, {}.|Um, {} I guess.|Maybe {}?",
        "details": "Oh, {}.|Um, {} I guess.|Let's do {}.",
        "reject": "Hmm, that's not what I'm after.|Nah, not that one.|No, that's no good.",
        "book": "Cool, can you get us a table {}?|Nice, book us in {}.",
        "book_bare": "Cool, can you get us a table?|Nice, let's book it.",
        "request": "Cool, what's {}?|Got {}?",
    },
    {
        "food": "some {food} food|something {food}",
        "area": "somewhere in the {area}|the {area} side",
        "price": "somewhere {price}|a {priced} place",
        "day": "this {day}|{day}",
        "time": "around {time}|{time}",
        "people": "for {people}|for {people} of us",
        "address": "their address",
        "phone": "their number|their phone number",
        "postcode": "their postcode",
    },
    "I don't care about the {}.|Any {} is fine.|I don't mind.",
)
CHATTY = Templates(
    {
        "open": "We were wondering about {}.|Where should one go for {}?|Our hearts are set on {}.",
        "inform": "Everyone votes for {}.|Put us down for {}.",
        "details": "Everyone can make it {}.|Put us down {}.",
        "change": "Wait, scrap that, now they all want {}.|Change of plan, we're going with {}.",
        "correct": "That misses the mark, it has to be {}.|Not quite, remember we wanted {}.",
        "book": "Sold! Grab us a reservation {}.|Marvellous, hold a table {}.",
        "request": "I'd better jot down {}.|Do read me {}.",
    },
    {
        "food": "proper {Food} cooking|a {Food} meal",
        "area": "a spot over in the {area}|the {area} end of the city",
        "price": "a menu that's {price}|a {priced} night out",
        "day": "next {Day}|come {Day}",
        "time": "by {time}|at {time} sharp",
        "people": "with {people} seats|as a group of {people}",
        "address": "the street address",
        "phone": "a phone number to ring",
        "postcode": "the postcode for the taxi",
    },
    "We're easy about the {}.|Honestly, any {} suits us.",
    prefixes="|Right then.|Sorry, the dog was barking.|My cousins are visiting, you see.",
    suffixes="|You're a star.|It's been such a long week.|I do hope the rain holds off.",
)
