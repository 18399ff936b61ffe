"""Scripted negotiators for Deal or No Deal, which make counteroffers, refuse, and walk away."""

import functools
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from ndg_rl.decoding.protocol import DialogueBatch, ReplyGenerator
from ndg_rl.decoding.utterances import Utterances
from ndg_rl.models.model import Model
from ndg_rl.models.streams import Keys
from ndg_rl.tasks.deal_choice import SideView, get_share_classifier
from ndg_rl.tasks.deal_rules import (
    ITEM_NAMES,
    NO_DEAL_TOKEN,
    SELECTION_TOKEN,
    Share,
    compute_complement,
    compute_share_value,
    enumerate_opponent_valuations,
    enumerate_shares,
    parse_brief,
)

OFFER_PATTERN = re.compile(r"book|hat|ball|\b(rest|everything|all|each)\b", re.IGNORECASE)
_ACCEPTANCE_PATTERN = re.compile(
    r"\b(deal|ok|okay|k|yes|sure|fine|good|great|works?|agreed?|alright|thanks?|perfect)\b", re.IGNORECASE
)
REFUSAL_PATTERN = re.compile(r"\b(no|not|nope|cannot|sorry)\b|(n'|can|don|doesn|won)t\b", re.IGNORECASE)
CLAIM_LOG_ODDS, REFUSAL_LOG_ODDS = 0.8, -0.3
"""The log-odds that a valuation gains per point that it gives to a share that the other side claimed, or refused."""


class Position(NamedTuple):
    """A negotiator's position at one turn, in its own points."""

    min_accepted_points: int
    min_proposed_points: int | None
    """The lowest value of its counteroffer, or None if it walks away instead."""


Strategy = Callable[[int, Sequence[int], np.random.Generator], Position]
"""A function of the index of the negotiator's turn, the values of the offers that it received, and a generator."""


@dataclass(frozen=True)
class Schedule:
    """A strategy that depends only on the turn index. It walks away after its last proposal."""

    min_accepted_points: tuple[int, ...]
    min_proposed_points: tuple[int, ...]

    def __call__(self, turn_index: int, offered_points: Sequence[int], rng: np.random.Generator) -> Position:
        has_proposal = turn_index < len(self.min_proposed_points)
        return Position(
            self.min_accepted_points[min(turn_index, len(self.min_accepted_points) - 1)],
            self.min_proposed_points[turn_index] if has_proposal else None,
        )


def reciprocate_concessions(
    turn_index: int, offered_points: Sequence[int], rng: np.random.Generator
) -> Position:
    """Start at 8 points, concede as many as the other side has, and walk away after three offers without one."""
    concession = offered_points[-1] - offered_points[0] if offered_points else 0
    points = max(8 - max(concession, 0), 5)
    is_stalled = len(offered_points) >= 3 and offered_points[-1] <= offered_points[-3]
    return Position(points - 1, None if is_stalled or turn_index >= 7 else points)


def refuse_low_offers(turn_index: int, offered_points: Sequence[int], rng: np.random.Generator) -> Position:
    """Accept 5 points, and walk away at the second offer of fewer than 4."""
    has_low_offers = sum(points < 4 for points in offered_points) >= 2
    return Position(5, None if has_low_offers or turn_index >= 5 else 6)


def sample_position(turn_index: int, offered_points: Sequence[int], rng: np.random.Generator) -> Position:
    """Demand 4 to 9 points at random. After the first turn, walk away from 1 refused offer in 4."""
    points = int(rng.integers(4, 10))
    return Position(points, None if turn_index >= 7 or (turn_index and rng.random() < 0.25) else points)


class Wording(NamedTuple):
    proposal: str
    """A template with the fields `own` and `other`, the items of each side."""
    refusal: str
    """The prefix of a counteroffer."""
    acceptance: str


def _format_items(counts: Share, share: Share) -> str:
    # People rarely list all three item types, so the share classifier reads such a list less reliably.
    if all(share) and not all(compute_complement(counts, share)):
        return "the rest"
    phrases = [
        f"{'the' if taken_count == count else taken_count} {name}{'s' * (taken_count > 1)}"
        for name, count, taken_count in zip(ITEM_NAMES, counts, share, strict=True)
        if taken_count
    ]
    return " and ".join(filter(None, [" , ".join(phrases[:-1]), *phrases[-1:]])) or "nothing"


@functools.cache
def format_proposals(counts: Share, template: str) -> dict[str, Share]:
    """Return the proposer's share by text, for each division of `counts` that gives the other side an item."""
    return {
        template.format(
            own=_format_items(counts, share), other=_format_items(counts, compute_complement(counts, share))
        ): share
        for share in enumerate_shares(counts)
        if share != counts
    }


def is_acceptance(text: str) -> bool:
    return bool(_ACCEPTANCE_PATTERN.search(text)) and not REFUSAL_PATTERN.search(text)


