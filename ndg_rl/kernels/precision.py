"""Selection of the device and the numeric precision."""

import os

import torch

from ndg_rl.errors import InputError, make_unknown_name_error
from ndg_rl.openmp import start_contention_monitor

DTYPES = {"fp32": torch.float32, "int16": torch.float32, "bf16": torch.bfloat16, "int8": torch.bfloat16}
"""The activation dtype of each precision. `"int8"` differs from `"bf16"` in `Model.get_fast_decoder` and
`load_reward_model`."""

# Freeing one block of this size raises glibc's mmap threshold, and its trim threshold to twice that. Otherwise glibc
# returns freed memory to the operating system, which causes page faults at every step.
torch.empty(31 * 2**20, dtype=torch.uint8)

if hasattr(os, "register_at_fork"):
    # A forked child has no OpenMP threads, so an `AsyncVectorEnv` worker would deadlock waiting for them.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))

start_contention_monitor(torch.get_num_threads())


def resolve_device(name: str | torch.device) -> torch.device:
    """Return the device for `name`, or raise `InputError` if it is unknown or unavailable.

    `"auto"` selects the CPU even if there is a GPU, because the CUDA path has not passed its tests on real hardware.
    """
    try:
        device = torch.device("cpu" if name == "auto" else name)
    except RuntimeError:
        raise make_unknown_name_error("device", name, ["auto", "cpu", "cuda"]) from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"Device '{name}' is not available; expected 'cpu' or a visible CUDA GPU "
            f"({torch.cuda.device_count()} visible)."
        )
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def resolve_fastest_device(name: str | torch.device) -> torch.device:
    """Resolve `name` for a large model, where `"auto"` selects this process's GPU if CUDA is available."""
    if name == "auto" and torch.cuda.is_available():
        name = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
    return resolve_device(name)


def resolve_precision(name: str, device: torch.device) -> str:
    """Return the key of `DTYPES` for `name`. `"auto"` selects the fastest precision native to `device`."""
    capabilities = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    has_bf16 = bool(capabilities.get("avx512_bf16")) and torch.backends.mkldnn.is_available()
    has_int8 = has_bf16 and bool(capabilities.get("avx512_vnni"))
    has_int16 = bool(capabilities.get("avx2"))
    if name == "auto":
        has_bf16 = has_bf16 or (
            device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        )
        # An AVX-512 instruction multiplies as many float32 values as an AVX2 instruction does int16 values.
        is_int16_faster = has_int16 and not capabilities.get("avx512_f")
        return "int8" if has_int8 else "bf16" if has_bf16 else "int16" if is_int16_faster else "fp32"
    if name not in DTYPES:
        raise make_unknown_name_error("precision", name, ["auto", *DTYPES])
    if name == "int8" and not has_int8:
        raise InputError(
            "Precision int8 needs a CPU with AVX-512 VNNI and bfloat16, "
            f"but device '{device}' does not support them. Set `precision` to 'auto'."
        )
    if name == "int16" and not has_int16:
        raise InputError(
            f"Precision int16 needs a CPU with AVX2, but device '{device}' does not support it. "
            "Set `precision` to 'auto'."
        )
    return name
