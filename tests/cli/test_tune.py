import json
import shutil
from dataclasses import asdict

import pytest

import ndg_rl
from ndg_rl.corpus import Turn, read_split
from ndg_rl.decoding import tuning
from ndg_rl.decoding.hypotheses import Objective
from ndg_rl.decoding.tuning import Trial, sample_exchanges, select_trial
from ndg_rl.evaluation.metrics.bleu import compute_corpus_bleu
from ndg_rl.words import compute_distinct_n


def test_tuned_weights_reproduce_trial_metrics(ndg, tiny_model, tiny_data, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "THRESHOLDS", (2,))
    model_directory = shutil.copytree(tiny_model, tmp_path / "model")
    command = ("tune", model_directory, tiny_data, "--messages", 12, "--precision", "fp32")
    result = json.loads(ndg(*command, "--json")[1])
    model = ndg_rl.load_model(model_directory, precision="fp32")
    assert asdict(model.description.mmi) == result["mmi"]
    assert model.fingerprint == ndg_rl.load_model(tiny_model).fingerprint
    histories, replies, *speaker_ids = sample_exchanges(model, read_split(tiny_data, "valid"), 12)
    for method in ("mmi-antilm", "mmi-bidi"):
        agent = ndg_rl.load_agent(model=model, decode=method)
        (trial,) = (
            trial_record
            for trial_record in result["trials"]
            if Objective(*map(trial_record.get, Objective._fields)) == agent.objective
        )
        generated_replies = agent.reply(histories, *speaker_ids)
        assert (trial["bleu"], trial["distinct_2"]) == (
            compute_corpus_bleu(generated_replies, replies),
            compute_distinct_n(generated_replies, 2),
        )
    status, _, stderr = ndg(*command)
    assert status == 1
    assert "--overwrite" in stderr
    assert "mmi-bidi" in ndg(*command, "--overwrite", "--mmi-temperature", 0.5)[1]
    assert ndg_rl.load_model(model_directory).description.mmi.bidi_temperature == 0.5


def test_select_trial_maximizes_diversity_given_20_percent_quality_gain():
    beam_trial, high_quality_trial, balanced_trial, low_quality_trial = (
        Trial("beam", Objective(), *metrics, mean_word_count=5)
        for metrics in [(1, 0.05), (2, 0.06), (1.2, 0.1), (1.1, 0.9)]
    )
    assert select_trial([high_quality_trial, balanced_trial, low_quality_trial], beam_trial) == balanced_trial
    assert (
        select_trial([high_quality_trial, balanced_trial, low_quality_trial], beam_trial._replace(quality=3))
        == high_quality_trial
    )


def test_sample_exchanges_covers_most_dialogues(tiny_model):
    model = ndg_rl.load_model(tiny_model)
    long_dialogue, short_dialogue = (
        tuple(map(Turn, ["ann", "unknown"] * 3, texts, strict=False)) for texts in ("abcde", "xy")
    )
    assert "y" in sample_exchanges(model, [long_dialogue, short_dialogue, long_dialogue[:1]], 2).replies
    exchanges = sorted(zip(*sample_exchanges(model, [long_dialogue, short_dialogue], 99), strict=True))
    assert len(exchanges) == 5
    assert exchanges[:2] == [(["a"], "b", None, "ann"), (["a", "b"], "c", "ann", None)]


@pytest.mark.parametrize(
    ("arguments", "message"), [(["nowhere"], "no data directory"), (["nowhere", "--device", "tpu"], "device")]
)
def test_tune_rejects_invalid_arguments(ndg, tiny_model, arguments, message):
    status, _, stderr = ndg("tune", tiny_model, *arguments)
    assert status == 1
    assert message in stderr
