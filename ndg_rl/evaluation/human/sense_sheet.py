"""The blind sheet on which a person or a model rates replies as sensible and specific (Adiwardana et al. 2020)."""

import itertools
import random
import re
import string
import textwrap
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ndg_rl import storage
from ndg_rl.corpus.source import Source
from ndg_rl.errors import InputError
from ndg_rl.evaluation.human.key_encoding import decode_key, encode_key
from ndg_rl.evaluation.human.preferences import Preference
from ndg_rl.evaluation.metrics.intervals import Interval, compute_wilson_interval
from ndg_rl.terminal import printable

RUBRIC = """\
Each item is a short chat in which A spoke last, and some replies that B might give, in random order.
Rate each reply on its own, by writing one digit between its brackets:

  0  Confusing, illogical, oddly worded or off topic. If in doubt, 0.
  1  Sensible, but it would fit dozens of messages.
  2  Sensible, and specific to this message.

Save the file as plain text, and leave the key at its end as it is.
"""
MAX_AGENT_COUNT = len(string.ascii_lowercase)

_KEY_HEADING = "Key of this sense sheet:"
_RATING_PATTERN = re.compile(r"\W*(\d+[a-z])[^\w\[]*\[([^\]]*)\]", re.IGNORECASE)
_LABEL_PATTERN = re.compile(r"([\W\d]*?)(?<!\d)(\d+[a-z])(?![a-z])", re.IGNORECASE)
# Matches a rating on a line without a label, with or without brackets.
_UNLABELED_RATING_PATTERN = re.compile(r"\W*[012]\W*$|\W*\[\s*[012]\s*\]")


@dataclass(frozen=True)
class SheetKey:
    study: str
    """A fingerprint of the sheet's text."""
    turn: int
    places: dict[str, tuple[str, ...]]
    """For each agent, the label of its reply to each message, such as "12c"."""
    dialogues: dict[str, tuple[str, ...]]
    """For each label, the history followed by the reply."""


class RatedSheet(NamedTuple):
    """One rater's copy of a sheet."""

    key: SheetKey
    ratings: dict[str, int]
    """The rating of each rated reply, by label."""


@dataclass(frozen=True)
class SenseTally:
    """One agent's rating proportions on one sheet, with 95% intervals over the messages."""

    agent: str
    study: str
    turn: int
    raters: int
    messages: int
    sensible: Interval
    """The proportion of replies that are rated 1 or 2."""
    specific: Interval
    """The proportion of replies that are rated 2."""

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "sensible": self.sensible._asdict(), "specific": self.specific._asdict()}


def build_sense_sheet(
    dialogues: Mapping[str, Sequence[Sequence[str]]], turn: int, seed: int, rubric: str = RUBRIC
) -> tuple[str, SheetKey]:
    """Return the text and key of a sheet for the last turn of each agent's `dialogues`, with replies deduplicated."""
    replies_by_history: dict[tuple[str, ...], dict[str, None]] = defaultdict(dict)
    for *previous_turns, reply in itertools.chain.from_iterable(dialogues.values()):
        replies_by_history[tuple(previous_turns)][reply] = None
    if (reply_count := max(map(len, replies_by_history.values()))) > MAX_AGENT_COUNT:
        raise InputError(
            f"A sheet allows at most {MAX_AGENT_COUNT} replies to one message; got {reply_count}."
        )
    generator, lines, labels_by_dialogue = random.Random(ascii((seed, replies_by_history))), [rubric], {}
    for item_number, history in enumerate(
        generator.sample(list(replies_by_history), len(replies_by_history)), start=1
    ):
        lines += [
            f"{'BA'[(len(history) - index) % 2]}: {printable(text)}" for index, text in enumerate(history)
        ]
        shuffled_replies = generator.sample(
            list(replies_by_history[history]), len(replies_by_history[history])
        )
        for letter, reply in zip(string.ascii_lowercase, shuffled_replies, strict=False):
            labels_by_dialogue[*history, reply] = f"{item_number}{letter}"
            lines.append(f"   {item_number}{letter} [ ] {printable(reply) or '(nothing)'}")
        lines.append("")
    labels_by_agent = {
        name: tuple(labels_by_dialogue[tuple(dialogue)] for dialogue in agent_dialogues)
        for name, agent_dialogues in dialogues.items()
    }
    dialogues_by_label = {label: dialogue for dialogue, label in labels_by_dialogue.items()}
    key = SheetKey(storage.compute_fingerprint(*lines), turn, labels_by_agent, dialogues_by_label)
    return "\n".join([*lines, _KEY_HEADING, *textwrap.wrap(encode_key(key), 100), ""]), key


