"""How many runs of a sweep train at once, and with how many threads."""

import os
import re
from collections.abc import Collection
from typing import NamedTuple

from ndg_rl.agents.registry import REGISTERED_ALGORITHMS
from ndg_rl.agents.settings import TrainSettings
from ndg_rl.errors import InputError
from ndg_rl.kernels.precision import resolve_device
from ndg_rl.rewards.contract import REGISTERED_REWARDS
from ndg_rl.settings import require_range
from ndg_rl.terminal import log_message

_BYTES_PER_RUN = 2 * 2**30


class Schedule(NamedTuple):
    worker_count: int
    """The number of concurrent runs. With 1, the runs train in this process."""
    initial_worker_count: int
    """The number of runs that start together. It includes the remainder, which would otherwise leave cores idle."""
    thread_count: int
    """The threads of each run. Rounding depends on them, so they are the same for any `jobs` up to the default."""


def plan_schedule(
    runs: Collection[TrainSettings], uses_objects: bool, device: str, jobs: int | None, core_count: int
) -> Schedule:
    """Return the schedule of `runs`. `uses_objects` is whether they have callbacks, or plugins passed as objects."""
    if jobs is not None:
        require_range("jobs", jobs, 1)
    if required_reason := _find_process_dependency(runs, uses_objects):
        if jobs not in (None, 1):
            raise InputError(f"`jobs` is {jobs}; expected 1, because {required_reason}.")
        default_count, reason = 1, required_reason
    else:
        reason = _find_shared_resource(runs, device)
        default_count = 1 if reason else min(core_count, len(runs))
    thread_count = max(core_count // max(default_count, min(jobs or 1, len(runs))), 1)
    if jobs is not None:
        return Schedule(min(jobs, len(runs)), jobs, thread_count)
    if reason and min(core_count, len(runs)) > 1:
        log_message(f"The runs train one at a time, because {reason}.")
    max_count = max(_get_memory_bytes() // _BYTES_PER_RUN, 1)
    worker_count = min(default_count, max_count)
    return Schedule(worker_count, min(worker_count + len(runs) % worker_count, max_count), thread_count)


def _find_process_dependency(runs: Collection[TrainSettings], uses_objects: bool) -> str:
    """Return why `runs` cannot train in other processes, or ""."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        return "each run uses all ranks of torchrun"
    if uses_objects or any(
        run.algorithm in REGISTERED_ALGORITHMS
        or REGISTERED_REWARDS.keys() & re.split(r"[\s+*]", run.reward or "")
        for run in runs
    ):
        return "a callback or a plugin exists only in this process; a plugin can be passed as file.py:name"
    return ""


def _find_shared_resource(runs: Collection[TrainSettings], device: str) -> str:
    """Return why `runs` should not train concurrently by default, or ""."""
    if any(run.minutes for run in runs):
        return "their budget is in minutes"
    if resolve_device(device).type != "cpu" or any(
        run.policy or "hf:" in (run.partner or "") for run in runs
    ):
        return "they use a GPU or a language model"
    return ""


def _get_memory_bytes() -> int:
    """Return the size of the physical memory. Windows has no `sysconf`, and is assumed to have 16 GiB."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 16 * 2**30
