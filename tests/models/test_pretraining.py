import json
from dataclasses import replace

import numpy as np
import pytest

import ndg_rl
from ndg_rl import InputError
from ndg_rl.corpus import Turn
from ndg_rl.jobs.ranks import Ranks
from ndg_rl.jobs.tensor_file import get_named_tensors
from ndg_rl.models.config import PretrainSettings
from ndg_rl.models.model import Description, Model, build_network
from ndg_rl.models.speakers import infer_addressees
from ndg_rl.pretraining.dataset import TokenizedSplit, compute_token_statistics
from ndg_rl.pretraining.loop import Pretrainer
from ndg_rl.pretraining.transfer import transfer_weights
from tests.conftest import TINY_CONFIG


def test_pretrain_fits_forward_backward_and_language_models(tiny_model):
    model = ndg_rl.load_model(tiny_model)
    perplexities = model.description.validation
    assert (
        max(perplexities["per_token"], perplexities["backward_per_token"])
        < perplexities["blank_per_token"]
        < 4
    )
    assert {"Yeah.", "I don't know."} <= set(model.dull_replies)
    assert model.speakers == ("anyone", "ann", "bob", "cy")


def test_model_directory_contains_only_safetensors_and_json(tiny_model):
    assert {path.suffix for path in tiny_model.iterdir() if path.name != ".lock"} == {
        ".json",
        ".jsonl",
        ".safetensors",
    }
    assert json.loads((tiny_model / "model.json").read_text())["format_version"] == 1


def test_epoch_targets_every_turn_once_for_any_dialogue_length(tiny_model):
    model = ndg_rl.load_model(tiny_model)
    dialogues = [
        tuple(Turn("ann", f"{turn_count} {turn_index}") for turn_index in range(turn_count))
        for turn_count in (1, 70, 3, 32, 33)
    ]
    split = TokenizedSplit(dialogues, model.tokenizer, model.config, {})
    batches = [split.build_batch(chunk_indices) for chunk_indices in split.plan_epoch(100, seed=0)]
    assert len(batches) > 1
    target_texts = [text for batch in batches for text in model.decode(batch.tokens[batch.target_rows])]
    assert sorted(target_texts) == sorted(turn.text for dialogue in dialogues for turn in dialogue)
    for batch in batches:
        for previous_text, text in zip(
            model.decode(batch.tokens[batch.target_rows - 1]),
            model.decode(batch.tokens[batch.target_rows]),
            strict=True,
        ):
            turn_count, turn_index = map(int, text.split())
            assert previous_text == (f"{turn_count} {turn_index - 1}" if turn_index else "")


def test_tokenized_split_truncates_long_turns_without_end_token(tiny_model):
    model = ndg_rl.load_model(tiny_model)
    split = TokenizedSplit([(Turn("a", "tea " * 50), Turn("b", "tea"))], model.tokenizer, model.config, {})
    assert split.truncated_turn_count == 1
    assert (split.get_rows(np.arange(2)) != 0).sum(1).tolist() == [12, 1]
    log_frequencies, idf = compute_token_statistics(split, model.config.vocab_size)
    (token_id,) = model.tokenizer.encode("tea")
    assert np.exp(log_frequencies[token_id]) == pytest.approx((13 + 1) / (14 + model.config.vocab_size))
    assert idf[[token_id, token_id + 1]].tolist() == pytest.approx([0, np.log(3)])


def test_infer_addressees_returns_most_recent_different_speaker():
    assert infer_addressees(list("aabcb")) == list("bbabc")
    assert infer_addressees(["a"]) == [None]


def test_pretrain_stops_early_without_validation_improvement(tiny_data, tmp_path):
    settings = PretrainSettings(batch_tokens=300, validate_every=1, patience=2, learning_rate=1e-9, steps=50)
    ndg_rl.pretrain(tiny_data, tmp_path, TINY_CONFIG, settings)
    assert len((tmp_path / "log.jsonl").read_text().splitlines()) == 3


def test_pretrain_rejects_persona_without_frequent_speakers(tiny_data, tmp_path):
    with pytest.raises(InputError, match="No speaker has 9999 turns"):
        ndg_rl.pretrain(tiny_data, tmp_path, TINY_CONFIG, PretrainSettings(speaker_turns=9999))


@pytest.mark.parametrize("attention", ["word", "both"])
def test_added_attention_trains_at_new_learning_rate(tiny_data, tiny_model, attention):
    trainer = Pretrainer(
        tiny_data,
        replace(TINY_CONFIG, attention=attention, window=2),
        PretrainSettings(batch_tokens=200, learning_rate=1e-9, new_learning_rate=1.0),
        ndg_rl.load_model(tiny_model, "cpu", "fp32"),
        Ranks("cpu"),
        "fp32",
    )
    initial_weights = {name: weight.clone() for name, weight in get_named_tensors(trainer.network).items()}
    for step, (epoch, _, chunk_indices) in zip(range(2), trainer.iterate_batches(), strict=False):
        trainer.run_optimizer_step(step, epoch, chunk_indices)
    changed_names = {
        name
        for name, weight in get_named_tensors(trainer.network).items()
        if (weight - initial_weights[name]).abs().max() > 1e-6
    }
    assert "decoder.attended.weight" in changed_names
    assert ("encoder.sentence_recency" in changed_names) == (attention == "both")
    assert changed_names.isdisjoint(get_named_tensors(ndg_rl.load_model(tiny_model).network))


def test_pretrain_command_adds_attention_and_addressees(ndg, tiny_data, tiny_model, tmp_path):
    flags = [
        "--attention",
        "both",
        "--persona",
        "speaker-addressee",
        "--persona-size",
        "9",
        "--steps",
        "2",
        "--batch-tokens",
        "200",
    ]
    assert ndg("pretrain", tiny_data, "--out", tmp_path, "--init", tiny_model, *flags)[0] == 0
    expected_config = replace(
        ndg_rl.load_model(tiny_model).config, attention="both", persona="speaker-addressee", persona_size=9
    )
    assert ndg_rl.load_model(tmp_path).config == expected_config
    assert "no effect" in ndg("pretrain", tiny_data, "--out", tmp_path / "x", "--new-learning-rate", 1)[2]


@pytest.mark.parametrize("persona", ["speaker", "speaker-addressee"])
@pytest.mark.parametrize("parent_persona", ["none", "speaker", "speaker-addressee"])
def test_transfer_preserves_log_probs_and_starts_new_speakers_as_anyone(tiny_model, parent_persona, persona):
    model = ndg_rl.load_model(tiny_model, "cpu", "fp32")
    parent_description = Description(replace(model.config, persona=parent_persona), ("anyone", "ann"))
    description = Description(
        replace(model.config, persona=persona, persona_size=9), ("anyone", "ann", "new")
    )
    parent_network, network = build_network(parent_description, 0), build_network(description, 1)
    assert "personas.table" in transfer_weights(parent_network, network)
    inputs = [["Do you like tea?"]] * 2, ["I love tea a lot."] * 2
    expected = Model(parent_network, model.tokenizer, parent_description, "fp32").log_prob(
        *inputs, ["ann", None]
    )
    actual = Model(network, model.tokenizer, description, "fp32").log_prob(*inputs, ["ann", "new"])
    assert actual == pytest.approx(expected, abs=1e-4)


def test_fine_tuning_rejects_changed_sizes(tiny_data, tiny_model, tmp_path):
    with pytest.raises(InputError, match="keeps its sizes"):
        ndg_rl.pretrain(tiny_data, tmp_path, replace(TINY_CONFIG, hidden_size=8), init=tiny_model)
