"""Run the rows of `benchmarks.papers` at a tiny size."""

import re
from dataclasses import replace

import pytest

import ndg_rl
from benchmarks.papers import perplexity
from benchmarks.papers.__main__ import run_experiments
from benchmarks.papers.sheets import collect_ratings
from benchmarks.papers.study import Study


@pytest.fixture
def study(tiny_data, tiny_model, tmp_path):
    for name in ("friends", "dailydialog", "bundled/self_dialogue", "bundled/chitchat", "bundled/more_chat"):
        (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(tiny_data)
    return Study(
        tmp_path / "data", tmp_path / "out", (0,), message_count=4, sheet_size=12, model=str(tiny_model)
    )


def test_second_run_reuses_models_and_prints_same_table(study, capsys, monkeypatch):
    study = replace(study, overrides=("decay_steps=2", "batch_tokens=100"))
    run_experiments(study, ("chitchat",))
    table = capsys.readouterr().out
    assert re.search(r"speaker +[\d.]+ +[+-][\d.]+%", table)
    monkeypatch.delattr(perplexity, "pretrain")
    monkeypatch.delattr(perplexity, "dialogue_losses")
    run_experiments(study, ("chitchat",))
    assert capsys.readouterr().out == table


@pytest.mark.parametrize(
    ("row", "overrides"),
    [("consistency", ()), ("mmi", ()), ("lookahead", ("replies=1", "validation_dialogues=2", "batch=16"))],
)
def test_row_writes_sheet_and_tallies_it_once_rated(study, capsys, row, overrides):
    study = replace(study, overrides=overrides)
    run_experiments(study, (row,))
    assert "Blind sheet" not in capsys.readouterr().out
    (path,) = (study.out / "sheets").iterdir()
    path.write_text(path.read_text().replace("[ ]", "[1]"))
    run_experiments(study, (row,))
    assert "100" in capsys.readouterr().out.partition("Blind sheet")[2]


def test_collect_ratings_attributes_each_rating_to_its_system(study):
    exchanges = {"first": [("Hi", "good"), ("Bye", "fair")], "second": [("Hi", "bad"), ("Bye", "fair")]}
    assert collect_ratings(study, "sense", exchanges) == {}
    (path,) = (study.out / "sheets").iterdir()
    for rating, reply in enumerate(("bad", "fair", "good")):
        assert collect_ratings(study, "sense", exchanges) == {}
        path.write_text(path.read_text().replace(f"[ ] {reply}", f"[{rating}] {reply}"))
    rates = collect_ratings(study, "sense", exchanges)
    assert {name: [rate.value for rate in pair] for name, pair in rates.items()} == {
        "first": [1, 0.5],
        "second": [0.5, 0],
    }


@pytest.mark.parametrize(("rows", "message"), [(("frends",), "friends"), (("mmi", "paper"), "one row")])
def test_run_experiments_rejects_invalid_rows(study, rows, message):
    with pytest.raises(ndg_rl.InputError, match=message):
        run_experiments(replace(study, overrides=("seed=1",)), rows)
