"""Rebuild the supervised model of `twenty_questions` from games of the task's careless demonstrator.

python recipes/twenty_questions.py data data/twenty_questions
ndg pretrain data/twenty_questions --task twenty_questions --out models/twenty_questions
python recipes/twenty_questions.py install models/twenty_questions
"""

from pathlib import Path

import numpy as np
import tyro

import ndg_rl
from ndg_rl.tasks.twenty_questions import TwentyQuestions


def simulate_game(rng: np.random.Generator) -> dict:
    task = TwentyQuestions()
    entity = task.draw(rng)
    history = tuple(task.opening(entity))
    while True:
        history += (task.demonstrate(entity, history, rng),)
        if task.ending(entity, history) or len(history) > task.max_turns:
            break
        history += (task.answer(entity, history),)
    # Without an explicit split, games are grouped by entity, so some entities would be missing from training.
    split = str(rng.choice(["train", "valid", "test"], p=[0.9, 0.05, 0.05]))
    return {"turns": [*history], "scenario": entity, "opener_turns": 1, "split": split}


def generate_data(output_directory: Path, /, games: int = 120_000) -> None:
    rng = np.random.default_rng(0)
    ndg_rl.prepare((simulate_game(rng) for _ in range(games)), output_directory)


def install_model(model_directory: Path, /) -> None:
    """Copy the model in `model_directory` into the package, in fp16."""
    ndg_rl.load_model(model_directory).save(Path(TwentyQuestions.model), use_fp16=True)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"data": generate_data, "install": install_model})
