"""Tests that a job resumes to an identical result after a kill, an interrupt or a full disk."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
from torch.distributed import run as torchrun

import ndg_rl
from benchmarks.kills import build_commands, read_job_state, run_kill_trials
from ndg_rl import InputError, PluginError, storage
from ndg_rl.agents.registry import ALGORITHMS
from ndg_rl.agents.run import Run
from ndg_rl.jobs.job import Job
from tests.flags import override_flag


@pytest.fixture(scope="module")
def job_commands(tiny_data, tiny_model):
    return build_commands(tiny_data, tiny_model)


def schedule_callback(monkeypatch, step_number, callback):
    """Call `callback` before step `step_number` of the next job, counting from 1."""
    original_method, step_counter = Job.should_continue, iter(range(1, 10**6))

    def should_continue(job):
        if next(step_counter) == step_number:
            callback()
        return original_method(job)

    monkeypatch.setattr(Job, "should_continue", should_continue)


@pytest.mark.parametrize("job_name", ["pretrain", *ALGORITHMS])
def test_signal_saves_checkpoint_and_resume_is_bit_exact(
    ndg, job_commands, tmp_path, monkeypatch, request, job_name
):
    if job_name == "grpo":
        request.getfixturevalue("real_reward_model")
        request.getfixturevalue("packed_weights")
    flags = override_flag(job_commands[job_name], "--checkpoint-seconds", 1000)
    assert ndg(*flags, "--out", tmp_path / "uninterrupted")[0] == 0
    schedule_callback(
        monkeypatch, 3, lambda: signal.raise_signal(signal.SIGINT if job_name == "ppo" else signal.SIGTERM)
    )
    exit_code, _, stderr = ndg(*flags, "--out", tmp_path / "resumed")
    assert (exit_code, "Saved a checkpoint" in stderr) == (130, True)
    resume_arguments = flags[:2] if job_name == "pretrain" else flags[:1]
    assert ndg(*resume_arguments, "--out", tmp_path / "resumed", "--resume")[0] == 0
    assert read_job_state(tmp_path / "resumed") == read_job_state(tmp_path / "uninterrupted")


@pytest.mark.parametrize("job_name", ["pretrain", "ppo"])
def test_resume_after_random_kills_is_bit_exact(fork_server, job_commands, tmp_path, job_name):
    kill_count, difference_count = run_kill_trials(job_commands[job_name], tmp_path, kill_count=4, seed=0)
    assert (kill_count >= 4, difference_count) == (True, 0)


def test_full_disk_preserves_last_checkpoint(ndg, job_commands, tmp_path, monkeypatch):
    ndg(*job_commands["grpo"], "--out", tmp_path / "uninterrupted")

    def write_half_and_fail(path, content):
        with path.open("wb") as file:
            file.write(content[: len(content) // 2])
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        schedule_callback(patch, 3, lambda: patch.setattr(Path, "write_bytes", write_half_and_fail))
        exit_code, _, stderr = ndg(*job_commands["grpo"], "--out", tmp_path / "full")
    checkpoint_path = tmp_path / "full" / "checkpoint.safetensors"
    assert (exit_code, stderr.splitlines()[-1]) == (
        1,
        f"ndg: [Errno 28] No space left on device: '{checkpoint_path}'",
    )
    assert not list((tmp_path / "full").glob("*.partial"))
    assert ndg("train", "--out", tmp_path / "full", "--resume")[0] == 0
    assert read_job_state(tmp_path / "full") == read_job_state(tmp_path / "uninterrupted")


def test_run_resumes_after_failing_plugin_is_fixed(tiny_model, tmp_path):
    plugin_path = tmp_path / "plugin.py"
    arguments = {
        "model": tiny_model,
        "reward": f"{plugin_path}:compute_reward",
        "batch": 8,
        "updates": 4,
        "validation_dialogues": 1,
        "dull_replies": ["Yeah."],
        "checkpoint_seconds": 0,
    }
    plugin_path.write_text(
        "calls = iter(range(60))\ndef compute_reward(turn): return len(turn.text) + 0 * next(calls)\n"
    )
    with pytest.raises(PluginError, match="'compute_reward' raised StopIteration"):
        ndg_rl.train(tmp_path / "resumed", **arguments)
    assert 0 < len(Run(tmp_path / "resumed").updates) < 4
    plugin_path.write_text("def compute_reward(turn): return len(turn.text)\n")
    resumed_directory, uninterrupted_directory = (
        ndg_rl.train(tmp_path / name, resume=True, **arguments).directory
        for name in ("resumed", "uninterrupted")
    )
    assert read_job_state(resumed_directory) == read_job_state(uninterrupted_directory)


def test_job_resumes_with_setting_missing_from_manifest(ndg, job_commands, tmp_path):
    ndg(*override_flag(job_commands["pretrain"], "--steps", 2), "--out", tmp_path)
    manifest = json.loads((tmp_path / "training.json").read_text())
    del manifest["settings"]["shortlist"]
    (tmp_path / "training.json").write_text(json.dumps(manifest))
    exit_code, _, stderr = ndg(*job_commands["pretrain"][:2], "--out", tmp_path, "--resume", "--steps", 3)
    assert exit_code == 0, stderr
    assert json.loads((tmp_path / "log.jsonl").read_text().splitlines()[-1])["step"] == 3


def test_different_seeds_produce_different_runs(ndg, job_commands, tmp_path):
    for seed in "01":
        ndg(*job_commands["grpo"], "--out", tmp_path / seed, "--seed", seed)
    assert read_job_state(tmp_path / "0")["log.jsonl"] != read_job_state(tmp_path / "1")["log.jsonl"]


@pytest.mark.parametrize("job_name", ["pretrain", "grpo"])
def test_results_are_overwritten_only_with_overwrite_flag(ndg, job_commands, tmp_path, job_name):
    flags = (*job_commands[job_name], "--out", tmp_path)
    ndg(*flags)
    (tmp_path / "notes.txt").write_text("user notes")
    initial_state = read_job_state(tmp_path)
    assert "already contains results" in ndg(*flags)[2]
    assert "settings.seed: was 0, now 5" in ndg(*flags, "--resume", "--seed", 5)[2]
    assert "Unknown device" in ndg(*override_flag(flags, "--device", "abacus"), "--overwrite")[2]
    with storage.lock_directory(tmp_path):
        assert "Another process is writing" in ndg(*flags, "--resume")[2]
    assert read_job_state(tmp_path) == initial_state
    assert ndg(*flags, "--overwrite", "--seed", 5)[0] == 0
    assert read_job_state(tmp_path) != initial_state
    assert (tmp_path / "notes.txt").read_text() == "user notes"


def test_resume_rejects_changed_data_and_reward(tiny_model, tmp_path):
    openers_path, plugin_path = tmp_path / "openers.txt", tmp_path / "plugin.py"
    arguments = {
        "model": tiny_model,
        "data": openers_path,
        "reward": f"{plugin_path}:compute_reward",
        "batch": 8,
        "updates": 1,
        "resume": True,
    }
    openers_path.write_text("Hi\n")
    plugin_path.write_text("def compute_reward(turn): return 1\n")
    ndg_rl.train(tmp_path / "run", **arguments)
    openers_path.write_text("Ho\n")
    plugin_path.write_text("def compute_reward(turn): return 2\n")
    with pytest.raises(InputError, match=r"fingerprints.data: was .*\n.*fingerprints.reward: was"):
        ndg_rl.train(tmp_path / "run", **arguments)


def test_plugin_stored_in_manifest_is_not_executed(ndg, tiny_model, tmp_path):
    plugin_path, marker_path = tmp_path / "plugin.py", tmp_path / "marker"
    plugin_path.write_text("def compute_reward(turn): return 1\n")
    ndg_rl.train(
        tmp_path / "run", model=tiny_model, reward=f"{plugin_path}:compute_reward", batch=8, updates=1
    )
    plugin_path.write_text(f"open({str(marker_path)!r}, 'w')\ndef compute_reward(turn): return 1\n")
    exit_code, _, stderr = ndg("train", "--out", tmp_path / "run", "--resume")
    assert (exit_code, "settings.reward: was 'plugin.py:compute_reward'" in stderr) == (1, True)
    assert ndg("simulate", "--agent", tmp_path / "run", "--out", tmp_path / "out.jsonl", "--count", 2)[0] == 0
    assert not marker_path.exists()


KILL_RANK_SCRIPT = """
import os, signal, sys, torch
from safetensors.torch import save_file
from ndg_rl.cli import main
from ndg_rl.jobs.job import Job
from ndg_rl.jobs.ranks import Ranks

