"""Tests that results are replaced only on success, and that no command replaces its input or an unrelated file."""

import json
import shutil
import signal

import pytest

import ndg_rl
from ndg_rl import InputError, storage
from ndg_rl.agents.run import Run
from ndg_rl.jobs.job import Job
from tests.conftest import generate_dialogues
from tests.flags import override_flag

TRAIN_FLAGS = ("--updates", 1, "--batch", 4, "--max-turns", 2, "--validation-dialogues", 2)
PRETRAIN_FLAGS = (
    "--steps",
    2,
    "--embedding-size",
    8,
    "--hidden-size",
    8,
    "--vocab-size",
    400,
    "--batch-tokens",
    200,
)


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
    }


def run_failing_command(ndg, directory, *arguments):
    """Run `ndg` with `arguments`, assert that it fails without changing `directory`, and return its stderr."""
    original_files = read_files(directory)
    status, _, stderr = ndg(*arguments)
    assert status == 1
    assert read_files(directory) == original_files
    return stderr


@pytest.fixture(scope="module")
def trained_run_directory(tiny_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained") / "run"
    return ndg_rl.train(
        directory, model=tiny_model, updates=1, batch=4, max_turns=2, validation_dialogues=2
    ).directory


@pytest.fixture
def run_directory(trained_run_directory, tmp_path):
    return shutil.copytree(trained_run_directory, tmp_path / "run")


@pytest.fixture
def model_directory(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "m")


def test_resume_without_checkpoint_preserves_trained_weights(
    ndg, tiny_data, model_directory, run_directory, tmp_path
):
    for directory, command in ((model_directory, ("pretrain", tiny_data)), (run_directory, ("train",))):
        (directory / "checkpoint.safetensors").unlink()
        assert f"--init {directory}" in run_failing_command(
            ndg, tmp_path, *command, "--out", directory, "--resume"
        )


def test_overwrite_with_failing_plugin_changes_no_files(ndg, tiny_model, run_directory, tmp_path):
    (tmp_path / "mine.py").write_text("def mine(turn): return len(turn.txet)\n")
    flags = ("--model", tiny_model, "--reward", f"{tmp_path}/mine.py:mine", *TRAIN_FLAGS)
    assert "txet" in run_failing_command(
        ndg, tmp_path, "train", "--out", run_directory, "--overwrite", *flags
    )


def test_overwrite_with_diverging_job_preserves_model(ndg, tiny_data, model_directory, tmp_path):
    flags = override_flag((*PRETRAIN_FLAGS, "--learning-rate", 1e30), "--steps", 6)
    assert "no longer finite" in run_failing_command(
        ndg, tmp_path, "pretrain", tiny_data, "--out", model_directory, "--overwrite", *flags
    )


def test_interrupted_overwrite_resumes_from_staging_directory(ndg, tiny_data, model_directory, monkeypatch):
    original_files, staging_directory, original_method = (
        read_files(model_directory),
        model_directory.with_name("m.new-1"),
        Job.should_continue,
    )
    with monkeypatch.context() as patch:
        patch.setattr(
            Job, "should_continue", lambda job: signal.raise_signal(signal.SIGTERM) or original_method(job)
        )
        status, _, stderr = ndg(
            "pretrain", tiny_data, "--out", model_directory, "--overwrite", *PRETRAIN_FLAGS
        )
    assert (
        status,
        f"--out {staging_directory} --resume" in stderr,
        read_files(model_directory) == original_files,
    ) == (130, True, True)
    assert ndg("pretrain", tiny_data, "--out", staging_directory, "--resume")[0] == 0
    assert ndg_rl.load_model(staging_directory).config.hidden_size == 8


def test_overwrite_replaces_model_and_preserves_user_files(ndg, tiny_data, model_directory, tmp_path):
    user_files = {"notes.txt": b"mine", "tensorboard/events.out.tfevents.1.mine": b"mine"}
    (model_directory / "tensorboard").mkdir()
    for name, content in {**user_files, "sense.safetensors": b"of the old network"}.items():
        (model_directory / name).write_bytes(content)
    assert ndg("pretrain", tiny_data, "--out", model_directory, "--overwrite", *PRETRAIN_FLAGS)[0] == 0
    assert ndg_rl.load_model(model_directory).config.hidden_size == 8
    assert read_files(model_directory).items() >= user_files.items()
    assert (list(tmp_path.iterdir()), (model_directory / "sense.safetensors").exists()) == (
        [model_directory],
        False,
    )


def test_overwritten_run_is_complete_and_resumes(ndg, tiny_model, run_directory, tmp_path):
    assert (
        ndg("train", "--out", run_directory, "--overwrite", "--model", tiny_model, *TRAIN_FLAGS, "--seed", 5)[
            0
        ]
        == 0
    )
    assert ndg("train", "--out", run_directory, "--resume", "--updates", 2)[0] == 0
    assert (Run(run_directory).settings.seed, [row["update"] for row in Run(run_directory).updates]) == (
        5,
        [1, 2],
    )
    assert list(tmp_path.iterdir()) == [run_directory]


@pytest.mark.parametrize(
    "command",
    [
        "pretrain data --init m --out m",
        "train --model m --out m",
        "train --init run --out run",
        "prepare data --out data",
        "prepare data/train.jsonl --out data",
        "score data/test.jsonl --model m --out data/test.jsonl",
        "score chats --model m --out chats/log.txt",
        "score data/test.jsonl --model m --reward 2*mine.py:mine --out mine.py",
        "simulate --model m --openers chats/log.txt --out link.txt",
        "simulate --agent run@greedy --out run/log.jsonl",
        "simulate --model m --out m/model.json",
    ],
)
def test_command_rejects_input_as_output(
    ndg, tiny_data, model_directory, run_directory, tmp_path, monkeypatch, command
):
    shutil.copytree(tiny_data, tmp_path / "data")
    (tmp_path / "chats").mkdir()
    (tmp_path / "chats" / "log.txt").write_text("Hi!\nHello.\n")
    (tmp_path / "link.txt").hardlink_to(tmp_path / "chats" / "log.txt")
    (tmp_path / "mine.py").write_text("def mine(turn): return 1\n")
    monkeypatch.chdir(tmp_path)
    assert "is an input" in run_failing_command(ndg, tmp_path, *command.split(), "--overwrite")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("prepare", "train.jsonl"),
        ("prepare", "data.json"),
        ("pretrain", "tokenizer.json"),
        ("train", "model/tokenizer.json"),
        ("train", "log.jsonl"),
        ("train", "tensorboard/events.out.tfevents.1.mine"),
    ],
)
def test_overwrite_rejects_file_without_manifest(ndg, tiny_data, tiny_model, tmp_path, command, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"mine": true}')
    flags = {
        "prepare": [tiny_data],
        "pretrain": [tiny_data, *PRETRAIN_FLAGS],
        "train": ["--model", tiny_model, *TRAIN_FLAGS],
    }
    assert "was not written by" in run_failing_command(
        ndg, tmp_path, command, *flags[command], "--out", tmp_path, "--overwrite"
    )


