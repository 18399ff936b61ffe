"""Reading and writing named tensors in the safetensors format, whose loader never executes code."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from ndg_rl.errors import InputError, MissingPathError
from ndg_rl.storage import write_atomically


def get_named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the detached parameters and buffers of `module` by name. A tied tensor appears once."""
    return {name: tensor.detach() for name, tensor in (*module.named_parameters(), *module.named_buffers())}


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    content = safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def parse_tensors(content: bytes, source: object) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(content)
    except safetensors.SafetensorError as error:
        raise InputError(f"{source} is corrupt or truncated: {error}") from error


def read_tensors(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise MissingPathError(f"{path} is missing.")
    return parse_tensors(path.read_bytes(), path)


def copy_tensors(
    target_tensors: Mapping[str, Tensor], stored_tensors: Mapping[str, Tensor], source: object
) -> None:
    """Copy `stored_tensors` into `target_tensors` in place. Their names and shapes must match."""
    for name in sorted({*target_tensors, *stored_tensors}):
        message_prefix = f"{source} does not match its stored settings: the tensor '{name}'"
        if name not in target_tensors or name not in stored_tensors:
            raise InputError(f"{message_prefix} is {'missing' if name in target_tensors else 'unexpected'}.")
        shape, expected_shape = list(stored_tensors[name].shape), list(target_tensors[name].shape)
        if shape != expected_shape:
            raise InputError(f"{message_prefix} has shape {shape}; expected {expected_shape}.")
        if not torch.isfinite(stored_tensors[name]).all():
            raise InputError(f"{source} is corrupt: the tensor '{name}' is not finite.")
    for name, tensor in target_tensors.items():
        tensor.copy_(stored_tensors[name])
