"""One round of labels for the reward model: sample a policy's replies, have them rated, and store the ratings.

A rater gets a sheet, and answers with a line for each item: its number, a space, and one digit for each reply.
"""

import random
import re
from collections.abc import Sequence
from pathlib import Path

import tyro

import ndg_rl
from ndg_rl import storage
from ndg_rl.words import words
from recipes.reward_model.data import (
    LABEL_DIRECTORY,
    MAX_WORDS,
    WRITTEN_DIALOGUES,
    iterate_examples,
    read_corpus_dialogues,
    read_records,
    write_records,
)

INSTRUCTIONS = """\
Each item is a short chat in which A spoke last, and some replies that B might give. Rate each reply on its own:
  0  Confusing, illogical, oddly worded or off topic. If in doubt, 0.
  1  Sensible, but it would fit dozens of messages.
  2  Sensible, and specific to this message.
"""
SHEET_SIZE = 375
DECODINGS = (
    {"decode": "greedy"},
    {"decode": "sample", "temperature": 0.6},
    {"decode": "sample", "temperature": 0.9},
)
TEMPLATES = (
    "What happened with the {}?",
    "I hope the {} is okay.",
    "Do you like the {}?",
    "What kind of {} is it?",
    "That {} sounds really nice.",
    "Oh no, I'm sorry about your {}.",
    "I love {} too!",
    "Tell me more about {}.",
    "How long have you had the {}?",
    "Why do you say {}?",
)


def fill_template(message: str, rng: random.Random) -> str:
    """Return a script's reply, which a reward that only matches words would score highly."""
    keyword = max(words(message), key=lambda word: len(word) + 4 * rng.random(), default="that")
    return rng.choice(TEMPLATES).format(keyword)


def write_sheets(items: Sequence[tuple[Sequence[str], Sequence[str]]], output_directory: Path) -> None:
    """Write `items`, which are histories with their replies, and the sheets that show them."""
    write_records(output_directory / "items.jsonl.gz", items)
    for start in range(0, len(items), SHEET_SIZE):
        lines = [INSTRUCTIONS]
        for number, (history, replies) in enumerate(items[start : start + SHEET_SIZE], start):
            lines += [f"#{number} ({len(replies)} replies)"]
            lines += [f"{'BA'[(len(history) - index) % 2]}: {turn}" for index, turn in enumerate(history)]
            lines += [f"- {reply}" for reply in replies]
        (output_directory / f"sheet-{start // SHEET_SIZE:02}.txt").write_text(
            "\n".join(lines) + "\n", encoding="utf-8"
        )


def draw_histories(data_directory: Path, agent: str, count: int, rng: random.Random) -> list[Sequence[str]]:
    """Return histories: a third from the corpora, a third from the written dialogues, and a third from self-play."""
    histories: list[Sequence[str]] = []
    for dialogues in (read_corpus_dialogues(data_directory), read_records(WRITTEN_DIALOGUES)):
        histories += [history for history, _ in rng.sample([*iterate_examples(dialogues)], count // 6)]
        histories += rng.sample(
            [dialogue[:1] for dialogue in dialogues if dialogue[0].count(" ") < MAX_WORDS], count // 6
        )
    transcripts = ndg_rl.envs.simulate(agent, count // 3, max_turns=3, openers=histories, reward="question")
    return histories + [
        transcript.history[: rng.randint(2, len(transcript.history))][-2:] for transcript in transcripts
    ]


def write_policy_sheets(
    data_directory: Path, output_directory: Path, agents: list[str], /, item_count: int = 3000, seed: int = 0
) -> None:
    """Write sheets with three replies of each agent, and a control."""
    rng = random.Random(seed)
    histories = draw_histories(data_directory, agents[0], item_count, rng)
    columns = [
        ndg_rl.load_agent(agent, seed=seed + index, **decoding).reply(histories)
        for agent in agents
        for index, decoding in enumerate(DECODINGS)
    ]
    # Another history's greedy reply shows the rater the policy's commonest lines in other contexts.
    columns.append(
        [
            fill_template(history[-1], rng) if rng.random() < 0.4 else rng.choice(columns[0])
            for history in histories
        ]
    )
    items = [
        (history, sorted({*replies} - {""})) for history, *replies in zip(histories, *columns, strict=True)
    ]
    write_sheets(rng.sample(items, len(items)), output_directory)


def store_labels(data_directory: Path, sheet_directory: Path, name: str, /) -> None:
    """Read the files ratings-*.txt into labels/NAME.jsonl.gz. A line with a wrong digit count is skipped."""
    corpus_texts = {text for dialogue in read_corpus_dialogues(data_directory) for text in dialogue}
    items, records = read_records(sheet_directory / "items.jsonl.gz"), []

    def conceal_corpus_texts(texts: Sequence[str]) -> list:
        return [
            {"corpus": storage.compute_fingerprint(text)} if text in corpus_texts else text for text in texts
        ]

    for path in sorted(sheet_directory.glob("ratings-*.txt")):
        for number, digits in re.findall(
            r"^#?(\d+) ([012]+) *$", path.read_text(encoding="utf-8"), re.MULTILINE
        ):
            history, replies = map(conceal_corpus_texts, items[int(number)])
            if len(digits) == len(replies):
                records.append({"history": history, "replies": replies, "labels": [*map(int, digits)]})
    write_records(LABEL_DIRECTORY / f"{name}.jsonl.gz", records)
    print(f"Stored {sum(len(record['labels']) for record in records):,} labels of {len(records):,} items.")


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"sample": write_policy_sheets, "store": store_labels})
