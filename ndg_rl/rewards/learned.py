"""A reward model fitted to preference pairs: the logistic function of a linear map of a reply's features."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ndg_rl import storage
from ndg_rl.errors import InputError
from ndg_rl.jobs.tensor_file import read_tensors
from ndg_rl.models.model import MODEL_FILES, Model, load_model
from ndg_rl.models.pretrained_source import resolve_location
from ndg_rl.models.text_encoder import TextEncoder
from ndg_rl.rewards.batches import iterate_turn_batches
from ndg_rl.rewards.contract import Reward
from ndg_rl.rewards.default import logistic
from ndg_rl.rewards.lstm_features import compute_lstm_features
from ndg_rl.rewards.turns import FloatArray, Turns
from ndg_rl.settings import Settings, parse_settings

WEIGHTS_FILE = "reward.safetensors"
REWARD_FILES = (WEIGHTS_FILE, *(f"model/{name}" for name in MODEL_FILES), "reward.json")


@dataclass(frozen=True)
class RewardManifest(Settings):
    """The contents of `reward.json`."""

    encoder: str | None
    """The name of a pretrained encoder, or None for the LSTM in the `model/` subdirectory."""
    pairs: int
    held_out: int
    accuracy: float
    low: float
    high: float
    """`low` and `high` bound the 95% confidence interval of the held-out `accuracy`."""
    encoder_revision: str | None = None
    """The encoder's hub commit, or the fingerprint of its directory. None accepts any revision."""


def _build_pair_features(message_vectors: Tensor, reply_vectors: Tensor) -> Tensor:
    """Concatenate `reply_vectors` and their product with `message_vectors`, which models their interaction."""
    return torch.cat([reply_vectors, message_vectors * reply_vectors], dim=1)


def _extract_lstm_features(turns: Turns) -> Tensor:
    scores, states = compute_lstm_features(turns)
    return torch.cat([3 * (scores / 3).tanh(), _build_pair_features(states[:, 0], states[:, 2])], dim=1).cpu()


def extract_features(
    feature_model: Model | TextEncoder, histories: Sequence[Sequence[str]], replies: Sequence[str]
) -> Tensor:
    """Return the `[B, F]` features of `replies` to `histories`, computed by `feature_model`."""
    if isinstance(feature_model, Model):
        return torch.cat(
            [*map(_extract_lstm_features, iterate_turn_batches(feature_model, histories, replies))]
        )
    messages = [history[-1] if history else "" for history in histories]
    return _build_pair_features(
        *torch.from_numpy(feature_model.embed([*messages, *replies])).float().chunk(2)
    )


class LearnedReward(Reward):
    def __init__(self, directory: Path) -> None:
        self.directory, self.name = directory, directory.resolve().name
        self.manifest = parse_settings(
            RewardManifest, storage.read_manifest(directory, "reward"), directory / "reward.json"
        )
        self.weights = read_tensors(directory / WEIGHTS_FILE)
        self.fingerprint = storage.compute_fingerprint(
            *(directory / name for name in REWARD_FILES if (directory / name).exists())
        )

    @functools.cached_property
    def _feature_model(self) -> Model | TextEncoder:
        if self.manifest.encoder is None:
            return load_model(self.directory / "model")
        return TextEncoder(
            resolve_location(self.manifest.encoder, self.directory), revision=self.manifest.encoder_revision
        )

    def score(self, turns: Turns) -> FloatArray:
        feature_model = self._feature_model
        if isinstance(feature_model, Model) and feature_model.fingerprint == turns.model.fingerprint:
            features = _extract_lstm_features(turns)
        else:
            features = extract_features(feature_model, turns.histories, turns.texts)
        weight, bias = self.weights.get("weight"), self.weights.get("bias")
        if weight is None or bias is None or weight.shape != features.shape[1:]:
            shapes = {name: tuple(tensor.shape) for name, tensor in self.weights.items()}
            raise InputError(
                f"{self.directory / WEIGHTS_FILE} has the tensor shapes {shapes}; "
                f"expected a 'weight' of shape {tuple(features.shape[1:])} and a 'bias'."
            )
        return logistic(np.asarray(features @ weight + bias))
