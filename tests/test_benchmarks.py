"""Run each benchmark workload at a tiny size. These tests measure no timings."""

import math
from dataclasses import asdict, replace

import pytest
import torch

import ndg_rl
from benchmarks import against_peers, kernels, simulator
from benchmarks.peers import protocol
from ndg_rl.envs import Simulator
from tests.plain_simulator import PlainSimulator


@pytest.fixture(scope="module")
def model(tiny_model):
    return ndg_rl.load_model(tiny_model)


@pytest.fixture
def step_batch_sizes(monkeypatch):
    """The batch size of each call to `Simulator.step` or `PlainSimulator.step`."""
    row_counts = []

    def instrument_step(step, get_batch_size):
        return lambda self, *args, **kwargs: (
            row_counts.append(get_batch_size(*args)) or step(self, *args, **kwargs)
        )

    monkeypatch.setattr(
        Simulator, "step", instrument_step(Simulator.step, lambda dialogues, *_: len(dialogues))
    )
    monkeypatch.setattr(
        PlainSimulator, "step", instrument_step(PlainSimulator.step, lambda actions, *_: len(actions))
    )
    return row_counts


@pytest.mark.parametrize("name", ["vector_env", "torchrl", "plain", "fixed_depth", "single_env"])
def test_workload_returns_simulated_step_count(model, step_batch_sizes, name):
    arguments = {"fixed_depth": (3, 5), "single_env": ()}.get(name, (3,))
    workload = getattr(simulator, f"build_{name}_workload")(model, *arguments)
    step_batch_sizes.clear()
    assert sum(workload() for _ in range(6)) == sum(step_batch_sizes) == (6 if name == "single_env" else 18)


def test_vector_env_workload_excludes_autoreset_steps(model):
    workload = simulator.build_vector_env_workload(model, 3, "NextStep", max_turns=2)
    assert [workload() for _ in range(3)] == [3, 0, 3]


@pytest.mark.parametrize(
    "overrides", [{"layers": 2, "vocab_size": 999}, {"persona": "speaker-addressee"}, {"attention": "both"}]
)
def test_untrained_model_applies_config_overrides(model, step_batch_sizes, overrides):
    variant_model = simulator.build_untrained_model(model, **overrides)
    assert asdict(variant_model.config) == asdict(model.config) | overrides | {
        "window": variant_model.config.window
    }
    workloads = (
        simulator.build_vector_env_workload(variant_model, 2),
        simulator.build_plain_workload(variant_model, 2),
    )
    assert [workload() for workload in workloads for _ in range(5)] == [2] * 10 and sum(
        step_batch_sizes
    ) == 20
    assert len(model.tokenizer) == model.config.vocab_size


def test_ppo_workloads_train_on_one_episode_per_env(model, tiny_model, monkeypatch):
    """The random samples differ, so the counts agree only on average. Both discard steps after an episode ends."""
    settings = replace(simulator.PPO_SETTINGS, model=str(tiny_model), batch=128, minibatch=32)
    monkeypatch.setattr(simulator, "PPO_SETTINGS", settings)
    optimizer_steps, adam_step = [], torch.optim.Adam.step
    monkeypatch.setattr(
        torch.optim.Adam, "step", lambda optimizer: optimizer_steps.append(adam_step(optimizer))
    )
    total_row_counts = []
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for workload in (
            simulator.build_update_workload(simulator.PPO_SETTINGS, "cpu"),
            simulator.build_plain_ppo_workload(model),
        ):
            optimizer_steps.clear()
            row_counts = [workload(), workload()]
            assert all(
                settings.batch < row_count < settings.batch * settings.max_turns / 2
                for row_count in row_counts
            )
            assert len(optimizer_steps) == sum(
                math.ceil(row_count / settings.minibatch) for row_count in row_counts
            )
            total_row_counts.append(sum(row_counts))
    assert total_row_counts[0] == pytest.approx(total_row_counts[1], rel=0.15)


def test_kernel_comparisons_run_both_back_ends(tiny_model):
    # The other comparisons need specific CPUs.
    for name in ("onednn", "cell", "softmax", "single_row"):
        comparison = kernels.COMPARISONS[name]
        comparison = comparison._replace(batch_size=min(comparison.batch_size, 3))
        speedups = list(kernels.measure_speedups(comparison, 0, str(tiny_model)))
        assert len(speedups) == 3 and min(speedups) > 0


def test_time_budget_excludes_validation_time(monkeypatch):
    current_time = [0.0]
    monkeypatch.setattr(protocol, "perf_counter", lambda: current_time[0])

    def compute_validation_loss():
        current_time[0] += 1000
        return 500 - len(budget.losses), 7

    budget = protocol.TimeBudget(40)
    for _ in budget.limit_batches(range(99), lambda: 0, compute_validation_loss):
        current_time[0] += 1
    assert [seconds for seconds, _, _ in budget.losses] == [4, 8, 12, 16, 20, 24, 28, 32, 36]
    assert budget.report["seconds"] == budget.report["steps"] == 40
    assert against_peers.find_time_to_perplexity([point[:2] for point in budget.losses], 497.5) == 16
