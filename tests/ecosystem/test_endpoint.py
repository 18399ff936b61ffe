"""Tests of `openai:MODEL`. Every request goes to a mock, except in the opt-in test of a real server."""

import itertools
import json
import os
import pickle
import threading
import traceback

import gymnasium as gym
import numpy as np
import pytest

import ndg_rl
from ndg_rl.agents.run import Run
from ndg_rl.endpoint import get_usage
from ndg_rl.envs import Simulator
from ndg_rl.envs.chat_model import EndpointModel
from ndg_rl.errors import EndpointError
from ndg_rl.models.streams import seeded
from ndg_rl.rewards.endpoint_judge import EndpointJudge, parse_rating
from tests.mock_endpoint import API_KEY, create_completion, respond_with_seed

KEYS = seeded(0, np.arange(3))


class EndlessTask(ndg_rl.Task):
    """A task whose dialogues always reach `max_turns`, so that the number of calls is exact."""

    max_turns = 4

    def ending(self, scenario, history):
        return None


def train_with_endpoint(run_directory, model, **overrides):
    settings = {"partner": "openai:m", "reward": "question", "updates": 2, "batch": 4, "candidates": 2}
    return ndg_rl.train(
        run_directory, model=model, task=EndlessTask, validation_dialogues=1, **settings | overrides
    )


def test_request_has_brief_as_system_message_and_alternating_roles(endpoint):
    agent = EndpointModel("org/m:8b", system="Talk.", max_tokens=9, extra_body={"top_p": 0.5})
    agent.using(decode="greedy").reply([["a", "b\ud800"]], briefs=["Sell."])
    agent([["a"]])
    task_body, chat_body = endpoint.bodies
    assert [tuple(message.values())[::-1] for message in task_body.pop("messages")] == [
        ("system", "Sell."),
        ("user", "Start the conversation."),
        ("assistant", "a"),
        ("user", "b?"),
    ]
    assert 0 <= task_body.pop("seed") < 2**31
    assert task_body == {"model": "org/m:8b", "temperature": 0, "max_completion_tokens": 9, "top_p": 0.5}
    assert (chat_body["messages"][0]["content"], chat_body["temperature"]) == ("Talk.", 1)
    assert endpoint.authorizations == {f"Bearer {API_KEY}"}


@pytest.mark.parametrize(
    ("content", "finish_reason", "expected_reply"),
    [
        ("<think>\nHmm.\n</think>\nNice.\n\nAnd you?", "stop", "Nice. And you?"),
        ("Nice. I also", "length", "Nice."),
        (None, "content_filter", ""),
    ],
)
def test_reply_is_one_line_without_reasoning(endpoint, content, finish_reason, expected_reply):
    endpoint.respond = lambda body: create_completion(content, finish_reason)
    assert ndg_rl.load_agent("openai:m").reply([["Hi!"]]) == [expected_reply]


def test_cache_is_keyed_by_seed_model_and_temperature(endpoint, monkeypatch):
    call_indices = itertools.count()
    endpoint.respond = lambda body: create_completion(f"Reply {next(call_indices)}")
    histories, initial_usage = [["Hi!"]] * 3, get_usage()
    replies = EndpointModel("m").reply(histories, keys=KEYS)
    assert len(set(replies)) == 3
    assert pickle.loads(pickle.dumps(EndpointModel("m"))).reply(histories, keys=KEYS[::-1]) == replies[::-1]
    expected_usage = {"calls": 3, "cache_hits": 3, "prompt_tokens": 3 * 7, "completion_tokens": 3 * 3}
    assert get_usage() - initial_usage == expected_usage
    for agent in (EndpointModel("other"), EndpointModel("m", seed=1), EndpointModel("m", temperature=0.5)):
        assert set(agent.reply(histories, keys=KEYS)).isdisjoint(replies)
    assert len({*agent(histories), *agent(histories)}) == 6
    monkeypatch.setenv("NDG_OPENAI_CACHE", "off")
    assert set(EndpointModel("m").reply(histories, keys=KEYS)).isdisjoint(replies)


def test_forks_of_one_dialogue_get_distinct_partner_replies(endpoint, tiny_model):
    simulator = Simulator(tiny_model, "question", "openai:m")
    forks = simulator.start(KEYS[:2], [("Hi!",)] * 2).fork(3)
    replies = simulator.step(forks, simulator.utter(["Any green tea?"] * 6, (6,))).partner_replies
    assert len(set(replies)) == 6


