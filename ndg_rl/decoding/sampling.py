"""Batched sampling and greedy decoding. Finished rows are removed from the batch."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ndg_rl.kernels import compiled, one_row
from ndg_rl.kernels.logits import (
    GREEDY_SENTINEL,
    MIN_TEMPERATURE,
    compute_normalizers,
    gather_log_probs,
    get_inverse_temperature,
)
from ndg_rl.kernels.logits import sample_tokens as sample_from_logits
from ndg_rl.kernels.packing import to_device
from ndg_rl.kernels.softmax import get_chunk_row_count
from ndg_rl.models.decoder import Condition, Decoder, StepFunction
from ndg_rl.models.streams import Keys, draw_uniforms
from ndg_rl.models.tokenizer import END_TOKEN_ID, Tokens
from ndg_rl.settings import Settings, bounded_field


@dataclass(frozen=True)
class Sampler(Settings):
    """Token sampling parameters. A `temperature` of 0 selects greedy decoding."""

    temperature: float = bounded_field(1.0, low=0)
    top_k: int | None = bounded_field(None, low=1)
    top_p: float | None = bounded_field(None, low=0, high=1, exclude_low=True)

    @property
    def uses_truncation(self) -> bool:
        return bool(self.temperature and (self.top_k or self.top_p))


GREEDY = Sampler(temperature=0)
_DEFAULT_SAMPLER = Sampler()


class SampleOutput(NamedTuple):
    tokens: Tokens
    """`[B, T]`"""
    log_probs: Tensor
    """`[B, T]`: token log-probabilities at the sampler's temperature (1 if greedy), before top-k and top-p."""


def _truncate_logits(logits: Tensor, sampler: Sampler) -> Tensor:
    """Set `logits` to −inf outside the `top_k` tokens, and then outside the `top_p` nucleus of those tokens."""
    top_logits, tokens = logits.float().topk(min(sampler.top_k or logits.shape[1], logits.shape[1]))
    if sampler.top_p is not None:
        probabilities = (top_logits / max(sampler.temperature, MIN_TEMPERATURE)).softmax(-1)
        top_logits = top_logits.masked_fill(
            probabilities.cumsum(-1) - probabilities >= sampler.top_p, -torch.inf
        )
    return top_logits.new_full(logits.shape, -torch.inf).scatter_(1, tokens, top_logits)


