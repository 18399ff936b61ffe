import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import ndg_rl
from ndg_rl.envs import Simulator
from ndg_rl.evaluation import benchmark
from ndg_rl.evaluation.benchmark import compute_env_fingerprint
from ndg_rl.models.model import Openers
from ndg_rl.tasks.things import ENTITIES, add_article


@pytest.fixture(autouse=True)
def small_episode_count(monkeypatch):
    monkeypatch.setattr(benchmark, "EPISODE_COUNT", 12)


class LengthTask(ndg_rl.Task):
    max_turns = 3

    def draw(self, rng):
        return int(rng.integers(1, 5))

    def opening(self, scenario):
        return ["Go."]

    def answer(self, scenario, history):
        return "More."

    def outcome(self, scenario, history, side):
        return scenario * len(history[-1])


def make_scripted_policy(*texts):
    """Return a policy that outputs the next of `texts` for all episodes at each step."""
    text_iterator = iter(texts)
    return lambda observations: [next(text_iterator)] * len(observations)


@pytest.mark.parametrize(
    ("task", "fingerprint", "texts", "mean_return"),
    [
        (
            "chitchat",
            "414be17d2740e107",
            ("Oh no, what happened?", "So, what do you like to do for fun?", "Oh, that sounds fun.", "Yeah."),
            0.10520,
        ),
        (
            "twenty_questions",
            "789dca3bcd60588a",
            [f"Is it {add_article(entity)}?" for entity in [*ENTITIES][::8]],
            0.16667,
        ),
    ],
)
def test_benchmark_matches_published_fingerprint_and_return(task, fingerprint, texts, mean_return):
    """`DialogSim-v0` is frozen: a change that alters these values requires a new env id."""
    result = ndg_rl.run_benchmark(make_scripted_policy(*texts), task)
    assert (result.fingerprint, result.mean_return) == (fingerprint, pytest.approx(mean_return, abs=1e-4))


def test_benchmark_uses_default_env_and_held_out_openers():
    simulator, result = gym.make("DialogSim-v0").unwrapped.simulator, ndg_rl.run_benchmark("rl")
    assert result.fingerprint == compute_env_fingerprint(simulator)
    assert [transcript.opener[0] for transcript in result.transcripts] == [*simulator.model.openers.test[:12]]


def test_return_equals_sum_of_episode_rewards(tiny_model):
    result = ndg_rl.run_benchmark(make_scripted_policy("tea", "cats!"), LengthTask, model=tiny_model)
    assert result.returns == [5 * transcript.scenario for transcript in result.transcripts]
    assert result.interval[0] < result.mean_return == np.mean(result.returns) < result.interval[1]
    assert result.task == "LengthTask"


def test_returns_are_equal_for_name_agent_and_function():
    fp32_agent = ndg_rl.load_agent("rl", precision="fp32")
    expected, *results = (
        ndg_rl.run_benchmark(policy) for policy in ("rl", ndg_rl.load_agent("rl"), fp32_agent.act)
    )
    assert [result.returns for result in results] == [expected.returns] * 2


def test_sampling_is_seeded_per_episode(tiny_model):
    agents = (ndg_rl.load_agent(tiny_model, seed=seed) for seed in (0, 1))
    first_result, second_result = (ndg_rl.run_benchmark(agent, model=tiny_model) for agent in agents)
    assert first_result.returns == second_result.returns
    assert len({transcript.texts[0] for transcript in first_result.transcripts}) > 1


def test_fingerprint_depends_on_each_env_component(tiny_model, attention_model, monkeypatch):
    model_with_openers = ndg_rl.load_model(tiny_model)
    model_with_openers.openers = Openers(("Hi.",), ("Hello.",))
    variants = [
        {},
        {"model": attention_model},
        {"model": model_with_openers},
        {"reward": "li2016"},
        {"partner": "supervised"},
        {"partner": "greedy"},
        {"max_turns": 4},
        {"dull_replies": ["No."]},
        {"task": LengthTask},
    ]
    fingerprints = [
        compute_env_fingerprint(Simulator(**{"model": tiny_model, **overrides})) for overrides in variants
    ]
    bundled_model = ndg_rl.load_model()
    fingerprints.append(compute_env_fingerprint(Simulator(bundled_model)))
    monkeypatch.setattr(benchmark, "WEIGHTS_PATH", Path(__file__))
    fingerprints.append(compute_env_fingerprint(Simulator(bundled_model)))
    assert len(set(fingerprints)) == len(variants) + 2


def test_deal_benchmark_defaults_to_agent_model():
    model = Path(__file__).parents[1] / "stored" / "640e273" / "task_model"
    implicit_result, explicit_result = (
        ndg_rl.run_benchmark(model, "deal", model=source) for source in (None, model)
    )
    assert (implicit_result.fingerprint, implicit_result.returns) == (
        explicit_result.fingerprint,
        explicit_result.returns,
    )


def test_benchmark_rejects_invalid_policy(tiny_model):
    with pytest.raises(ndg_rl.InputError, match="`policy` must be an agent"):
        ndg_rl.run_benchmark(3, model=tiny_model)
    with pytest.raises(ndg_rl.InputError, match=r"Actions must have shape \(12, 12\)"):
        ndg_rl.run_benchmark(lambda observations: np.zeros(12, int), model=tiny_model)
    with pytest.raises(ndg_rl.PluginError, match="ZeroDivisionError"):
        ndg_rl.run_benchmark(lambda observations: 1 / 0, model=tiny_model)


def test_benchmark_command_prints_result(ndg, tiny_model):
    expected = ndg_rl.run_benchmark("supervised", model=tiny_model)
    json_output = json.loads(ndg("benchmark", "supervised", "--model", tiny_model, "--json")[1])
    assert (json_output["returns"], json_output["fingerprint"]) == (expected.returns, expected.fingerprint)
    text = ndg("benchmark", "supervised", "--model", tiny_model)[1]
    assert f"{expected.mean_return:.3f}" in text and expected.fingerprint in text
