"""Resolution of a `task=` argument to a `Task`."""

import os
from pathlib import Path

import torch

from ndg_rl import storage
from ndg_rl.errors import InputError
from ndg_rl.models.model import Model, ModelSource, has_model, is_run, load_model
from ndg_rl.plugins import find_plugin, get_plugin_name, references_user_code, wrap_plugin_errors
from ndg_rl.tasks.booking.task import Booking
from ndg_rl.tasks.contract import ChitChat, Task
from ndg_rl.tasks.deal import Deal, DealWithoutRepeats
from ndg_rl.tasks.definition import validate_definition
from ndg_rl.tasks.twenty_questions import TwentyQuestions

TaskSource = str | os.PathLike[str] | Task | type[Task] | None

BUILT_IN_TASKS = {
    task_class.name: task_class
    for task_class in (ChitChat, TwentyQuestions, Deal, DealWithoutRepeats, Booking)
}


def load_task(source: TaskSource = None) -> Task:
    """Return the task that `source` specifies: a name, `file.py:name`, a `Task` instance or a subclass.

    None selects chit-chat.
    """
    task = source
    if source is None or isinstance(source, str | os.PathLike):
        task = find_plugin("task", os.fspath(source or ChitChat.name), BUILT_IN_TASKS, {})
    if isinstance(task, type) and issubclass(task, Task):
        with wrap_plugin_errors(f"The task '{get_plugin_name(task)}'"):
            task = task()
    if not isinstance(task, Task):
        raise InputError(
            f"`task` is {task!r:.80}; expected a name, file.py:name or a subclass of ndg_rl.Task."
        )
    validate_definition(task)
    return task


def load_task_model(
    task: Task,
    model: ModelSource,
    device: str | torch.device = "auto",
    precision: str = "auto",
    is_lazy: bool = False,
) -> Model:
    """Load `model`, or the model of `task` if `model` is None or a run without a model. See `load_model`."""
    return load_model(model if has_model(model) else task.model, device, precision, is_lazy)


def infer_task(task: TaskSource, *agents: object) -> TaskSource:
    """Return `task` if it is not None, and otherwise the training task of the run directories among `agents`."""
    if task is not None:
        return task
    agent_specs = (os.fspath(agent) for agent in agents if isinstance(agent, str | os.PathLike))
    run_directories = (
        path for spec in agent_specs for path in (spec, spec.rpartition("@")[0]) if path and is_run(path)
    )
    run_settings = (
        storage.read_manifest(Path(directory), "run").get("settings") for directory in run_directories
    )
    task_names = {
        str(settings["task"])
        for settings in run_settings
        if isinstance(settings, dict) and settings.get("task")
    }
    if len(task_names) > 1:
        raise InputError(
            f"The runs have different tasks ({', '.join(sorted(task_names))}); expected one. Select it with --task."
        )
    if task_names and references_user_code(task_name := next(iter(task_names))):
        raise InputError(
            f"The run's task {task_name} is user code, which must be passed explicitly. Pass --task."
        )
    return next(iter(task_names), None)
