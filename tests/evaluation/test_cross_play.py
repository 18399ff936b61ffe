"""Tests of the cross-play matrix and of best responses."""

import csv
import json
import math

import pytest

import ndg_rl
from ndg_rl.errors import InputError
from ndg_rl.evaluation.comparison.cross_play import CrossPlay
from ndg_rl.evaluation.metrics.intervals import estimate_mean, estimate_ratio

PLUGIN_SOURCE = """
import ndg_rl

class WordCount(ndg_rl.Task):
    '''Each side speaks once, and receives its number of words plus 10 times the other side's.'''
    max_turns = 2
    partner = "supervised"
    training = {"batch": 32, "learning_rate": 0.02, "temperature": 1.0, "validation_dialogues": 4}
    def opening(self, scenario): return []
    def ending(self, scenario, history): return ""
    def outcome(self, scenario, history, side):
        return len(history[side].split()) + 10 * len(history[1 - side].split())

def one(histories): return ["a"] * len(histories)
def two(histories): return ["a b"] * len(histories)
def three(histories): return ["a b c"] * len(histories)
"""


@pytest.fixture
def task_options(tmp_path, monkeypatch, tiny_model):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.py").write_text(PLUGIN_SOURCE)
    return {"task": "p.py:WordCount", "model": tiny_model, "count": 3}


def test_eval_prints_and_exports_matrix_with_worst_case(ndg, task_options, tmp_path):
    flags = [item for name, value in task_options.items() for item in (f"--{name}", value)]
    flags += ["--partner", "p.py:two", "--partner", "self", "--export", "t.csv", "t.md", "t.tex"]
    status, output, _ = ndg("eval", "p.py:one", "p.py:three", *flags)
    assert status == 0
    for text in (output, (tmp_path / "t.md").read_text(), (tmp_path / "t.tex").read_text()):
        assert "11.00 (self)" in text and "23.00 (p.py:two)" in text
    rows = {row["agent"]: row for row in csv.DictReader((tmp_path / "t.csv").read_text().splitlines())}
    keys = ("outcome[p.py:two]", "outcome[self]", "mean_outcome", "worst_outcome", "stranger_outcome")
    assert [float(rows["p.py:one"][key]) for key in keys] == [1 + 20, 1 + 10, 16, 11, 21]
    assert [float(rows["p.py:three"][key]) for key in keys] == [3 + 20, 3 + 30, 28, 23, 23]


def test_partner_weights_determine_mean(task_options):
    comparison = ndg_rl.evaluate("p.py:one", partner={"p.py:one": 3, "p.py:three": 1}, **task_options)
    row = json.loads(json.dumps(comparison.to_json()))["cross_play"]["metrics"]["outcome"]["p.py:one"]
    assert row["mean"]["value"] == (3 * 11 + 31) / 4
    assert row["worst_case"] == {"partner": "p.py:one", "value": 11, "low": 11, "high": 11}


def test_chat_cell_equals_evaluation_with_that_partner_alone(tiny_model):
    options = {"model": tiny_model, "count": 4, "max_turns": 4, "mmi": False, "judges": False}
    options["reward"] = lambda turn: float(len(turn.answer))
    matrix = ndg_rl.evaluate(partner=["greedy", "sample"], **options).cross_play
    single_comparison = ndg_rl.evaluate(partner="sample", **options)
    assert single_comparison.cross_play is None
    for name, row in matrix.compute_rows("reward").items():
        assert row.cells["sample"].interval == single_comparison.metrics[name]["reward"].interval


def test_rows_pool_seeds_and_follow_metric_direction():
    def make_cell(value):
        estimate = estimate_ratio([0, 0], [0, 0]) if math.isnan(value) else estimate_mean([value, value])
        return dict.fromkeys(("outcome", "repeats", "length"), estimate)

    values = {"a0": (2, 9, math.nan), "a1": (6, 5, math.nan)}
    metrics = {name: dict(zip("xyz", map(make_cell, row), strict=True)) for name, row in values.items()}
    matrix = CrossPlay(metrics, dict.fromkeys("xyz", 1), {"a": ["a0", "a1"]})
    [row] = matrix.compute_rows("outcome").values()
    assert [row.cells[partner].value for partner in "xy"] == [4, 7]
    assert [matrix.compute_rows(key)["a"].worst_partner for key in metrics["a0"]["x"]] == ["x", "y", None]
    assert matrix.compute_rows("outcome", include_seeds=True)["a1"].worst_partner == "y"


def test_best_response_gains_over_copy(task_options):
    comparison = ndg_rl.evaluate("p.py:one", best_response=3, **task_options)
    metrics = {key: estimate.value for key, estimate in comparison.metrics["p.py:one"].items()}
    response_text, agent_text = comparison.best_response_transcripts["p.py:one"][0].texts
    word_count = len(response_text.split())
    initial_word_count = len(comparison.transcripts["supervised greedy"][0].texts[0].split())
    assert agent_text == "a" and word_count > initial_word_count
    assert metrics["copy_outcome"] == 11
    assert metrics["best_response_gain"] == word_count + 10 - 11
    assert metrics["frozen_agent_outcome"] == 1 + 10 * word_count
    [table] = comparison.build_partner_tables()
    assert [row[0] for row in table.rows] == ["p.py:one"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"partner": []}, "positive, finite sum"),
        ({"partner": {"greedy": 1, "sample": -1}}, "at least 0"),
        ({"best_response": 1}, "at least one agent"),
        ({"best_response": 1, "task": "twenty_questions"}, "that side is scripted"),
    ],
)
def test_evaluate_rejects_invalid_partner_options(task_options, options, message):
    with pytest.raises(InputError, match=message):
        ndg_rl.evaluate(**task_options | options)


def test_task_held_out_partner_takes_precedence_over_first_member():
    comparison = ndg_rl.evaluate(task="booking", partner=["terse", "chatty"], count=2)
    assert comparison.held_out_partner == "chatty"
