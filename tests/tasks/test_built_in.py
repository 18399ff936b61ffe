"""Tests of the built-in tasks Twenty Questions and Deal or No Deal."""

import functools
import json
import math

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ndg_rl
from ndg_rl.corpus import Episode, Turn
from ndg_rl.envs import simulate
from ndg_rl.tasks.deal import Deal, DealWithoutRepeats, compute_share_value
from ndg_rl.tasks.things import ATTRIBUTES, ENTITIES, add_article
from ndg_rl.tasks.twenty_questions import (
    INVALID_QUESTION_ANSWER,
    NO,
    YES,
    TwentyQuestions,
    answer_question,
    compute_max_wins,
    get_consistent_entities,
)


@pytest.mark.parametrize(
    ("question", "expected_answer"),
    [
        ("Is it alive?", YES),
        ("can i EAT it", NO),
        ("Does it live on a farm?", YES),
        ("Does it have wings?", YES),
        ("Is it a duck?", YES),
        ("Is it an eagle?", NO),
        ("Is it a duck, a cat or a cow?", INVALID_QUESTION_ANSWER),
        ("Is it not alive?", INVALID_QUESTION_ANSWER),
        ("Is it bigger than a shoebox?", INVALID_QUESTION_ANSWER),
        ("Tell me what it is.", INVALID_QUESTION_ANSWER),
    ],
)
def test_answer_question_accepts_only_single_topic_questions(question, expected_answer):
    assert answer_question(question, "duck") == expected_answer


@given(st.integers(1, 6), st.integers(1, 4), st.lists(st.integers(0, 63), max_size=3))
def test_compute_max_wins_matches_exhaustive_search(entity_count, question_count, attribute_masks):
    @functools.cache
    def search_exhaustively(candidate_mask, remaining_turns):
        if not candidate_mask or not remaining_turns:
            return 0
        guess_win_counts = [
            1 + search_exhaustively(candidate_mask ^ 1 << bit, remaining_turns - 1)
            for bit in range(entity_count)
            if candidate_mask >> bit & 1
        ]
        return max(
            guess_win_counts
            + [
                search_exhaustively(candidate_mask & mask, remaining_turns - 1)
                + search_exhaustively(candidate_mask & ~mask, remaining_turns - 1)
                for mask in attribute_masks
            ]
        )

    assert compute_max_wins(
        2**entity_count - 1, question_count, tuple(attribute_masks)
    ) == search_exhaustively(2**entity_count - 1, question_count)


def ask_bisecting_questions(histories):
    def select_question(history):
        candidates = get_consistent_entities(tuple(history))
        if len(candidates) <= 2:
            return f"Is it {add_article(candidates[0])}?"
        return min(
            (attribute.question for attribute in ATTRIBUTES.values()),
            key=lambda question: abs(
                sum(answer_question(question, entity) == YES for entity in candidates) - len(candidates) / 2
            ),
        )

    return [*map(select_question, histories)]


def test_twenty_questions_bisection_is_optimal_and_supervised_model_is_not():
    ndg_rl.check_task("twenty_questions")
    assert len(set(ENTITIES.values())) == len(ENTITIES) >= 64
    bisection_success, supervised_success = (
        np.mean(
            [
                transcript.outcome[0]
                for transcript in simulate(agent, task="twenty_questions", scenarios=ENTITIES)
            ]
        )
        for agent in (ask_bisecting_questions, "greedy")
    )
    assert bisection_success == TwentyQuestions().best_success(TwentyQuestions.max_turns) == 1
    assert 0.1 < supervised_success < 0.4


def test_twenty_questions_continues_after_repeated_answer_and_ends_on_correct_guess():
    env = gym.make("DialogSim-v0", task="twenty_questions")
    env.reset(options={"scenario": "kite"})
    step_results = [env.step(text) for text in ("Is it alive?", "Is it food?", "Is it a kite?")]
    assert [(step[1], step[2], step[4]["heard"]) for step in step_results] == [
        (0, False, NO),
        (0, False, NO),
        (1, True, ""),
    ]


SCENARIO = {"counts": [1, 4, 1], "values": [[0, 2, 2], [4, 1, 2]], "first": 0}


