"""Resolution of a run's settings from all their sources."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from ndg_rl.agents.inheritance import read_agent_settings, require_same_adapter
from ndg_rl.agents.run import PLUGIN_FIELDS
from ndg_rl.agents.settings import DEFAULT_UPDATE_COUNT, TrainSettings
from ndg_rl.errors import InputError
from ndg_rl.plugins import get_plugin_name
from ndg_rl.pools import format_pool, parse_pool, to_partner_setting
from ndg_rl.settings import merge_overrides, parse_settings, read_toml
from ndg_rl.tasks.contract import Task
from ndg_rl.tasks.registry import infer_task, load_task
from ndg_rl.tasks.runner import TaskRunner

LANGUAGE_MODEL_DEFAULTS = {
    "max_turns": 3,
    "trained_layers": 8,
    "batch": 96,
    "minibatch": 1024,
    "learning_rate": 4e-4,
    "warm_up_batch": 32,
    "warm_up_learning_rate": 1e-3,
    "temperature": 1.0,
    "validate_every": 20,
    "validation_dialogues": 16,
}
_POLICY_KINDS = ("lstm", "language_model")
_TASK_DEPENDENT_FIELDS = ("reward", "partner", "max_turns", "discount")
"""The fields in which None selects the default of the policy and the task."""


class Layer(NamedTuple):
    """The fields of `TrainSettings` that one source sets. An error message starts with `source`."""

    source: object
    fields: Mapping[str, Any]


def merge_settings(
    task: Task,
    base_settings: TrainSettings | None = None,
    init_fields: Mapping[str, Any] | None = None,
    explicit_layers: Sequence[Layer] = (),
) -> TrainSettings:
    """Merge all sources of settings. Each overrides the ones before it:

    1. the defaults of `TrainSettings`;
    2. the policy's defaults;
    3. the defaults of `task`;
    4. `init_fields`, from the agent of `--init`;
    5. `base_settings`, which a caller passed or a resumed run stored;
    6. `explicit_layers`: the recipes in order, and then the flags.
    """
    init_fields, task_runner = init_fields or {}, TaskRunner(task)
    # A `TrainSettings` does not record which fields were set, so a default value does not override `init_fields`.
    base_fields = {
        name: value
        for name, value in (asdict(base_settings) if base_settings else {}).items()
        if name not in init_fields or value != getattr(TrainSettings, name)
    }
    user_layers = [Layer("--init", init_fields), Layer("settings", base_fields), *explicit_layers]
    requested_settings = _apply_layers(TrainSettings(), user_layers)
    is_language_model = bool(requested_settings.policy)

    task_fields: dict[str, Any] = {"partner": task_runner.get_default_partner("self")}
    if task_runner.has_goal or not is_language_model:
        task_fields["max_turns"] = task.max_turns
    if task_runner.has_outcome:
        task_fields |= {"reward": task_runner.default_reward, "discount": 1.0}
    # `base_settings` has its own hyperparameters.
    if not base_settings:
        task_fields |= _select_task_defaults(task, "language_model" if is_language_model else "lstm")
    if requested_settings.init:
        task_fields.pop(
            "warm_up", None
        )  # A task's default warm-up prepares a base model, not a trained agent.
    if requested_settings.reward is None and "reward" not in task_fields:
        task_runner.require_outcome()

    default_layers = [
        Layer("--policy", LANGUAGE_MODEL_DEFAULTS if is_language_model else {}),
        Layer(f"The defaults of the task {task_runner.name}", task_fields),
    ]
    defaults = _apply_layers(TrainSettings(reward="default"), default_layers)
    settings = _apply_layers(defaults, user_layers)
    unset_names = [name for name in _TASK_DEPENDENT_FIELDS if getattr(settings, name) is None]
    settings = replace(settings, **{name: getattr(defaults, name) for name in unset_names})
    if settings.warm_up and not (settings.updates or settings.replies or settings.minutes):
        return replace(settings, updates=settings.warm_up + DEFAULT_UPDATE_COUNT)
    return settings


def _select_task_defaults(task: Task, policy_kind: str) -> dict[str, Any]:
    """Return the fields of `task.training` for all policies, overridden by those under the key `policy_kind`."""
    policy_fields = task.training.get(policy_kind, {})
    if not isinstance(policy_fields, Mapping):
        raise InputError(
            f"`training[{policy_kind!r}]` of the task is {policy_fields!r:.80}; expected a mapping of settings."
        )
    return {
        **{name: value for name, value in task.training.items() if name not in _POLICY_KINDS},
        **policy_fields,
    }


def _apply_layers(settings: TrainSettings, layers: Iterable[Layer]) -> TrainSettings:
    """Apply and validate each of `layers`. `options` are merged by key, and a budget replaces all earlier budgets."""
    for source, fields in layers:
        merged_fields = merge_overrides(asdict(settings), fields)
        if isinstance(options := fields.get("options"), dict):
            merged_fields["options"] = settings.options | options
        settings = parse_settings(TrainSettings, merged_fields, source)
    return settings


def resolve_settings(
    base_settings: TrainSettings | None, config: Any = (), read_init: bool = True, **overrides: Any
) -> tuple[TrainSettings, dict[str, Any]]:
    """Read the recipes in `config`, the task and the `init` agent, and pass them to `merge_settings`.

    Return the settings, and the plugins in `overrides` that are objects. A resumed run passes `read_init=False`,
    because its `base_settings` already include what it inherited.
    """
    arguments = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in overrides.items()
        if value is not None or name not in PLUGIN_FIELDS
    }
    if "partner" in arguments:
        arguments["partner"] = to_partner_setting(arguments["partner"])
    plugin_objects = {
        name: plugin for name in PLUGIN_FIELDS if not isinstance(plugin := arguments.get(name, ""), str)
    }
    placeholders = {name: f"<{get_plugin_name(plugin)}>" for name, plugin in plugin_objects.items()}
    if members := parse_pool(plugin_objects.get("partner")):
        placeholders["partner"] = (
            f"<{format_pool([member._replace(name=Path(member.name).name) for member in members])}>"
        )
    recipe_paths = map(Path, [config] if isinstance(config, str | os.PathLike) else config)
    layers = [*map(_read_recipe, recipe_paths), Layer("train", arguments | placeholders)]
    requested_settings = _apply_layers(base_settings or TrainSettings(), layers)
    init = requested_settings.init if read_init else None
    init_fields = read_agent_settings(init) | {"task": infer_task(requested_settings.task, init)}
    task = load_task(plugin_objects.get("task", init_fields["task"]))
    settings = merge_settings(task, base_settings, init_fields, layers)
    require_same_adapter(settings, init_fields)
    return settings, plugin_objects


def _read_recipe(path: Path) -> Layer:
    """Return the settings in the TOML file `path`. An algorithm or task file may be relative to its directory."""
    fields = read_toml(path)
    if "partner" in fields:
        fields["partner"] = to_partner_setting(fields["partner"])
    for name in ("algorithm", "task"):
        if (
            isinstance(source := fields.get(name), str)
            and (path.parent / source.rpartition(":")[0]).is_file()
        ):
            fields[name] = str(path.parent / source)
    return Layer(path, fields)
