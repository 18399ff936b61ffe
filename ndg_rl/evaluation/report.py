"""The HTML report on training runs: their ranking, learning curves, reward audits and sample dialogues."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ndg_rl import storage
from ndg_rl.agents.resolution import resolve_settings
from ndg_rl.agents.settings import TrainSettings
from ndg_rl.agents.validation import COLLAPSE_THRESHOLD
from ndg_rl.decoding.agent import load_agent
from ndg_rl.endpoint import ENDPOINT_PREFIX
from ndg_rl.errors import InputError, MissingPathError
from ndg_rl.evaluation.audit.adversarial_replies import DEFINITIONS
from ndg_rl.evaluation.audit.reward_audit import MIN_WIN_RATE, AuditResult, audit
from ndg_rl.evaluation.comparison.exports import check_exports
from ndg_rl.evaluation.comparison.results import HUMAN_AGENT, REFERENCE_AGENT, Comparison
from ndg_rl.evaluation.evaluator import evaluate
from ndg_rl.evaluation.metrics.definitions import Metric
from ndg_rl.evaluation.pages.curves import build_learning_curves
from ndg_rl.evaluation.pages.entries import (
    Recipe,
    RunEntry,
    find_differing_settings,
    format_collapse_message,
    group_entries_by_recipe,
    read_entries,
)
from ndg_rl.evaluation.pages.glossary import BASELINE_DESCRIPTIONS, DIRECTION_LABELS, describe_components
from ndg_rl.evaluation.pages.heat_map import HeatMap, build_heat_maps
from ndg_rl.evaluation.pages.leaderboard import Leaderboard
from ndg_rl.evaluation.pages.rendering import write_page
from ndg_rl.evaluation.pages.settings import ReportSettings, parse_page_options
from ndg_rl.models.model import Model
from ndg_rl.plugins import references_user_code, strip_directories
from ndg_rl.rewards.registry import resolve_reward
from ndg_rl.tasks.contract import ChitChat
from ndg_rl.tasks.registry import load_task, load_task_model
from ndg_rl.tasks.runner import TaskRunner
from ndg_rl.terminal import log_message
from ndg_rl.words import find_most_common

PathName = str | os.PathLike[str]

_LOADERS = {"reward": resolve_reward, "task": load_task}
_MIN_COLLAPSE_REPLY_COUNT = 5
"""The minimum count of a collapsed reply. In a small sample, any reply exceeds `COLLAPSE_THRESHOLD`."""


class ComparableRuns(NamedTuple):
    """The runs that share a supervised model and a task. Only such runs can be compared."""

    model: Model
    task: str
    entries: list[RunEntry]


class GroupResult(NamedTuple):
    """The evaluation and the audits of one set of comparable runs."""

    runs: ComparableRuns
    reward: str
    comparison: Comparison
    leaderboard: Leaderboard
    audits: dict[str, AuditResult]
    components: dict[str, dict[str, Metric]]
    """The components of each reward that is scored or audited."""
    heat_maps: list[HeatMap]
    conditions: str
    """The reward, turn limit, data and personas, as sentences."""


def report(
    runs: PathName | Sequence[PathName],
    out: PathName = "report.html",
    *,
    export: PathName | Sequence[PathName] = (),
    overwrite: bool = False,
    **options: Any,
) -> Path:
    """Write the report on `runs` to `out`, and return its path.

    Each of `runs` is a run directory, a directory of runs or `"rl"`. `export` lists additional files to write, as
    `Comparison.export` does. `options` are fields of `ReportSettings`. A plugin file that a run refers to is executed
    only if the `reward_spec` or `task` option names it.
    """
    options["partner"] = [os.fspath(partner) for partner in _to_path_list(options.get("partner") or ())]
    settings, export_paths = parse_page_options(ReportSettings, options), _to_path_list(export)
    entries = read_entries(_to_path_list(runs))
    input_paths = [
        *(entry.run for entry in entries),
        settings.data,
        settings.reward,
        *settings.partner,
        settings.task,
    ]
    page_path = Path(out)
    storage.check_output_file(page_path, overwrite, input_paths)
    check_exports(export_paths, overwrite, input_paths)
    if len({Path(path).resolve() for path in (page_path, *export_paths)}) <= len(export_paths):
        raise InputError(f"--out and --export name one file twice: {page_path}.")
    for kind, loader in _LOADERS.items():
        if (override := getattr(settings, kind)) is not None:
            loader(override)
    for entry in entries:
        if reward_spec := _find_loadable_spec("reward", entry.settings.reward, settings):
            entry.components = describe_components(resolve_reward(reward_spec))
    run_groups = _group_comparable_runs(entries, settings)
    if export_paths and len(run_groups) != 1:
        raise InputError(
            f"--export requires exactly 1 comparison, but these runs make {len(run_groups)}. "
            "Pass runs that can be evaluated, and that share a model and a task."
        )
    groups, recipes = (
        [_evaluate_group(group, settings) for group in run_groups],
        group_entries_by_recipe(entries),
    )
    columns = _build_settings_columns(recipes, settings)
    write_page(
        page_path,
        overwrite,
        "report.html",
        entries=entries,
        recipes=recipes,
        groups=groups,
        curves=build_learning_curves(recipes),
        columns=columns,
        differences=find_differing_settings(list(columns.values())),
        settings=settings,
        **_build_badges(recipes, groups),
        reference=REFERENCE_AGENT,
        chitchat=ChitChat.name,
        min_win_rate=MIN_WIN_RATE,
        baselines=BASELINE_DESCRIPTIONS,
        strategy_definitions=DEFINITIONS,
        directions=DIRECTION_LABELS,
    )
    for path in export_paths:
        groups[0].comparison.export(path, overwrite=overwrite)
    return page_path


def _to_path_list(paths: PathName | Sequence[PathName]) -> list[PathName]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def _find_loadable_spec(kind: str, stored_spec: str | None, settings: ReportSettings) -> str | None:
    """Return a spec for a run's reward or task that loads without executing a file outside `settings`, or None."""
    override = getattr(settings, kind)
    if stored_spec and override and strip_directories(stored_spec) == strip_directories(override):
        return override
    if not stored_spec or references_user_code(stored_spec):
        return None
    try:
        _LOADERS[kind](stored_spec)
    except InputError:
        return None
    return stored_spec


