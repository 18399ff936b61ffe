import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import ndg_rl
from ndg_rl.errors import import_extra

ROOT = Path(__file__).parents[1]


def test_wheel_contains_only_package_and_bundled_weights(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
        capture_output=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = wheel.namelist()
        weight_bytes = sum(
            entry.file_size for entry in wheel.infolist() if entry.filename.endswith(".safetensors")
        )
    assert {name.split("/")[0].split("-")[0] for name in names} == {"ndg_rl"}
    for required_suffix in (
        "py.typed",
        "model/weights.safetensors",
        "agent/agent.safetensors",
        "model/openers.json",
        "reward_model.safetensors",
        "report.html",
        "LICENSE",
        "NOTICE",
    ):
        assert any(name.endswith(required_suffix) for name in names), required_suffix
    # The limit that docs/model_card.md states.
    assert weight_bytes < 40e6


def test_missing_extra_error_includes_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pettingzoo", None)
    with pytest.raises(ndg_rl.InputError, match=r"pip install '\.\[pettingzoo\]'"):
        import_extra("pettingzoo", "pettingzoo")


def test_every_public_name_exists():
    for package in (ndg_rl, ndg_rl.envs):
        assert all(getattr(package, name) for name in package.__all__)
