"""Resolution of the `agent` and `partner` arguments to reply generators, and of the model that they use."""

import os
from pathlib import Path

from ndg_rl.decoding.agent import get_default_agent_name, load_agent
from ndg_rl.decoding.function_agent import ReplyFunction, load_plugin_agent, to_reply_generator
from ndg_rl.decoding.protocol import ReplyGenerator
from ndg_rl.decoding.settings import METHODS, Decoding, split_method_suffix
from ndg_rl.envs.default_partner import DEFAULT_PARTNER, load_default_partner
from ndg_rl.envs.scripted_partner import ScriptedPartner
from ndg_rl.errors import InputError, MissingPathError
from ndg_rl.models.model import Model, ModelSource, has_model
from ndg_rl.plugins import is_file_spec
from ndg_rl.tasks.contract import Task
from ndg_rl.tasks.registry import load_task_model
from ndg_rl.tasks.runner import TaskRunner

AgentSource = str | os.PathLike[str] | ReplyGenerator | ReplyFunction


def resolve_agent(
    source: AgentSource,
    model: Model,
    decode: str | None = "sample",
    temperature: float = 1.0,
    role: str = "agent",
    task_runner: TaskRunner | None = None,
) -> ReplyGenerator:
    """Resolve `source`: `"default"`, a decoding method of `model`, an agent, `file.py:name`, or as `load_agent` does.

    `decode` is the method of an agent whose name has no method suffix; None keeps that of `load_agent`. A supervised
    model samples at `temperature`. `role` identifies the result in error messages. With `task_runner`, `source` may
    also name one of the task's scripted partners, and the temperature is the task's.
    """
    if not isinstance(source, str | os.PathLike):
        return to_reply_generator(source, role)
    name = os.fspath(source)
    if task_runner is not None:
        temperature = task_runner.task.temperature
        if name in task_runner.agent_scripts or name == "scripted":
            return ScriptedPartner(task_runner, name, role)
    if name == DEFAULT_PARTNER:
        return load_default_partner(model)
    if is_file_spec(name):
        return load_plugin_agent(name, role)
    if name.startswith("hf:"):
        return load_agent(name, device=str(model.device))
    name, suffix_options = split_method_suffix(f"supervised@{name}" if name in METHODS else name, {})
    try:
        agent = load_agent(
            name,
            model=model if name == "supervised" else None,
            device=str(model.device),
            precision=model.precision,
        ).with_supervised_decoding(Decoding(temperature=temperature))
    except MissingPathError as error:
        if not (task_runner and task_runner.scripts) or Path(name).exists():
            raise
        raise MissingPathError(
            f"{error} The task's scripts, which take no @ suffix, are {', '.join(task_runner.scripts)}."
        ) from None
    return agent.using(**({"decode": decode} if decode else {}) | suffix_options)


def load_agent_and_model(
    source: AgentSource | None,
    model: ModelSource = None,
    device: str = "auto",
    precision: str = "auto",
    task: Task | None = None,
    decode: str | None = "sample",
) -> tuple[ReplyGenerator, Model]:
    """Return the agent for `source`, and the model for its simulator. `decode` is as in `resolve_agent`.

    The model defaults to the agent's, and then to the task's. An LSTM agent must be based on `model`.
    """
    task = task or Task()
    loaded_model = load_task_model(task, model, device, precision, is_lazy=True)
    source = get_default_agent_name(model) if source is None else source
    agent = resolve_agent(source, loaded_model, decode, task_runner=TaskRunner(task))
    if agent.model is None or (has_model(model) and agent.decoder is None):
        return agent, loaded_model
    if has_model(model) and agent.model.fingerprint != loaded_model.fingerprint:
        raise InputError(
            f"The agent belongs to model {agent.model.fingerprint}, but `model` is {loaded_model.fingerprint}. "
            "An agent is incompatible with the observations and vocabulary of another model."
        )
    return agent, agent.model
