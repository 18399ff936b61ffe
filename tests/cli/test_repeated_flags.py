"""Tests that no command silently drops an occurrence of a flag."""

import pytest

from ndg_rl.cli import COMMANDS


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("train --out run --speaker ann --speaker bob", "--speaker"),
        ("train --out run --kl-weight=1 --kl_weight 2", "--kl-weight"),
        ("train --out run --config a.toml --config b.toml", "--config"),
        ("eval --data a.txt --openers b.txt", "--data"),
        *((f"{name} --out a --out b", "--out") for name in COMMANDS),
    ],
)
def test_repeated_flag_is_rejected(ndg, tmp_path, monkeypatch, command, flag):
    monkeypatch.chdir(tmp_path)
    status, _, stderr = ndg(*command.split())
    assert (status, f"{flag} was passed 2 times" in stderr, [*tmp_path.iterdir()]) == (1, True, [])


def test_eval_accepts_agent_several_times(ndg, monkeypatch):
    def raise_with_agents(agents, *_, **__):
        raise OSError(agents)

    monkeypatch.setattr("ndg_rl.evaluation.evaluator.evaluate", raise_with_agents)
    assert "['a', 'b']" in ndg("eval", "--agent", "a", "--agent", "b")[2]
