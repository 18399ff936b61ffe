"""A tokenized split in memory-mapped files, and batches of its dialogues."""

import itertools
import random
import tempfile
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ndg_rl.corpus import Dialogue, scrub_text
from ndg_rl.errors import InputError
from ndg_rl.kernels.packing import Indices
from ndg_rl.models.config import ModelConfig
from ndg_rl.models.model import tokenize_briefs
from ndg_rl.models.speakers import infer_addressees
from ndg_rl.models.tokenizer import END_TOKEN_ID, Tokenizer, Tokens
from ndg_rl.words import words

CHUNK_TURNS = 32
"""A dialogue with more turns is split into chunks. Each chunk includes a few preceding turns as context."""

_MAX_SAMPLE_TEXTS = 300_000
_MAX_SAMPLE_CHARACTERS = 1000
_BUFFER_SIZE = 2**20
_BLOCK_TURNS = 2**16
_MAX_DULL_REPLIES, _MAX_DULL_REPLY_WORDS, _MIN_DULL_REPLY_DIALOGUES = 8, 10, 5


def count_scored_words(tokenizer: Tokenizer, token_ids: Sequence[int], max_tokens: int) -> int:
    """Return the denominator of per-word perplexity for `token_ids`.

    It is the number of words in the first `max_tokens` tokens, plus 1 if the end token also fits.
    """
    return len(words(tokenizer.decode(token_ids[:max_tokens]))) + (len(token_ids) < max_tokens)


class CorpusSummary(NamedTuple):
    texts: list[str]
    """A uniform sample of the turns, for training the tokenizer."""
    speaker_turn_counts: Counter[str]
    dull_replies: tuple[str, ...]


def summarize_corpus(dialogues: Iterable[Dialogue], count_speakers: bool) -> CorpusSummary:
    """Summarize `dialogues` in one pass, with reservoir sampling. Count turns by speaker if `count_speakers`."""
    texts: list[str] = []
    speaker_turn_counts: Counter[str] = Counter()
    draw_uniform = random.Random(0).random
    locations: list[tuple[int, int]] = []
    indexed_turns = (
        (dialogue_index, turn_index, turn)
        for dialogue_index, dialogue in enumerate(dialogues)
        for turn_index, turn in enumerate(dialogue)
    )
    for stream_index, (dialogue_index, turn_index, turn) in enumerate(indexed_turns):
        if count_speakers:
            speaker_turn_counts[turn.speaker] += 1
        sample_index = (
            stream_index if stream_index < _MAX_SAMPLE_TEXTS else int(draw_uniform() * (stream_index + 1))
        )
        if sample_index < _MAX_SAMPLE_TEXTS:
            texts[sample_index : sample_index + 1] = [turn.text[:_MAX_SAMPLE_CHARACTERS]]
            locations[sample_index : sample_index + 1] = [(dialogue_index, turn_index)]
    if not any(texts):
        raise InputError(
            "The training split, train.jsonl, has no text; expected at least one non-empty turn."
        )
    replies = (
        (dialogue_index, text)
        for (dialogue_index, turn_index), text in zip(locations, texts, strict=True)
        if turn_index
    )
    return CorpusSummary(texts, speaker_turn_counts, find_most_common_replies(replies))


def find_most_common_replies(replies: Iterable[tuple[int, str]]) -> tuple[str, ...]:
    """Return the short texts that occur in the most dialogues. `replies` holds (dialogue index, text) pairs.

    The result is stored with the model, so rare texts and texts with contact details are excluded.
    If no text qualifies, the result contains only the empty string.
    """
    dialogue_indices: dict[tuple[str, ...], set[int]] = defaultdict(set)
    original_texts: dict[tuple[str, ...], str] = {}
    for dialogue_index, text in replies:
        if 0 < len(reply_words := words(text)) <= _MAX_DULL_REPLY_WORDS:
            dialogue_indices[reply_words].add(dialogue_index)
            original_texts.setdefault(reply_words, text)
    frequent_keys = [
        key for key, indices in dialogue_indices.items() if len(indices) >= _MIN_DULL_REPLY_DIALOGUES
    ]
    ranked_texts = (
        original_texts[key] for key in sorted(frequent_keys, key=lambda key: -len(dialogue_indices[key]))
    )
    clean_texts = (text for text in ranked_texts if scrub_text(text) == text)
    return tuple(itertools.islice(clean_texts, _MAX_DULL_REPLIES)) or ("",)


