"""The destinations of a run's log rows: the JSON Lines log, TensorBoard and the user's callbacks."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from ndg_rl.agents.events import Callback, TrainingEvent
from ndg_rl.agents.run import Run
from ndg_rl.agents.tensorboard_log import TensorBoardWriter
from ndg_rl.jobs.job import Job


class RunLogger:
    """Appends rows to the log of `job`, and calls `callbacks` on rank 0."""

    def __init__(self, job: Job, callbacks: Sequence[Callback]) -> None:
        self._job, self._run = job, Run(job.directory)
        self._callbacks: list[Callback] = []
        if job.ranks.is_main_process:
            with contextlib.suppress(ImportError):
                self._callbacks.append(TensorBoardWriter(self._run))
            self._callbacks += callbacks

    def log_row(self, row: Mapping[str, Any], dialogues: Sequence[Mapping[str, Any]] = ()) -> None:
        """Log `row`. The `dialogues` of an update may quote the training data, so only callbacks receive them."""
        self._job.append_log_row(row)
        for callback in self._callbacks:
            callback(TrainingEvent.from_row(self._run, {**row, "dialogues": dialogues}))