rank, original_method, step_log = os.environ["RANK"], Job.should_continue, []

def should_continue(job):
    step_log.append(job.directory.name)
    save_file({name: tensor.clone() for name, tensor in job._tensors.items()}, f"{job.directory}.{rank}")
    if "--resume" not in sys.argv and rank == "1" and step_log.count("killed") == 3:
        print("Killing rank 1.", file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    return original_method(job)

Job.should_continue = should_continue
for arguments in " ".join(sys.argv[1:]).split(" AND "):
    assert main(arguments.split()) == 0
"""

GRADIENT_SCRIPT = """
import os, sys, torch
from pathlib import Path
from ndg_rl.agents.settings import TrainSettings
from ndg_rl.agents.trainer import Trainer
from ndg_rl.models.config import PretrainSettings
from ndg_rl.pretraining.loop import Pretrainer
from ndg_rl.jobs.ranks import Ranks
from tests.conftest import TINY_CONFIG

data_directory, model_directory = sys.argv[1:]
torch.nn.utils.clip_grad_norm_ = torch.nn.utils.clip_grads_with_norm_ = lambda *_, **__: torch.tensor(1.0)
two_ranks = Ranks("cpu")
os.environ["WORLD_SIZE"] = "1"
single_rank = Ranks("cpu")

def flatten_gradients(module):
    return torch.cat([weight.grad.flatten() for weight in module.parameters() if weight.requires_grad])

settings = PretrainSettings(dropout=0, batch_tokens=300, shortlist=64)
trainers = [
    Pretrainer(Path(data_directory), TINY_CONFIG, settings, None, ranks, "fp32") for ranks in (two_ranks, single_rank)
]
for trainer in trainers:
    trainer.run_optimizer_step(0, 0, next(trainers[0].iterate_batches())[2])
gradients = [flatten_gradients(trainer.network) for trainer in trainers]
torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)

