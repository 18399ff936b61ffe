"""Collective operations between the processes of a `torchrun` job. With one process, nothing communicates."""

import atexit
import os
from collections.abc import Sequence

import torch
from torch import distributed

from ndg_rl.kernels.precision import resolve_device


def is_main_process() -> bool:
    """Return whether this process is rank 0, the only one that writes files and messages."""
    return int(os.environ.get("WORLD_SIZE", 1)) == 1 or int(os.environ.get("RANK", 0)) == 0


class Ranks:
    """The process group of a job. Under `torchrun` it is initialized with NCCL on GPUs and gloo on CPUs."""

    def __init__(self, device: str | torch.device = "auto") -> None:
        self.world_size = int(os.environ.get("WORLD_SIZE", 1))
        self.rank = int(os.environ.get("RANK", 0)) if self.world_size > 1 else 0
        self.is_main_process = is_main_process()
        self.device = resolve_device(device)
        if self.world_size > 1 and self.device.type == "cuda":
            self.device = resolve_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
            torch.cuda.set_device(self.device)
        if self.world_size > 1 and not distributed.is_initialized():
            distributed.init_process_group("nccl" if self.device.type == "cuda" else "gloo")
            atexit.register(distributed.destroy_process_group)

    def all_reduce_sum(self, values: Sequence[float]) -> list[float]:
        """Return the element-wise sum of `values` over all ranks."""
        if self.world_size == 1:
            return [float(value) for value in values]
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        distributed.all_reduce(tensor)
        return tensor.tolist()

    def broadcast_bytes(self, content: bytes) -> bytes:
        """Return the `content` of rank 0 on every rank, so only rank 0 needs access to the output directory."""
        if self.world_size == 1:
            return content
        byte_count = int(self.all_reduce_sum([len(content) * self.is_main_process])[0])
        if not byte_count:
            return b""
        buffer = bytearray(content if self.is_main_process else byte_count)
        tensor = torch.frombuffer(buffer, dtype=torch.uint8).to(self.device)
        distributed.broadcast(tensor, 0)
        return tensor.cpu().numpy().tobytes()

    def all_reduce_gradients(self, parameters: Sequence[torch.Tensor]) -> None:
        """Sum the gradients of `parameters` over all ranks. Unlike DDP, this allows unused parameters."""
        if self.world_size > 1:
            gradients = [
                torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                for parameter in parameters
            ]
            flat_gradients = torch.cat([gradient.flatten().to(self.device) for gradient in gradients])
            distributed.all_reduce(flat_gradients)
            element_counts = [parameter.numel() for parameter in parameters]
            for parameter, gradient_sum in zip(parameters, flat_gradients.split(element_counts), strict=True):
                parameter.grad = gradient_sum.view_as(parameter).to(parameter.device)
