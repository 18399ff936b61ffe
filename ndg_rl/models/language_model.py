"""Scoring and sampling of token ids with a causal language model from transformers.

Only the network's forward pass is called, so a checkpoint's `generate` settings have no effect.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ndg_rl.errors import InputError
from ndg_rl.kernels.layers import PackedLinear
from ndg_rl.kernels.logits import MIN_TEMPERATURE, select_log_probs
from ndg_rl.kernels.packing import Indices
from ndg_rl.kernels.precision import DTYPES, resolve_precision
from ndg_rl.kernels.products import Product
from ndg_rl.kernels.token_tree import ROOT, TokenTree, group_by_prefix
from ndg_rl.models.chat_template import get_control_tokens
from ndg_rl.models.frozen_layers import FrozenLayers
from ndg_rl.models.pretrained import (
    MAX_CHARACTERS_PER_TOKEN,
    get_context_length,
    load_pretrained,
    sanitize_text,
    suppress_logging,
)
from ndg_rl.models.pretrained_source import PretrainedSource
from ndg_rl.models.tokenizer import pad_rows
from ndg_rl.models.tree_support import supports_token_trees

TokenRows = Sequence[Sequence[int]]

MAX_CONTEXT_LENGTH = 1024
MAX_SCORING_NODES = 1024
"""The size of the token trees that are scored, which bounds the memory of a backward pass."""
_MAX_PROMPT_NODES, _MAX_CACHED_NODES = 8192, 16384
_MAX_PACKED_MODEL_BYTES = 2**31
_PADDED_BATCH_SIZE = 4

MERGED_PRODUCTS: ContextVar[dict[nn.Module, Product] | None] = ContextVar("merged_products", default=None)
"""While a `Generator` samples, its cache of each LoRA layer's product with the adapter merged into the weight."""


class Continuations(NamedTuple):
    tokens: list[list[int]]
    """The token ids of each row, including its end token unless the row reached the length limit."""
    log_probs: Tensor
    """`[B, T]` on the CPU: the log-probabilities at the sampling temperature, with 0 on padding."""


