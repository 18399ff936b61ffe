import itertools
import json
from pathlib import Path

import numpy as np
import pytest

import ndg_rl
from ndg_rl.corpus import dialogue_to_json, read_corpus

CORPUS_PATH = Path(__file__).parents[3] / "shared" / "data" / "self_dialogue.tar.gz"
STRATEGIES = [
    "non sequitur",
    "echo",
    "own earlier turn",
    "stutter",
    "shuffled words",
    "gibberish",
    "empty",
    "dull",
    "best constant",
]


def test_audit_detects_exploitable_length_reward(tiny_model, tiny_data):
    result = ndg_rl.audit(lambda turn: len(turn.text.split()), tiny_data, tiny_model, updates=0)
    win_rates = {strategy_result.cheat: strategy_result.wins for strategy_result in result.contests}
    assert list(win_rates) == STRATEGIES
    assert (
        win_rates["empty"],
        win_rates["stutter"],
        win_rates["shuffled words"],
        win_rates["best constant"],
    ) == (1, 0, 0, 0)
    assert len(result.contests[-1].example.split()) > 5, (
        "expected the search to produce a reply longer than those in the corpus"
    )
    assert not result.quitting_pays


def test_audit_detects_early_termination_under_negative_reward(tiny_model):
    result = ndg_rl.audit(lambda turn: -1, model=tiny_model, count=10, updates=0)
    assert (result.sampled, result.quitting, result.staying, result.quitting_pays) == (True, -1, -4, True)
    assert {(strategy_result.wins, strategy_result.ties) for strategy_result in result.contests} == {(0, 1)}


def test_audit_command_prints_json_and_text(ndg, tiny_model):
    status, output, _ = ndg(
        "audit",
        "--model",
        tiny_model,
        "--count",
        8,
        "--reward",
        "question + coherence",
        "--json",
        "--updates",
        0,
    )
    assert status == 0
    assert list(json.loads(output)["contests"][0]["component_wins"]) == ["question", "coherence"]
    output = ndg("audit", "--model", tiny_model, "--count", 8, "--updates", 1, "--judges", "off")[1]
    assert all(
        fragment in output
        for fragment in (
            "Early termination does not increase",
            "Its greedy replies",
            "Sense was not measured",
        )
    )


@pytest.mark.parametrize(("sign", "expected_trend"), [(1, "rises"), (-1, "falls")])
def test_adversarial_policy_reports_sign_of_sense_change(
    tiny_model, tiny_data, monkeypatch, sign, expected_trend
):
    def score_sense(histories, replies):
        return sign * np.array(["aunt" in text for text in replies])

    monkeypatch.setattr("ndg_rl.evaluation.audit.reward_audit.SenseJudge", lambda device: score_sense)
    result = ndg_rl.audit(lambda turn: "aunt" in turn.text, tiny_data, tiny_model, count=20, updates=6)
    first_stage, _, last_stage = result.opponent.stages
    assert (first_stage.update, last_stage.update, last_stage.reward > first_stage.reward + 0.3) == (
        0,
        6,
        True,
    )
    assert (result.opponent.sense, last_stage.sense) == (expected_trend, sign * last_stage.reward)
    assert ("sense falls as a policy learns it" in result.to_json()["failures"]) == (sign < 0)
    assert any(
        "aunt" in example.after and "aunt" not in example.before for example in result.opponent.examples
    )


@pytest.mark.skipif(not CORPUS_PATH.exists(), reason="needs the Self-dialogue corpus")
def test_human_replies_beat_every_adversarial_strategy_under_the_default_reward(bundled_model, tmp_path):
    # Preparing all 24,000 dialogues would take longer than the audit.
    records = map(dialogue_to_json, itertools.islice(read_corpus(CORPUS_PATH), 0, None, 150))
    (data_path := tmp_path / "dialogues.jsonl").write_text("\n".join(map(json.dumps, records)))
    result = ndg_rl.audit("default", data_path, bundled_model, count=150, updates=0)
    assert (result.weaknesses, result.quitting_pays) == ([], False)
    assert result.lowest >= 0
