"""`ndg sweep`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tyro

from ndg_rl.agents.settings import TrainSettings
from ndg_rl.cli.eval import JUDGES_FLAG_VALUES, JudgesFlag, print_comparison
from ndg_rl.errors import InputError
from ndg_rl.settings import require_range, select_fields
from ndg_rl.terminal import log_message

ACCEPTS_PARTNER_POOL = True
_DEFAULT_SETTINGS = TrainSettings()
_COMPARISON_FLAGS = frozenset({"stranger", "columns", "export", "json"})


def run_command(
    recipes: tyro.conf.Positional[tuple[str, ...]],
    *,
    out: Path,
    seeds: tuple[int, ...] = (0, 1, 2),
    config: tuple[Path, ...] = (),
    settings: tyro.conf.OmitArgPrefixes[TrainSettings] = _DEFAULT_SETTINGS,
    count: int = 1000,
    stranger: str | None = None,
    judges: JudgesFlag = "auto",
    columns: tuple[str, ...] = (),
    export: tuple[Path, ...] = (),
    resume: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    jobs: int | None = None,
    json: bool = False,
    explicit_flags: tyro.conf.Suppress[frozenset[str]] = frozenset(),
) -> None:
    """Train several recipes over several seeds, and then compare them under the settings that they share.

    Args:
        recipes: TOML files, or algorithms: a name or file.py:name. The flags of ndg train override them all.
        out: The directory for the runs, each named RECIPE-SEED.
        seeds: The random seeds. Each recipe is trained once per seed.
        config: TOML files of settings that all recipes share.
        count: The number of dialogues in the comparison. 0 skips the comparison.
        stranger: The comparison's held-out partner, as in ndg eval --partner.
        judges: Whether to run the judges, as in ndg eval.
        columns: The metrics to show, as in ndg eval.
        export: The files to write, as in ndg eval.
        resume: Continue an interrupted sweep with the same arguments, and replace the files that it exported.
        overwrite: Replace the runs and the exported files.
        device: auto, cpu or cuda.
        jobs: The maximum number of runs that train at once. None means one for each core, where that is possible.
        json: Print the comparison as JSON.
    """
    from ndg_rl.agents.sweep import plan_sweep, run_sweep
    from ndg_rl.evaluation.comparison.sweep_exports import SweepExports
    from ndg_rl.evaluation.evaluator import evaluate
    from ndg_rl.jobs.ranks import is_main_process

    require_range("count", count, 2 if count else 0)
    for name in () if count else sorted(explicit_flags & _COMPARISON_FLAGS):
        raise InputError(f"--{name} has no effect with --count 0, which skips the comparison.")
    plan = plan_sweep(
        out, recipes, seeds, config, resume, overwrite, select_fields(settings, explicit_flags), jobs
    )
    should_compare, first_recipe = count and is_main_process(), next(iter(plan.settings))
    exports = SweepExports(
        plan.get_destination(first_recipe, plan.seeds[0]).directory, export, resume, overwrite
    )
    evaluation_options: dict[str, Any] = {"partner": stranger, "mmi": False, "device": device}
    if should_compare:
        evaluation_options |= _get_shared_conditions(plan.settings)
        exports.check_outputs([*recipes, *config, evaluation_options["data"]])
        log_message("Checking the comparison's settings on two dialogues.")
        # The judges are slow to load, and matter here only if they are required or `columns` may name their metrics.
        use_trial_judges = JUDGES_FLAG_VALUES[judges] if columns or judges == "on" else False
        model = _get_model_source(plan.settings[first_recipe])
        evaluate(model=model, count=2, judges=use_trial_judges, **evaluation_options).select_columns(columns)
    runs = run_sweep(plan, device)
    if should_compare:
        agents = {run.directory.name: run for run in runs}
        comparison = evaluate(agents, count=count, judges=JUDGES_FLAG_VALUES[judges], **evaluation_options)
        print_comparison(comparison, columns, json)
        exports.write_outputs(comparison, columns)


def _get_shared_conditions(recipe_settings: Mapping[str, TrainSettings]) -> dict[str, Any]:
    """Return the arguments of `evaluate` that the recipes determine. Raise if they differ in one."""
    from ndg_rl.evaluation.comparison.conditions import CONDITION_NAMES, require_equal

    conditions = {}
    for name in ("task", *CONDITION_NAMES):
        values_by_recipe = {
            recipe_name: getattr(settings, name) or None for recipe_name, settings in recipe_settings.items()
        }
        require_equal(
            name, values_by_recipe, "Pass --count 0, and then choose the value with a flag of ndg eval."
        )
        conditions[name] = next(iter(values_by_recipe.values()))
    return conditions


def _get_model_source(settings: TrainSettings) -> str | None:
    """Return the directory of the supervised model that `settings` train on, or None for the task's."""
    from ndg_rl.models.model import has_model, resolve_model_directory

    source = settings.model or {"rl": "bundled", "supervised": None}.get(settings.init or "", settings.init)
    return str(resolve_model_directory(source)) if has_model(source) else None