class _Column:
    """An append-only integer array in an anonymous temporary file, which is deleted however the process exits."""

    def __init__(self, typecode: str) -> None:
        self.buffer = array(typecode)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def flush(self) -> None:
        self.buffer.tofile(self._file)
        del self.buffer[:]

    def to_memmap(self) -> NDArray[np.integer]:
        self.flush()
        with self._file:
            self._file.flush()
            return np.asarray(np.memmap(self._file, self.buffer.typecode, mode="r"))


class Batch(NamedTuple):
    """`D` dialogue chunks with `R` rows in total, of which `B` are prediction targets."""

    tokens: Tokens
    """`[R, T]`: the concatenated chunks, each starting with an empty utterance."""
    encoder_tokens: Tokens
    """`[R, T]`: the same turns as encoder inputs. Some may be lowercased and stripped of punctuation."""
    row_counts: Indices
    """`[D]`: the number of rows in each chunk."""
    target_rows: Indices
    """`[B]`: the indices of the rows to predict."""
    turn_indices: Indices
    """`[B]`: each target's turn index in the split."""
    speaker_ids: Indices
    """`[B, 2]`: each target's speaker and addressee."""
    has_reply: NDArray[np.bool_]
    """`[B]`: whether the row after each target is its reply."""
    brief_tokens: Tokens | None = None
    """The tokens of the unique briefs in the batch, if the task has briefs."""
    brief_ids: Indices | None = None
    """`[B]`: the index into `brief_tokens` for each target's speaker."""