def test_requests_are_concurrent_up_to_limit(endpoint, monkeypatch):
    monkeypatch.setenv("NDG_OPENAI_CONCURRENCY", "3")
    pending_counts, finished_bodies = [], []
    barrier = threading.Barrier(3, lambda: pending_counts.append(len(endpoint.bodies) - len(finished_bodies)))

    def respond(body):
        barrier.wait(20)
        finished_bodies.append(body)
        return create_completion(body["messages"][-1]["content"])

    endpoint.respond = respond
    assert EndpointModel("m")([[letter] for letter in "abcdef"]) == [*"abcdef"]
    assert pending_counts == [3, 3]


def test_rate_limit_and_server_error_are_retried(endpoint):
    responses = iter([(429, {}), (503, {}), create_completion("Hello.")])
    endpoint.respond = lambda body: next(responses)
    assert EndpointModel("m")([["Hi!"]]) == ["Hello."] and len(endpoint.bodies) == 3


def test_unresponsive_server_times_out(endpoint, monkeypatch):
    monkeypatch.setenv("NDG_OPENAI_TIMEOUT", "0.05")
    monkeypatch.setenv("NDG_OPENAI_RETRIES", "0")
    release_event = threading.Event()
    endpoint.respond = lambda body: release_event.wait(20) and create_completion("Late.")
    with pytest.raises(EndpointError, match="APITimeoutError"):
        EndpointModel("m")([["Hi!"]])
    release_event.set()


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ((401, {"error": {"message": f"Wrong key {API_KEY}"}}), r"401.*Wrong key \[OPENAI_API_KEY\]"),
        ((200, {"status": "ok"}), "expected a chat completion"),
        (create_completion("<think>Hmm", "length"), "limit of 256 tokens"),
    ],
)
def test_failed_request_raises_one_error_without_key(endpoint, response, message):
    endpoint.respond = lambda body: response
    with pytest.raises(EndpointError, match=message) as error_info:
        EndpointModel("m")([["Hi!"]])
    assert API_KEY not in "".join(traceback.format_exception(error_info.value))
    assert len(endpoint.bodies) == 1


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("OPENAI_BASE_URL", "127.0.0.1:8000", "requires an HTTP URL"),
        ("NDG_OPENAI_CONCURRENCY", "0", "concurrency must be at least 1"),
        ("NDG_OPENAI_TIMEOTU", "5", "timeotu: no such setting"),
    ],
)
def test_invalid_variable_is_rejected_on_loading(endpoint, monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(ndg_rl.InputError, match=message):
        ndg_rl.load_agent("openai:m")


def test_file_that_is_no_cache_is_not_overwritten(endpoint, monkeypatch, tmp_path):
    (path := tmp_path / "notes.txt").write_text("notes " * 100)
    monkeypatch.setenv("NDG_OPENAI_CACHE", str(path))
    with pytest.raises(EndpointError, match="NDG_OPENAI_CACHE"):
        EndpointModel("m")([["Hi!"]])
    assert path.read_text() == "notes " * 100 and not endpoint.bodies


@pytest.mark.parametrize(
    ("answer", "expected_rating"),
    [
        ("7", 7),
        ("**Rating:** 8/10.", 8),
        ("0\nIt says 10.", 0),
        ("It asks 2 things.\n6.5 out of 10", 6.5),
        ("It asks for a 10, which is rude.", None),
        ("11", None),
        ("Score: -3", None),
        ("4/5", None),
        ("", None),
    ],
)
def test_parse_rating_accepts_only_a_line_with_a_rating(answer, expected_rating):
    assert parse_rating(answer) == expected_rating


def test_judge_scores_in_formula_and_counts_invalid_ratings(endpoint, tiny_model, capsys):
    endpoint.respond = lambda body: create_completion(json.loads(body["messages"][1]["content"])["reply"])
    replies, initial_usage = ["8", 'No "rating"?', "8"], get_usage()
    scores = ndg_rl.score([["Hi!"]] * 3, replies, "2 * openai:org/gpt-x:8b + question", tiny_model)
    assert scores.tolist() == [2 * 0.8, 0 + 1, 2 * 0.8]
    usage = get_usage() - initial_usage
    assert (usage["calls"], usage["invalid_ratings"]) == (2, 1)
    assert "1 of 3 answers of openai:org/gpt-x:8b" in capsys.readouterr().err
    ndg_rl.score([[]], ["1"], EndpointJudge("m", criterion="It has {braces}."), tiny_model)
    assert "It has {braces}." in endpoint.bodies[-1]["messages"][0]["content"]


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"algorithm": "ppo"},
        {"algorithm": "lookahead"},
        {"partner": "openai:a + openai:b", "max_turns": 3},
    ],
    ids=str,
)
def test_training_predicts_and_logs_calls(endpoint, tiny_model, tmp_path, capsys, overrides):
    run = train_with_endpoint(tmp_path / "run", tiny_model, updates=1, **overrides)
    call_count, stderr = len(endpoint.bodies), capsys.readouterr().err
    rows = [*run.updates, *run.validations]
    call_total, hit_total, token_total = (
        sum(row[f"openai/{name}"] for row in rows) for name in ("calls", "cache_hits", "prompt_tokens")
    )
    assert (call_total, token_total) == (call_count, 7 * call_count)
    assert f"about {run.updates[0]['openai/calls']} calls per update" in stderr
    assert f"or {call_total + hit_total} in total" in stderr


