"""The optimization loop of the recipes that have a custom loss."""

import time
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn


def minimize_loss[Batch](
    network: nn.Module,
    compute_loss: Callable[[Batch], Tensor],
    batches: Iterable[Batch],
    step_count: int,
    learning_rate: float,
    weight_decay: float = 0.02,
) -> None:
    """Run AdamW for `step_count` steps. The rate rises linearly over the first 5% of them, and then falls to 0."""
    optimizer = torch.optim.AdamW(
        network.parameters(), learning_rate, (0.9, 0.98), weight_decay=weight_decay, fused=True
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(20 * (step + 1), (step_count - step) / 0.95) / step_count
    )
    network.train()
    start, losses = time.perf_counter(), []
    for step, batch in zip(range(1, step_count + 1), batches, strict=False):
        optimizer.zero_grad()
        (loss := compute_loss(batch)).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
        if step % max(step_count // 10, 1) == 0:
            mean_loss, seconds = torch.stack(losses).mean().item(), time.perf_counter() - start
            print(f"step {step} of {step_count}, loss {mean_loss:.4f}, {seconds:.0f} s", flush=True)
            losses.clear()
    network.eval()
