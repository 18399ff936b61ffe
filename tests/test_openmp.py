"""Tests of the monitor that limits OpenMP's spinning. `benchmarks.contention` measures its effect."""

import ctypes
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from ndg_rl import openmp

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "GOMP_parallel"), reason="needs GNU OpenMP"
)


def test_busy_seconds_sum_user_nice_and_system_time_of_selected_cpus():
    stat_text = "cpu  9 9 9 9\ncpu0 1 2 3 500 7\ncpu1 50 50 50 0 0\ncpu10 10 20 30 500 7\nctxt 4\n"
    assert openmp.parse_busy_seconds(stat_text, {0, 10}) == 66 / os.sysconf("SC_CLK_TCK")


@pytest.mark.parametrize(
    ("thread_count", "expected"), [(4, [False, True, True, False]), (3, [False, False, True, False])]
)
def test_contention_counts_only_the_load_of_other_processes(monkeypatch, thread_count, expected):
    # In four periods of 1 second on 4 CPUs, the other processes use 0, 1, 3 and 0.2 seconds.
    busy_seconds, own_seconds = iter([0, 4, 8, 12, 13]), iter([0, 4, 7, 8, 8.8])
    clock = SimpleNamespace(
        sleep=lambda _: None, monotonic=iter(range(5)).__next__, process_time=own_seconds.__next__
    )
    monkeypatch.setattr(openmp, "time", clock)
    monkeypatch.setattr(openmp, "parse_busy_seconds", lambda *_: next(busy_seconds))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3})
    contention_flags = openmp.poll_contention(thread_count)
    assert [next(contention_flags) for _ in expected] == expected


def test_idle_pool_has_one_thread_for_each_cpu_only_during_contention():
    runtime, pool_sizes = ctypes.CDLL(None), []

    def list_thread_ids():
        return {path.name for path in Path("/proc/self/task").iterdir()}

    def generate_flags():
        for flag in (False, True, True, False, True, False):
            yield flag
            # A pool's threads exit asynchronously. The loop ends with a timeout only if the test fails.
            for _ in range(1000):
                if (pool_size := len(list_thread_ids() - initial_ids)) == 0 or flag:
                    break
                time.sleep(0.01)
            pool_sizes.append(pool_size)

    initial_ids = list_thread_ids()
    openmp.limit_spinning(runtime, generate_flags())
    assert pool_sizes == [count * runtime.omp_get_num_procs() for count in (0, 1, 1, 0, 1, 0)]


@pytest.mark.parametrize(
    ("variables", "thread_count", "is_started"),
    [
        ({}, 2, True),
        ({}, 1, False),
        ({"GOMP_SPINCOUNT": "7"}, 2, False),
        ({"OMP_WAIT_POLICY": "active"}, 2, False),
    ],
)
def test_monitor_starts_unless_user_sets_wait_policy(monkeypatch, variables, thread_count, is_started):
    for name in openmp.WAIT_VARIABLES:
        monkeypatch.setenv(name, variables.get(name, ""))
    monkeypatch.setattr(openmp, "threading", threading_module := mock.Mock())
    openmp.start_contention_monitor(thread_count)
    assert threading_module.Thread.return_value.start.called == is_started
