"""Tests that a comparison inherits its runs' settings, pools only finished runs, and is validated before a sweep."""

import json
import shutil

import numpy as np
import pytest

import ndg_rl
from ndg_rl import InputError
from ndg_rl.agents.run import Run
from ndg_rl.evaluation.comparison.conditions import Conditions
from ndg_rl.evaluation.comparison.results import Comparison
from ndg_rl.evaluation.comparison.seeds import group_runs_by_recipe
from ndg_rl.evaluation.metrics.intervals import Estimate
from tests.test_stored_640e273 import STORED_DIRECTORY

TRAIN_OPTIONS = {"updates": 1, "batch": 4, "validation_dialogues": 1}
EVALUATE_OPTIONS = {"count": 2, "mmi": False, "judges": False}
OPENERS = ("Tea?", "Soup?")


@pytest.fixture(scope="module")
def trained_run(tiny_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("conditions")
    (directory / "openers.txt").write_text("\n".join(OPENERS))
    settings = {
        "reward": "question",
        "max_turns": 1,
        "speaker": "ann",
        "dull_replies": ["Never."],
        **TRAIN_OPTIONS,
    }
    return ndg_rl.train(directory / "run", model=tiny_model, data=directory / "openers.txt", **settings)


@pytest.fixture
def run_copier(trained_run, tmp_path):
    """Return a function that copies the run and its data into `tmp_path`, overriding the stored settings."""
    shutil.copy(trained_run.settings.data, tmp_path)

    def copy_with_settings(name, **settings):
        path = shutil.copytree(trained_run, tmp_path / name) / "run.json"
        manifest = json.loads(path.read_text())
        path.write_text(json.dumps(manifest | {"settings": manifest["settings"] | settings}))
        return path.parent

    return copy_with_settings


def test_evaluate_inherits_run_settings(trained_run):
    comparison = ndg_rl.evaluate(trained_run, **EVALUATE_OPTIONS)
    assert comparison.conditions == Conditions("question", 1, trained_run.settings.data, ("Never.",), "ann")
    transcripts = comparison.transcripts[str(trained_run.directory)]
    assert {transcript.opener[0] for transcript in transcripts} == set(OPENERS)
    for transcript in transcripts:
        (turn,) = transcript.to_json()["turns"][1:]
        assert (turn["speaker"], turn["rewards"].keys()) == ("ann", {"total", "question"})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward": "alive"}, "a has 'question', b has 'alive'. Pass --reward"),
        ({"max_turns": 3}, "a has 1, b has 3. Pass --turns"),
        ({"speaker": None}, "Pass --speaker"),
        ({"dull_replies": []}, "Pass --dull-replies"),
    ],
)
def test_evaluate_rejects_runs_with_different_settings(run_copier, tmp_path, settings, message):
    run_copier("a"), run_copier("b", **settings)
    with pytest.raises(InputError, match=message):
        ndg_rl.evaluate(tmp_path, **EVALUATE_OPTIONS)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("mine.py:mine", "must be passed explicitly"),
        ("removed", "cannot be loaded"),
        (str(STORED_DIRECTORY / "reward"), "files have changed"),
    ],
)
def test_evaluate_rejects_unloadable_stored_reward(run_copier, reward, message):
    with pytest.raises(InputError, match=f"{message}.* Pass --reward"):
        ndg_rl.evaluate(run_copier("a", reward=reward), **EVALUATE_OPTIONS)


def test_evaluate_rejects_changed_data_unless_overridden(run_copier, tmp_path):
    run_copier("a"), run_copier("b", max_turns=3)
    (tmp_path / "openers.txt").write_text("Other\nOpeners\n")
    with pytest.raises(InputError, match=r"missing or has changed. Pass --data"):
        ndg_rl.evaluate(tmp_path, max_turns=2, **EVALUATE_OPTIONS)
    conditions = ndg_rl.evaluate(tmp_path, "sampled", max_turns=2, **EVALUATE_OPTIONS).conditions
    assert (conditions.max_turns, conditions.data) == (2, None)


