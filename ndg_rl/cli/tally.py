"""`ndg tally`."""

import itertools
from pathlib import Path

import tyro

from ndg_rl.evaluation.human.preferences import write_preferences
from ndg_rl.evaluation.human.sense_sheet import SenseTally
from ndg_rl.evaluation.verdicts import Tally, find_verdict_files, load_judgments
from ndg_rl.storage import check_output_file
from ndg_rl.terminal import log_message, print_json, print_table

_COLUMNS = ("kind", "judges", "win", "lose", "tie", "identical")


def run_command(
    files: tyro.conf.Positional[tuple[Path, ...]] = (),
    export: Path | None = None,
    overwrite: bool = False,
    json: bool = False,
) -> None:
    """Aggregate pairwise verdicts, or the rates of sensible and specific replies, with 95% confidence intervals.

    Args:
        files: Verdicts, as saved from the page of ndg judge, completed sense sheets, or directories of them.
        export: A JSON Lines file to write the judged pairs to, with the keys prompt, chosen and rejected.
        overwrite: Replace the exported file if it exists.
        json: Print the result as JSON.
    """
    paths = find_verdict_files(files)
    if export:
        check_output_file(export, overwrite, paths)
    judgments = load_judgments(paths)
    tallies = judgments.compute_tallies()
    if export:
        preference_pairs = judgments.extract_preferences()
        write_preferences(preference_pairs, export, overwrite)
        log_message(f"Wrote {len(preference_pairs):,} pairs to {export}.")
    if json:
        print_json([tally.to_json() for tally in tallies])
        return
    pairwise_tallies = [tally for tally in tallies if isinstance(tally, Tally)]
    for pairwise_tally in pairwise_tallies:
        row = [
            *(getattr(pairwise_tally, name) for name in _COLUMNS),
            f"{pairwise_tally.gain:+.2f}" if pairwise_tally.gain else "none",
        ]
        print_table(
            f"{pairwise_tally.agent} against {pairwise_tally.opponent}", (*_COLUMNS, "gain [95%]"), [row]
        )
    if pairwise_tallies:
        print("Gain is (win - lose) / (win + lose). Ties and identical pairs are dropped.")
    sense_tallies = (tally for tally in tallies if isinstance(tally, SenseTally))
    for _, study_tallies in itertools.groupby(sense_tallies, lambda tally: tally.study):
        first_tally, *_ = sheet_tallies = list(study_tallies)
        rows = [(tally.agent, f"{tally.sensible:.0%}", f"{tally.specific:.0%}") for tally in sheet_tallies]
        title = f"Turn {first_tally.turn}: {first_tally.messages:,} messages, {first_tally.raters} rater(s)"
        print_table(title, ("", "sensible [95%]", "specific [95%]"), rows)
