"""Kill jobs at random times, resume them, and check that the results are bit-identical to uninterrupted jobs.

    python -m benchmarks.kills DATA MODEL --kills 50

The kill times are uniform over a job's duration, from before it creates its output directory to its last checkpoint.
"""

import contextlib
import io
import json
import multiprocessing
import random
import tempfile
import time
from pathlib import Path

import tyro
from safetensors.numpy import load_file

from ndg_rl.agents.registry import ALGORITHMS
from ndg_rl.cli import main

_TRAIN_FLAGS = (
    "--updates 6 --batch 8 --minibatch 8 --candidates 2 --max-turns 3 --mixer-updates 2 "
    "--curriculum-updates 2 --kl-target 1 --validate-every 2 --validation-dialogues 4"
)
_PRETRAIN_FLAGS = (
    "--steps 24 --validate-every 8 --batch-tokens 1500 --vocab-size 400 --shortlist 64 "
    "--embedding-size 16 --hidden-size 24 --max-tokens 12"
)


def build_commands(data_directory: Path, model_directory: Path) -> dict[str, list[str]]:
    """Return the arguments of small jobs that checkpoint at every step, so that kills often interrupt a write."""
    flags_by_job = {"pretrain": ["pretrain", str(data_directory), *_PRETRAIN_FLAGS.split()]}
    for name in ALGORITHMS:
        flags_by_job[name] = [
            "train",
            "--model",
            str(model_directory),
            "--data",
            str(data_directory),
            "--algorithm",
            name,
            *_TRAIN_FLAGS.split(),
            # GRPO uses its default discount. The others test multi-step credit assignment with critics and trees.
            *([] if name == "grpo" else ["--discount", "0.5"]),
        ]
    return {
        name: [*flags, "--checkpoint-seconds", "0", "--device", "cpu"] for name, flags in flags_by_job.items()
    }


def read_job_state(job_directory: Path) -> dict[str, object]:
    """Return every tensor in `job_directory`, including the optimizer state, and the log with its times set to 0."""
    lines = (job_directory / "log.jsonl").read_text().splitlines()
    rows = [json.loads(line) | {"seconds": 0} for line in lines]
    tensors = {
        f"{path.relative_to(job_directory)} {name}": array.tobytes()
        for path in job_directory.rglob("*.safetensors")
        for name, array in load_file(path).items()
        if name != "record"
    }
    return {"log.jsonl": rows, **tensors}


def _run_cli_silently(arguments: list[str]) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as stderr:
        exit_status = main(arguments)
    raise SystemExit(stderr.getvalue() if exit_status else 0)


def _run_with_timeout(flags: list[str], output_directory: Path, timeout: float | None) -> bool:
    """Start or resume a job, kill it after `timeout` seconds, and return whether it had finished."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["ndg_rl.agents.training", "ndg_rl.pretraining.loop", "torch._dynamo", "tyro"]
    )
    process = context.Process(
        target=_run_cli_silently, args=([*flags, "--out", str(output_directory), "--resume"],)
    )
    process.start()
    process.join(timeout)
    process.kill()
    process.join()
    if (process.exitcode or 0) > 0:
        raise RuntimeError(
            f"The job in {output_directory} exited with status {process.exitcode}; expected 0."
        )
    return process.exitcode == 0


def run_kill_trials(flags: list[str], output_directory: Path, kill_count: int, seed: int) -> tuple[int, int]:
    """Return the number of kills, and the number of resumed jobs whose state differs from an uninterrupted job's."""
    _run_with_timeout(flags, output_directory / "warm-up", 0)
    start_time = time.monotonic()
    _run_with_timeout(flags, output_directory / "reference", None)
    duration, rng = time.monotonic() - start_time, random.Random(seed)
    interruption_count = mismatch_count = job_count = 0
    while interruption_count < kill_count:
        job_directory = output_directory / str(job_count := job_count + 1)
        while not _run_with_timeout(
            flags, job_directory, rng.uniform(0, duration) if interruption_count < kill_count else None
        ):
            interruption_count += 1
        mismatch_count += read_job_state(job_directory) != read_job_state(output_directory / "reference")
    return interruption_count, mismatch_count


def check_all_jobs(data_directory: Path, model_directory: Path, /, kills: int = 50) -> None:
    """Run kill trials, dividing `kills` equally among pretraining and the RL algorithms."""
    flags_by_job = build_commands(data_directory, model_directory)
    for seed, (name, flags) in enumerate(flags_by_job.items()):
        with tempfile.TemporaryDirectory() as directory:
            kill_count, mismatch_count = run_kill_trials(
                flags, Path(directory), -(-kills // len(flags_by_job)), seed
            )
        print(f"{name}: {kill_count} kills, {mismatch_count} jobs differ", flush=True)


if __name__ == "__main__":
    tyro.cli(check_all_jobs)
