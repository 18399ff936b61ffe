import json

import numpy as np
import pytest

import ndg_rl
from ndg_rl.corpus import Turn
from ndg_rl.evaluation.metrics.rescoring import rescore_dialogues
from ndg_rl.evaluation.metrics.text import compute_text_metrics
from ndg_rl.rewards.dull_replies import DullReplies


def test_text_metrics_match_manual_counts(tiny_model):
    dialogues = [["a b a b", "c d", "e f", "A b!"], ["Yeah", "c d"], ["a b c"]]
    metrics = compute_text_metrics(
        [["x"]] * 3, dialogues, DullReplies(ndg_rl.load_model(tiny_model), ["yeah."])
    )
    expected = {
        "distinct_1": 4 / 8,
        "distinct_2": 3 / 8,
        "commonest": 2 / 7,
        "dull": 1 / 7,
        "loops": 1 / 3,
        "stutter": 1 / 7,
        "words": 16 / 7,
    }
    assert {name: estimate.value for name, estimate in metrics.items()} == pytest.approx(expected)


def echo_message(histories):
    return [history[-1] for history in histories]


def test_evaluate_compares_function_agent_with_baselines(tiny_model, tiny_data):
    result = ndg_rl.evaluate(
        [echo_message, "supervised"], tiny_data, model=tiny_model, judges=False
    ).to_json()
    agents = result["agents"]
    assert list(agents) == [
        "supervised greedy",
        "supervised sampling",
        "MMI-antiLM",
        "MMI-bidi",
        "echo_message",
        "supervised",
        "people",
    ]
    assert agents["echo_message"]["turns"]["value"] <= 1
    assert agents["echo_message"]["reward"]["value"] == 0
    assert "perplexity" not in agents["echo_message"]
    assert agents["supervised"]["bleu"]["difference"] == {"value": 0, "low": 0, "high": 0}
    assert all(
        interval["low"] <= interval["high"] for metrics in agents.values() for interval in metrics.values()
    )


def test_held_out_partner_differs_from_training_partner(ndg, tiny_model, tmp_path):
    ndg_rl.train(tmp_path, model=tiny_model, partner="supervised", updates=1, batch=8, validation_dialogues=2)
    flags = ("--count", 6, "--judges", "off", "--mmi", "off")
    assert (
        json.loads(ndg("eval", "--agent", tmp_path, *flags, "--json")[1])["stranger"]
        == "supervised@mmi-antilm"
    )
    assert "supervised sampling" in ndg("eval", tmp_path, *flags)[1]


def test_rescoring_matches_simulator_rewards(ndg, tiny_model, tmp_path):
    model = ndg_rl.load_model(tiny_model, precision="fp32")
    (transcript,) = ndg_rl.envs.simulate(
        count=1, model=model, speaker="ann", partner_speaker="cy", stop=False
    )
    turns = transcript.to_json()["turns"]
    (record,) = rescore_dialogues([tuple(Turn(turn["speaker"], turn["text"]) for turn in turns)], model=model)
    for expected, actual in zip(turns[1:], record["turns"][1:], strict=True):
        assert actual["rewards"] == pytest.approx(expected["rewards"], abs=1e-4)


def test_evaluate_caches_first_replies_and_scores_each_agent(tiny_model, tiny_data, monkeypatch):
    history_lengths = []

    def generate_long_replies(histories):
        history_lengths.extend(map(len, histories))
        return [f"Then turn {len(history)} came along." for history in histories]

    judges = {
        "SenseJudge": lambda _, replies: np.array([*map(len, replies)]),
        "FluencyJudge": lambda texts: (np.ones(len(texts)),) * 2,
        "RelevanceJudge": lambda _, replies: np.zeros(len(replies)),
    }
    for name, judge in judges.items():
        monkeypatch.setattr(f"ndg_rl.evaluation.evaluator.{name}", lambda device, judge=judge: judge)
    agents = {"long": generate_long_replies, "short": lambda histories: ["No."] * len(histories)}
    metrics = ndg_rl.evaluate(agents, tiny_data, model=tiny_model, count=5, max_turns=3, mmi=False).metrics
    assert history_lengths.count(1) == 5
    assert [metrics[name]["sense"].value for name in agents] == [23, 3] and metrics["people"][
        "sense"
    ].value > 3
