"""`evaluate`, which compares agents under one protocol."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ndg_rl.corpus import read_episodes, sample_items
from ndg_rl.decoding.agent import get_default_agent_name
from ndg_rl.envs.agent_loading import AgentSource, resolve_agent
from ndg_rl.envs.openers import get_held_out_openers, load_start_arguments
from ndg_rl.envs.simulator import Simulator
from ndg_rl.errors import InputError
from ndg_rl.evaluation.best_response import evaluate_best_response, require_symmetric_task
from ndg_rl.evaluation.comparison.agent_sources import (
    BASELINE_METHODS,
    MMI_BASELINE_METHODS,
    assign_agent_names,
    assign_partner_names,
    get_source_label,
    load_agents,
)
from ndg_rl.evaluation.comparison.conditions import Conditions, resolve_conditions
from ndg_rl.evaluation.comparison.cross_play import COPY_PARTNER, CrossPlay
from ndg_rl.evaluation.comparison.results import HUMAN_AGENT, Comparison
from ndg_rl.evaluation.comparison.seeds import find_run, group_runs_by_recipe
from ndg_rl.evaluation.metrics.definitions import METRICS
from ndg_rl.evaluation.metrics.held_out import sample_held_out_dialogues
from ndg_rl.evaluation.metrics.judges import FluencyJudge, RelevanceJudge, SenseJudge, load_optional_judges
from ndg_rl.evaluation.protocol import ChatProtocol, TaskProtocol
from ndg_rl.models.model import ModelSource, is_run
from ndg_rl.pools import PoolSource, list_partner_sources
from ndg_rl.rewards.registry import RewardSource
from ndg_rl.settings import require_range
from ndg_rl.tasks.registry import TaskSource, infer_task, load_task
from ndg_rl.tasks.runner import TaskRunner
from ndg_rl.terminal import log_message

_CHAT_PARTNER_METHODS = ("sample", "mmi-antilm", "beam", "greedy")
_TASK_PARTNER_METHODS = ("sample", "greedy", "beam")


def evaluate(
    agents: AgentSource | Sequence[AgentSource] | Mapping[str, AgentSource] = (),
    data: str | os.PathLike[str] | None = None,
    *,
    model: ModelSource = None,
    task: TaskSource = None,
    reward: RewardSource | None = None,
    partner: AgentSource | PoolSource | None = None,
    best_response: int = 0,
    count: int = 1000,
    max_turns: int | None = None,
    mmi: bool = True,
    judges: bool | None = None,
    dull_replies: Sequence[str] | None = None,
    speaker: str | None = None,
    partner_speaker: str | None = None,
    seed: int = 0,
    device: str = "auto",
) -> Comparison:
    """Evaluate `agents` and the supervised baselines, in self-play or with the task's partner, and with a held-out one.

    `data`, `reward`, `max_turns`, `dull_replies` and the speakers default to those that the runs among `agents` were
    trained with. If the runs differ in one of these, it must be passed.

    Args:
        agents: Names, directories, `Agent`s or functions from histories to replies. A name or directory decodes
            greedily unless it has a suffix, as in `"rl@sample"`. A directory of runs expands to all of them.
        data: A data directory, whose test split is read, or a file. The first turns are the openers, and the
            later turns are the human references. In a task, it supplies the scenarios. `"sampled"` selects the
            model's held-out openers or, if it has none, samples them.
        task: The default is the task that the runs were trained on, or chit-chat.
        model: The supervised model of the baselines and the reward. The default is the first agent's.
        partner: The held-out partner, against which the reward is then measured. By default the reward is measured
            in self-play, and the held-out partner uses a decoding method that none of the runs trained with.
            A pool also gives the result a `cross_play` matrix, with a column per member. The held-out partner
            is then the task's own if it is a member, or else the first.
            `"self"` is a copy of each agent, and a directory of runs expands to them.
        best_response: The number of updates for which a policy is trained against each of `agents`, to report its gain
            over a copy of that agent. 0 trains none.
        mmi: Whether the chit-chat baselines include the MMI decoders.
        judges: Whether pretrained judges score the first replies. None enables them if they are installed.
    """
    require_range("count", count, 2)
    require_range("best_response", best_response, 0)
    sources = assign_agent_names(agents or [get_default_agent_name(model)] * is_run(model))
    runs = {name: run for name, source in sources.items() if (run := find_run(source))}
    task = infer_task(task, *sources.values())
    task_runner = TaskRunner(load_task(task))
    if best_response:
        require_symmetric_task(task_runner)
        if not sources:
            raise InputError(
                "--best-response needs at least one agent to train against, such as supervised; got none."
            )
    conditions = resolve_conditions(
        runs,
        task,
        reward=reward,
        max_turns=max_turns,
        data=data,
        dull_replies=dull_replies,
        speaker=speaker,
        partner_speaker=partner_speaker,
    )
    data = conditions.pop("data")
    loaded_agents, base_model = load_agents(list(sources.values()), model, device, task_runner.task)
    methods = BASELINE_METHODS | (MMI_BASELINE_METHODS if mmi and not task_runner.has_outcome else {})
    baselines = {
        name: resolve_agent(method, base_model, temperature=task_runner.task.temperature)
        for name, method in methods.items()
    }
    default_partner = task_runner.get_default_partner("self")
    simulator = Simulator(base_model, partner=default_partner, task=task_runner.task, **conditions)
    partner_sources, partner_weights = assign_partner_names(
        _select_held_out_partner(list(sources.values()), task_runner) if partner is None else partner
    )
    partners = {
        name: simulator.resolve_agent(source)
        for name, source in partner_sources.items()
        if source != COPY_PARTNER
    }
    held_out_partner = min(partner_sources, key=lambda name: name != task_runner.task.held_out_partner)
    # A protocol takes its first partner for the held-out one.
    partner_names = dict.fromkeys([held_out_partner, *partner_sources])
    protocol: ChatProtocol | TaskProtocol
    if task_runner.has_outcome:
        simulator = simulator.replace(**load_start_arguments(data, task_runner, "test"))
        episodes = (
            sample_items(read_episodes(data, "test"), count, seed) if data and simulator.scenarios else []
        )
        count = min(count, len(simulator.scenarios or range(count)))
        protocol = TaskProtocol(simulator, count, seed, episodes)
    else:
        dialogues = None if data is None else sample_held_out_dialogues(data, count, seed)
        openers = (
            [(dialogue[0].text,) for dialogue in dialogues]
            if dialogues
            else get_held_out_openers(base_model, task_runner.task)
        )
        if openers and (count := min(count, len(openers))) < 2:
            raise InputError(f"An evaluation needs at least two openers; `data` has {len(openers)}.")
        simulator = simulator.replace(openers=openers)
        judge_models = load_optional_judges(
            lambda: (SenseJudge(device=device), FluencyJudge(device=device), RelevanceJudge(device=device)),
            judges,
            "sense, fluency and relevance",
        )
        protocol = ChatProtocol(simulator, count, seed, partner is not None, dialogues, judge_models)
    all_agents = baselines | dict(zip(sources, loaded_agents, strict=True))
    metrics, transcripts, partner_metrics, best_response_transcripts = {}, {}, {}, {}
    for number, (name, agent) in enumerate(all_agents.items(), start=1):
        log_message(f"Evaluating {name} ({number} of {len(all_agents)}).")
        metrics[name], transcripts[name], partner_metrics[name] = protocol.evaluate_agent(
            agent, {partner_name: partners.get(partner_name, agent) for partner_name in partner_names}
        )
    # A file has no training split, so it is used only if the task has no other source of scenarios.
    has_training_data = data and (Path(data).is_dir() or (task_runner.has_goal and not task_runner.has_draw))
    for name in sources if best_response else ():
        log_message(f"Training a best response to {name}.")
        response_metrics, best_response_transcripts[name] = evaluate_best_response(
            protocol,
            all_agents[name],
            updates=best_response,
            task=task,
            data=data if has_training_data else None,
            seed=seed % 2**32,
            device=device,
            **{setting: value for setting, value in conditions.items() if value is not None},
        )
        metrics[name] |= response_metrics
    if human_metrics := protocol.compute_human_metrics():
        metrics[HUMAN_AGENT] = human_metrics
    if isinstance(protocol, ChatProtocol):
        for name, judge_metrics in protocol.compute_judge_metrics(transcripts).items():
            metrics[name] |= judge_metrics
    groups = group_runs_by_recipe(sources)
    return Comparison(
        {name: {key: row[key] for key in METRICS if key in row} | row for name, row in metrics.items()},
        transcripts,
        held_out_partner,
        default_partner if partner is None or task_runner.has_outcome else held_out_partner,
        groups,
        runs,
        task_runner.get_best_success(simulator.max_turns),
        Conditions(
            get_source_label(conditions["reward"])
            if isinstance(conditions["reward"], str | os.PathLike)
            else simulator.scorer.root.label,
            simulator.max_turns,
            None if data is None else os.fspath(data),
            tuple(conditions["dull_replies"] or ()),
            conditions["speaker"],
            conditions["partner_speaker"],
        ),
        CrossPlay(partner_metrics, partner_weights, groups) if len(partner_sources) > 1 else None,
        best_response_transcripts,
    )


def _select_held_out_partner(sources: list[AgentSource], task_runner: TaskRunner) -> str:
    if task_runner.task.held_out_partner:
        return task_runner.task.held_out_partner
    partners = [
        task_runner.get_default_partner("self"),
        *(run.settings.partner for run in map(find_run, sources) if run),
    ]
    used_methods = {
        str(partner).removeprefix("supervised").removeprefix("@") or "sample"
        for pool in partners
        for partner in list_partner_sources(pool)
    }
    methods = _TASK_PARTNER_METHODS if task_runner.has_outcome else _CHAT_PARTNER_METHODS
    for method in methods:
        if method not in used_methods:
            return f"supervised@{method}"
    raise InputError(
        f"The runs trained with every default partner ({', '.join(methods)}). Pass a held-out partner with --partner."
    )
