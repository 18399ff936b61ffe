"""`ndg eval`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import tyro

from ndg_rl.tables import Table
from ndg_rl.terminal import print_json, printable

if TYPE_CHECKING:
    from ndg_rl.evaluation.comparison.results import Comparison

JudgesFlag = Literal["auto", "on", "off"]
JUDGES_FLAG_VALUES: dict[JudgesFlag, bool | None] = {"auto": None, "on": True, "off": False}

FLAG_ALIASES = {"openers": "data"}
REPEATABLE_FLAGS = ("agent", "partner")

_MAX_METRIC_COLUMNS = 6


def run_command(
    agents: tyro.conf.Positional[tuple[str, ...]] = (),
    agent: Annotated[tuple[str, ...], tyro.conf.UseAppendAction] = (),
    data: Annotated[Path | None, tyro.conf.arg(aliases=["--openers"])] = None,
    model: str | None = None,
    task: str | None = None,
    reward: str | None = None,
    partner: Annotated[tuple[str, ...], tyro.conf.UseAppendAction] = (),
    best_response: Annotated[int, tyro.conf.arg(metavar="UPDATES")] = 0,
    count: int = 1000,
    turns: int | None = None,
    mmi: Literal["on", "off"] = "on",
    judges: JudgesFlag = "auto",
    dull_replies: tuple[str, ...] = (),
    speaker: str | None = None,
    partner_speaker: str | None = None,
    seed: int = 0,
    device: str = "auto",
    columns: tuple[str, ...] = (),
    export: tuple[Path, ...] = (),
    overwrite: bool = False,
    json: bool = False,
) -> None:
    """Compare agents with the supervised greedy and sampling baselines, with 95% confidence intervals.

    Args:
        agents: rl, model or run directories, file.py:name, hf:MODEL or openai:MODEL. Each decodes greedily
            unless it has a suffix such as @sample. A directory of runs expands to its runs.
            Finished runs that differ only by their seed share a row.
        agent: An additional agent. This flag may be repeated.
        data: A data directory, whose test split is read, or a file of dialogues or openers. With "sampled", the
            openers are the model's held-out openers or, if it has none, sampled from it.
            The default is the runs' own data, or else sampled.
        model: The supervised model of the baselines and the reward. The default is the first agent's.
        task: A name or file.py:name. The default is the one that the runs were trained on, or chit-chat.
        reward: The reward to report. The default is the runs' own, or else default or a task's outcome.
        partner: The held-out partner, against which the reward is then measured. By default the reward is measured
            in self-play, and the held-out partner is a decoding method that none of the runs trained with.
            Repeat the flag for a cross-play matrix with each agent's worst case. The held-out partner is then the
            task's own if it is among them, or else the first.
            self is a copy of each agent, and a directory of runs expands to its runs.
        best_response: Train a policy against each frozen agent for this many updates, and report its gain over a copy
            of that agent.
        count: The number of dialogues per agent.
        turns: The turn limit. The default is the runs' own, or else the task's: 8 in chit-chat.
        mmi: Whether to include the MMI decoders as baselines.
        judges: Whether to rate sense, fluency and relevance, which needs the transformers extra and a download.
        dull_replies: The list of dull replies. The default is the runs' list, or else the model's.
        speaker: The agents' persona. The default is the runs' own; "anyone" means no persona.
        partner_speaker: The partner's persona, with the same default and values as --speaker.
        seed: The random seed for all sampling.
        device: auto, cpu or cuda.
        columns: The metrics to show, or all. The default is the main metrics.
        export: Files to write: the tables as .tex or .md, every number as .csv, learning curves as .pdf or .svg.
        overwrite: Replace the exported files if they exist.
        json: Print the result as JSON, with paired differences and the first dialogues.
    """
    from ndg_rl.evaluation.comparison.exports import check_exports
    from ndg_rl.evaluation.evaluator import evaluate

    check_exports(export, overwrite, [*agents, *agent, data, model])
    comparison = evaluate(
        [*agents, *agent],
        data,
        model=model,
        task=task,
        reward=reward,
        partner=partner or None,
        best_response=best_response,
        count=count,
        max_turns=turns,
        mmi=mmi == "on",
        judges=JUDGES_FLAG_VALUES[judges],
        dull_replies=dull_replies or None,
        speaker=speaker,
        partner_speaker=partner_speaker,
        seed=seed,
        device=device,
    )
    print_comparison(comparison, columns, json)
    check_exports(export, overwrite, [comparison.conditions and comparison.conditions.data])
    for path in export:
        comparison.export(path, columns, overwrite)


def print_comparison(comparison: Comparison, columns: Sequence[str], use_json: bool) -> None:
    from ndg_rl.evaluation.comparison.results import REFERENCE_AGENT

    if use_json:
        print_json(comparison.to_json())
    else:
        table = comparison.table(columns)
        if len(table.header) > 1 + _MAX_METRIC_COLUMNS:
            # There are then more metrics than agents, so the transposed table is narrower.
            header, *rows = zip(table.header, *table.rows, strict=True)
            table = Table("", [*map(str, header)], rows)
        print(f"{printable(comparison.format_conclusion())}\n{table}")
        for partner_table in comparison.build_partner_tables(columns):
            print(partner_table)
        if comparison.best_success is not None:
            print(f"The maximum success rate is {comparison.best_success:.1%}.")
        if comparison.conditions:
            print(printable(comparison.conditions.format_summary()))
        partner, held_out_partner = map(printable, (comparison.reward_partner, comparison.held_out_partner))
        dialogue_count = len(comparison.transcripts[REFERENCE_AGENT])
        print(
            f"{dialogue_count:,} dialogues; ± is half a 95% interval. The held-out partner is {held_out_partner}."
        )
        print(f"The reward is measured {'in self-play' if partner == 'self' else f'against {partner}'}.")
        if not columns:
            print("--columns all shows every metric.")
