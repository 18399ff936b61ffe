import json

import pytest

import ndg_rl
from tests.decoding.untrained import build_untrained_model


@pytest.fixture(scope="module")
def untrained_attention_model(tiny_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("untrained_attention_model")
    build_untrained_model(ndg_rl.load_model(tiny_model), "both").save(directory)
    return directory


def test_attention_prints_tables_and_writes_plot(ndg, untrained_attention_model, tmp_path):
    status, stdout, _ = ndg(
        "attention",
        "[red]Hi\x1b",
        "Yeah.",
        "--model",
        untrained_attention_model,
        "--plot",
        tmp_path / "a.png",
    )
    assert status == 0
    assert all(text in stdout for text in ("[red]Hi\\x1b", "sentence weight", "looks most at"))
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_attention_json_has_weights_for_each_token(ndg, untrained_attention_model):
    result = json.loads(
        ndg("attention", "Yeah.", "--agent", untrained_attention_model, "--reply", "Yeah.", "--json")[1]
    )
    assert result["turns"] == ["(start)", "Yeah."]
    assert [len(row) for row in result["word_weights"]] == [len(result["tokens"])] * 3


@pytest.mark.parametrize(
    ("history", "message"), [([], "expected at least one turn"), (["Hi"], "no attention")]
)
def test_attention_rejects_invalid_arguments(ndg, tiny_model, history, message):
    status, _, stderr = ndg("attention", *history, "--model", tiny_model)
    assert status == 1
    assert message in stderr
