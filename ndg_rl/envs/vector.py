"""The entry point of `gym.make_vec("DialogSim-v0", num_envs=256)`."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from ndg_rl.envs.adapters.base import (
    RENDER_MODES,
    Adapter,
    build_action_space,
    build_observation_space,
    get_row,
)
from ndg_rl.envs.adapters.episodes import Seed
from ndg_rl.envs.simulator import BoolArray
from ndg_rl.errors import InputError, make_unknown_name_error


class DialogVectorEnv(Adapter, VectorEnv[Any, Any, Any]):
    """A batched `DialogEnv` in one process. Env i with seed s equals the single env with seed s + i.

    All three of Gymnasium's autoreset modes are supported. In the default, `"NextStep"`, the step after an episode
    ends ignores its action and only resets. That step is not a transition, so do not train on it.
    """

    metadata = {"render_modes": RENDER_MODES, "render_fps": 1, "autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(
        self,
        num_envs: int = 1,
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        render_mode: str | None = None,
        vector_reward: bool = False,
        **arguments: Any,
    ) -> None:
        try:
            self.autoreset_mode = AutoresetMode(autoreset_mode)
        except ValueError:
            raise make_unknown_name_error(
                "autoreset mode", autoreset_mode, [mode.value for mode in AutoresetMode]
            ) from None
        self._initialize_adapter(num_envs, render_mode, vector_reward, arguments)
        self.num_envs = num_envs
        self.metadata = {**self.metadata, "autoreset_mode": self.autoreset_mode}
        self.single_observation_space, self.single_action_space = (
            build_observation_space(self.simulator),
            build_action_space(self.model),
        )
        self.observation_space = build_observation_space(self.simulator, (num_envs,))
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._done_mask = np.zeros(num_envs, bool)
        self._last_np_random: np.random.Generator | None = None

    @property
    def histories(self) -> list[tuple[str, ...]]:
        """The texts that each env's agent has observed, oldest first."""
        return self.episodes.agent_histories

    def reset(
        self, *, seed: Seed = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset the envs that `options["reset_mask"]` selects, or all envs.

        An option is one value for all envs, or a list with one value per env. A scenario may itself be a list, so
        `scenario` applies to all envs, and `scenarios` has one value per env.
        """
        reset_mask = np.asarray((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        if reset_mask.shape != (self.num_envs,) or reset_mask.dtype != bool:
            raise InputError(
                f"`reset_mask` must be a boolean array of shape ({self.num_envs},); "
                f"got dtype {reset_mask.dtype} and shape {reset_mask.shape}."
            )
        super().reset(seed=seed if isinstance(seed, int) else None)
        if seed is None and self.np_random is not self._last_np_random:
            # Either Gymnasium seeded this generator, or a user assigned a generator whose seed is unknown (-1).
            seed = int(self.np_random.integers(2**63)) if self.np_random_seed == -1 else self.np_random_seed
        env_indices, self._last_np_random = np.flatnonzero(reset_mask), self.np_random
        self.episodes.seed(seed, env_indices)
        self.episodes.reset(env_indices, options)
        self._done_mask = self._done_mask & ~reset_mask
        self._print_new_turns()
        return self._get_observations(), _add_info_masks(self._build_infos(env_indices, None), reset_mask)

    def step(self, actions: Any) -> tuple[Any, Any, BoolArray, BoolArray, dict[str, Any]]:
        utterances = self.simulator.utter(actions, (self.num_envs,))
        if self.autoreset_mode is AutoresetMode.DISABLED and self._done_mask.any():
            raise InputError(
                f"Envs {np.flatnonzero(self._done_mask).tolist()} are done, and `autoreset_mode` is 'Disabled'. "
                "Reset them with the option `reset_mask`."
            )
        env_indices, transition = np.flatnonzero(~self._done_mask), None
        terminated, truncated = np.zeros(self.num_envs, bool), np.zeros(self.num_envs, bool)
        if len(env_indices):
            transition = self.episodes.step(env_indices, utterances.take(env_indices))
            terminated[env_indices], truncated[env_indices] = transition.terminated, transition.truncated
        self.episodes.reset(np.flatnonzero(self._done_mask))
        self._done_mask = terminated | truncated
        self._print_new_turns()
        infos = self._build_infos(env_indices, transition)
        rewards = self._build_rewards(env_indices, transition, infos)
        if self.autoreset_mode is AutoresetMode.SAME_STEP and self._done_mask.any():
            return self._reset_done_envs(rewards, terminated, truncated, infos)
        return (
            self._get_observations(),
            rewards,
            terminated,
            truncated,
            _add_info_masks(infos, np.ones(self.num_envs, bool)),
        )

    def _reset_done_envs(
        self, rewards: np.ndarray, terminated: BoolArray, truncated: BoolArray, infos: dict[str, Any]
    ) -> tuple[Any, Any, BoolArray, BoolArray, dict[str, Any]]:
        done_mask, step_observations = self._done_mask, self._get_observations()
        final_observations = np.full(self.num_envs, None, object)
        for row in np.flatnonzero(done_mask).tolist():
            final_observations[row] = get_row(step_observations, row)
        observations, reset_infos = self.reset(options={"reset_mask": done_mask})
        merged_infos = _add_info_masks(
            _merge_infos(done_mask, reset_infos, infos), np.ones(self.num_envs, bool)
        )
        merged_infos |= _add_info_masks({"final_obs": final_observations, "final_info": infos}, done_mask)
        return observations, rewards, terminated, truncated, merged_infos

    def render(self) -> Any:
        """Return each env's transcript in "ansi" mode. In "human" mode, the first env's new turns are printed."""
        if self.render_mode != "ansi":
            return None
        return tuple("\n".join(lines) for lines in self._format_transcripts())


def _add_info_masks(infos: dict[str, Any], mask: BoolArray) -> dict[str, Any]:
    """Return `infos` in Gymnasium's vector format, with a copy of `mask` under `_key` for each key."""
    nested_infos = {
        name: _add_info_masks(value, mask) if isinstance(value, dict) else value
        for name, value in infos.items()
    }
    return nested_infos | {f"_{name}": mask.copy() for name in infos}


def _merge_infos(mask: BoolArray, reset_infos: Any, step_infos: Any) -> Any:
    if isinstance(step_infos, dict):
        return {name: _merge_infos(mask, reset_infos[name], value) for name, value in step_infos.items()}
    return np.where(mask, reset_infos, step_infos)
