"""Tests of tool calls, task state, step rewards and named scripted partners."""

import io
import json
import pickle
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st
from torchrl.envs.utils import check_env_specs

import ndg_rl
from ndg_rl.agents.registry import ALGORITHMS
from ndg_rl.agents.settings import TrainSettings
from ndg_rl.agents.trainer import Trainer
from ndg_rl.corpus import Episode, ToolCall, Turn, read_episodes
from ndg_rl.decoding.utterances import Utterances
from ndg_rl.envs import CandidateActions, Simulator, TextActions, TorchRLEnv, aec_env, simulate
from ndg_rl.envs.planning import resample_hidden_information
from ndg_rl.errors import InputError, PluginError
from ndg_rl.jobs.ranks import Ranks
from ndg_rl.models.streams import seeded
from ndg_rl.pretraining.dataset import TokenizedSplit
from ndg_rl.tasks.runner import TaskRunner
from ndg_rl.tasks.supervised import _build_pretraining_task

OPENER = "Tell me about soup."


def count_turns(scenario, history, state, rng):
    turn_count = (state or {}).get("turns", 0) + 1
    return f"turn {turn_count} {rng.integers(10**9)}", (state or {}) | {"turns": turn_count}


def look_up_and_tell(scenario, history):
    return f"It is {history[-1]}" if len(history) > 1 and history[-2] == "lookup it" else "lookup it"


class Lookup(ndg_rl.Task):
    """A call returns the scenario to side 0 and "maps" to side 1. A side's outcome is its number of calls."""

    max_turns, max_calls = 4, 2
    partner = "polite"
    scripted_partners = {  # noqa: RUF012
        "polite": lambda scenario, history: "Go on.",
        "counting": count_turns,
        "expert": look_up_and_tell,
    }

    def draw(self, rng):
        return str(rng.choice(["tea", "cats", "rain"]))

    def opening(self, scenario):
        return [OPENER]

    def call_tool(self, scenario, state, side, text):
        if not text.startswith("lookup "):
            return None
        state = state or {}
        return (scenario, "maps")[side], state | {str(side): state.get(str(side), 0) + 1}

    def ending(self, scenario, history):
        return "stop" in history[-1]

    def outcome(self, scenario, history, side, state):
        return (state or {}).get(str(side), 0)


class CostlyLookup(Lookup):
    def step_reward(self, scenario, history, side, call):
        return -0.25 if call else 0


class FrequentLookup(Lookup):
    """About half of a model's utterances are calls."""

    def call_tool(self, scenario, state, side, text):
        return super().call_tool(scenario, state, side, "lookup " if len(text) % 2 else "")


@pytest.fixture(scope="module")
def model(tiny_model):
    return ndg_rl.load_model(tiny_model, precision="fp32")


def make_env(model, task=Lookup, **arguments):
    env = gym.make("DialogSim-v0", model=model, task=task, **arguments).unwrapped
    env.reset(seed=0, options={"scenario": "tea"})
    return env


def test_caller_hears_result_and_acts_again(model):
    env = make_env(model, CostlyLookup, render_mode="ansi")
    _, reward, terminated, truncated, info = TextActions(env).step("lookup it")
    assert (reward, terminated, truncated, info["heard"], info["is_call"]) == (
        -0.25,
        False,
        False,
        "tea",
        True,
    )
    assert env.step("Tea.")[-1]["heard"] == "Go on."
    _, reward, _, truncated, info = env.step("Yes.")
    assert (reward, truncated, info["rewards"]) == (1, True, {"outcome": 1, "step_reward": 0})
    assert env.history == (OPENER, "lookup it", "tea", "Tea.", "Go on.", "Yes.", "Go on.")
    assert env.render().splitlines()[1:4] == ["   call: lookup it", " result: tea", "  agent: Tea."]


