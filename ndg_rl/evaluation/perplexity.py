"""Per-word perplexity of the replies in dialogues, with controls that shuffle the speakers or the context."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ndg_rl.corpus import Dialogue
from ndg_rl.errors import InputError
from ndg_rl.evaluation.metrics.intervals import Estimate, estimate_ratio
from ndg_rl.kernels.packing import Indices
from ndg_rl.models.decoder import Decoder
from ndg_rl.models.encoder import Context
from ndg_rl.models.model import Model
from ndg_rl.models.speakers import infer_addressees
from ndg_rl.models.tokenizer import pad_rows
from ndg_rl.pretraining.dataset import count_scored_words

_TURN_BATCH_SIZE = 1024

TokenLists = list[list[int]]
_EMPTY_FIRST_TURN: TokenLists = [[]]


class DialogueLosses(NamedTuple):
    losses: NDArray[np.float64]
    """`[D]`: each dialogue's negative log-likelihood, in nats."""
    word_counts: NDArray[np.int64]
    """`[D]`: the number of scored words in each dialogue. The end of a turn counts as one word."""

    def perplexity(self, seed: int = 0) -> Estimate:
        """Return the per-word perplexity, bootstrapped over dialogues."""
        return estimate_ratio(self.losses, self.word_counts, seed).map(np.exp)


def dialogue_losses(
    model: Model,
    dialogues: Iterable[Dialogue],
    decoder: Decoder | None = None,
    *,
    shuffle_speakers: bool = False,
    shuffle_context: bool = False,
    seed: int = 0,
    briefs: Sequence[Sequence[str]] | None = None,
) -> DialogueLosses:
    """Score every turn but the first of each of `dialogues`, under `decoder` or by default `model`'s decoder.

    Speakers unknown to `model` map to "anyone". With `shuffle_speakers`, each reply gets the speaker and addressee
    of a random reply. With `shuffle_context`, the turns before the message that it answers come from other
    dialogues. In a task, `briefs` has the speaker's brief for every turn of every dialogue.
    """
    dialogue_list, generator = list(dialogues), np.random.default_rng(seed % 2**64)
    encoded_dialogues = [
        model.encode_untruncated([text for _, text in dialogue]) for dialogue in dialogue_list
    ]
    reply_token_ids = [token_ids for dialogue in encoded_dialogues for token_ids in dialogue[1:]]
    if not reply_token_ids:
        raise InputError("`dialogues` has no replies; perplexity needs a dialogue of at least two turns.")
    speaker_ids = _get_speaker_ids(model, dialogue_list)
    speaker_ids = generator.permutation(speaker_ids) if shuffle_speakers else speaker_ids
    shuffled_contexts = _shuffle_contexts(encoded_dialogues, generator) if shuffle_context else None
    network, max_tokens = model.network, model.config.max_tokens
    decoder = decoder or network.decoder
    reply_briefs = [brief for dialogue_briefs in briefs or () for brief in dialogue_briefs[1:]]
    batch_losses, start = [], 0
    with torch.inference_mode():
        for context in _encode_contexts(model, encoded_dialogues, shuffled_contexts):
            row_slice = slice(start, start := start + len(context.tokens))
            brief_vectors = model.encode_briefs(reply_briefs[row_slice]) if reply_briefs else None
            observation = network.build_observation(context, speaker_ids[row_slice], brief_vectors)
            condition = network.build_forward_condition(observation, decoder)
            batch_losses.append(
                -decoder.compute_log_probs(condition, pad_rows(reply_token_ids[row_slice], max_tokens)).sum(1)
            )
    dialogue_indices = np.repeat(
        np.arange(len(dialogue_list)), [len(dialogue[1:]) for dialogue in dialogue_list]
    )
    word_counts = [
        count_scored_words(model.tokenizer, token_ids, max_tokens) for token_ids in reply_token_ids
    ]
    return DialogueLosses(
        np.bincount(dialogue_indices, torch.cat(batch_losses).cpu().numpy(), len(dialogue_list)).astype(
            np.float64
        ),
        np.bincount(dialogue_indices, word_counts, len(dialogue_list)).astype(np.int64),
    )


def _get_speaker_ids(model: Model, dialogues: Sequence[Dialogue]) -> Indices:
    """Return `[R, 2]`: the IDs of the speaker and the addressee of each reply in `dialogues`."""
    ids_by_name: dict[str | None, int] = {name: index for index, name in enumerate(model.speakers)}
    pairs = []
    for dialogue in dialogues:
        names = [speaker for speaker, _ in dialogue]
        pairs += list(zip(names, infer_addressees(names), strict=True))[1:]
    return np.array([[ids_by_name.get(name, 0) for name in pair] for pair in pairs])


def _shuffle_contexts(dialogues: list[TokenLists], generator: np.random.Generator) -> list[TokenLists]:
    """Replace each of `dialogues` with as many turns from the dialogues that follow it in a random cyclic order."""
    order = generator.permutation([index for index, dialogue in enumerate(dialogues) if dialogue]).tolist()
    if len(order) < 2:
        raise InputError(
            f"`shuffle_context` needs at least two dialogues that are non-empty; got {len(order)}."
        )
    contexts = list(dialogues)
    for position, index in enumerate(order):
        source_indices = (
            order[(position + offset) % len(order)] for offset in itertools.cycle(range(1, len(order)))
        )
        turns = itertools.chain.from_iterable(map(dialogues.__getitem__, source_indices))
        contexts[index] = list(itertools.islice(turns, len(dialogues[index])))
    return contexts


def _encode_contexts(
    model: Model, dialogues: list[TokenLists], shuffled_contexts: list[TokenLists] | None
) -> Iterator[Context]:
    """Yield the context of each reply in `dialogues`, in batches of bounded size. Each dialogue is encoded once."""
    encoder, max_tokens = model.network.encoder, model.config.max_tokens
    dialogue_indices = np.flatnonzero([len(dialogue) > 1 for dialogue in dialogues])
    lengths = np.array([len(dialogues[index]) for index in dialogue_indices])
    boundaries = np.flatnonzero(np.diff(np.cumsum(lengths) // _TURN_BATCH_SIZE)) + 1
    for batch_indices, turn_counts in zip(
        np.split(dialogue_indices, boundaries), np.split(lengths, boundaries), strict=True
    ):
        original_tokens, context_tokens = (
            pad_rows(
                [turn for index in batch_indices for turn in _EMPTY_FIRST_TURN + source[index][:-1]],
                max_tokens,
            )
            for source in (dialogues, shuffled_contexts or dialogues)
        )
        message_indices = np.delete(np.arange(len(original_tokens)), np.cumsum(turn_counts) - turn_counts)
        last_indices = message_indices if shuffled_contexts is None else message_indices - 1
        contexts = encoder.encode_dialogues(context_tokens, turn_counts, last_indices)
        for row_indices in np.array_split(
            np.arange(len(message_indices)), max(len(message_indices) // _TURN_BATCH_SIZE, 1)
        ):
            context = contexts.select_rows(row_indices)
            if shuffled_contexts is not None:
                context = encoder.extend_context(context, original_tokens[message_indices[row_indices]])
            yield context
