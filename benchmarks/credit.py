"""Compare ways of assigning credit to turns, on Twenty Questions with the LSTM, at one budget of sampled replies.

python -m benchmarks.credit
"""

import tempfile
import time
from typing import Any

import numpy as np
import tyro

import ndg_rl

METHODS: dict[str, dict[str, Any]] = {
    "episode": {"algorithm": "grpo", "credit": "episode"},
    "state": {"algorithm": "grpo", "credit": "state"},
    "ppo": {"algorithm": "ppo"},
}


def train_and_score(method: str, seed: int, replies: int) -> tuple[float, float, float]:
    """Return the greedy win rate after `replies`, the mean win rate while sampling, and the CPU seconds."""
    settings = METHODS[method] | {"seed": seed, "replies": replies, "validate_every": 10**6}
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.process_time()
        run = ndg_rl.train(directory, task="twenty_questions", validation_dialogues=512, **settings)
        seconds = time.process_time() - start_time
        return (
            run.validations[-1]["success"],
            float(np.mean([row["outcome"] for row in run.updates])),
            seconds,
        )


def compare_methods(
    methods: tuple[str, ...] = tuple(METHODS),
    seeds: tuple[int, ...] = (0, 1, 2, 3, 4),
    replies: int = 100_000,
) -> None:
    """Print each run, and then each method's mean and standard deviation over `seeds`."""
    results: dict[str, list[tuple[float, float, float]]] = {method: [] for method in methods}
    for seed in seeds:
        for method in methods:
            results[method].append(train_and_score(method, seed, replies))
            print(method, seed, np.round(results[method][-1], 3))
    print("| Method | Wins, greedy | Mean wins in training | CPU seconds |\n|---|---|---|---|")
    for method, rows in results.items():
        wins, training_wins, seconds = np.array(rows).T
        cells = [f"{100 * rates.mean():.0f} ± {rates.std(ddof=1):.0%}" for rates in (wins, training_wins)]
        print(f"| {method} | {' | '.join(cells)} | {seconds.mean():.0f} |")


if __name__ == "__main__":
    tyro.cli(compare_methods)
