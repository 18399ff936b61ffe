"""The optimizer step of both pretraining and reinforcement learning."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ndg_rl.errors import InputError
from ndg_rl.jobs.ranks import Ranks

_MAX_GRADIENT_NORM = 1.0


def step_optimizer(
    optimizer: torch.optim.Optimizer,
    losses: Iterable[Tensor],
    sample_count: float,
    clipping_groups: Sequence[Sequence[Tensor]],
    ranks: Ranks,
) -> float:
    """Take one step on the mean loss over all ranks, and return the sum of this rank's `losses`.

    `losses` yields the summed loss of each micro-batch, and `sample_count` is the total over all ranks.
    `clipping_groups` partitions the parameters of `optimizer`. Each group's gradient norm is clipped to 1.
    """
    optimizer.zero_grad()
    loss_sum = 0.0
    for loss in losses:
        (loss / sample_count).backward()
        loss_sum += loss.item()
    ranks.all_reduce_gradients([parameter for group in clipping_groups for parameter in group])
    for parameters in clipping_groups:
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        gradient_norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        if gradient_norm <= _MAX_GRADIENT_NORM:
            continue
        if gradient_norm.isinf():
            # With a very large reward, the squared gradients overflow in float32.
            gradient_norm = torch.nn.utils.get_total_norm([gradient.double() for gradient in gradients])
        if not gradient_norm.isfinite():
            raise InputError(
                f"The gradient norm is no longer finite at --learning-rate {optimizer.defaults['lr']:g}. "
                "Lower --learning-rate or, in RL, the scale of the reward."
            )
        torch.nn.utils.clip_grads_with_norm_(parameters, _MAX_GRADIENT_NORM, gradient_norm, foreach=True)
    optimizer.step()
    return loss_sum
