"""Tests of snapshots, of training against them, and of callbacks."""

import itertools
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import ndg_rl
from ndg_rl.agents.events import format_dialogue
from ndg_rl.agents.partners import build_snapshot_partner
from ndg_rl.agents.resolution import resolve_settings
from ndg_rl.agents.snapshots import thin_snapshots
from ndg_rl.agents.trainer import Trainer
from ndg_rl.jobs.ranks import Ranks
from ndg_rl.models.streams import seeded

BASE_MODEL_DIRECTORY = Path(__file__).parents[1] / "stored" / "640e273" / "base_model"


def score_lengths(turn):
    """Return a reward that depends on the partner's reply."""
    return (len(turn.text) + len(turn.answer)) / 10


@pytest.fixture
def options(request, tiny_model):
    sizes = {"batch": 8, "max_turns": 2, "validation_dialogues": 2, "learning_rate": 0.02}
    options = {"model": tiny_model, "reward": score_lengths, "precision": "fp32", "device": "cpu", **sizes}
    if getattr(request, "param", "lstm") == "lstm":
        return options
    pytest.importorskip("peft")
    return options | {"policy": f"hf:{BASE_MODEL_DIRECTORY}", "reply_tokens": 3}


parametrize_policy = pytest.mark.parametrize("options", ["lstm", "lora"], indirect=True)


@given(st.integers(1, 200), st.integers(1, 8))
def test_thinned_snapshots_are_bounded_and_span_the_run(update_count, max_count):
    updates = [0]
    for update in range(1, update_count + 1):
        updates = thin_snapshots([*updates, update], max_count)
    assert (updates[0], updates[-1], len(updates)) == (0, update_count, min(update_count, max_count) + 1)
    assert max(b - a for a, b in itertools.pairwise(updates)) <= max(2.5 * update_count / max_count, 1)


@parametrize_policy
def test_run_against_snapshots_resumes_bit_exactly(options, tmp_path):
    options |= {"partner": {"snapshots": 3, "self": 1, "greedy": 1}, "snapshots": 2, "snapshot_every": 1}
    run = ndg_rl.train(tmp_path / "uninterrupted", updates=4, **options)
    early_run = ndg_rl.train(tmp_path / "resumed", updates=2, **options)
    name = "adapter_model.safetensors" if "policy" in options else "agent.safetensors"
    early_weights = load_file(tmp_path / "resumed" / "checkpoint.safetensors")
    assert [*run.snapshots] == [0, 2, 4] and len([*(run.directory / "snapshots").iterdir()]) == 3
    assert all(weight.equal(early_weights[key]) for key, weight in load_file(run.snapshots[2] / name).items())
    ndg_rl.train(early_run, resume=True, updates=4, reward=score_lengths, device="cpu")
    expected, actual = (
        load_file(each_run.directory / "checkpoint.safetensors") for each_run in (run, early_run)
    )
    assert all(tensor.equal(actual[key]) for key, tensor in expected.items() if key != "record")
    assert len(ndg_rl.load_agent(run.snapshots[2], device="cpu").reply([["Hi"]])) == 1
    shutil.rmtree(run.snapshots[2])
    with pytest.raises(ndg_rl.InputError, match="trains against its snapshots"):
        ndg_rl.train(run, resume=True, updates=5, reward=score_lengths, device="cpu")


@parametrize_policy
def test_snapshot_partner_keeps_its_replies_while_the_policy_changes(options):
    del options["device"]
    settings, plugins = resolve_settings(None, partner="snapshots", **options)
    trainer, keys = Trainer(settings, Ranks("cpu"), **plugins), seeded(0, range(8))
    policy, simulator = trainer.policy, trainer.algorithm.simulator

    def generate_texts(agent):
        return agent.generate_turns(simulator.start(keys), keys, simulator.model).texts

    expected = generate_texts(policy.agent(decode="sample"))
    snapshot = build_snapshot_partner(policy, policy.copy_weights())
    for weight in policy.get_trainable_parameters().values():
        weight.data.add_(0.3)
    trainer.partners.snapshots = {0: snapshot, 10: policy.agent(decode="sample")}
    assert generate_texts(snapshot) == expected != generate_texts(policy.agent(decode="sample"))
    assert trainer.partners.build_partner(policy.agent()).names == ["snapshots:0", "snapshots:10"]
    assert trainer.partners.build_partner(policy.agent(), is_validation=True).generators == [snapshot]


def test_end_of_warm_up_is_kept_and_overwrite_replaces_only_snapshot_files(options, tiny_data, tmp_path):
    run = ndg_rl.train(tmp_path, data=tiny_data, warm_up=2, updates=3, **options)
    checkpoint = load_file(tmp_path / "checkpoint.safetensors")
    assert [*run.snapshots] == [2]
    bias = ndg_rl.load_agent(run.snapshots[2], precision="fp32").decoder.head.bias
    assert bias.equal(checkpoint["warm_up_reference.policy.decoder.head.bias"])
    assert not bias.equal(checkpoint["head.bias"])
    (run.snapshots[2] / "notes.txt").write_text("mine")
    ndg_rl.train(tmp_path, overwrite=True, updates=1, snapshots=1, snapshot_every=1, **options)
    assert [*run.snapshots] == [0, 1] and ndg_rl.load_agent(run.snapshots[1])
    assert [path.name for path in (tmp_path / "snapshots" / "2").iterdir()] == ["notes.txt"]


def test_callbacks_and_tensorboard_receive_metrics_and_dialogues(options, tmp_path):
    events = []
    run = ndg_rl.train(tmp_path, updates=2, callbacks=[events.append], **options)
    kinds = [(event.kind, event.update) for event in events]
    assert kinds == [("validation", 0), ("update", 1), ("update", 2), ("validation", 2)]
    assert events[1].metrics["reward"] == run.updates[0]["reward"] and "dialogues" not in run.updates[0]
    assert events[3].metrics["validation/score"] == run.validations[1]["score"]
    assert all(event.dialogues and "\nside 0: " in event.dialogues[0] for event in events)
    with pytest.raises(ndg_rl.InputError, match="`callbacks` is 'wandb'"):
        ndg_rl.train(tmp_path / "other", callbacks="wandb")
    accumulators = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    accumulator = accumulators.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    _, summary = accumulator.Tensors("validation/dialogues")
    assert accumulator.SummaryMetadata("validation/dialogues").plugin_data.plugin_name == "text"
    lines = summary.tensor_proto.string_val[0].decode().splitlines()
    assert lines == [f"    {line}" for line in events[3].dialogues[0].splitlines()]


def test_formatted_dialogue_has_scenario_calls_and_outcome():
    dialogue = {
        "turns": [{"text": "Hi"}, {"text": "Bye"}],
        "opener_turns": 1,
        "scenario": {"a": 1},
        "calls": [{"turn": 1, "text": "look", "result": "none"}],
        "outcome": [1, 0],
    }
    assert format_dialogue(dialogue).splitlines() == [
        'scenario: {"a": 1}',
        "side 1: Hi",
        "side 0 calls: look",
        "result: none",
        "side 0: Bye",
        "outcome: [1, 0]",
    ]
