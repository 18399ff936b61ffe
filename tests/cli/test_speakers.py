import json

import pytest


def test_speakers_lists_names_and_neighbours(ndg, tiny_model):
    assert ndg("speakers", "--model", tiny_model) == (0, "ann\nbob\ncy\n", "")
    similarities = json.loads(ndg("speakers", "--model", tiny_model, "--near", "ann", "--json")[1])
    assert set(similarities) == {"bob", "cy"}
    assert (
        max(similarities, key=similarities.get)
        in ndg("speakers", "--model", tiny_model, "--near", "ann", "--count", 1)[1]
    )


def test_speakers_plots_map(ndg, tiny_model, tmp_path):
    command = ("speakers", "--model", tiny_model, "--plot", path := tmp_path / "map.svg")
    assert list(json.loads(ndg(*command, "--json")[1])) == ["ann", "bob", "cy"]
    assert "<!-- ann -->" in path.read_text()
    assert "--overwrite" in ndg(*command)[2]


def test_speakers_reports_consistency(ndg, tiny_model, tmp_path):
    stdout = ndg("speakers", "--model", tiny_model, "--consistency", "--speaker", "bob")[1]
    assert all(text in stdout for text in ("over 3 speakers", "How old are you?", "What bob says"))
    (tmp_path / "pairs.tsv").write_text("Do you like tea?\tWhat about tea?\tzebra=zebra\n")
    result = json.loads(
        ndg("speakers", "--model", tiny_model, "--pairs", tmp_path / "pairs.tsv", "--json")[1]
    )
    assert result["consistent"] == {
        "value": 0,
        "low": 0,
        "high": pytest.approx(1.96**2 / (3 + 1.96**2), abs=1e-3),
    }
    assert [len(answers) for answers in result["speakers"].values()] == [1, 1, 1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--near", "Bobb"], "Did you mean 'bob'"),
        (["--near", "bob", "--count", "0"], "at least 1"),
        (["--near", "bob", "--consistency"], "not both"),
        (["--near", "bob", "--plot", "map.png"], "draws all speakers"),
        (["--plot", "map.txt"], "image format"),
        (["--overwrite"], "no effect"),
        (["--pairs", "nowhere.tsv"], "no file"),
    ],
)
def test_speakers_rejects_invalid_flags(ndg, tiny_model, flags, message):
    status, _, stderr = ndg("speakers", "--model", tiny_model, *flags)
    assert status == 1
    assert message in stderr
