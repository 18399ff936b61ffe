"""Sweeps, which train each of several recipes with each of several seeds."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ndg_rl.agents.events import Callback, parse_callbacks
from ndg_rl.agents.input_fingerprints import fingerprint_inputs
from ndg_rl.agents.registry import AlgorithmSource, load_algorithm
from ndg_rl.agents.resolution import resolve_settings
from ndg_rl.agents.run import Run, make_portable
from ndg_rl.agents.settings import TrainSettings
from ndg_rl.agents.sweep_schedule import plan_schedule
from ndg_rl.agents.training import run_training
from ndg_rl.endpoint import format_usage, get_usage
from ndg_rl.errors import InputError
from ndg_rl.jobs.destination import Destination
from ndg_rl.jobs.ranks import is_main_process
from ndg_rl.jobs.resumption import require_resumable_settings
from ndg_rl.jobs.workers import run_in_workers
from ndg_rl.models.model import is_run
from ndg_rl.models.tuned_decoder import RUN_FILES
from ndg_rl.plugins import get_plugin_name
from ndg_rl.settings import parse_settings
from ndg_rl.terminal import log_message

Recipe = os.PathLike[str] | AlgorithmSource


class SweepPlan(NamedTuple):
    directory: Path
    seeds: list[int]
    settings: dict[str, TrainSettings]
    """The resolved settings, by recipe name."""
    plugins: dict[str, dict[str, Any]]
    """The plugins that were passed as objects, by recipe name."""
    resume: bool
    overwrite: bool
    jobs: int | None

    def get_destination(self, recipe_name: str, seed: int) -> Destination:
        return Destination(
            self.directory / f"{recipe_name}-{seed}", "run", RUN_FILES, self.resume, self.overwrite
        )


def sweep(
    out: str | os.PathLike[str],
    recipes: Sequence[Recipe],
    seeds: Iterable[int] = (0, 1, 2),
    *,
    config: Sequence[str | os.PathLike[str]] = (),
    resume: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    jobs: int | None = None,
    callbacks: Callback | Iterable[Callback] | None = (),
    **overrides: Any,
) -> list[Run]:
    """Train each of `recipes` with each of `seeds`, into `out`/RECIPE-SEED. `resume` continues an interrupted sweep.

    A recipe is a TOML file or an algorithm. It overrides the files in `config`, and `overrides` override both.
    `callbacks` are as in `train`. At most `jobs` runs train at once, each in a process of its own. None means one for
    each core, where that is possible.
    """
    callbacks = parse_callbacks(callbacks)
    return run_sweep(
        plan_sweep(out, recipes, seeds, config, resume, overwrite, overrides, jobs), device, callbacks
    )


def plan_sweep(
    output_directory: str | os.PathLike[str],
    recipes: Sequence[Recipe],
    seeds: Iterable[int],
    config: Sequence[str | os.PathLike[str]],
    resume: bool,
    overwrite: bool,
    overrides: Mapping[str, Any],
    jobs: int | None = None,
) -> SweepPlan:
    """Resolve and validate all `recipes`, so that an invalid one raises before any training starts."""
    if "seed" in overrides:
        raise InputError(f"A sweep takes --seeds, not --seed; got --seed {overrides['seed']}.")
    plan = SweepPlan(Path(output_directory), list(dict.fromkeys(seeds)), {}, {}, resume, overwrite, jobs)
    for recipe in [recipes] if isinstance(recipes, str | os.PathLike) else recipes:
        source = os.fspath(recipe) if isinstance(recipe, os.PathLike) else recipe
        if isinstance(source, str) and source.lower().endswith(".toml"):
            name, arguments = Path(source).stem, {"config": [*config, source], **overrides}
        else:
            name = source.rpartition(":")[2] if isinstance(source, str) else get_plugin_name(source)
            arguments = {"config": config, **overrides, "algorithm": source}
        if name in plan.settings:
            raise InputError(
                f"`recipes` contains the name {name!r} twice; expected unique names for the run directories."
            )
        plan.settings[name], plan.plugins[name] = resolve_settings(None, **arguments)
        load_algorithm(plan.plugins[name].get("algorithm", plan.settings[name].algorithm))
    if not plan.settings or not plan.seeds:
        raise InputError(
            f"`recipes` and `seeds` must be non-empty; got {len(plan.settings)} recipes and {len(plan.seeds)} seeds."
        )
    for name in plan.settings if is_main_process() else ():
        for seed in plan.seeds:
            plan.get_destination(name, seed).check_writable()
        if resume:
            _require_unchanged_recipe(plan, name)
    return plan


def _require_unchanged_recipe(plan: SweepPlan, name: str) -> None:
    """Raise `InputError` if an existing run of the recipe `name`, with any seed, has different settings."""
    for directory in sorted(plan.directory.iterdir()) if plan.directory.is_dir() else ():
        if re.fullmatch(rf"{re.escape(name)}-\d+", directory.name) and is_run(directory):
            stored_settings = Run(directory).settings
            requested_settings = replace(plan.settings[name], seed=stored_settings.seed)
            require_resumable_settings(
                directory,
                asdict(make_portable(stored_settings, directory)),
                asdict(make_portable(requested_settings, directory)),
            )


def run_sweep(plan: SweepPlan, device: str, callbacks: Sequence[Callback] = ()) -> list[Run]:
    """Train each run of `plan` with its recipe's complete settings, so that no stored setting replaces a default."""
    fingerprints = {name: fingerprint_inputs(plugins) for name, plugins in plan.plugins.items()}
    pairs, core_count = [*itertools.product(plan.seeds, plan.settings)], torch.get_num_threads()
    run_settings = [replace(plan.settings[name], seed=seed) for seed, name in pairs]
    uses_objects = bool(callbacks) or any(plan.plugins.values())
    schedule = plan_schedule(run_settings, uses_objects, device, plan.jobs, core_count)
    worker_calls, runs = {}, []
    for (seed, name), settings in zip(pairs, run_settings, strict=True):
        destination = plan.get_destination(name, seed)
        runs.append(run := Run(destination.directory))
        title = f"Run {len(runs)} of {len(pairs)}: {name}, seed {seed}."
        # A resumed run keeps its thread count if possible, so that it stays bit-exact.
        stored_count = (
            run.manifest.get("hardware", {}).get("threads", 0) if plan.resume and is_run(run) else 0
        )
        thread_count = stored_count if stored_count in range(1, core_count + 1) else schedule.thread_count
        if schedule.worker_count == 1:
            with _start_run(title, thread_count):
                run_training(destination, settings, plan.plugins[name], device, fingerprints[name], callbacks)
        else:
            worker_calls[destination.directory.name] = {
                "title": title,
                "thread_count": thread_count,
                "directory": os.fspath(destination.directory),
                "resume": plan.resume,
                "overwrite": plan.overwrite,
                "fields": asdict(settings),
                "device": str(device),
            }
    if worker_calls:
        run_in_workers(_train_in_worker, worker_calls, schedule.worker_count, schedule.initial_worker_count)
    return runs


@contextlib.contextmanager
def _start_run(title: str, thread_count: int) -> Iterator[None]:
    """Log `title`, and give torch `thread_count` threads until the context exits."""
    if is_main_process():
        log_message(title)
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def _train_in_worker(
    title: str,
    thread_count: int,
    directory: str,
    resume: bool,
    overwrite: bool,
    fields: dict[str, Any],
    device: str,
) -> None:
    destination = Destination(Path(directory), "run", RUN_FILES, resume, overwrite)
    try:
        with _start_run(title, thread_count):
            run_training(destination, parse_settings(TrainSettings, fields, "the sweep"), {}, device)
    finally:
        if usage := get_usage():
            log_message(format_usage(usage))
