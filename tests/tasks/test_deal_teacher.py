"""Tests of Deal's benchmark. The game without text must agree with the task."""

import numpy as np
import pytest
import torch

from benchmarks import deal_game, deal_phrases
from benchmarks.deal import estimate_impossible_offers
from benchmarks.deal_demonstrations import format_game
from benchmarks.deal_game import ACCEPT, play_games
from benchmarks.deal_phrases import Phrases, RandomizedPartner
from benchmarks.deal_teacher import Teacher, TeacherAgent, train_teacher
from ndg_rl.tasks.deal import Deal
from ndg_rl.tasks.deal_partners import NEGOTIATORS, Schedule
from ndg_rl.tasks.deal_rules import enumerate_shares
from tests.tasks import test_deal_partners
from tests.tasks.test_deal_partners import SCENARIO, make_agent

SCENARIOS = [Deal().draw(np.random.default_rng(seed)) for seed in range(48)]
play = test_deal_partners.play


@pytest.fixture(autouse=True)
def disable_bare_refusals(monkeypatch):
    monkeypatch.setattr(deal_game, "_BARE_REFUSAL_PROBABILITY", 0)


def play_greedily(teacher, scenarios, strategy):
    return play_games(
        lambda side, rows, turn_index: teacher(side, turn_index).argmax(1).numpy(),
        scenarios,
        [strategy] * len(scenarios),
        np.random.default_rng(0),
    )


def get_points(games):
    return games.agent.points[np.arange(len(games.shares)), games.shares]


@pytest.mark.parametrize("partner", ["conceder", "reciprocal"])
def test_game_without_text_has_the_outcomes_of_the_task(play, partner):
    torch.manual_seed(1)
    teacher = Teacher()
    # With equal counts, two proposals can tie, and the two implementations break ties differently.
    scenarios = [scenario for scenario in SCENARIOS if len(set(scenario["counts"])) == 3]
    transcripts = play(TeacherAgent(teacher), partner, scenarios=scenarios)
    scenarios = [transcript.scenario for transcript in transcripts]
    points = get_points(play_greedily(teacher, scenarios, NEGOTIATORS[partner].strategy))
    assert points.tolist() == [transcript.outcome[0] for transcript in transcripts]
    assert len(set(points.tolist())) > 3


def test_teacher_learns_to_demand_most_points_from_partner_that_accepts_anything():
    strategy = Schedule((0,), (10,))
    teacher = train_teacher(SCENARIOS, [strategy], 6)
    assert get_points(play_greedily(teacher, SCENARIOS, strategy)).mean() > 8.5


def test_formatted_game_has_the_turns_of_both_sides():
    actions = [enumerate_shares((1, 4, 1)).index((0, 4, 1)), ACCEPT]
    rng = np.random.default_rng(0)
    games = play_games(
        lambda side, rows, index: np.array([actions[index]]), [SCENARIO], [Schedule((7,), (6,))], rng
    )
    phrases = Phrases({((1, 4, 1), (1, 2, 0)): ["book and 2 hats for me"]}, [], [])
    assert get_points(games) == [2 * 2 + 2]
    assert format_game(games, 0, (1, 4, 1), phrases, rng) == [
        "you can have the book if i can have the hats and the ball",
        "book and 2 hats for me",
        "okay , deal",
    ]


def test_randomized_partner_keeps_one_schedule_per_episode(play, monkeypatch):
    def sample_constant_schedule(rng):
        return Schedule((11,), (int(rng.choice([4, 10])),) * 3)

    monkeypatch.setattr(deal_phrases, "sample_schedule", sample_constant_schedule)
    monkeypatch.setattr(deal_phrases, "_TEMPLATE_PROBABILITY", 0)
    phrases = Phrases({((1, 4, 1), share): [f"{share}"] for share in enumerate_shares((1, 4, 1))}, [], [])
    transcripts = play(make_agent("no"), RandomizedPartner(phrases), scenarios=[SCENARIO] * 12)
    proposals = {frozenset(transcript.texts[1:6:2]) for transcript in transcripts}
    assert len(proposals) == 2 and all(len(texts) == 1 for texts in proposals)


def test_offer_is_impossible_if_its_quantities_exceed_a_count():
    texts = ["1 hat for 3 hats", "the hats", "the ball for 1 ball", "5 hats", "5 hats", "no", "deal"]
    record = {"scenario": SCENARIO, "opener_turns": 0, "turns": [{"text": text} for text in texts]}
    assert estimate_impossible_offers([record] * 2).value == pytest.approx(2 / 3)
