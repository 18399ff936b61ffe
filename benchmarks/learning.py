"""Plot the learning curves shown in the README.

ndg train --out runs/default --updates 60
python -m benchmarks.learning runs/default docs/images/learning.png
"""

from pathlib import Path

import tyro
from matplotlib.figure import Figure

from ndg_rl.agents.run import Run


def plot_learning_curves(run_directory: Path, output_path: Path, /) -> None:
    """Plot the validation metrics of `run_directory` against the update index, and save them to `output_path`."""
    rows, figure = Run(run_directory).validations, Figure(figsize=(9, 2.5), layout="constrained")
    titles = {
        "greedy_reward": "Reward per turn",
        "turns": "Turns before a dull or repeated one",
        "distinct_2": "Distinct-2 of first replies",
    }
    for axes, (key, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        axes.plot([row["update"] for row in rows], [row[key] for row in rows], marker=".", label="RL agent")
        axes.axhline(rows[0][key], color="grey", linestyle="--", label="supervised")
        axes.set(xlabel="update", ylim=(0, None))
        axes.set_title(title, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(output_path, dpi=100)


if __name__ == "__main__":
    tyro.cli(plot_learning_curves)
