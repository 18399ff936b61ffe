"""Tests that RL learns from an outcome alone, keeps a fine-tuning, and takes no step on noise."""

import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ndg_rl
from ndg_rl.agents.estimators import compute_state_advantages, compute_tie_mask, normalize_advantages
from ndg_rl.agents.resolution import resolve_settings
from ndg_rl.agents.return_weighting import compute_return_weights, get_logged_return, resample_by_return
from ndg_rl.agents.trainer import Trainer
from ndg_rl.corpus import Episode
from ndg_rl.corpus.dialogue import Turn
from ndg_rl.jobs.ranks import Ranks
from ndg_rl.models.config import ModelConfig
from ndg_rl.models.model import Description, Model, build_network

parametrize_policy = pytest.mark.parametrize("options", ["lstm", "language_model"], indirect=True)


class Password(ndg_rl.Task):
    """The code point of a reply's first character, modulo 3, must be 0 in the first turn and 2 in the second."""

    max_turns = 3

    def opening(self, scenario):
        return ["soup"]

    def answer(self, scenario, history):
        return "rain"

    def ending(self, scenario, history):
        return ""

    def outcome(self, scenario, history, side):
        return float([text and ord(text[0]) % 3 for text in history[1::2]] == [0, 2])


@pytest.fixture(scope="module")
def random_model(tiny_model, tmp_path_factory):
    """The directory of an untrained LSTM whose replies have one token."""
    tokenizer = ndg_rl.load_model(tiny_model).tokenizer
    description = Description(ModelConfig(len(tokenizer), 32, 32, max_tokens=1), dull_replies=("never",))
    directory = tmp_path_factory.mktemp("random") / "model"
    network = build_network(description, seed=0)
    # RL does not train the encoder. With unit-variance embeddings its states differ between the two turns.
    network.decoder.lstm.embedding.data *= 16
    network.decoder.gain.data /= 16
    Model(network, tokenizer, description, "fp32").save(directory)
    return directory


@pytest.fixture
def options(request):
    """The settings of a tiny random policy. Its learning rates are higher than the defaults, which suit real models."""
    options = {"task": Password, "precision": "fp32", "validation_dialogues": 1, "validate_every": 100}
    options |= {
        "learning_rate": 0.03,
        "warm_up_learning_rate": 0.03,
        "batch": 64,
        "kl_weight": 0.01,
        "temperature": 1.0,
    }
    if getattr(request, "param", "lstm") == "lstm":
        return options | {"model": request.getfixturevalue("random_model")}
    return options | {
        "policy": f"hf:{request.getfixturevalue('tiny_llama')}",
        "system": "",
        "reply_tokens": 1,
    }


def build_trainer(options, **overrides):
    settings, plugins = resolve_settings(None, **options | overrides)
    return Trainer(settings, Ranks("cpu"), **plugins)


@parametrize_policy
def test_random_model_learns_two_turn_task_from_its_outcome(options, tmp_path):
    run = ndg_rl.train(tmp_path, updates=22, device="cpu", **options)
    assert run.updates[0]["outcome"] < 0.1 and run.updates[-1]["outcome"] > 0.7, [
        row["outcome"] for row in run.updates
    ]
    assert [row["success"] for row in run.validations] == [0, 1]


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """A data directory of `Password`. A quarter of its dialogues succeed, and the others have "I" as both replies."""
    directory, replies = (
        tmp_path_factory.mktemp("logs"),
        [("cats", "tea"), ("cats", "boats"), *[("I", "I")] * 6],
    )
    dialogues = [
        {"turns": ["soup", first, "rain", second], "scenario": index, "outcome": [int(first == "cats")] * 2}
        for index, (first, second) in zip(range(64), itertools.cycle(replies))
    ]
    (directory / "logs.jsonl").write_text("".join(f"{json.dumps(dialogue)}\n" for dialogue in dialogues))
    ndg_rl.prepare(directory / "logs.jsonl", directory / "data")
    return directory / "data"


def score_initial(turn):
    """Return a small reward that separates the two successful replies, so that groups are not tied."""
    return 0.01 * turn.text.startswith("t")


