"""Time `prepare` on a generated corpus: python benchmarks/prepare.py [--turns N] [--table]."""

import csv
import json
import random
import resource
import string
import tempfile
import time
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Annotated

import tyro

import ndg_rl
from ndg_rl.corpus import Dialogue, Turn, dialogue_to_json, prepare, read_split
from ndg_rl.models.config import PretrainSettings


def generate_dialogues(turn_count: int, seed: int = 0) -> Iterator[Dialogue]:
    """Yield dialogues of 2 to 18 turns, `turn_count` in total, with about 11 Zipf-distributed random words per turn."""
    rng = random.Random(seed)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 7))) for _ in range(20_000)]
    cumulative_weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))
    phrases = [
        " ".join(rng.choices(words, cum_weights=cumulative_weights, k=rng.randint(2, 9)))
        for _ in range(50_000)
    ]
    while turn_count > 0:
        dialogue_length = turn_count if turn_count < 20 else rng.randint(2, 18)
        clauses = rng.choices(phrases, k=2 * dialogue_length)
        yield tuple(
            Turn(
                "ab"[turn_index % 2],
                f"{clauses[turn_index].capitalize()}, {clauses[dialogue_length + turn_index]}.",
            )
            for turn_index in range(dialogue_length)
        )
        turn_count -= dialogue_length


def write_corpus(path: Path, turn_count: int, seed: int = 0) -> Path:
    """Write `turn_count` generated turns to `path` as JSON Lines, or as CSV if `path` ends in .csv."""
    dialogues = generate_dialogues(turn_count, seed)
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.writer(file)
            writer.writerow(["conversation", "speaker", "text"])
            writer.writerows(
                (dialogue_index, *turn)
                for dialogue_index, dialogue in enumerate(dialogues)
                for turn in dialogue
            )
        else:
            file.writelines(json.dumps(dialogue_to_json(dialogue)) + "\n" for dialogue in dialogues)
    return path


def main(
    turn_counts: Annotated[tuple[int, ...], tyro.conf.arg(name="turns")] = (1_000_000, 10_000_000),
    use_csv: Annotated[bool, tyro.conf.arg(name="table")] = False,
    run_pretraining: Annotated[bool, tyro.conf.arg(name="pretrain")] = False,
) -> None:
    """Print the time and the process's peak memory for each corpus size, in ascending order.

    Args:
        turn_counts: The corpus sizes, in turns.
        use_csv: Read CSV instead of JSON Lines.
        run_pretraining: Also tokenize the corpus, and train on it for 20 steps.
    """
    for corpus_size in sorted(turn_counts):
        with tempfile.TemporaryDirectory() as directory:
            corpus_path = write_corpus(
                Path(directory, "corpus.csv" if use_csv else "corpus.jsonl"), corpus_size
            )
            start_time, start_cpu_time = time.perf_counter(), time.process_time()
            prepare(corpus_path, Path(directory, "data"))
            prepare_end_time, cpu_seconds = time.perf_counter(), time.process_time() - start_cpu_time
            read_turn_count = sum(map(len, read_split(Path(directory, "data"), "train")))
            read_seconds = time.perf_counter() - prepare_end_time
            peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux reports KiB.
            print(
                f"{corpus_size:,} turns, {corpus_path.stat().st_size / 1e6:,.0f} MB: "
                f"prepare {prepare_end_time - start_time:.1f} s "
                f"({cpu_seconds:.1f} s of CPU), peak {peak_mib:,.0f} MiB; "
                f"read_split {read_turn_count / read_seconds:,.0f} turns/s",
                flush=True,
            )
            if run_pretraining:
                start_time = time.process_time()
                ndg_rl.pretrain(
                    Path(directory, "data"), Path(directory, "model"), settings=PretrainSettings(steps=20)
                )
                peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
                print(
                    f"  pretrain {time.process_time() - start_time:.0f} s of CPU, peak {peak_mib:,.0f} MiB",
                    flush=True,
                )


if __name__ == "__main__":
    tyro.cli(main)
