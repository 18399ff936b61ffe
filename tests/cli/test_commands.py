"""Tests of the end-to-end command-line pipeline and of its error messages."""

import json
import subprocess
import sys
from functools import partial

import pytest

from ndg_rl.agents import training
from ndg_rl.cli import COMMANDS
from tests.conftest import generate_dialogues


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def test_pipeline_runs_from_prepare_to_score(ndg, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "talk.txt").write_text(
        "\n".join(
            " __eou__ ".join(text for _, text in turns) + " __eou__" for turns in generate_dialogues(60)
        )
    )
    (tmp_path / "openers.txt").write_text("Tea?\nSoup \x1b[2J?\n")
    (tmp_path / "mine.py").write_text("def mine(turn):\n    return len(turn.text)\n")
    for command in (
        "prepare talk.txt --out data",
        "pretrain data --out model --steps 3 --hidden-size 16 --embedding-size 8 --minutes 1",
        "train --out run --model model --data data --reward mine.py:mine --updates 2 --batch 8",
        "simulate --agent run --out talk.jsonl --openers openers.txt --turns 5 --greedy",
        "score talk.jsonl --model run --reward mine.py:mine --out scored.jsonl",
    ):
        status, stdout, stderr = ndg(*command.split())
        assert (status, "\x1b" in stdout + stderr) == (0, False), stderr
    assert [len(record["turns"]) for record in read_jsonl(tmp_path / "talk.jsonl")] == [6, 6]
    assert all(
        turn["rewards"]["mine"] == len(turn["text"])
        for turn in read_jsonl(tmp_path / "scored.jsonl")[0]["turns"][1:]
    )


def test_demo_prints_dialogues_before_and_after_training(ndg, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(training, "train", partial(training.train, batch=16, validation_dialogues=4))
    (tmp_path / "runs" / "demo-1").mkdir(parents=True)
    status, stdout, _ = ndg("demo", "--minutes", 0.001)
    assert (status, stdout.count("Before"), stdout.count("After"), "demo-2" in stdout) == (0, 3, 3, True)


def test_simulate_is_deterministic_and_preserves_existing_file(ndg, tiny_model, tmp_path):
    flags = ("simulate", "--agent", tiny_model, "--count", 3, "--out", tmp_path / "out.jsonl")
    ndg(*flags)
    first_records = read_jsonl(tmp_path / "out.jsonl")
    assert "already contains results" in ndg(*flags)[2]
    assert ndg(*flags, "--overwrite", "--reward", "nonsense")[0] == 1
    assert read_jsonl(tmp_path / "out.jsonl") == first_records
    for seed in (0, 1):
        ndg(*flags, "--overwrite", "--seed", seed)
        assert (read_jsonl(tmp_path / "out.jsonl") == first_records) == (seed == 0)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train", "--out"),
        ("train --out run --algorithm dqn", "dqn"),
        ("train --out run --reward nonsense", "Unknown reward 'nonsense'"),
        ("train --out run --reward 2*", "Unknown reward ''"),
        ("train --out run --model nowhere", "no model directory at nowhere"),
        ("train --out run --model .", "has no model.json"),
        ("train --out run --data nowhere", "nowhere"),
        ("train --out run --updates 0", "updates must be at least 1"),
        ("train --out run --minutes nan", "minutes must be"),
        ("train --out run --config nowhere.toml", "no settings file"),
        ("train --out run --config typo.toml", "typo.toml: learning_rat: no such setting"),
        ("train --out run --config bad.py", "not valid TOML"),
        ("train --out run --resume --overwrite", "not both"),
        ("train --out . --resume", "has no run.json"),
        ("train --out bad.py --overwrite --model MODEL", "is a file"),
        ("train --out run --model MODEL --reward bad.py:nan", "'nan' returned NaN"),
        ("train --out run --model MODEL --partner bad.py:nan", "must return a list"),
        ("pretrain nowhere --out model", "no data directory at nowhere"),
        ("pretrain DATA --out model --vocab-size 10", "at least 300"),
        ("pretrain DATA --out model --layers 0", "layers must be"),
        ("simulate --out x --agent nowhere", "no agent at nowhere"),
        ("simulate --out x --agent rl --model MODEL", "belongs to model"),
        ("simulate --out x --agent MODEL --turns 0", "max_turns"),
        ("simulate --out x --agent MODEL --count -1", "count must be"),
        ("simulate --out . --agent MODEL --overwrite", "directory"),
        ("audit --data nowhere", "nowhere"),
        ("eval nowhere", "no agent at nowhere"),
        ("score nowhere", "nowhere"),
    ],
)
def test_invalid_arguments_print_short_error(
    ndg, tiny_model, tiny_data, tmp_path, monkeypatch, command, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "typo.toml").write_text("learning_rat = 1\n")
    (tmp_path / "bad.py").write_text("def nan(turn):\n    return float('nan')\n")
    status, _, stderr = ndg(
        *({"MODEL": tiny_model, "DATA": tiny_data}.get(argument, argument) for argument in command.split())
    )
    assert status in (1, 2)
    assert message in stderr
    assert len(stderr) < 1000


def test_help_does_not_import_torch():
    script = f"""
import contextlib, sys
from ndg_rl.cli import main
for name in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
assert "torch" not in sys.modules
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert process.stdout.count("usage: ndg ") == len(COMMANDS)
