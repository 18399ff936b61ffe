"""Deal without text: a turn is a division or an acceptance. It is fast enough to train a teacher in seconds.

A share is an index into `enumerate_shares(counts)`. Shapes use B for games, S for shares, V for valuations and T for
one side's turns. The share axis has one more column, `NO_SHARE`, whose points are 0.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ndg_rl.kernels.packing import Indices
from ndg_rl.tasks.deal import Deal
from ndg_rl.tasks.deal_partners import CLAIM_LOG_ODDS, REFUSAL_LOG_ODDS, Schedule, Strategy
from ndg_rl.tasks.deal_rules import Share, enumerate_opponent_valuations, enumerate_shares

type FloatArray = NDArray[np.float32]

TURN_COUNT = Deal.max_turns // 2
_MAX_SHARE_COUNT, _MAX_VALUATION_COUNT = 36, 26
NO_SHARE = ACCEPT = _MAX_SHARE_COUNT
"""The share of a turn without an offer. As an action, it accepts the current offer."""
_BARE_REFUSAL_PROBABILITY = 0.1


def sample_schedule(rng: np.random.Generator) -> Schedule:
    """Return a random training partner. Unlike `reciprocal` and `fair`, it never reacts to the other side's offers."""
    opening_points, final_points = rng.integers(6, 11), rng.integers(4, 9)
    concessions = (rng.integers(4) / 2 * np.arange(TURN_COUNT)).astype(int)
    demands = (opening_points - concessions).clip(min(final_points, opening_points))
    accepted_points, proposal_count = demands - rng.integers(3), rng.integers(1, 7)
    if rng.random() < 0.35:
        proposal_count = TURN_COUNT
        if rng.random() < 0.6:
            # The supervised model never walks away, and often accepts an offer whatever its value.
            accepted_points *= rng.random(TURN_COUNT) > 0.4
    return Schedule(tuple(accepted_points.tolist()), tuple(demands[:proposal_count].tolist()))


@functools.cache
def _tabulate_points(counts: Share, values: Share) -> tuple[FloatArray, FloatArray, FloatArray, int]:
    shares = np.array(enumerate_shares(counts))
    valuations = np.array(enumerate_opponent_valuations(counts, values) or [values])
    points = np.zeros(NO_SHARE + 1, np.float32)
    other_points = np.zeros((_MAX_VALUATION_COUNT, NO_SHARE + 1), np.float32)
    points[: len(shares)] = shares @ values
    other_points[: len(valuations), : len(shares)] = valuations @ (counts - shares).T
    log_prior = np.where(np.arange(_MAX_VALUATION_COUNT) < len(valuations), np.float32(0), -np.inf)
    return points, other_points, log_prior, len(shares) - 1


class Side(NamedTuple):
    """The information that one side has. Shares are those that this side would receive."""

    points: FloatArray
    """`[B, S]`: this side's points."""
    other_points: FloatArray
    """`[B, V, S]`: the other side's points under each valuation that it can have."""
    log_prior: FloatArray
    """`[B, V]`: 0, or −inf on padding."""
    full_shares: Indices
    """`[B]`: the share with all items. The complement of share `i` is this minus `i`."""
    offers: Indices
    """`[B, T]`: the other side's offer before each turn."""
    proposals: Indices
    """`[B, T]`: this side's proposal at each turn."""

    @classmethod
    def from_briefs(cls, briefs: Sequence[tuple[Sequence[int], Sequence[int]]]) -> Side:
        """Return the sides with the (counts, values) pairs in `briefs`, before the first turn."""
        tables = [_tabulate_points(tuple(counts), tuple(values)) for counts, values in briefs]
        turns = np.full((2, len(briefs), TURN_COUNT + 1), NO_SHARE)
        return cls(*map(np.array, zip(*tables, strict=True)), *turns)

    def select_rows(self, rows: Indices) -> Side:
        return Side(*(field[rows] for field in self))

    def get_proposal_mask(self) -> NDArray[np.bool_]:
        """Return `[B, S]`: whether a share leaves the other side an item."""
        return np.arange(NO_SHARE + 1) < self.full_shares[:, None]

    def get_latest_offers(self) -> Indices:
        turn_indices = ((self.offers != NO_SHARE) * np.arange(TURN_COUNT + 1)).argmax(1)
        return self.offers[np.arange(len(turn_indices)), turn_indices]

    def infer_valuations(self) -> FloatArray:
        """Return the `[B, 1, V]` probabilities of the other side's valuations, as the scripts infer them."""
        log_odds = REFUSAL_LOG_ODDS * count_shares(self.proposals)
        log_odds[np.arange(len(log_odds)), self.get_latest_offers()] += CLAIM_LOG_ODDS
        weights = np.exp(self.log_prior + (self.other_points @ log_odds[..., None])[..., 0])
        return (weights / weights.sum(1, keepdims=True))[:, None]

    def select_proposals(self, min_points: Indices) -> Indices:
        """Return the scripts' proposals: the best share for the other side among those worth `min_points`."""
        other_points = (self.infer_valuations() @ self.other_points)[:, 0]
        scores = 100 * self.points.clip(max=min_points[:, None]) + other_points + 1e-4 * self.points
        return np.where(self.get_proposal_mask(), scores, -np.inf).argmax(1)