def test_failed_call_loses_no_update_or_response(endpoint, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("NDG_OPENAI_CACHE", str(tmp_path / "reference.sqlite"))
    reference_run = train_with_endpoint(tmp_path / "reference", tiny_model)
    call_count, call_indices = len(endpoint.bodies), itertools.count()
    # The first validation makes 4 calls, and an update 8. So call 14 is in the second update.
    endpoint.respond = lambda body: (400, {}) if next(call_indices) == 14 else respond_with_seed(body)
    monkeypatch.delenv("NDG_OPENAI_CACHE")
    with pytest.raises(EndpointError, match="400"):
        train_with_endpoint(tmp_path / "run", tiny_model)
    first_row = Run(tmp_path / "run").updates[0]
    run = train_with_endpoint(tmp_path / "run", tiny_model, resume=True)
    assert run.updates[0] == first_row and len(endpoint.bodies) == 2 * call_count + 1
    assert [row["loss"] for row in run.updates] == [row["loss"] for row in reference_run.updates]


def test_stored_run_has_no_key_and_makes_no_request(endpoint, tiny_model, tmp_path, ndg):
    run_directory, flags = tmp_path / "run", ["--count", 2, "--mmi", "off", "--judges", "off"]
    exit_code, _, stderr = ndg(
        *(
            "train",
            "--out",
            run_directory,
            "--model",
            tiny_model,
            "--partner",
            "openai:m",
            "--reward",
            "openai:j",
        ),
        *("--updates", 1, "--batch", 4, "--max-turns", 2, "--validation-dialogues", 1),
    )
    assert exit_code == 0 and "about 8 calls per update" in stderr and API_KEY not in stderr
    assert f"Chat endpoint: {len(endpoint.bodies)} calls" in stderr
    assert Run(run_directory).updates[0]["reward"] == pytest.approx(0.6)
    stored_bytes = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert API_KEY.encode() not in stored_bytes and endpoint.url.encode() not in stored_bytes
    initial_usage = get_usage()
    assert ndg_rl.load_agent(run_directory).reply([["Hi!"]])
    assert "Pass --reward" in ndg("eval", run_directory, *flags)[2]
    assert "partner: was 'openai:m'" in ndg("train", "--out", run_directory, "--resume", "--updates", 2)[2]
    assert ndg("eval", run_directory, "--reward", "question", *flags)[0] == 0
    assert get_usage() == initial_usage


def test_commands_accept_endpoint_as_agent(endpoint, tiny_model, tmp_path, ndg):
    arguments = ["--model", tiny_model, "--reward", "question", "--count", 2, "--turns", 1]
    assert ndg("simulate", "--agent", "openai:m", "--out", tmp_path / "out.jsonl", *arguments)[0] == 0
    assert "Topic" in (tmp_path / "out.jsonl").read_text()
    assert {body["temperature"] for body in endpoint.bodies} == {1}
    endpoint.bodies.clear()
    assert ndg("eval", "openai:m", "--mmi", "off", "--judges", "off", *arguments)[0] == 0
    assert {body["temperature"] for body in endpoint.bodies} == {0}


@pytest.mark.skipif("NDG_TEST_ENDPOINT_MODEL" not in os.environ, reason="See docs/endpoints.md.")
def test_real_server_replies_as_partner(tiny_model, monkeypatch):
    assert os.environ["OPENAI_BASE_URL"].startswith("http://127.0.0.1:")
    monkeypatch.setenv("NDG_OPENAI_CACHE", "off")
    partner = EndpointModel(os.environ["NDG_TEST_ENDPOINT_MODEL"], temperature=0, max_tokens=16)
    env, initial_usage = (
        gym.make("DialogSim-v0", model=tiny_model, reward="question", partner=partner),
        get_usage(),
    )
    env.reset(options={"history": ["Hello."]})
    assert "Paris" in env.step("What is the capital of France?")[-1]["heard"]
    usage = get_usage() - initial_usage
    assert usage["calls"] == 1 and usage["prompt_tokens"] > 16 >= usage["completion_tokens"] > 0
