"""Tests of a task's scenarios, briefs and outcomes through every adapter."""

import io
import json
import pickle
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from torchrl.envs.utils import check_env_specs

import ndg_rl
from ndg_rl.agents.policy import Policy
from ndg_rl.agents.registry import ALGORITHMS
from ndg_rl.agents.settings import TrainSettings
from ndg_rl.agents.trainer import Trainer
from ndg_rl.envs import Simulator, TextActions, TorchRLEnv, aec_env, simulate
from ndg_rl.jobs.ranks import Ranks
from ndg_rl.models.streams import seeded

WORDS = ["tea", "cats", "rain", "maps"]


class SecretWordTask(ndg_rl.Task):
    """Each side has a private word. Its outcome is 1 (side 0) or 10 (side 1) if its last turn contains that word.

    A turn that contains "stop" ends the dialogue.
    """

    max_turns = 4

    def draw(self, rng):
        return rng.choice(WORDS, 2)

    def brief(self, scenario, side):
        return f"Side {side} wants {scenario[side]}."

    def opening(self, scenario):
        return ["Tell me about soup."]

    def ending(self, scenario, history):
        return "stopped" if "stop" in history[-1] else None

    def outcome(self, scenario, history, side):
        side_turns = history[1 + side :: 2]
        return (1, 10)[side] * bool(side_turns and scenario[side] in side_turns[-1])


@pytest.fixture(scope="module")
def model(tiny_model):
    return ndg_rl.load_model(tiny_model, precision="fp32")


def make_env(model, **arguments):
    return gym.make("DialogSim-v0", model=model, task=SecretWordTask, **arguments).unwrapped


def test_task_envs_pass_library_checkers(model):
    ndg_rl.check_task(SecretWordTask, model)
    check_env(make_env(model), skip_render_check=True)
    check_env_specs(TorchRLEnv(2, model=model, task=SecretWordTask))


def test_task_adds_brief_to_observation_and_outcome_to_info(model):
    base_observation, base_info = gym.make("DialogSim-v0", model=model).reset(seed=0)
    observation, info = make_env(model).reset(seed=0)
    assert len(base_observation) == model.config.state_size + 2 == len(observation) - model.config.hidden_size
    assert info.keys() - base_info.keys() == {"outcome"}


def test_scenarios_are_seeded_consistently_across_batches_forks_and_pickles(model):
    env, envs = make_env(model), gym.make_vec("DialogSim-v0", 8, model=model, task=SecretWordTask)
    envs.reset(seed=3)
    assert len(set(envs.briefs)) > 1
    env.reset(seed=5)
    assert env.brief == envs.briefs[2]
    clones = [env, env.fork(), pickle.loads(pickle.dumps(env))]
    expected_trace, *clone_traces = (
        [clone.step("I like tea.")[-1]["heard"], *((clone.reset(), clone.brief)[1] for _ in range(6))]
        for clone in clones
    )
    assert clone_traces == [expected_trace, expected_trace] and len(set(expected_trace[1:])) > 1


@pytest.mark.parametrize("last_turn", ["stop", "go on"])
def test_brief_does_not_leak_to_other_side(model, last_turn):
    """Changing one side's private word does not change the other side's inputs, even at the terminal step."""

    def record_inputs(scenario):
        partner_calls = []
        env = make_env(
            model,
            partner=lambda histories, briefs: partner_calls.append((histories, briefs)) or ["Yes."],
            max_turns=3,
        )
        results = [env.reset(seed=0, options={"scenario": scenario}), env.step("Hm."), env.step(last_turn)]
        return [(result[0].tolist(), *result[1:]) for result in results], partner_calls

    (
        (agent_inputs, partner_inputs),
        (same_agent_inputs, changed_partner_inputs),
        (changed_agent_inputs, same_partner_inputs),
    ) = map(record_inputs, (["tea", "cats"], ["tea", "rain"], ["maps", "cats"]))
    assert agent_inputs == same_agent_inputs != changed_agent_inputs
    assert partner_inputs == same_partner_inputs != changed_partner_inputs
    assert partner_inputs[0][1] == ["Side 1 wants cats."]


