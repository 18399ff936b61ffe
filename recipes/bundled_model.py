"""Prepare the data of the bundled model, train it on the corpora, and install it. See docs/model_card.md."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import tyro

from ndg_rl.corpus import SPLITS, Dialogue, PrepareSettings, Turn, dialogue_to_json, prepare, read_split
from ndg_rl.models.config import GENERIC_SPEAKER, ModelConfig, PretrainSettings
from ndg_rl.models.model import BUNDLED_DIRECTORY, load_model
from ndg_rl.tasks.supervised import pretrain
from recipes import more_chat

CONFIG = ModelConfig(persona="speaker")
BASE_SETTINGS = PretrainSettings(
    batch_tokens=8192,
    shortlist=CONFIG.vocab_size,
    dropout=0.1,
    weight_decay=0.05,
    validate_every=400,
    patience=5,
)
STAGES = (
    replace(BASE_SETTINGS, learning_rate=6e-3, steps=3600),
    replace(BASE_SETTINGS, learning_rate=2e-3, steps=1600, seed=1),
    replace(BASE_SETTINGS, learning_rate=5e-4, seed=2, validate_every=200, patience=2),
    PretrainSettings(
        batch_tokens=8192,
        learning_rate=4e-3,
        decay_steps=10_500,
        dropout=0.1,
        backward_share=0.2,
        blank_share=0.08,
        casual_share=0.1,
        validate_every=250,
    ),
)
PLACEHOLDER_PATTERN = re.compile(
    r"__|\[|\buser ?[12]\b|[(<][^)>]*\b(?:name|insert|location)\b", re.IGNORECASE
)
DULL_REPLIES = (
    "I don't know.",
    "I have no idea.",
    "I don't know what you are talking about.",
    "I'm not sure.",
    "I know.",
    "I agree.",
    "Me too.",
    "Yeah.",
)


def remove_placeholders(dialogues: Iterable[Dialogue]) -> Iterator[list[Turn]]:
    """Cut each dialogue at the turns that match `PLACEHOLDER_PATTERN`, and yield the segments of 2 turns or more."""
    for dialogue in dialogues:
        for has_placeholder, turns in itertools.groupby(
            dialogue, lambda turn: bool(PLACEHOLDER_PATTERN.search(turn.text))
        ):
            if not has_placeholder and len(segment := [*turns]) > 1:
                yield segment


def prepare_data(self_dialogue_source: Path, more_chat_source: Path, output_directory: Path, /) -> None:
    """Scrub and split each corpus into a subdirectory of `output_directory`, and merge the splits into it.

    Chit-Chat's senders are numbered in descending order of turn count. All other speakers become "anyone".
    """
    corpus_directories = [output_directory / name for name in ("self_dialogue", "chitchat", "more_chat")]
    self_dialogue_directory, chitchat_directory, more_chat_directory = corpus_directories
    prepare(self_dialogue_source, self_dialogue_directory, PrepareSettings(scrub=True))
    prepare("chitchat", chitchat_directory, PrepareSettings(scrub=True))
    spellings = more_chat.find_common_spellings(
        turn.text for dialogue in read_split(self_dialogue_directory, "train") for turn in dialogue
    )
    prepare(
        more_chat.read_dialogues(more_chat_source, spellings),
        more_chat_directory,
        PrepareSettings(scrub=True),
    )
    turn_counts = Counter(
        turn.speaker for dialogue in read_split(chitchat_directory, "train") for turn in dialogue
    )
    speaker_ids = {sender: str(index) for index, (sender, _) in enumerate(turn_counts.most_common(), start=1)}
    for split in SPLITS:
        with (output_directory / f"{split}.jsonl").open("x", encoding="utf-8") as file:
            merged_dialogues = itertools.chain(
                *(read_split(directory, split) for directory in corpus_directories)
            )
            for dialogue in remove_placeholders(merged_dialogues):
                relabeled_turns = [
                    Turn(speaker_ids.get(speaker, GENERIC_SPEAKER), text) for speaker, text in dialogue
                ]
                print(json.dumps(dialogue_to_json(relabeled_turns)), file=file)


def train_stages(data_directory: Path, output_directory: Path, /) -> None:
    """Run `STAGES`, initializing each from the previous one. The last restarts at a high, linearly decaying rate."""
    for index, settings in enumerate(STAGES, start=1):
        initial_model = output_directory / f"stage-{index - 1}" if index > 1 else None
        pretrain(
            data_directory,
            output_directory / f"stage-{index}",
            CONFIG,
            settings,
            init=initial_model,
            resume=True,
        )


def install_model(model_directory: Path, /) -> None:
    """Copy the model in `model_directory` into the package in fp16, with `DULL_REPLIES` and the bundled openers."""
    model = load_model(model_directory, device="cpu")
    speakers = model.description.speakers
    model.description = replace(model.description, dull_replies=DULL_REPLIES)
    model.openers = load_model().openers
    model.save(BUNDLED_DIRECTORY / "model", use_fp16=True)
    print(f"Installed a model with {len(speakers) - 1} speakers in {BUNDLED_DIRECTORY / 'model'}.")


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict(
        {"data": prepare_data, "train": train_stages, "install": install_model}
    )
