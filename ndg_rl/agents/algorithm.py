"""The interface between the training loop and an algorithm, and the code that all algorithms share.

Every algorithm assigns a reply the same return, G_t = Σ_k γ^k (r − frequency penalty)_{t+k} − β KL_t. The sum ends
with the dialogue. If the agent controls both sides of a task, the sum covers only the replies of one side. The KL of
later replies is not in the sum, so that ending a dialogue saves no penalty.
Shapes use N for samples, D for dialogues and S for steps.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import ClipPPOLoss

from ndg_rl.agents.estimators import (
    compute_discounted_returns,
    compute_kl_penalty,
    compute_proportional_penalty,
)
from ndg_rl.agents.frequency import compute_frequency_scores
from ndg_rl.agents.policy import Critic
from ndg_rl.agents.protocol import TrainablePolicy
from ndg_rl.agents.settings import TrainSettings
from ndg_rl.agents.statistics import Statistics
from ndg_rl.envs.adapters.torchrl_env import build_transition_entries
from ndg_rl.envs.dialogues import AGENT_STREAM, Dialogues
from ndg_rl.envs.simulator import BoolArray, Simulator, Transition
from ndg_rl.jobs.ranks import Ranks
from ndg_rl.kernels.packing import Indices
from ndg_rl.models.observations import to_tensordict_entries
from ndg_rl.models.streams import fold_in, seeded
from ndg_rl.rollout import run_rollout


class Step(NamedTuple):
    """The result of one policy step in a batch of dialogues."""

    samples: TensorDict
    """The observations, actions, log-probabilities and rewards, with one row per dialogue."""
    transition: Transition


class Algorithm(nn.Module):
    """The base class of RL algorithms. `collect` returns an update's samples, and `forward` their summed loss.

    Parameters and buffers that a subclass adds are trained and checkpointed. A subclass must keep no other state
    between updates, or a resumed run will differ from an uninterrupted one.
    """

    uses_critic = False
    reuses_samples = False
    """Whether an update is split into minibatches, with one optimizer step each. Otherwise it is a single step."""
    skips_zero_advantages = False
    """Whether a sample with an `"advantage"` of 0 has no gradient, so that the trainer omits it from `forward`."""
    ranks: Ranks | None = None
    """The process group, which the trainer sets after construction. None means a single process."""

    @dataclass(frozen=True)
    class _NoOptions:
        pass

    Options: ClassVar[type] = _NoOptions
    """The dataclass of `self.options`. A field from `agents.options` is set by its flag, any other by `--options`."""

    def __init__(
        self, simulator: Simulator, policy: TrainablePolicy, settings: TrainSettings, local_batch_size: int
    ) -> None:
        """Initialize the algorithm. `local_batch_size` is this process's part of `settings.batch`."""
        super().__init__()
        self.simulator, self.policy, self.settings = simulator, policy, settings
        self.local_batch_size = local_batch_size
        self.options: Any = settings.build_options(self.Options)
        policy.is_per_token = True
        self.critic = (
            Critic(simulator.model, seed=settings.seed, use_elapsed=True, task=simulator.task_runner.task)
            if self.uses_critic
            else None
        )
        self.kl_weight, self.statistics = settings.kl_weight, Statistics()

    @property
    def max_steps(self) -> int:
        """An upper bound on the `"step"` indices of a dialogue. A step is a turn or a tool call of the agent."""
        simulator, turns_per_side = self.simulator, math.ceil(self.simulator.max_turns / 2)
        if simulator.partner is None and not simulator.task_runner.has_tools:
            return simulator.max_turns
        return (
            turns_per_side
            * simulator.task_runner.max_steps_per_turn
            * (2 if simulator.partner is None else 1)
        )

    @property
    def side_count(self) -> int:
        """The number of separately rewarded sides that the agent controls: 1 or 2."""
        return 1 + self.simulator.has_per_side_rewards

    def collect(self, update: int, seed: int) -> TensorDictBase:
        """Return a batch of samples, which must be a deterministic function of `seed` and the weights.

        If the batch has an `"advantage"` entry, the trainer normalizes it to unit root mean square.
        """
        raise NotImplementedError(f"{type(self).__name__} must define collect(self, update, seed)")

    def forward(self, samples: TensorDictBase) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, samples)")

    def start(self, seed: int, copies: int = 1) -> Dialogues:
        """Return enough new dialogues to fill the local batch after each is forked `copies` times."""
        return self.simulator.start(seeded(seed, np.arange(max(self.local_batch_size // copies, 1))))

    def act(
        self,
        dialogues: Dialogues,
        simulator: Simulator | None = None,
        greedy_mask: BoolArray | None = None,
        prefix: tuple[Sequence[str], int] | None = None,
    ) -> Step:
        """Sample one reply per dialogue and step `simulator`, which defaults to `self.simulator`.

        `greedy_mask` and `prefix` are as in `TrainablePolicy.sample`.
        """
        observation = self.simulator.observe(dialogues)
        utterances, policy_entries = self.policy.sample(
            dialogues, observation, fold_in(dialogues.keys, AGENT_STREAM), greedy_mask, prefix
        )
        transition = (simulator or self.simulator).step(dialogues, utterances)
        self.statistics.add_transition(transition)
        self.statistics.add(truncated_replies=self.policy.find_truncated_replies(policy_entries))
        entries = {
            **policy_entries,
            **to_tensordict_entries(self.simulator.model, observation),
            **build_transition_entries(self.simulator, transition),
            "utterance": utterances.tokens,
            "side": dialogues.sides,
            "elapsed": (dialogues.turn_counts / self.simulator.max_turns).astype(np.float32),
            "on_policy": np.full(len(dialogues), not (prefix and prefix[1]))
            & (True if greedy_mask is None else ~greedy_mask),
        }
        return Step(TensorDict(entries, [len(dialogues)], self.simulator.model.device), transition)

    def play(
        self,
        dialogues: Dialogues,
        max_steps: int | None = None,
        greedy_mask: BoolArray | None = None,
        branch_count: int = 1,
    ) -> list[Step]:
        """Call `act` until every dialogue has ended, or `max_steps` times.

        The samples of each step get the index entries `"dialogue"` and `"step"`. If `branch_count` is above 1, each
        step first forks its dialogues, and `"dialogue"` is a node's index in its level, as in `run_rollout`.
        Otherwise, if two sides are rewarded separately, the first side's steps have even indices and the other's odd.
        """
        first_sides, step_counts = dialogues.sides, np.zeros((len(dialogues), 2), np.int64)

        def number_steps(states: Dialogues, rows: Indices) -> dict[str, Indices]:
            # After a tool call the same side acts again, so the sides need not alternate.
            parities = states.sides ^ first_sides[rows]
            steps, other_steps = (
                2 * step_counts[rows, parity] + parity for parity in (parities, 1 - parities)
            )
            step_counts[rows, parities] += 1
            return {"step": steps, "other_side_step": other_steps - 2}

        def step(states: Dialogues, rows: Indices, step_index: int) -> tuple[Step, Dialogues, BoolArray]:
            samples, transition = self.act(
                states.fork(branch_count) if branch_count > 1 else states,
                greedy_mask=None if greedy_mask is None else greedy_mask[rows],
            )
            samples.update({"dialogue": rows, "step": np.full_like(rows, step_index)})
            if self.side_count == 2 and branch_count == 1:
                samples.update(number_steps(states, rows))
            samples["history_id"] = _number_histories(states.histories).repeat(branch_count)
            return Step(samples, transition), transition.dialogues, transition.done

        return [
            output for _, output in run_rollout(dialogues, step, max_steps or self.max_steps, branch_count)
        ]

    def compute_penalized_rewards(self, samples: TensorDictBase, state_ids: Tensor) -> Tensor:
        """Return `[N]` r minus the proportional penalty. Add `"reference_log_prob"` and `"kl_penalty"` to `samples`.

        `samples` must contain all replies of the update. Replies with equal `state_ids` are alternatives, so they do
        not count towards each other's frequency. This is a collective call: frequencies are counted over all ranks.
        """
        log_probs, rewards = samples["action_log_prob"].sum(-1), samples["reward"]
        samples["reference_log_prob"] = reference_log_probs = self.policy.reference_log_probs(samples)
        samples["kl_penalty"] = compute_kl_penalty(log_probs, reference_log_probs, self.kl_weight)
        tokens = samples["utterance"].cpu().numpy()
        frequency_scores = rewards.new_tensor(
            compute_frequency_scores(self.simulator.model, tokens, state_ids.cpu().numpy(), self.ranks)
        )
        # KL and entropy are expectations under the policy, so greedy and teacher-forced replies would bias them.
        is_on_policy = samples.get("on_policy", torch.ones_like(rewards, dtype=torch.bool))
        self.statistics.add(
            kl=compute_kl_penalty(log_probs, reference_log_probs)[is_on_policy],
            entropy=-log_probs[is_on_policy],
            stock=frequency_scores,
            length=samples["token_mask"].sum(-1),
        )
        costs = (
            self.settings.effective_stock_weight * frequency_scores
            - self.settings.effective_likelihood_weight * reference_log_probs
        )
        return rewards - compute_proportional_penalty(rewards, costs)

    def scatter_by_step(self, samples: TensorDictBase, values: Tensor) -> Tensor:
        """Scatter the `[N]` `values` into a `[D, S]` tensor of zeros, at the dialogue and step of each sample."""
        step_values = values.new_zeros(int(samples["dialogue"].max()) + 1, self.max_steps)
        step_values[samples["dialogue"], samples["step"]] = values
        return step_values

    def compute_step_rewards(self, samples: TensorDictBase, group_size: int = 1) -> Tensor:
        """Return the `[D, S]` rewards of `samples` from `play`, with all penalties except KL.

        Each `group_size` consecutive dialogues are forks of one state.
        """
        state_ids = samples["dialogue"] // group_size * self.max_steps + samples["step"]
        rewards = self.scatter_by_step(samples, self.compute_penalized_rewards(samples, state_ids))
        if self.side_count == 2:
            # The other side's outcome goes to its last step, if it has taken one.
            other_steps = samples.get("other_side_step", samples["step"] - 1)
            indices = samples["dialogue"], other_steps.clamp(min=0)
            rewards.index_put_(indices, samples["other_side_reward"] * (other_steps >= 0), accumulate=True)
        return rewards

    def compute_reward_returns(self, samples: TensorDictBase, group_size: int = 1) -> Tensor:
        """Return the `[D, S]` discounted sums of `compute_step_rewards`."""
        rewards = self.compute_step_rewards(samples, group_size)
        return compute_discounted_returns(rewards, self.settings.gamma, self.side_count)

    def returns(self, samples: TensorDictBase, group_size: int = 1) -> Tensor:
        """Return the `[D, S]` returns of `samples`: `compute_reward_returns` minus each reply's own KL penalty."""
        returns = self.compute_reward_returns(samples, group_size)
        return returns - self.scatter_by_step(samples, samples["kl_penalty"])


def _number_histories(histories: Sequence[tuple[str, ...]]) -> Indices:
    """Return `[B]` ids that are equal exactly where `histories` are."""
    ids: dict[tuple[str, ...], int] = {}
    return np.array([ids.setdefault(history, len(ids)) for history in histories])


def pad_samples(samples: TensorDictBase, indices: tuple[Tensor, ...], shape: Sequence[int]) -> TensorDictBase:
    """Return a batch of `shape` with `samples` at `indices` and zeros elsewhere. `"step_mask"` is true at `indices`."""
    padded_samples = samples.new_zeros(*shape)
    padded_samples[indices] = samples
    padded_samples["step_mask"] = torch.zeros(*shape, dtype=torch.bool, device=samples.device)
    padded_samples["step_mask"][indices] = True
    return padded_samples


def build_clipped_loss(policy: TrainablePolicy, clip_epsilon: float) -> ClipPPOLoss:
    """Return PPO's clipped objective for `policy`, with one ratio per token, summed over `"token_mask"`."""
    loss = ClipPPOLoss(
        policy, None, clip_epsilon=clip_epsilon, entropy_bonus=False, functional=False, reduction="sum"
    )
    loss.loss_mask_key = "token_mask"
    return loss