def _select_tokens(
    logits: Tensor, uniforms: Tensor, sampler: Sampler, forced_tokens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return `[n]` tokens and their log-probabilities. The tokens are sampled unless `forced_tokens` is given."""
    temperature = sampler.temperature or 1.0
    if forced_tokens is None and not sampler.uses_truncation:
        return sample_from_logits(logits, uniforms, temperature)
    tokens = (
        sample_from_logits(_truncate_logits(logits, sampler), uniforms, temperature)[0]
        if forced_tokens is None
        else forced_tokens
    )
    flat_indices = torch.arange(len(tokens), device=tokens.device) * logits.shape[1] + tokens
    return tokens, gather_log_probs(
        logits, compute_normalizers(logits, temperature), flat_indices, temperature
    )


def _decode_batch(
    step_function: StepFunction, state: Condition, uniforms: Tensor, sampler: Sampler, prefix_tokens: Tensor
) -> tuple[Tensor, Tensor]:
    """Return `[T, B]` tokens and their log-probabilities, sampled with the `[T, B, 2]` `uniforms`."""
    max_tokens, batch_size, _ = uniforms.shape
    row_indices = torch.arange(batch_size, device=uniforms.device)
    tokens = torch.full_like(row_indices, END_TOKEN_ID)
    step_rows, step_tokens, step_log_probs = [], [], []
    for position in range(max_tokens):
        logits, state = step_function(tokens, state, None)
        forced_tokens = prefix_tokens[row_indices, position] if position < prefix_tokens.shape[1] else None
        tokens, log_probs = _select_tokens(logits, uniforms[position], sampler, forced_tokens)
        step_rows.append(row_indices)
        step_tokens.append(tokens)
        step_log_probs.append(log_probs)
        # On a GPU, reading which rows have finished would synchronize with the host, so all rows stay active.
        if compiled.uses_compiled_kernels(tokens) and len(
            active_rows := (tokens.numpy() != END_TOKEN_ID).nonzero()[0]
        ) < len(tokens):
            if not len(active_rows):
                break
            active_indices = torch.from_numpy(active_rows)
            row_indices, tokens, uniforms, state = (
                row_indices[active_indices],
                tokens[active_indices],
                uniforms.index_select(1, active_indices),
                state.select_rows(active_indices),
            )
    offsets = np.repeat(np.arange(len(step_rows)) * batch_size, [indices.shape[0] for indices in step_rows])
    flat_indices = torch.cat(step_rows) + to_device(offsets, uniforms.device)
    output_tokens = (
        flat_indices.new_zeros(max_tokens * batch_size)
        .index_copy_(0, flat_indices, torch.cat(step_tokens))
        .view(max_tokens, batch_size)
    )
    output_log_probs = (
        uniforms.new_zeros(max_tokens * batch_size)
        .index_copy_(0, flat_indices, torch.cat(step_log_probs))
        .view(max_tokens, batch_size)
    )
    is_padding = (output_tokens == END_TOKEN_ID).cumsum(0) > (output_tokens == END_TOKEN_ID)
    return output_tokens.masked_fill(is_padding, END_TOKEN_ID), output_log_probs.masked_fill(is_padding, 0.0)


def sample_utterances(
    decoder: Decoder,
    condition: Condition,
    keys: Keys,
    sampler: Sampler,
    prefix_tokens: Tokens | None = None,
    greedy_mask: NDArray[np.bool_] | None = None,
) -> SampleOutput:
    """Sample one utterance for each row of `condition`. The random numbers of row r depend only on `keys[r]`.

    If `prefix_tokens` is given, the utterances begin with its `[B, L]` tokens. Rows where `greedy_mask` is true are
    decoded greedily.
    """
    prefix_tokens = np.zeros((len(keys), 0), np.int64) if prefix_tokens is None else prefix_tokens
    device, max_tokens = decoder.device, decoder.config.max_tokens
    uniforms: NDArray[np.float32] = draw_uniforms(keys, 2 * max_tokens).reshape(len(keys), max_tokens, 2)
    if greedy_mask is not None or not sampler.temperature:
        uniforms[greedy_mask if sampler.temperature else ...] = GREEDY_SENTINEL
    if (
        decoder.supports_single_row_kernel(condition)
        and not prefix_tokens.size
        and not sampler.uses_truncation
    ):
        inverse_temperature = get_inverse_temperature(sampler.temperature or 1.0)
        row_tokens, row_log_probs = one_row.sample_sequence(
            *decoder.get_single_row_inputs(condition), inverse_temperature, uniforms[0], END_TOKEN_ID
        )
        return SampleOutput(row_tokens[None], torch.from_numpy(row_log_probs[None]))
    batch_size = 2 * get_chunk_row_count(decoder.config.vocab_size, device)
    with torch.inference_mode():
        step_function = decoder.create_step_function()
        batch_outputs = []
        for row_indices in np.array_split(np.arange(len(keys)), -(-len(keys) // batch_size)):
            state = (
                condition
                if len(row_indices) == len(keys)
                else condition.select_rows(to_device(row_indices, device))
            )
            batch_uniforms = to_device(np.ascontiguousarray(uniforms[row_indices].swapaxes(0, 1)), device)
            batch_outputs.append(
                _decode_batch(
                    step_function,
                    state,
                    batch_uniforms,
                    sampler,
                    to_device(prefix_tokens[row_indices], device),
                )
            )
    tokens, log_probs = (
        torch.cat([tensor.t() for tensor in tensors]) for tensors in zip(*batch_outputs, strict=True)
    )
    return SampleOutput(tokens.cpu().numpy(), log_probs)


def sample_tokens(
    decoder: Decoder, condition: Condition, keys: Keys, sampler: Sampler = _DEFAULT_SAMPLER
) -> Tokens:
    """Return only the `[B, T]` tokens of `sample_utterances`."""
    return sample_utterances(decoder, condition, keys, sampler).tokens