settings = TrainSettings(model=model_directory, algorithm="ppo", batch=8, precision="fp32")
trainers = [Trainer(settings, ranks) for ranks in (two_ranks, single_rank)]
samples = trainers[1].algorithm.collect(0, seed=0)
samples = samples[: (len(samples) - 1) | 1]  # An odd count gives unequal shards, as dialogue lengths do.
trainers[0].run_optimizer_step(trainers[0].algorithm, samples[two_ranks.rank :: 2])
trainers[1].run_optimizer_step(trainers[1].algorithm, samples)
gradients = [flatten_gradients(trainer.algorithm) for trainer in trainers]
torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)
"""


def launch_ranks(directory, arguments):
    """Run script.py in two ranks under torchrun, with stderr redirected to a file. The ranks fork from this process."""
    os.dup2(os.open(directory / "stderr.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    flags = "--nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    torchrun.main(
        [*flags.split(), "--start-method=fork", "--run-path", str(directory / "script.py"), *arguments]
    )


@pytest.fixture
def run_torchrun(fork_server, tmp_path):
    """Return a function that runs a script in two ranks, and returns torchrun's exit status and stderr."""

    def run_script(script, *arguments):
        (tmp_path / "script.py").write_text(script)
        process = fork_server.Process(target=launch_ranks, args=(tmp_path, [*map(str, arguments)]))
        process.start()
        process.join(200)
        process.terminate()
        process.join()
        return process.exitcode, (tmp_path / "stderr.txt").read_text()

    return run_script


def test_two_rank_gradient_matches_single_process(run_torchrun, tiny_data, tiny_model):
    exit_code, stderr = run_torchrun(GRADIENT_SCRIPT, tiny_data, tiny_model)
    assert exit_code == 0, stderr


@pytest.mark.parametrize("job_name", ["pretrain", "grpo"])
def test_two_ranks_keep_equal_weights_and_resume_after_kill(run_torchrun, job_commands, tmp_path, job_name):
    uninterrupted_directory, killed_directory = tmp_path / "uninterrupted", tmp_path / "killed"
    exit_code, stderr = run_torchrun(
        KILL_RANK_SCRIPT,
        *job_commands[job_name],
        "--out",
        uninterrupted_directory,
        "AND",
        *job_commands[job_name],
        "--out",
        killed_directory,
    )
    # torchrun reports the first failure that it polls: rank 1's signal, or rank 0's lost connection.
    assert (exit_code, "Killing rank 1." in stderr) == (1, True), stderr
    assert (tmp_path / "uninterrupted.0").read_bytes() == (tmp_path / "uninterrupted.1").read_bytes()
    exit_code, stderr = run_torchrun(
        KILL_RANK_SCRIPT, *job_commands[job_name], "--out", killed_directory, "--resume"
    )
    assert exit_code == 0, stderr
    assert read_job_state(killed_directory) == read_job_state(uninterrupted_directory)
    assert (
        json.loads(
            (
                uninterrupted_directory / ("training.json" if job_name == "pretrain" else "run.json")
            ).read_text()
        )["ranks"]
        == 2
    )
