"""Train the bundled model on small tasks with a sparse outcome, at the default settings.

python -m benchmarks.sparse
"""

import contextlib
import tempfile
import time

import tyro

import ndg_rl
from benchmarks.small_tasks import Elicit, Farewell, Subjects

TASKS = {"subjects": Subjects, "elicit": Elicit, "farewell": Farewell}
TARGETS = (0.8, 0.98)


class _Finished(Exception):
    """Raised by a callback to stop a run."""


def train_until_solved(task_name: str, seed: int, max_cpu_seconds: float) -> list[str]:
    """Return a table row: the initial and the best success, and the time to reach each of `TARGETS`."""
    start_time, outcomes, successes, target_times = time.process_time(), [], [], dict.fromkeys(TARGETS, "")

    def record_event(event: ndg_rl.TrainingEvent) -> None:
        if event.kind == "update":
            outcomes.append(event.metrics["outcome"])
            return
        successes.append(event.metrics["validation/success"])
        seconds = time.process_time() - start_time
        for target in TARGETS:
            if successes[-1] >= target and not target_times[target]:
                target_times[target] = f"{event.update} updates, {seconds:.0f} s"
        if all(target_times.values()) or seconds > max_cpu_seconds:
            print(*event.dialogues[:2], sep="\n\n")
            raise _Finished

    with tempfile.TemporaryDirectory() as directory, contextlib.suppress(_Finished):
        ndg_rl.train(directory, task=TASKS[task_name], seed=seed, updates=10**6, callbacks=record_event)
    times = [cell or "not reached" for cell in target_times.values()]
    return [task_name, str(seed), f"{outcomes[0]:.0%}", *times, f"{max(successes):.0%}"]


def print_table(
    tasks: tuple[str, ...] = tuple(TASKS), seeds: tuple[int, ...] = (1,), max_cpu_seconds: float = 300
) -> None:
    """Print one row for each of `tasks` and `seeds`. Seed 0 was used to choose the defaults."""
    print("| Task | Seed | Start | To 80% | To 98% | Best |\n|---|---|---|---|---|---|")
    for task_name in tasks:
        for seed in seeds:
            print(f"| {' | '.join(train_until_solved(task_name, seed, max_cpu_seconds))} |")


if __name__ == "__main__":
    tyro.cli(print_table)