def build_speaker_views(dialogues: DialogueBatch) -> list[SideView]:
    """Return the view of the next speaker in each of `dialogues`, from its brief and the turns alone."""
    return [
        SideView(*parse_brief(brief), history, len(history) % 2 == 0)
        for brief, history in zip(dialogues.get_brief_texts(), dialogues.histories, strict=True)
    ]


def parse_offers(views: Sequence[SideView], model: Model) -> list[dict[int, Share]]:
    """Return for each of `views` the share that accepting each turn of the other side gives, by turn index."""
    accepted_views = {
        (row, index): view._replace(history=(*view.history[: index + 1], "deal", SELECTION_TOKEN))
        for row, view in enumerate(views)
        for index in range(view.is_first_speaker, len(view.history), 2)
        if OFFER_PATTERN.search(view.history[index])
    }
    shares = get_share_classifier(model).predict_shares(model, [*accepted_views.values()])
    offers: list[dict[int, Share]] = [{} for _ in views]
    for (row, index), share in zip(accepted_views, shares, strict=True):
        if share:
            offers[row][index] = share
    return offers


def _select_proposal(view: SideView, wording: Wording, offers: Sequence[Share], min_points: int) -> str:
    """Return the proposal of at least `min_points` with the highest expected value to the other side."""
    proposals = format_proposals(view.counts, wording.proposal)
    own_turns = (text.removeprefix(wording.refusal) for text in view.history[-2::-2])
    refused_shares = [proposals[text] for text in own_turns if text in proposals]
    counts = np.array(view.counts)
    valuations = np.array(enumerate_opponent_valuations(view.counts, view.values) or [view.values])
    evidence = CLAIM_LOG_ODDS * (counts - offers[-1] if offers else 0 * counts) + sum(
        REFUSAL_LOG_ODDS * (counts - share) for share in refused_shares
    )
    opponent_values = np.average(valuations, axis=0, weights=np.exp(valuations @ evidence))
    shares = np.array([*proposals.values()])
    own_points, opponent_points = shares @ view.values, (counts - shares) @ opponent_values
    best_index = np.lexsort((own_points, opponent_points.round(6), own_points.clip(max=min_points)))[-1]
    return [*proposals][best_index]


@dataclass(frozen=True, eq=False)
class Negotiator(ReplyGenerator):
    """A script that plays either side. It reads its own brief, and parses offers with the model's share classifier."""

    strategy: Strategy
    wordings: Sequence[Wording]
    """A hash of the brief selects one for each dialogue, so that the wording does not identify the strategy."""

    def generate_turns(self, dialogues: DialogueBatch, keys: Keys, model: Model) -> Utterances:
        views, rngs = build_speaker_views(dialogues), map(np.random.default_rng, keys.tolist())
        texts = map(self._select_turn, views, parse_offers(views, model), rngs, strict=True)
        return Utterances.from_texts(model, [*texts])

    def _select_turn(self, view: SideView, offers: dict[int, Share], rng: np.random.Generator) -> str:
        history = view.history
        wording = self.wordings[zlib.crc32(repr((view.counts, view.values)).encode()) % len(self.wordings)]
        offered_points = [compute_share_value(share, view.values) for share in offers.values()]
        position = self.strategy(len(history) // 2, offered_points, rng)
        if len(history) - 1 in offers:
            if offered_points[-1] >= position.min_accepted_points:
                return SELECTION_TOKEN if history[-2:-1] == (wording.acceptance,) else wording.acceptance
        elif len(history) > 1 and is_acceptance(history[-1]):
            return SELECTION_TOKEN
        if position.min_proposed_points is None:
            return NO_DEAL_TOKEN
        prefix = wording.refusal if len(history) - 1 in offers else ""
        return prefix + _select_proposal(view, wording, [*offers.values()], position.min_proposed_points)


TRAINING_WORDINGS = (
    Wording("i need {own} , you can have {other} .", "no , ", "deal"),
    Wording("you can have {other} if i can have {own}", "i can't do that . ", "okay , deal"),
    Wording("how about i take {own} and you get {other} ?", "", "ok"),
)
_HELD_OUT_WORDINGS = (
    Wording("i would like {own} . you can take {other} .", "sorry , that doesn't work . ", "sounds good"),
    Wording("i'll take {own} . you get {other}", "nope . ", "that works"),
    Wording("can i have {own} and you keep {other} ?", "hmm , ", "sure"),
)
NEGOTIATORS = MappingProxyType(
    {
        "firm": Negotiator(Schedule((7,), (8, 7, 7)), TRAINING_WORDINGS),
        "conceder": Negotiator(Schedule((9, 8, 7, 6, 5, 4), (10, 9, 8, 7, 6)), TRAINING_WORDINGS),
        "deadline": Negotiator(Schedule((6, 5), (7,)), TRAINING_WORDINGS),
        "reciprocal": Negotiator(reciprocate_concessions, _HELD_OUT_WORDINGS),
        "fair": Negotiator(refuse_low_offers, _HELD_OUT_WORDINGS),
        "random": Negotiator(sample_position, _HELD_OUT_WORDINGS),
    }
)
