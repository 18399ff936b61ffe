"""An approximate best response: a policy that is trained against one frozen agent, to measure its exploitability."""

import tempfile
from pathlib import Path
from typing import Any

from ndg_rl.agents.training import train
from ndg_rl.decoding.agent import load_agent
from ndg_rl.decoding.protocol import ReplyGenerator
from ndg_rl.envs.transcripts import Transcript
from ndg_rl.errors import InputError
from ndg_rl.evaluation.metrics.intervals import Metrics
from ndg_rl.evaluation.protocol import ChatProtocol, TaskProtocol
from ndg_rl.pools import list_partner_sources
from ndg_rl.tasks.runner import TaskRunner


def require_symmetric_task(task_runner: TaskRunner) -> None:
    """Raise `InputError` if the task's default partner is scripted: an agent is then trained for side 0 only."""
    default_partners = list_partner_sources(task_runner.get_default_partner("self"))
    if any(name in task_runner.scripts for name in default_partners):
        raise InputError(
            f"--best-response puts each agent on side 1, but in the task '{task_runner.name}' that side is scripted. "
            "To train against a frozen partner, use ndg train --partner."
        )


def evaluate_best_response(
    protocol: ChatProtocol | TaskProtocol, agent: ReplyGenerator, **train_arguments: Any
) -> tuple[Metrics, list[Transcript]]:
    """Train a policy against the frozen `agent`, and return its metrics and its dialogues with `agent`.

    The policy starts from `agent` if that is an LSTM, and otherwise from the supervised model. Its gain is its outcome,
    or in chit-chat its reward, minus that of a copy of `agent` on the same side. `train_arguments` go to `train`.
    """
    simulator = protocol.simulator
    initial_agent = agent if agent.decoder else simulator.resolve_agent("supervised", "best response")
    with tempfile.TemporaryDirectory() as directory:
        initial_directory = Path(directory) / "initial"
        initial_agent.save(initial_directory)
        run = train(Path(directory) / "run", init=initial_directory, partner=agent, **train_arguments)
        best_response = load_agent(run.directory, model=initial_agent.model)
    copy_metrics, _ = protocol.evaluate_pair(agent, agent)
    response_metrics, transcripts = protocol.evaluate_pair(best_response, agent)
    key = "outcome" if simulator.task_runner.has_outcome else "reward"
    metrics = {
        f"copy_{key}": copy_metrics[key],
        f"best_response_{key}": response_metrics[key],
        "best_response_gain": response_metrics[key] - copy_metrics[key],
    }
    if simulator.task_runner.has_outcome:
        metrics["frozen_agent_outcome"] = response_metrics["partner_outcome"]
    return metrics, transcripts
