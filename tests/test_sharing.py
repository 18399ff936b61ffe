"""Tests that model and run directories contain no corpus text, absolute paths or host names."""

import json
import shutil
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ndg_rl
from ndg_rl import PluginError
from ndg_rl.agents.run import Run
from ndg_rl.corpus import PrepareSettings, read_split
from ndg_rl.plugins import strip_directories
from ndg_rl.pretraining.dataset import find_most_common_replies

SMALL_RUN_SETTINGS = {"updates": 1, "batch": 4, "max_turns": 2, "validation_dialogues": 2}


def concatenate_files(directory):
    """Return the relative paths and contents of all files under `directory` as one byte string."""
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return b"\n".join(bytes(path.relative_to(directory)) + path.read_bytes() for path in paths)


def test_run_stores_no_opener_absolute_path_or_hostname(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "jos-laptop")
    project_directory = tmp_path / "project"
    ndg_rl.prepare(
        ([f"My secret is {index}.", f"Mine is {index + 1}."] for index in range(40)),
        project_directory / "data",
    )
    (project_directory / "mine.py").write_text(
        "def mine(turn): return 1\ndef partner(histories): return ['tea'] * len(histories)\n"
    )
    plugin_specs = {
        "reward": f"question + {project_directory}/mine.py:mine",
        "partner": f"{project_directory}/mine.py:partner",
    }
    run = ndg_rl.train(
        project_directory / "run",
        model=tiny_model,
        data=project_directory / "data",
        **plugin_specs,
        **SMALL_RUN_SETTINGS,
    )
    assert next(read_split(project_directory / "data", "valid"))[0].text.startswith("My secret")
    assert len(run.validations[0]["dialogues"]) == 2
    stored_bytes = concatenate_files(run.directory)
    assert [
        secret for secret in (b"secret", bytes(tmp_path.parent), b"jos-laptop") if secret in stored_bytes
    ] == []
    # The stored data path is relative, so the run and the data can be moved together.
    moved_project = shutil.move(project_directory, tmp_path / "moved")
    plugin_specs = {
        name: spec.replace(str(project_directory), str(moved_project)) for name, spec in plugin_specs.items()
    }
    resumed_run = ndg_rl.train(moved_project / "run", resume=True, updates=2, **plugin_specs)
    assert (len(resumed_run.updates), resumed_run.settings.data) == (2, str(moved_project / "data"))


def test_run_stores_plugin_error_flag_without_message(tiny_model, tmp_path):
    (tmp_path / "mine.py").write_text("def mine(turn): raise KeyError('secret')\n")
    with pytest.raises(PluginError):
        ndg_rl.train(
            tmp_path / "run", model=tiny_model, reward=f"{tmp_path}/mine.py:mine", **SMALL_RUN_SETTINGS
        )
    assert Run(tmp_path / "run").manifest["plugin_error"] is True


def test_data_and_model_directories_store_no_absolute_path(tiny_model, tmp_path):
    (tmp_path / "words").write_text("hi\nhello\nbye\n")
    (tmp_path / "ids.txt").write_text("1|2\n2|3\n3|1\n")
    settings = PrepareSettings(format="li2016", vocabulary=str(tmp_path / "words"))
    ndg_rl.prepare(tmp_path / "ids.txt", tmp_path / "data", settings)
    assert bytes(tmp_path.parent) not in concatenate_files(tmp_path / "data") + concatenate_files(tiny_model)


@pytest.mark.parametrize(
    ("source", "expected_source"),
    [
        ("/home/jo/my rewards/a.py:f", "a.py:f"),
        ("default+2*/home/jo/a.py:f * C:\\Users\\jo\\b.py:g", "default+2*a.py:f * b.py:g"),
        ("hf:/home/jo/gpt", "hf:gpt"),
        ("hf:makers/gpt", "hf:makers/gpt"),
        ("rewards/asks.py:asks", "rewards/asks.py:asks"),
    ],
)
def test_strip_directories_removes_absolute_paths(source, expected_source):
    assert strip_directories(source) == expected_source


def test_dull_replies_exclude_rare_replies_and_contact_details():
    reply_counts = {"Write to jo@example.org": 9, "Yes.": 5, "No.": 7, "My name is Jo.": 4}
    replies = [
        (dialogue_index, text) for text, count in reply_counts.items() for dialogue_index in range(count)
    ]
    assert find_most_common_replies([*replies, *[(0, "Said in one dialogue.")] * 20]) == ("No.", "Yes.")


@given(
    st.lists(st.tuples(st.integers(0, 6), st.sampled_from(["a", "b", "a@b.org"])), min_size=20, max_size=60)
)
def test_dull_replies_occur_in_at_least_five_dialogues(replies):
    common_replies = {
        text
        for text in "ab"
        if len({dialogue_index for dialogue_index, reply in replies if reply == text}) >= 5
    }
    assert set(find_most_common_replies(replies)) == (common_replies or {""})


def test_model_without_common_replies_stores_none_and_trains(ndg, tmp_path):
    ndg_rl.prepare(
        ([f"Who is {index}?", "Write to jo@example.org"] for index in range(30)), tmp_path / "data"
    )
    size_flags = ("--embedding-size", 8, "--hidden-size", 8, "--max-tokens", 8)
    assert ndg("pretrain", tmp_path / "data", "--out", tmp_path / "model", "--steps", 2, *size_flags)[0] == 0
    assert json.loads((tmp_path / "model" / "model.json").read_text())["dull_replies"] == [""]
    assert ndg_rl.train(tmp_path / "run", model=tmp_path / "model", **SMALL_RUN_SETTINGS).best["score"] >= 0