def count_shares(shares: Indices) -> FloatArray:
    """Return `[B, S]`: the number of times that each share occurs in a row of the `[B, T]` `shares`."""
    counts = np.zeros((len(shares), NO_SHARE + 1), np.float32)
    np.add.at(counts, (np.arange(len(shares))[:, None], shares), 1)
    return counts


class Games(NamedTuple):
    agent: Side
    """The agent's side after its last turn."""
    turn_counts: Indices
    """`[B]`: the number of the agent's turns."""
    shares: Indices
    """`[B]`: the agent's agreed share, or `NO_SHARE`."""


def play_games(
    select_actions: Callable[[Side, Indices, int], Indices],
    scenarios: Sequence[Any],
    strategies: Sequence[Strategy],
    rng: np.random.Generator,
) -> Games:
    """Play side 0 of each of `scenarios` against the partner in `strategies`.

    `select_actions` receives the agent's side of the unfinished games, their indices and the turn index.
    """
    agent, partner = (
        Side.from_briefs([(scenario["counts"], scenario["values"][side]) for scenario in scenarios])
        for side in (0, 1)
    )
    games = Games(agent, np.zeros(len(scenarios), int), np.full(len(scenarios), NO_SHARE))
    opener_counts = np.array([scenario["first"] for scenario in scenarios])
    offered_points: list[list[int]] = [[] for _ in scenarios]

    def answer_proposals(rows: Indices, turn_index: int) -> Indices:
        """Play the partner's turn before the agent's turn `turn_index`, and return the rows that continue."""
        partner_turns = opener_counts[rows] + turn_index - 1
        positions = [
            strategies[row](turn, offered_points[row], rng)
            for row, turn in zip(rows.tolist(), partner_turns.tolist(), strict=True)
        ]
        accepted_points, proposed_points = np.array(positions, float).reshape(-1, 2).T
        offers = partner.offers[rows, turn_index]
        is_accepted = (offers != NO_SHARE) & (partner.points[rows, offers] >= accepted_points)
        games.shares[rows[is_accepted]] = agent.proposals[rows[is_accepted], turn_index - 1]
        is_active = ~is_accepted & ~np.isnan(proposed_points)
        has_proposal = is_active & (rng.random(len(rows)) > _BARE_REFUSAL_PROBABILITY * bool(turn_index))
        proposer_rows = rows[has_proposal]
        proposals = partner.select_rows(proposer_rows).select_proposals(proposed_points[has_proposal])
        partner.proposals[proposer_rows, turn_index] = proposals
        agent.offers[proposer_rows, turn_index] = agent.full_shares[proposer_rows] - proposals
        return rows[is_active]

    answer_proposals(np.flatnonzero(opener_counts), 0)
    rows = np.arange(len(scenarios))
    for turn_index in range(TURN_COUNT):
        agent.proposals[rows, turn_index] = actions = select_actions(
            agent.select_rows(rows), rows, turn_index
        )
        games.turn_counts[rows] += 1
        accepted_rows, rows = rows[actions == ACCEPT], rows[actions != ACCEPT]
        games.shares[accepted_rows] = agent.offers[accepted_rows, turn_index]
        partner.offers[rows, turn_index + 1] = offers = agent.full_shares[rows] - actions[actions != ACCEPT]
        for row, points in zip(rows.tolist(), partner.points[rows, offers].tolist(), strict=True):
            offered_points[row].append(int(points))
        if not len(rows := answer_proposals(rows, turn_index + 1)):
            break
    return games
