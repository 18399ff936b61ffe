"""Tests of preference files, learned rewards and the TRL adapter."""

import json
import random
import re
import runpy
import shutil
import sys

import numpy as np
import pytest

import ndg_rl
from ndg_rl.evaluation.human.preferences import Preference, read_preferences, write_preferences
from ndg_rl.evaluation.metrics.intervals import compute_wilson_interval
from tests.conftest import TOPICS

TRANSCRIPT = "\n\nHuman: Hi\n\nAssistant: Yo\n\nHuman: Tea?\n\nAssistant:"


def write_pairs_file(path, is_flipped=False):
    """Write 72 pairs to `path` that prefer "I love ..." to "... bore me", or the reverse if `is_flipped`."""
    rng = random.Random(0)
    reply_pairs = (
        [f"I love {rng.choice(TOPICS)} a lot.", f"No, {rng.choice(TOPICS)} bore me."] for _ in range(72)
    )
    prompts = [
        f"{prompt_prefix} {topic}?"
        for prompt_prefix in ("What about", "Do you like", "And")
        for topic in TOPICS
    ] * 2
    write_preferences(
        (
            Preference((prompt,), *pair[:: -1 if is_flipped else 1])
            for prompt, pair in zip(prompts, reply_pairs, strict=True)
        ),
        path,
        True,
    )
    return path


def test_tally_exports_sense_sheet_in_trl_format(ndg, tiny_model, tmp_path):
    agents = {
        "a": lambda histories: ["Good."] * len(histories),
        "b": lambda histories: ["Bad."] * len(histories),
    }
    (tmp_path / "openers.txt").write_text("Tea?\nSoup?\n")
    ndg_rl.sense_sheet(
        agents, sheet_path := tmp_path / "sheet.txt", model=tiny_model, data=tmp_path / "openers.txt"
    )
    sheet_path.write_text(
        re.sub(
            r"\[ \] (Good|Bad)",
            lambda match: f"[{2 * (match[1] == 'Good')}] {match[1]}",
            sheet_path.read_text(),
        )
    )
    assert ndg("tally", sheet_path, "--export", tmp_path / "pairs.jsonl")[0] == 0
    assert sorted(read_preferences(tmp_path / "pairs.jsonl")) == [
        ((prompt,), "Good.", "Bad.") for prompt in ("Soup?", "Tea?")
    ]
    line = json.loads((tmp_path / "pairs.jsonl").read_text().splitlines()[0])
    assert (
        pytest.importorskip("trl.data_utils").is_conversational(line) and line["prompt"][0]["role"] == "user"
    )


def test_read_preferences_accepts_trl_formats(tmp_path):
    def build_messages(*texts):
        return [{"role": "user", "content": text} for text in texts]

    lines = [
        {"prompt": "Tea?", "chosen": " Yes.", "rejected": " No."},
        {"Chosen": build_messages("Tea?", "Yes."), "Rejected": build_messages("Tea?", "No.")},
    ]
    (path := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert [*read_preferences(path)] == [(("Tea?",), "Yes.", "No.")] * 2
    path.write_text('{"prompt": "Tea?", "chosen": 3, "rejected": "No."}')
    with pytest.raises(ndg_rl.InputError, match="line 1"):
        [*read_preferences(path)]


@pytest.mark.parametrize("feature_source", ["model", "encoder"])
def test_fit_reward_ranks_chosen_above_rejected(ndg, tiny_model, tiny_llama, tmp_path, feature_source):
    source, reward_directory = tiny_model if feature_source == "model" else tiny_llama, tmp_path / "reward"
    exit_code, stdout, stderr = ndg(
        "fit-reward",
        write_pairs_file(tmp_path / "p.jsonl"),
        "--out",
        reward_directory,
        f"--{feature_source}",
        source,
        "--json",
    )
    assert exit_code == 0 and json.loads(stdout)["accuracy"] > 0.9, stderr
    chosen_score, rejected_score = ndg_rl.score(
        [["Hello!"]] * 2, ["I love tea a lot.", "No, tea bore me."], f"2 * {reward_directory}", tiny_model
    )
    assert 2 > chosen_score > 1 > rejected_score > 0


def test_fit_reward_reports_held_out_accuracy(tiny_model, tmp_path):
    """Random labels can be fitted on the training pairs, but held-out accuracy stays at chance."""
    rng = random.Random(0)
    pairs = (
        Preference((f"Hi {index}",), *(" ".join(rng.sample(TOPICS, 3)) for _ in range(2)))
        for index in range(400)
    )
    write_preferences(pairs, tmp_path / "p.jsonl", False)
    manifest = ndg_rl.fit_reward(tmp_path / "p.jsonl", tmp_path / "reward", model=tiny_model)
    assert (
        (manifest.pairs, manifest.held_out) == (400, 80)
        and manifest.accuracy < 0.65
        and manifest.low < 0.5 < manifest.high
    )


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (
            {"chosen": "Tea? I think so.", "rejected": "Tea? I think not."},
            ("Tea?", "I think so.", "I think not."),
        ),
        ({"chosen": "The sea is blue", "rejected": "The sea is black"}, ("The sea is", "blue", "black")),
        (
            {"chosen": f"{TRANSCRIPT} Oh. Yes.", "rejected": f"{TRANSCRIPT} Oh. No."},
            ("Hi", "Yo", "Tea?", "Oh. Yes.", "Oh. No."),
        ),
        ({"prompt": TRANSCRIPT, "chosen": " Yes.", "rejected": " No."}, ("Hi", "Yo", "Tea?", "Yes.", "No.")),
        (
            {
                "prompt": [{"content": [{"type": "text", "text": "Tea?"}]}],
                "chosen": "Yes.",
                "rejected": "No.",
            },
            ("Tea?", "Yes.", "No."),
        ),
    ],
)
def test_read_preferences_extracts_implicit_and_transcript_prompts(tmp_path, fields, expected):
    (path := tmp_path / "pairs.jsonl").write_text(json.dumps(fields))
    assert [*read_preferences(path)] == [(expected[:-2], *expected[-2:])]


