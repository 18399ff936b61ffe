"""The teacher's dialogues, on which Deal's warm-up trains."""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.deal_game import ACCEPT, NO_SHARE, Games, play_games, sample_schedule
from benchmarks.deal_phrases import Phrases, sample_item
from benchmarks.deal_teacher import Teacher, TeacherAgent, format_action, sample_actions
from ndg_rl.corpus.data_directory import write_data_directory
from ndg_rl.envs.simulator import Simulator
from ndg_rl.envs.transcripts import generate_transcripts
from ndg_rl.tasks.deal_rules import SELECTION_TOKEN, compute_complement, enumerate_shares

_SCRIPTED_BATCH_COUNT, _BATCH_SIZE, _SUPERVISED_DIALOGUE_COUNT = 120, 1000, 4000
_TEMPERATURE, _VALIDATION_INTERVAL = 0.5, 200


def format_game(
    games: Games, row: int, counts: tuple[int, ...], phrases: Phrases, rng: np.random.Generator
) -> list[str]:
    """Return the turns of the game at `row` of `games`, up to the agent's last."""
    shares, texts = enumerate_shares(counts), []
    actions = games.agent.proposals[row, : games.turn_counts[row]].tolist()
    for offer, action in zip(games.agent.offers[row].tolist(), actions, strict=False):
        if offer != NO_SHARE:
            partner_share = compute_complement(counts, shares[offer])
            texts.append(phrases.sample_proposal(counts, partner_share, not texts, rng))
        elif texts:
            texts.append(sample_item(phrases.refusals, rng))
        texts.append(format_action(counts, action, offer != NO_SHARE))
    if games.shares[row] != NO_SHARE and actions[-1] != ACCEPT:
        texts += [sample_item(phrases.acceptances, rng), SELECTION_TOKEN]
    return texts


def _generate_scripted_records(
    teacher: Teacher, scenarios: Sequence[Any], phrases: Phrases, seed: int
) -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(seed)
    scenarios = [sample_item(scenarios, rng) for _ in range(_BATCH_SIZE)]
    games = play_games(
        lambda side, rows, turn_index: sample_actions(teacher(side, turn_index) / _TEMPERATURE, rng),
        scenarios,
        [sample_schedule(rng) for _ in scenarios],
        rng,
    )
    for row, scenario in enumerate(scenarios):
        texts = format_game(games, row, tuple(scenario["counts"]), phrases, rng)
        turns = [{"speaker": "ab"[index % 2], "text": text} for index, text in enumerate(texts)]
        if len(turns) > 1:
            yield {"turns": turns, "scenario": scenario, "opener_turns": scenario["first"]}


def write_demonstrations(
    teacher: Teacher, simulator: Simulator, phrases: Phrases, output_directory: Path
) -> None:
    """Write a data directory of `teacher` against randomized scripts, and against the partner of `simulator`."""
    transcripts = generate_transcripts(simulator, TeacherAgent(teacher), _SUPERVISED_DIALOGUE_COUNT)
    records = itertools.chain(
        (transcript.to_json() for transcript in transcripts),
        *(
            _generate_scripted_records(teacher, simulator.scenarios or (), phrases, seed)
            for seed in range(_SCRIPTED_BATCH_COUNT)
        ),
    )
    indexed_lines = (
        (int(index % _VALIDATION_INTERVAL == 0), f"{json.dumps(record)}\n".encode())
        for index, record in enumerate(records)
    )
    output_directory.mkdir(exist_ok=True)
    write_data_directory(output_directory, indexed_lines, {})
