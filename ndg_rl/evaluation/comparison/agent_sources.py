"""Naming and loading of the agents in a comparison. They decode greedily by default, and share a supervised model."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ndg_rl.decoding.protocol import ReplyGenerator
from ndg_rl.decoding.settings import METHODS
from ndg_rl.envs.agent_loading import AgentSource, resolve_agent
from ndg_rl.evaluation.comparison.results import HUMAN_AGENT, REFERENCE_AGENT
from ndg_rl.evaluation.comparison.seeds import find_run, get_exclusion_reason, list_run_directories
from ndg_rl.models.model import Model, ModelSource, has_model
from ndg_rl.plugins import get_plugin_name
from ndg_rl.pools import PoolMember, PoolSource, parse_pool
from ndg_rl.tasks.contract import Task
from ndg_rl.tasks.registry import load_task_model
from ndg_rl.tasks.runner import TaskRunner

BASELINE_METHODS = {REFERENCE_AGENT: "greedy", "supervised sampling": "sample"}
MMI_BASELINE_METHODS = {"MMI-antiLM": "mmi-antilm", "MMI-bidi": "mmi-bidi"}


def get_source_label(source: AgentSource) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else get_plugin_name(source)


def assign_agent_names(
    agents: AgentSource | Sequence[AgentSource] | Mapping[str, AgentSource],
    reserved_names: Sequence[str] = (*BASELINE_METHODS, *MMI_BASELINE_METHODS, HUMAN_AGENT),
) -> dict[str, AgentSource]:
    """Return `agents` keyed by unique names. A name that is a duplicate or in `reserved_names` gets a `'` suffix."""
    if isinstance(agents, Mapping):
        named_sources = list(agents.items())
    else:
        agent_list: Any = agents if isinstance(agents, list | tuple) else [agents]
        named_sources = [
            pair
            for agent in agent_list
            for pair in [(run.name, run) for run in list_run_directories(agent)]
            or [(get_source_label(agent), agent)]
        ]
        named_sources = [(name + _format_status(source), source) for name, source in named_sources]
    sources: dict[str, AgentSource] = {}
    for name, source in named_sources:
        while name in (*sources, *reserved_names):
            name += "'"
        sources[name] = source
    return sources


def assign_partner_names(
    partner: AgentSource | PoolSource,
) -> tuple[dict[str, AgentSource], dict[str, float]]:
    """Return the sources and the weights of the members of `partner`, by unique name.

    A directory of runs expands to its runs, each with the directory's weight.
    """
    members = parse_pool(partner) or [PoolMember("", partner)]
    sources = assign_agent_names([member.source for member in members], ())
    weights = [
        member.weight for member in members for _ in range(len(list_run_directories(member.source)) or 1)
    ]
    return sources, dict(zip(sources, weights, strict=True))


def _format_status(source: AgentSource) -> str:
    reason = (run := find_run(source)) and get_exclusion_reason(run)
    return f" ({reason})" if reason else ""


def load_agents(
    sources: Sequence[AgentSource], model: ModelSource, device: str, task: Task | None = None
) -> tuple[list[ReplyGenerator], Model]:
    """Return the agents for `sources`, and the supervised model: `model`, or the first agent's if that is None."""
    task = task or Task()
    base_model = load_task_model(task, model, device, is_lazy=True)
    agents_by_index = {
        index: resolve_agent(source, base_model, "greedy", task_runner=TaskRunner(task))
        for index, source in enumerate(sources)
        if not _is_decoding_method(source)
    }
    if not has_model(model):
        base_model = next((agent.model for agent in agents_by_index.values() if agent.model), base_model)
    return [
        agents_by_index[index]
        if index in agents_by_index
        else resolve_agent(source, base_model, "greedy", task.temperature)
        for index, source in enumerate(sources)
    ], base_model


def _is_decoding_method(source: AgentSource) -> bool:
    return isinstance(source, str) and source.partition("@")[0] in ("supervised", *METHODS)
