"""A subword tokenizer that round-trips any text, and the padded rows that hold utterances."""

import base64
import io
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
import sentencepiece
from numpy.typing import NDArray

from ndg_rl.errors import InputError

Tokens = NDArray[np.int64]
"""`[B, T]` token ids. An utterance consists of the tokens before the first end token of its row."""

END_TOKEN_ID = 0
"""The id of the end token, which is also the padding token and the decoder's first input."""

_SPACE_MARKER = "\u2581"
_UNKNOWN_TOKEN_ID = 1
_CLITICS = ["'s", "'t", "'m", "'d", "'re", "'ve", "'ll"]
_MIN_VOCAB_SIZE = 300
_MIN_TEXTS_PER_THREAD = 64


def compute_token_mask(tokens: Tokens) -> NDArray[np.bool_]:
    """Return a `[B, T]` mask of `tokens` that is true through each row's first end token, or entirely if none."""
    has_ended = np.logical_or.accumulate(tokens == END_TOKEN_ID, axis=-1)
    mask = np.ones_like(has_ended)
    mask[..., 1:] = ~has_ended[..., :-1]
    return mask


def compute_lengths(tokens: Tokens) -> NDArray[np.int64]:
    """Return the `[B]` lengths of the utterances in `tokens`, including the end token."""
    return compute_token_mask(tokens).sum(-1)


def pad_rows(rows: Sequence[Sequence[int]], row_length: int) -> Tokens:
    """Return `rows` as a `[B, width]` array, truncated or padded with `END_TOKEN_ID`."""
    lengths = np.fromiter((min(len(row), row_length) for row in rows), np.int64, len(rows))
    tokens = np.zeros((len(rows), row_length), np.int64)
    tokens[np.arange(row_length) < lengths[:, None]] = list(
        chain.from_iterable(row[:row_length] for row in rows)
    )
    return tokens


class Tokenizer:
    """SentencePiece BPE with byte fallback and no normalisation."""

    def __init__(self, proto: bytes) -> None:
        self.proto = proto
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=proto)
        self.pieces = [
            self._get_piece_bytes(token_id) for token_id in range(self._processor.get_piece_size())
        ]
        self._first_byte_id = self._processor.piece_to_id("<0x00>")

    def _get_piece_bytes(self, token_id: int) -> bytes:
        piece: str = self._processor.id_to_piece(token_id)
        if self._processor.is_byte(token_id):
            return bytes([int(piece[1:-1], 16)])
        return (
            b""
            if token_id in (END_TOKEN_ID, _UNKNOWN_TOKEN_ID)
            else piece.replace(_SPACE_MARKER, " ").encode()
        )

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> Tokenizer:
        """Learn at most `vocab_size` tokens from `texts`."""
        if vocab_size < _MIN_VOCAB_SIZE:
            raise InputError(
                f"vocab_size must be at least {_MIN_VOCAB_SIZE}, which includes 256 byte tokens; got {vocab_size}."
            )
        proto = io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(texts),
                model_writer=proto,
                model_type="bpe",
                vocab_size=vocab_size,
                hard_vocab_limit=False,
                byte_fallback=True,
                normalization_rule_name="identity",
                remove_extra_whitespaces=False,
                user_defined_symbols=_CLITICS,
                eos_id=END_TOKEN_ID,
                unk_id=_UNKNOWN_TOKEN_ID,
                bos_id=-1,
                num_threads=1,
                minloglevel=2,
            )
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"Training a tokenizer with vocab_size {vocab_size} failed. A script with many characters needs "
                f"a larger --vocab-size. ({str(error).rpartition('] ')[2]})"
            ) from error
        return cls(proto.getvalue())

    def __len__(self) -> int:
        return len(self.pieces)

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return Tokenizer, (self.proto,)

    def encode(self, text: str) -> list[int]:
        """Return the token ids of `text`, without an end token. A lone surrogate is replaced by "?"."""
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str], thread_count: int = 1) -> list[list[int]]:
        """Apply `encode` to each of `texts`, on up to `thread_count` threads."""
        # SentencePiece represents spaces as U+2581, so text from a literal U+2581 onward is encoded as byte tokens.
        partitions = [text.encode(errors="replace").partition(_SPACE_MARKER.encode()) for text in texts]
        prefixes = [prefix for prefix, _, _ in partitions]
        thread_count = min(thread_count, len(texts) // _MIN_TEXTS_PER_THREAD)
        rows = (
            self._processor.encode(prefixes, num_threads=thread_count)
            if thread_count > 1
            else map(self._processor.encode, prefixes)
        )
        return [
            token_ids + [self._first_byte_id + byte for byte in marker + suffix] if marker else token_ids
            for token_ids, (_, marker, suffix) in zip(rows, partitions, strict=True)
        ]

    def decode(self, token_ids: Iterable[int]) -> str:
        """Return the text of `token_ids`. Invalid UTF-8 is replaced by U+FFFD."""
        return b"".join(map(self.pieces.__getitem__, token_ids)).decode(errors="replace").removeprefix(" ")

    def decode_rows(self, tokens: Tokens) -> list[str]:
        return [
            self.decode(row[:length])
            for row, length in zip(tokens.tolist(), compute_lengths(tokens), strict=True)
        ]

    def to_json(self) -> dict[str, str]:
        return {"sentencepiece": base64.b64encode(self.proto).decode()}

    @classmethod
    def from_json(cls, fields: dict[str, str]) -> Tokenizer:
        return cls(base64.b64decode(fields["sentencepiece"], validate=True))
