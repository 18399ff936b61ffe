"""A run's snapshots: earlier versions of its policy, each stored as a run directory without a log."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from ndg_rl import storage
from ndg_rl.agents.partners import SNAPSHOTS, build_snapshot_partner
from ndg_rl.agents.run import Run, make_portable
from ndg_rl.agents.trainer import Trainer
from ndg_rl.decoding.protocol import ReplyGenerator
from ndg_rl.errors import MissingPathError
from ndg_rl.jobs.job import Job
from ndg_rl.jobs.snapshot_files import SNAPSHOT_DIRECTORY, remove_snapshots
from ndg_rl.jobs.tensor_file import copy_tensors, parse_tensors
from ndg_rl.models.adapter import ADAPTER_FILE
from ndg_rl.models.tuned_decoder import AGENT_FILE, RUN_FILES
from ndg_rl.transaction import require_inside

_DEFAULT_POOL_SNAPSHOT_COUNT = 8


def thin_snapshots(updates: Sequence[int], max_count: int) -> list[int]:
    """Return the first and at most `max_count` more of the ascending `updates`, which include the last.

    Each removal leaves the smallest possible gap, so the result spans the entire run.
    """
    kept_updates = [*updates] if max_count else [*updates[:1]]
    while len(kept_updates) > max_count + 1:
        gaps = [later - earlier for earlier, later in zip(kept_updates, kept_updates[2:], strict=False)]
        del kept_updates[gaps.index(min(gaps)) + 1]
    return kept_updates


class SnapshotStore:
    """Writes and removes the snapshots of `job`, and passes them to the pool of `trainer`. All ranks must call it.

    A snapshot is written before the checkpoint that lists it, and removed after the one that no longer does.
    """

    def __init__(self, trainer: Trainer, job: Job) -> None:
        self.trainer, self.job, settings = trainer, job, trainer.settings
        self._is_in_pool = SNAPSHOTS in trainer.partners.policy_names
        default_count = _DEFAULT_POOL_SNAPSHOT_COUNT * self._is_in_pool
        self._max_count = default_count if settings.snapshots is None else settings.snapshots
        self._synchronize()

    def _is_due(self, update: int) -> bool:
        settings = self.trainer.settings
        if update < settings.warm_up:
            return False
        if update == settings.warm_up:
            # RL overwrites the result of a warm-up, so that is kept even if no snapshots were requested.
            return settings.warm_up > 0 or self._max_count > 0 or self._is_in_pool
        return self._max_count > 0 and (update - settings.warm_up) % settings.snapshot_every == 0

    def save_if_due(self) -> None:
        """Take a snapshot if the current update is the start of RL or a multiple of `snapshot_every` after it."""
        progress = self.job.progress
        update = progress["update"]
        if not self._is_due(update) or update in progress["snapshots"]:
            return
        if self.job.ranks.is_main_process:
            self._write_snapshot(update)
        progress["snapshots"] = thin_snapshots([*progress["snapshots"], update], self._max_count)
        self.job.save_checkpoint()
        self._synchronize()

    def _get_directory(self, update: int) -> Path:
        return self.job.directory / SNAPSHOT_DIRECTORY / str(update)

    def _write_snapshot(self, update: int) -> None:
        run, directory = Run(self.job.directory), self._get_directory(update)
        require_inside(directory / "model" / "model.json", run.directory)
        with storage.lock_directory(directory):
            if (run.directory / "model").is_dir():
                self.trainer.model.save(directory / "model")
            self.trainer.policy.write_weights(directory)
            settings = replace(run.settings, updates=update or None, minutes=None, replies=None)
            manifest = run.manifest | {"settings": asdict(make_portable(settings, directory))}
            storage.write_manifest(directory, "run", manifest)

    def _synchronize(self) -> None:
        """Make the directories and the pool match the list in `job.progress`."""
        updates, partners = self.job.progress["snapshots"], self.trainer.partners
        if self.job.ranks.is_main_process:
            remove_snapshots(self.job.directory, [*RUN_FILES, "run.json"], kept_updates=updates)
        if self._is_in_pool:
            partners.snapshots = {
                update: partners.snapshots.get(update) or self._load_partner(update) for update in updates
            }

    def _load_partner(self, update: int) -> ReplyGenerator:
        policy, ranks = self.trainer.policy, self.job.ranks
        path = self._get_directory(update) / (ADAPTER_FILE if self.trainer.settings.policy else AGENT_FILE)
        content = ranks.broadcast_bytes(
            path.read_bytes() if ranks.is_main_process and path.is_file() else b""
        )
        if not content:
            raise MissingPathError(
                f"{path} is missing. The run needs it, because it trains against its snapshots."
            )
        with policy.use_weights(weights := policy.copy_weights()):
            copy_tensors(policy.get_trainable_weights(), parse_tensors(content, path), path)
        return build_snapshot_partner(policy, weights)
