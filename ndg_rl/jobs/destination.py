"""The output directory of a training job, and the rules for overwriting and resuming it."""

import contextlib
import functools
import itertools
import json
import platform
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from ndg_rl import storage
from ndg_rl.errors import InputError, PluginError
from ndg_rl.jobs.job import CHECKPOINT_FILE, LOG_FILE, Job
from ndg_rl.jobs.ranks import Ranks
from ndg_rl.jobs.resumption import require_resumable
from ndg_rl.jobs.snapshot_files import find_snapshot_files, remove_empty_snapshots
from ndg_rl.migrations import find_host_event_files
from ndg_rl.terminal import log_message
from ndg_rl.transaction import replace_files, require_inside

EVENTS_FILE = "tensorboard/events.out.tfevents.0"

_RECORDED_LIBRARIES = (
    "ndg_rl",
    "torch",
    "torchrl",
    "tensordict",
    "gymnasium",
    "numpy",
    "sentencepiece",
    "transformers",
    "peft",
)


def find_event_files(run_directory: Path) -> list[str]:
    """Return the relative paths of a run's TensorBoard files."""
    return [EVENTS_FILE] if (run_directory / EVENTS_FILE).exists() else find_host_event_files(run_directory)


def is_staging_directory(directory: Path) -> bool:
    """Return whether `directory` is named like the one that `--overwrite` trains in, `OUT.new-N`."""
    return bool(re.fullmatch(r".+\.new-\d+", directory.resolve().name))


@dataclass(frozen=True)
class Destination:
    """A job's output directory, and whether existing results in it are resumed or overwritten."""

    directory: Path
    kind: str
    """The name of its manifest: "training", "run" or "reward"."""
    result_files: Sequence[str]
    """The files that the job writes in addition to its manifest, log and checkpoint."""
    resume: bool = False
    overwrite: bool = False

    @property
    def file_names(self) -> list[str]:
        return [*self.result_files, LOG_FILE, CHECKPOINT_FILE, f"{self.kind}.json"]

    @property
    def event_files(self) -> list[str]:
        return find_event_files(self.directory) if self.kind == "run" else []

    @property
    def snapshot_files(self) -> list[str]:
        return find_snapshot_files(self.directory, self.file_names) if self.kind == "run" else []

    def check_writable(self, inputs: Sequence[object] = ()) -> None:
        """Raise if the job, which reads `inputs`, may not write to the directory. Call this before any slow setup."""
        directory = self.directory
        if self.resume and self.overwrite:
            raise InputError("Pass --resume or --overwrite, not both.")
        if self.resume and storage.has_results(directory):
            storage.read_manifest(directory, self.kind)
            has_weights = any(
                (directory / name).exists()
                for name in self.result_files
                if re.fullmatch(r"\w+\.safetensors", name)
            )
            if has_weights and not (directory / CHECKPOINT_FILE).exists():
                raise InputError(
                    f"{directory} has no {CHECKPOINT_FILE}, so it cannot be resumed. "
                    f"To continue from its weights, pass --init {directory} and another --out."
                )
        elif not self.resume:
            storage.check_overwrite(
                directory, self.overwrite, ", pass --resume" * (directory / CHECKPOINT_FILE).exists()
            )
            storage.check_outputs_are_not_inputs([directory / name for name in self.file_names], inputs)
            # A shared model has no training.json. The copy inside a run or a fitted reward belongs to its parent.
            is_nested_model_copy = directory.name == "model" and any(
                (directory.parent / manifest).exists() for manifest in ("run.json", "reward.json")
            )
            manifest_kinds = (
                [self.kind]
                if self.kind != "training"
                else ["training", *["model"] * (not is_nested_model_copy)]
            )
            storage.check_file_ownership(
                directory, manifest_kinds, [*self.file_names, *self.event_files, *self.snapshot_files]
            )
            for name in self.file_names:
                require_inside(directory / name, directory)


@contextlib.contextmanager
def lock_output_directory(destination: Destination) -> Iterator[Path]:
    """Lock `destination` and yield the directory to write to. Existing results are replaced only on success."""
    directory = destination.directory
    with storage.lock_directory(directory):
        destination.check_writable()
        needs_staging = destination.overwrite and any(
            (directory / name).exists() for name in destination.file_names
        )
        with (
            _open_staging_directory(destination)
            if needs_staging
            else contextlib.nullcontext(directory) as output_directory
        ):
            yield output_directory


