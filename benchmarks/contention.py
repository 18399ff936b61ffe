"""Measure env steps per second while other processes compete for the cores. The machine should otherwise be idle.

    python -m benchmarks.contention

A job is a process that steps a vector env with torch's default number of threads.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence

import tyro

from ndg_rl.openmp import WAIT_VARIABLES
from ndg_rl.terminal import print_table

JOB_SCRIPT = """
import ndg_rl, sys
from benchmarks.clock import measure_throughputs
from benchmarks.simulator import build_vector_env_workload

workload = build_vector_env_workload(ndg_rl.load_model(), {env_count})
for seconds in sys.stdin:
    print(*measure_throughputs(workload, seconds=float(seconds)), flush=True)
"""
_CONFIGURATIONS = {
    "default": {},
    "always spinning": {"GOMP_SPINCOUNT": "300000"},
}
"""The environment variables of the jobs in each row of the table."""


@contextlib.contextmanager
def start_script(script: str, variables: Mapping[str, str]) -> Iterator[subprocess.Popen]:
    """Run `script` until the context exits. Of `WAIT_VARIABLES`, it receives only those in `variables`."""
    environment = {name: value for name, value in os.environ.items() if name not in WAIT_VARIABLES}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], env=environment | variables, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def measure_total_rate(jobs: Sequence[subprocess.Popen], seconds: float) -> float:
    """Return the total steps per second of `jobs`, which run concurrently."""
    for job in jobs:
        print(seconds, file=job.stdin, flush=True)
    return sum(float(job.stdout.readline()) for job in jobs)


def measure_rates(script: str, variables: Mapping[str, str], seconds: float) -> tuple[float, float, float]:
    """Return the steps per second of one job, of two jobs together, and of one job beside a busy process."""
    with start_script(script, variables) as job, start_script(script, variables) as second_job:
        measure_total_rate([job, second_job], 0)  # Waits until both have loaded their models and kernels.
        single_rate = measure_total_rate([job], seconds)
        pair_rate = measure_total_rate([job, second_job], seconds)
        with start_script("while True: pass", {}):
            return single_rate, pair_rate, measure_total_rate([job], seconds)


def main(seconds: float = 8.0, env_count: int = 256) -> None:
    """Measure each rate for `seconds`, with `env_count` envs in each job."""
    rows = []
    for name, variables in _CONFIGURATIONS.items():
        script = JOB_SCRIPT.format(env_count=env_count)
        single_rate, *shared_rates = measure_rates(script, variables, seconds)
        rows.append((name, f"{single_rate:,.1f}", *(f"{rate / single_rate:.2f}x" for rate in shared_rates)))
    headers = ("", "one job", "two jobs together", "one job beside a busy process")
    print_table(f"Steps a second, and ratios to one job: {os.process_cpu_count()} CPUs", headers, rows)


if __name__ == "__main__":
    tyro.cli(main)
