"""The reward model, which rates an English reply from its text and the two turns before it.

Its encoder is a pretrained model, which is downloaded by name. The package holds a LoRA update of it, and the head.
"""

import functools
import itertools
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor, nn

from ndg_rl.jobs.tensor_file import read_tensors
from ndg_rl.kernels import compiled
from ndg_rl.kernels.int8 import RotatedInt8Product
from ndg_rl.kernels.layers import Layer, configure_layers
from ndg_rl.kernels.packing import to_device
from ndg_rl.kernels.precision import resolve_device, resolve_precision
from ndg_rl.models.model import BUNDLED_DIRECTORY
from ndg_rl.models.pretrained import sanitize_text
from ndg_rl.models.pretrained_source import create_load_error
from ndg_rl.models.reward_network import HISTORY_TURN_COUNT, RatingHead, TurnEncoder
from ndg_rl.models.text_encoder import map_padded_batches

ENCODER_NAME = "sentence-transformers/all-MiniLM-L6-v2"
ENCODER_REVISION = "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
WEIGHTS_PATH = BUNDLED_DIRECTORY / "reward_model.safetensors"

_MAX_TOKENS, _MAX_CHARACTERS = 48, 1000
_PACKED_BATCH_TOKENS, _INT8_LAYER_COUNT = 768, 4
_SHARED_CACHE_SIZE = 2**14
_ASCII_PUNCTUATION = str.maketrans("\u2018\u2019\u02bc\u201c\u201d\u2013\u2014", "'''\"\"--")

VectorCache = dict[str, NDArray[np.float32]]
"""The encoder's vector of each turn of one dialogue, by text."""


class Ratings(NamedTuple):
    """The reward model's `[B]` outputs for B replies, each in (0, 1)."""

    sensible: NDArray[np.float64]
    """The probability that a strict rater labels the reply sensible."""
    specific: NDArray[np.float64]
    """The probability that the rater labels it specific to the message, given that it is sensible."""
    relevant: NDArray[np.float64]
    """Above 0.5 if it matches this history better than it matches 98% of the reference histories."""


def select_turns(history: Sequence[str], reply: str) -> tuple[str, ...]:
    """Return the three turns that the model reads. An empty turn replaces each one that `history` lacks."""
    return (*[""] * (HISTORY_TURN_COUNT - len(history)), *history[-HISTORY_TURN_COUNT:], reply)


def _download_encoder_file(filename: str) -> Path:
    try:
        return Path(huggingface_hub.hf_hub_download(ENCODER_NAME, filename, revision=ENCODER_REVISION))
    except Exception as error:
        raise create_load_error(ENCODER_NAME, error) from error


