"""Direct preference optimisation (Rafailov et al. 2023), on the best and the worst candidate of each state."""

from torch import Tensor
from torch.nn.functional import logsigmoid

import ndg_rl
from ndg_rl.agents.losses import Batch


@ndg_rl.algorithm
def dpo(batch: Batch, beta: float = 0.1) -> Tensor:
    log_ratios = batch.log_probs - batch.reference_log_probs
    chosen_indices = batch.returns.argmax(1, keepdim=True)
    rejected_indices = batch.returns.argmin(1, keepdim=True)
    margins = log_ratios.gather(1, chosen_indices) - log_ratios.gather(1, rejected_indices)
    return -logsigmoid(beta * margins).mean()
