"""A kill during `--overwrite` leaves the old directory or the new one, and only this command's files change."""

import json
import os
import shutil

import pytest

import ndg_rl
from ndg_rl import InputError, storage
from ndg_rl.agents.run import Run
from ndg_rl.jobs.destination import EVENTS_FILE, Destination, lock_output_directory
from tests.test_stored_640e273 import STORED_DIRECTORY

RESULT_FILES = ("weights", "stale", "added", "model/weights", EVENTS_FILE)
USER_FILES = {"notes.txt": "user", "tensorboard/events.out.tfevents.1.user": "user"}


def write_run(directory, version, file_names):
    for name in file_names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(version)
    storage.write_manifest(directory, "run", {"version": version})
    storage.write_manifest(directory / "model", "model", {"version": version})


def read_files(directory):
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {path.as_posix(): (directory / path).read_text() for path in paths if path.parts[0][0] != "."}


def overwrite_run(directory):
    with lock_output_directory(
        Destination(directory, "run", (*RESULT_FILES, "model/model.json"), overwrite=True)
    ) as staging_directory:
        write_run(staging_directory, "new", set(RESULT_FILES) - {"stale"})


@pytest.fixture
def run_directory(tmp_path):
    write_run(tmp_path / "run", "old", set(RESULT_FILES) - {"added"})
    for name, content in USER_FILES.items():
        (tmp_path / "run" / name).write_text(content)
    return tmp_path / "run"


@pytest.mark.parametrize(
    "open_directory",
    [
        lambda directory: Run(directory).manifest,
        lambda directory: Run(directory).updates,
        lambda directory: storage.read_manifest(directory / "model", "model"),
    ],
    ids=["manifest", "log", "model"],
)
def test_kill_before_any_file_operation_leaves_the_old_run_or_the_new_one(
    run_directory, tmp_path, monkeypatch, open_directory
):
    old_files, snapshots = read_files(run_directory), []

    def wrap_with_snapshot(operation):
        # A copy made before an operation is what a kill at that moment would leave.
        def snapshot_and_call(*arguments, **keyword_arguments):
            snapshots.append(shutil.copytree(run_directory, tmp_path / f"killed-{len(snapshots)}"))
            return operation(*arguments, **keyword_arguments)

        return snapshot_and_call

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, wrap_with_snapshot(getattr(os, name)))
        overwrite_run(run_directory)
    new_files = read_files(run_directory)
    assert (new_files["added"], "stale" in new_files) == ("new", False)
    assert new_files.items() >= USER_FILES.items()
    for snapshot in snapshots:
        open_directory(snapshot)
    snapshot_versions = [[old_files, new_files].index(read_files(snapshot)) for snapshot in snapshots]
    assert snapshot_versions == sorted(snapshot_versions) and set(snapshot_versions) == {0, 1}


def test_full_disk_during_the_copy_leaves_the_old_run(run_directory, monkeypatch):
    old_files, copy_file = read_files(run_directory), shutil.copyfile

    def fail_on_manifest(source, target):
        if source.name == "run.json":
            raise OSError(28, "No space left on device")
        copy_file(source, target)

    monkeypatch.setattr(shutil, "copyfile", fail_on_manifest)
    with pytest.raises(OSError, match="No space"):
        overwrite_run(run_directory)
    assert Run(run_directory).manifest["version"] == "old"
    assert read_files(run_directory) == old_files and not [*run_directory.glob(".*")]


def test_files_behind_a_symbolic_link_are_never_replaced(run_directory, tmp_path):
    shared_model = (run_directory / "model").rename(tmp_path / "shared_model")
    (run_directory / "model").symlink_to(shared_model)
    with pytest.raises(InputError, match="symbolic link"):
        overwrite_run(run_directory)
    (run_directory / ".replacement/removed/model").mkdir(parents=True)
    (run_directory / ".replacement/removed/model/weights").touch()
    with pytest.raises(InputError, match="symbolic link"):
        storage.read_manifest(run_directory, "run")
    assert (shared_model / "weights").read_text() == "old"


def test_pretraining_does_not_replace_the_model_inside_a_fitted_reward(tiny_data, tmp_path):
    reward = shutil.copytree(STORED_DIRECTORY / "reward", tmp_path / "reward")
    with pytest.raises(InputError, match="was not written by this command"):
        ndg_rl.pretrain(tiny_data, reward / "model", overwrite=True, steps=1)


def test_non_finite_metrics_are_logged_as_null(tiny_model, tmp_path):
    class NonFiniteMetricsAlgorithm(ndg_rl.Algorithm):
        def collect(self, update, seed):
            self.statistics.add(undefined=[float("nan")], unbounded=[float("inf")])
            return self.act(self.start(seed)).samples

        def forward(self, samples):
            return -self.policy.log_probs(samples).sum()

    settings = {"reward": "question", "updates": 1, "batch": 2, "max_turns": 1, "validation_dialogues": 1}
    ndg_rl.train(tmp_path, model=tiny_model, algorithm=NonFiniteMetricsAlgorithm, **settings)
    row = json.loads((tmp_path / "log.jsonl").read_text().splitlines()[1], parse_constant=pytest.fail)
    assert (row["undefined"], row["unbounded"]) == (None, None)