def is_sense_sheet(path: Path) -> bool:
    """Return whether the text file at `path` has a sheet's key, or a reply's label and brackets."""
    return any(
        line == _KEY_HEADING or _RATING_PATTERN.match(line) for _, line in Source.from_path(path).read_lines()
    )


def read_rated_sheet(path: Path) -> RatedSheet:
    """Read the sheet at `path`, which may have no ratings. Raise for a digit outside the brackets."""
    source = Source.from_path(path)
    lines = source.read_lines()
    body_lines = [*itertools.takewhile(lambda line: line[1] != _KEY_HEADING, lines)]
    if not (encoded_key := "".join(text for _, text in lines)):
        raise InputError(
            f"{path} is not a complete sense sheet: it lacks the key that ndg judge wrote at its end."
        )
    key, ratings = decode_key(SheetKey, encoded_key, path), dict[str, int]()
    for line_number, line in body_lines:
        try:
            if labeled_rating := _parse_rating(unicodedata.normalize("NFKC", line), key):
                label, rating = labeled_rating
                if ratings.setdefault(label, rating) != rating:
                    raise InputError(
                        f"reply {label} is rated both {ratings[label]} and {rating}; expected one rating."
                    )
        except InputError as error:
            raise source.make_error(line_number, error) from None
    return RatedSheet(key, ratings)


def _parse_rating(line: str, key: SheetKey) -> tuple[str, int] | None:
    """Return the label and the rating on `line`, or None if it has no reply or the reply is unrated."""
    if match := _RATING_PATTERN.match(line):
        if match[1].lower() not in key.dialogues:
            raise InputError(f"this sheet has no reply with the label {match[1]:.20}.")
        if digit := match[2].strip():
            if digit not in ("0", "1", "2"):
                raise InputError(f"a rating must be 0, 1 or 2; got {digit!r:.20}.")
            return match[1].lower(), int(digit)
    is_misplaced = bool(_UNLABELED_RATING_PATTERN.match(line))
    if (match := _LABEL_PATTERN.match(line)) and (dialogue := key.dialogues.get(match[2].lower())):
        # An editor may wrap the reply or change its punctuation, but only a rater adds a digit.
        reply = unicodedata.normalize("NFKC", printable(dialogue[-1]))
        expected_digits, actual_digits = (
            re.sub(r"\D", "", text) for text in (reply, match[1] + line[match.end() :])
        )
        is_misplaced = not expected_digits.startswith(actual_digits)
    if is_misplaced:
        raise InputError(f"{line[:40]!r} has a digit outside a reply's brackets. Write it as in: 1a [2]")
    return None


def extract_sheet_preferences(key: SheetKey, ratings: Mapping[str, int]) -> list[Preference]:
    """Return a preference for each pair of replies to one history whose `ratings` differ."""
    labels_by_history = defaultdict(list)
    for label in filter(ratings.__contains__, key.dialogues):
        labels_by_history[key.dialogues[label][:-1]].append(label)
    return [
        Preference(history, key.dialogues[chosen][-1], key.dialogues[rejected][-1])
        for history, labels in labels_by_history.items()
        for chosen, rejected in itertools.permutations(labels, 2)
        if ratings[chosen] > ratings[rejected]
    ]


def tally_sheets(sheets: Sequence[RatedSheet]) -> Iterator[SenseTally]:
    """Tally `sheets`, with each copy of a sheet as one rater.

    A rater's message counts only if every agent's reply to it is rated.
    """
    for study_id, key in {sheet.key.study: sheet.key for sheet in sheets}.items():
        yield from _tally_study(key, [sheet.ratings for sheet in sheets if sheet.key.study == study_id])


def _tally_study(key: SheetKey, ratings_by_rater: list[dict[str, int]]) -> Iterator[SenseTally]:
    # The shape is [raters, agents, messages], and -1 marks a missing rating.
    rating_array = np.array(
        [
            [[ratings.get(label, -1) for label in labels] for labels in key.places.values()]
            for ratings in ratings_by_rater
        ]
    )
    is_complete = (rating_array >= 0).all(1)
    if not (message_count := int((is_rated := is_complete.any(0)).sum())):
        raise InputError(
            f"No message of the sheet {key.study} has all of its replies rated; expected at least 1."
        )
    for agent_index, agent in enumerate(key.places):
        proportions = (
            ((rating_array[:, agent_index] > threshold) & is_complete).sum(0)[is_rated]
            / is_complete.sum(0)[is_rated]
            for threshold in (0, 1)
        )
        intervals = (compute_wilson_interval(float(values.mean()), message_count) for values in proportions)
        yield SenseTally(agent, key.study, key.turn, len(ratings_by_rater), message_count, *intervals)