def _explain_load_failure(kind: str, stored_spec: str) -> str:
    if stored_spec.startswith("<"):
        return f"It was passed as a Python object. Define it in a file, and pass that with --{kind}."
    if ENDPOINT_PREFIX in stored_spec:
        return f"A chat endpoint is called only if --{kind} names it."
    if references_user_code(stored_spec):
        return f"A plugin file is run only if --{kind} names it."
    return f"That {kind} cannot be loaded."


def _group_comparable_runs(entries: Sequence[RunEntry], settings: ReportSettings) -> list[ComparableRuns]:
    """Group `entries` by model and task. Omit those that cannot be evaluated, and add the reason to their `notes`."""
    groups: dict[tuple[str, str], ComparableRuns] = {}
    for entry in entries:
        training_task = _find_loadable_spec("task", entry.task, settings)
        if not (task := settings.task or training_task):
            entry.notes.append(
                f"The run is not evaluated in its task. {_explain_load_failure('task', entry.task)}"
            )
            continue
        try:
            model = load_agent(entry.agent, device=settings.device).model or load_task_model(
                load_task(task), None, settings.device
            )
        except MissingPathError:
            entry.notes.append("The run has no saved agent or no model, so it is not evaluated.")
            continue
        if entry.has_settings and task != training_task:
            entry.notes.append(f"The run was trained in {entry.task}, and is evaluated in {task}.")
        groups.setdefault((model.fingerprint, task), ComparableRuns(model, task, [])).entries.append(entry)
    return list(groups.values())


def _collect_rewards(runs: ComparableRuns, settings: ReportSettings, evaluation_spec: str) -> list[str]:
    """Return `evaluation_spec`, then the other loadable training rewards of `runs`, and add notes on those."""
    reward_specs = [evaluation_spec]
    for entry in runs.entries:
        stored_spec = entry.settings.reward
        if not stored_spec or _find_loadable_spec("task", entry.task, settings) != runs.task:
            continue
        if (spec := _find_loadable_spec("reward", stored_spec, settings)) != evaluation_spec:
            reason = "" if spec else f" {_explain_load_failure('reward', stored_spec)}"
            entry.notes.append(
                f"The run was trained on {stored_spec}, and is evaluated on {evaluation_spec}.{reason}"
            )
            reward_specs += [spec] if spec else []
    return list(dict.fromkeys(reward_specs))


