"""Tests of the files that users copy: the examples, the env presets, the agent recipes, and the code in the docs."""

import re
import runpy
import sys
import tomllib
from pathlib import Path

import gymnasium as gym
import pytest

ROOT = Path(__file__).parents[1]
DOC_PAGES = [
    path
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in path.read_text(encoding="utf-8")
]


@pytest.mark.parametrize(
    ("name", "expected_output"),
    [
        ("random_agent", "ended by"),
        ("own_loop", "reward 0."),
        ("torchrl_agent", "KL "),
        ("dqn_agent", "DQN: "),
        ("custom_reward", "that exclaim"),
    ],
)
def test_example_prints_expected_output(name, expected_output, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "1"])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    assert expected_output in capsys.readouterr().out


@pytest.mark.parametrize("path", sorted(ROOT.glob("envs/*.toml")), ids=lambda path: path.name)
def test_env_preset_steps_and_trains(path, ndg, tmp_path):
    preset = tomllib.loads(path.read_text())
    env = gym.make("ndg_rl:DialogSim-v0", **preset)
    env.reset(seed=0)
    assert env.step(env.action_space.sample())[0] in env.observation_space
    flags = ("--updates", 1, "--batch", 8, "--validation-dialogues", 1)
    assert ndg("train", "--config", path, "--out", tmp_path, *flags)[0] == 0


@pytest.mark.parametrize("path", sorted(ROOT.glob("agents/*.toml")), ids=lambda path: path.name)
def test_agent_recipe_trains_and_stores_its_settings(path, ndg, tiny_model, tiny_data, tmp_path):
    from ndg_rl.agents.run import Run

    flags = {"updates": 2, "batch": 16, "validation_dialogues": 2}
    arguments = [part for name, value in flags.items() for part in (f"--{name.replace('_', '-')}", value)]
    assert (
        ndg(
            "train",
            "--config",
            path,
            "--model",
            tiny_model,
            "--data",
            tiny_data,
            "--out",
            tmp_path,
            *arguments,
        )[0]
        == 0
    )
    assert Run(tmp_path).manifest["settings"].items() >= (tomllib.loads(path.read_text()) | flags).items()


@pytest.mark.parametrize("path", DOC_PAGES, ids=lambda path: path.name)
def test_doc_code_blocks_run(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks, namespace = re.findall(r"```python\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL), {}
    assert blocks
    for block in blocks:
        exec(compile(block, str(path), "exec"), namespace)


def test_doc_link_targets_exist():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
