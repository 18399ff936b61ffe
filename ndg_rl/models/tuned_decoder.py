"""An agent's weights: a copy of the forward decoder that reinforcement learning updates."""

import copy
from pathlib import Path

import torch

from ndg_rl import storage
from ndg_rl.errors import InputError, MissingPathError
from ndg_rl.jobs.destination import EVENTS_FILE
from ndg_rl.jobs.tensor_file import copy_tensors, get_named_tensors, read_tensors, write_tensors
from ndg_rl.kernels.layers import configure_layers
from ndg_rl.models.adapter import ADAPTER_CONFIG_FILE, ADAPTER_FILE
from ndg_rl.models.decoder import BriefBridge, Decoder
from ndg_rl.models.model import MODEL_FILES, Model

AGENT_FILE = "agent.safetensors"
RUN_FILES = (
    AGENT_FILE,
    ADAPTER_FILE,
    ADAPTER_CONFIG_FILE,
    *(f"model/{name}" for name in MODEL_FILES),
    EVENTS_FILE,
)
_EMBEDDING_KEY = "lstm.embedding"


def copy_decoder(
    model: Model, source: Decoder | None = None, is_frozen: bool = False, use_briefs: bool = False
) -> Decoder:
    """Return a copy of `source`, or of the decoder of `model`. Its embedding is frozen: the encoder shares it.

    With `use_briefs`, a decoder that has no `BriefBridge` gets a new one.
    """
    decoder = copy.deepcopy(source or model.network.decoder)
    if use_briefs and decoder.brief is None:
        decoder.brief = BriefBridge(model.config).to(model.device)
    configure_layers(decoder, model.precision, is_frozen)
    decoder.lstm.embedding.requires_grad_(False)
    return decoder


def get_agent_weights(decoder: Decoder) -> dict[str, torch.Tensor]:
    """Return the tensors of `decoder` by name, except for the embedding, which belongs to the model."""
    return {name: tensor for name, tensor in get_named_tensors(decoder).items() if name != _EMBEDDING_KEY}


def save_decoder(decoder: Decoder, run_directory: Path, use_fp16: bool = False) -> None:
    write_tensors(
        run_directory / AGENT_FILE,
        {name: tensor.half() if use_fp16 else tensor for name, tensor in get_agent_weights(decoder).items()},
    )


def load_decoder(run_directory: Path, model: Model) -> Decoder:
    """Load the frozen decoder in `run_directory`. Raise `InputError` unless it was trained on `model`."""
    fingerprints = storage.read_manifest(run_directory, "run").get("fingerprints")
    expected_fingerprint = fingerprints.get("model") if isinstance(fingerprints, dict) else None
    if expected_fingerprint != model.fingerprint:
        raise InputError(
            f"The agent in {run_directory} was trained on model {expected_fingerprint}, not on {model.fingerprint}. "
            "It is incompatible with another model's observations and vocabulary."
        )
    if not (run_directory / AGENT_FILE).is_file():
        raise MissingPathError(
            f"{run_directory} has no {AGENT_FILE}: the run stopped before its first validation. Resume it."
        )
    stored_weights = read_tensors(run_directory / AGENT_FILE)
    decoder = copy_decoder(model, is_frozen=True, use_briefs="brief.centre" in stored_weights)
    copy_tensors(get_agent_weights(decoder), stored_weights, run_directory / AGENT_FILE)
    return decoder
