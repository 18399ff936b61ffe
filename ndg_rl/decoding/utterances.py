"""A batch of turns, as both token ids and texts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ndg_rl.kernels.packing import Indices
from ndg_rl.models.model import Model
from ndg_rl.models.tokenizer import Tokens


class Utterances(NamedTuple):
    tokens: Tokens
    """`[B, T]`: the encoder input, truncated to T tokens."""
    texts: list[str]
    """The untruncated texts."""
    states: NDArray[np.object_] | None = None
    """`[B]`: the task's states after these turns, which a scripted partner sets. None leaves them unchanged."""

    @classmethod
    def from_tokens(cls, model: Model, tokens: Tokens) -> Utterances:
        return cls(tokens, model.decode(tokens))

    @classmethod
    def from_texts(cls, model: Model, texts: Sequence[str]) -> Utterances:
        """Encode `texts`, replacing the lone surrogates and NUL characters that files cannot store."""
        sanitized_texts = [text.encode(errors="replace").decode().replace("\0", "\ufffd") for text in texts]
        return cls(model.encode(sanitized_texts), sanitized_texts)

    def take(self, row_indices: Indices) -> Utterances:
        states = None if self.states is None else self.states[row_indices]
        return Utterances(self.tokens[row_indices], [self.texts[row] for row in row_indices.tolist()], states)
