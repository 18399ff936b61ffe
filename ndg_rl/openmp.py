"""Stops idle OpenMP threads from spinning while other processes need the cores.

By default, a thread of GNU OpenMP, which torch uses on Linux, spins for milliseconds at each barrier. That is fastest
for a job that is alone, because waking a thread is slow. If the CPUs are oversubscribed, the spinning thread occupies
the core of the thread that it is waiting for. The choice affects no result.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Iterator, Set
from pathlib import Path

WAIT_VARIABLES = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")

_POLL_SECONDS = 0.4
_MAX_EXCESS_LOAD = 0.35
"""The number of CPUs by which the demand may exceed the supply before idle threads sleep."""
_STAT_PATH = Path("/proc/stat")


def start_contention_monitor(thread_count: int) -> None:
    """Start a thread that adapts the loaded runtime to the load, unless a variable of `WAIT_VARIABLES` is set."""
    if sys.platform != "linux" or any(map(os.environ.get, WAIT_VARIABLES)) or thread_count == 1:
        return
    # Importing torch adds the runtime to the global symbols of the process.
    runtime = ctypes.CDLL(None)
    if hasattr(runtime, "GOMP_parallel") and os.access(_STAT_PATH, os.R_OK):
        arguments = runtime, poll_contention(thread_count)
        threading.Thread(target=limit_spinning, args=arguments, name="ndg_rl-openmp", daemon=True).start()


def parse_busy_seconds(stat_text: str, cpu_indices: Set[int]) -> float:
    """Return the user, nice and system time of the CPUs at `cpu_indices`, from the text of /proc/stat."""
    names, rows = {f"cpu{index}" for index in cpu_indices}, map(str.split, stat_text.splitlines())
    return sum(int(ticks) for row in rows if row[0] in names for ticks in row[1:4]) / os.sysconf("SC_CLK_TCK")


def poll_contention(thread_count: int) -> Iterator[bool]:
    """Yield periodically whether other processes left fewer free CPUs than `thread_count`."""
    cpu_indices = os.sched_getaffinity(0)

    def read_clocks() -> tuple[float, float]:
        return time.monotonic(), parse_busy_seconds(_STAT_PATH.read_text(), cpu_indices) - time.process_time()

    end_time, end_seconds = read_clocks()
    while True:
        time.sleep(_POLL_SECONDS)
        start_time, start_seconds, (end_time, end_seconds) = end_time, end_seconds, read_clocks()
        other_load = (end_seconds - start_seconds) / (end_time - start_time)
        yield thread_count + other_load > len(cpu_indices) + _MAX_EXCESS_LOAD


def limit_spinning(runtime: ctypes.CDLL, contention_flags: Iterator[bool]) -> None:
    """Limit the spinning of `runtime` during each sequence of true `contention_flags`.

    GNU OpenMP has no function for this, but it documents a spin count of 100 while it has more threads than there
    are CPUs. A second pool, with one sleeping thread for each CPU, makes that condition true.
    """

    def hold_pool() -> None:
        # Each thread of the parallel region calls `free(NULL)`, which does nothing.
        runtime.GOMP_parallel(runtime.free, None, runtime.omp_get_num_procs(), 0)
        while next(contention_flags, False):
            pass

    for _ in filter(None, contention_flags):
        # A pool is destroyed when the thread that created it exits.
        pool_owner = threading.Thread(target=hold_pool, name="ndg_rl-openmp-pool", daemon=True)
        pool_owner.start()
        pool_owner.join()
