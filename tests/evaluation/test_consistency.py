from dataclasses import replace

import numpy as np
import pytest
import torch

import ndg_rl
from benchmarks.papers.facts import (
    CONFIG,
    SETTINGS,
    compute_fact_accuracy,
    evaluate_consistency,
    write_corpus,
)
from ndg_rl.errors import InputError
from ndg_rl.evaluation.consistency import QuestionPair, consistency, neighbours, read_question_pairs
from ndg_rl.evaluation.speaker_map import compute_speaker_map

PRETRAINING_SPEAKERS, FINE_TUNING_SPEAKERS = (
    [f"old {number}" for number in range(12)],
    [f"new {number}" for number in range(5)],
)
FAST_SETTINGS = replace(SETTINGS, steps=400, batch_tokens=500, validate_every=400)


@pytest.fixture(scope="module")
def models_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("facts")
    write_corpus(directory / "data", PRETRAINING_SPEAKERS)
    for persona, step_count in (("none", 200), ("speaker", 400)):
        ndg_rl.pretrain(
            directory / "data",
            directory / persona,
            replace(CONFIG, persona=persona),
            replace(FAST_SETTINGS, steps=step_count),
            precision="fp32",
        )
    return directory


def test_speaker_embeddings_increase_consistency(models_directory):
    result = evaluate_consistency(models_directory / "speaker", PRETRAINING_SPEAKERS * 5, "sample")
    assert result.rate.value >= 0.95
    assert result.chance.value < 0.3
    # Twelve speakers sample from eight facts, so two answers agree with a probability of about 0.2.
    assert (
        evaluate_consistency(models_directory / "none", PRETRAINING_SPEAKERS * 5, "sample").rate.value < 0.3
    )
    assert (
        compute_fact_accuracy(
            evaluate_consistency(models_directory / "speaker", PRETRAINING_SPEAKERS, "mmi-bidi"),
            PRETRAINING_SPEAKERS,
        )
        >= 0.95
    )


@pytest.mark.parametrize(
    ("parent_name", "retained_speakers"), [("speaker", PRETRAINING_SPEAKERS), ("none", [])]
)
def test_fine_tuning_adds_new_speakers(models_directory, tmp_path, parent_name, retained_speakers):
    write_corpus(tmp_path / "data", FINE_TUNING_SPEAKERS)
    config = replace(ndg_rl.load_model(models_directory / parent_name).config, persona="speaker")
    ndg_rl.pretrain(
        tmp_path / "data",
        tmp_path / "tuned",
        config,
        replace(FAST_SETTINGS, steps=150),
        init=models_directory / parent_name,
    )
    assert set(ndg_rl.load_model(tmp_path / "tuned").speakers) == {
        "anyone",
        *retained_speakers,
        *FINE_TUNING_SPEAKERS,
    }
    assert (
        compute_fact_accuracy(
            evaluate_consistency(tmp_path / "tuned", FINE_TUNING_SPEAKERS, "greedy"), FINE_TUNING_SPEAKERS
        )
        >= 0.95
    )


def test_neighbours_are_ordered_by_cosine(tiny_model):
    model = ndg_rl.load_model(tiny_model, "cpu")
    model.network.personas.table.zero_()[:, :2] = torch.tensor([[1.0, 0], [2, 0], [0, 5], [3, 4]])
    assert list(neighbours(model, "ann").items()) == [("cy", pytest.approx(0.6)), ("bob", 0)]
    assert list(neighbours(model, "bob", count=1)) == ["cy"]
    with pytest.raises(InputError, match="Did you mean 'ann'"):
        neighbours(model, "Anne")


def test_speaker_map_preserves_distances_in_a_plane_and_omits_overlapping_labels(tiny_model):
    model = ndg_rl.load_model(tiny_model, "cpu")
    model.network.personas.table.zero_()[:, 2:4] = torch.tensor([[9.0, 9], [2, 0], [5, 0], [0, 4]])
    speaker_map = compute_speaker_map(model)
    distances = np.linalg.norm(speaker_map.coordinates - speaker_map.coordinates[0], axis=1)
    assert distances == pytest.approx([0, 0, 2**0.5], abs=1e-6)
    assert speaker_map.variance_fractions == pytest.approx([1, 0])
    assert [label.get_text() for label in speaker_map.build_figure().axes[0].texts] == ["ann", "cy"]


def test_consistency_rejects_model_without_personas(models_directory):
    with pytest.raises(InputError, match="without --persona"):
        consistency(ndg_rl.load_agent(models_directory / "none"))


def test_is_consistent_requires_shared_fact():
    pair = QuestionPair("Where do you live?", "Which city?")
    assert pair.is_consistent("I live in Lyon.", "LYON!")
    assert not pair.is_consistent("I live in Lyon.", "I live in Oslo.")
    assert not pair.is_consistent("I don't know.", "I don't know.")
    pair_with_facts = pair._replace(facts=(("New York", "USA"),))
    assert pair_with_facts.is_consistent("In New York.", "The USA.")
    assert not pair_with_facts.is_consistent("In York.", "The USA.")


@pytest.mark.parametrize(("name", "separator"), [("p.txt", "\t"), ("p.csv", ","), ("p.csv", ";")])
def test_read_question_pairs_parses_spreadsheet_exports(tmp_path, name, separator):
    content = 'Question 1|Question 2\r\n"So, where?"|"A ""big"" town?"|Lyon=France\r\n'
    (tmp_path / name).write_bytes(content.replace("|", separator).encode("utf-16"))
    assert read_question_pairs(tmp_path / name) == [("So, where?", 'A "big" town?', (("Lyon", "France"),))]


def test_read_question_pairs_parses_facts_and_rejects_invalid_rows(tmp_path):
    path = tmp_path / "pairs.tsv"
    path.write_text("A?\tB?\n\nC?\tD?\tLyon=France\n")
    assert read_question_pairs(path) == [("A?", "B?", ()), ("C?", "D?", (("Lyon", "France"),))]
    for invalid_row in ("A? B?", "A?\tB?\tLyon"):
        path.write_text(f"A?\tB?\n{invalid_row}\n")
        with pytest.raises(InputError, match=r"2.*two questions"):
            read_question_pairs(path)