@contextlib.contextmanager
def translate_oom_error() -> Iterator[None]:
    """Re-raise a CPU or GPU out-of-memory error as an `InputError`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(
            error
        ):
            raise
        raise InputError(
            "The language model ran out of memory. Lower --minibatch, or choose a smaller model."
        ) from error


class LanguageModel:
    """A causal language model and its tokenizer.

    `name` is a hub name or a directory. If `revision` is given, no other version of the model is accepted.
    `precision` selects only the dtype: `"int16"` runs in fp32, and `"int8"` in bf16.
    """

    @torch.inference_mode(False)  # `supports_token_trees` computes a gradient through the weights.
    def __init__(
        self, name: str, device: torch.device, precision: str = "auto", revision: str | None = None
    ) -> None:
        self.source = PretrainedSource(name, revision)
        self.name, self.device = self.source.name, device
        precision = resolve_precision(precision, device)
        with translate_oom_error():
            self.tokenizer, network = load_pretrained(self.source, DTYPES[precision], is_causal=True)
            self.network = network.to(device).requires_grad_(False)
        # Packing doubles the memory of the weights.
        if device.type == "cpu" and network.get_memory_footprint() <= _MAX_PACKED_MODEL_BYTES:
            PackedLinear.convert_layers(network)
        self.context_length = get_context_length(network, MAX_CONTEXT_LENGTH)
        """The maximum total number of tokens in a prompt and its continuation."""
        with suppress_logging():
            self.use_token_trees = supports_token_trees(self.network, self.tokenizer)

    @property
    def revision(self) -> str:
        """The hub commit, or a fingerprint of a local model's files."""
        return self.source.revision

    def encode(self, texts: Sequence[str], split_special_tokens: bool = False) -> list[list[int]]:
        """Return the token ids of `texts`, each truncated to the characters that can fit the context.

        With `split_special_tokens`, special tokens in `texts` are tokenized as ordinary text.
        """
        prefixes = [sanitize_text(text[: self.context_length * MAX_CHARACTERS_PER_TOKEN]) for text in texts]
        options = {
            "add_special_tokens": False,
            "split_special_tokens": split_special_tokens,
            "verbose": False,
        }
        return self.tokenizer(prefixes, **options)["input_ids"] if prefixes else []

    @functools.cached_property
    def end_tokens(self) -> frozenset[int]:
        """The ids that end a reply: the checkpoint's EOS tokens, control tokens, and tokens with a line break."""
        eos_setting = getattr(self.network.generation_config, "eos_token_id", None)
        eos_token_ids = [eos_setting] if isinstance(eos_setting, int) else eos_setting or []
        token_texts = self.tokenizer.batch_decode([[token_id] for token_id in range(len(self.tokenizer))])
        line_break_ids = (token_id for token_id, text in enumerate(token_texts) if "\n" in text)
        return frozenset([*eos_token_ids, *get_control_tokens(self.tokenizer), *line_break_ids])

    def _compute_padded_logits(self, rows: TokenRows) -> Tensor:
        """Return the `[B, T, V]` logits of `rows`. They are right-padded, so no token attends to padding."""
        tokens = torch.from_numpy(pad_rows(rows, max(map(len, rows)))).to(self.device)
        return self.network(tokens, use_cache=False).logits

    def compute_log_probs(
        self,
        prompts: TokenRows,
        continuations: TokenRows,
        max_tokens: int,
        temperature: float = 1.0,
        generator: Generator | None = None,
    ) -> Tensor:
        """Return the `[B, max_tokens]` log-probabilities of `continuations` on the CPU, with 0 on padding.

        The frozen layers of `generator` get no gradient, and are skipped for the rows that it sampled.
        """
        inputs = [[*prompt, *tokens][:-1] for prompt, tokens in zip(prompts, continuations, strict=True)]

        def score_group(row_indices: list[int]) -> Tensor:
            if self.use_token_trees:
                tree = TokenTree()
                nodes = [
                    node
                    for row in row_indices
                    for node in tree.add_path(inputs[row])[len(prompts[row]) - 1 :]
                ]
                unique_nodes, logit_indices = np.unique(nodes, return_inverse=True)
                with (
                    generator.frozen_layers.reuse_output(tree, generator.tree)
                    if generator and generator.frozen_layers
                    else contextlib.nullcontext()
                ):
                    logits = tree.compute_logits(self.network, unique_nodes.tolist())
            else:
                padded_logits = self._compute_padded_logits([inputs[row] for row in row_indices])
                logits = torch.cat(
                    [
                        padded_logits[group_index, len(prompts[row]) - 1 : len(inputs[row])]
                        for group_index, row in enumerate(row_indices)
                    ]
                )
                logit_indices = np.arange(len(logits))
            targets = [token for row in row_indices for token in continuations[row]]
            flat_indices = torch.from_numpy(logit_indices * logits.shape[1] + targets).to(self.device)
            return select_log_probs(logits, flat_indices, temperature).cpu()

        max_rows = len(inputs) if self.use_token_trees else _PADDED_BATCH_SIZE
        groups = list(group_by_prefix(inputs, MAX_SCORING_NODES, max_rows))
        # Activation checkpointing bounds the memory of a large batch.
        use_checkpointing = (
            torch.is_grad_enabled() and sum(node_count for _, node_count in groups) > MAX_SCORING_NODES
        )
        with translate_oom_error():
            log_probs = [
                checkpoint(score_group, row_indices, use_reentrant=False)
                if use_checkpointing
                else score_group(row_indices)
                for row_indices, _ in groups
            ]
        flat_indices = [
            row * max_tokens + position
            for row_indices, _ in groups
            for row in row_indices
            for position in range(len(continuations[row]))
        ]
        return (
            torch.zeros(len(inputs) * max_tokens)
            .index_copy(0, torch.tensor(flat_indices), torch.cat(log_probs))
            .view(-1, max_tokens)
        )


