"""Initialization of a network from a trained one that has other speakers, another context window or other attention."""

from dataclasses import replace

import torch

from ndg_rl.errors import InputError
from ndg_rl.jobs.tensor_file import get_named_tensors
from ndg_rl.models.config import ModelConfig
from ndg_rl.models.network import Network, Personas

_TRANSFERABLE_FIELDS = ("persona", "persona_size", "window", "attention", "briefs")


def require_transferable(parent_config: ModelConfig, config: ModelConfig) -> None:
    """Raise `InputError` unless a network with `config` can be initialized from one with `parent_config`."""
    if config != replace(parent_config, **{name: getattr(config, name) for name in _TRANSFERABLE_FIELDS}):
        raise InputError(
            "A fine-tuned model keeps its sizes: only `persona`, `persona_size`, `window` and `attention` can "
            f"differ from the --init model's {parent_config}; got {config}."
        )


@torch.no_grad()
def transfer_weights(parent: Network, network: Network) -> set[str]:
    """Copy the weights of `parent` into the newly initialized `network`, whose speakers start with the parent's.

    Return the names of the persona and attention weights that are new, or that have new rows or columns.
    """
    weights, parent_weights = get_named_tensors(network), get_named_tensors(parent)
    for name in weights.keys() & parent_weights.keys():
        if name.startswith("personas."):
            continue
        # A larger persona embedding appends columns.
        slices = tuple(map(slice, map(min, parent_weights[name].shape, weights[name].shape, strict=True)))
        # Recency weights are ordered oldest first, so windows of different sizes align at the end.
        slices = (slice(-slices[0].stop, None),) if name.endswith("recency") else slices
        weights[name][slices] = parent_weights[name][slices]
    if network.personas is not None:
        _transfer_personas(parent.personas, network.personas)
    if network.config.attends_to_sentences != parent.config.attends_to_sentences:
        # The context vector now comes from another layer, so the parent's weights on it do not apply.
        context_columns = slice(network.config.hidden_size, 2 * network.config.hidden_size)
        for layer in (network.decoder.bridge.start, network.decoder.bridge.features):
            layer.weight[:, context_columns] = 0
    return {
        name
        for name, weight in weights.items()
        if not name.startswith("decoder.brief.")
        and (
            name not in parent_weights
            or (name.startswith("personas.") and weight.shape != parent_weights[name].shape)
        )
    }


def _transfer_personas(parent: Personas | None, personas: Personas) -> None:
    """Initialize `personas` to the outputs of `parent`. A new speaker starts as "anyone", and a new dimension at 0."""
    persona_size = personas.table.shape[1]
    personas.table.zero_()
    if personas.pair is not None:
        personas.pair.weight.copy_(torch.eye(persona_size, 2 * persona_size))
    if parent is None:
        return
    vectors, shared_size = parent.table, min(persona_size, parent.table.shape[1])
    if parent.pair is not None and personas.pair is None:
        vectors = parent.pair(torch.cat([vectors, vectors[:1].expand_as(vectors)], dim=1))
    elif parent.pair is not None and personas.pair is not None:
        pair_weight, parent_weight = (
            layer.weight.unflatten(1, (2, -1)) for layer in (personas.pair, parent.pair)
        )
        pair_weight[:shared_size, :, :shared_size] = parent_weight[:shared_size, :, :shared_size]
    personas.table[:, :shared_size] = vectors[0, :shared_size]
    personas.table[: len(vectors), :shared_size] = vectors[:, :shared_size]
