from pathlib import Path

import pytest

from ndg_rl.corpus import prepare, read_corpus

CORPUS_DIRECTORY = Path(__file__).resolve().parents[3] / "shared" / "data"
pytestmark = pytest.mark.skipif(
    not CORPUS_DIRECTORY.is_dir(), reason="the real corpora are not in ../shared/data"
)


@pytest.mark.parametrize(
    ("name", "expected_dialogue_count"),
    [
        ("personachat", 1000),
        ("formats/cornell", 472),
        ("formats/li2016", 512),
        ("formats/messages.jsonl", 10),
        ("formats/parlai.txt", 1),
        ("formats/sharegpt.json", 100),
        ("formats/sintel_en.srt", 2),
    ],
)
def test_sample_corpus_has_expected_dialogue_count(name, expected_dialogue_count):
    assert len(list(read_corpus(CORPUS_DIRECTORY / name))) == expected_dialogue_count


@pytest.mark.parametrize(
    ("name", "expected_turn_count"), [("self_dialogue.tar.gz", 372_709), ("friends.csv.gz", 60_958)]
)
def test_multi_turn_dialogues_have_expected_turn_count(name, expected_turn_count):
    assert (
        sum(len(dialogue) for dialogue in read_corpus(CORPUS_DIRECTORY / name) if len(dialogue) > 1)
        == expected_turn_count
    )


def test_deal_or_no_deal_merges_views_into_one_dialogue(tmp_path):
    summary = prepare(CORPUS_DIRECTORY / "deal_or_no_deal.tar.gz", tmp_path)
    assert summary.dialogues == {"train": 5211, "valid": 562, "test": 545}


def test_dailydialog_drops_leaked_dialogues(tmp_path):
    summary = prepare(CORPUS_DIRECTORY / "dailydialog", tmp_path)
    assert summary.dialogues == {"train": 10_240, "valid": 800, "test": 766}
    assert sum(summary.dialogues.values()) + summary.dropped_dialogues.total() == 13_118


def test_multiwoz_keeps_official_splits(tmp_path):
    summary = prepare(CORPUS_DIRECTORY / "multiwoz_restaurant.tar.gz", tmp_path)
    assert summary.dialogues == {"train": 1192, "valid": 49, "test": 62}
