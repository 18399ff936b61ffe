"""`ndg score`."""

import contextlib
from collections import Counter
from json import dumps
from pathlib import Path

import tyro

from ndg_rl.errors import InputError
from ndg_rl.storage import check_output_file, open_output_path
from ndg_rl.terminal import print_json, print_table


def run_command(
    dialogues: tyro.conf.Positional[Path],
    reward: str = "default",
    model: str = "bundled",
    out: Path | None = None,
    overwrite: bool = False,
    device: str = "auto",
    json: bool = False,
) -> None:
    """Rescore saved dialogues, and print the mean reward of a reply.

    Args:
        dialogues: A file from ndg simulate, whose agent's turns are scored, or any corpus that ndg prepare reads.
        reward: A name, file.py:name, or a formula of those.
        model: The model whose scores the reward reads.
        out: A JSON Lines file to write the dialogues to, with each reply's rewards.
        overwrite: Replace the output file if it exists.
        device: auto, cpu or cuda.
        json: Print the means as JSON.
    """
    if out is not None:
        check_output_file(out, overwrite, [dialogues, *dialogues.rglob("*"), reward, model])
    from ndg_rl.evaluation.metrics.rescoring import read_saved_dialogues, rescore_dialogues
    from ndg_rl.models.model import load_model

    reward_sums: Counter[str] = Counter()
    reply_count = 0
    with contextlib.ExitStack() as stack:
        file = out and stack.enter_context(
            stack.enter_context(open_output_path(out, overwrite)).open(
                "w", encoding="utf-8", errors="backslashreplace"
            )
        )
        for record in rescore_dialogues(read_saved_dialogues(dialogues), reward, load_model(model, device)):
            for turn in record["turns"]:
                reward_sums.update(turn.get("rewards"))
                reply_count += "rewards" in turn
            if file:
                print(dumps(record, ensure_ascii=False), file=file)
        if not reply_count:
            raise InputError(
                f"{dialogues} has no replies to score: expected a dialogue with at least two turns."
            )
    mean_rewards = {name: reward_sum / reply_count for name, reward_sum in reward_sums.items()}
    if json:
        print_json({"replies": reply_count, "means": mean_rewards})
    else:
        print_table(
            f"{reply_count:,} replies",
            ("reward", "mean"),
            [(name, f"{mean_reward:.4f}") for name, mean_reward in mean_rewards.items()],
        )
