"""`ndg judge`."""

from dataclasses import asdict
from pathlib import Path

import tyro

from ndg_rl.errors import InputError
from ndg_rl.evaluation.pages.settings import JudgeSettings
from ndg_rl.terminal import log_message

_DEFAULT_SETTINGS = JudgeSettings()


def run_command(
    agents: tyro.conf.Positional[tuple[str, ...]],
    out: Path | None = None,
    settings: tyro.conf.OmitArgPrefixes[JudgeSettings] = _DEFAULT_SETTINGS,
    overwrite: bool = False,
) -> None:
    """Write a page for the blind pairwise comparison of two agents, or a sense sheet for any number of agents.

    Args:
        agents: supervised, rl, model or run directories, file.py:name, hf:MODEL or openai:MODEL. Each decodes
            greedily unless it has a suffix such as @sample. For a page, ndg tally counts the first agent's wins.
        out: The file to write. None means judge.html, or sheet.txt for --kind sense.
        overwrite: Replace the output file if it exists.
    """
    from ndg_rl.evaluation.judging import judge, sense_sheet

    if settings.kind == "sense":
        out = out or Path("sheet.txt")
        labels_by_agent = sense_sheet(agents, out, overwrite=overwrite, **asdict(settings)).places
        reply_count = len({label for labels in labels_by_agent.values() for label in labels})
        log_message(
            f"Wrote {reply_count:,} replies to {out}. "
            "Give each rater a copy, and pass the completed copies to ndg tally."
        )
        return
    if len(agents) != 2:
        raise InputError(
            f"A pairwise comparison takes two agents; got {len(agents)}. For more, pass --kind sense."
        )
    out = out or Path("judge.html")
    answer_key = judge(agents[0], agents[1], out, overwrite=overwrite, **asdict(settings))
    log_message(
        f"Wrote {len(answer_key.first_is_left):,} pairs to {out}. Pass the files that the raters save to ndg tally."
    )
    if answer_key.identical:
        log_message(
            f"Skipped {answer_key.identical:,} more pairs, in which both agents' replies are identical."
        )
