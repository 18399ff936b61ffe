"""Tests of algorithm plugins, saved policies, sweeps and their exported tables."""

import csv
import json
import re
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tensordict import TensorDictBase

import ndg_rl
from ndg_rl.agents.policy import Policy
from ndg_rl.agents.settings import TrainSettings
from ndg_rl.agents.trainer import Trainer
from ndg_rl.evaluation.comparison.seeds import pool_seed_estimates
from ndg_rl.evaluation.metrics.intervals import estimate_mean
from ndg_rl.jobs.ranks import Ranks
from ndg_rl.tables import Table


def score_keyword(turn):
    return float("soup" in turn.text)


@pytest.fixture(scope="module")
def base_options(tiny_model):
    return {
        "model": tiny_model,
        "reward": score_keyword,
        "batch": 16,
        "max_turns": 2,
        "validation_dialogues": 4,
    }


class NoisyReinforce(ndg_rl.Algorithm):
    """A plugin with a custom `collect`, an option, a parameter and a buffer, which uses torch's global generator."""

    @dataclass(frozen=True)
    class Options:
        noise: float = 0.1

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.baseline = torch.nn.Parameter(torch.zeros(1))
        self.register_buffer("sample_count", torch.zeros(1))

    def collect(self, update, seed):
        samples = TensorDictBase.cat([step.samples for step in self.play(self.start(seed))])
        self.sample_count += len(samples)
        self.statistics.add(sample_count=self.sample_count, noise=self.options.noise)
        returns = self.returns(samples)[samples["dialogue"], samples["step"]]
        return samples.set("return", returns + self.options.noise * torch.randn(len(samples)))

    def forward(self, samples):
        advantages = samples["return"] - self.baseline
        return (advantages.square() - advantages.detach() * self.policy.log_probs(samples).sum(-1)).sum()


@pytest.mark.parametrize("source", [f"{__file__}:NoisyReinforce", "agents/dpo.py:dpo"], ids=["class", "loss"])
def test_plugin_resumes_bit_exactly_only_if_passed_again(base_options, tmp_path, source):
    options = {"noise": 0.5} if "NoisyReinforce" in source else {"beta": 0.5}
    run = ndg_rl.train(
        tmp_path / "uninterrupted", algorithm=source, options=options, updates=3, **base_options
    )
    ndg_rl.train(tmp_path / "resumed", algorithm=source, options=options, updates=1, **base_options)
    with pytest.raises(ndg_rl.InputError, match="Pass --algorithm"):
        ndg_rl.train(tmp_path / "resumed", resume=True, updates=3, reward=score_keyword)
    ndg_rl.train(tmp_path / "resumed", resume=True, updates=3, algorithm=source, reward=score_keyword)
    expected, actual = (
        load_file(tmp_path / name / "checkpoint.safetensors") for name in ("uninterrupted", "resumed")
    )
    assert all(tensor.equal(actual[name]) for name, tensor in expected.items() if name != "record")
    if "NoisyReinforce" in source:
        assert actual["baseline"].any() and run.updates[-1]["noise"] == pytest.approx(0.5)
        reply_count = sum(row["replies"] for row in run.updates)
        assert actual["sample_count"].item() == run.updates[-1]["sample_count"] == reply_count


@pytest.mark.parametrize("recipe_name", ["dpo", "best_of_n"])
def test_example_plugin_increases_reward(base_options, tmp_path, recipe_name):
    overrides = {"batch": 64, "minibatch": 64, "learning_rate": 0.01, "temperature": 1, "updates": 12}
    run = ndg_rl.train(tmp_path, config=f"agents/{recipe_name}.toml", **base_options | overrides)
    assert np.mean([row["reward"] for row in run.updates[-3:]]) > 2 * run.updates[0]["reward"]


@pytest.mark.parametrize("discount", [0, 1])
def test_rloo_loss_plugin_matches_grpo_gradient(tiny_model, discount):
    """At the first optimizer step the ratio is 1. With a nonzero `discount`, a candidate is a complete dialogue."""

    def compute_rloo_loss(batch):
        assert batch.log_probs.shape == batch.reference_log_probs.shape == (len(batch.returns), 3)
        torch.testing.assert_close(batch.log_probs, batch.sampled_log_probs, atol=1e-4, rtol=0)
        return (
            -((batch.returns - batch.returns.mean(1, keepdim=True)) * 3 / 2 * batch.log_probs).sum(1).mean()
        )

    def compute_terminal_reward(turn):
        return turn.done * len(turn.text) / 10

    overrides = {
        "batch": 24,
        "candidates": 3,
        "max_turns": 3,
        "discount": discount,
        "kl_weight": 0,
        "credit": "episode",
        "precision": "fp32",
    }
    settings, gradients = TrainSettings(str(tiny_model), reward="<custom>", **overrides), []
    for source in (compute_rloo_loss, "grpo"):
        algorithm = Trainer(settings, Ranks(), compute_terminal_reward, None, source).algorithm
        loss = algorithm(algorithm.collect(0, seed=0))
        gradients.append(torch.autograd.grad(loss, algorithm.policy.decoder.head.bias)[0])
    assert gradients[0].any()
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"algorithm": "gpro"}, "Did you mean 'grpo'"),
        ({"algorithm": lambda batch: batch.log_probs}, r"loss of shape \[\d+, 4\]; expected a scalar"),
        ({"algorithm": lambda batch: batch.rewards}, r"raised AttributeError.*test_plugins.py, line"),
        ({"algorithm": lambda batch, beta: 0}, "no default for beta; .*options with defaults"),
        ({"algorithm": "agents/dpo.py:dpo", "options": {"bata": 1}}, "Did you mean 'beta'"),
        ({"options": {"beta": 1}}, "Unknown option of grpo"),
        ({"algorithm": ndg_rl.Algorithm, "nope": 1}, "nope: no such setting"),
    ],
)
def test_train_rejects_invalid_algorithm_or_option(base_options, tmp_path, arguments, message):
    with pytest.raises(ndg_rl.InputError, match=message):
        ndg_rl.train(tmp_path, updates=1, **base_options, **arguments)


