"""A training job's log, and the checkpoints from which it resumes exactly.

A job's randomness must derive from its seed and its step number. A checkpoint then needs only the weights,
the optimizer state, a few counters and the length of the log.
"""

import contextlib
import json
import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ndg_rl.errors import InputError
from ndg_rl.jobs.ranks import Ranks
from ndg_rl.jobs.tensor_file import copy_tensors, parse_tensors, write_tensors
from ndg_rl.migrations import upgrade_checkpoint
from ndg_rl.storage import annotate_disk_full_errors, replace_non_finite
from ndg_rl.terminal import log_message

CHECKPOINT_FILE = "checkpoint.safetensors"
LOG_FILE = "log.jsonl"


class Job:
    """A running job, created by `open_job`. Every rank calls every method; only rank 0 accesses the disk."""

    def __init__(
        self, directory: Path, ranks: Ranks, minutes: float | None, checkpoint_seconds: float
    ) -> None:
        self.directory, self.ranks = directory, ranks
        self.progress: dict[str, Any] = {}
        """JSON-serializable counters, which are saved with each checkpoint."""
        self._time_limit_seconds = float("inf") if minutes is None else minutes * 60
        self._checkpoint_seconds = checkpoint_seconds
        self._start_time = self._last_checkpoint_time = time.monotonic()
        self._has_pending_signal = False

    @property
    def elapsed_seconds(self) -> float:
        """The job's running time, including the time before it was resumed."""
        return time.monotonic() - self._start_time

    def register_state(
        self, tensors: Mapping[str, Tensor], optimizer: torch.optim.Optimizer, progress: dict[str, Any]
    ) -> None:
        """Register `tensors`, `optimizer` and `progress` for checkpoints. Restore them if a checkpoint exists."""
        self._tensors, self._optimizer, self.progress = tensors, optimizer, progress
        checkpoint_path = self.directory / CHECKPOINT_FILE
        checkpoint_bytes = self.ranks.broadcast_bytes(
            checkpoint_path.read_bytes() if self.ranks.is_main_process and checkpoint_path.is_file() else b""
        )
        checkpoint_metadata = (
            self._restore_checkpoint(parse_tensors(checkpoint_bytes, checkpoint_path), checkpoint_path)
            if checkpoint_bytes
            else {"log": 0, "seconds": 0.0}
        )
        self._start_time = time.monotonic() - checkpoint_metadata["seconds"]
        if self.ranks.is_main_process:
            with (self.directory / LOG_FILE).open("ab") as log_file:
                if log_file.tell() < checkpoint_metadata["log"]:
                    raise InputError(
                        f"{self.directory / LOG_FILE} is truncated: it has {log_file.tell()} bytes; "
                        f"the checkpoint expects at least {checkpoint_metadata['log']}."
                    )
                log_file.truncate(int(checkpoint_metadata["log"]))
        if not checkpoint_bytes:
            # With an initial checkpoint, trained weights without a checkpoint never result from a killed job.
            self.save_checkpoint()

    def _restore_checkpoint(self, stored_tensors: dict[str, Tensor], path: Path) -> dict[str, Any]:
        if "record" not in stored_tensors:
            raise InputError(f"{path} is not a checkpoint: it has no tensor named 'record'.")
        checkpoint_metadata: dict[str, Any] = json.loads(stored_tensors.pop("record").numpy().tobytes())
        optimizer_state: dict[int, dict[str, Tensor]] = {}
        for name in [name for name in stored_tensors if name.startswith("optimizer.")]:
            _, parameter_index, state_key = name.split(".")
            optimizer_state.setdefault(int(parameter_index), {})[state_key] = stored_tensors.pop(name)
        copy_tensors(self._tensors, upgrade_checkpoint(stored_tensors, self._tensors), path)
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": optimizer_state})
        self.progress.update(checkpoint_metadata["progress"])
        return checkpoint_metadata

    def append_log_row(self, row: Mapping[str, object]) -> None:
        if self.ranks.is_main_process:
            path = self.directory / LOG_FILE
            with annotate_disk_full_errors(path), path.open("a", encoding="utf-8") as log_file:
                fields = replace_non_finite({**row, "seconds": round(self.elapsed_seconds, 2)})
                log_file.write(json.dumps(fields) + "\n")

    def log_message(self, message: str) -> None:
        if self.ranks.is_main_process:
            log_message(message)

    def save_checkpoint(self) -> None:
        """Write a checkpoint atomically, so a failure leaves the previous checkpoint intact."""
        if self.ranks.is_main_process:
            with (self.directory / LOG_FILE).open("ab") as log_file:
                os.fsync(log_file.fileno())
                checkpoint_metadata = {
                    "progress": self.progress,
                    "log": log_file.tell(),
                    "seconds": self.elapsed_seconds,
                }
            tensors = {
                **self._tensors,
                "record": torch.tensor(list(json.dumps(checkpoint_metadata).encode()), dtype=torch.uint8),
            }
            for parameter_index, parameter_state in self._optimizer.state_dict()["state"].items():
                tensors |= {
                    f"optimizer.{parameter_index}.{state_key}": value
                    for state_key, value in parameter_state.items()
                }
            write_tensors(self.directory / CHECKPOINT_FILE, tensors)
        self._last_checkpoint_time = time.monotonic()

    def should_continue(self) -> bool:
        """Save a checkpoint if one is due, and return whether the job is within its time limit.

        Call this between training steps. After SIGINT or SIGTERM, it saves a checkpoint and raises
        `KeyboardInterrupt`.
        """
        is_checkpoint_due = time.monotonic() - self._last_checkpoint_time >= self._checkpoint_seconds
        signal_count, checkpoint_due_count, timeout_count = self.ranks.all_reduce_sum(
            [self._has_pending_signal, is_checkpoint_due, self.elapsed_seconds >= self._time_limit_seconds]
        )
        if signal_count or checkpoint_due_count:
            self.save_checkpoint()
        if signal_count:
            self.log_message(
                f"Saved a checkpoint in {self.directory}. Continue with --out {self.directory} --resume."
            )
            raise KeyboardInterrupt
        return not timeout_count

    @contextlib.contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Defer SIGINT and SIGTERM until the next call of `should_continue`."""

        def handle_signal(signal_number: int, _frame: object) -> None:
            if self._has_pending_signal and signal_number == signal.SIGINT and self.ranks.world_size == 1:
                raise KeyboardInterrupt
            self._has_pending_signal = True

        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for signal_number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, signal_number, signal.signal(signal_number, handle_signal))
            yield
