import random
import sys

import numpy as np
import pytest
import torch

import ndg_rl
from ndg_rl import InputError, PluginError, Reward, check_reward, product, score_components
from ndg_rl.models.decoder import Decoder
from ndg_rl.rewards.registry import BUILT_IN_REWARDS

HISTORIES, REPLIES = [["Hi"], ["Do you like tea?", "Yeah."], []], ["Why?", "Tell me about tea.", "Hm"]


@pytest.fixture(scope="module")
def model(tiny_model):
    return ndg_rl.load_model(tiny_model, "cpu", "fp32")


@ndg_rl.reward
def count_characters(turn):
    return len(turn.text)


def count_turns(turn):
    return len(turn.history)


class LikelihoodReward(Reward):
    needs = ("forward",)

    def score(self, turns):
        return torch.tensor(turns.forward).sum(1)


@pytest.mark.parametrize(
    ("reward", "expected_total", "expected_components"),
    [
        (count_characters, [4, 18, 2], ["count_characters"]),
        ("count_characters", [4, 18, 2], ["count_characters"]),
        (
            {count_characters: 0.5, count_turns: -1, "question": 10},
            [11, 7, 1],
            ["count_characters", "count_turns", "question"],
        ),
        (product(count_characters, count_turns), [4, 36, 0], ["count_characters", "count_turns"]),
        ("2 * count_characters * question + 1e+1 * question - count_characters", [14, -18, -2], None),
        ({(lambda turn: 1): 1, (lambda turn: True): 2}, [3, 3, 3], ["<lambda>", "<lambda>_2"]),
    ],
)
def test_score_components_accepts_every_reward_source(model, reward, expected_total, expected_components):
    result = score_components(HISTORIES, REPLIES, reward, model)
    assert result.total.tolist() == expected_total
    assert expected_components is None or list(result.components) == expected_components


def test_batched_reward_reads_model_log_probs(model):
    assert ndg_rl.score(HISTORIES, REPLIES, LikelihoodReward, model) == pytest.approx(
        model.log_prob(HISTORIES, REPLIES), abs=1e-5
    )


def test_log_prob_with_shared_prefixes_equals_unbatched(model):
    turns = ["Hi", "Do you like tea?", "Yeah.", "What about cats?"]
    histories = [turns[:1], turns[:3], turns[:3], turns, turns[:2], [], turns[1:]]
    expected_log_probs = [model.log_prob([history], ["Yeah."])[0] for history in histories]
    assert model.log_prob(histories, ["Yeah."] * 7) == pytest.approx(expected_log_probs, abs=1e-5)


def test_scorer_computes_shared_scores_in_one_decoder_pass(model, monkeypatch):
    decoder_calls, compute_log_probs = [], Decoder.compute_log_probs
    monkeypatch.setattr(
        Decoder,
        "compute_log_probs",
        lambda *arguments: decoder_calls.append(1) or compute_log_probs(*arguments),
    )
    result = score_components(
        HISTORIES, REPLIES, {"default": 1, "coherence": 1, LikelihoodReward(): 1}, model
    )
    assert len(decoder_calls) == 2, (
        "expected one pass for the turns, and one for the prior of the dull replies"
    )
    assert list(result.components) == [
        "ease_of_answering",
        "information_flow",
        "coherence",
        "default",
        "LikelihoodReward",
    ]


def test_turn_exposes_answer_and_done(model):
    recorded_turns = []

    def record_turn(turn):
        recorded_turns.append((turn.answer, turn.done))
        return 0

    arguments = {"model": model, "reward": record_turn, "openers": ["Hi"], "max_turns": 4}
    ndg_rl.envs.simulate(
        lambda histories: [f"x{len(histories[0])}"],
        partner=lambda histories: [f"y{len(histories[0])}"],
        **arguments,
    )
    assert recorded_turns == [("y2", False), ("y4", True)]
    ndg_rl.score([["Hi"]], ["Do you like tea?"], record_turn, model)
    assert recorded_turns[-1][0], "without a partner, the supervised model answers"


class WrongShapeReward(Reward):
    def score(self, turns):
        return [0.0]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda turn: float("nan"), "'<lambda>' returned NaN for the reply 'Why\\?'"),
        ({"default": 1, (lambda turn: -np.inf): 0}, "returned -inf"),
        (lambda turn: None, "must return one number"),
        (lambda turn: "1", "must return one number"),
        (lambda turn: [1, 2], r"shape \(3, 2\) for 3"),
        (WrongShapeReward, r"'WrongShapeReward' returned shape \(1,\) for 3"),
        (lambda turn: turn.txt, r"raised AttributeError.*test_contract.py, line \d+"),
        (Reward, "must define score"),
    ],
)
def test_score_reports_invalid_plugin_output(model, reward, message):
    with pytest.raises(PluginError, match=message):
        ndg_rl.score(HISTORIES, REPLIES, reward, model)


def test_plugin_file_is_reloaded_and_validated(model, tmp_path):
    plugin_path = tmp_path / "a+b" / "custom.py"
    plugin_path.parent.mkdir()
    for value in (1, 2):
        plugin_path.write_text(f"def get_value(turn):\n    return {value}\n")
        assert ndg_rl.score([[]], ["x"], f"{plugin_path}:get_value", model).tolist() == [value]
    for spec, message in [
        (f"{plugin_path}:get_vaule", "Did you mean 'get_value'"),
        ("none.py:x", "no plugin file"),
        ("custom.py", "custom.py:NAME"),
    ]:
        with pytest.raises(InputError, match=message):
            ndg_rl.score([[]], ["x"], spec, model)
    plugin_path.write_text("def get_value(:\n")
    initial_modules = set(sys.modules)
    with pytest.raises(PluginError, match="SyntaxError"):
        ndg_rl.score([[]], ["x"], f"{plugin_path}:get_value", model)
    assert not any("plugin" in name for name in set(sys.modules) - initial_modules)


@pytest.mark.parametrize(
    ("histories", "replies", "message"),
    [
        (["Hi"], ["x"], "list of lists of strings"),
        ([["Hi"]], "x", "`replies` is the string 'x'.*list of replies"),
        ([[], []], ["x"], "`histories` has length 2; expected 1"),
        ([[1]], ["x"], "strings"),
    ],
)
def test_score_rejects_invalid_arguments(model, histories, replies, message):
    with pytest.raises(InputError, match=message):
        ndg_rl.score(histories, replies, model=model)


@pytest.mark.parametrize("name", BUILT_IN_REWARDS)
def test_check_reward_accepts_built_in_rewards(model, real_reward_model, name):
    assert check_reward(name, model) is None


class RowIndexReward(Reward):
    def score(self, turns):
        return np.arange(len(turns))


class BatchCenteredReward(Reward):
    def score(self, turns):
        return turns.lengths - turns.lengths.mean()


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda turn: random.random(), "not deterministic"),
        (RowIndexReward, "order of the batch"),
        (BatchCenteredReward, "other rows of the batch"),
        (lambda turn: 1 / len(turn.text), "ZeroDivisionError"),
    ],
)
def test_check_reward_rejects_invalid_rewards(model, reward, message):
    with pytest.raises(PluginError, match=message):
        check_reward(reward, model)
