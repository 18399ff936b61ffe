"""Tests of `TextEnv`, and of its OpenEnv server if that extra is installed."""

import contextlib
import importlib.util
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import pytest
from gymnasium.utils.env_checker import check_env

import ndg_rl
from ndg_rl.envs import TextEnv
from tests.mock_endpoint import create_completion


class LookupTask(ndg_rl.Task):
    """The agent must say a private number, which a tool reveals. Each call costs 0.25."""

    max_turns = 4
    scripted_partners = {  # noqa: RUF012
        "terse": lambda scenario, history: "Number?",
        "random": lambda scenario, history, rng: f"Is it {rng.integers(10**6)}?",
    }
    partner = "terse"

    def draw(self, rng):
        return int(rng.integers(10**6, 10**7))

    def brief(self, scenario, side):
        return ("Say 'lookup' to get the number.", "A private brief.")[side]

    def opening(self, scenario):
        return ["Hello."]

    def call_tool(self, scenario, state, side, text):
        return (f"{scenario} (call {(state or 0) + 1})", (state or 0) + 1) if text == "lookup" else None

    def ending(self, scenario, history):
        return history[-1] == str(scenario)

    def outcome(self, scenario, history, side, state):
        return (history[-1] == str(scenario)) - 0.25 * (state or 0)


def get_pairs(messages):
    return [(message["role"], message["content"]) for message in messages]


def test_messages_hold_brief_calls_and_turns_without_loading_lstm():
    env = TextEnv(task=LookupTask)
    env.reset(options={"scenario": 42})
    results = [env.step(text) for text in ("lookup", "Wait.", "lookup", "42")]
    assert get_pairs(results[-1][0]) == [
        ("system", "Say 'lookup' to get the number."),
        ("user", "Hello."),
        ("assistant", "lookup"),
        ("user", "42 (call 1)"),
        ("assistant", "Wait."),
        ("user", "Number?"),
        ("assistant", "lookup"),
        ("user", "42 (call 2)"),
        ("assistant", "42"),
    ]
    assert [result[0] for result in results[:3]] == [results[-1][0][:length] for length in (4, 6, 8)]
    assert [result[1:3] for result in results] == [(0, False)] * 3 + [(1 - 2 * 0.25, True)]
    assert not env.model.is_loaded
    with pytest.raises(ndg_rl.InputError, match="has ended"):
        env.step("42")


@pytest.mark.parametrize(
    ("arguments", "texts"),
    [
        ({"task": LookupTask, "partner": ["terse", "random"]}, ["lookup", "One.", "Two."]),
        ({"task": LookupTask}, ["lookup"] * 4),
        ({"task": "twenty_questions", "max_turns": 4}, ["Is it alive?", "Is it a cat?"]),
        (
            {"reward": "lm_default", "partner": lambda histories: ["So?"] * len(histories)},
            ["Why is that?", "Nice."],
        ),
    ],
    ids=["pool", "call_limit", "twenty_questions", "chitchat"],
)
def test_text_env_matches_dialog_env(arguments, texts):
    text_env, dialog_env = TextEnv(**arguments), gym.make("DialogSim-v0", **arguments)
    for seed in range(3):
        assert text_env.reset(seed=seed)[1] == dialog_env.reset(seed=seed)[1]
        for text in texts:
            messages, *results = text_env.step(text)
            assert results == [*dialog_env.step(text)[1:]]
        assert results[1] or results[2]
        history = dialog_env.unwrapped.history
        assert tuple(message["content"] for message in messages[-len(history) :]) == history
    assert not text_env.model.is_loaded


def test_judge_rates_turns_and_not_tool_calls(endpoint):
    env = TextEnv(task=LookupTask, reward="openai:judge")
    env.reset(seed=0)
    assert [env.step(text)[1] for text in ("lookup", "Wait.")] == [0, 0.6]
    assert len(endpoint.bodies) == 1 and not env.model.is_loaded


def test_text_env_passes_gymnasium_checker():
    check_env(TextEnv(task=LookupTask), skip_render_check=True)


