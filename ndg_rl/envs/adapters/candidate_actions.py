"""A discrete action space for value-based methods: the agent selects one of several sampled replies."""

from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array

from ndg_rl.decoding import methods
from ndg_rl.decoding.settings import Decoding
from ndg_rl.envs.adapters.base import Adapter, build_observation_space, get_row
from ndg_rl.envs.dialogues import CANDIDATES_STREAM
from ndg_rl.errors import InputError
from ndg_rl.models.observations import from_arrays
from ndg_rl.models.streams import fold_in
from ndg_rl.models.tokenizer import Tokens

MAX_CANDIDATES = 1024


class Candidates(NamedTuple):
    """K replies to one observation, or to each observation of a batch."""

    observations: Any
    """The observations, with the replies' vectors appended."""
    tokens: Tokens
    """`[..., K, T]`"""
    texts: np.ndarray
    """`[..., K]`"""


class CandidateSampler:
    """Samples candidate replies from the supervised model of `adapter`, with each dialogue's random stream."""

    def __init__(self, adapter: Adapter, candidate_count: int, temperature: float) -> None:
        if not isinstance(adapter, Adapter):
            raise InputError(
                f"CandidateActions wraps DialogSim-v0 or its native vector env; got {adapter!r:.80}."
            )
        if not isinstance(candidate_count, int | np.integer) or not 1 <= candidate_count <= MAX_CANDIDATES:
            raise InputError(
                f"`candidate_count` must be an integer from 1 to {MAX_CANDIDATES}; got {candidate_count!r}."
            )
        self.adapter, self.candidate_count = adapter, candidate_count
        self.decoding_settings = Decoding(temperature=temperature)

    def build_observation_space(self) -> spaces.Space[Any]:
        space: Any = build_observation_space(self.adapter.simulator)
        state_size = (space["state"] if isinstance(space, spaces.Dict) else space).shape[0]  # type: ignore[index]
        extended_size = state_size + self.candidate_count * self.adapter.model.config.hidden_size
        state_space = spaces.Box(-1.0, 1.0, (extended_size,), np.float32)
        return spaces.Dict({**space, "state": state_space}) if isinstance(space, spaces.Dict) else state_space

    def sample_candidates(self, observations: Any, env_indices: Any = slice(None)) -> Candidates:
        """Return candidates for one observation or for a batch of `observations`, from the envs at `env_indices`."""
        model, candidate_count = self.adapter.model, self.candidate_count
        stream_keys = fold_in(self.adapter.episodes.dialogues.keys[env_indices], CANDIDATES_STREAM)
        keys = fold_in(stream_keys[:, None], np.arange(candidate_count))
        observation_batch, batch_shape = from_arrays(model, observations)
        repeated_batch = observation_batch.select_rows(np.arange(len(keys)).repeat(candidate_count))
        tokens = methods.decode_replies(
            model, model.network.decoder, repeated_batch, None, keys.ravel(), self.decoding_settings
        )
        reply_vectors = (
            model.network.encoder.encode_utterances(tokens).float().cpu().reshape(*batch_shape, -1)
        )
        is_dict = isinstance(observations, dict)
        state = np.concatenate([observations["state"] if is_dict else observations, reply_vectors], axis=-1)
        return Candidates(
            {**observations, "state": state} if is_dict else state,
            tokens.reshape(*batch_shape, candidate_count, -1),
            np.array(model.decode(tokens), object).reshape(*batch_shape, candidate_count),
        )


def _select_tokens(candidates: Candidates | None, actions: Any) -> Tokens:
    """Return the `[..., T]` tokens of the `candidates` at the indices `actions`. None means no reset yet."""
    if candidates is None:
        raise InputError("The env has no episode yet. Call reset() first.")
    indices, batch_shape, candidate_count = (
        np.asarray(actions),
        candidates.texts.shape[:-1],
        candidates.texts.shape[-1],
    )
    if (
        indices.shape != batch_shape
        or indices.dtype.kind not in "iu"
        or not np.isin(indices, range(candidate_count)).all()
    ):
        raise InputError(
            f"Under CandidateActions, expected integers from 0 to {candidate_count - 1} "
            f"of shape {batch_shape}; got {actions!r:.80}."
        )
    return candidates.tokens[*np.indices(batch_shape), indices]


class CandidateActions(gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """The action is the index of one of `candidate_count` replies, which the supervised model samples.

    The encoder's vector of each reply is appended to the observation, and `info["candidates"]` has the texts.
    `env` is a single env or the native vector env.
    """

    def __new__(cls, env: Any = None, candidate_count: int = 8, temperature: float = 0.8) -> Any:
        if isinstance(env, VectorEnv):
            return VectorCandidateActions(env, candidate_count, temperature)
        return super().__new__(cls)

    def __init__(self, env: Any, candidate_count: int = 8, temperature: float = 0.8) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(
            self, candidate_count=candidate_count, temperature=temperature
        )
        gymnasium.Wrapper.__init__(self, env)
        self._sampler = CandidateSampler(env.unwrapped, candidate_count, temperature)
        self._candidates: Candidates | None = None
        self.observation_space = self._sampler.build_observation_space()
        self.action_space = spaces.Discrete(candidate_count)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        return self._add_candidates(*self.env.reset(seed=seed, options=options))

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        tokens = _select_tokens(self._candidates, action)
        observation, reward, terminated, truncated, info = self.env.step(tokens)
        observation, info = self._add_candidates(observation, info)
        return observation, reward, terminated, truncated, info

    def _add_candidates(self, observation: Any, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self._candidates = self._sampler.sample_candidates(observation)
        return self._candidates.observations, {**info, "candidates": tuple(self._candidates.texts)}


class VectorCandidateActions(VectorWrapper):
    def __init__(self, env: Any, candidate_count: int, temperature: float) -> None:
        super().__init__(env)
        self._sampler = CandidateSampler(env.unwrapped, candidate_count, temperature)
        self._candidates: Candidates | None = None
        self.single_observation_space = self._sampler.build_observation_space()
        self.single_action_space = spaces.Discrete(candidate_count)
        self.observation_space = batch_space(self.single_observation_space, env.num_envs)
        self.action_space = batch_space(self.single_action_space, env.num_envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return self._add_candidates(*self.env.reset(seed=seed, options=options))

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        tokens = _select_tokens(self._candidates, actions)
        observations, rewards, terminated, truncated, infos = self.env.step(tokens)
        if len(env_indices := np.flatnonzero(infos.get("_final_obs", []))):
            # A truncated episode bootstraps from its last observation, so that needs candidates too.
            buffer: Any = create_empty_array(self.env.single_observation_space, len(env_indices))
            stacked_observations = concatenate(
                self.env.single_observation_space, infos["final_obs"][env_indices], buffer
            )
            extended_observations = self._sampler.sample_candidates(
                stacked_observations, env_indices
            ).observations
            for index, row in enumerate(env_indices):
                infos["final_obs"][row] = get_row(extended_observations, index)
        observations, infos = self._add_candidates(observations, infos)
        return observations, rewards, terminated, truncated, infos

    def _add_candidates(self, observations: Any, infos: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self._candidates = self._sampler.sample_candidates(observations)
        candidate_infos = {"candidates": self._candidates.texts, "_candidates": np.ones(self.num_envs, bool)}
        return self._candidates.observations, infos | candidate_infos
