"""Export a data directory in the peers' input formats. This module runs in ndg_rl's environment.

A token is written as its decimal id, which neither peer can split or normalise. The peers therefore train on
exactly the same tokens as ndg_rl.
"""

import json
import os
import random
from pathlib import Path
from typing import NamedTuple

from ndg_rl.corpus import Dialogue, read_split, sample_items
from ndg_rl.models.config import ModelConfig
from ndg_rl.models.tokenizer import END_TOKEN_ID, Tokenizer
from ndg_rl.pretraining.dataset import count_scored_words

CONTEXT_TURN_COUNT = 2
VALIDATION_DIALOGUE_COUNT = 150
"""The validation set is small, so that every trainer can validate frequently."""


class ExportMetadata(NamedTuple):
    """The contents of `export.json`."""

    max_tokens: int
    valid_words: int
    """The denominator of per-word perplexity: the word count of all validation turns but each dialogue's first."""
    valid_tokens: int
    """The target token count of those turns. A peer that scores a different count exits with an error."""
    messages: list[str]
    """The validation turns that have a reply, in order. The peers' `decode` command cycles through them."""


def sample_validation_dialogues(data_directory: str | os.PathLike[str]) -> list[Dialogue]:
    return sample_items(read_split(data_directory, "valid"), VALIDATION_DIALOGUE_COUNT)


def export_dataset(
    data_directory: str | os.PathLike[str],
    tokenizer: Tokenizer,
    output_directory: str | os.PathLike[str],
    max_tokens: int = ModelConfig.max_tokens,
) -> ExportMetadata:
    """Write the pairs, the vocabulary and the SentencePiece model into `output_directory`.

    A source is the two previous turns, each with its end token if that fits in `max_tokens`. A target is the
    reply without the end token, because the peers append their own.
    """
    directory = Path(output_directory)
    directory.mkdir(parents=True, exist_ok=True)
    validation_dialogues = sample_validation_dialogues(data_directory)
    for split in ("train", "valid"):
        pairs = []
        for dialogue in validation_dialogues if split == "valid" else read_split(data_directory, split):
            turns = [tokenizer.encode(text)[:max_tokens] for _, text in dialogue]
            terminated_turns = [
                _format_token_ids([*token_ids, END_TOKEN_ID][:max_tokens]) for token_ids in turns
            ]
            for turn_index in range(1, len(turns)):
                pairs.append(
                    (
                        " ".join(terminated_turns[max(turn_index - CONTEXT_TURN_COUNT, 0) : turn_index]),
                        _format_token_ids(turns[turn_index]),
                    )
                )
        # Both peers read the files sequentially, without shuffling.
        random.Random(0).shuffle(pairs)
        (directory / f"{split}.src").write_text("".join(f"{source}\n" for source, _ in pairs))
        (directory / f"{split}.tgt").write_text("".join(f"{target}\n" for _, target in pairs))
        (directory / f"parlai_{split}.txt").write_text(
            "".join(f"text:{source}\tlabels:{target}\tepisode_done:True\n" for source, target in pairs)
        )
    (directory / "vocab.txt").write_text("".join(f"{index}\t1\n" for index in range(len(tokenizer))))
    (directory / "sentencepiece.model").write_bytes(tokenizer.proto)

    replies = [tokenizer.encode(text) for dialogue in validation_dialogues for _, text in dialogue[1:]]
    metadata = ExportMetadata(
        max_tokens,
        valid_words=sum(count_scored_words(tokenizer, token_ids, max_tokens) for token_ids in replies),
        valid_tokens=sum(min(len(token_ids) + 1, max_tokens) for token_ids in replies),
        messages=[text for dialogue in validation_dialogues for _, text in dialogue[:-1]],
    )
    (directory / "export.json").write_text(json.dumps(metadata._asdict()))
    return metadata


def _format_token_ids(token_ids: list[int]) -> str:
    return " ".join(map(str, token_ids))
