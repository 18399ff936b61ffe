"""The training stages of Li et al. 2016. Their first stage is the supervised model that every run starts from."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from ndg_rl.agents.algorithm import Algorithm
from ndg_rl.agents.estimators import compute_mixer_loss, compute_mixer_prefix_length, compute_rloo_advantages
from ndg_rl.agents.options import PaperOptions
from ndg_rl.agents.protocol import TrainablePolicy
from ndg_rl.agents.settings import TrainSettings
from ndg_rl.corpus import read_split, sample_items
from ndg_rl.envs.dialogues import PARTNER_STREAM, Dialogues
from ndg_rl.envs.openers import MAX_OPENER_COUNT, History
from ndg_rl.envs.simulator import Simulator
from ndg_rl.models.streams import fold_in, seeded
from ndg_rl.rewards import paper
from ndg_rl.rewards.contract import Scorer
from ndg_rl.rewards.scoring import score

_INITIAL_MAX_TURNS = 2
_OPENER_POOL_SIZE = 8192
_MAX_PREFIX_LENGTH = 10


def select_easiest_openers(simulator: Simulator, fraction: float, seed: int) -> list[History]:
    """Return the `fraction` of at most 8,192 openers with the lowest probability of a dull reply."""
    openers = simulator.openers or simulator.start(seeded(seed, np.arange(_OPENER_POOL_SIZE))).histories
    openers = sample_items(openers, _OPENER_POOL_SIZE, seed)
    messages = [history[-1] for history in openers]
    ease_scores = score(
        [()] * len(openers), messages, paper.EASE, simulator.model, dull_replies=simulator.dull_replies.texts
    )
    opener_count = max(round(fraction * len(openers)), 1)
    return [openers[index] for index in np.argsort(-ease_scores, kind="stable")[:opener_count]]


class PaperStages(Algorithm):
    """REINFORCE with a learned baseline, in two stages.

    The first stage (MIXER) rewards only mutual information. The first L tokens of a reply are teacher-forced from a
    human reply and use the likelihood loss, and L anneals to 0. The second stage simulates dialogues whose turn limit
    increases from 2 to `max_turns`.
    """

    uses_critic = True
    Options = PaperOptions

    def __init__(
        self, simulator: Simulator, policy: TrainablePolicy, settings: TrainSettings, local_batch_size: int
    ) -> None:
        super().__init__(simulator, policy, settings, local_batch_size)
        # A task defines its own openers, so they are not filtered.
        openers = (
            simulator.openers
            if simulator.task_runner.has_goal
            else select_easiest_openers(simulator, self.options.opener_share, settings.seed)
        )
        self.simulator = simulator.replace(openers=openers)
        self._final_max_turns = simulator.max_turns
        self._mixer_simulator = simulator.replace(scorer=Scorer(paper.COHERENCE), partner=None, max_turns=1)
        self._examples: list[tuple[History, str]] = []
        if settings.data and Path(settings.data).is_dir() and not simulator.task_runner.has_goal:
            transcripts = (
                [turn.text for turn in dialogue] for dialogue in read_split(settings.data, "train")
            )
            examples = (
                (tuple(texts[max(turn_index - 2, 0) : turn_index]), texts[turn_index])
                for texts in transcripts
                for turn_index in range(1, len(texts))
            )
            self._examples = sample_items(examples, MAX_OPENER_COUNT)

    def collect(self, update: int, seed: int) -> TensorDictBase:
        if update < self.options.mixer_updates:
            prefix_length = compute_mixer_prefix_length(
                update, self.options.mixer_updates, _MAX_PREFIX_LENGTH
            )
            return self._collect_mixer_samples(seed, prefix_length)
        curriculum_level = (update - self.options.mixer_updates) // self.options.curriculum_updates
        self.simulator.max_turns = min(_INITIAL_MAX_TURNS + curriculum_level, self._final_max_turns)
        dialogues = self.start(seed, self.options.candidates).fork(self.options.candidates)
        samples = TensorDictBase.cat([step.samples for step in self.play(dialogues)])
        returns = self.returns(samples, self.options.candidates)
        return self._add_targets(samples, returns[samples["dialogue"], samples["step"]], 0)

    def _sample_examples(self, seed: int, example_count: int) -> tuple[Dialogues, Sequence[str]]:
        """Return dialogues and their target replies, from the corpus or, without one, from the supervised model."""
        keys, simulator = seeded(seed, np.arange(example_count)), self._mixer_simulator
        if not self._examples:
            dialogues = simulator.start(keys)
            agent, reply_keys = simulator.resolve_agent("supervised"), fold_in(keys, PARTNER_STREAM)
            return dialogues, simulator.generate_replies(agent, dialogues, reply_keys).texts
        examples = (self._examples[key % len(self._examples)] for key in keys.tolist())
        histories, replies = zip(*examples, strict=True)
        return simulator.start(keys, histories), replies

    def _collect_mixer_samples(self, seed: int, prefix_length: int) -> TensorDictBase:
        dialogues, replies = self._sample_examples(seed, self.local_batch_size * self.max_steps)
        samples, _ = self.act(dialogues, self._mixer_simulator, prefix=(replies, prefix_length))
        rewards = self.compute_penalized_rewards(samples, torch.arange(len(samples)))
        return self._add_targets(samples, rewards - samples["kl_penalty"], prefix_length)

    @torch.no_grad()
    def _add_targets(self, samples: TensorDictBase, returns: Tensor, prefix_length: int) -> TensorDictBase:
        assert self.critic is not None
        forced_mask = torch.arange(samples["action"].shape[1]).expand(len(samples), -1) < prefix_length
        advantages = returns[:, None] - self.critic.estimate_values(samples)
        # The mean return shifts between stages faster than the critic adapts, so its mean error is also subtracted.
        step_indices = samples.get("step", returns.new_zeros(len(returns), dtype=torch.long))
        for step_index in step_indices.unique():
            if (step_mask := step_indices == step_index).sum() > 1:
                advantages[step_mask, 0] = compute_rloo_advantages(advantages[step_mask, 0])
        return samples.update(
            {"value_target": returns[:, None], "advantage": advantages, "forced_mask": forced_mask}
        )

    def forward(self, samples: TensorDictBase) -> Tensor:
        assert self.critic is not None
        value_errors = self.critic.estimate_values(samples) - samples["value_target"]
        return value_errors.square().sum() + compute_mixer_loss(
            self.policy.log_probs(samples), samples["advantage"], samples["forced_mask"]
        )
