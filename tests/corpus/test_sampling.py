"""Corpus subsets are seeded random samples, not prefixes of a file that may be sorted by topic."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ndg_rl
from ndg_rl.corpus import sample_items
from ndg_rl.envs import openers
from ndg_rl.evaluation.metrics.held_out import sample_held_out_dialogues


@given(st.integers(0, 30), st.integers(1, 30), st.integers(0, 9))
def test_sample_has_distinct_items_and_is_deterministic(item_count, sample_size, seed):
    sample = sample_items(range(item_count), sample_size, seed)
    assert len(set(sample) & set(range(item_count))) == len(sample) == min(item_count, sample_size)
    assert sample == sample_items(iter(range(item_count)), sample_size, seed)
    assert sample_size < item_count or sample == list(range(item_count))


def test_sample_is_uniform():
    sampled_items = [item for seed in range(2000) for item in sample_items(range(5), 2, seed)]
    assert [sampled_items.count(item) / 2000 for item in range(5)] == pytest.approx([2 / 5] * 5, abs=0.04)


def test_subset_readers_sample_all_topics(tiny_model, tmp_path, monkeypatch):
    lines = [
        json.dumps({"turns": [f"{topic} {index}", "Yes."]})
        for topic in ("films", "sport")
        for index in range(50)
    ]
    for split in ("train", "test"):
        (tmp_path / f"{split}.jsonl").write_text("\n".join(lines))
    transcripts = ndg_rl.envs.simulate(model=tiny_model, openers=tmp_path, count=20, max_turns=1)
    monkeypatch.setattr(openers, "MAX_OPENER_COUNT", 20)
    for texts in (
        [dialogue[0].text for dialogue in sample_held_out_dialogues(tmp_path, 20, 0)],
        [dialogue[0].text for dialogue in sample_held_out_dialogues(tmp_path / "test.jsonl", 20, 0)],
        [history[0] for history in openers.load_openers(tmp_path)],
        [transcript.opener[0] for transcript in transcripts],
    ):
        assert (len(set(texts)), {text.split()[0] for text in texts}) == (20, {"films", "sport"})
    assert sample_held_out_dialogues(tmp_path, 20, 0) != sample_held_out_dialogues(tmp_path, 20, 1)
