"""Fixed episodes in fp32, so that returns can be compared between machines, agents and papers."""

import copy
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from ndg_rl import storage
from ndg_rl.decoding.agent import Agent
from ndg_rl.decoding.protocol import ReplyGenerator
from ndg_rl.decoding.utterances import Utterances
from ndg_rl.envs.agent_loading import load_agent_and_model, resolve_agent
from ndg_rl.envs.openers import get_held_out_openers
from ndg_rl.envs.simulator import Simulator
from ndg_rl.envs.transcripts import Transcript, play_dialogues
from ndg_rl.errors import InputError
from ndg_rl.evaluation.metrics.intervals import estimate_mean
from ndg_rl.jobs.tensor_file import get_named_tensors
from ndg_rl.models.model import Model, ModelSource
from ndg_rl.models.observations import to_arrays
from ndg_rl.models.reward_model import WEIGHTS_PATH
from ndg_rl.models.streams import Keys, seeded
from ndg_rl.models.tuned_decoder import copy_decoder
from ndg_rl.plugins import compute_code_fingerprint, get_plugin_name, wrap_plugin_errors
from ndg_rl.rewards.default import Coherence, Sense
from ndg_rl.rewards.registry import compute_reward_fingerprint
from ndg_rl.tasks.definition import overrides_any
from ndg_rl.tasks.registry import TaskSource, infer_task, load_task, load_task_model

EPISODE_COUNT = 500
_SEED = 2**41

PolicySource = str | os.PathLike[str] | ReplyGenerator | Callable[[Any], Any]


@dataclass(frozen=True)
class BenchmarkResult:
    mean_return: float
    """The mean over episodes of the undiscounted sum of rewards."""
    interval: tuple[float, float]
    """The 95% bootstrap interval of `mean_return`."""
    fingerprint: str
    """A hash of the env. Two results are comparable only if their fingerprints are equal."""
    task: str
    returns: list[float] = field(repr=False)
    """The return of each episode. Episode i starts identically for every policy, so differences can be paired."""
    transcripts: list[Transcript] = field(repr=False)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "transcripts"}


@dataclass(frozen=True)
class _ObservationPolicy(ReplyGenerator):
    """Adapts a function from observations to actions to the `ReplyGenerator` interface."""

    function: Callable[[Any], Any]
    simulator: Simulator

    def generate_turns(self, dialogues: Any, keys: Keys, model: Model) -> Utterances:
        observations = to_arrays(model, self.simulator.observe(dialogues))
        with wrap_plugin_errors(f"The policy '{get_plugin_name(self.function)}'"):
            actions = self.function(observations)
        return self.simulator.utter(actions, (len(dialogues),))


def run_benchmark(
    policy: PolicySource, task: TaskSource = None, *, model: ModelSource = None
) -> BenchmarkResult:
    """Run `policy` for 500 fixed episodes of the default env, on the CPU in fp32.

    Args:
        policy: An agent, its name or directory, or a function from a batch of observations to actions. The batch
            holds the unfinished episodes. A name decodes greedily unless it has a suffix such as `@sample`.
        task: The default is the task that a run was trained on, or chit-chat.
        model: The env's model, which is part of the fingerprint. The default is the task's or, where the task needs
            weights from pretraining as Deal does, the agent's model.
    """
    loaded_task = load_task(infer_task(task, policy))
    if (
        model is None
        and overrides_any(loaded_task, "fit")
        and isinstance(policy, str | os.PathLike | ReplyGenerator)
    ):
        _, model = load_agent_and_model(policy, None, "cpu", "fp32", loaded_task)
    env_model = _convert_to_fp32(load_task_model(loaded_task, model, "cpu", "fp32"))
    simulator = Simulator(env_model, task=loaded_task)
    openers = get_held_out_openers(simulator.model, loaded_task)
    histories = openers and [openers[index % len(openers)] for index in range(EPISODE_COUNT)]
    dialogues = simulator.start(seeded(_SEED, np.arange(EPISODE_COUNT)), histories)
    transcripts = play_dialogues(simulator, _resolve_policy(policy, simulator), dialogues)
    returns = [
        sum(rewards["total"] for rewards in transcript.rewards if rewards) for transcript in transcripts
    ]
    mean_return, low, high = estimate_mean(returns).interval
    fingerprint = compute_env_fingerprint(simulator)
    return BenchmarkResult(
        mean_return, (low, high), fingerprint, simulator.task_runner.name, returns, transcripts
    )


def compute_env_fingerprint(simulator: Simulator) -> str:
    """Hash the task, reward, model, partner, openers and endings of `simulator`, which uses its model's openers."""
    model = simulator.model
    uses_reward_model = any(
        isinstance(reward, Coherence | Sense) for reward in simulator.scorer.components.values()
    )
    description = {
        "task": [
            simulator.task_runner.name,
            compute_code_fingerprint(simulator.task_runner.task),
            simulator.max_turns,
        ],
        "reward": [
            compute_reward_fingerprint(simulator.scorer.root),
            storage.compute_fingerprint(WEIGHTS_PATH) if uses_reward_model else None,
        ],
        "model": [model.fingerprint, simulator.dull_replies.texts, _hash_weights(model.task_weights or {})],
        "openers": model.openers and asdict(model.openers),
        "partner": simulator.partner and _describe_partner(simulator.partner),
    }
    if pool := simulator.partner_pool:
        description["partner"] = [
            [member.weight, _describe_partner(generator) or member.name]
            for member, generator in zip(pool.members, pool.generators, strict=True)
        ]
    return storage.compute_fingerprint(json.dumps(description))


def _describe_partner(partner: ReplyGenerator) -> object:
    if partner.decoder and (decoding := partner.decoding):
        return [decoding.decode, decoding.temperature, _hash_weights(get_named_tensors(partner.decoder))]
    return partner.definition and compute_code_fingerprint(partner.definition)


def _hash_weights(weights: Mapping[str, Tensor]) -> str:
    return storage.compute_fingerprint(
        *(weight.cpu().numpy().tobytes() for _, weight in sorted(weights.items()))
    )


def _convert_to_fp32(model: Model) -> Model:
    if (model.precision, model.device.type) == ("fp32", "cpu"):
        return model
    network = copy.deepcopy(model.network).cpu()
    return Model(network, model.tokenizer, model.description, "fp32", model.task_weights, model.openers)


def _resolve_policy(policy: PolicySource, simulator: Simulator) -> ReplyGenerator:
    if isinstance(policy, str | os.PathLike):
        return resolve_agent(policy, simulator.model, "greedy", task_runner=simulator.task_runner)
    if isinstance(policy, ReplyGenerator):
        if not (policy.model and policy.decoder):
            return policy
        model = _convert_to_fp32(policy.model)
        decoder = copy_decoder(model, policy.decoder, is_frozen=True).cpu()
        return Agent(model, decoder, policy.decoding)
    if not callable(policy):
        raise InputError(
            f"`policy` must be an agent, its name, or a function from observations to actions; got {policy!r:.80}."
        )
    return _ObservationPolicy(policy, simulator)
