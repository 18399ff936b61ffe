"""Algorithms that fork a dialogue and compare candidates: GRPO, and the look-ahead of Li's 2016 talk."""

from collections.abc import Callable

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from ndg_rl.agents.algorithm import Algorithm, build_clipped_loss, pad_samples
from ndg_rl.agents.estimators import (
    center_costs,
    compute_first_occurrence_mask,
    compute_lookahead_values,
    compute_rloo_advantages,
    compute_state_advantages,
    compute_tie_mask,
    forward_fill_returns,
)
from ndg_rl.agents.options import ForkOptions, GrpoOptions
from ndg_rl.agents.protocol import TrainablePolicy
from ndg_rl.agents.settings import TrainSettings
from ndg_rl.envs.dialogues import Dialogues
from ndg_rl.envs.simulator import BoolArray, Simulator, Transition
from ndg_rl.errors import InputError
from ndg_rl.kernels.packing import Indices
from ndg_rl.rollout import run_rollout

_MAX_LEAF_COUNT = 4096


class ForkingAlgorithm(Algorithm):
    @property
    def depth(self) -> int:
        """The number of steps over which a candidate's return is summed."""
        return min(self.options.depth or self.max_steps, self.max_steps) if self.settings.gamma else 1

    def expand_states[Output](
        self,
        root_dialogues: Dialogues,
        expand_function: Callable[[Dialogues], tuple[Output, Transition]],
        max_steps: int | None = None,
    ) -> list[Output]:
        """Call `expand_function` on the states at each step of a rollout from `root_dialogues`. Return its outputs.

        It also returns a transition with `candidates` rows per state. The first of them continues the dialogue.
        """

        def run_step(
            states: Dialogues, row_indices: Indices, step_index: int
        ) -> tuple[Output, Dialogues, BoolArray]:
            output, transition = expand_function(states)
            first_indices = np.arange(len(states)) * self.options.candidates
            return output, transition.dialogues.take(first_indices), transition.done[first_indices]

        return [output for _, output in run_rollout(root_dialogues, run_step, max_steps)]

    def collect_candidates(self, seed: int) -> tuple[TensorDictBase, Tensor]:
        """Return the training samples and their dialogues' `[D, S]` returns without KL. A state's forks are adjacent.

        If `depth` reaches the end of the dialogue, the candidates are complete dialogues from one opener, and all
        their replies are samples. Otherwise every state is forked, and its first candidate continues the dialogue.
        """
        settings, group_size = self.settings, self.options.candidates
        is_full_depth = self.depth == self.max_steps
        use_greedy_candidate = self.options.greedy_candidate == "on" or (
            self.options.greedy_candidate == "auto" and not settings.gamma
        )

        def play_forks(states: Dialogues) -> tuple[list[TensorDictBase], Transition]:
            forked_dialogues = states.fork(group_size)
            greedy_mask = np.arange(len(forked_dialogues)) % group_size == 0 if use_greedy_candidate else None
            steps = self.play(forked_dialogues, self.depth, greedy_mask)
            return [step.samples for step in steps], steps[0].transition

        root_dialogues, step_samples, dialogue_offset = self.start(seed, group_size), [], 0
        for fork_samples in self.expand_states(root_dialogues, play_forks, 1 if is_full_depth else None):
            step_samples += [
                samples.set("dialogue", samples["dialogue"] + dialogue_offset) for samples in fork_samples
            ]
            dialogue_offset += len(fork_samples[0])
        samples = TensorDictBase.cat(step_samples)
        returns = self.compute_reward_returns(samples, group_size)
        return samples if is_full_depth or self.depth == 1 else samples[samples["step"] == 0], returns


class Grpo(ForkingAlgorithm):
    """GRPO (Shao et al. 2024). A candidate's baseline is the mean return of the other candidates of its state.

    Advantages are normalized over the entire update, because normalizing within a group would bias the gradient.
    If a group's returns are equal, its advantages are 0, so no backward pass runs for the KL penalty alone.
    """

    reuses_samples = skips_zero_advantages = True
    Options = GrpoOptions

    def __init__(
        self, simulator: Simulator, policy: TrainablePolicy, settings: TrainSettings, local_batch_size: int
    ) -> None:
        super().__init__(simulator, policy, settings, local_batch_size)
        self.loss = build_clipped_loss(policy, self.options.clip)

    def collect(self, update: int, seed: int) -> TensorDictBase:
        samples, returns = self.collect_candidates(seed)
        indices, group_size = (samples["dialogue"], samples["step"]), self.options.candidates
        step_mask = self.scatter_by_step(samples, samples["step"] >= 0)
        group_returns, group_kl_penalties = (
            values.unflatten(0, (-1, group_size)).mT
            for values in (
                forward_fill_returns(returns, step_mask, self.side_count),
                self.scatter_by_step(samples, samples["kl_penalty"]),
            )
        )
        advantages = compute_rloo_advantages(group_returns - group_kl_penalties).mT.flatten(0, 1)[indices]
        group_indices = samples["dialogue"] // group_size
        # Below full depth, or with one step, the samples of a group already share one state.
        if self.options.credit == "state" and self.depth == self.max_steps > 1:
            state_ids = (group_indices * self.max_steps + samples["step"]) * len(samples) + samples[
                "history_id"
            ]
            advantages = advantages + compute_state_advantages(returns[indices], state_ids)
        tie_mask = compute_tie_mask(group_returns)
        self.statistics.add(tied_groups=tie_mask.all(1))
        advantages = advantages.masked_fill(tie_mask[group_indices, samples["step"]], 0)
        return samples.set("advantage", advantages[:, None])

    def forward(self, samples: TensorDictBase) -> Tensor:
        return self.loss(samples)["loss_objective"]


