"""The PettingZoo adapter, in which two agents alternate turns."""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from ndg_rl.envs.adapters.base import (
    RENDER_MODES,
    SingleAdapter,
    build_action_space,
    build_observation_space,
    get_row,
)
from ndg_rl.envs.adapters.episodes import RESET_OPTIONS
from ndg_rl.envs.simulator import Transition
from ndg_rl.errors import InputError, import_extra, make_unknown_name_error
from ndg_rl.models.observations import to_arrays

AECEnv: Any = import_extra("pettingzoo", "pettingzoo").AECEnv

FIRST_AGENT, SECOND_AGENT = "speaker_0", "speaker_1"
_AGENTS = (FIRST_AGENT, SECOND_AGENT)
_LISTENER_BY_SPEAKER = {FIRST_AGENT: SECOND_AGENT, SECOND_AGENT: FIRST_AGENT}
_ENV_IDS = np.arange(1)
_MUTABLE_ATTRIBUTES = ("agents", "rewards", "_cumulative_rewards", "terminations", "truncations", "infos")


class DialogAECEnv(SingleAdapter, AECEnv):
    """A two-agent `DialogEnv`, with the same spaces and rules. `speaker_0` replies to the opener.

    - **Reward**: each agent is rewarded for its turns. Reward that depends on `turn.answer` is delayed until the
      other agent has replied. In a task, each agent receives its side's outcome at the end.
    - **Termination**: a dull or repeated turn terminates both agents, and `max_turns` truncates both.
    - **Info**: an agent's `said`, `rewards` and `cut` describe its last turn, and `heard` is the reply to that
      turn. `ending` has the prefix "partner_" if the other agent's turn caused the termination.
    - **Tools**: after a tool call, the same agent is selected again, and `heard` is the result. The other agent's
      observation and info do not change.
    - **Personas**: `speaker` is the persona of `speaker_0`, and `partner_speaker` that of `speaker_1`.
    """

    metadata = {"name": "dialog_sim_v0", "render_modes": RENDER_MODES, "is_parallelizable": False}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None, **arguments: Any) -> None:
        if arguments.setdefault("partner", "self") != "self":
            raise InputError(
                "`aec_env` takes no partner, because each agent is the other's partner; "
                f"got `partner={arguments['partner']!r:.80}`."
            )
        self._initialize_adapter(1, render_mode, False, arguments)
        self.simulator.use_fallback_partner = False
        self.possible_agents = list(_AGENTS)
        self.observation_spaces = {agent: build_observation_space(self.simulator) for agent in _AGENTS}
        self.action_spaces = {agent: build_action_space(self.model) for agent in _AGENTS}

    def observation_space(self, agent: str) -> spaces.Space[Any]:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space[Any]:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        options = dict(options or {})
        # PettingZoo requires an env to accept unknown options.
        for name in options.keys() - set(RESET_OPTIONS):
            warnings.warn(str(make_unknown_name_error("reset option", name, RESET_OPTIONS)), stacklevel=2)
            del options[name]
        self.episodes.seed(seed, _ENV_IDS)
        self.episodes.reset(_ENV_IDS, options)
        self._print_new_turns()
        self._last_transition: Transition | None = None
        self.agents, self.agent_selection = list(_AGENTS), FIRST_AGENT
        self.rewards, self._cumulative_rewards = dict.fromkeys(_AGENTS, 0.0), dict.fromkeys(_AGENTS, 0.0)
        self.terminations, self.truncations = dict.fromkeys(_AGENTS, False), dict.fromkeys(_AGENTS, False)
        self.infos = {agent: get_row(self._build_infos(_ENV_IDS, None), 0) for agent in _AGENTS}

    def observe(self, agent: str) -> Any:
        """Return the observation that `agent` would have as the next speaker."""
        if agent not in _AGENTS:
            raise make_unknown_name_error("agent", agent, _AGENTS)
        dialogues = self.episodes.dialogues
        if agent != self.possible_agents[dialogues.turn_counts[0] % 2]:
            dialogues = replace(
                dialogues.swap_views(),
                speaker_ids=dialogues.speaker_ids[:, ::-1],
                turn_counts=dialogues.turn_counts + 1,
            )
        return get_row(to_arrays(self.model, self.simulator.observe(dialogues)), 0)

    def step(self, action: Any) -> None:
        speaker, listener = self.agent_selection, _LISTENER_BY_SPEAKER[self.agent_selection]
        if self.terminations[speaker] or self.truncations[speaker]:
            self._was_dead_step(action)
            return
        transition = self.simulator.step(self.episodes.dialogues, self.simulator.utter(action, ()))
        is_call = transition.turns.is_call.item()
        # Rescoring precedes any assignment, so that a reward that raises leaves the env unchanged.
        delayed_reward, reward_info = (
            (0.0, {}) if is_call else self._compute_delayed_reward(transition.turns.texts)
        )
        self.episodes.apply_transition(_ENV_IDS, transition)
        self._print_new_turns()
        info, terminated = get_row(self._build_infos(_ENV_IDS, transition), 0), transition.terminated.item()
        listener_info = {"heard": info["said"], "ending": "partner_" * terminated + info["ending"]}
        if "outcome" in info:
            listener_info |= {"outcome": info["other_outcome"], "other_outcome": info["outcome"]}
        self.infos = {
            speaker: info,
            listener: self.infos[listener] | ({} if is_call else listener_info | reward_info),
        }
        self.terminations = dict.fromkeys(_AGENTS, terminated)
        self.truncations = dict.fromkeys(_AGENTS, transition.truncated.item())
        self.rewards = {
            speaker: transition.reward.item(),
            listener: delayed_reward + transition.other_side_reward.item(),
        }
        self._cumulative_rewards[speaker] = 0.0
        self._accumulate_rewards()
        if not is_call:
            self.agent_selection, self._last_transition = listener, transition

    def _compute_delayed_reward(self, reply_texts: Sequence[str]) -> tuple[float, dict[str, Any]]:
        """Rescore the previous turn with `reply_texts`, and return the reward change and the updated info entries."""
        last_transition = self._last_transition
        if last_transition is None or not last_transition.turns.has_read_answers:
            return 0.0, {}
        reward, components = self.simulator.scorer(replace(last_transition.turns, partner_texts=reply_texts))
        return (reward - last_transition.reward).item(), {"rewards": get_row(components, 0)}

    def fork(self, seed: int | None = None) -> Self:
        clone = super().fork(seed)
        for name in _MUTABLE_ATTRIBUTES:
            setattr(clone, name, copy.copy(getattr(self, name)))
        return clone

    def close(self) -> None:
        """Do nothing, because the env holds no external resources."""


def aec_env(**arguments: Any) -> Any:
    """Return a `DialogAECEnv` that enforces the call order. `arguments` are `render_mode` and `Simulator`'s."""
    wrappers = import_extra("pettingzoo.utils.wrappers", "pettingzoo")
    return wrappers.OrderEnforcingWrapper(DialogAECEnv(**arguments))