class Generator:
    """Samples from `model`. All calls share one token tree with a KV cache, so only new tokens are computed.

    Create a new instance whenever the weights change. The tree also caches the output of `frozen_layers`.
    """

    def __init__(
        self, model: LanguageModel, max_batch_size: int = 64, frozen_layers: FrozenLayers | None = None
    ) -> None:
        self.model, self.frozen_layers = model, frozen_layers
        self.max_batch_size = max_batch_size if model.use_token_trees else _PADDED_BATCH_SIZE
        self.tree = TokenTree(use_kv_cache=True)
        self._merged_products: dict[nn.Module, Product] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy starts without caches, because packed weights cannot be copied.
        return type(self), (self.model, self.max_batch_size, self.frozen_layers)

    def __call__(
        self,
        prompts: TokenRows,
        uniform_draws: NDArray[np.float32],
        temperature: float,
        is_greedy: NDArray[np.bool_],
        forced_prefixes: TokenRows | None = None,
    ) -> Continuations:
        """Continue `prompts` by inverse transform sampling at the `[B, T]` `uniform_draws`.

        Row `i` starts with `forced_prefixes[i]`, and then takes the argmax if `is_greedy[i]` is true.
        """
        continuations: list[list[int]] = [[] for _ in prompts]
        log_probs, end_tokens = np.zeros(uniform_draws.shape, np.float32), self.model.end_tokens
        max_tokens = uniform_draws.shape[1]
        with torch.inference_mode(), MERGED_PRODUCTS.set(self._merged_products), translate_oom_error():
            for rows, _ in group_by_prefix(prompts, _MAX_PROMPT_NODES, self.max_batch_size):
                compute_logits = self._create_step_function({row: prompts[row] for row in rows})
                for position in range(max_tokens):
                    logits, logit_indices = compute_logits({row: continuations[row] for row in rows})
                    step_log_probs = (logits.float() / max(temperature, MIN_TEMPERATURE)).log_softmax(-1)
                    draws = np.where(is_greedy[rows], np.nan, uniform_draws[rows, position])
                    tokens = _select_tokens(step_log_probs, logit_indices, draws)
                    for index, row in enumerate(rows):
                        if forced_prefixes and position < len(forced_prefixes[row]):
                            tokens[index] = forced_prefixes[row][position]
                        continuations[row].append(tokens[index])
                    log_probs[rows, position] = step_log_probs[logit_indices, tokens].cpu().numpy()
                    if not (rows := [row for row in rows if continuations[row][-1] not in end_tokens]):
                        break
        return Continuations(continuations, torch.from_numpy(log_probs))

    def _create_step_function(
        self, prompts: dict[int, Sequence[int]]
    ) -> Callable[[dict[int, list[int]]], tuple[Tensor, Indices]]:
        """Return a function from each row's generated tokens to next-token logits, and each row's index into them."""
        model = self.model
        if not model.use_token_trees:

            def compute_uncached_logits(generated_tokens: dict[int, list[int]]) -> tuple[Tensor, Indices]:
                inputs = [[*prompts[row], *tokens] for row, tokens in generated_tokens.items()]
                indices = np.arange(len(inputs))
                return model._compute_padded_logits(inputs)[
                    indices, [len(row) - 1 for row in inputs]
                ], indices

            return compute_uncached_logits
        if len(self.tree) > _MAX_CACHED_NODES:
            self.tree = TokenTree(use_kv_cache=True)
        tree = self.tree
        nodes = {row: [ROOT, *tree.add_path(prompt[:-1])][-1] for row, prompt in prompts.items()}

        def compute_cached_logits(generated_tokens: dict[int, list[int]]) -> tuple[Tensor, Indices]:
            for row, tokens in generated_tokens.items():
                nodes[row] = tree.add_node(nodes[row], (tokens or prompts[row])[-1])
            unique_nodes, indices = np.unique([nodes[row] for row in generated_tokens], return_inverse=True)
            with self.frozen_layers.record_output() if self.frozen_layers else contextlib.nullcontext():
                return tree.compute_logits(model.network, unique_nodes.tolist()), indices

        return compute_cached_logits


def _select_tokens(log_probs: Tensor, row_indices: Indices, uniform_draws: NDArray[Any]) -> list[int]:
    """Invert the CDF of `log_probs[row_indices]` at `uniform_draws`. A draw of NaN selects the argmax."""
    cdfs, tokens = log_probs.exp().cumsum_(-1), np.zeros(len(row_indices), np.int64)
    if (is_greedy := np.isnan(uniform_draws)).any():
        tokens[is_greedy] = log_probs.argmax(-1).cpu().numpy()[row_indices[is_greedy]]
    # Rows that share a distribution fill one row of thresholds, so that its CDF is not copied.
    columns = np.tril(row_indices[:, None] == row_indices, -1).sum(1)
    thresholds = np.zeros((len(cdfs), columns.max() + 1), np.float32)
    thresholds[row_indices, columns] = uniform_draws
    samples = torch.searchsorted(
        cdfs, torch.from_numpy(thresholds).to(cdfs.device) * cdfs[:, -1:], right=True
    )
    return np.where(is_greedy, tokens, samples.cpu().numpy()[row_indices, columns]).tolist()