def test_call_beyond_limit_is_not_run_and_not_heard(model):
    env = make_env(model)
    for text in ("lookup a", "lookup b", "Hm.", "lookup c", "lookup d"):
        assert not env.step(text)[2]
    _, reward, terminated, _, info = env.step("lookup e")
    assert (reward, terminated, info["ending"], info["heard"]) == (4, True, "call_limit", "")
    assert env.episodes.dialogues.public_histories == [(OPENER, "Hm.", "Go on.", "")]
    env = make_env(model, partner=lambda histories: ["lookup it"] * len(histories))
    assert env.step("Hm.")[-1]["ending"] == "partner_call_limit"
    assert env.history == (OPENER, "Hm.", "")


@settings(max_examples=12)
@given(st.lists(st.sampled_from(["lookup it", "I love tea.", "Yeah.", "stop"]), max_size=8))
def test_each_side_observes_exactly_the_encoding_of_its_view(model, texts):
    env = aec_env(model=model, task=Lookup)
    env.reset(seed=0, options={"scenario": "tea"})
    views = {agent: [OPENER] for agent in env.agents}
    for text in texts:
        speaker = env.agent_selection
        (listener,) = views.keys() - {speaker}
        listener_info = env.infos[listener]
        env.step(text)
        if env.infos[speaker]["is_call"]:
            views[speaker] += [text, "tea" if speaker == "speaker_0" else "maps"]
            assert (env.agent_selection, env.infos[listener]) == (speaker, listener_info)
        else:
            for view in views.values():
                view.append("" if text == "lookup it" else text)
        for agent, view in views.items():
            expected = env.unwrapped.simulator.observe(
                env.unwrapped.simulator.start(seeded(0), [tuple(view)])
            )
            state = expected.state[0].numpy()
            np.testing.assert_allclose(env.observe(agent)[: len(state)], state, atol=1e-5)
        if env.terminations[speaker] or env.truncations[speaker]:
            break


def test_partner_calls_never_reach_the_agent(model):
    received_histories = []

    def call_and_answer(histories):
        received_histories.extend(histories)
        return ["Go on." if history[-1] == "maps" else "lookup it" for history in histories]

    calling_env, silent_env = make_env(model, partner=call_and_answer), make_env(model)
    for text in ("lookup mine", "Tea.", "stop"):
        observation, *_, info = calling_env.step(text)
        expected_observation, *_, expected_info = silent_env.step(text)
        np.testing.assert_allclose(observation, expected_observation, atol=1e-6)
        assert (info, calling_env.history) == (expected_info, silent_env.history)
    assert received_histories == [[OPENER, "Tea."], [OPENER, "Tea.", "lookup it", "maps"]]


def test_forks_and_pickles_have_their_own_state(model):
    env = make_env(model)
    env.step("lookup it")
    fork, unpickled = env.fork(), pickle.loads(pickle.dumps(env))
    fork.step("lookup it")
    assert [clone.step("stop")[1] for clone in (fork, env, unpickled)] == [2, 1, 1]


def test_batched_adapters_match_single_envs(model):
    arguments = {"model": model, "task": CostlyLookup, "partner": ["counting", "expert", "sample"]}
    vector_env, torch_env = gym.make_vec("DialogSim-v0", 5, **arguments), TorchRLEnv(5, **arguments)
    single_envs = [gym.make("DialogSim-v0", **arguments).unwrapped for _ in range(5)]
    vector_env.reset(seed=1)
    tensordict = torch_env.reset(seed=1)
    for index, env in enumerate(single_envs):
        env.reset(seed=1 + index)
    for texts in (["lookup it", "Tea."] * 2 + ["Tea."], ["Yeah."] + ["lookup it"] * 4):
        observations, rewards, _, _, infos = vector_env.step(texts)
        tensordict = torch_env.step(tensordict.set("action", torch.as_tensor(model.encode(texts))))["next"]
        assert tensordict["is_call"].ravel().tolist() == infos["is_call"].tolist()
        assert torch_env.histories == vector_env.histories
        for index, env in enumerate(single_envs):
            observation, reward, _, _, info = env.step(texts[index])
            np.testing.assert_allclose(observation, observations[index], atol=1e-5)
            assert (reward, info["heard"]) == (rewards[index], infos["heard"][index])
    assert len(set(infos["partner"])) > 1
    check_env_specs(torch_env)
    check_env(single_envs[0], skip_render_check=True)