@pytest.mark.parametrize(
    ("moves", "expected_points", "expected_pareto"),
    [
        (("0 4 0", "1 0 1"), [8, 6], 1),
        (("1 0 1", "0 4 0"), [2, 4], 0),
        (("0 4 1", "1 0 1"), [0, 0], math.nan),
        (("0 3 0", "1 0 1"), [0, 0], math.nan),
        (("", "1 4 1"), [0, 0], math.nan),
    ],
)
def test_deal_outcome_and_measures_match_expected_values(moves, expected_points, expected_pareto):
    history = ("hats for me", "<selection>", *moves)
    assert [Deal().outcome(SCENARIO, history, side) for side in (0, 1)] == expected_points
    assert Deal().measures(SCENARIO, history) == pytest.approx(
        {"success": int(any(expected_points)), "Pareto optimal": expected_pareto}, nan_ok=True
    )


@given(st.integers(0, 2**32), st.integers(0, 1))
def test_deal_values_sum_to_ten_and_redraw_preserves_brief(seed, side):
    task, rng = Deal(), np.random.default_rng(seed)
    scenario = task.draw(rng)
    redrawn_scenario = task.redraw(scenario, (), side, rng)
    assert [
        compute_share_value(sampled_scenario["counts"], values)
        for sampled_scenario in (scenario, redrawn_scenario)
        for values in sampled_scenario["values"]
    ] == [10] * 4
    assert (
        task.brief(redrawn_scenario, side)
        == task.brief(scenario, side)
        == task.brief(task.variants(scenario)[1], 1 - side)
    )


@pytest.mark.parametrize("first_side", [0, 1])
def test_deal_without_repeats_ends_only_on_side_0_repetition(first_side):
    task, scenario, opener = DealWithoutRepeats(), SCENARIO | {"first": first_side}, ("hello",) * first_side
    history = (*opener, "i want hats", "no", "please", "no", "i want hats")
    assert [task.ending(scenario, history[:end]) for end in (-1, None)] == ["", "repeat"]
    assert task.outcome(scenario, (*history, "0 4 0", "1 0 1"), 0) == 0


def test_deal_pretraining_learns_dialogue_and_last_moves(ndg, tmp_path):
    """In the synthetic data, the first speaker requests and receives all units of its highest-valued item."""
    rng, records = np.random.default_rng(0), []
    for _ in range(400):
        scenario = Deal().draw(rng) | {"first": 0}
        item_index = int(np.argmax(scenario["values"][0]))
        shares = [
            [count * ((index == item_index) != side) for index, count in enumerate(scenario["counts"])]
            for side in (0, 1)
        ]
        turns = [f"give me the {('books', 'hats', 'balls')[item_index]}", "ok", "<selection>"]
        moves = [" ".join(map(str, share)) for share in shares]
        records.append({"turns": turns, "scenario": scenario, "opener_turns": 0, "last_moves": moves})
    data_directory, model_directory = tmp_path / "data", tmp_path / "model"
    ndg_rl.prepare(records, data_directory)
    pretrain_flags = (
        "--embedding-size",
        16,
        "--hidden-size",
        24,
        "--batch-tokens",
        300,
        "--learning-rate",
        0.03,
        "--decay-steps",
        120,
    )
    assert (
        ndg("pretrain", data_directory, "--task", "deal", "--out", model_directory, *pretrain_flags)[0] == 0
    )
    metrics = json.loads(
        ndg("eval", "--task", "deal", "--model", model_directory, "--data", data_directory, "--json")[1]
    )["agents"]
    assert metrics["people"]["success"]["value"] == 1
    assert metrics["supervised greedy"]["success"]["value"] > 0.9
    assert (
        "ndg pretrain DATA --task deal"
        in ndg("simulate", "--task", "deal", "--count", 1, "--out", tmp_path / "x")[2]
    )


def test_deal_demonstrations_preserve_outcomes_and_include_disagreements():
    episode = Episode((Turn("a", "that hat , no basketballs"),), SCENARIO, 0, ("0 4 0", "1 0 1"))
    demonstrations = Deal().demonstrations(episode)
    assert len({demonstration.turns for demonstration in demonstrations}) == 6
    for demonstration in demonstrations:
        assert (
            demonstration.turns[0].text.split()[1]
            == ("book", "hat", "ball")[demonstration.scenario["counts"].index(4)]
        )
        assert [
            Deal().outcome(demonstration.scenario, demonstration.last_moves, side) for side in (0, 1)
        ] == [8, 6]
    assert len(Deal().demonstrations(episode._replace(last_moves=("1 4 1", "1 0 1")))) == 6
