"""Tests of a sweep's schedule and of its worker processes."""

import pytest

import ndg_rl
from benchmarks.kills import read_job_state
from ndg_rl.agents import sweep, sweep_schedule
from ndg_rl.agents.settings import TrainSettings
from ndg_rl.agents.sweep_schedule import Schedule, plan_schedule
from ndg_rl.errors import PluginError
from ndg_rl.jobs.workers import run_in_workers
from tests import worker_calls


@pytest.mark.parametrize(
    ("run_count", "core_count", "jobs", "overrides", "expected"),
    [
        (3, 2, None, {}, (2, 3, 1)),
        (3, 2, 1, {}, (1, 1, 1)),
        (3, 16, None, {}, (3, 3, 5)),
        (3, 16, 2, {}, (2, 2, 5)),
        (1, 16, None, {}, (1, 1, 16)),
        (21, 16, None, {}, (8, 8, 1)),
        (3, 4, None, {"minutes": 1}, (1, 1, 4)),
        (3, 4, 2, {"minutes": 1}, (2, 2, 2)),
        (3, 4, None, {"policy": "hf:name"}, (1, 1, 4)),
        (3, 4, None, {"reward": "question + 2*registered"}, (1, 1, 4)),
        (3, 4, None, {"reward": "file.py:registered"}, (3, 3, 1)),
    ],
)
def test_schedule_divides_cores_and_memory(monkeypatch, run_count, core_count, jobs, overrides, expected):
    monkeypatch.setattr(sweep_schedule, "_get_memory_bytes", lambda: 16 * 2**30)
    monkeypatch.setattr(sweep_schedule, "REGISTERED_REWARDS", {"registered": len})
    assert (
        plan_schedule([TrainSettings(**overrides)] * run_count, False, "auto", jobs, core_count) == expected
    )


@pytest.mark.parametrize(
    "arguments", [{"jobs": 0}, {"jobs": 2, "callbacks": print}, {"jobs": 2, "reward": len}]
)
def test_sweep_rejects_impossible_job_count(tmp_path, arguments):
    with pytest.raises(ndg_rl.InputError, match="jobs"):
        ndg_rl.sweep(tmp_path, ["grpo"], **arguments)
    assert not [*tmp_path.iterdir()]


def test_run_in_worker_equals_run_in_this_process(tiny_model, tmp_path, capsys, monkeypatch):
    settings = {
        "model": tiny_model,
        "reward": "question",
        "updates": 2,
        "batch": 8,
        "validation_dialogues": 2,
    }
    states = []
    for worker_count in (1, 2):
        # One run is enough, and a second worker would take seconds to import torch.
        monkeypatch.setattr(sweep, "plan_schedule", lambda *_, count=worker_count: Schedule(count, count, 1))
        (run,) = ndg_rl.sweep(tmp_path / str(worker_count), ["grpo"], [1], **settings)
        states.append(read_job_state(run.directory))
    assert states[0] == states[1]
    assert "[grpo-1] Run 1 of 1: grpo, seed 1." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("failure", "error_type"),
    [("raise", PluginError), ("exit", ChildProcessError), ("terminate", KeyboardInterrupt)],
)
def test_failure_stops_running_workers_and_starts_no_more(tmp_path, failure, error_type):
    calls = {
        action: {"action": action, "directory": str(tmp_path)} for action in ("wait", failure, "pending")
    }
    with pytest.raises(error_type):
        run_in_workers(worker_calls.run_action, calls, 1, 2)
    assert {path.name for path in tmp_path.iterdir()} == {"wait", "interrupted", failure}