class RewardModel(nn.Module):
    """A new instance has the pretrained encoder and a random head. `load_reward_model` returns the trained one."""

    def __init__(self) -> None:
        super().__init__()
        self.tokenizer = Tokenizer.from_file(str(_download_encoder_file("tokenizer.json")))
        self.tokenizer.no_padding()
        # A long turn keeps its end, which holds its question if it has one.
        self.tokenizer.enable_truncation(_MAX_TOKENS, direction="left")
        self.tokenizer.encode_special_tokens = True
        self.encoder, self.head = TurnEncoder(), RatingHead()
        self.encoder.load_pretrained(read_tensors(_download_encoder_file("model.safetensors")))
        self.shared_cache: OrderedDict[str, NDArray[np.float32]] | None = None
        """The most recently used vectors of all dialogues. It is None unless a vector is independent of its batch."""

    @property
    def device(self) -> torch.device:
        return self.head.output.weight.device

    @torch.no_grad()
    def load_trained(self, weights: Mapping[str, Tensor]) -> None:
        """Copy the tensors in `weights`, and add each LoRA update `NAME.up @ NAME.down` to its parameter."""
        for name, parameter in self.state_dict().items():
            if name in weights:
                parameter.copy_(weights[name])
            elif f"{name}.up" in weights:
                parameter.add_(weights[f"{name}.up"].float() @ weights[f"{name}.down"].float())

    def encode_turns(self, texts: Sequence[str]) -> Tensor:
        """Return the `[B, 2D]` encoder vectors of `texts`."""
        texts = [sanitize_text(text[-_MAX_CHARACTERS:]).translate(_ASCII_PUNCTUATION) for text in texts]
        rows, encoder = [self.tokenizer.encode(text).ids for text in texts], self.encoder
        is_frozen_fp32 = encoder.is_frozen and encoder.dtype is torch.float32
        if not (is_frozen_fp32 and compiled.uses_compiled_kernels(encoder.token_embedding.weight)):
            return map_padded_batches(encoder, rows, self.device)
        batch_size = max(len(rows) * _PACKED_BATCH_TOKENS // sum(map(len, rows)), 1)
        batches = itertools.batched(rows, batch_size, strict=False)
        return torch.from_numpy(np.concatenate([*map(encoder.encode_packed, batches)]))

    def _get_turn_vectors(self, texts: Collection[str]) -> VectorCache:
        """Return the vector of each of `texts`. Only those that `shared_cache` lacks are encoded."""
        cache = OrderedDict() if self.shared_cache is None else self.shared_cache
        vectors = {text: vector for text in texts if (vector := cache.pop(text, None)) is not None}
        if new_texts := [text for text in texts if text not in vectors]:
            vectors.update(
                zip(new_texts, map(np.copy, self.encode_turns(new_texts).cpu().numpy()), strict=True)
            )
        cache.update((text, vector) for text, vector in vectors.items() if len(text) <= _MAX_CHARACTERS)
        while len(cache) > _SHARED_CACHE_SIZE:
            cache.popitem(last=False)
        return vectors

    @torch.inference_mode()
    def rate_replies(
        self,
        histories: Sequence[Sequence[str]],
        replies: Sequence[str],
        caches: Sequence[VectorCache] | None = None,
    ) -> Ratings:
        """Rate `replies` to `histories`. Each row's cache in `caches` is read, and receives the row's vectors."""
        examples = [*map(select_turns, histories, replies, strict=True)]
        rows = [*zip(examples, [{}] * len(examples) if caches is None else caches, strict=True)]
        new_vectors = self._get_turn_vectors(
            dict.fromkeys(text for turns, cache in rows for text in turns if text not in cache)
        )
        for turns, cache in rows:
            cache |= {text: new_vectors[text] for text in turns if text not in cache}
        vectors = to_device(np.array([[cache[text] for text in turns] for turns, cache in rows]), self.device)
        codes = self.head.encode_histories(vectors[:, :-1]), self.head.encode_replies(vectors[:, -1])
        logits = torch.column_stack(
            [self.head.classify_pairs(*codes), self.head.compute_relevance_logits(*codes)]
        )
        return Ratings(*logits.double().sigmoid().cpu().numpy().T)


@functools.cache
def load_reward_model(
    device: str | torch.device = "auto", precision: str = "auto", weights_path: Path = WEIGHTS_PATH
) -> RewardModel:
    """Return the frozen reward model. The first call on a machine downloads its encoder (91 MB)."""
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        model = RewardModel()
        model.load_trained(read_tensors(weights_path))
        model.to(resolve_device(device))
    precision = resolve_precision(precision, model.device)
    configure_layers(model, precision, is_frozen=True)
    if precision == "int8":
        for layer in model.encoder.modules():
            if isinstance(layer, Layer):
                layer.dtype, layer.product_type = torch.float32, RotatedInt8Product
        # In int8, these modules would cause over half of the variance of a rating's error.
        for module in (*model.encoder.layers[_INT8_LAYER_COUNT:], model.encoder.token_projection):
            configure_layers(module, "int16", is_frozen=True)
    # Integer sums are exact, so the contents of the cache cannot change a result, and resuming stays bit-exact.
    model.shared_cache = OrderedDict() if precision in ("int8", "int16") else None
    return model
