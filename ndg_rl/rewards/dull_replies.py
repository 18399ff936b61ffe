"""The dull replies, such as "I don't know", which terminate a chit-chat dialogue."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ndg_rl.errors import InputError
from ndg_rl.models.model import Model
from ndg_rl.models.tokenizer import compute_lengths
from ndg_rl.words import words


class DullReplies:
    """The set of dull replies, which end a dialogue. `texts` defaults to `model.dull_replies`."""

    def __init__(self, model: Model, texts: Sequence[str] | None = None) -> None:
        self.tokens = model.encode(model.dull_replies if texts is None else texts)
        self.texts = tuple(model.dull_replies if texts is None else texts)
        if not self.texts:
            raise InputError(
                "The list of dull replies is empty; expected at least one text in `dull_replies`."
            )
        self.lengths = compute_lengths(self.tokens)
        self._normalized_replies = {(), *map(_remove_apostrophes, self.texts)}
        self._model = model

    @functools.cached_property
    def log_prob(self) -> float:
        """The log of the total probability of `texts` under the unconditional language model."""
        log_probs = self._model.network.decoder.compute_log_probs(
            self._model.network.get_language_model_condition(), self.tokens, np.zeros_like(self.lengths)
        )
        return float(log_probs.sum(1).logsumexp(0))

    def __contains__(self, text: Any) -> bool:
        """Return whether `text` has no words, or the same words as a dull reply, ignoring apostrophes."""
        return _remove_apostrophes(text) in self._normalized_replies


def _remove_apostrophes(text: str) -> tuple[str, ...]:
    """Return the words of `text` without their apostrophes."""
    return tuple(stripped_word for word in words(text) if (stripped_word := word.replace("'", "")))
