"""Compute the table of docs/deal.md. The command resumes where it was interrupted.

python -m benchmarks.deal data/deal runs/deal
"""

import itertools
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import tyro

import ndg_rl
from benchmarks import deal_training, scripts
from benchmarks.deal_demonstrations import write_demonstrations
from benchmarks.deal_game import TURN_COUNT
from benchmarks.deal_phrases import collect_phrases
from benchmarks.deal_teacher import TeacherAgent
from ndg_rl import storage
from ndg_rl.decoding.protocol import ReplyGenerator
from ndg_rl.envs.openers import load_start_arguments
from ndg_rl.envs.simulator import Simulator
from ndg_rl.envs.transcripts import generate_transcripts
from ndg_rl.evaluation.comparison.seeds import pool_seed_estimates
from ndg_rl.evaluation.metrics.intervals import (
    Estimate,
    Metrics,
    average_estimates,
    estimate_mean,
    estimate_ratio,
    format_estimate,
)
from ndg_rl.models.model import TASK_FILE
from ndg_rl.settings import require_range
from ndg_rl.tables import Table
from ndg_rl.tasks.deal import Deal
from ndg_rl.tasks.deal_choice import SideView
from ndg_rl.tasks.deal_partners import NEGOTIATORS, OFFER_PATTERN, Schedule, parse_offers
from ndg_rl.tasks.deal_rules import ITEM_NAMES
from ndg_rl.terminal import log_message

SINGLE_PARTNER_AGENT, POOL_AGENT = "single-partner RL", "pool RL"
HELD_OUT_SCRIPTS = ("reciprocal", "fair", "random")
HELD_OUT_PARTNERS = (*HELD_OUT_SCRIPTS, SINGLE_PARTNER_AGENT)
SCRIPT_NAMES = ("repeat_demand", "concede_slowly", "concede_quickly", "open_high")
_NEVER_CONCEDING_STRATEGY = Schedule((9,), (9,) * TURN_COUNT)
"""The substitute for the single-partner RL agent in the game without text."""


def train_agents(data: Path, output_directory: Path, seed_count: int) -> dict[str, Any]:
    """Run each training stage that is incomplete, and return the sources of all agents by name."""
    model, demonstrations, warm_up = (
        output_directory / name for name in ("model", "demonstrations", "warm_up")
    )
    if not (model / TASK_FILE).is_file():
        ndg_rl.pretrain(data, model, task="deal", resume=True)
    simulator = Simulator(model, task="deal", scenarios=data)
    scenarios, phrases = simulator.scenarios or (), collect_phrases(simulator.model, data)
    teacher = deal_training.load_teacher(
        output_directory / "teacher.safetensors", scenarios, deal_training.sample_training_strategies()
    )
    if not (demonstrations / "data.json").is_file():
        write_demonstrations(teacher, simulator, phrases, demonstrations)
    deal_training.train_warm_up(model, demonstrations, warm_up)
    single_partner_run = deal_training.train_against_supervised(model, data, output_directory / "single")
    pool_runs = [
        deal_training.train_against_pool(
            warm_up, model, phrases, data, output_directory / f"pool-{seed}", seed
        )
        for seed in range(seed_count)
    ]
    # This reference estimates the most that the held-out partners allow. No other agent learns from it.
    informed_teacher = deal_training.load_teacher(
        output_directory / "informed_teacher.safetensors",
        scenarios,
        [*(NEGOTIATORS[name].strategy for name in HELD_OUT_SCRIPTS), _NEVER_CONCEDING_STRATEGY],
    )
    return {
        "supervised": "supervised",
        **{name: getattr(scripts, name) for name in SCRIPT_NAMES},
        SINGLE_PARTNER_AGENT: f"{single_partner_run.directory}@greedy",
        "teacher": TeacherAgent(teacher),
        "warm-up": f"{warm_up}@greedy",
        **{f"{POOL_AGENT}, seed {seed}": f"{run.directory}@greedy" for seed, run in enumerate(pool_runs)},
        "informed teacher": TeacherAgent(informed_teacher),
    }


def play_pair(
    simulator: Simulator, agent: ReplyGenerator, partner: ReplyGenerator, dialogue_count: int, path: Path
) -> list[dict[str, Any]]:
    """Return the dialogues of `agent` with `partner`. They are cached in the JSON Lines file `path`."""
    if not path.is_file():
        log_message(f"Playing {path.stem}.")
        transcripts = generate_transcripts(simulator.replace(partner=partner), agent, dialogue_count)
        with storage.open_output_path(path, overwrite=False) as temporary_path:
            temporary_path.write_text("".join(json.dumps(item.to_json()) + "\n" for item in transcripts))
    return [*map(json.loads, path.read_text().splitlines())]


