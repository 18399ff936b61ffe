"""The expected and the actual use of chat endpoints by a training run."""

import math

from ndg_rl.agents.algorithm import Algorithm
from ndg_rl.agents.groups import ForkingAlgorithm, LookAhead
from ndg_rl.agents.settings import DEFAULT_UPDATE_COUNT
from ndg_rl.agents.trainer import Trainer
from ndg_rl.decoding.endpoint_model import EndpointModel
from ndg_rl.endpoint import USAGE_NAMES, get_usage
from ndg_rl.envs.simulator import Simulator
from ndg_rl.jobs.ranks import Ranks
from ndg_rl.rewards.endpoint_judge import EndpointJudge


class UsageMeter:
    """Measures this process's use of endpoints since construction."""

    def __init__(self) -> None:
        self._initial_usage = get_usage()

    def measure_usage(self, ranks: Ranks | None = None) -> dict[str, int]:
        """Return the counts by log key, or {} if all are 0. With `ranks`, this is a collective call that sums them."""
        usage = get_usage() - self._initial_usage
        counts = [usage[name] for name in USAGE_NAMES]
        totals = ranks.all_reduce_sum(counts) if ranks else counts
        keys = [f"openai/{name}" for name in USAGE_NAMES]
        return dict(zip(keys, map(int, totals), strict=True)) if any(totals) else {}


def describe_expected_calls(trainer: Trainer, update_count: int, reply_count: int) -> str | None:
    """Return a message with the number of calls that the rest of a run will make, or None if it uses no endpoint.

    `update_count` and `reply_count` are the progress so far. The estimate assumes that no dialogue ends early.
    """
    algorithm = trainer.algorithm
    if not (calls_per_dialogue := _count_calls_per_dialogue(algorithm.simulator)):
        return None
    settings, dialogue_count = (
        algorithm.settings,
        _count_dialogues_per_update(algorithm) * trainer.ranks.world_size,
    )
    update_calls = math.ceil(dialogue_count * calls_per_dialogue)
    validation_calls = math.ceil(trainer.validator.max_dialogue_count * calls_per_dialogue)
    message = (
        f"Chat endpoint: expect about {update_calls:,} calls per update (--batch) and {validation_calls:,} per "
        f"validation (--validation-dialogues, --validate-every)"
    )
    remaining_counts = [settings.updates - update_count] if settings.updates else []
    if settings.replies:
        replies_per_update = dialogue_count * _count_agent_turns(algorithm.simulator)
        remaining_counts.append(math.ceil((settings.replies - reply_count) / replies_per_update))
    if settings.minutes and not remaining_counts:
        return f"{message}. The total depends on the server's speed; --updates limits it."
    end_update = update_count + max(min(remaining_counts, default=DEFAULT_UPDATE_COUNT - update_count), 0)
    validation_count = (not update_count) + sum(
        update % settings.validate_every == 0 or update in (settings.warm_up, end_update)
        for update in range(update_count + 1, end_update + 1)
    )
    rl_update_count = max(end_update - max(update_count, settings.warm_up), 0)
    total_calls = rl_update_count * update_calls + validation_count * validation_calls
    return f"{message}, or {total_calls:,} in total. Early endings and the cache reduce that."


def _count_agent_turns(simulator: Simulator) -> int:
    return math.ceil(simulator.max_turns / (1 if simulator.partner is None else 2))


def _count_calls_per_dialogue(simulator: Simulator) -> float:
    pool = simulator.partner_pool
    partners = pool.generators if pool else [simulator.partner]
    weights = [member.weight for member in pool.members] if pool else [1.0]
    endpoint_weight = sum(
        weight
        for partner, weight in zip(partners, weights, strict=True)
        if isinstance(partner, EndpointModel)
    )
    partner_turn_count = simulator.max_turns // 2 + simulator.task_runner.task.partner_opens
    judge_count = sum(isinstance(reward, EndpointJudge) for reward in simulator.scorer.components.values())
    return endpoint_weight / sum(weights) * partner_turn_count + judge_count * _count_agent_turns(simulator)


def _count_dialogues_per_update(algorithm: Algorithm) -> int:
    """Return the number of full-length dialogues that have as many steps as one update of one rank."""
    if not isinstance(algorithm, ForkingAlgorithm):
        return algorithm.local_batch_size
    group_size, depth = algorithm.options.candidates, algorithm.depth
    if isinstance(algorithm, LookAhead):
        copy_count, steps_per_state = (
            group_size**depth,
            sum(group_size ** (level + 1) for level in range(depth)),
        )
    else:
        copy_count, steps_per_state = group_size, group_size * (1 if depth == algorithm.max_steps else depth)
    return max(algorithm.local_batch_size // copy_count, 1) * steps_per_state