def test_lstm_partner_and_system_message_work_in_chitchat(tiny_model):
    env = TextEnv(model=tiny_model, reward="question", system="Be kind.")
    messages, _ = env.reset(seed=0, options={"history": ["Hi!", "Hello."]})
    assert [role for role, _ in get_pairs(messages)] == ["system", "user", "assistant", "user"]
    messages, reward, *_, info = env.step("Any green tea?")
    assert (messages[0]["content"], messages[-1]["content"], reward) == ("Be kind.", info["heard"], 1)


def test_text_env_rejects_self_play_and_token_actions():
    with pytest.raises(ndg_rl.InputError, match="cannot be 'self'"):
        TextEnv(task=LookupTask, partner="self")
    with pytest.raises(ndg_rl.InputError, match="must be a string"):
        TextEnv(task=LookupTask).step([1, 2])


@pytest.fixture
def start_server():
    """A function that serves an env on a free loopback port, and returns a function that connects a client."""
    if not importlib.util.find_spec("openenv"):
        pytest.skip("The openenv extra is not installed.")
    # This import disables the analytics of OpenEnv's dependencies, so it precedes that of the client.
    from ndg_rl.envs.adapters.openenv_server import create_server, open_socket  # noqa: I001
    from openenv import GenericEnvClient

    with contextlib.ExitStack() as stack:

        def serve_env(env, max_sessions=8):
            server, server_socket = create_server(env, max_sessions), open_socket("127.0.0.1", 0)
            url = f"http://127.0.0.1:{server_socket.getsockname()[1]}"
            thread = threading.Thread(target=server.run, args=[[server_socket]])
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            return lambda: stack.enter_context(GenericEnvClient(base_url=url).sync())

        yield serve_env


def test_interleaved_sessions_match_local_episodes_of_their_seeds(start_server):
    arguments = {"task": LookupTask, "partner": ["terse", "random"]}
    connect_client, seeds = start_server(TextEnv(**arguments)), [0, 0, 1, 2]
    sessions = [(connect_client(), TextEnv(**arguments)) for _ in seeds]
    for (client, env), seed in zip(sessions, seeds, strict=True):
        assert (
            client.reset(seed=seed, episode_id=f"e{seed}").observation["messages"] == env.reset(seed=seed)[0]
        )
    for text, (client, env) in itertools.product(["lookup", "One.", "lookup", "Two."], sessions):
        result, (messages, reward, terminated, truncated, info) = client.step({"text": text}), env.step(text)
        assert (result.reward, result.done) == (reward, terminated or truncated)
        assert result.observation == {
            "messages": messages,
            "truncated": truncated,
            "info": info,
            "metadata": {},
        }
    assert (result.reward, result.done) == (-0.5, True)
    assert client.state() == {"episode_id": "e2", "step_count": 4}


def test_unseeded_sessions_differ_and_survive_invalid_requests(start_server):
    env = TextEnv(task=LookupTask)
    env.reset(seed=0)
    connect_client, results = start_server(env), set()
    for client in (connect_client(), connect_client()):
        with pytest.raises(RuntimeError, match=r"Call reset\(\) first"):
            client.step({"text": "lookup"})
        with pytest.raises(RuntimeError, match="Unknown reset option 'sead'"):
            client.reset(sead=1)
        client.reset()
        with pytest.raises(RuntimeError, match="VALIDATION_ERROR"):
            client.step({"text": 3})
        results.add(client.step({"text": "lookup"}).observation["info"]["heard"])
    assert len(results) == 2


def test_sessions_wait_for_endpoint_concurrently(start_server, endpoint):
    barrier = threading.Barrier(3)

    def respond(body):
        barrier.wait(20)
        return create_completion(f"You said {body['messages'][-1]['content']}")

    def play_turn(client, text):
        client.reset(seed=0)
        return client.step({"text": text}).observation["info"]["heard"]

    endpoint.respond = respond
    connect_client = start_server(TextEnv(task=LookupTask, partner="openai:m"))
    with ThreadPoolExecutor(3) as executor:
        replies = executor.map(play_turn, [connect_client() for _ in range(3)], "abc")
    assert [*replies] == ["You said a", "You said b", "You said c"]
