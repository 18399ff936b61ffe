import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ndg_rl
from ndg_rl.plugins import load_object

REWARDS_DIRECTORY = Path(__file__).parents[2] / "rewards"


def get_reward_spec(name):
    """Return the plugin spec that is documented in the docstring of rewards/`name`.py."""
    return str(
        REWARDS_DIRECTORY
        / re.search(r"rewards/(\w+\.py:\w+)", (REWARDS_DIRECTORY / f"{name}.py").read_text())[1]
    )


@pytest.fixture
def classifier(model_downloader):
    pytest.importorskip("transformers")
    model_downloader(load_object(f"{REWARDS_DIRECTORY}/sentiment.py:CLASSIFIER"))


@pytest.mark.parametrize("name", sorted(path.stem for path in REWARDS_DIRECTORY.glob("*.py")))
def test_example_reward_passes_checker(name, tiny_model, request):
    if name == "sentiment":
        request.getfixturevalue("classifier")
    ndg_rl.check_reward(get_reward_spec(name), tiny_model)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("asks", {}, [1, 0]),
        ("draws_out", {"answers": ["one two three", "la " * 20]}, [3 / 12, 1]),
        ("covers_ground", {"done": [False, True]}, [0, 4 / 50]),
    ],
)
def test_rule_based_examples_return_documented_values(name, options, expected, tiny_model):
    scores = ndg_rl.score(
        [["Hi!"], ["Good tea?"]], ["Tea?", "No, bad tea."], get_reward_spec(name), tiny_model, **options
    )
    assert scores.tolist() == expected


def test_specific_reward_prefers_history_dependent_reply(tiny_model):
    topics = ["films", "music", "tennis", "soup", "trains", "cats"]
    histories, replies = (
        [[f"Do you like {topic}?"] for topic in topics],
        [f"I love {topic} a lot." for topic in topics],
    )
    relevant_scores, irrelevant_scores = (
        ndg_rl.score(histories, texts, get_reward_spec("specific"), tiny_model)
        for texts in (replies, [histories[0][0]] * 6)
    )
    assert np.mean(relevant_scores) > np.mean(irrelevant_scores)


def test_sentiment_reward_prefers_positive_reply(classifier, tiny_model):
    positive_score, negative_score = ndg_rl.score(
        [[], []], ["I love it!", "That was awful."], get_reward_spec("sentiment"), tiny_model
    )
    assert positive_score > 0.9 > 0.1 > negative_score


def test_installed_reward_is_discovered_by_entry_point(tiny_model, tmp_path, monkeypatch):
    pytest.importorskip("pip")
    source, target = (
        shutil.copytree(REWARDS_DIRECTORY / "brevity", tmp_path / "source"),
        tmp_path / "installed",
    )
    offline_flags = ["--no-index", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", *offline_flags, "--target", target, source], check=True
    )
    monkeypatch.syspath_prepend(target)
    ndg_rl.check_reward("brevity", tiny_model)
    assert ndg_rl.score([[]] * 3, ["Hi.", "la " * 10, ""], "brevity", tiny_model).tolist() == [1, 8 / 10, 0]
