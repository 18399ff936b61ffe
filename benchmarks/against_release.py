"""Measure speedups over another checkout, of a parallel sweep, and of concurrent jobs. The machine should be idle.

git worktree add ../release 640e273
python -m benchmarks.against_release ../release
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Literal, get_args

import tyro

from benchmarks import contention
from ndg_rl.terminal import log_message, print_table

Part = Literal["vector_env", "single_env", "train", "eval", "audit", "sweep", "contention"]
Row = tuple[str, float, float]
"""The name of a rate, its value, and its baseline."""

_ROOT = Path(__file__).parents[1]
_RELEASE_PARTS = {
    "vector_env": ("steps, 256 envs", 3),
    "single_env": ("steps, one env", 3),
    "train": ("replies of ndg train", 1),
    "eval": ("dialogues of ndg eval", 1),
    "audit": ("audits", 1),
}
"""The row name and the number of alternating rounds of each workload."""


def compare_checkouts(release_directory: Path, parts: Collection[Part]) -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-P", _ROOT / "benchmarks" / "release_workloads.py"],
                    env=os.environ | {"PYTHONPATH": str(directory.resolve())},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for directory in (_ROOT, release_directory)
        ]
        for part, (name, round_count) in _RELEASE_PARTS.items():
            if part in parts:
                rounds = [[_request_rate(worker, part) for worker in workers] for _ in range(round_count)]
                yield name, *map(statistics.harmonic_mean, zip(*rounds, strict=True))


def _request_rate(worker: subprocess.Popen, part: str) -> float:
    print(part, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def compare_sweep(update_count: int) -> Row:
    """Compare `ndg sweep` with one `ndg train` after another on all cores. Both include their start-up."""
    flags, rates = f"--updates {update_count} --validation-dialogues 2", []
    for commands in (["sweep grpo --count 0"], [f"train --seed {seed}" for seed in range(3)]):
        start_time = time.perf_counter()
        for command in commands:
            with tempfile.TemporaryDirectory() as directory:
                arguments = [*command.split(), *flags.split(), "--out", directory]
                subprocess.run([sys.executable, "-m", "ndg_rl", *arguments], stdout=sys.stderr, check=True)
        rates.append(3 / (time.perf_counter() - start_time))
    return "runs of a sweep, over ndg train in turn", *rates


def measure_rows(release_directory: Path, parts: Collection[Part], sweep_update_count: int) -> Iterator[Row]:
    if _RELEASE_PARTS.keys() & parts:
        yield from compare_checkouts(release_directory, parts)
    if "sweep" in parts:
        yield compare_sweep(sweep_update_count)
    if "contention" in parts:
        single_rate, pair_rate, busy_rate = contention.measure_rates(
            contention.JOB_SCRIPT.format(env_count=256), {}, 3
        )
        yield "steps of two jobs together, over one job", pair_rate, single_rate
        yield "steps beside a busy process, over one job", busy_rate, single_rate


def main(
    release_directory: Path, /, parts: tuple[Part, ...] = get_args(Part), sweep_updates: int = 2
) -> None:
    """Run `parts`. `release_directory` is a checkout of an earlier commit, which runs in this environment."""
    if not (release_directory / "ndg_rl" / "__init__.py").is_file():
        raise SystemExit(
            f"{release_directory} has no ndg_rl package; expected a checkout of this repository."
        )
    rows = []
    for name, rate, baseline in measure_rows(release_directory, parts, sweep_updates):
        rows.append((name, f"{rate:,.4g}", f"{baseline:,.4g}", f"{rate / baseline:.2f}x"))
        log_message("  ".join(rows[-1]))
    print_table(f"Rates a second: {os.process_cpu_count()} CPUs", ("work", "ours", "baseline", "ratio"), rows)


if __name__ == "__main__":
    tyro.cli(main)