def test_candidate_actions_can_be_calls(model):
    env = CandidateActions(make_env(model, FrequentLookup), candidate_count=16)
    _, info = env.reset(seed=0, options={"scenario": "tea"})
    call_index = next(index for index, text in enumerate(info["candidates"]) if len(text) % 2)
    assert env.step(call_index)[-1]["heard"] == "tea"


def test_scripted_partner_keeps_state_and_draws_from_the_seed(model):
    def get_answers(seed):
        env.reset(seed=seed)
        return [env.step(text)[-1]["heard"].split() for text in ("Hm.", "Yes.")]

    env = make_env(model, partner="counting")
    first_answer, second_answer = get_answers(0)
    assert (first_answer[1], second_answer[1]) == ("1", "2")
    assert first_answer[2] != second_answer[2]
    assert get_answers(0) == [first_answer, second_answer] != get_answers(1)


def test_partner_can_call_before_it_opens(model):
    class PartnerOpens(Lookup):
        partner_opens, opening = True, ndg_rl.Task.opening

    (transcript,) = simulate("polite", 1, model=model, task=PartnerOpens, partner="expert", max_turns=1)
    assert (transcript.history, transcript.calls) == (
        ("It is maps", "Go on."),
        (ToolCall(0, "lookup it", "maps"),),
    )


def test_only_the_speakers_encoder_keeps_placeholders(model):
    class Filled(Lookup):
        def fill_turn(self, scenario, state, side, text):
            return text.replace("it", scenario)

    simulator = Simulator(model, partner="self", task=Filled)
    dialogues = simulator.start(seeded(0, np.arange(2)), scenarios=["tea", "tea"])
    dialogues, _ = simulator.speak(dialogues, simulator.utter(["I love it", "lookup it"], (2,)))
    assert dialogues.histories == [(OPENER, "I love tea"), (OPENER, "lookup it", "tea")]
    last_texts = [model.decode(dialogues.view_as(side).context.tokens[:1, -1]) for side in (0, 1)]
    assert last_texts == [["I love it"], ["I love tea"]]


