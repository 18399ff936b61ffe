"""Throughput measurement, and the upper bound on throughput that the matrix products impose."""

import contextlib
import functools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from unittest import mock

import torch

from ndg_rl.kernels.int8 import Int8Product
from ndg_rl.kernels.int16 import Int16Product
from ndg_rl.kernels.products import Product

Workload = Callable[[], int]
"""A function that runs one iteration and returns the number of items that it processed."""


def _run_workload(workload: Workload, seconds: float) -> tuple[int, float]:
    item_count, start_time = 0, time.perf_counter()
    while not item_count or time.perf_counter() - start_time < seconds:
        item_count += workload()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return item_count, time.perf_counter() - start_time


def measure_throughputs(*workloads: Workload, seconds: float) -> list[float]:
    """Return the items per second of each of `workloads`, measured for `seconds` after a warm-up.

    The measurements are interleaved, so that a change in system load affects all workloads equally.
    """
    for workload in workloads:
        _run_workload(workload, seconds / 2)
    round_measurements = [[_run_workload(workload, seconds / 2) for workload in workloads] for _ in range(2)]
    return [
        sum(item_count for item_count, _ in measurements) / sum(duration for _, duration in measurements)
        for measurements in zip(*round_measurements, strict=True)
    ]


@functools.cache
def _measure_peak_rate(product_type: type[Product], dtype: torch.dtype, device: torch.device) -> float:
    """Return the multiply-adds per second of `product_type` on one large matrix product."""
    weight, rows = torch.randn(4096, 512, device=device), torch.rand(512, 512, device=device).to(dtype)
    matrix_product = product_type(weight, None, dtype)
    return measure_throughputs(lambda: len(matrix_product(rows)) * weight.numel(), seconds=0.4)[0]


@contextlib.contextmanager
def _count_multiply_adds(multiply_add_counts: Counter) -> Iterator[None]:
    def instrument_method(method):
        def call_and_count(self, rows, *arguments):
            output = method(self, rows, *arguments)
            # The backward pass adds two products of the same size.
            product_count = 3 if getattr(output, "requires_grad", False) else 1
            multiply_add_counts[type(self), self.dtype, self.weight.device] += (
                len(rows) * self.weight.numel() * product_count
            )
            return output

        return call_and_count

    with contextlib.ExitStack() as stack:
        for product_type, name in (
            (Product, "__call__"),
            (Product, "compute_weight_gradient"),
            (Int8Product, "multiply_array"),
            (Int16Product, "multiply_array"),
        ):
            stack.enter_context(
                mock.patch.object(product_type, name, instrument_method(getattr(product_type, name)))
            )
        yield


def estimate_max_throughput(workload: Workload, seconds: float) -> float:
    """Return the items per second of `workload` if it consisted only of matrix products at this machine's peak rate."""
    multiply_add_counts: Counter = Counter()
    with _count_multiply_adds(multiply_add_counts):
        item_count, _ = _run_workload(workload, seconds)
    return item_count / sum(count / _measure_peak_rate(*key) for key, count in multiply_add_counts.items())
