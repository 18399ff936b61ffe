"""REINFORCE with a learned baseline, and PPO, built on TorchRL's advantage estimator and losses."""

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives import ReinforceLoss
from torchrl.objectives.value import GAE

from ndg_rl.agents.algorithm import Algorithm, build_clipped_loss, pad_samples
from ndg_rl.agents.options import PpoOptions
from ndg_rl.agents.protocol import TrainablePolicy
from ndg_rl.agents.settings import TrainSettings
from ndg_rl.envs.simulator import Simulator


class ActorCritic(Algorithm):
    """An algorithm that collects complete dialogues and estimates advantages by GAE (Schulman et al. 2016)."""

    uses_critic = True

    def __init__(
        self, simulator: Simulator, policy: TrainablePolicy, settings: TrainSettings, local_batch_size: int
    ) -> None:
        super().__init__(simulator, policy, settings, local_batch_size)
        self.advantage = GAE(
            gamma=settings.gamma,
            # With λ = 1, the advantage is the return minus the critic's estimate.
            lmbda=getattr(self.options, "gae_lambda", 1.0),
            value_network=self.critic,
            vectorized=False,
            deactivate_vmap=True,
            device=simulator.model.device,
        )

    def collect(self, update: int, seed: int) -> TensorDictBase:
        return self._add_advantages(
            TensorDictBase.cat([step.samples for step in self.play(self.start(seed))])
        )

    @torch.no_grad()
    def _add_advantages(self, samples: TensorDictBase) -> TensorDictBase:
        """Add `"advantage"` and `"value_target"` to `samples`, by GAE over each side's trajectory.

        There is no reward after the turn limit, so truncation is treated as termination and never bootstraps.
        """
        dialogue_indices, step_indices, side_count = samples["dialogue"], samples["step"], self.side_count
        indices = dialogue_indices * side_count + step_indices % side_count, step_indices // side_count
        rewards = self.compute_step_rewards(samples)[dialogue_indices, step_indices, None]
        trajectories = pad_samples(
            samples.select("observation", "elapsed").set("reward", rewards),
            indices,
            (self.local_batch_size * side_count, int(indices[1].max()) + 2),
        )
        batch, next_steps = trajectories[:, :-1].select("observation", "elapsed"), trajectories[:, 1:]
        done = ~next_steps["step_mask"][..., None]
        step_results = {"done": done, "terminated": done, "reward": trajectories["reward"][:, :-1]}
        self.advantage(batch.set("next", next_steps.select("observation", "elapsed").update(step_results)))
        samples.update(batch.select("advantage", "value_target")[indices])
        kl_penalties = samples["kl_penalty"][:, None]
        return samples.set("advantage", samples["advantage"] - (kl_penalties - kl_penalties.mean()))


class Reinforce(ActorCritic):
    """REINFORCE (Williams 1992). The advantage is the discounted return minus the critic's estimate."""

    def __init__(
        self, simulator: Simulator, policy: TrainablePolicy, settings: TrainSettings, local_batch_size: int
    ) -> None:
        super().__init__(simulator, policy, settings, local_batch_size)
        policy.is_per_token = False
        self.loss = ReinforceLoss(
            policy, self.critic, functional=False, loss_critic_type="l2", reduction="sum"
        )

    def forward(self, samples: TensorDictBase) -> Tensor:
        loss_terms = self.loss(samples)
        return loss_terms["loss_actor"] + loss_terms["loss_value"]


class Ppo(ActorCritic):
    """Proximal policy optimization (Schulman et al. 2017), with a clipped probability ratio per token."""

    reuses_samples = True
    Options = PpoOptions

    def __init__(
        self, simulator: Simulator, policy: TrainablePolicy, settings: TrainSettings, local_batch_size: int
    ) -> None:
        super().__init__(simulator, policy, settings, local_batch_size)
        self.loss = build_clipped_loss(policy, self.options.clip)

    def forward(self, samples: TensorDictBase) -> Tensor:
        assert self.critic is not None
        value_errors = self.critic.estimate_values(samples) - samples["value_target"]
        return self.loss(samples)["loss_objective"] + value_errors.square().sum()
