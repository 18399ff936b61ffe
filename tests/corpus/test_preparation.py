import json
import random
import shutil

import pytest

from ndg_rl import storage
from ndg_rl.cli import main
from ndg_rl.corpus import (
    SPLITS,
    PrepareSettings,
    Turn,
    compute_data_fingerprint,
    dialogue_to_json,
    prepare,
    read_openers,
    read_split,
)
from ndg_rl.errors import InputError


def make_corpus(dialogue_count, turn_count=2, prefix="d"):
    return [
        [f"{prefix}{dialogue_index} turn {turn_index}" for turn_index in range(turn_count)]
        for dialogue_index in range(dialogue_count)
    ]


def to_json_lines(dialogues):
    return "".join(json.dumps(dialogue) + "\n" for dialogue in dialogues)


def read_split_texts(directory):
    return {
        split: [[turn.text for turn in dialogue] for dialogue in read_split(directory, split)]
        for split in SPLITS
    }


@pytest.fixture
def data_directory(tmp_path):
    return tmp_path / "data"


def test_split_assignment_depends_only_on_content_and_seed(tmp_path, data_directory):
    dialogues = make_corpus(2000)
    summary = prepare(iter(dialogues), data_directory)
    # 5% of 2,000 is 100, with a standard deviation of 10.
    assert 70 < summary.dialogues["valid"] < 130 and 70 < summary.dialogues["test"] < 130
    assert sum(summary.turns.values()) == 4000
    prepare(dialogues[::-1] + make_corpus(500, prefix="new"), tmp_path / "more")
    assert {*map(tuple, read_split_texts(data_directory)["test"])} <= {
        *map(tuple, read_split_texts(tmp_path / "more")["test"])
    }
    prepare(dialogues, tmp_path / "seed", PrepareSettings(seed=1))
    assert read_split_texts(tmp_path / "seed")["test"] != read_split_texts(data_directory)["test"]


def test_python_dialogue_forms_are_stored_as_identical_json(data_directory):
    turns = (Turn('Z"', "你 \\ ok"), Turn("b", "x"))
    input_forms = [
        turns,
        [tuple(turn) for turn in turns],
        dialogue_to_json(turns),
        dialogue_to_json(turns)["turns"],
    ]
    assert prepare(input_forms, data_directory).dropped_dialogues == {"duplicate": 3}
    assert json.loads((data_directory / "train.jsonl").read_bytes()) == dialogue_to_json(turns)
    with pytest.raises(InputError, match="Dialogue 2: a turn must be"):
        prepare([["a", "b"], ["a", 5]], data_directory, overwrite=True)


@pytest.mark.parametrize(
    "dialogues", [make_corpus(3), make_corpus(4), make_corpus(1, turn_count=6), make_corpus(2, turn_count=90)]
)
@pytest.mark.parametrize("seed", range(3))
def test_small_corpus_fills_every_split_without_dropping_turns(data_directory, dialogues, seed):
    summary = prepare(dialogues, data_directory, PrepareSettings(seed=seed, valid=0.3, test=0.3))
    assert all(summary.dialogues.values())
    assert sum(summary.turns.values()) == sum(map(len, dialogues))


def test_unfillable_split_is_reported_in_notes(data_directory):
    summary = prepare(make_corpus(2), data_directory)
    assert summary.dialogues == {"train": 1, "valid": 1, "test": 0}
    assert "test split" in summary.notes[0]


def test_deduplication_ignores_case_spacing_and_punctuation_but_not_marks_or_emoji(data_directory):
    duplicates = [["I'll go.", "Straße"], ["i \u2019 ll  GO", "STRASSE!"]]
    distinct_dialogues = [["की", "👍"], ["का", "👍"], ["का", "👎"], ["I'll", "go. Straße"]]
    assert prepare(duplicates + distinct_dialogues, data_directory).dropped_dialogues == {"duplicate": 1}


def test_official_splits_are_kept_and_leaked_dialogues_dropped(write_file, data_directory):
    train_dialogues, valid_dialogues, test_dialogues = (
        make_corpus(5, turn_count=5),
        make_corpus(2, prefix="v"),
        make_corpus(2, prefix="t"),
    )
    half_overlapping = [*train_dialogues[2][:3], "x", "y"]  # 2 of 4 pairs are in train.
    near_duplicate = [*train_dialogues[1][:4], "z"]  # 3 of 4 pairs are in train.
    write_file("c/train.jsonl", to_json_lines(train_dialogues))
    write_file("c/dev/part.jsonl", to_json_lines([*valid_dialogues, test_dialogues[0]]))
    directory = write_file(
        "c/my_test.jsonl",
        to_json_lines(
            [*test_dialogues, [text.upper() for text in train_dialogues[0]], near_duplicate, half_overlapping]
        ),
    ).parent
    summary = prepare(directory, data_directory)
    assert read_split_texts(data_directory) == {
        "train": train_dialogues,
        "valid": valid_dialogues,
        "test": [*test_dialogues, half_overlapping],
    }
    assert summary.dropped_dialogues == {
        "held out, but also in another split": 2,
        "held out, but mostly repeats another split": 1,
    }
    assert (
        prepare(directory, data_directory, PrepareSettings(resplit=True), overwrite=True).dialogues["train"]
        > 5
    )


