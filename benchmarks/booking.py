"""Compute the cross-play table of docs/booking.md. Running it again resumes the training runs.

python -m benchmarks.booking runs/booking --multiwoz multiwoz_restaurant.tar.gz
"""

from pathlib import Path
from typing import Any

import numpy as np
import tyro

import ndg_rl
from ndg_rl.envs.openers import load_scenarios
from ndg_rl.tasks.booking.users import TRAINING_USERS
from ndg_rl.tasks.runner import TaskRunner
from ndg_rl.terminal import log_message, print_table

SCRIPTED_USERS = (*TRAINING_USERS, "chatty")
SHORTCUT_SCRIPTS = ("ignore_user", "list_every_value", "skip_database")
EVALUATION_SEED = 2**42


def print_cross_play(
    output_directory: Path,
    /,
    multiwoz: Path | None = None,
    updates: int = 20,
    seeds: tuple[int, ...] = (0, 1, 2),
    count: int = 496,
) -> None:
    """Train with each user and with their pool, and print the success rate of `count` dialogues with every user.

    With the corpus `multiwoz`, also train on its training sentences, and evaluate on its test sentences.
    """
    settings: dict[str, dict[str, Any]] = {user: {"partner": user} for user in TRAINING_USERS}
    settings["pool"] = {"partner": [*TRAINING_USERS]}
    user_arguments: dict[str, dict[str, Any]] = {user: {"partner": user} for user in SCRIPTED_USERS}
    if multiwoz:
        settings["retrieval"] = {"data": str(multiwoz)}
        scenarios = load_scenarios(multiwoz, TaskRunner(ndg_rl.load_task("booking")), "test")
        user_arguments["retrieval"] = {"scenarios": scenarios}
    agents = {name: [f"{Path(__file__).with_name('scripts.py')}:{name}"] for name in SHORTCUT_SCRIPTS}
    agents |= {name: [name] for name in ("rules", "supervised@sample", "supervised@greedy")}
    for name, overrides in settings.items():
        directories = [output_directory / f"{name}-{seed}" for seed in seeds]
        for directory, seed in zip(directories, seeds, strict=True):
            ndg_rl.train(directory, task="booking", updates=updates, seed=seed, resume=True, **overrides)
        agents[f"RL: {name}"] = [f"{directory}@greedy" for directory in directories]

    def measure_success(agent: str, arguments: dict[str, Any]) -> float:
        transcripts = ndg_rl.envs.simulate(agent, count, EVALUATION_SEED, task="booking", **arguments)
        return 100 * float(np.mean([transcript.outcome[0] for transcript in transcripts]))

    rows = []
    for name, sources in agents.items():
        rates = np.array(
            [
                [measure_success(source, arguments) for arguments in user_arguments.values()]
                for source in sources
            ]
        )
        rates = np.insert(rates, len(SCRIPTED_USERS), rates[:, : len(SCRIPTED_USERS)].mean(1), axis=1)
        rows.append([name, *map(format_seeds, rates.T)])
        log_message(" | ".join(rows[-1]))
    header = ["success in %", *SCRIPTED_USERS, "mean", *["retrieval"] * bool(multiwoz)]
    print_table("Mean over seeds (minimum to maximum)", header, rows)


def format_seeds(rates: np.ndarray) -> str:
    return f"{rates.mean():.1f}" + f" ({rates.min():.1f} to {rates.max():.1f})" * (len(rates) > 1)


if __name__ == "__main__":
    tyro.cli(print_cross_play)
