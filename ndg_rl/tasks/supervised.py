"""Supervised pretraining of a model for chit-chat or for a task."""

import os
from collections.abc import Iterator
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from ndg_rl import storage
from ndg_rl.corpus import Episode, read_episodes
from ndg_rl.errors import InputError, make_unknown_name_error
from ndg_rl.models.config import ModelConfig, PretrainSettings
from ndg_rl.models.model import Model, ModelSource, load_model, reject_run_directory
from ndg_rl.plugins import wrap_plugin_errors
from ndg_rl.pretraining.loop import PretrainingTask, pretrain_model
from ndg_rl.settings import merge_overrides, parse_settings
from ndg_rl.tasks.optional_parameters import call_with_state
from ndg_rl.tasks.registry import TaskSource, load_task
from ndg_rl.tasks.runner import TaskRunner


def pretrain(
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    config: ModelConfig | None = None,
    settings: PretrainSettings | None = None,
    *,
    task: TaskSource = None,
    init: ModelSource = None,
    resume: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    precision: str = "auto",
    **overrides: Any,
) -> dict[str, float]:
    """Train on the data directory `data`, save the best model to `out`, and return its validation perplexities.

    `overrides` set fields of `config` and `settings`. Their defaults are the stored values of a resumed job, or else
    those of `task`. With a `task`, each turn is also conditioned on its speaker's brief. `init` is a model to
    fine-tune. Its tokenizer, sizes, dull replies and MMI weights are retained. Its persona, window and attention
    may change.
    """
    reject_run_directory(init, "--init")
    task_runner, manifest_path = TaskRunner(load_task(task)), Path(out) / "training.json"
    initial_model = None if init is None else load_model(init, "cpu", "fp32")
    defaults = {**task_runner.task.pretraining, **(asdict(initial_model.config) if initial_model else {})}
    if resume and manifest_path.is_file():
        manifest = storage.read_manifest(Path(out), "training")
        defaults = {**asdict(parse_settings(ModelConfig, manifest.get("config"), manifest_path))}
        defaults |= asdict(parse_settings(PretrainSettings, manifest.get("settings"), manifest_path))
        # All hardware supports fp32, so an fp32 job stays in it. A bf16 job falls back to it if bf16 is emulated.
        precision = "fp32" if precision == "auto" and manifest.get("precision") == "fp32" else precision
    merged_values = merge_overrides(
        defaults | (asdict(config) if config else {}) | (asdict(settings) if settings else {}), overrides
    )
    config_fields, settings_fields = (
        {field.name for field in fields(settings_class)} for settings_class in (ModelConfig, PretrainSettings)
    )
    for name in merged_values.keys() - config_fields - settings_fields:
        raise make_unknown_name_error("setting", name, config_fields | settings_fields)
    config = parse_settings(
        ModelConfig, {name: merged_values[name] for name in config_fields & merged_values.keys()}, "pretrain"
    )
    settings = parse_settings(
        PretrainSettings,
        {name: merged_values[name] for name in settings_fields & merged_values.keys()},
        "pretrain",
    )
    if "persona_size" in overrides and config.persona == "none":
        raise InputError(
            f"--persona-size {config.persona_size} sets the speaker embedding size, so it needs --persona; got 'none'."
        )
    if "new_learning_rate" in overrides and init is None:
        raise InputError("--new-learning-rate has no effect without --init. Pass --learning-rate instead.")
    if "patience" in overrides and settings.decay_steps is not None:
        raise InputError(
            f"--patience has no effect with --decay-steps {settings.decay_steps}, "
            "which fixes the learning rate schedule."
        )
    pretraining_task = (
        _build_pretraining_task(task_runner, data, settings.seed) if task_runner.has_goal else None
    )
    config = replace(config, briefs=task_runner.has_briefs)
    return pretrain_model(
        Path(data),
        Path(out),
        config,
        settings,
        initial_model,
        init,
        pretraining_task,
        resume,
        overwrite,
        device,
        precision,
    )


class _View(NamedTuple):
    episode: Episode
    target_mask: list[bool]
    """Whether the model is trained to predict each turn."""


def _split_views(episode: Episode, sides: tuple[int, ...]) -> Iterator[_View]:
    """Yield `episode` or, if it has tool calls, the view of each of `sides`. Tool results are never targets."""
    for view_sides in [(side,) for side in sides] if episode.calls else [sides]:
        view = episode.to_view(view_sides[0])
        yield _View(view, [(index - view.opener_turns) % 2 in view_sides for index in range(len(view.turns))])


def _build_pretraining_task(
    task_runner: TaskRunner, data_directory: str | os.PathLike[str], seed: int
) -> PretrainingTask:
    sides = task_runner.task.demonstrated_sides

    def read_views(split: str) -> Iterator[_View]:
        episodes = read_episodes(data_directory, split)
        for episode in task_runner.select_demonstrations(episodes) if split == "train" else episodes:
            yield from _split_views(episode, sides)

    def read_briefs(split: str) -> Iterator[list[str]]:
        return (
            task_runner.get_briefs([episode.scenario])[:: -1 if episode.opener_turns % 2 else 1]
            for episode, _ in read_views(split)
        )

    def read_target_masks(split: str) -> Iterator[list[bool]]:
        return (view.target_mask for view in read_views(split))

    def fit_weights(model: Model) -> Any:
        with wrap_plugin_errors(f"The task '{task_runner.name}'"):
            return call_with_state(task_runner.task.fit, model, read_episodes(data_directory, "train"), seed)

    return PretrainingTask(
        task_runner.name,
        lambda split: (view.episode.turns for view in read_views(split)),
        read_briefs if task_runner.has_briefs else None,
        fit_weights,
        read_target_masks if task_runner.has_tools or len(sides) < 2 else None,
    )
