"""Write the data of the bundled agent, `load_agent("rl")`, and install a run as it. See docs/model_card.md."""

import itertools
import json
import random
import shutil
from pathlib import Path

import tyro

from ndg_rl import storage
from ndg_rl.agents.run import Run
from ndg_rl.corpus import Turn, dialogue_to_json
from ndg_rl.decoding.agent import load_agent
from ndg_rl.jobs.job import LOG_FILE
from ndg_rl.models.config import GENERIC_SPEAKER
from ndg_rl.models.model import BUNDLED_DIRECTORY
from ndg_rl.models.tuned_decoder import save_decoder
from recipes.reward_model.data import (
    read_corpus_dialogues,
    read_labelled_items,
)

MAX_DEMONSTRATION_WORDS = 10


def write_demonstrations(data_directory: Path, output_directory: Path, /) -> None:
    """Write a data directory in which each labelled history has one of its best short replies, if that is sensible."""
    rng, dialogues = random.Random(0), []
    for item in itertools.chain(*read_labelled_items(read_corpus_dialogues(data_directory)).values()):
        candidates = [
            (label, rng.random(), reply)
            for reply, label in zip(item.replies, item.labels, strict=True)
            if label and len(reply.split()) <= MAX_DEMONSTRATION_WORDS
        ]
        if candidates:
            label, _, reply = max(candidates)
            dialogue = dialogue_to_json(Turn(GENERIC_SPEAKER, text) for text in (*item.history, reply))
            # The warm-up starts at the first turn that has rewards, so it does not imitate the history.
            dialogue["turns"][-1]["rewards"] = {"total": label}
            dialogues.append(dialogue)
    output_directory.mkdir(parents=True)
    for split, part in (("train", dialogues[200:]), ("valid", dialogues[:200])):
        lines = (f"{json.dumps(dialogue)}\n" for dialogue in part)
        (output_directory / f"{split}.jsonl").write_text("".join(lines), encoding="utf-8")


def install_agent(run_directory: Path, /) -> None:
    """Copy the best agent of `run_directory` into the package, in fp16."""
    run, agent_directory = Run(run_directory), BUNDLED_DIRECTORY / "agent"
    save_decoder(load_agent(run, model="bundled").decoder, agent_directory, use_fp16=True)
    storage.write_manifest(agent_directory, "run", run.manifest)
    shutil.copyfile(run_directory / LOG_FILE, agent_directory / LOG_FILE)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"demonstrations": write_demonstrations, "install": install_agent})