def test_aec_env_gives_each_agent_its_brief_and_outcome(model):
    def run_episode(scenario):
        env, returns = aec_env(model=model, task=SecretWordTask), dict.fromkeys(["speaker_0", "speaker_1"], 0)
        env.reset(seed=0, options={"scenario": scenario})
        observations, turns = [env.observe(name).tolist() for name in returns], iter(["tea", "cats and stop"])
        for name in env.agent_iter():
            _, reward, done, _, info = env.last()
            returns[name] += reward
            assert not done or info["outcome"] == returns[name]
            env.step(None if done else next(turns))
        return observations, [*returns.values()]

    (observations, returns), (changed_observations, changed_returns) = (
        run_episode(["tea", "cats"]),
        run_episode(["tea", "rain"]),
    )
    assert (returns, changed_returns) == ([1, 10], [1, 0])
    assert observations[0] == changed_observations[0] and observations[1] != changed_observations[1]


def test_task_ending_overrides_default_and_reward_reads_scenario(model):
    env = make_env(
        model,
        partner=lambda histories: ["No."],
        max_turns=9,
        reward={"outcome": 2, (lambda turn: turn.scenario[1] == "rain"): 0.5},
    )
    env.reset(options={"scenario": ["tea", "rain"]})
    assert [env.step("No.")[1:4] for _ in range(3)] == [(0.5, False, False)] * 3
    _, reward, terminated, _, info = env.step("stop the tea")
    assert (reward, terminated, info["ending"], info["outcome"]) == (2.5, True, "stopped", 1)


def test_last_move_affects_outcome_and_is_excluded_from_texts(model):
    class LastMoveTask(SecretWordTask):
        def last_move(self, scenario, history, side):
            return f"{side}: {history[1]}"

        def outcome(self, scenario, history, side):
            return len(history[side - 2])

    (transcript,) = simulate(lambda histories: ["stop"], 1, model=model, task=LastMoveTask)
    assert (transcript.texts, transcript.last_moves, transcript.outcome) == (
        ["stop"],
        ("0: stop", "1: stop"),
        [7, 7],
    )


def test_outcome_uses_untruncated_text_actions(model):
    long_text = "la " * 40 + "tea, stop"
    envs = TextActions(gym.make_vec("DialogSim-v0", 2, model=model, task=SecretWordTask))
    envs.reset(options={"scenarios": [["tea", "cats"], ["maps", "cats"]]})
    _, rewards, _, _, info = envs.step((long_text, long_text))
    assert (rewards.tolist(), info["said"][0], info["cut"][0]) == ([1, 0], long_text, 1)
    assert envs.step(envs.action_space.sample())[0].shape == envs.observation_space.shape


@pytest.mark.parametrize("name", ["reinforce", "ppo", "grpo", "paper"])
def test_self_play_returns_equal_outcome_of_speaking_side(tiny_model, name):
    settings = TrainSettings(
        str(tiny_model), algorithm=name, batch=64, kl_weight=0, gae_lambda=1, temperature=1
    )
    algorithm = Trainer(settings, Ranks(), task=SecretWordTask).algorithm
    samples = algorithm.collect(10_000, seed=0)
    returns = algorithm.returns(samples)[samples["dialogue"], samples["step"]]
    terminal_samples = samples[samples["done"]]
    side_0_outcomes = torch.zeros(64).index_put((terminal_samples["dialogue"],), terminal_samples["outcome"])
    side = samples["step"] % 2
    assert returns[side == 0].equal(side_0_outcomes[samples["dialogue"][side == 0]]) and side_0_outcomes.any()
    assert set(returns[side == 1].tolist()) == {0, 10}
    if "value_target" in samples:
        torch.testing.assert_close(samples["value_target"][:, 0], returns)


class TwoWordTask(SecretWordTask):
    max_turns = 2

    def draw(self, rng):
        return rng.choice(WORDS[:2], 2)

    def opening(self, scenario):
        return ["Yeah."]


@pytest.mark.parametrize("name", ["grpo", "lookahead"])
def test_training_learns_briefs_unseen_in_pretraining(tiny_model, tmp_path, name):
    class SingleTurnTask(TwoWordTask):
        max_turns = 1

    settings = {
        "batch": 128,
        "candidates": 16,
        "learning_rate": 0.005,
        "kl_weight": 0.05,
        "temperature": 1,
        "validation_dialogues": 16,
    }
    run = ndg_rl.train(
        tmp_path, task=SingleTurnTask, model=tiny_model, algorithm=name, updates=30, **settings
    )
    assert run.validations[0]["success"] < 0.7 and run.best["success"] == 1
    assert (run.settings.reward, run.settings.discount, run.settings.max_turns) == ("outcome", 1, 1)
    replies = ndg_rl.load_agent(run).reply(
        [["Yeah."]] * 2, briefs=["Side 0 wants tea.", "Side 0 wants cats."]
    )
    assert "tea" in replies[0] and "cats" in replies[1]