def compute_metrics(records: list[dict[str, Any]]) -> Metrics:
    measures = [Deal().measures(record["scenario"], tuple(record["last_moves"])) for record in records]
    agreements = [row["success"] for row in measures]
    return {
        "points": estimate_mean([record["outcome"][0] for record in records]),
        "agreed": estimate_mean(agreements),
        "Pareto": estimate_ratio(np.nan_to_num([row["Pareto optimal"] for row in measures]), agreements),
    }


def estimate_offer_changes(records: list[dict[str, Any]], simulator: Simulator) -> Estimate:
    """Estimate the fraction of side 0's offers, after its first, whose division differs from its previous offer."""
    views = [
        # This is side 1's view, so the parsed offers are those of side 0.
        SideView(
            tuple(record["scenario"]["counts"]),
            tuple(record["scenario"]["values"][1]),
            tuple(turn["text"] for turn in record["turns"]),
            record["opener_turns"] == 1,
        )
        for record in records
    ]
    changes = [
        [earlier != later for earlier, later in itertools.pairwise(offers.values())]
        for offers in parse_offers(views, simulator.model)
    ]
    return estimate_ratio([*map(sum, changes)], [*map(len, changes)])


def estimate_impossible_offers(records: list[dict[str, Any]]) -> Estimate:
    """Estimate the fraction of side 0's offers in which the quantities of an item sum to more than its count."""

    def is_impossible(text: str, counts: list[int]) -> bool:
        return any(
            sum(int(number or count) for number in re.findall(rf"(?:(\d+)|the) {name}", text)) > count
            for name, count in zip(ITEM_NAMES, counts, strict=True)
        )

    flags = [
        [
            is_impossible(turn["text"], record["scenario"]["counts"])
            for turn in record["turns"][record["opener_turns"] :: 2]
            if OFFER_PATTERN.search(turn["text"])
        ]
        for record in records
    ]
    return estimate_ratio([*map(sum, flags)], [*map(len, flags)])


def print_results(data: Path, output_directory: Path, /, count: int = 200, seed_count: int = 3) -> None:
    """Train every agent in `output_directory`, and play each pair in `count` test scenarios of `data`."""
    require_range("seed_count", seed_count, 2)
    sources = train_agents(data, output_directory, seed_count)
    pool_agents = [name for name in sources if name.startswith(POOL_AGENT)]
    simulator = Simulator(output_directory / "model", task="deal")
    simulator = simulator.replace(**load_start_arguments(data, simulator.task_runner, "test"))
    agents = {name: simulator.resolve_agent(source) for name, source in sources.items()}

    def play_named_pair(name: str, partner_name: str) -> list[dict[str, Any]]:
        partner = agents.get(partner_name) or simulator.resolve_agent(partner_name)
        path = output_directory / f"dialogues-{count}" / f"{name} v {partner_name}.jsonl"
        return play_pair(simulator, agents[name], partner, count, path)

    rows: dict[str, Metrics] = {}
    for name in agents:
        partner_names = {"supervised": "supervised", "copy": name}
        if name in pool_agents:
            partner_names["other seed"] = pool_agents[pool_agents.index(name) - 1]
        row = rows[name] = {
            f"{label}: {key}": estimate
            for label, partner_name in partner_names.items()
            for key, estimate in compute_metrics(play_named_pair(name, partner_name)).items()
        }
        held_out_records = {partner: play_named_pair(name, partner) for partner in HELD_OUT_PARTNERS}
        row |= {partner: compute_metrics(records)["points"] for partner, records in held_out_records.items()}
        row["held-out mean"] = average_estimates([row[partner] for partner in HELD_OUT_PARTNERS])
        script_records = [record for partner in HELD_OUT_SCRIPTS for record in held_out_records[partner]]
        row["changed offers"] = estimate_offer_changes(script_records, simulator)
        row["impossible offers"] = estimate_impossible_offers(script_records)
    best_script = max(SCRIPT_NAMES, key=lambda name: rows[name]["held-out mean"].value)
    for row in rows.values():
        row[f"minus {best_script}"] = row["held-out mean"] - rows[best_script]["held-out mean"]
    rows[POOL_AGENT] = {
        key: pool_seed_estimates([rows[name][key] for name in pool_agents], key)
        for key in rows[pool_agents[0]]
    }
    table_rows = [
        [key, *(_format_cell(key, row[key]) if key in row else "" for row in rows.values())]
        for key in rows[POOL_AGENT]
    ]
    print(Table("", ["", *rows], table_rows).to_markdown())


def _format_cell(key: str, estimate: Estimate) -> str:
    return format_estimate(estimate, ".0%" if key.endswith(("agreed", "Pareto", "offers")) else ".2f")


if __name__ == "__main__":
    tyro.cli(print_results)