@contextlib.contextmanager
def open_job(
    destination: Destination,
    run_metadata: Mapping[str, Any],
    ranks: Ranks,
    stored_settings: Mapping[str, Any] | None = None,
) -> Iterator[Job]:
    """Lock `destination`, write its manifest and yield the `Job`.

    `run_metadata` contains the job's "settings" and all other values that determine its result; resuming with
    different values raises. `stored_settings` replace those in the manifest, in the same normal form as the
    requested settings.
    """
    directory, kind, settings = destination.directory, destination.kind, run_metadata["settings"]
    with contextlib.ExitStack() as stack:
        if ranks.is_main_process:
            directory = stack.enter_context(lock_output_directory(destination))
            hardware = {"device": ranks.device.type, "threads": torch.get_num_threads()}
            if ranks.device.type == "cpu":
                hardware["instructions"] = torch.backends.cpu.get_cpu_capability()
            manifest_fields = json.loads(
                json.dumps({**run_metadata, "ranks": ranks.world_size, "hardware": hardware})
            )
            library_versions = _get_library_versions()
            if destination.resume and storage.has_results(directory):
                stored_manifest = storage.read_manifest(directory, kind)
                require_resumable(
                    directory,
                    stored_manifest | {"settings": stored_settings or stored_manifest.get("settings", {})},
                    manifest_fields,
                )
                library_versions = stored_manifest.get("versions", {})
                if "inputs" in stored_manifest:
                    manifest_fields["inputs"] = {
                        name: value
                        for name, value in manifest_fields["inputs"].items()
                        if name in stored_manifest["inputs"]
                    }
            storage.write_manifest(directory, kind, {**manifest_fields, "versions": library_versions})
        job = Job(directory, ranks, settings["minutes"], settings["checkpoint_seconds"])
        stack.enter_context(job.defer_signals())
        try:
            yield job
        except PluginError:
            if ranks.is_main_process:
                storage.write_manifest(
                    directory, kind, storage.read_manifest(directory, kind) | {"plugin_error": True}
                )
            raise


@contextlib.contextmanager
def _open_staging_directory(destination: Destination) -> Iterator[Path]:
    """Yield a new sibling directory to train in. Its files replace those of `destination` if the job succeeds."""
    output_directory = destination.directory.resolve()
    candidate_directories = (
        output_directory.with_name(f"{output_directory.name}.new-{index}") for index in itertools.count(1)
    )
    staging_directory = next(path for path in candidate_directories if not path.exists())
    try:
        with storage.lock_directory(staging_directory):
            yield staging_directory
    except BaseException as error:
        # The first log row may describe the initial weights, which are not worth preserving.
        log_path = staging_directory / LOG_FILE
        row_count = log_path.read_bytes().count(b"\n") if log_path.exists() else 0
        if row_count > 1 or (
            isinstance(error, KeyboardInterrupt) and (staging_directory / CHECKPOINT_FILE).exists()
        ):
            log_message(
                f"{destination.directory} is unchanged. The unfinished job is in {staging_directory}."
            )
        else:
            shutil.rmtree(staging_directory, ignore_errors=True)
        raise
    old_names = [*destination.file_names, *destination.event_files, *destination.snapshot_files]
    with replace_files(output_directory, old_names) as journal_directory:
        for name in [
            *destination.file_names,
            *find_snapshot_files(staging_directory, destination.file_names),
        ]:
            if (staging_directory / name).exists():
                (journal_directory / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(staging_directory / name, journal_directory / name)
    remove_empty_snapshots(output_directory)
    shutil.rmtree(staging_directory)


@functools.cache
def _get_library_versions() -> dict[str, str | None]:
    installed_versions = {
        package.name.replace("-", "_"): package.version
        for package in metadata.distributions()
        if package.name
    }
    return {
        "python": platform.python_version(),
        **{name: installed_versions.get(name) for name in _RECORDED_LIBRARIES},
    }