@parametrize_policy
def test_rl_does_not_undo_return_weighted_fine_tuning(options, logs, tmp_path):
    """The KL penalty outweighs the reward, so a wrong reference would pull the policy back to the random model."""
    options |= {"data": logs, "warm_up": 40, "warm_up_batch": 8, "warm_up_return_weight": 3.0, "batch": 64}
    options |= {"reward": score_initial, "kl_weight": 1.0, "learning_rate": 0.003}
    run = ndg_rl.train(tmp_path, updates=46, device="cpu", **options)
    rl_rows = run.updates[40:]
    assert [row["success"] for row in run.validations] == [0, 1, 1]
    assert abs(rl_rows[0]["kl"]) < 1e-3 and all(row["update_kl"] > 0 for row in rl_rows)
    assert np.mean([row["outcome"] for row in rl_rows[-3:]]) > 0.9 * rl_rows[0]["outcome"] > 0.5


def test_rl_has_its_own_optimizer_state_and_learning_rate(options, logs):
    trainer = build_trainer(
        options, data=str(logs), warm_up=3, learning_rate=1e-4, reward=lambda turn: len(turn.text)
    )
    rows = [trainer.run_update(index) for index in range(4)]
    assert [row["learning_rate"] for row in rows] == [0.03, 0.03, 0.03, 1e-4]
    assert {state["step"].item() for state in trainer.optimizer.state.values()} == {1}


def test_tied_groups_cost_no_gradient_pass_despite_kl(options, monkeypatch):
    trainer = build_trainer(options, reward=lambda turn: 0.1)
    trainer.policy.decoder.head.bias.data[::2] += 2
    monkeypatch.setattr(trainer.policy, "get_dist", lambda _: pytest.fail("the loss was computed"))
    metrics = trainer.run_update(0)
    assert metrics["kl"] > 0.1 and metrics["tied_groups"] == 1 and metrics["update_kl"] == 0
    assert metrics["truncated_replies"] > 0.9


def test_return_excludes_the_kl_of_later_replies(options):
    """Otherwise a reply that ends the dialogue would have a higher return than one that continues it."""
    algorithm = build_trainer(options, reward=lambda turn: 0.0, kl_weight=2.0).algorithm
    algorithm.policy.decoder.head.bias.data[::2] += 2
    samples = torch.cat([step.samples for step in algorithm.play(algorithm.start(seed=0))])
    returns = algorithm.returns(samples)[samples["dialogue"], samples["step"]]
    log_ratios = samples["action_log_prob"].sum(-1) - samples["reference_log_prob"]
    assert samples["step"].max() == 1 and log_ratios.mean() > 0.1
    torch.testing.assert_close(returns, -2 * log_ratios)


@parametrize_policy
def test_trust_region_bounds_an_update_and_lowers_the_learning_rate(options):
    overrides = {"reward": lambda turn: turn.text.isalpha(), "learning_rate": 0.3, "minibatch": 32}
    kls = []
    for max_update_kl in (1e6, 0.1):
        trainer = build_trainer(options, max_update_kl=max_update_kl, **overrides)
        trainer.run_update(0)
        metrics = trainer.run_update(1)
        kls.append(metrics["kl"])
    assert kls[0] > 0.5 and abs(kls[1]) < 0.25
    assert 0 < metrics["update_kl"] <= 0.1 and metrics["learning_rate"] < 0.15


def test_low_entropy_is_logged(options, tmp_path, capsys):
    ndg_rl.train(tmp_path, updates=1, **options | {"temperature": 0.001})
    assert "too low to learn" in capsys.readouterr().err


def test_noise_is_not_scaled_to_a_unit_advantage():
    signal = torch.tensor([3.0, -3.0])
    assert normalize_advantages(signal, 9).tolist() == [1, -1]
    assert normalize_advantages(1e-4 * signal, 9e-8).tolist() == pytest.approx([0.006, -0.006])
    returns = torch.tensor([[0, 0, 0], [1, 1 + 1e-7, 1], [1e-9, 0, 0], [1, 1, 0.999]])
    assert compute_tie_mask(returns).tolist() == [True, True, False, False]