def test_missing_split_is_sampled_from_train_and_test_only_corpus_is_resplit(write_file, data_directory):
    test_path = write_file("test.jsonl", to_json_lines(make_corpus(4, prefix="t")))
    summary = prepare([write_file("train.jsonl", to_json_lines(make_corpus(100))), test_path], data_directory)
    assert summary.dialogues["test"] == 4 and summary.dialogues["valid"] > 0
    assert all(prepare(test_path, data_directory, overwrite=True).dialogues.values())


def test_split_column_assigns_splits(write_file, data_directory):
    prepare(
        write_file("c.csv", "split,prompt,response\ntrain,a,b\nValidation,c,d\ntest,e,f\n"), data_directory
    )
    assert read_split_texts(data_directory) == {
        "train": [["a", "b"]],
        "valid": [["c", "d"]],
        "test": [["e", "f"]],
    }


def test_tree_branches_are_assigned_to_one_split(write_file, data_directory):
    rows = [
        {
            "id": f"{tree_index}.{node_index}",
            "conversation_id": tree_index,
            "text": f"{tree_index} n{node_index}",
            "reply_to": f"{tree_index}.0",
        }
        | ({} if node_index else {"reply_to": None})
        for tree_index in range(30)
        for node_index in range(4)
    ]
    write_file("kit/speakers.json", '{"conversations": []}')
    prepare(
        write_file("kit/utterances.jsonl", to_json_lines(rows)).parent,
        data_directory,
        PrepareSettings(valid=0.3, test=0.3),
    )
    assert sum(len({root for root, _ in split}) for split in read_split_texts(data_directory).values()) == 30


@pytest.mark.parametrize("seed", range(3))
def test_pairs_from_one_transcript_do_not_leak_between_splits(data_directory, seed):
    pairs = [[f"line {index}", f"line {index + 1}"] for index in range(150)]
    random.Random(seed).shuffle(pairs)
    summary = prepare(pairs, data_directory, PrepareSettings(seed=seed))
    texts_by_split = [
        {text for pair in split for text in pair} for split in read_split_texts(data_directory).values()
    ]
    assert all(texts_by_split) and sum(map(len, texts_by_split)) == len(set().union(*texts_by_split))
    # Chunks of 20 pairs have 7 boundaries, and one pair may be dropped at each.
    assert summary.dropped_dialogues.total() <= 7


def test_speaker_column_with_unique_values_is_rejected(write_file, data_directory):
    path = write_file(
        "c.csv", "chat,user,text\n" + "".join(f"{index // 2},u{index},turn {index}\n" for index in range(30))
    )
    with pytest.raises(InputError, match=r"new speaker.*'u1'.*--speaker-column"):
        prepare(path, data_directory)
    assert not (data_directory / "train.jsonl").exists()
    assert sum(prepare(path, data_directory, PrepareSettings(speaker_column="")).turns.values()) == 30


def test_first_dialogue_preview_is_escaped_and_omitted_from_manifest(write_file, data_directory, ndg):
    path = write_file("c.jsonl", to_json_lines([[["Jo", "Tea\u202e?"], ["Al", "x" * 500]], *make_corpus(9)]))
    assert (
        "  Jo: Tea\\u202e?\n  Al: " + "x" * 96 + "...\n" in ndg("prepare", path, "--out", data_directory)[1]
    )
    assert "Tea" not in (data_directory / "data.json").read_text()


def test_failed_prepare_leaves_existing_data_unchanged(write_file, data_directory):
    prepare(make_corpus(5), data_directory)
    original_fingerprint = compute_data_fingerprint(data_directory)
    with pytest.raises(InputError, match="--overwrite"):
        prepare(make_corpus(6), data_directory)
    with pytest.raises(InputError, match="line 7"):
        prepare(write_file("c.jsonl", to_json_lines(make_corpus(6)) + "{"), data_directory, overwrite=True)
    with storage.lock_directory(data_directory), pytest.raises(InputError, match="Another process"):
        prepare(make_corpus(6), data_directory, overwrite=True)
    assert compute_data_fingerprint(data_directory) == original_fingerprint


def test_interrupted_replacement_is_completed_on_next_read(data_directory, monkeypatch):
    prepare(make_corpus(5), data_directory)
    original_replace = type(data_directory).replace

    def fail_on_train(self, target):
        if target.name == "train.jsonl":
            raise KeyboardInterrupt
        return original_replace(self, target)

    monkeypatch.setattr(type(data_directory), "replace", fail_on_train)
    with pytest.raises(KeyboardInterrupt):
        prepare(make_corpus(5, prefix="e"), data_directory, overwrite=True)
    monkeypatch.undo()
    assert sorted(
        dialogue for split in read_split_texts(data_directory).values() for dialogue in split
    ) == make_corpus(5, prefix="e")


