"""Readers for the original files of four small chat corpora, used by recipes/bundled_model.py.

The directory contains PersonaChat's `En_persona_*.json` (as in XPersona), `Synthetic-Persona-Chat_*.csv`,
PersuasionForGood's `full_dialog.csv` and CaSiNo's `casino_*.json`. docs/model_card.md credits them.
"""

import csv
import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

_WORD_PATTERN = re.compile(r"[A-Za-z]+")
_MID_SENTENCE_WORD_PATTERN = re.compile(r"(?<=[a-z,] )[A-Za-z]+")
_SENTENCE_START_PATTERN = re.compile(r"(?:^|(?<=[.!?] ))[a-z]")
_CASINO_MOVES = ("Submit-Deal", "Accept-Deal", "Reject-Deal", "Walk-Away")


def find_common_spellings(texts: Iterable[str]) -> dict[str, str]:
    """Map each lowercased word in `texts` to its most frequent mid-sentence spelling: "texas" to "Texas"."""
    spelling_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for text in texts:
        for word in _MID_SENTENCE_WORD_PATTERN.findall(text):
            spelling_counts[word.lower()][word] += 1
    return {word: counts.most_common(1)[0][0] for word, counts in spelling_counts.items()}


def detokenize_text(text: str, spellings: dict[str, str]) -> str:
    """Restore the capitalization and punctuation spacing of the tokenized, lowercased `text`, using `spellings`."""
    text = re.sub(r" (?=[,.!?;:])", "", text.strip())
    text = _WORD_PATTERN.sub(lambda word: spellings.get(word[0], word[0]), text)
    text = re.sub(r"'[A-Z]+\b", lambda clitic: clitic[0].lower(), text)
    return _SENTENCE_START_PATTERN.sub(lambda letter: letter[0].upper(), text) + "." * text[-1:].isalnum()


def _read_records(directory: Path, pattern: str) -> Iterator[dict]:
    paths = sorted(directory.glob(pattern))
    if not paths:
        raise SystemExit(f"{directory} has no file that matches {pattern}; expected at least one.")
    for path in paths:
        with path.open(encoding="utf-8", newline="") as file:
            yield from json.load(file) if path.suffix == ".json" else csv.DictReader(file)


def read_dialogues(directory: Path, spellings: dict[str, str]) -> Iterator[list[str]]:
    """Yield each dialogue of the four corpora in `directory` as a list of turn texts."""
    for record in _read_records(directory, "En_persona_*.json"):
        yield [detokenize_text(text, spellings) for pair in record["dialogue"] for text in pair]
    for record in _read_records(directory, "Synthetic-Persona-Chat_*.csv"):
        turns = re.findall(r"^User [12]: (.*)", record["Best Generated Conversation"], re.MULTILINE)
        # A turn with a placeholder, such as [name], splits the dialogue.
        yield from (
            list(segment)
            for has_placeholder, segment in itertools.groupby(turns, lambda text: "[" in text)
            if not has_placeholder
        )
    for _, rows in itertools.groupby(_read_records(directory, "full_dialog.csv"), lambda row: row["B2"]):
        yield [row["Unit"] for row in rows]
    for record in _read_records(directory, "casino_*.json"):
        yield [turn["text"] for turn in record["chat_logs"] if turn["text"] not in _CASINO_MOVES]