def test_state_advantage_compares_only_equal_states():
    advantages = compute_state_advantages(torch.tensor([1.0, 5, 2, 6]), torch.tensor([7, 3, 7, 7]))
    assert advantages.tolist() == [1 - (2 + 6) / 2, 0, 2 - (1 + 6) / 2, 6 - (1 + 2) / 2]


def test_state_credit_adds_the_advantage_within_equal_histories(options):
    """At a low temperature, some forks of a group share their first reply and others do not."""
    options |= {"reward": lambda turn: turn.done * len(turn.text), "kl_weight": 0, "temperature": 0.3}
    episode_samples, samples = (
        build_trainer(options, credit=credit).algorithm.collect(0, seed=0) for credit in ("episode", "state")
    )
    extra_advantages = (samples["advantage"] - episode_samples["advantage"])[:, 0]
    torch.testing.assert_close(extra_advantages[:64], episode_samples["advantage"][:64, 0])
    first_replies = ndg_rl.load_model(options["model"]).decode(samples["action"][:64].numpy())
    state_ids = torch.arange(64) // 4 * 64 + torch.tensor([*map(first_replies.index, first_replies)])
    assert extra_advantages[64:].any() and len(state_ids.unique()) > 16
    torch.testing.assert_close(
        extra_advantages[64:], compute_state_advantages(samples["reward"][64:], state_ids)
    )


@given(st.lists(st.integers(-5, 5), min_size=1, max_size=30), st.floats(0, 50))
def test_resampling_repeats_each_episode_by_its_weight(outcomes, strength):
    episodes = [Episode((), index, outcome=[outcome, 0]) for index, outcome in enumerate(outcomes)]
    indices = [episode.scenario for episode in resample_by_return(episodes, strength)]
    weights = compute_return_weights(np.array(outcomes, float), strength)
    assert len(indices) == len(outcomes)
    assert np.abs(np.bincount(indices, minlength=len(outcomes)) - weights).max() <= 1
    assert (np.diff(weights[np.argsort(outcomes)]) >= 0).all()


def test_logged_return_is_the_sum_of_the_rewards_of_side_0_or_else_its_outcome():
    episode = Episode((Turn("", "Hi"),) * 4, None, outcome=[7, 0])
    assert get_logged_return(episode) == 7
    assert get_logged_return(episode._replace(rewards=(None, {"total": 1}, {"total": 9}, {"total": 2}))) == 3
    with pytest.raises(ndg_rl.InputError, match="starts with 'Hi'"):
        get_logged_return(episode._replace(outcome=None))


def test_chit_chat_warm_up_selects_dialogues_by_their_logged_rewards(tiny_model, tmp_path):
    dialogues = (
        {
            "turns": [
                {"text": f"Who has {index}?"},
                {"text": f"{index % 2} {index}", "rewards": {"total": index % 2}},
            ]
        }
        for index in range(40)
    )
    ndg_rl.prepare(dialogues, tmp_path)
    options = {"model": tiny_model, "data": tmp_path, "reward": "question", "warm_up": 1, "batch": 30}
    trainer = build_trainer(options, warm_up_return_weight=5.0)
    replies = trainer.model.decode(trainer.fine_tuning.collect(0, seed=0)["action"].numpy())
    assert {reply[0] for reply in replies} == {"1"}


def test_chit_chat_warm_up_does_not_imitate_the_opener_of_a_log(tiny_model, tmp_path):
    dialogues = (
        {
            "turns": [
                {"text": f"Who has {index}?"},
                {"text": "Tea?"},
                {"text": "Soup.", "rewards": {"total": 1}},
            ]
        }
        for index in range(40)
    )
    ndg_rl.prepare(dialogues, tmp_path)
    trainer = build_trainer({"model": tiny_model, "data": tmp_path, "reward": "question", "warm_up": 1})
    assert set(trainer.model.decode(trainer.fine_tuning.collect(0, seed=0)["action"].numpy())) == {"Soup."}
