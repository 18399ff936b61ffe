"""The held-out dialogues on which metrics are computed."""

import os
from pathlib import Path

from ndg_rl.corpus import Dialogue, read_openers, read_split, sample_items
from ndg_rl.errors import InputError


def sample_held_out_dialogues(data: str | os.PathLike[str], count: int, seed: int) -> list[Dialogue]:
    """Sample up to `count` dialogues from `data`: a data directory's test split, or a file of dialogues or messages."""
    dialogues = sample_items(
        read_split(data, "test") if Path(data).is_dir() else read_openers(data), count, seed
    )
    if not dialogues:
        raise InputError(f"{data} has no test dialogues; expected at least 1.")
    return dialogues
