"""The entry point of `gym.make("DialogSim-v0")`."""

from typing import Any, Self

import gymnasium

from ndg_rl.envs.adapters.base import (
    RENDER_MODES,
    SingleAdapter,
    build_action_space,
    build_observation_space,
    get_row,
)


class DialogEnv(SingleAdapter, gymnasium.Env[Any, Any]):
    """A dialogue between the agent and a frozen partner.

    - **Observation**: the encoder's flattened hidden states after the last turn, in [-1, 1]. With word attention,
      it is a dict of that `"state"` and the token `"history"`. A task adds the agent's brief.
    - **Action**: an utterance, as a string or as a row of token ids that ends at its first 0. Every row is valid.
    - **Reward**: the reward of the agent's turn or, with `vector_reward`, an array of its components.
    - **Termination**: a turn of either side terminates the episode if it is dull, has no words, or repeats its
      speaker's previous turn. A task may define another rule. Reaching `max_turns` truncates the episode.
    - **Info**: `said`, `heard`, `rewards`, `ending` and `cut`, on reset and on step. A task adds `outcome`,
      a task with tools `is_call`, and a partner pool `partner`. After a tool call, `heard` is its result.
    - **Reset options**: `history`, `speaker`, `partner_speaker` and `scenario`.

    Other arguments are those of `Simulator`.
    """

    metadata = {"render_modes": RENDER_MODES, "render_fps": 1}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None, vector_reward: bool = False, **arguments: Any) -> None:
        self._initialize_adapter(1, render_mode, vector_reward, arguments)
        self.observation_space, self.action_space = (
            build_observation_space(self.simulator),
            build_action_space(self.model),
        )

    @property
    def brief(self) -> str:
        """The agent's brief in a task, and otherwise an empty string."""
        return self.briefs[0]

    def fork(self, seed: int | None = None) -> Self:
        self.episodes.generators = [self.np_random]
        clone = super().fork(seed)
        clone._np_random, clone._np_random_seed = (
            clone.episodes.generators[0],
            self.np_random_seed if seed is None else seed,
        )
        return clone

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.episodes.generators = [self.np_random]
        self.episodes.reset(self.episodes.env_ids, options)
        self._print_new_turns()
        return get_row(self._get_observations(), 0), get_row(
            self._build_infos(self.episodes.env_ids, None), 0
        )

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        env_indices = self.episodes.env_ids
        transition = self.episodes.step(env_indices, self.simulator.utter(action, ()))
        self._print_new_turns()
        infos = self._build_infos(env_indices, transition)
        reward = get_row(self._build_rewards(env_indices, transition, infos), 0)
        terminated, truncated = bool(transition.terminated[0]), bool(transition.truncated[0])
        return get_row(self._get_observations(), 0), reward, terminated, truncated, get_row(infos, 0)
