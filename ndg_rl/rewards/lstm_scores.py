"""The frozen LSTM's per-token log-probabilities that `Turns` provides, computed together in one decoder pass."""

from collections.abc import Set
from typing import TYPE_CHECKING

import numpy as np
import torch

from ndg_rl.kernels.packing import Indices
from ndg_rl.models.decoder import Condition
from ndg_rl.models.network import Observation
from ndg_rl.models.tokenizer import Tokens

if TYPE_CHECKING:
    from ndg_rl.rewards.turns import FloatArray, Turns

SCORE_NAMES = ("forward", "language_model", "backward", "message_language_model", "dull")
_CPU_BATCH_SIZE = 256


@torch.inference_mode()
def compute_lstm_scores(turns: Turns, names: Set[str]) -> dict[str, FloatArray]:
    """Return the scores in `names`, a subset of `SCORE_NAMES`. The properties of `Turns` define them."""
    chunk_count = -(-len(turns) // _CPU_BATCH_SIZE) if turns.model.device.type == "cpu" else 1
    chunks = [
        _compute_chunk(turns, names, rows) for rows in np.array_split(np.arange(len(turns)), chunk_count)
    ]
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in names}


def _compute_chunk(turns: Turns, names: Set[str], rows: Indices) -> dict[str, FloatArray]:
    network, row_count = turns.model.network, len(rows)
    replies, messages, row_indices = turns.tokens[rows], turns.message_tokens[rows], np.arange(row_count)
    # Each request is a batch of token rows, and the index of each row's condition.
    requests: dict[str, tuple[Tokens, Indices]] = {}
    observations, conditions = [], []
    if "forward" in names:
        requests["forward"] = replies, row_indices
        observations.append(turns.build_observation(rows))
    if "dull" in names:
        dull_tokens = turns.dull_replies.tokens
        requests["dull"] = (
            np.tile(dull_tokens, (row_count, 1)),
            np.repeat(row_indices + row_count * len(observations), len(dull_tokens)),
        )
        observations.append(turns.build_observation(rows, is_addressee=True))
    if observations:
        conditions.append(network.build_forward_condition(Observation.concatenate(observations)))
    language_model_index = row_count * len(observations)
    conditions.append(network.get_language_model_condition())
    for name, tokens in (("language_model", replies), ("message_language_model", messages)):
        if name in names:
            requests[name] = tokens, np.full(row_count, language_model_index)
    if "backward" in names:
        requests["backward"] = messages, language_model_index + 1 + row_indices
        conditions.append(network.build_backward_condition(turns.context_after.vectors[rows, -1]))
    tokens, condition_indices = map(np.concatenate, zip(*requests.values(), strict=True))
    decoder, condition = turns.model.get_fast_decoder(), Condition.concatenate(conditions)
    log_probs = decoder.compute_log_probs(condition, tokens, condition_indices).cpu().numpy()
    split_offsets = np.cumsum([len(request[0]) for request in requests.values()])[:-1]
    scores = dict(zip(requests, np.split(log_probs, split_offsets), strict=True))
    if "dull" in scores:
        scores["dull"] = scores["dull"].reshape(row_count, -1, log_probs.shape[1])
    return scores