def _evaluate_group(runs: ComparableRuns, settings: ReportSettings) -> GroupResult:
    model, task, entries = runs
    has_outcome = TaskRunner(load_task(task)).has_outcome
    comparison = evaluate(
        {entry.name: entry.agent for entry in entries},
        settings.data,
        model=model,
        task=task,
        reward=settings.reward,
        max_turns=settings.turns,
        dull_replies=settings.dull_replies or None,
        speaker=settings.speaker,
        partner_speaker=settings.partner_speaker,
        partner=settings.partner or None,
        best_response=settings.best_response,
        count=settings.count,
        mmi=settings.mmi,
        judges=settings.judges,
        seed=settings.seed,
        device=settings.device,
    )
    conditions = comparison.conditions
    assert conditions is not None
    reward_specs = _collect_rewards(runs, settings, reward := conditions.reward)
    comparison = replace(comparison, runs={entry.name: entry.run for entry in entries})
    # In a task, a constant reply may be optimal, so it does not indicate a collapse.
    for entry in () if has_outcome else entries:
        entry.collapse_message = _detect_collapse(comparison, entry.name) or entry.collapse_message
    # A file of openers has no replies to audit, so the audit then uses samples from the model.
    audit_data = conditions.data if HUMAN_AGENT in comparison.metrics else None
    audits = {}
    for spec in reward_specs if task == ChitChat.name else ():
        log_message(f"Auditing {spec}.")
        audits[spec] = audit(spec, audit_data, model, settings.count, settings.seed, updates=0)
    components = {spec: describe_components(resolve_reward(spec)) for spec in reward_specs}
    # A reward that was measured against the held-out partner does not come from the stored transcripts.
    has_component_rows = len(components[reward]) > 1 and (has_outcome or not settings.partner)
    leaderboard = Leaderboard(comparison, entries, components[reward] if has_component_rows else {})
    # The page may be published, so it shows only the base name of a path that the user did not pass.
    public_conditions = replace(
        conditions, data=conditions.data and (settings.data or Path(conditions.data).name)
    )
    heat_maps = build_heat_maps(comparison.cross_play) if comparison.cross_play else []
    return GroupResult(
        runs,
        reward,
        comparison,
        leaderboard,
        audits,
        components,
        heat_maps,
        public_conditions.format_summary(),
    )


def _detect_collapse(comparison: Comparison, name: str) -> str:
    """Return a message if one reply dominates the transcripts of the agent `name`, or an empty string."""
    texts = [
        text
        for transcript in comparison.transcripts[name]
        for text, rewards in zip(transcript.texts, transcript.rewards, strict=True)
        if rewards
    ]
    reply, fraction = find_most_common(texts)
    has_collapsed = (
        fraction > COLLAPSE_THRESHOLD and round(fraction * len(texts)) >= _MIN_COLLAPSE_REPLY_COUNT
    )
    return format_collapse_message(reply, fraction, "in this report's dialogues") if has_collapsed else ""


def _build_settings_columns(
    recipes: Sequence[Recipe], settings: ReportSettings
) -> dict[str, list[TrainSettings]]:
    """Return the settings of each recipe's seeds. A single recipe also gets a column of its task's defaults."""
    trained_recipes = [recipe for recipe in recipes if recipe.entries[0].has_settings]
    columns = {recipe.label: [entry.settings for entry in recipe.entries] for recipe in trained_recipes}
    if len(trained_recipes) == 1:
        run_settings = trained_recipes[0].entries[0].settings
        task = _find_loadable_spec("task", run_settings.task, settings)
        defaults = resolve_settings(None, task=task, policy=run_settings.policy)[0]
        columns["the defaults"] = [replace(defaults, task=run_settings.task, policy=None)]
    return columns


def _build_badges(recipes: Sequence[Recipe], groups: Sequence[GroupResult]) -> dict[str, Any]:
    """Return the color of each run and pooled row by name, and the names of those that include a collapsed run."""
    run_names_by_label = {recipe.label: [entry.name for entry in recipe.entries] for recipe in recipes}
    for group in groups:
        run_names_by_label |= group.comparison.groups
    colors = {entry.name: recipe.color for recipe in recipes for entry in recipe.entries}
    collapsed_runs = {entry.name for recipe in recipes for entry in recipe.entries if entry.collapse_message}
    collapsed_groups = {label for label, names in run_names_by_label.items() if collapsed_runs & set(names)}
    return {
        "colors": colors | {label: colors[names[0]] for label, names in run_names_by_label.items()},
        "collapsed_names": collapsed_runs | collapsed_groups,
    }
