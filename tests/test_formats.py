"""Tests of stored formats. `tests/stored/v1` is never rewritten; each new format gets a separate directory."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ndg_rl
from ndg_rl import InputError
from ndg_rl.agents.run import Run
from ndg_rl.corpus import read_split

STORED_DIRECTORY = Path(__file__).parent / "stored" / "v1"
EXPECTED_OUTPUTS = json.loads((STORED_DIRECTORY / "expected.json").read_text())


@pytest.fixture
def stored_copy(tmp_path):
    return Path(shutil.copytree(STORED_DIRECTORY, tmp_path / "elsewhere"))


def test_stored_data_has_recorded_dialogue_counts():
    assert [
        len(list(read_split(STORED_DIRECTORY / "data", split))) for split in ("train", "valid", "test")
    ] == EXPECTED_OUTPUTS["dialogues"]


def test_stored_model_matches_recorded_fingerprint_and_log_prob():
    model = ndg_rl.load_model(STORED_DIRECTORY / "run" / "model", precision="fp32")
    assert model.fingerprint == Run(STORED_DIRECTORY / "run").manifest["fingerprints"]["model"]
    assert model.log_prob([["Do you like tea?"]], ["Yeah."], "ann")[0] == pytest.approx(
        EXPECTED_OUTPUTS["log_prob"], abs=1e-3
    )


def test_copied_run_loads_and_resumes_without_original_model(ndg, stored_copy):
    assert not Path(Run(stored_copy / "run").settings.model).exists()
    agent = ndg_rl.load_agent(stored_copy / "run", precision="fp32", decode="greedy")
    assert agent.reply([["Do you like tea?"]]) == [EXPECTED_OUTPUTS["reply"]]
    status, _, stderr = ndg("train", "--out", stored_copy / "run", "--resume", "--updates", 3)
    assert status == 0, stderr
    assert [row["update"] for row in Run(stored_copy / "run").updates] == [1, 2, 3]


def test_run_manifest_records_fingerprints_and_versions():
    manifest = Run(STORED_DIRECTORY / "run").manifest
    assert manifest["fingerprints"].keys() == {"model", "data", "reward"}
    assert all(manifest["versions"][name] for name in ("python", "ndg_rl", "torch", "torchrl"))


def test_load_agent_rejects_mismatched_model(tiny_model):
    with pytest.raises(InputError, match="was trained on model"):
        ndg_rl.load_agent(STORED_DIRECTORY / "run", model=tiny_model)


@pytest.mark.parametrize(
    "name",
    [
        "run.json",
        "agent.safetensors",
        "model/model.json",
        "model/tokenizer.json",
        "model/weights.safetensors",
    ],
)
def test_load_agent_reports_truncated_or_missing_file(stored_copy, name):
    path = stored_copy / "run" / name
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=f"{path.name} is corrupt"):
        ndg_rl.load_agent(stored_copy / "run")
    path.unlink()
    with pytest.raises(InputError, match=r"has no|missing"):
        ndg_rl.load_agent(stored_copy / "run")


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "log.jsonl"])
def test_resume_rejects_truncated_file(ndg, stored_copy, name):
    path = stored_copy / "run" / name
    path.write_bytes(path.read_bytes()[:-50])
    status, _, stderr = ndg("train", "--out", stored_copy / "run", "--resume")
    assert (status, name in stderr, "truncated" in stderr) == (1, True, True)


@pytest.mark.parametrize("name", ["data/data.json", "run/run.json", "run/model/model.json"])
def test_newer_format_version_raises_upgrade_error(stored_copy, name):
    (stored_copy / name).write_text(
        json.dumps(json.loads((stored_copy / name).read_text()) | {"format_version": 2})
    )
    with pytest.raises(InputError, match=r"format 2.*Upgrade"):
        read_split(stored_copy / "data", "train") if "data" in name else ndg_rl.load_agent(
            stored_copy / "run"
        )


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda children: (
        st.lists(children, max_size=2) | st.dictionaries(st.text(max_size=2), children, max_size=2)
    ),
    max_leaves=3,
)


def test_edited_model_description_loads_or_raises_input_error(stored_copy):
    path = stored_copy / "run" / "model" / "model.json"
    original_fields = json.loads(path.read_text())
    key_paths = [(key, None) for key in original_fields] + [
        ("config", key) for key in original_fields["config"]
    ]

    @given(st.sampled_from(key_paths), JSON_VALUES | st.sampled_from([2**18, 64, 0, []]))
    def check_edit(key_path, value):
        key, nested_key = key_path
        path.write_text(
            json.dumps(
                original_fields
                | {key: value if nested_key is None else original_fields[key] | {nested_key: value}}
            )
        )
        try:
            assert len(ndg_rl.load_agent(path.parent).reply([["Hi"]])) == 1
        except InputError as error:
            assert "model" in str(error)

    check_edit()
