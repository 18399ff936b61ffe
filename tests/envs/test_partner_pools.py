"""Tests of partner pools."""

import json
import pickle
import shutil
from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ndg_rl
from ndg_rl.envs import Simulator, TorchRLEnv, simulate
from ndg_rl.errors import InputError
from ndg_rl.models.streams import seeded
from ndg_rl.pools import PoolMember, expand_member, format_pool, parse_pool


def say_tea(histories):
    return [f"tea {len(history)}" for history in histories]


def say_rain(histories):
    return [f"rain {len(history)}" for history in histories]


@pytest.fixture(scope="module")
def arguments(tiny_model):
    return {"model": ndg_rl.load_model(tiny_model, precision="fp32"), "reward": "question"}


@given(
    st.dictionaries(
        st.sampled_from(["greedy", "runs/a b@beam", "x.py:f", "hf:a/b", "c++"]),
        st.floats(1e-9, 1e20),
        min_size=1,
    )
)
def test_formula_round_trips(weights):
    members = parse_pool(weights)
    assert [(member.source, member.weight) for member in members] == [*weights.items()]
    assert parse_pool(format_pool(members)) == members


def test_nested_and_expanded_members_share_a_weight():
    assert [member.weight for member in parse_pool({"a + 3 * b": 2, "c": 1})] == [0.5, 1.5, 1]
    members = expand_member(parse_pool("a + 3 * old"), "old", {"old:1": "x", "old:2": "y"})
    assert members == [PoolMember("a", "a", 1), PoolMember("old:1", "x", 1.5), PoolMember("old:2", "y", 1.5)]


@pytest.mark.parametrize(
    ("partner", "message"),
    [
        ([], "positive, finite sum"),
        ({"greedy": 0}, "positive, finite sum"),
        ({"greedy": -1, "sample": 2}, "weight of the partner 'greedy'"),
        ({"greedy": float("nan")}, "weight of the partner 'greedy'"),
        ({"greedy": "high"}, "weight of the partner 'greedy'"),
        ("greedy + ", "term without a name"),
        (["greedy", "self"], "cannot contain 'self'"),
        (["greedy", 3], "must be a name"),
        (["greedy", "missing"], "no agent at missing"),
    ],
)
def test_invalid_pools_are_rejected(arguments, partner, message):
    with pytest.raises(InputError, match=message):
        Simulator(**arguments, partner=partner)


def test_members_are_selected_in_proportion_to_their_weights(arguments):
    simulator = Simulator(**arguments, partner={say_tea: 7, "greedy": 0, say_rain: 3}, openers=["Hi."])
    counts = Counter(simulator.get_partner_names(simulator.start(seeded(0, np.arange(2000)))))
    assert counts.keys() == {"say_tea", "say_rain"}
    assert counts["say_tea"] == pytest.approx(1400, abs=3 * (2000 * 0.7 * 0.3) ** 0.5)


def test_each_episode_equals_the_episode_with_its_member_alone(arguments):
    members = {"say_tea": say_tea, "sample": "sample", "supervised@rollouts": "supervised@rollouts"}
    options = arguments | {"count": 9, "max_turns": 4, "stop": False}
    transcripts = simulate(**options, partner=[*members.values()])
    assert {transcript.partner for transcript in transcripts} == members.keys()
    for name, source in members.items():
        for transcript, expected in zip(transcripts, simulate(**options, partner=source), strict=True):
            assert transcript.partner != name or transcript.history == expected.history


def test_adapters_forks_and_pickles_agree_on_the_member(arguments):
    arguments = arguments | {"partner": [say_tea, say_rain]}
    names = gym.make_vec("DialogSim-v0", 6, **arguments).reset(seed=0)[1]["partner"].tolist()
    assert {*names} == {"say_tea", "say_rain"}
    indices = TorchRLEnv(6, **arguments).reset(seed=0)["partner"].ravel().tolist()
    assert [("say_tea", "say_rain")[index] for index in indices] == names
    env = gym.make("DialogSim-v0", **arguments).unwrapped
    for seed, name in enumerate(names):
        assert env.reset(seed=seed)[1]["partner"] == name
        for clone in (env.fork(seed=99), pickle.loads(pickle.dumps(env)), env):
            info = clone.step("I love chess.")[-1]
            assert (info["partner"], info["heard"]) == (name, f"{name[4:]} 2")


def test_repeated_flags_form_a_pool(ndg, tiny_model, tmp_path):
    flags = ["--partner", "self", f"--partner=2 * {__file__}:say_tea", "--reward", "question", "--count", 12]
    assert ndg("simulate", "--model", tiny_model, *flags, "--out", tmp_path / "a")[0] == 0
    names = {json.loads(line)["partner"] for line in (tmp_path / "a").read_text().splitlines()}
    assert names == {"self", f"{__file__}:say_tea"}


def test_run_with_pool_resumes_exactly_and_checks_its_members(tiny_model, tmp_path):
    shutil.copytree(tiny_model, member := tmp_path / "member")
    options = {
        "model": tiny_model,
        "reward": "question",
        "batch": 8,
        "max_turns": 4,
        "validation_dialogues": 4,
    }
    options |= {"partner": {member: 2, "greedy": 1}, "validate_every": 1}
    full_run = ndg_rl.train(tmp_path / "full", **options, updates=2)
    ndg_rl.train(tmp_path / "resumed", **options, updates=1)
    resumed_run = ndg_rl.train(tmp_path / "resumed", resume=True, updates=2)
    assert resumed_run.validations == full_run.validations
    assert resumed_run.updates[-1]["loss"] == full_run.updates[-1]["loss"]
    for name in ("run.json", "log.jsonl"):
        assert str(tmp_path) not in (tmp_path / "resumed" / name).read_text()
    with pytest.raises(InputError, match="cannot be resumed"):
        ndg_rl.train(tmp_path / "resumed", resume=True, updates=3, partner=[member, "greedy"])
