"""`ndg demo`."""

import itertools
from pathlib import Path
from typing import Any

from ndg_rl.cli.train import print_training_summary
from ndg_rl.terminal import log_message, printable

_PRINTED_DIALOGUE_COUNT = 3


def run_command(minutes: float = 1.5, out: Path | None = None, seed: int = 0, device: str = "auto") -> None:
    """Train an agent from the bundled model, and print its dialogues before and after training.

    Args:
        minutes: The training time in minutes.
        out: The run directory to write. The default is a new directory under runs/.
        seed: The random seed for training.
        device: auto, cpu or cuda.
    """
    from ndg_rl.agents.training import train

    candidate_directories = (Path("runs") / f"demo-{index}" for index in itertools.count(1))
    out = out or next(path for path in candidate_directories if not path.exists())
    log_message(f"Training by self-play for {minutes:g} minutes.")
    run = train(out, minutes=minutes, seed=seed, device=device)
    for initial_dialogue, final_dialogue in zip(
        run.validations[0]["dialogues"][:_PRINTED_DIALOGUE_COUNT], (run.best or {})["dialogues"], strict=False
    ):
        print(f"\nOpener: {printable(initial_dialogue['turns'][0]['text'])}")
        _print_dialogue("Before", initial_dialogue)
        _print_dialogue("After", final_dialogue)
    print()
    print_training_summary(run)
    print(f"Next: ndg chat --agent {out}, or ndg report {out} --out report.html")


def _print_dialogue(title: str, dialogue: dict[str, Any]) -> None:
    print(f"  {title} (lasted {dialogue['lasted']}, ended by {dialogue['ending']}):")
    for turn in dialogue["turns"][1:]:
        print(f"    {turn['speaker']}: {printable(turn['text'])}")