def test_seed_groups_exclude_unfinished_and_staging_runs(run_copier, tmp_path):
    names = ("done-0", "done-1", "done-1.new-1")
    runs = {name: run_copier(name, seed=seed) for seed, name in enumerate(names)}
    runs |= {f"cut-{seed}": run_copier(f"cut-{seed}", seed=seed, updates=500) for seed in (0, 1)}
    assert group_runs_by_recipe(runs) == {"done (2 seeds)": ["done-0", "done-1"]}
    rows = ndg_rl.evaluate(tmp_path, **EVALUATE_OPTIONS).rows
    assert [*rows][2:] == ["cut-0 (unfinished)", "cut-1 (unfinished)", "done (2 seeds)"]


@pytest.mark.parametrize(
    ("budget_settings", "row_count", "expected"),
    [
        ({"replies": 8}, 4, True),
        ({"replies": 9}, 4, False),
        ({"updates": 2}, 3, False),
        ({"minutes": 1}, 4, True),
        ({"minutes": 2}, 4, False),
    ],
)
def test_run_is_finished_after_its_budget_and_last_validation(
    run_copier, budget_settings, row_count, expected
):
    """The last row is logged at 59.9 s, just before the clock passes one minute."""
    directory = run_copier("a", **{"updates": None, **budget_settings})
    rows = [
        {"update": 0, "validation": {}, "seconds": 1},
        {"update": 1, "replies": 4, "seconds": 55},
        {"update": 2, "replies": 4, "seconds": 58},
        {"update": 2, "validation": {}, "seconds": 59.9},
    ]
    (directory / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[:row_count]))
    assert Run(directory).is_finished == expected


@pytest.fixture
def sweep_runner(ndg, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.toml").write_text('reward = "question"\nmax_turns = 1\nkl_weight = 0.5\n')
    flags = f"--out runs --model {tiny_model} --updates 1 --batch 4 --validation-dialogues 1 --judges off"
    return lambda arguments: ndg("sweep", "short.toml", *arguments.split(), *flags.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--columns rewrd", "Did you mean 'reward'"),
        ("--stranger nobody", "no agent at nobody"),
        ("--count 1", "count must be at least 2"),
        ("--count 0 --export table.csv", "--export has no effect with --count 0"),
        ("--export a.md ./a.md", "one file twice"),
        ("--export paper.tex --resume", "paper.tex was not written by this sweep"),
        ("ppo", "one value of reward"),
    ],
)
def test_sweep_rejects_invalid_flags_before_training(sweep_runner, tmp_path, arguments, message):
    (tmp_path / "paper.tex").write_text("user")
    status, _, stderr = sweep_runner(arguments)
    assert (status, message in stderr) == (1, True), stderr
    assert ((tmp_path / "runs").exists(), (tmp_path / "paper.tex").read_text()) == (False, "user")


def test_sweep_uses_recipe_settings_and_rejects_changes_on_resume(sweep_runner, tmp_path):
    arguments, table_path = "--seeds 0 --export table.md", tmp_path / "table.md"
    status, output, _ = sweep_runner(f"{arguments} --count 2")
    assert (status, "Reward: question. Turn limit: 1. Data: sampled." in output) == (0, True)
    assert sweep_runner(f"{arguments} --count 2 --resume --columns words")[0] == 0
    assert "words" in table_path.read_text()
    table_path.write_text(table_path.read_text() + "A caption.")
    assert "was edited since" in sweep_runner(f"{arguments} --resume")[2]
    (tmp_path / "short.toml").write_text('reward = "question"\nmax_turns = 1\n')
    assert "kl_weight: was 0.5, now 0.01" in sweep_runner("--seeds 1 --count 0 --resume")[2]
    assert not (tmp_path / "runs" / "short-1").exists()


def test_table_cells_have_no_negative_zero_and_a_bounded_width():
    values = {"reward": -1e-5, "perplexity": 6e18}
    metrics = {"agent": {name: Estimate(value, np.full(2, value)) for name, value in values.items()}}
    [(_, reward, perplexity)] = Comparison(metrics, {}, "partner").table(["all"]).rows
    assert (reward, len(perplexity) < 20) == ("0.000 ± 0.000", True)
