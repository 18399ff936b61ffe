"""Frequency scores of an update's replies, counted over all ranks."""

import numpy as np
from numpy.typing import NDArray
from torch import distributed

from ndg_rl.agents.estimators import compute_ngram_frequency_scores, compute_reply_frequency_scores
from ndg_rl.jobs.ranks import Ranks
from ndg_rl.models.model import Model
from ndg_rl.models.tokenizer import Tokens


def compute_frequency_scores(
    model: Model, tokens: Tokens, state_ids: NDArray[np.int64], ranks: Ranks | None
) -> NDArray[np.float64]:
    """Return the `[N]` scores of this rank's `[N, T]` replies, as one process with the joint batch computes them.

    `state_ids` identifies each reply's state within this rank. With several ranks, this is a collective call.
    """
    shards, rank = [(tokens, state_ids)], 0
    if ranks is not None and ranks.world_size > 1:
        shards, rank = shards * ranks.world_size, ranks.rank
        distributed.all_gather_object(shards, (tokens, state_ids))
    all_tokens = np.concatenate([shard_tokens for shard_tokens, _ in shards])
    all_state_ids = np.concatenate([ids * len(shards) + index for index, (_, ids) in enumerate(shards)])
    ngram_scores = compute_ngram_frequency_scores(all_tokens, all_state_ids)
    scores = ngram_scores + compute_reply_frequency_scores(model.decode(all_tokens), all_state_ids)
    offset = sum(len(shard_tokens) for shard_tokens, _ in shards[:rank])
    return scores[offset : offset + len(tokens)]