def test_policy_requires_task_for_observations_with_briefs(model):
    observation, _ = make_env(model).reset(seed=0)
    with pytest.raises(ndg_rl.InputError, match="task="):
        Policy(model).distribution(observation)
    assert Policy(model, task=SecretWordTask).distribution(observation).sample().shape == (12,)


def test_pretrain_conditions_on_briefs(tmp_path):
    rng = np.random.default_rng(0)
    scenarios = [rng.choice(WORDS, 2).tolist() for _ in range(300)]
    records = (
        {"turns": [f"Hi {index}", *scenario], "scenario": scenario}
        for index, scenario in enumerate(scenarios)
    )
    ndg_rl.prepare(records, tmp_path / "data")
    settings = {"vocab_size": 330, "embedding_size": 16, "hidden_size": 24, "max_tokens": 6, "dropout": 0}
    ndg_rl.pretrain(
        tmp_path / "data",
        tmp_path / "model",
        task=SecretWordTask,
        steps=200,
        batch_tokens=300,
        learning_rate=0.03,
        **settings,
    )
    transcripts = simulate(
        "greedy", 8, model=tmp_path / "model", task=SecretWordTask, openers=["Hi 7"], max_turns=2
    )
    assert [transcript.outcome for transcript in transcripts] == [[1, 10]] * 8


def test_rollouts_outperform_sampling_without_leaking_scenario(model):
    sampling_outcome, rollout_outcome = (
        np.mean([transcript.outcome[0] for transcript in simulate(name, 24, model=model, task=TwoWordTask)])
        for name in ("sample", "rollouts")
    )
    assert rollout_outcome > sampling_outcome + 0.3

    class PartnerWordTask(TwoWordTask):
        def outcome(self, scenario, history, side):
            return scenario[1] in history[1]

    simulator = Simulator(model, task=PartnerWordTask, partner="greedy")
    planner, random_keys = simulator.resolve_agent("rollouts"), seeded(0, np.arange(8))
    first_texts, second_texts = (
        simulator.generate_replies(
            planner, simulator.start(random_keys, scenarios=[["tea", word]] * 8), random_keys
        ).texts
        for word in WORDS[:2]
    )
    assert first_texts == second_texts


@pytest.mark.parametrize(
    ("method", "implementation", "message"),
    [
        ("draw", lambda self, rng: [WORDS[np.random.randint(4)]] * 2, "randomness from rng"),
        ("draw", lambda self, rng: object(), "must be JSON"),
        ("brief", lambda self, scenario, side: None, "brief must return a string"),
        ("outcome", lambda self, scenario, history, side: float("nan"), "a finite number"),
        ("outcome", lambda self, scenario, history, side: scenario.append(1) or 0, "changes its scenario"),
        ("ending", lambda self, scenario, history: history[9], "raised IndexError"),
    ],
)
def test_check_task_reports_invalid_method(model, method, implementation, message):
    with pytest.raises(ndg_rl.PluginError, match=message):
        ndg_rl.check_task(type("Faulty", (SecretWordTask,), {method: implementation}), model)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_cli_commands_accept_task_file(ndg, tiny_model, tmp_path, monkeypatch, name):
    task, run = f"{__file__}:SecretWordTask", tmp_path / "run"
    flags = (
        "--model",
        tiny_model,
        "--batch",
        16,
        "--candidates",
        2,
        "--validation-dialogues",
        2,
        "--mixer-updates",
        1,
    )
    assert ndg("train", "--task", task, "--algorithm", name, "--updates", 2, "--out", run, *flags)[0] == 0
    if name != "grpo":
        return
    assert "Pass --task" in ndg("train", "--out", run, "--resume", "--updates", 3)[2]
    assert "Pass --task" in ndg("eval", run)[2]
    metrics = json.loads(ndg("eval", run, "--task", task, "--count", 6, "--json")[1])["agents"][str(run)]
    assert {"outcome", "success", "length", "drift", "stranger_outcome", "stranger_drift"} <= metrics.keys()
    assert ndg("simulate", "--agent", run, "--task", task, "--count", 1, "--out", tmp_path / "talk")[0] == 0
    record = json.loads((tmp_path / "talk").read_text())
    assert record["outcome"] == [
        SecretWordTask().outcome(record["scenario"], [turn["text"] for turn in record["turns"]], side)
        for side in (0, 1)
    ]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(f"{' '.join(WORDS)} stop\n".encode())))
    stdout = ndg("chat", "--agent", run, "--task", task)[1]
    assert "Your brief: Side 1 wants" in stdout and "Side 0" not in stdout and "You earn 10" in stdout
