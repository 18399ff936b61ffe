"""`ndg simulate`."""

import json
from pathlib import Path

from ndg_rl.decoding.settings import split_method_suffix
from ndg_rl.errors import InputError
from ndg_rl.models.config import PrecisionName
from ndg_rl.pools import list_partner_sources
from ndg_rl.storage import check_output_file, open_output_path
from ndg_rl.terminal import create_progress_bar, log_message

ACCEPTS_PARTNER_POOL = True


def run_command(
    *,
    out: Path,
    agent: str | None = None,
    openers: Path | None = None,
    task: str | None = None,
    data: Path | None = None,
    turns: int | None = None,
    count: int | None = None,
    greedy: bool = False,
    stop: bool = False,
    partner: str | None = None,
    reward: str | None = None,
    speaker: str | None = None,
    partner_speaker: str | None = None,
    model: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
    device: str = "auto",
    precision: PrecisionName = "auto",
) -> None:
    """Write an agent's dialogues as JSON Lines: the opener, then the turns, with their rewards.

    Args:
        out: The file to write. A new file is written incrementally as dialogues finish.
        agent: supervised, rl, a model or run directory (add @beam or another method), file.py:name,
            hf:MODEL, openai:MODEL or a script of the task. The default is the agent of --model.
        openers: A file of one message per line, or of dialogues whose first turns are used.
            The default is the env's.
        task: A name or file.py:name. The default is the one that the agent was trained on, or chit-chat.
        data: A data directory, whose test split gives a task's scenarios, or else the openers.
        turns: The number of turns after the opener. The default is the task's: 8 in chit-chat.
        count: The number of dialogues. The default is one for each opener or scenario, or 100. A smaller count
            uses a random subset.
        greedy: Select the most probable token instead of sampling.
        stop: End a dialogue at its first dull or repeated turn. A task's dialogues always stop at their end.
        partner: self, any value that --agent accepts, or a decoding method. The default is self,
            or the task's partner. Repeat the flag for a pool, with weights as in --partner "0.7 * greedy".
        reward: The reward recorded for each of the agent's turns. The default is default, or a task's outcome.
        speaker: The agent's persona.
        partner_speaker: The partner's persona.
        model: The model that the reward uses and that `supervised` refers to. The default is the agent's own.
        seed: The random seed for the dialogues.
        overwrite: Replace the output file if it exists.
        device: auto, cpu or cuda.
        precision: auto selects the fastest precision that the hardware supports.
    """
    check_output_file(
        out, overwrite, [openers, data, task, agent, *list_partner_sources(partner), reward, model]
    )
    from ndg_rl.envs.openers import load_start_arguments
    from ndg_rl.envs.transcripts import generate_transcripts, load_simulation, resolve_dialogue_count

    if openers and data:
        raise InputError("Pass --openers or --data, not both.")
    simulator, loaded_agent = load_simulation(
        agent,
        model=model,
        device=device,
        precision=precision,
        task=task,
        reward=reward,
        openers=openers,
        max_turns=turns,
        speaker=speaker,
        partner_speaker=partner_speaker,
        **({"partner": partner} if partner else {}),
    )
    if greedy:
        loaded_agent = loaded_agent.using(**split_method_suffix(agent or "", {"decode": "greedy"})[1])
    simulator = simulator.replace(**load_start_arguments(data, simulator.task_runner, "test"))
    count = resolve_dialogue_count(simulator, count)
    transcripts = generate_transcripts(simulator, loaded_agent, count, seed, stop)
    with (
        open_output_path(out, overwrite, is_streaming=True) as path,
        path.open("w", encoding="utf-8", errors="backslashreplace", buffering=1) as file,
        create_progress_bar() as progress_bar,
    ):
        for transcript in progress_bar.track(transcripts, count, description="simulating"):
            file.write(json.dumps(transcript.to_json(), ensure_ascii=False) + "\n")
    log_message(f"Wrote {count:,} dialogues to {out}.")
