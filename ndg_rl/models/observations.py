"""Conversion of observations to and from their public form: a flat array, or a dict that adds the history's tokens.

In a task with briefs, the vector of the speaker's brief follows the state.

The last two elements of the array identify the model that produced it. States of two models of the same size have
the same shape but are incompatible. The model ID lets an agent reject observations that come from another model or
that a wrapper has rescaled.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ndg_rl.errors import InputError
from ndg_rl.models.model import Model
from ndg_rl.models.network import Observation

MODEL_ID_SIZE = 2
_MODEL_ID_DENOMINATOR = 2**14
_MODEL_ID_TOLERANCE = 2**-7
"""The relative tolerance, which accepts observations that were stored in 16 bits."""


_FRAME_STACK_HINT = (
    "They appear to be stacked frames. Remove that wrapper: one observation encodes the entire dialogue."
)


def get_observation_size(model: Model, has_briefs: bool = False) -> int:
    return model.config.state_size + has_briefs * model.config.hidden_size + MODEL_ID_SIZE


def get_model_id(model: Model) -> list[float]:
    """Return the ID of `model` as odd multiples of 2^-14, which are nonzero and improbable in a random array."""
    return [
        (int(model.fingerprint[start : start + 4], 16) % _MODEL_ID_DENOMINATOR | 1) / _MODEL_ID_DENOMINATOR
        for start in (0, 4)
    ]


def to_flat_tensor(model: Model, observation: Observation) -> Tensor:
    """Concatenate the state, the brief and the model ID into a `[B, observation_size]` fp32 tensor."""
    state, _, brief_vectors = observation
    model_id = torch.tensor(get_model_id(model), device=state.device).expand(len(state), -1)
    return torch.cat(
        [state.float(), *([] if brief_vectors is None else [brief_vectors.float()]), model_id], dim=1
    )


def to_tensordict_entries(model: Model, observation: Observation) -> dict[str, Tensor]:
    """Return the tensors of `observation` under their TensorDict keys. A text-only one, of width 0, has none."""
    if not observation.state.shape[1]:
        return {}
    entries = {"observation": to_flat_tensor(model, observation)}
    if observation.history is not None:
        entries["history"] = torch.tensor(observation.history, device=model.device)
    return entries


def to_arrays(model: Model, observation: Observation) -> Any:
    """Return the batch `observation` as newly allocated NumPy arrays."""
    state = to_flat_tensor(model, observation).cpu().numpy()
    return state if observation.history is None else {"state": state, "history": observation.history.copy()}


def from_arrays(model: Model, raw_observation: Any) -> tuple[Observation, tuple[int, ...]]:
    """Validate `raw_observation`, and return it with one batch axis, together with its original batch shape.

    `raw_observation` is one observation or a batch, as arrays, tensors or an `Observation`.
    """
    config = model.config
    if isinstance(raw_observation, Observation):
        entries = to_tensordict_entries(model, raw_observation)
        raw_observation = (
            {"state": entries["observation"], "history": entries["history"]}
            if "history" in entries
            else entries["observation"]
        )
    if isinstance(raw_observation, Mapping) != config.attends_to_words or isinstance(
        raw_observation, tuple | str
    ):
        expected_type = 'a dict of "state" and "history"' if config.attends_to_words else "an array"
        raise InputError(
            f"An observation for this model must be {expected_type}, not a {type(raw_observation).__name__}."
        )
    state = raw_observation["state"] if config.attends_to_words else raw_observation
    state = (state if isinstance(state, Tensor) else torch.from_numpy(np.array(state, np.float32))).to(
        model.device
    )
    error_hint = "Create the env with the agent's model: gym.make('DialogSim-v0', model=agent.model)."
    has_briefs = state.shape[-1:] == (get_observation_size(model, has_briefs=True),)
    if state.shape[-1:] != (get_observation_size(model, has_briefs),) or not state.numel():
        if state.shape[-1:] and state.shape[-1] % get_observation_size(model) == 0:
            error_hint = _FRAME_STACK_HINT
        raise InputError(
            f"Observations of shape {tuple(state.shape)} do not end in an axis of the expected size, "
            f"{get_observation_size(model)}. {error_hint}"
        )
    batch_shape, state = tuple(state.shape[:-1]), state.reshape(-1, state.shape[-1])
    if not state.sum().isfinite():
        raise InputError("An observation contains NaN or infinity; expected finite values.")
    model_ids, expected_id = state[:, -MODEL_ID_SIZE:].float().cpu().numpy(), get_model_id(model)
    if ((model_ids * _MODEL_ID_DENOMINATOR % 2 == 1).all(1) & (model_ids != expected_id).any(1)).any():
        raise InputError(
            f"These observations come from another model; expected the agent's model, {model.fingerprint}. {error_hint}"
        )
    is_modified = torch.from_numpy((np.abs(model_ids / expected_id - 1) > _MODEL_ID_TOLERANCE).any(1))
    # All-zero rows are accepted: TorchRL uses them to probe a policy and to pad trajectories.
    if is_modified.any() and state[is_modified].any():
        raise InputError(
            f"These observations do not end in the model ID {expected_id}, so they were modified, possibly by a "
            "wrapper such as NormalizeObservation. The agent expects the encoder's unmodified states."
        )
    history = None
    if config.attends_to_words:
        history = (
            torch.as_tensor(raw_observation["history"])
            .cpu()
            .numpy()
            .reshape(len(state), config.window or 0, config.max_tokens)
        )
    brief_vectors = state[:, config.state_size : -MODEL_ID_SIZE] if has_briefs else None
    return Observation(state[:, : config.state_size], history, brief_vectors), batch_shape
