import json

import pytest
from scipy.stats import binomtest

from ndg_rl.errors import InputError
from ndg_rl.evaluation.human.key_encoding import encode_key
from ndg_rl.evaluation.human.sense_sheet import build_sense_sheet
from ndg_rl.evaluation.verdicts import PageKey, compute_gain, tally

PAGE_KEY = PageKey("study", ("[bold]rl\x1b[2J", "supervised"), "replies", (True, False, True, False, True), 2)
SENSE_SHEET, _ = build_sense_sheet({"x": [("Where?", "Room 12"), ("Which?", "Room 12")]}, 1, seed=0)


@pytest.fixture
def verdict_writer(tmp_path):
    def write_verdicts(verdicts, session_id="ann", key=PAGE_KEY, **overrides):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.json"
        fields = {
            "format_version": 1,
            "key": encode_key(key),
            "sitting": session_id,
            "saved": 0,
            "verdicts": verdicts,
        }
        path.write_text(json.dumps(fields | overrides))
        return path

    return write_verdicts


@pytest.mark.parametrize(("win_count", "pair_count"), [(7, 10), (5, 5), (0, 3), (60, 101)])
def test_gain_of_one_judge_has_wilson_interval(win_count, pair_count):
    low, high = binomtest(win_count, pair_count).proportion_ci(method="wilson")
    assert compute_gain(win_count, [1] * pair_count) == pytest.approx(
        (2 * win_count / pair_count - 1, 2 * low - 1, 2 * high - 1)
    )


def test_gain_interval_is_independent_of_judges_per_pair():
    assert compute_gain(21, [3] * 10) == pytest.approx(compute_gain(7, [1] * 10))


def test_tally_command_maps_verdicts_to_agents_by_key(verdict_writer, ndg):
    files = (
        verdict_writer(["left", "right", "right", "tie", None]),
        verdict_writer(["left", "tie", None, None, None], "bob"),
    )
    [result] = json.loads(ndg("tally", *files, files[0], "--json")[1])
    assert [result[name] for name in ("judges", "win", "lose", "tie", "identical")] == [2, 3, 1, 2, 2]
    assert result["gain"]["low"] < result["gain"]["value"] == (3 - 1) / (3 + 1) < result["gain"]["high"]
    table_text = ndg("tally", *files)[1]
    assert r"[bold]rl\x1b[2J against supervised" in table_text and "+0.50 [" in table_text


def test_tally_gain_is_none_if_all_verdicts_are_ties(verdict_writer, ndg):
    path = verdict_writer(["tie"] * 5)
    assert json.loads(ndg("tally", path, "--json")[1])[0]["gain"] is None
    assert "none" in ndg("tally", path)[1]


def test_tally_groups_verdicts_by_agent_pair(verdict_writer):
    other_key = PageKey("other", ("x", "y"), "replies", (False,), 0)
    results = tally([verdict_writer(["left"] * 5), verdict_writer(["left"], key=other_key)])
    assert [(result.win, result.lose) for result in results] == [(3, 2), (0, 1)]


def test_tally_command_rejects_invalid_files(verdict_writer, ndg, tmp_path):
    (tmp_path / "text.json").write_text("{")
    (tmp_path / "invalid_key.json").write_text(
        verdict_writer([None] * 5).read_text().replace(encode_key(PAGE_KEY), "\u00e9")
    )
    for files, message in [
        ([], "at least one"),
        ([tmp_path / "missing.json"], "missing"),
        ([tmp_path / "judge.html"], "is an HTML file"),
        ([tmp_path / "text.json"], "corrupt"),
        ([tmp_path / "invalid_key.json"], "key cannot be read"),
        ([verdict_writer(["left"])], "1 verdicts for 5 pairs"),
        ([verdict_writer(["up"] * 5)], "verdicts.0"),
        ([verdict_writer([], format_version=2)], "is not a verdict file"),
    ]:
        status, _, error = ndg("tally", *files)
        assert status == 1 and message in error, files


def test_tally_merges_both_orders_of_an_agent_pair(verdict_writer):
    forward_key, reversed_key = (
        PageKey(agent, (agent, opponent), "replies", (True,) * 3, 1) for agent, opponent in ("xy", "yx")
    )
    files = (
        verdict_writer(["left", "left", "right"], key=forward_key),
        verdict_writer(["right", "right", "tie"], "bob", reversed_key),
    )
    [result] = tally(files)
    assert (result.agent, result.opponent, result.win, result.lose, result.tie) == ("x", "y", 2 + 2, 1, 1)
    assert tally(files[::-1]) == [result] and tally(files[1:])[0].agent == "y"


def test_tally_expands_directory_to_verdict_files_and_rated_sheets(verdict_writer, ndg, tmp_path):
    assert "contains no verdict file" in ndg("tally", tmp_path)[2]
    files = [verdict_writer(["left"] * 5), verdict_writer(["tie"] * 5, "bob"), tmp_path / "rated" / "ann.txt"]
    files[-1].parent.mkdir()
    files[-1].write_text(SENSE_SHEET.replace("[ ]", "[1]"))
    for name, text in {"sheet.txt": SENSE_SHEET, "notes.txt": "Hi", "a.json": "[]", "judge.html": ""}.items():
        (tmp_path / name).write_text(text)
    assert tally([tmp_path, files[0]]) == tally(files)
    files[0].write_text(files[0].read_text()[:40])
    assert "corrupt" in ndg("tally", tmp_path)[2]


@pytest.mark.parametrize(
    "line",
    [
        *("1a [ ]0", "1a 0[ ]", "0 1a [ ]", "01a [ ]", "1a (2)", "1a 1", "1a: 2", "1a [ ] Room 12 2"),
        *("1a [ ]\n2\n", "[2] 1a", "7z [2]", "1a [1]\n1a [2]"),
    ],
)
def test_tally_rejects_malformed_rating_with_line_number(tmp_path, line):
    (path := tmp_path / "ann.txt").write_text(SENSE_SHEET.replace("2a [ ]", "2a [1]").replace("1a [ ]", line))
    with pytest.raises(InputError, match=r"ann\.txt, line \d+: "):
        tally([path])


@pytest.mark.parametrize(
    ("line", "message_count"),
    [("1a [ ]", 1), ("- **1a** [2]", 2), ("1A. [ 2 ]", 2), ("1a \uff3b\uff12\uff3d", 2)],
)
def test_tally_accepts_rating_markup_and_digits_in_replies(tmp_path, line, message_count):
    text = SENSE_SHEET.replace("2a [ ]", "2a [2]").replace("1a [ ]", line)
    (path := tmp_path / "ann.txt").write_text(text, encoding="utf-8")
    [result] = tally([path])
    assert (result.messages, result.specific.value) == (message_count, 1)
