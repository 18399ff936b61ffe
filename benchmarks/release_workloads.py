"""The worker of `benchmarks.against_release`. It uses only the interface that all releases of ndg_rl share.

For each line of stdin, it runs the workload of that name and prints its rate per second.
"""

import contextlib
import functools
import sys
import tempfile
import time
from collections.abc import Callable

import gymnasium as gym

import ndg_rl


def measure_rate(item_count: int, action: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    action()
    return item_count / (time.perf_counter() - start_time)


@functools.cache
def build_step_function(env_count: int) -> Callable[[int], None]:
    """Return a function that steps `env_count` warmed-up envs with the supervised model's samples."""
    agent = ndg_rl.load_agent("supervised", decode="sample")
    env = (
        gym.make_vec("DialogSim-v0", env_count, autoreset_mode="SameStep")
        if env_count > 1
        else gym.make("DialogSim-v0")
    )
    # Different seeds keep one workload from filling the reward model's cache for another.
    observation, _ = env.reset(seed=10**6 * env_count)

    def run_steps(step_count: int) -> None:
        nonlocal observation
        for _ in range(step_count):
            observation, _, terminated, truncated, _ = env.step(agent.act(observation))
            if env_count == 1 and (terminated or truncated):
                observation, _ = env.reset()

    run_steps(3 if env_count > 1 else 30)
    return run_steps


def measure_training() -> float:
    """Return the replies per second of the second and third updates."""
    with tempfile.TemporaryDirectory() as directory:
        first_row, *rows = ndg_rl.train(directory, updates=3, validation_dialogues=2).updates
    return sum(row["replies"] for row in rows) / (rows[-1]["seconds"] - first_row["seconds"])


def measure_evaluation() -> float:
    """Return the dialogues per second of an evaluation, after another has loaded its libraries."""
    ndg_rl.evaluate("rl", count=2, mmi=False)
    return measure_rate(16, lambda: ndg_rl.evaluate("rl", count=16))


WORKLOADS: dict[str, Callable[[], float]] = {
    "vector_env": lambda: measure_rate(4 * 256, functools.partial(build_step_function(256), 4)),
    "single_env": lambda: measure_rate(100, functools.partial(build_step_function(1), 100)),
    "train": measure_training,
    "eval": measure_evaluation,
    "audit": lambda: measure_rate(1, lambda: ndg_rl.audit(count=50, updates=4)),
}

if __name__ == "__main__":
    for line in sys.stdin:
        with contextlib.redirect_stdout(sys.stderr):
            rate = WORKLOADS[line.strip()]()
        print(rate, flush=True)