@pytest.mark.parametrize("name", ["data", "model"])
def test_prepare_ignores_output_directory_inside_corpus(tmp_path, name):
    (tmp_path / "chats.jsonl").write_text(
        "".join(json.dumps({"turns": turns}) + "\n" for turns in generate_dialogues(20))
    )
    first_summary, second_summary = (
        ndg_rl.prepare(tmp_path, tmp_path / name, overwrite=True) for _ in range(2)
    )
    assert first_summary.to_json() == second_summary.to_json()


def test_locked_output_file_rejects_second_writer(ndg, tiny_model, tmp_path):
    output_path = tmp_path / "out.jsonl"
    with storage.open_output_path(output_path, overwrite=False, is_streaming=True):
        assert "Another process" in run_failing_command(
            ndg, tmp_path, "simulate", "--model", tiny_model, "--out", output_path
        )
        with (
            pytest.raises(InputError, match="Another process"),
            storage.open_output_path(output_path, overwrite=True),
        ):
            pass


def test_simulate_with_failing_partner_preserves_output_file(ndg, tiny_model, tmp_path):
    (tmp_path / "mine.py").write_text("def mine(histories): return ['tea'] * 512\n")
    (tmp_path / "out.jsonl").write_text("old\n")
    flags = ("--model", tiny_model, "--partner", f"{tmp_path}/mine.py:mine", "--count", 513, "--overwrite")
    assert "each of 1 histories" in run_failing_command(
        ndg, tmp_path, "simulate", "--out", tmp_path / "out.jsonl", *flags
    )
