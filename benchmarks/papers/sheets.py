"""Blind sheets, which one run of an experiment writes and a later run tallies."""

from collections.abc import Mapping, Sequence

from benchmarks.papers.study import Study
from benchmarks.sense import write_messages
from ndg_rl import InputError, storage
from ndg_rl.corpus import read_openers
from ndg_rl.evaluation.human.sense_sheet import RUBRIC, build_sense_sheet, read_rated_sheet
from ndg_rl.evaluation.metrics.intervals import Estimate, estimate_mean
from ndg_rl.terminal import log_message, print_table

Exchange = Sequence[str]
"""A message and its reply."""


def sample_sheet_exchanges(study: Study) -> list[Exchange]:
    """Return the messages of a sense sheet, with people's replies. Half are from outside the model's corpora."""
    path = study.out / f"messages-{study.split}-{study.sheet_size}-{study.seeds[0]}.jsonl"
    if not path.exists():
        with storage.write_atomically(path) as temporary_path:
            temporary_path.unlink(missing_ok=True)
            corpora = study.data / "bundled", study.data / "dailydialog"
            write_messages(*corpora, temporary_path, study.sheet_size, study.split, study.seeds[0])
    return [(dialogue[0].text, dialogue[1].text) for dialogue in read_openers(path)]


def collect_ratings(
    study: Study, name: str, exchanges: Mapping[str, Sequence[Exchange]], rubric: str = RUBRIC
) -> dict[str, tuple[Estimate, Estimate]]:
    """Return each system's fractions of `exchanges` that are rated at least 1, and 2. The estimates are paired.

    If there is no completely rated sheet yet, write the blank one and return an empty dict.
    """
    text, key = build_sense_sheet(exchanges, turn=1, seed=study.seeds[0], rubric=rubric)
    path = study.out / "sheets" / f"{name}-{key.study[:8]}.txt"
    if not path.exists():
        with storage.write_atomically(path) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")
    stored_key, ratings = read_rated_sheet(path)
    if stored_key.study != key.study:
        raise InputError(f"{path} has the key of the sheet {stored_key.study}; expected {key.study}.")
    if unrated_count := len(key.dialogues.keys() - ratings.keys()):
        log_message(
            f"{path} has {unrated_count} unrated replies. Rate them in place, and run this command again."
        )
        return {}
    return {
        system: (
            estimate_mean([ratings[label] >= 1 for label in labels]),
            estimate_mean([ratings[label] == 2 for label in labels]),
        )
        for system, labels in key.places.items()
    }


def measure_sense(study: Study, name: str, replies_by_system: Mapping[str, Sequence[str]]) -> None:
    """Print the ratings of replies to `sample_sheet_exchanges`, and their difference from the first system's."""
    human_exchanges = sample_sheet_exchanges(study)
    messages = [message for message, _ in human_exchanges]
    exchanges = {
        system: list(zip(messages, replies, strict=True)) for system, replies in replies_by_system.items()
    }
    if rates := collect_ratings(study, name, {**exchanges, "people": human_exchanges}):
        baseline = next(iter(rates))
        rows = [
            (system, f"{sensible:.0%}", f"{specific:.0%}", f"{sensible - rates[baseline][0]:+.0%}")
            for system, (sensible, specific) in rates.items()
        ]
        header = ("replies", "sensible", "specific", f"sensible - {baseline}")
        print_table(f"Blind sheet of {len(messages)} messages", header, rows)