@pytest.fixture(scope="module")
def logged_data(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tools")
    scenarios = [f"{first} {second}" for first in ("tea", "cats", "rain") for second in range(10)]
    transcripts = simulate("expert", model=model, task=CostlyLookup, scenarios=scenarios, max_turns=3)
    ndg_rl.prepare([transcript.to_json() for transcript in transcripts], directory)
    return directory


def test_data_keeps_calls_and_their_rewards(logged_data):
    episode = next(read_episodes(logged_data, "train"))
    answer = f"It is {episode.scenario}"
    assert [turn.text for turn in episode.turns] == [OPENER, answer, "Go on.", answer]
    assert episode.calls == (
        ToolCall(1, "lookup it", episode.scenario),
        ToolCall(3, "lookup it", episode.scenario),
    )
    assert [rewards and rewards["total"] for rewards in episode.rewards] == [None, -0.25, None, 2 - 0.25]


def test_pretraining_targets_are_calls_and_turns_in_the_speakers_view(model, logged_data, tmp_path):
    task = _build_pretraining_task(TaskRunner(Lookup()), logged_data, 0)
    split = TokenizedSplit(
        task.read_dialogues("train"), model.tokenizer, model.config, {}, (), task.read_target_masks("train")
    )
    batch, scenario = split.build_batch(np.arange(2)), next(read_episodes(logged_data, "train")).scenario
    expected_pairs = [
        *[(OPENER, "lookup it"), (scenario, f"It is {scenario}")],
        *[("Go on.", "lookup it"), (scenario, f"It is {scenario}")],
        *[("", OPENER), (f"It is {scenario}", "Go on.")],
    ]
    for row_offset, expected_texts in zip((-1, 0), zip(*expected_pairs, strict=True), strict=True):
        assert (batch.tokens[batch.target_rows + row_offset] == model.encode(expected_texts)).all()
    assert ndg_rl.pretrain(logged_data, tmp_path, task=Lookup, init=model, steps=1, persona="none")


@pytest.mark.parametrize("calls", [{"turn": 0}, [{"turn": 2, "text": "a", "result": "b"}], [{"turn": 1}], 3])
def test_invalid_calls_in_data_are_rejected(calls, tmp_path):
    with pytest.raises(InputError, match='"calls" must be a list of objects'):
        ndg_rl.prepare([{"turns": ["a", "b"], "scenario": 1, "calls": calls}], tmp_path)


def test_view_shifts_the_opener_by_calls_before_it():
    episode = Episode((Turn("a", "Hi."), Turn("b", "Yes.")), 1, calls=(ToolCall(0, "call", "result"),))
    assert episode.to_view(0) == episode._replace(calls=())
    assert ([turn.text for turn in episode.to_view(1).turns], episode.to_view(1).opener_turns) == (
        ["call", "result", "Hi.", "Yes."],
        3,
    )


def create_trainer(model_directory, task=FrequentLookup, **fields):
    train_settings = TrainSettings(model=str(model_directory), batch=8, precision="fp32", **fields)
    return Trainer(train_settings, Ranks("cpu"), task=task)


@pytest.mark.parametrize(
    ("algorithm", "partner"),
    [("grpo", "polite"), ("ppo", "polite"), *((name, "self") for name in ALGORITHMS)],
)
def test_every_algorithm_trains_with_calls(tiny_model, algorithm, partner):
    options = {"lookahead": {"depth": 3, "candidates": 2}, "paper": {"mixer_updates": 0}}.get(algorithm, {})
    metrics = create_trainer(tiny_model, algorithm=algorithm, partner=partner, **options).run_update(0)
    assert metrics["outcome"] > 0
    assert np.isfinite(metrics["loss"])


def test_self_play_credits_every_step_with_its_own_sides_outcome(tiny_model):
    algorithm = create_trainer(tiny_model, partner="self", kl_weight=0).algorithm
    steps = algorithm.play(algorithm.start(0))
    samples, outcomes = torch.cat([step.samples for step in steps]), np.zeros((8, 2))
    for step in steps:
        outcomes[step.samples["dialogue"].numpy()] += step.transition.outcomes
    assert (outcomes[:, 0] != outcomes[:, 1]).any()
    returns = algorithm.returns(samples)[samples["dialogue"], samples["step"]]
    np.testing.assert_allclose(returns, outcomes[samples["dialogue"], samples["side"]])


def test_language_model_warms_up_on_calls_and_is_prompted_with_results(tiny_model, tiny_llama, logged_data):
    fields = {"policy": f"hf:{tiny_llama}", "reply_tokens": 12, "warm_up": 1, "data": str(logged_data)}
    trainer = create_trainer(tiny_model, max_turns=1, **fields)
    samples, agent = trainer.fine_tuning.collect(0, 0), trainer.policy.language_agent
    call, answer = agent.decode_replies(
        [row[mask].tolist() for row, mask in zip(samples["action"][:2], samples["token_mask"], strict=False)]
    )
    assert (call, answer[:5]) == ("lookup it", "It is")
    prompt = agent.tokenizer.decode(samples["prompt"][1, : samples["prompt_length"][1]])
    assert f"<a>lookup it<|endoftext|><u>{answer[6:]}" in prompt
    assert trainer.run_update(1)["outcome"] > 0


def test_planning_forgets_the_other_sides_calls(model):
    simulator = Simulator(model, task=Lookup, partner="expert")
    dialogues = simulator.start(seeded(0))
    for text in ("lookup it", "Hm."):
        dialogues = simulator.step(dialogues, Utterances.from_texts(model, [text])).dialogues
    resampled = resample_hidden_information(simulator.encoder, simulator.task_runner, dialogues)
    assert (resampled.histories, resampled.view_as(1).histories) == (
        dialogues.histories,
        dialogues.public_histories,
    )
    assert dialogues.view_as(1).histories != dialogues.public_histories


@pytest.mark.parametrize("flags", [[], ["--show-calls"]])
def test_chat_runs_the_agents_calls(ndg, tiny_model, monkeypatch, flags):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"lookup mine\nstop\n")))
    status, output, _ = ndg(
        "chat", "--model", tiny_model, "--task", f"{__file__}:Lookup", "--agent", "expert", *flags
    )
    assert status == 0
    assert "agent> It is " in output
    assert "result> maps" in output
    assert "You earn 1, and the agent 1." in output
    assert ("lookup it" in output) == bool(flags)


