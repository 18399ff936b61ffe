"""A bound on the KL divergence between the policies before and after one update."""

import math
from collections.abc import Mapping

import torch
from tensordict import TensorDictBase
from torch import Tensor

from ndg_rl.agents.estimators import estimate_update_kl
from ndg_rl.agents.protocol import TrainablePolicy
from ndg_rl.jobs.ranks import Ranks

_MAX_BACKTRACK_COUNT = 3
_TARGET_FRACTION = 0.5
"""The fraction of `max_kl` that backtracking and the learning rate aim for, so that most updates are within it."""
_MAX_RATE_GROWTH, _MIN_RATE_FACTOR = 1.25, 0.1


class TrustRegion:
    """Backtracks an update that exceeds `max_kl` nats per reply, as TRPO's line search does (Schulman et al. 2015).

    PPO's clipping only removes a token's gradient, so it does not bound the change of the policy.
    """

    def __init__(self, policy: TrainablePolicy, max_kl: float, ranks: Ranks) -> None:
        self.policy, self.max_kl, self.ranks = policy, max_kl, ranks
        self.learning_rate_scale = torch.ones((), dtype=torch.float64)
        """The factor, at most 1, on the learning rate of the next update. It is a tensor, to be checkpointed."""

    @torch.no_grad()
    def constrain_update(self, old_weights: Mapping[str, Tensor], samples: TensorDictBase) -> float:
        """Move the policy back towards `old_weights` until it is within `max_kl` on `samples`. Return the final KL.

        `samples` must have been sampled with `old_weights`. This is a collective call.
        """
        kl = self._measure_kl(samples)
        self.learning_rate_scale.mul_(min(self._compute_step_factor(kl), _MAX_RATE_GROWTH)).clamp_(max=1)
        for _ in range(_MAX_BACKTRACK_COUNT):
            if kl <= self.max_kl:
                break
            self._scale_step(old_weights, self._compute_step_factor(kl))
            kl = self._measure_kl(samples)
        if kl <= self.max_kl:
            return kl
        self._scale_step(old_weights, 0.0)
        return 0.0

    def _compute_step_factor(self, kl: float) -> float:
        """Return the factor on the step that would give the target KL. For small steps, KL is quadratic in it."""
        factor = math.sqrt(_TARGET_FRACTION * self.max_kl / max(kl, 1e-12))
        return factor if factor > _MIN_RATE_FACTOR else _MIN_RATE_FACTOR

    def _scale_step(self, old_weights: Mapping[str, Tensor], factor: float) -> None:
        for name, weight in self.policy.get_trainable_parameters().items():
            weight.lerp_(old_weights[name], 1 - factor)

    def _measure_kl(self, samples: TensorDictBase) -> float:
        kl_sum = 0.0
        if len(samples):
            kl_sum = (
                estimate_update_kl(self.policy.log_probs(samples), samples["action_log_prob"]).sum().item()
            )
        kl_sum, reply_count = self.ranks.all_reduce_sum([kl_sum, len(samples)])
        return kl_sum / max(reply_count, 1)
