"""Split labels and scenario grouping prevent test data from leaking into the training split."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ndg_rl.corpus import SPLITS, PrepareSettings, prepare, read_corpus, read_episodes, read_split
from ndg_rl.errors import InputError

LABELS = ["train"] * 6 + ["test"] * 4 + ["validation"] * 2
TURNS = [[f"{label} question {index}", f"answer {index}"] for index, label in enumerate(LABELS)]
EXPECTED = {"train": TURNS[:6], "valid": TURNS[10:], "test": TURNS[6:10]}
DIALOGUES_BY_SPLIT = {"train": TURNS[:6], "test": TURNS[6:10], "dev": TURNS[10:]}


def label_dialogues(make_fields):
    return [make_fields(label) | {"turns": turns} for label, turns in zip(LABELS, TURNS, strict=True)]


def to_pairs(dialogues):
    return [{"prompt": prompt, "response": response} for prompt, response in dialogues]


def read_texts(directory):
    return {
        split: [[turn.text for turn in dialogue] for dialogue in read_split(directory, split)]
        for split in SPLITS
    }


LAYOUTS = {
    **{
        name: label_dialogues(lambda label, name=name: {name: label})
        for name in ("data_split", "Split", "splitName", "partition", "subset", "set", "usage")
    },
    "nested key": label_dialogues(lambda label: {"meta": {"split": label}}),
    "only held-out labels": label_dialogues(lambda label: {} if label == "train" else {"data_split": label}),
    "by id": {
        f"d{index}": value for index, value in enumerate(label_dialogues(lambda label: {"split": label}))
    },
    "by split": {"version": 1}
    | {
        name: [{"turns": turns} for turns in split_dialogues]
        for name, split_dialogues in DIALOGUES_BY_SPLIT.items()
    },
    "pairs by split": {
        name: to_pairs(split_dialogues) for name, split_dialogues in DIALOGUES_BY_SPLIT.items()
    },
    "labelled wrappers": [
        {"split": name, "data": to_pairs(split_dialogues)}
        for name, split_dialogues in DIALOGUES_BY_SPLIT.items()
    ],
    "rows": [pair | {"data_split": label} for pair, label in zip(to_pairs(TURNS), LABELS, strict=True)],
    "wrapped rows": {
        "messages": [
            {"chat": index, "split": label, "text": text}
            for index, label in enumerate(LABELS)
            for text in TURNS[index]
        ]
    },
}


@pytest.mark.parametrize("value", LAYOUTS.values(), ids=LAYOUTS)
def test_json_split_labels_assign_splits(write_file, tmp_path, value):
    prepare(write_file("c.json", json.dumps(value)), tmp_path / "data")
    assert read_texts(tmp_path / "data") == EXPECTED


@pytest.mark.parametrize("name", ["data_split", "Partition", "Teil"])
def test_table_split_column_assigns_splits(write_file, tmp_path, name):
    rows = [f"{label},{prompt},{reply}\n" for label, (prompt, reply) in zip(LABELS, TURNS, strict=True)]
    prepare(write_file("c.csv", "".join([f"{name},prompt,response\n", *rows])), tmp_path / "data")
    assert read_texts(tmp_path / "data") == EXPECTED


def test_split_label_aliases_do_not_divide_a_dialogue(write_file, read_dialogues):
    assert read_dialogues(write_file("c.csv", "chat,split,text\n1,dev,Tea?\n1,Validation,No.\n")) == [
        ["a: Tea?", "b: No."]
    ]


def test_convokit_conversation_metadata_assigns_splits(write_file, tmp_path):
    rows = [
        {"id": text, "conversation_id": index, "text": text, "reply_to": None}
        for index, turns in enumerate(TURNS)
        for text in turns
    ]
    write_file(
        "kit/conversations.json",
        json.dumps({index: {"meta": {"split": label}} for index, label in enumerate(LABELS)}),
    )
    prepare(write_file("kit/utterances.jsonl", "\n".join(map(json.dumps, rows))).parent, tmp_path / "data")
    assert read_texts(tmp_path / "data") == EXPECTED


def test_ambiguous_split_labels_require_split_column_setting(tmp_path):
    conflicting_dialogues = label_dialogues(lambda label: {"old_split": "train", "new_split": label})
    with pytest.raises(InputError, match=r"'old_split' and 'new_split'.*--split-column"):
        prepare(conflicting_dialogues, tmp_path)
    with pytest.raises(InputError, match="Unknown column 'part'"):
        prepare(conflicting_dialogues, tmp_path, PrepareSettings(split_column="part"))
    prepare(conflicting_dialogues, tmp_path, PrepareSettings(split_column="new_split"))
    assert read_texts(tmp_path) == EXPECTED
    mislabelled_dialogues = label_dialogues(lambda label: {"split": label.replace("test", "holdout")})
    with pytest.raises(InputError, match="Dialogue 7: 'split' is 'holdout'"):
        prepare(mislabelled_dialogues, tmp_path, overwrite=True)
    for overrides in ({"split_column": ""}, {"resplit": True}):
        assert (
            sum(
                prepare(
                    mislabelled_dialogues, tmp_path, PrepareSettings(**overrides), True
                ).dialogues.values()
            )
            == 12
        )
    assert len([*read_corpus(mislabelled_dialogues)]) == 12


def test_topic_and_scenario_fields_are_not_split_labels(tmp_path):
    dialogues = label_dialogues(
        lambda label: {"topic": label.replace("validation", "hotel"), "status": "valid"}
    )
    dialogues = [value | {"scenario": {"split": index}} for index, value in enumerate(dialogues)]
    assert not prepare(dialogues, tmp_path).notes


def make_task_dialogues(scenarios):
    return [
        {"turns": [f"offer {index}", "fine"], "scenario": {"pie": scenario}}
        for index, scenario in enumerate(scenarios)
    ]


def read_scenarios(directory):
    return [{episode.scenario["pie"] for episode in read_episodes(directory, split)} for split in SPLITS]


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(3, 12), st.integers(1, 4), st.integers(0, 99), st.sampled_from([0.05, 0.4]))
def test_scenarios_are_disjoint_across_splits(tmp_path, scenario_count, repeat_count, seed, fraction):
    dialogues = make_task_dialogues([*range(scenario_count)] * repeat_count)
    summary = prepare(
        dialogues, tmp_path, PrepareSettings(seed=seed, valid=fraction, test=fraction), overwrite=True
    )
    scenarios = read_scenarios(tmp_path)
    assert all(scenarios) and sum(map(len, scenarios)) == scenario_count
    assert sum(summary.dialogues.values()) == len(dialogues)


def test_unlabelled_dialogue_inherits_scenario_split(tmp_path):
    dialogues = make_task_dialogues([0, 1, 2, 0, 1, 2])
    prepare(
        [dialogue | {"split": split} for dialogue, split in zip(dialogues, SPLITS, strict=False)]
        + dialogues[3:],
        tmp_path,
    )
    assert read_scenarios(tmp_path) == [{0}, {1}, {2}]


def test_scenario_grouping_is_disabled_with_fewer_scenarios_than_splits(tmp_path):
    summary = prepare(make_task_dialogues([0, 1] * 50), tmp_path)
    assert summary.dialogues["train"] > 80 and "2 scenario(s) cannot fill 3 splits" in summary.notes[0]
