"""Time each tuned CPU back end against the next simpler one, on the bundled model. The machine should be idle.

python -m benchmarks.kernels
python -m benchmarks.kernels --backends int8 bf16

A back end is worth its code if it is at least 1.2 times as fast on the operation that it replaces. The ratio for a
whole env step shows how much of that gain a user sees.
"""

import contextlib
import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import tyro

import ndg_rl
from benchmarks.clock import Workload, measure_throughputs
from benchmarks.simulator import build_single_env_workload, build_vector_env_workload
from ndg_rl.decoding.sampling import sample_tokens
from ndg_rl.kernels import logits, products, unrolling
from ndg_rl.kernels.precision import resolve_precision
from ndg_rl.models.decoder import Decoder
from ndg_rl.models.streams import seeded
from ndg_rl.terminal import log_message, print_table


class Backend(NamedTuple):
    precision: str
    patches: tuple[Any, ...] = ()
    """The `mock.patch` objects that are active while a workload runs."""


class Comparison(NamedTuple):
    tuned: Backend
    baseline: Backend
    baseline_name: str
    batch_size: int = 256


_unroll_on_cpu = unrolling._unroll_on_cpu


def _unroll_by_levels(inputs: torch.Tensor, input_indices: np.ndarray, *arguments: Any) -> Any:
    """Call `_unroll_on_cpu`. For a single row, pass a `gates` array, which disables the single-row kernel."""
    is_single_row = len(arguments[2]) == len(input_indices)
    gates = np.empty((len(input_indices), inputs.shape[1]), np.float32) if is_single_row else None
    return _unroll_on_cpu(inputs, input_indices, *arguments, gates)


_TORCH_KERNELS = SimpleNamespace(uses_compiled_kernels=lambda tensor: False)
_WITHOUT_ONEDNN = mock.patch.object(products, "supports_packed_weights", lambda dtype: False)
_WITHOUT_SINGLE_ROW = (
    mock.patch.object(Decoder, "supports_single_row_kernel", lambda decoder, condition: False),
    mock.patch.object(unrolling, "_unroll_on_cpu", _unroll_by_levels),
)
_AUTO, _FP32 = Backend("auto"), Backend("fp32")

COMPARISONS = {
    "onednn": Comparison(_FP32, Backend("fp32", (_WITHOUT_ONEDNN,)), "torch's linear"),
    "int16": Comparison(Backend("int16"), _FP32, "onednn"),
    "bf16": Comparison(Backend("bf16"), _FP32, "onednn"),
    "int8": Comparison(Backend("int8"), Backend("bf16"), "bf16"),
    "cell": Comparison(
        _AUTO, Backend("auto", (mock.patch.object(unrolling, "compiled", _TORCH_KERNELS),)), "torch"
    ),
    "softmax": Comparison(
        _AUTO, Backend("auto", (mock.patch.object(logits, "compiled", _TORCH_KERNELS),)), "torch"
    ),
    "single_row": Comparison(_AUTO, Backend("auto", _WITHOUT_SINGLE_ROW), "batched kernels", batch_size=1),
}
_BACKENDS_BY_PRECISION = {
    "int8": ("onednn", "bf16", "int8"),
    "bf16": ("onednn", "bf16"),
    "int16": ("onednn", "int16"),
    "fp32": ("onednn",),
}
"""The matrix back ends that match a CPU, by the precision that `"auto"` selects on it."""


@functools.cache
def build_workloads(model_name: str | None, precision: str, batch_size: int) -> tuple[Workload, ...]:
    """Return workloads that sample `batch_size` replies, score as many, and step as many envs."""
    model = ndg_rl.load_model(model_name, precision=precision)
    transcripts = ndg_rl.envs.simulate(count=batch_size, model=model, max_turns=1, reward="question")
    observation = model.build_observation([transcript.opener for transcript in transcripts])
    decoder, condition = model.get_fast_decoder(), model.network.build_forward_condition(observation)
    tokens = sample_tokens(decoder, condition, seeded(0, np.arange(batch_size)))
    rng = np.random.default_rng(0)

    def sample_replies() -> int:
        return len(sample_tokens(decoder, condition, rng.integers(2**64, size=batch_size, dtype=np.uint64)))

    def score_replies() -> int:
        return len(decoder.compute_log_probs(condition, tokens))

    if batch_size == 1:
        return sample_replies, score_replies, build_single_env_workload(model)
    return sample_replies, score_replies, build_vector_env_workload(model, batch_size)


def run_workload(workload: Workload, backend: Backend) -> int:
    with contextlib.ExitStack() as stack:
        for patch in backend.patches:
            stack.enter_context(patch)
        return workload()


def measure_speedups(
    comparison: Comparison, seconds: float, model_name: str | None = None
) -> Iterator[float]:
    """Yield the throughput of `comparison.tuned` over that of its baseline, for each of `build_workloads`."""
    backends = comparison.tuned, comparison.baseline
    workload_lists = (
        build_workloads(model_name, backend.precision, comparison.batch_size) for backend in backends
    )
    for workloads in zip(*workload_lists, strict=True):
        tuned_rate, baseline_rate = measure_throughputs(
            *(functools.partial(run_workload, *pair) for pair in zip(workloads, backends, strict=True)),
            seconds=seconds,
        )
        yield tuned_rate / baseline_rate


def main(backends: tuple[str, ...] = (), seconds: float = 3.0) -> None:
    """Measure each throughput for `seconds`. By default, `backends` are those that match this CPU."""
    precision = resolve_precision("auto", torch.device("cpu"))
    table_rows = []
    for name in backends or (*_BACKENDS_BY_PRECISION[precision], "cell", "softmax", "single_row"):
        comparison = COMPARISONS[name]
        speedups = (f"{speedup:.2f}x" for speedup in measure_speedups(comparison, seconds))
        table_rows.append((name, comparison.baseline_name, str(comparison.batch_size), *speedups))
        log_message("  ".join(table_rows[-1]))
    print_table(
        f"Speedups: {torch.get_num_threads()} threads, {precision}",
        ("back end", "against", "batch size", "sampling", "scoring", "env step"),
        table_rows,
    )


if __name__ == "__main__":
    tyro.cli(main)