class LookAhead(ForkingAlgorithm):
    """An algorithm that maximizes the expected return of a sampled tree, with gradients through candidate weights.

    A sample is one tree, with its nodes in breadth-first order along the second axis.
    """

    Options = ForkOptions

    def __init__(
        self, simulator: Simulator, policy: TrainablePolicy, settings: TrainSettings, local_batch_size: int
    ) -> None:
        super().__init__(simulator, policy, settings, local_batch_size)
        if self.depth > 12 or self.options.candidates**self.depth > _MAX_LEAF_COUNT:
            raise InputError(
                f"The look-ahead tree has candidates ** depth = {self.options.candidates} ** {self.depth} leaves; "
                f"expected at most {_MAX_LEAF_COUNT}. Lower --depth or --candidates."
            )
        self._level_sizes = [self.options.candidates ** (level + 1) for level in range(self.depth)]

    def collect(self, update: int, seed: int) -> TensorDictBase:
        root_dialogues = self.start(seed, self._level_sizes[-1])
        trees = TensorDictBase.cat(self.expand_states(root_dialogues, self._sample_trees))
        nodes = trees[node_mask := trees["step_mask"]]
        nodes["reward"] = self.compute_penalized_rewards(nodes, node_mask.nonzero()[:, 0])
        return pad_samples(nodes, node_mask.nonzero(as_tuple=True), trees.shape)

    def _sample_trees(self, states: Dialogues) -> tuple[TensorDictBase, Transition]:
        """Return a `[B, nodes]` tree per state, zero-padded below terminal nodes, and the first level's transition."""
        steps = self.play(states, self.depth, branch_count=self.options.candidates)
        nodes = TensorDictBase.cat([step.samples for step in steps])
        level_sizes = nodes["step"].new_tensor(self._level_sizes)
        node_level_sizes, level_offsets = (
            level_sizes[nodes["step"]],
            (level_sizes.cumsum(0) - level_sizes)[nodes["step"]],
        )
        indices = nodes["dialogue"] // node_level_sizes, level_offsets + nodes["dialogue"] % node_level_sizes
        return pad_samples(nodes, indices, (len(states), sum(self._level_sizes))), steps[0].transition

    def _split_levels(self, values: Tensor) -> list[Tensor]:
        levels = values.split(self._level_sizes, 1)
        return [level.unflatten(1, (-1, self.options.candidates)) for level in levels]

    def forward(self, samples: TensorDictBase) -> Tensor:
        node_mask = samples["step_mask"]
        nodes = samples[node_mask]
        # Weights use the geometric mean over tokens. Otherwise short replies would dominate the softmax.
        mean_log_probs = self.policy.log_probs(nodes).sum(-1) / nodes["token_mask"].sum(-1)
        scores = self._split_levels(
            mean_log_probs.new_zeros(samples.shape).masked_scatter(node_mask, mean_log_probs)
        )
        scores = [
            level_scores.masked_fill(~compute_first_occurrence_mask(actions), -torch.inf)
            for level_scores, actions in zip(scores, self._split_levels(samples["action"]), strict=True)
        ]
        kl_penalties = map(center_costs, self._split_levels(samples["kl_penalty"]), scores, strict=True)
        node_rewards = samples["reward"] - torch.cat([level.flatten(1) for level in kl_penalties], 1)
        rewards, gamma = self._split_levels(node_rewards), self.settings.gamma
        if self.side_count == 1:
            return -compute_lookahead_values(scores, rewards, gamma).sum()
        # Each side optimizes its own turns for its own rewards. One of its steps spans two levels.
        other_side_rewards = samples["other_side_reward"] / max(gamma, 1e-9) ** 0.5
        loss = mean_log_probs.new_zeros(())
        for side in range(2):
            side_mask = samples["side"] == side
            side_scores = [
                level_scores.where(level_mask, level_scores.detach())
                for level_scores, level_mask in zip(scores, self._split_levels(side_mask), strict=True)
            ]
            side_rewards = self._split_levels(node_rewards.where(side_mask, other_side_rewards))
            loss = loss - compute_lookahead_values(side_scores, side_rewards, gamma**0.5).sum()
        return loss
