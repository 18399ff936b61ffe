"""Text embeddings from a pretrained encoder."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ndg_rl.errors import InputError
from ndg_rl.kernels.packing import to_device
from ndg_rl.kernels.precision import resolve_device
from ndg_rl.models.pretrained import (
    MAX_CHARACTERS_PER_TOKEN,
    get_context_length,
    load_pretrained,
    sanitize_text,
    suppress_logging,
)
from ndg_rl.models.pretrained_source import PretrainedSource, summarize_error
from ndg_rl.models.tokenizer import pad_rows

_MAX_TOKENS = 256
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 768, 32_768


class TextEncoder:
    def __init__(self, name: str, device: str = "auto", revision: str | None = None) -> None:
        self.source, self.device = PretrainedSource(name, revision), resolve_device(device)
        self.tokenizer, self.network = load_pretrained(self.source, torch.float32, is_causal=False)
        self.network.to(self.device)
        self._max_tokens = get_context_length(self.network, _MAX_TOKENS)
        try:
            with suppress_logging():
                self.embed(["Hello."])
        except (TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"The model '{name}' is a {type(self.network).__name__}, which cannot embed text on its own: "
                f"{summarize_error(error)}"
            ) from error

    @torch.inference_mode()
    def embed(self, texts: Sequence[str]) -> NDArray[np.float64]:
        """Return the `[B, H]` L2-normalized mean hidden states of `texts`. Duplicates are encoded once."""
        text_indices = {text: index for index, text in enumerate(dict.fromkeys(texts))}
        prefixes = [sanitize_text(text[: _MAX_TOKENS * MAX_CHARACTERS_PER_TOKEN]) for text in text_indices]
        rows = self.tokenizer(
            prefixes, truncation=True, max_length=self._max_tokens, split_special_tokens=True
        )["input_ids"]
        embeddings = map_padded_batches(self._embed_batch, rows, self.device).double().cpu().numpy()
        return embeddings[[text_indices[text] for text in texts]]

    def _embed_batch(self, tokens: Tensor, token_mask: Tensor) -> Tensor:
        states = self.network(tokens, attention_mask=token_mask).last_hidden_state
        return functional.normalize((states * token_mask[:, :, None]).sum(1), dim=1)


def map_padded_batches(
    encode: Callable[[Tensor, Tensor], Tensor], rows: Sequence[Sequence[int]], device: torch.device
) -> Tensor:
    """Return `encode(tokens, token_mask)` for the token `rows`, in their order. Batches have rows of similar length."""
    lengths = np.array([len(row) for row in rows])
    batch_tokens = _CPU_BATCH_TOKENS if device.type == "cpu" else _GPU_BATCH_TOKENS
    order, outputs, start = np.argsort(-lengths, kind="stable"), [], 0
    while start < len(order):
        width = max(int(lengths[order[start]]), 1)
        indices = order[start : start + batch_tokens // width]
        tokens = pad_rows([rows[index] for index in indices], width)
        token_mask = np.arange(width) < lengths[indices, None]
        outputs.append(encode(to_device(tokens, device), to_device(token_mask, device)))
        start += len(indices)
    return torch.cat(outputs)[to_device(np.argsort(order), device)]
