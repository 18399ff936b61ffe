"""Best-of-n imitation: maximize the likelihood of the highest-return candidate of each state."""

from torch import Tensor

import ndg_rl
from ndg_rl.agents.losses import Batch


@ndg_rl.algorithm
def best_of_n(batch: Batch) -> Tensor:
    best_indices = batch.returns.argmax(1, keepdim=True)
    return -batch.log_probs.gather(1, best_indices).mean()
