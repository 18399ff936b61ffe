"""Tests of the sense judge and the blind rating sheet."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ndg_rl
from ndg_rl import InputError
from ndg_rl.evaluation.human.sense_sheet import build_sense_sheet
from ndg_rl.evaluation.metrics.judges import SenseJudge

HISTORIES = [["My phone died in the middle of the call."], ["Hi!", "Hello.", "Do you like tea?"], []]
REPLIES = ["Oh no! Did you forget to charge it?", "Yes, green tea most of all.", "Good morning."]


def test_sense_judge_prefers_matched_replies_and_defines_reward(tiny_model, real_reward_model):
    judge = SenseJudge()
    matched_scores, mismatched_scores = (
        judge(HISTORIES[:2], REPLIES[:2]),
        judge(HISTORIES[:2], REPLIES[1::-1]),
    )
    assert (matched_scores - mismatched_scores > 0.5).all()
    rewards = ndg_rl.score(HISTORIES[:2], REPLIES[:2], "sense", tiny_model)
    assert rewards == pytest.approx(matched_scores, abs=0.05)


def reply_in_uppercase(histories):
    return [f"{history[-1].upper()} indeed" for history in histories]


def reply_with_constant(histories):
    return ["hm" for _ in histories]


def fill_ratings(text, get_rating):
    return re.sub(r"\[ \] (.*)", lambda match: f"[{get_rating(match[1])}] {match[1]}", text)


@pytest.fixture
def sheet_path(tiny_model, tmp_path):
    ndg_rl.prepare(
        ([f"tea {index}", f"real {index}", "x", f"y {index}"] for index in range(400)), tmp_path / "data"
    )
    agents = {
        "Uppercase agent": reply_in_uppercase,
        "Constant agent": reply_with_constant,
        "Constant clone": reply_with_constant,
    }
    ndg_rl.sense_sheet(agents, tmp_path / "sheet.txt", data=tmp_path / "data", model=tiny_model, count=10)
    return tmp_path / "sheet.txt"


def test_sheet_accepts_baseline_name_for_agent(tiny_model, tmp_path):
    key = ndg_rl.sense_sheet(
        {"supervised greedy": reply_in_uppercase}, tmp_path / "a.txt", model=tiny_model, count=4
    )
    assert list(key.places) == ["supervised greedy"]


def test_sheet_is_anonymized_shuffled_and_deduplicated(sheet_path):
    text = sheet_path.read_text()
    assert not re.search("Uppercase agent|Constant|people", text)
    assert (text.count("] hm"), text.count("] real"), text.count("indeed")) == (10, 10, 10)
    assert len(set(re.findall(r"\d([a-z]) \[ \] hm", text))) > 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_tally_attributes_ratings_to_agents(ndg, sheet_path, encoding):
    text = sheet_path.read_text()
    for name, constant_rating in (("ann.txt", 1), ("bob.txt", 0)):
        rated_text = fill_ratings(
            text,
            lambda reply, rating=constant_rating: (
                2 if "real" in reply else rating if reply == "hm" else " 0 "
            ),
        )
        sheet_path.with_name(name).write_text(rated_text, encoding=encoding, newline="\r\n")
    tallies = json.loads(
        ndg("tally", sheet_path.with_name("ann.txt"), sheet_path.with_name("bob.txt"), "--json")[1]
    )
    proportions = {
        tally["agent"]: (tally["sensible"]["value"], tally["specific"]["value"]) for tally in tallies
    }
    assert proportions == {
        "Uppercase agent": (0, 0),
        "Constant agent": (0.5, 0),
        "Constant clone": (0.5, 0),
        "people": (1, 1),
    }
    assert {(tally["raters"], tally["messages"]) for tally in tallies} == {(2, 10)}
    assert "100% [72%, 100%]" in ndg("tally", sheet_path.with_name("ann.txt"))[1]


def test_tally_excludes_partially_rated_messages(sheet_path):
    sheet_path.write_text(fill_ratings(sheet_path.read_text(), lambda reply: 1).replace("[1]", "[ ]", 4))
    assert {tally.messages for tally in ndg_rl.tally([sheet_path])} == {8}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text, "no ratings yet"),
        (lambda text: text.replace("[ ]", "[3]", 1), r"line \d+: a rating must be 0, 1 or 2"),
        (lambda text: text.partition("Key of")[0], "lacks the key"),
        (lambda text: text[:-40], "key cannot be read"),
    ],
)
def test_tally_rejects_invalid_sheet(sheet_path, edit, message):
    sheet_path.write_text(edit(sheet_path.read_text()))
    with pytest.raises(InputError, match=message):
        ndg_rl.tally([sheet_path])


def test_sheet_includes_context_for_later_turn(ndg, tiny_model, tmp_path):
    (tmp_path / "openers.txt").write_text("Tea?\nSoup?\n")
    (tmp_path / "plugin.py").write_text(
        "def count_turns(histories): return [f'turn {len(history)}' for history in histories]"
    )
    flags = (
        "--kind",
        "sense",
        "--turn",
        3,
        "--data",
        tmp_path / "openers.txt",
        "--out",
        tmp_path / "sheet.txt",
    )
    assert ndg("judge", f"{tmp_path / 'plugin.py'}:count_turns", tiny_model, *flags)[0] == 0
    assert re.search(
        r"A: Soup\?\nB: turn 1\nA: turn 2\n +\da \[ \] turn 3\n", (tmp_path / "sheet.txt").read_text()
    )


@given(
    st.lists(
        st.tuples(st.sampled_from("xyz"), st.text(max_size=8), st.text(max_size=8)), min_size=1, max_size=5
    )
)
def test_sheet_has_one_labeled_line_per_distinct_reply(rows):
    dialogues = {
        name: [(row[0], row[index]) for row in rows] for index, name in enumerate(("one", "two"), start=1)
    }
    text, key = build_sense_sheet(dialogues, 1, seed=0)
    labels = [match[1] for line in text.splitlines() if (match := re.match(r" +(\d+[a-z]) \[ \] ", line))]
    assert sorted(labels) == sorted({*key.places["one"], *key.places["two"]})
    assert len(labels) == len({*dialogues["one"], *dialogues["two"]})
