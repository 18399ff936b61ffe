"""Validation of actions, given as token id rows or as texts, and their conversion to utterances."""

from typing import Any

import numpy as np
import torch

from ndg_rl.decoding.utterances import Utterances
from ndg_rl.errors import InputError
from ndg_rl.models.model import Model
from ndg_rl.models.tokenizer import END_TOKEN_ID, compute_token_mask


def parse_actions(model: Model, actions: Any, batch_shape: tuple[int, ...]) -> Utterances:
    """Validate `actions` against `batch_shape`, and convert them. Tokens after the first end token are ignored."""
    config = model.config
    is_sequence = isinstance(actions, list | tuple) or (isinstance(actions, np.ndarray) and actions.ndim == 1)
    if isinstance(actions, str) or (
        is_sequence and len(actions) and all(isinstance(action, str) for action in actions)
    ):
        if ((len(actions),) if is_sequence else ()) != batch_shape:
            expected_description = f"a list of {batch_shape[0]} texts" if batch_shape else "one text"
            raise InputError(f"This env takes {expected_description} per step; got {actions!r:.80}.")
        return Utterances.from_texts(model, actions if is_sequence else [actions])
    expected_shape = (*batch_shape, config.max_tokens)
    try:
        tokens = np.asarray(actions.cpu() if isinstance(actions, torch.Tensor) else actions)
    except ValueError as error:
        raise InputError(
            f"Actions must have shape {expected_shape}; got a ragged sequence. Pad the rows with {END_TOKEN_ID}."
        ) from error
    if tokens.shape != expected_shape:
        frame_stack_hint = (
            " An agent returns one action per observation, so stacked frames add an axis: "
            "remove the frame-stacking wrapper."
        )
        raise InputError(
            f"Actions must have shape {expected_shape}, not {tokens.shape}."
            + frame_stack_hint * (tokens.ndim == len(batch_shape) + 2)
        )
    if tokens.dtype.kind not in "iu":
        raise InputError(f"Actions must be integer token ids; got dtype {tokens.dtype}.")
    if tokens.min() < 0 or tokens.max() >= config.vocab_size:
        invalid_id = tokens.min() if tokens.min() < 0 else tokens.max()
        raise InputError(
            f"An action contains the token id {invalid_id}, outside the range 0 to {config.vocab_size - 1}."
        )
    tokens = tokens.reshape(-1, config.max_tokens).astype(np.int64)
    return Utterances.from_tokens(model, tokens * compute_token_mask(tokens))