def test_fit_reward_assigns_prompt_variants_to_one_fold(tiny_model, tmp_path):
    rng, pairs = random.Random(0), []
    for index in range(50):
        replies = [" ".join(rng.sample(TOPICS, 3)) for _ in range(2)]
        spellings = (f"Hi there {index}?", f"hi there {index}", f"Hi\tthere  {index}?", f"HI, THERE {index}!")
        pairs += [Preference((prompt,), *replies) for prompt in spellings]
    write_preferences(pairs, tmp_path / "p.jsonl", False)
    manifest = ndg_rl.fit_reward(tmp_path / "p.jsonl", tmp_path / "reward", model=tiny_model)
    # The labels are random, and the interval counts 10 prompts, not 40 spellings.
    assert manifest.held_out == 40 and manifest.low < 0.5
    assert (manifest.accuracy, manifest.low, manifest.high) == compute_wilson_interval(manifest.accuracy, 10)


@pytest.mark.parametrize("feature_source", ["model", "encoder"])
def test_fit_reward_rejects_pairs_equal_after_truncation(tiny_model, tiny_llama, tmp_path, feature_source):
    shared_prefix = "I love tea a lot. " * 20
    pairs = (
        Preference((f"Hi {index}",), shared_prefix + "Hi!", shared_prefix + "No.") for index in range(10)
    )
    write_preferences(pairs, tmp_path / "p.jsonl", False)
    model_arguments = {feature_source: tiny_model if feature_source == "model" else tiny_llama}
    with pytest.raises(ndg_rl.InputError, match=r"In 10 of the 10 pairs .* are equal"):
        ndg_rl.fit_reward(tmp_path / "p.jsonl", tmp_path / "reward", **model_arguments)


def test_fit_reward_scores_minority_of_truncated_pairs_as_chance(tiny_model, tmp_path):
    shared_prefix = "I love tea a lot. " * 20
    reply_pairs = [
        ("I love tea.", "No."),
        ("I love tea.", "No."),
        (shared_prefix + "Hi!", shared_prefix + "No."),
    ]
    pairs = (Preference((f"Hi {index}",), *pair) for index in range(10) for pair in reply_pairs)
    write_preferences(pairs, tmp_path / "p.jsonl", False)
    manifest = ndg_rl.fit_reward(tmp_path / "p.jsonl", tmp_path / "reward", model=tiny_model)
    assert manifest.accuracy == pytest.approx((1 + 1 + 0.5) / 3)


def test_learned_reward_rejects_changed_encoder(tiny_model, tiny_llama, tmp_path, monkeypatch):
    encoder = shutil.copytree(tiny_llama, tmp_path / "encoder")
    monkeypatch.chdir(tmp_path)
    ndg_rl.fit_reward(write_pairs_file(tmp_path / "p.jsonl"), tmp_path / "reward", encoder="encoder")
    monkeypatch.chdir(encoder)
    assert 0 < ndg_rl.score([["Hi"]], ["No."], str(tmp_path / "reward"), tiny_model)[0] < 1
    weights = (encoder / "model.safetensors").read_bytes()
    (encoder / "model.safetensors").write_bytes(weights[:-4] + bytes(4))
    with pytest.raises(ndg_rl.InputError, match="has changed"):
        ndg_rl.score([["Hi"]], ["No."], str(tmp_path / "reward"), tiny_model)


def test_resume_rejects_changed_reward_directory(tiny_model, tmp_path):
    ndg_rl.fit_reward(write_pairs_file(tmp_path / "p.jsonl"), tmp_path / "reward", model=tiny_model)
    train_settings = {"batch": 4, "max_turns": 1, "validation_dialogues": 2}
    run = ndg_rl.train(
        tmp_path / "run", model=tiny_model, reward=tmp_path / "reward", updates=1, **train_settings
    )
    assert str(tmp_path) not in (run.directory / "run.json").read_text()
    ndg_rl.train(run, resume=True, updates=2)
    ndg_rl.fit_reward(
        write_pairs_file(tmp_path / "p.jsonl", True), tmp_path / "reward", model=tiny_model, overwrite=True
    )
    with pytest.raises(ndg_rl.InputError, match=r"fingerprints\.reward"):
        ndg_rl.train(run, resume=True, updates=3)


def test_trl_reward_accepts_strings_and_messages(tiny_model):
    reward_function = ndg_rl.trl_reward(lambda turn: len(turn.history) + 10 * len(turn.words), tiny_model)
    prompt = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Tea?"}]
    assert reward_function(
        ["Tea?", prompt], [" Yes", [{"role": "assistant", "content": "No, thanks."}]], trainer_state=0
    ) == [11, 21]


def test_trl_example_trains_and_masks_partner_tokens(
    tiny_llama, tiny_model, pytestconfig, tmp_path, monkeypatch
):
    pytest.importorskip("trl")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", "1", tiny_llama])
    example_globals = runpy.run_path(str(pytestconfig.rootpath / "examples" / "trl_grpo.py"))
    trainer = example_globals["trainer"]
    assert trainer.state.global_step == 1 and trainer.state.log_history[0]["reward"] > 0
    episode = example_globals["run_episode"]([{"role": "user", "content": "Hi!"}], trainer)
    partner_text = trainer.processing_class.decode(
        np.array(episode["completion_ids"])[np.array(episode["env_mask"]) == 0]
    )
    assert example_globals["env"].unwrapped.history[2] in partner_text
