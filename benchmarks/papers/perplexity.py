"""Perplexity with speaker embeddings and with several turns of context, beside controls that shuffle them."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.papers.study import Study, format_seed_mean, load_or_compute
from ndg_rl import load_model, pretrain, storage
from ndg_rl.corpus import SPLITS, Dialogue, Turn, dialogue_to_json, read_split
from ndg_rl.evaluation.metrics.intervals import Estimate, average_estimates
from ndg_rl.evaluation.perplexity import DialogueLosses, dialogue_losses
from ndg_rl.models.config import GENERIC_SPEAKER
from ndg_rl.terminal import print_table

FINE_TUNING = {
    "learning_rate": 0.002,
    "new_learning_rate": 0.005,
    "dropout": 0.1,
    "backward_share": 0,
    "blank_share": 0,
    "anyone_share": 0,
    "validate_every": 10_000,
}
FRIENDS_SETTINGS = FINE_TUNING | {"window": 2, "decay_steps": 350}
CHITCHAT_SETTINGS = FINE_TUNING | {"window": 2, "decay_steps": 200, "learning_rate": 0.001}
CONTEXT_SETTINGS = FINE_TUNING | {
    "attention": "both",
    "window": 6,
    "persona": "none",
    "decay_steps": 350,
    "batch_tokens": 2048,
}


class Trial(NamedTuple):
    """A trained model's losses on the study's split."""

    perplexity: Estimate
    shuffled_perplexity: Estimate
    nats_per_reply: float
    cpu_seconds: float


def train_model(study: Study, data: Path, settings: dict[str, Any], init: str | Path | None) -> Path:
    """Train a model on `data` unless `study.out` has it, and return its directory."""
    if settings.get("persona") == "none":
        settings = {name: value for name, value in settings.items() if name != "persona_size"}
    directory = study.get_path(data.name, [settings, init and Path(init).name])
    load_or_compute(
        directory.with_suffix(".json"),
        lambda: pretrain(data, directory, init=init, resume=True, device=study.device, **settings),
    )
    return directory


def run_trial(
    study: Study, data: Path, settings: dict[str, Any], init: str | Path | None, control: str
) -> Trial:
    """Train and evaluate a model. `control` is the boolean option of `dialogue_losses` for the shuffled control."""
    directory = train_model(study, data, settings, init)

    def compute_losses() -> dict[str, Any]:
        model, dialogues = load_model(directory, study.device), list(read_split(data, study.split))
        losses, word_counts = dialogue_losses(model, dialogues)
        has_control = model.config.window != 1 if control == "shuffle_context" else len(model.speakers) > 1
        shuffled_losses = (
            dialogue_losses(model, dialogues, **{control: True}).losses if has_control else losses
        )
        return {
            "losses": losses.tolist(),
            "shuffled_losses": shuffled_losses.tolist(),
            "word_counts": word_counts.tolist(),
            "reply_count": sum(len(dialogue) - 1 for dialogue in dialogues),
        }

    result = load_or_compute(directory.with_suffix(f".{study.split}.json"), compute_losses)
    perplexity, shuffled_perplexity = (
        DialogueLosses(np.array(result[key]), np.array(result["word_counts"])).perplexity()
        for key in ("losses", "shuffled_losses")
    )
    cpu_seconds = storage.read_json(directory.with_suffix(".json"))["cpu_seconds"]
    nats_per_reply = sum(result["losses"]) / result["reply_count"]
    return Trial(perplexity, shuffled_perplexity, nats_per_reply, cpu_seconds)


def print_changes(title: str, trials_by_name: Mapping[str, list[Trial]]) -> None:
    """Print each model's change from the first of `trials_by_name`, which has one trial per seed."""
    baselines, rows = next(iter(trials_by_name.values())), []
    for name, trials in trials_by_name.items():
        pairs = list(zip(trials, baselines, strict=True))
        changes = [trial.perplexity / baseline.perplexity - 1 for trial, baseline in pairs]
        shuffled_changes = [trial.shuffled_perplexity / baseline.perplexity - 1 for trial, baseline in pairs]
        rows.append(
            (
                name,
                f"{average_estimates([trial.perplexity for trial in trials]).value:.1f}",
                "" if trials is baselines else format_seed_mean(changes, "+.1%"),
                "" if trials is baselines else format_seed_mean(shuffled_changes, "+.1%"),
                f"{np.mean([trial.nats_per_reply for trial in trials]):.2f}",
                f"{np.mean([trial.cpu_seconds for trial in trials]):.0f}",
            )
        )
    print_table(title, ("model", "perplexity", "change", "shuffled", "nats per reply", "CPU seconds"), rows)


def fine_tune_variants(
    study: Study, data: Path, settings: dict[str, Any], variants: Mapping[str, dict[str, Any]], control: str
) -> dict[str, list[Trial]]:
    """Fine-tune `study.model` once per seed for each of `variants`, which are settings that it adds to `settings`."""
    settings = study.apply_overrides(settings)
    return {
        name: [
            run_trial(study, data, settings | variant | {"seed": seed}, study.model, control)
            for seed in study.seeds
        ]
        for name, variant in variants.items()
    }


def fine_tune_personas(
    study: Study, data: Path, settings: dict[str, Any], *personas: str
) -> dict[str, list[Trial]]:
    variants = {persona: {"persona": persona} for persona in ("none", *personas)}
    return fine_tune_variants(study, data, settings, variants, "shuffle_speakers")


def write_splits(directory: Path, dialogues_by_split: Mapping[str, list[Dialogue]]) -> None:
    for split, dialogues in dialogues_by_split.items():
        with storage.write_atomically(directory / f"{split}.jsonl") as temporary_path:
            lines = (json.dumps(dialogue_to_json(dialogue)) + "\n" for dialogue in dialogues)
            temporary_path.write_text("".join(lines), encoding="utf-8")


def prepare_chitchat(study: Study) -> Path:
    """Return a data directory of Chit-Chat whose senders are numbered by turn count, as in the bundled model."""
    directory = study.out / "chitchat"
    if not (directory / f"{SPLITS[-1]}.jsonl").exists():
        splits = {split: list(read_split(study.data / "bundled" / "chitchat", split)) for split in SPLITS}
        turn_counts = Counter(turn.speaker for dialogue in splits["train"] for turn in dialogue)
        names = {sender: str(rank) for rank, (sender, _) in enumerate(turn_counts.most_common(), start=1)}
        for dialogues in splits.values():
            dialogues[:] = (
                tuple(Turn(names.get(sender, GENERIC_SPEAKER), text) for sender, text in dialogue)
                for dialogue in dialogues
            )
        write_splits(directory, splits)
    return directory


def measure_friends(study: Study) -> None:
    trials = fine_tune_personas(
        study, study.data / "friends", FRIENDS_SETTINGS, "speaker", "speaker-addressee"
    )
    print_changes("Speakers in Friends", trials)


def measure_chitchat(study: Study) -> None:
    trials = fine_tune_personas(study, prepare_chitchat(study), CHITCHAT_SETTINGS, "speaker")
    print_changes("Speakers in Chit-Chat", trials)


def measure_context(study: Study) -> None:
    variants = {"one turn": {"window": 1}, "several turns": {}}
    trials = fine_tune_variants(
        study, study.data / "dailydialog", CONTEXT_SETTINGS, variants, "shuffle_context"
    )
    print_changes("Context in DailyDialog", trials)
