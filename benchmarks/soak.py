"""A soak test: a million env steps with random, empty and maximum-length actions, checking for NaN and memory leaks.

python -m benchmarks.soak [--model MODEL] [--steps N]
"""

import resource
from collections.abc import Iterator

import gymnasium as gym
import numpy as np
import tyro


def run_soak_test(
    model: str, step_count: int, env_count: int = 512, report_count: int = 10
) -> Iterator[tuple[int, float]]:
    """Yield the number of completed steps and the peak memory in MiB, `report_count` times in `step_count` steps.

    Raise `AssertionError` if a reward or an observation is NaN or out of bounds.
    """
    env = gym.make_vec("ndg_rl:DialogSim-v0", env_count, model=model, autoreset_mode="SameStep", max_turns=50)
    env.reset(seed=0)
    rng, (max_tokens,), vocab_size = (
        np.random.default_rng(0),
        env.single_action_space.shape,
        env.single_action_space.nvec[0],
    )
    iterations_per_report = -(-step_count // (env_count * report_count))
    for report_index in range(1, report_count + 1):
        for _ in range(iterations_per_report):
            lengths = rng.choice([0, max_tokens, *rng.integers(max_tokens, size=2)], (env_count, 1))
            actions = rng.integers(1, vocab_size, (env_count, max_tokens)) * (np.arange(max_tokens) < lengths)
            observations, rewards, *_ = env.step(actions)
            if observations not in env.observation_space:
                raise AssertionError(f"`observations` contains NaN or is outside {env.observation_space}.")
            if not ((rewards >= 0) & (rewards <= 1)).all():
                raise AssertionError(
                    f"`rewards` has values from {rewards.min()} to {rewards.max()}; expected 0 to 1."
                )
        peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        yield report_index * iterations_per_report * env_count, peak_mib


def main(model: str = "bundled", steps: int = 1_000_000) -> None:
    for step_count, peak_mib in run_soak_test(model, steps):
        print(f"{step_count:>10,} steps  peak {peak_mib:.0f} MiB", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
