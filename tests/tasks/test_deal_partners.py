"""Tests of Deal's scripted partners. An exact parser of their wordings replaces the share classifier."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ndg_rl.envs import simulate
from ndg_rl.tasks import deal, deal_partners
from ndg_rl.tasks.deal import Deal
from ndg_rl.tasks.deal_partners import NEGOTIATORS, TRAINING_WORDINGS, Negotiator, Schedule
from ndg_rl.tasks.deal_rules import compute_complement, enumerate_shares, parse_brief

WORDINGS = {wording for negotiator in NEGOTIATORS.values() for wording in negotiator.wordings}
SCENARIO = {"counts": [1, 4, 1], "values": [[0, 2, 2], [4, 1, 2]], "first": 0}


class ExactParser:
    """Reads the last proposal of a dialogue as the agreed division."""

    def predict_shares(self, model, views):
        return [*map(self.parse_view, views)]

    def parse_view(self, view):
        for index, text in reversed([*enumerate(view.history)]):
            for wording in WORDINGS:
                for proposal, share in deal_partners.format_proposals(view.counts, wording.proposal).items():
                    if text.removeprefix(wording.refusal) == proposal:
                        is_own_turn = index % 2 != view.is_first_speaker
                        return share if is_own_turn else compute_complement(view.counts, share)
        return None


@pytest.fixture
def play(tiny_model, monkeypatch):
    for module in (deal, deal_partners):
        monkeypatch.setattr(module, "get_share_classifier", lambda model: ExactParser())
    return lambda agent, partner, **options: simulate(
        agent, task="deal", model=tiny_model, partner=partner, **options
    )


def make_agent(*texts):
    return lambda histories: [texts[min(len(history) // 2, len(texts) - 1)] for history in histories]


@given(st.integers(0, 2**32))
def test_brief_and_proposals_are_invertible(seed):
    scenario = Deal().draw(np.random.default_rng(seed))
    counts = tuple(scenario["counts"])
    assert parse_brief(Deal().brief(scenario, 1)) == (counts, tuple(scenario["values"][1]))
    for wording in WORDINGS:
        assert (
            len(deal_partners.format_proposals(counts, wording.proposal)) == len(enumerate_shares(counts)) - 1
        )


@pytest.mark.parametrize("partner", NEGOTIATORS)
def test_partner_walks_away_from_repeated_low_offer(play, partner):
    agent = make_agent("i need the rest , you can have 1 hat .")
    [transcript] = play(agent, partner, scenarios=[SCENARIO])
    assert (transcript.ending, transcript.outcome) == ("partner_no_deal", [0, 0])


def test_firm_partner_accepts_seven_points_but_not_six(play):
    agent = make_agent(
        "i need the hats , you can have the book and the ball .",
        "i need 3 hats , you can have the rest .",
        "<selection>",
    )
    [transcript] = play(agent, "firm", scenarios=[SCENARIO])
    assert len(transcript.texts) == 5 and transcript.outcome == [3 * 2, 4 + 1 + 2]


def test_offer_beside_selection_token_is_ignored(play):
    agent = make_agent("i need the rest , you can have 1 hat . <selection>")
    [transcript] = play(agent, "firm", scenarios=[SCENARIO])
    assert transcript.outcome == [0, 0]


def test_counteroffer_gives_the_item_that_the_other_side_claimed(play):
    scenario = {"counts": [2, 2, 1], "values": [[2, 3, 0], [2, 2, 2]], "first": 0}
    partner = Negotiator(Schedule((9,), (6,)), TRAINING_WORDINGS[:1])
    for claimed_item, other_item in (("books", "hats"), ("hats", "books")):
        agent = make_agent(
            f"i need the {claimed_item} , you can have the {other_item} and the ball .", "deal"
        )
        [transcript] = play(agent, partner, scenarios=[scenario])
        assert transcript.texts[1].endswith(f"you can have the {claimed_item} .")


def test_scripts_play_either_side_and_keep_their_minimum(play):
    transcripts = play("firm", "conceder", count=30)
    outcomes = np.array([transcript.outcome for transcript in transcripts if any(transcript.outcome)])
    assert len(outcomes) > 10 and (outcomes >= [7, 4]).all()
    assert {len(transcript.opener) for transcript in transcripts} == {0, 1}
