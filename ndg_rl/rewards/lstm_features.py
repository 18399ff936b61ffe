"""Features of replies under the frozen LSTM, for MMI coherence and for rewards that are fitted to preferences."""

import numpy as np
import torch
from torch import Tensor

from ndg_rl.models.tokenizer import END_TOKEN_ID
from ndg_rl.rewards.turns import FloatArray, Turns

_REQUIRED_SCORES = ("forward", "language_model", "backward", "message_language_model")


def compute_backward_pmi(turns: Turns) -> FloatArray:
    """Return log p(q | a) − log p(q) per token of the message q, as `[B, T]`. Rows with an empty history are 0."""
    return (turns.backward - turns.message_language_model) * (turns.depths > 0)[:, None]


def compute_lstm_features(turns: Turns) -> tuple[Tensor, Tensor]:
    """Return the features of `turns`: `[B, F]` scalar features and `[B, 4, H]` encoder states.

    Each scalar feature is divided by its approximate standard deviation.
    """
    turns.compute_scores(_REQUIRED_SCORES)
    log_probs, backward_pmi = turns.forward, compute_backward_pmi(turns)
    forward_pmi = log_probs - turns.language_model
    token_idf = turns.model.network.rarity.cpu().numpy()[turns.tokens] * (turns.tokens != END_TOKEN_ID)
    is_in_message = (turns.tokens[:, :, None] == turns.message_tokens[:, None, :]).any(2)
    scores = [
        *(log_probs.sum(1) / 10, log_probs.sum(1) / turns.lengths, log_probs.min(1) / 3, log_probs[:, 0] / 3),
        *(forward_pmi.sum(1) / 5, forward_pmi.min(1), forward_pmi.max(1) / 2, forward_pmi[:, 0]),
        *(backward_pmi.sum(1) / 5, backward_pmi.max(1) / 3),
        *((token_idf * is_in_message).max(1) / 5, (token_idf * ~is_in_message).max(1) / 5),
        *(turns.lengths / 8, turns.overlaps * 2, turns.depths > 1),
    ]
    states = [
        state
        for context in (turns.context_before, turns.context_after)
        for state in (context.vectors[:, -1], context.summary)
    ]
    score_features = torch.tensor(np.stack(scores, axis=1), dtype=torch.float32, device=turns.model.device)
    return score_features, torch.stack(states, dim=1).float()
