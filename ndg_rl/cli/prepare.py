"""`ndg prepare`."""

from pathlib import Path

import tyro

from ndg_rl.corpus import SPLITS, PrepareSettings, Summary, dialogue_to_json, prepare
from ndg_rl.errors import InputError
from ndg_rl.terminal import log_message, print_json, print_table, printable

_DEFAULT_SETTINGS = PrepareSettings()
_MAX_PREVIEW_TURNS, _MAX_PREVIEW_CHARACTERS = 8, 100


def run_command(
    inputs: tyro.conf.Positional[list[str]],
    out: Path,
    settings: tyro.conf.OmitArgPrefixes[PrepareSettings] = _DEFAULT_SETTINGS,
    overwrite: bool = False,
    json: bool = False,
) -> None:
    """Convert a corpus into train, valid and test splits.

    Args:
        inputs: Files, directories or archives, or `chitchat` for the installed Chit-Chat corpus.
        out: The data directory to write.
        overwrite: Replace existing data in --out.
        json: Print the summary as JSON.
    """
    if not inputs:
        raise InputError(
            "INPUTS is empty; expected at least one corpus, as in: ndg prepare CORPUS --out DATA"
        )
    summary = prepare(inputs, out, settings, overwrite)
    if json:
        print_json(summary.to_json() | {"first_dialogue": dialogue_to_json(summary.first_dialogue)})
    else:
        _print_summary(summary, out)


def _print_first_dialogue(summary: Summary) -> None:
    """Print the first parsed dialogue, which reveals a wrong speaker, order or column that the counts do not."""
    print("The first dialogue, as parsed:")
    for speaker, text in summary.first_dialogue[:_MAX_PREVIEW_TURNS]:
        line = printable(f"{speaker}: {text}")
        print(f"  {line[:_MAX_PREVIEW_CHARACTERS]}{'...' if line[_MAX_PREVIEW_CHARACTERS:] else ''}")
    if omitted_turn_count := len(summary.first_dialogue[_MAX_PREVIEW_TURNS:]):
        print(f"  ... and {omitted_turn_count:,} more turn(s)")
    print()


def _print_summary(summary: Summary, out: Path) -> None:
    log_message(
        "Read " + ", ".join(f"{count:,} {name} file(s)" for name, count in summary.formats.items()) + "."
    )
    for message in summary.format_messages():
        log_message(message)
    _print_first_dialogue(summary)
    split_rows = [(split, f"{summary.dialogues[split]:,}", f"{summary.turns[split]:,}") for split in SPLITS]
    print_table(f"Kept in {out}", ("split", "dialogues", "turns"), split_rows)
    drop_counts = {
        "dialogues": summary.dropped_dialogues,
        "turns": summary.dropped_turns,
        "text": summary.scrubbed,
    }
    dropped_rows = [
        (unit, reason, f"{count:,}")
        for unit, counts in drop_counts.items()
        for reason, count in counts.items()
    ]
    if dropped_rows:
        print_table("Dropped", ("unit", "reason", "count"), dropped_rows)