def test_algorithm_is_loaded_from_entry_point(base_options, tmp_path, monkeypatch):
    (tmp_path / "custom-1.dist-info").mkdir()
    (tmp_path / "custom-1.dist-info/METADATA").write_text("Name: custom\nVersion: 1\n")
    (tmp_path / "custom-1.dist-info/entry_points.txt").write_text(
        "[ndg_rl.algorithms]\nlikelihood = custom_loss:compute_loss\n"
    )
    (tmp_path / "custom_loss.py").write_text("def compute_loss(batch):\n    return -batch.log_probs.mean()\n")
    monkeypatch.syspath_prepend(tmp_path)
    run = ndg_rl.train(tmp_path / "run", algorithm="likelihood", updates=1, **base_options)
    assert run.updates[0]["loss"] > 0


def test_policy_and_agent_round_trip_through_save(tiny_model, tmp_path):
    policy, histories = Policy(tiny_model, 0.7), [["Do you like tea?"], ["Hi"]]
    policy.decoder.head.bias.data[policy.model.tokenizer.encode("boats")] += 20
    policy.save(tmp_path / "policy")
    loaded_agent = ndg_rl.load_agent(tmp_path / "policy")
    assert loaded_agent(histories) == policy.agent(decode="greedy")(histories)
    assert "boats" in loaded_agent(histories)[0]
    beam_agent = loaded_agent.using(decode="beam", beam_width=3)
    with pytest.raises(ndg_rl.InputError, match="already contains"):
        beam_agent.save(tmp_path / "policy")
    beam_agent.save(tmp_path / "policy", overwrite=True)
    assert ndg_rl.load_agent(tmp_path / "policy").decoding == beam_agent.decoding
    run = ndg_rl.train(tmp_path / "run", init=tmp_path / "policy", updates=1, batch=8, max_turns=1)
    assert "boats" in run.validations[0]["commonest_reply"]


def test_sweep_resumes_and_exports_table_pooled_over_seeds(ndg, tiny_model, tmp_path):
    (tmp_path / "slow.toml").write_text('algorithm = "grpo"\nlearning_rate = 1e-4\nbatch = 4\n')
    flags = [
        "--model",
        tiny_model,
        "--batch",
        8,
        "--max-turns",
        1,
        "--validation-dialogues",
        2,
        "--seeds",
        0,
        1,
    ]
    command = ["sweep", tmp_path / "slow.toml", "agents/dpo.py:dpo", "--out", tmp_path / "runs", *flags]
    assert ndg(*command, "--replies", 8, "--count", 0)[0] == 0
    assert "already contains" in ndg(*command, "--replies", 8)[2]
    export_paths = [tmp_path / f"out.{suffix}" for suffix in ("tex", "csv", "svg")]
    exit_code, stdout, _ = ndg(
        *command, "--replies", 16, "--resume", "--count", 6, "--judges", "off", "--export", *export_paths
    )
    assert exit_code == 0 and "slow (2 seeds)" in stdout
    assert [len(ndg_rl.agents.run.Run(path).updates) for path in (tmp_path / "runs").iterdir()] == [2] * 4
    assert re.search(r"\n dpo \(2 seeds\) +& ", export_paths[0].read_text())
    assert "<svg" in export_paths[2].read_text()
    rows = {row["agent"]: row for row in csv.DictReader(export_paths[1].read_text().splitlines())}
    assert float(rows["dpo (2 seeds)"]["words"]) == pytest.approx(
        np.mean([float(rows[f"dpo-{seed}"]["words"]) for seed in (0, 1)])
    )
    comparison = ndg_rl.evaluate(tmp_path / "runs", count=2, mmi=False, judges=False)
    assert comparison.groups == {"dpo (2 seeds)": ["dpo-0", "dpo-1"], "slow (2 seeds)": ["slow-0", "slow-1"]}
    assert len(repr(comparison)) < 2000 and comparison._repr_html_().count("<tr>") == 5
    json.dumps(comparison.to_json())


def test_pooled_interval_uses_student_t():
    """Three seeds with a standard deviation of 1 and no within-run variance give ± 4.30 / √3."""
    seed_estimates = [estimate_mean([run_mean] * 5) for run_mean in (4, 5, 6)]
    mean, lower_bound, upper_bound = pool_seed_estimates(seed_estimates, "recipe").interval
    assert (mean, lower_bound, upper_bound) == pytest.approx((5, 5 - 2.48, 5 + 2.48), abs=0.1)


def test_table_escapes_cells_in_every_format():
    table = Table("", ["", "x"], [["=1+1", -1.5], ["a_b & \\input{c} <i>|\n", "50 ± 2%"]])
    assert table.to_csv().splitlines()[1] == "'=1+1,-1.5"
    assert (
        r"a\_b \& \textbackslash{}input\{c\}" in table.to_latex() and r"50 $\pm$ 2\% \\" in table.to_latex()
    )
    assert "<i>" not in table._repr_html_() and table.to_markdown().count("\n") == 4
