"""Pretrained English models that score replies."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ndg_rl.errors import InputError
from ndg_rl.kernels.precision import resolve_device, resolve_precision
from ndg_rl.models.language_model import LanguageModel
from ndg_rl.models.reward_model import load_reward_model
from ndg_rl.models.text_encoder import TextEncoder
from ndg_rl.terminal import log_message

FLUENCY_MODEL = "distilbert/distilgpt2"
RELEVANCE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"

_MAX_TOKENS = 256


class SenseJudge:
    """Computes the reward model's probability that a reply is sensible, which is also a factor of `default`."""

    def __init__(self, device: str = "auto") -> None:
        torch_device = resolve_device(device)
        self.reward_model = load_reward_model(torch_device, resolve_precision("auto", torch_device))

    def __call__(self, histories: Sequence[Sequence[str]], replies: Sequence[str]) -> NDArray[np.float64]:
        return self.reward_model.rate_replies(histories, replies).sensible


class TokenLosses(NamedTuple):
    """Per-text losses. The fluency loss of a set of texts is `losses.sum() / token_counts.sum()`."""

    losses: NDArray[np.float64]
    """`[N]`: each text's negative log-likelihood, in nats."""
    token_counts: NDArray[np.int64]
    """`[N]`: each text's length under the judge's tokenizer."""


class FluencyJudge:
    """Computes each text's loss under a causal language model, conditioned only on the BOS token."""

    def __init__(self, name: str = FLUENCY_MODEL, device: str = "auto", precision: str = "fp32") -> None:
        self.language_model = LanguageModel(name, resolve_device(device), precision)

    @torch.inference_mode()
    def __call__(self, texts: Sequence[str]) -> TokenLosses:
        if not len(texts):
            raise InputError("`texts` is empty; expected at least 1 text to score.")
        model = self.language_model
        max_length = min(_MAX_TOKENS, model.context_length - 1)
        rows = [row[:max_length] for row in model.encode(texts, split_special_tokens=True)]
        losses, token_counts = np.zeros(len(rows)), np.array([*map(len, rows)])
        if nonempty_rows := [row for row in rows if row]:
            prompts = [[model.tokenizer.bos_token_id]] * len(nonempty_rows)
            log_probs = model.compute_log_probs(prompts, nonempty_rows, token_counts.max())
            losses[token_counts > 0] = -log_probs.sum(1).numpy()
        return TokenLosses(losses, token_counts)


class RelevanceJudge(TextEncoder):
    """Computes the cosine similarity of a reply's embedding to its opener's, minus that to the other openers'."""

    def __init__(self, name: str = RELEVANCE_MODEL, device: str = "auto") -> None:
        super().__init__(name, device)

    def __call__(self, openers: Sequence[str], replies: Sequence[str]) -> NDArray[np.float64]:
        """Return `[N]` scores. The baseline is the mean over all other `openers`, so a constant reply averages 0."""
        if len(openers) != len(replies) or len(openers) < 2:
            raise InputError(
                f"`openers` and `replies` must have equal lengths of at least 2; got {len(openers)} and {len(replies)}."
            )
        opener_embeddings, reply_embeddings = np.split(self.embed([*openers, *replies]), 2)
        leave_one_out_means = (opener_embeddings.sum(0) - opener_embeddings) / (len(opener_embeddings) - 1)
        return (reply_embeddings * (opener_embeddings - leave_one_out_means)).sum(1)


def load_optional_judges[T](loader: Callable[[], T], is_enabled: bool | None, description: str) -> T | None:
    """Return `loader()`, or None if `is_enabled` is False.

    A missing extra or download raises if `is_enabled` is True. If it is None, the error is only logged.
    """
    try:
        return None if is_enabled is False else loader()
    except InputError as error:
        if is_enabled:
            raise
        log_message(f"Continuing without {description}. {error}")
        return None
