"""Loading of Hugging Face models. A checkpoint with missing weights is rejected."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ndg_rl.errors import InputError, import_extra
from ndg_rl.models.pretrained_source import PretrainedSource, create_load_error

MAX_CHARACTERS_PER_TOKEN = 16
"""Text is truncated to this many characters for each token that fits, so that tokenizing takes bounded time."""


@contextlib.contextmanager
def suppress_logging() -> Iterator[None]:
    """Suppress the warnings and progress bars of transformers."""
    logging = import_extra("transformers", "transformers").logging
    with contextlib.ExitStack() as exit_stack:
        exit_stack.callback(logging.set_verbosity, logging.get_verbosity())
        if logging.is_progress_bar_enabled():
            exit_stack.callback(logging.enable_progress_bar)
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        yield


def load_pretrained(source: PretrainedSource, dtype: torch.dtype, is_causal: bool) -> tuple[Any, Any]:
    """Return the tokenizer and network of `source`: a causal language model if `is_causal`, else a text encoder.

    Remote code is never executed.
    """
    transformers, name = import_extra("transformers", "transformers"), source.name
    try:
        with suppress_logging():
            options = {"revision": None if source.is_local else source.revision, "trust_remote_code": False}
            config = transformers.AutoConfig.from_pretrained(name, **options)
            if is_causal:
                auto_class = transformers.AutoModelForCausalLM
            elif type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
                auto_class = transformers.AutoModelForTextEncoding
            else:
                auto_class = transformers.AutoModel
            with torch.device("meta"):
                meta_network = auto_class.from_config(config, trust_remote_code=False)
            _require_memory(
                name, sum(weight.numel() for weight in meta_network.parameters()) * dtype.itemsize
            )
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
            network, loading_info = auto_class.from_pretrained(
                name, dtype=dtype, output_loading_info=True, **options
            )
    except InputError:
        raise
    except Exception as error:
        raise create_load_error(name, error) from error
    if missing_keys := sorted(key for key in loading_info["missing_keys"] if not key.startswith("pooler.")):
        raise InputError(
            f"The model '{name}' lacks {len(missing_keys)} of the weights of a {type(network).__name__}, such as "
            f"{missing_keys[0]}. They would be random."
        )
    if is_causal and not _is_causal(network.eval(), loading_info["unexpected_keys"]):
        raise InputError(
            f"The model '{name}' is not a causal language model: it was not trained for next-token prediction."
        )
    return tokenizer, network.eval()


def get_context_length(network: Any, max_length: int) -> int:
    """Return the number of positions that `network` has, up to `max_length`. A sliding window does not restrict it."""
    position_count = getattr(network.config.get_text_config(), "max_position_embeddings", None) or max_length
    # In RoBERTa and its variants, position ids start after the padding index.
    reserved_counts = (
        module.padding_idx + 1
        for name, module in network.named_modules()
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None
    )
    return min(max_length, position_count - next(reserved_counts, 0)) if position_count > 0 else max_length


def sanitize_text(text: str) -> str:
    """Replace lone surrogates, which tokenizers reject."""
    return text.encode(errors="replace").decode()


def _require_memory(name: str, required_bytes: int) -> None:
    """Raise `InputError` if `required_bytes` exceeds the physical memory.

    The check precedes the download, because the OOM killer would terminate the process without a message.
    """
    physical_bytes = (
        os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else required_bytes
    )
    if required_bytes > physical_bytes:
        raise InputError(
            f"The model '{name}' needs {required_bytes / 2**30:.1f} GiB of memory; "
            f"this machine has {physical_bytes / 2**30:.1f} GiB."
        )


@torch.inference_mode()
def _is_causal(network: Any, unused_weights: Iterable[str]) -> bool:
    """Return False if `network` is a seq2seq decoder, or a masked model whose tokens attend to later ones."""
    if any("encoder.layer" in name for name in unused_weights):
        return False
    with suppress_logging():
        first_logits, second_logits = (
            network(torch.tensor([[1, token]])).logits[0, 0].float() for token in (2, 3)
        )
    return bool(
        (first_logits - second_logits).abs().max()
        <= 4 * torch.finfo(network.dtype).eps * (1 + first_logits.abs().max()) + 1e-4
    )