def test_simulate_writes_calls_and_state(ndg, tiny_model, tmp_path):
    arguments = ["--model", tiny_model, "--task", f"{__file__}:Lookup", "--count", 1, "--turns", 2]
    assert (
        ndg("simulate", *arguments, "--agent", "expert", "--partner", "expert", "--out", tmp_path / "a")[0]
        == 0
    )
    record = json.loads((tmp_path / "a").read_text())
    assert [(call["turn"], call["result"]) for call in record["calls"]] == [
        (1, record["scenario"]),
        (2, "maps"),
    ]
    assert record["state"] == {"0": 1, "1": 1}


@pytest.mark.parametrize(
    "outcome",
    [
        lambda self, scenario, state, history, side: state["0"] + len(history),
        lambda self, scenario, history, side, /, *, state: state["0"] + len(history),
    ],
)
def test_state_parameter_may_have_any_position(outcome):
    task_runner = TaskRunner(type("Reordered", (Lookup,), {"outcome": outcome})())
    assert task_runner.compute_outcomes(["tea"], [("a", "b")], [{"0": 5}]).tolist() == [[7, 7]]


def test_unknown_partner_error_lists_the_scripts(model):
    with pytest.raises(InputError, match=r"no agent at polit;.* polite, counting, expert"):
        make_env(model, partner=["expert", "polit"])


class MarkupLookup(FrequentLookup):
    def draw(self, rng):
        return "<b>tea"


def test_report_shows_escaped_calls(tiny_model, tmp_path):
    task = f"{__file__}:MarkupLookup"
    run = ndg_rl.train(
        tmp_path / "run", model=tiny_model, task=task, updates=1, batch=8, validation_dialogues=2
    )
    page = ndg_rl.report([run], tmp_path / "report.html", task=task, count=2).read_text(encoding="utf-8")
    assert '→ <code dir="auto">&lt;b&gt;tea</code>' in page


def mutate_state(self, scenario, state, side, text):
    if not text.startswith("add "):
        return None
    state = [] if state is None else state
    state.append(text)
    return "ok", state


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (
            {"call_tool": mutate_state, "outcome": lambda *_: 0, "scripted_partners": {}},
            "changes its scenario or state",
        ),
        ({"call_tool": lambda *_: "result"}, "call_tool must return None or a pair"),
        ({"call_tool": lambda *_: (3, None)}, "call_tool must return None or a pair"),
        ({"call_tool": lambda *_: ("result", {1})}, "A state of the task 'Broken' must be JSON"),
        (
            {"call_tool": lambda *_: (str(np.random.default_rng().random()), None)},
            "call_tool returned .* and then",
        ),
        ({"step_reward": lambda *_: None}, "step_reward must return a finite number"),
        ({"scripted_partners": {"terse": lambda *_: 1}}, "terse must return a string"),
        ({"scripted_partners": {"greedy": count_turns}}, "'greedy' needs a name"),
        ({"scripted_partners": ["terse"]}, "must map names to functions"),
        ({"max_calls": 0}, "`max_calls` must be an integer of at least 1"),
    ],
)
def test_checker_rejects_invalid_members(model, members, message):
    with pytest.raises(PluginError, match=message):
        ndg_rl.check_task(type("Broken", (Lookup,), members), model)
