"""Tests of the optimizer step that pretraining and RL share."""

import pytest
import torch

from ndg_rl import InputError
from ndg_rl.jobs.optimization import step_optimizer
from ndg_rl.jobs.ranks import Ranks


@pytest.mark.parametrize("loss_scale", [1.0, 1e30])
def test_step_averages_micro_batches_and_clips_each_group(loss_scale):
    """The mean gradients are `loss_scale` × (3, 4), whose norm is clipped to 1, and 0.5, which is not clipped."""
    clipped_weight, unclipped_weight, unused_weight = (
        torch.zeros(size, requires_grad=True) for size in (2, 1, 3)
    )
    losses = (
        loss_scale * clipped_weight @ torch.tensor([6.0, 8.0]) + unclipped_weight.sum() + 7 for _ in range(2)
    )
    optimizer = torch.optim.SGD([clipped_weight, unclipped_weight, unused_weight], lr=1)
    assert (
        step_optimizer(
            optimizer, losses, 4, [[clipped_weight], [unclipped_weight], [unused_weight]], Ranks("cpu")
        )
        == 14
    )
    assert [*clipped_weight.tolist(), unclipped_weight.item()] == pytest.approx([-0.6, -0.8, -0.5])


def test_step_rejects_non_finite_gradient_and_keeps_weights():
    weight = torch.zeros(2, requires_grad=True)
    with pytest.raises(InputError, match=r"no longer finite at --learning-rate 0\.5"):
        step_optimizer(torch.optim.SGD([weight], 0.5), [weight.sqrt().sum()], 1, [[weight]], Ranks("cpu"))
    assert not weight.any()