def test_manifest_without_file_sizes_is_rejected(data_directory):
    prepare(make_corpus(5), data_directory)
    (data_directory / "data.json").write_text('{"format_version": 1, "bytes": null}')
    with pytest.raises(InputError, match=r"is incomplete: data\.json has no file sizes"):
        read_split(data_directory, "train")


def test_output_directory_inside_input_is_not_read(write_file):
    directory = write_file("c/chats.jsonl", to_json_lines(make_corpus(9))).parent
    assert prepare(directory, directory / "data") == prepare(directory, directory / "data", overwrite=True)


def test_data_directory_contains_no_local_paths_and_is_relocatable(write_file, tmp_path, data_directory):
    vocabulary_path = write_file("words", "a\nb\n")
    write_file("c/notes.md", "skipped")
    prepare(
        write_file("c/ids.txt", "1|2\n2|1\n").parent,
        data_directory,
        PrepareSettings(vocabulary=str(vocabulary_path)),
    )
    assert tmp_path.name not in (data_directory / "data.json").read_text()
    assert compute_data_fingerprint(
        shutil.copytree(data_directory, tmp_path / "moved")
    ) == compute_data_fingerprint(data_directory)


def test_truncated_split_and_newer_format_version_are_rejected(data_directory):
    prepare(make_corpus(9), data_directory)
    train_path = data_directory / "train.jsonl"
    train_path.write_text(train_path.read_text().partition("\n")[0] + "\n")
    with pytest.raises(InputError, match="truncated"):
        read_split(data_directory, "train")
    (data_directory / "data.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="Upgrade"):
        read_split(data_directory, "valid")


def test_read_split_accepts_format_1_manifest_or_no_manifest(write_file):
    line = '{"turns": [{"speaker": "a", "text": "Hi"}, {"speaker": "b", "text": "Yo"}]}\n'
    directory = write_file("d/train.jsonl", line).parent
    expected = [(Turn("a", "Hi"), Turn("b", "Yo"))]
    assert list(read_split(directory, "train")) == expected
    write_file("d/data.json", '{"format_version": 1, "bytes": {"train": 76}}')
    assert list(read_split(directory, "train")) == expected
    with pytest.raises(InputError, match=r"no valid\.jsonl"):
        read_split(directory, "valid")


def test_read_openers_parses_message_lists_and_dialogues(write_file):
    one_turn_dialogue, two_turn_dialogue = (Turn("a", "Hi!"),), (Turn("a", "Hi!"), Turn("b", "Yo"))
    assert read_openers(write_file("o.txt", "Hi!\n\n[sighs] Well\n")) == [
        one_turn_dialogue,
        (Turn("a", "[sighs] Well"),),
    ]
    assert read_openers(
        write_file(
            "o",
            to_json_lines(
                [dialogue_to_json(one_turn_dialogue), {"x": 1, **dialogue_to_json(two_turn_dialogue)}]
            ),
        )
    ) == [one_turn_dialogue, two_turn_dialogue]
    assert read_openers(write_file("o.json", '["Hi!", "Hi!"]')) == read_openers(
        write_file("o.csv", "text\nHi!\nHi!")
    )
    assert read_openers(write_file("o.json", '["Hi!", "Hi!"]')) == [one_turn_dialogue, one_turn_dialogue]
    assert read_openers(write_file("o.csv", "chat,user,text\n1,a,Hi!\n1,b,Yo\n")) == [two_turn_dialogue]
    assert read_openers(write_file("o.txt", "a: Hi!\nb: Yo\n\na: Hi!\nb: Yo\n")) == [
        two_turn_dialogue,
        two_turn_dialogue,
    ]
    with pytest.raises(InputError, match="UTF-8"):
        read_openers(write_file("o.txt", "Добрый вечер", "cp1251"))
    with pytest.raises(InputError, match="no openers"):
        read_openers(write_file("empty.txt", "\n"))


def test_prepare_command_prints_summary_and_single_line_errors(write_file, data_directory, capsys):
    path = str(write_file("c.jsonl", to_json_lines([*make_corpus(9), ["alone at www.example.org"]])))
    assert main(["prepare", path, "--out", str(data_directory), "--scrub", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["scrubbed"] == {"URL": 1}
    assert main(["prepare", path, "--out", str(data_directory), "--overwrite"]) == 0
    assert "fewer than two turns" in capsys.readouterr().out
    for invalid_arguments in ([path + "x"], [path, "--format", "x"], [str(write_file("empty", ""))], []):
        assert main(["prepare", *invalid_arguments, "--out", str(data_directory), "--overwrite"]) == 1
        assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize("settings", [{"valid": 5}, {"test": -0.1}, {"encoding": "x"}, {"piece_turns": 1}])
def test_invalid_settings_are_rejected(settings):
    with pytest.raises(InputError):
        PrepareSettings(**settings)