class TokenizedSplit:
    def __init__(
        self,
        dialogues: Iterable[Dialogue],
        tokenizer: Tokenizer,
        config: ModelConfig,
        speaker_indices: Mapping[str | None, int],
        brief_pairs: Iterable[Sequence[str]] = (),
        target_masks: Iterable[Sequence[bool]] = (),
    ) -> None:
        self.max_tokens = max_tokens = config.max_tokens
        self.truncated_turn_count = 0
        """The number of turns that were longer than `config.max_tokens`."""
        columns = tokens, offsets, speaker_ids, chunks = [_Column(typecode) for typecode in "iqiq"]
        offsets.buffer.append(0)
        turn_count = token_count = 0
        brief_ids, brief_indices = array("i"), dict[str, int]()
        target_flags = array("b")
        for dialogue, brief_pair, target_mask in itertools.zip_longest(dialogues, brief_pairs, target_masks):
            target_flags.extend(target_mask or ())
            brief_ids.extend(
                brief_indices.setdefault(brief_pair[turn_index % 2], len(brief_indices))
                for turn_index in range(len(dialogue) if brief_pair else 0)
            )
            for token_ids in tokenizer.encode_batch([text for _, text in dialogue]):
                self.truncated_turn_count += len(token_ids) > max_tokens
                token_ids = [*token_ids[:max_tokens], END_TOKEN_ID][:max_tokens]
                tokens.buffer.extend(token_ids)
                token_count += len(token_ids)
                offsets.buffer.append(token_count)
            speakers = [speaker for speaker, _ in dialogue]
            for name_pair in zip(speakers, infer_addressees(speakers), strict=True):
                speaker_ids.buffer.extend([speaker_indices.get(name, 0) for name in name_pair])
            for start in range(0, len(dialogue), CHUNK_TURNS):
                context_start = max(start - (config.window or 4), 0)
                stop = min(start + CHUNK_TURNS, len(dialogue))
                if target_mask is None or any(target_mask[start:stop]):
                    chunks.buffer.extend([turn_count + context_start, turn_count + start, turn_count + stop])
            turn_count += len(dialogue)
            if len(tokens.buffer) > _BUFFER_SIZE:
                for column in columns:
                    column.flush()
        if not turn_count:
            raise InputError("A split has no dialogues; train.jsonl and valid.jsonl must both be non-empty.")
        self.tokens, self.offsets = tokens.to_memmap(), offsets.to_memmap()
        self.speaker_ids, self.chunks = (
            speaker_ids.to_memmap().reshape(-1, 2),
            chunks.to_memmap().reshape(-1, 3),
        )
        self.turn_count, self.brief_ids = turn_count, np.array(brief_ids)
        self.target_mask = np.array(target_flags, bool) if target_flags else None
        """Whether each turn is a prediction target, or None if all are."""
        self._target_offsets = (
            self.offsets
            if self.target_mask is None
            else np.append(0, np.cumsum(np.diff(self.offsets) * self.target_mask))
        )
        self.brief_tokens = tokenize_briefs(tokenizer, list(brief_indices)) if brief_indices else None

    def get_rows(self, turn_indices: NDArray[np.integer]) -> Tokens:
        """Return the padded `[R, T]` tokens of the turns at `turn_indices`."""
        token_indices = self.offsets[turn_indices, None] + np.arange(self.max_tokens)
        end_offsets = self.offsets[turn_indices + 1, None]
        tokens = self.tokens[np.minimum(token_indices, end_offsets - 1)]
        return np.where(token_indices < end_offsets, tokens, END_TOKEN_ID).astype(np.int64)

    def count_target_tokens(self, chunk_indices: Indices) -> NDArray[np.integer]:
        """Return the number of target tokens in each chunk at `chunk_indices`."""
        offsets = self._target_offsets
        return offsets[self.chunks[chunk_indices, 2]] - offsets[self.chunks[chunk_indices, 1]]

    def plan_epoch(self, batch_tokens: int, seed: int, min_chunk_count: int = 1) -> list[Indices]:
        """Shuffle chunk indices into batches of about `batch_tokens` tokens and `min_chunk_count` or more chunks."""
        permutation = np.random.default_rng(seed).permutation(len(self.chunks))
        cumulative_counts = np.cumsum(self.count_target_tokens(permutation))
        batch_count = max(round(int(cumulative_counts[-1]) / batch_tokens), 1)
        thresholds = np.arange(1, batch_count) * (cumulative_counts[-1] / batch_count)
        boundaries = [0]
        for boundary in np.searchsorted(cumulative_counts, thresholds).tolist():
            if boundaries[-1] + min_chunk_count <= boundary <= len(permutation) - min_chunk_count:
                boundaries.append(boundary)
        return np.split(permutation, boundaries[1:])

    def build_batch(self, chunk_indices: Indices) -> Batch:
        context_starts, starts, stops = self.chunks[chunk_indices].astype(np.int64).T
        row_counts = stops - context_starts + 1
        row_chunks = np.repeat(np.arange(len(chunk_indices)), row_counts)
        first_rows = np.cumsum(row_counts) - row_counts
        turn_indices = np.arange(row_counts.sum()) - first_rows[row_chunks] + context_starts[row_chunks] - 1
        tokens = (
            self.get_rows(np.maximum(turn_indices, 0)) * (turn_indices >= context_starts[row_chunks])[:, None]
        )
        target_rows = np.flatnonzero(turn_indices >= starts[row_chunks])
        if self.target_mask is not None:
            target_rows = target_rows[self.target_mask[turn_indices[target_rows]]]
        turn_indices, row_chunks = turn_indices[target_rows], row_chunks[target_rows]
        speaker_ids = self.speaker_ids[turn_indices].astype(np.int64)
        has_reply = turn_indices + 1 < stops[row_chunks]
        batch = Batch(tokens, tokens, row_counts, target_rows, turn_indices, speaker_ids, has_reply)
        if self.brief_tokens is None:
            return batch
        unique_ids, inverse_indices = np.unique(self.brief_ids[turn_indices], return_inverse=True)
        return batch._replace(brief_tokens=self.brief_tokens[unique_ids], brief_ids=inverse_indices)


def compute_token_statistics(
    split: TokenizedSplit, vocab_size: int
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return each token's unigram log-probability and inverse document frequency in `split`, add-one smoothed."""
    token_counts, document_counts = np.ones(vocab_size), np.ones(vocab_size)
    for start in range(0, len(split.tokens), _BUFFER_SIZE):
        token_counts += np.bincount(split.tokens[start : start + _BUFFER_SIZE], minlength=vocab_size)
    for start in range(0, split.turn_count, _BLOCK_TURNS):
        rows = split.get_rows(np.arange(start, min(start + _BLOCK_TURNS, split.turn_count)))
        rows.sort(axis=1)
        document_counts += np.bincount(rows[np.diff(rows, axis=1, prepend=-1) != 0], minlength=vocab_size)
    return np.log(token_counts / token_counts.sum()), np.log((split.turn_count + 1) / document_counts)
