"""The inputs of the reward model's recipe: corpora, written dialogues and labelled replies.

A line of a file in labels/ has a "history", some "replies" and their "labels": 0, 1 or 2, under the rubric of
`ndg judge --kind sense`. All are model-labelled. They quote no corpus: a turn from one is stored as
`{"corpus": HASH}`, and is looked up in the training split.
"""

import gzip
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ndg_rl import storage
from ndg_rl.corpus import read_split

LABEL_DIRECTORY = Path(__file__).with_name("labels")
WRITTEN_DIALOGUES = Path(__file__).with_name("written_dialogues.jsonl.gz")
WRITTEN_REPLIES = Path(__file__).with_name("written_replies.jsonl.gz")
MAX_WORDS = 36

Example = tuple[Sequence[str], str]
"""A history, and a reply to it."""


def read_records(path: Path) -> list:
    with gzip.open(path, "rt", encoding="utf-8") as file:
        return [*map(json.loads, file)]


def write_records(path: Path, records: Iterable) -> None:
    text = "".join(f"{json.dumps(record)}\n" for record in records)
    with storage.write_atomically(path) as partial_path:
        partial_path.write_bytes(gzip.compress(text.encode(), compresslevel=6, mtime=0))


def read_corpus_dialogues(data_directory: Path) -> list[list[str]]:
    """Return the training dialogues of the bundled model's corpora, and of Topical-Chat."""
    return [
        [turn.text for turn in dialogue]
        for directory in (data_directory, data_directory / "topical_chat")
        for dialogue in read_split(directory, "train")
    ]


class LabelledItem(NamedTuple):
    history: Sequence[str]
    replies: Sequence[str]
    labels: Sequence[int]


def resolve_items(paths: Iterable[Path], corpus: Iterable[Sequence[str]]) -> dict[str, list[LabelledItem]]:
    """Return the items of each file by its name, without the turns that `corpus` lacks."""
    texts_by_hash = {storage.compute_fingerprint(text): text for dialogue in corpus for text in dialogue}
    items: dict[str, list[LabelledItem]] = {}
    for path in paths:
        for record in read_records(path):
            history, replies = (
                [turn if isinstance(turn, str) else texts_by_hash.get(turn["corpus"]) for turn in record[key]]
                for key in ("history", "replies")
            )
            pairs = [pair for pair in zip(replies, record["labels"], strict=True) if pair[0] is not None]
            if pairs and None not in history:
                items.setdefault(path.name, []).append(LabelledItem(history, *zip(*pairs, strict=True)))
    return items


def read_labelled_items(corpus: Iterable[Sequence[str]]) -> dict[str, list[LabelledItem]]:
    """Return the items of each round of labels, oldest first."""
    return resolve_items(sorted(LABEL_DIRECTORY.glob("*.jsonl.gz")), corpus)


def read_written_dialogues(corpus: Iterable[Sequence[str]]) -> list[list[str]]:
    """Return the dialogues that were written for this project, and each written reply after its history."""
    (items,) = resolve_items([WRITTEN_REPLIES], corpus).values()
    return read_records(WRITTEN_DIALOGUES) + [
        [*item.history, reply] for item in items for reply in item.replies
    ]


def iterate_examples(dialogues: Iterable[Sequence[str]]) -> Iterator[Example]:
    """Yield each reply with its history, unless the reply or its message has over `MAX_WORDS` words."""
    for dialogue in dialogues:
        for index in range(1, len(dialogue)):
            if max(dialogue[index - 1].count(" "), dialogue[index].count(" ")) < MAX_WORDS:
                yield dialogue[max(index - 2, 0) : index], dialogue[index]
