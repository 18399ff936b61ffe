"""Spaces, info dicts and rendering, shared by the Gymnasium and PettingZoo adapters."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from ndg_rl.corpus.dialogue import ToolCall, interleave_calls
from ndg_rl.envs.adapters.episodes import Episodes
from ndg_rl.envs.simulator import Simulator, Transition
from ndg_rl.errors import make_unknown_name_error
from ndg_rl.kernels.packing import Indices
from ndg_rl.models.model import Model
from ndg_rl.models.observations import MODEL_ID_SIZE, get_model_id, get_observation_size, to_arrays
from ndg_rl.terminal import printable

RENDER_MODES = ["ansi", "human"]


def build_episodes(num_envs: int, arguments: Mapping[str, Any]) -> Episodes:
    """Return `Episodes` for `num_envs` envs. `arguments` go to `Simulator`."""
    parameters = inspect.signature(Simulator).parameters
    # `gym.make` consumes this argument, but `gym.make_vec` forwards it. A native vector env has no checker.
    arguments = {name: value for name, value in arguments.items() if name != "disable_env_checker"}
    for name in arguments:
        if name not in parameters:
            raise make_unknown_name_error("env argument", name, parameters)
    return Episodes(Simulator(**arguments), num_envs)


class StateSpace(spaces.Box):
    """A `Box(-1, 1)` whose samples end in the id of `model`, so that its agents accept them."""

    def __init__(self, model: Model, has_briefs: bool, batch_shape: tuple[int, ...]) -> None:
        super().__init__(-1.0, 1.0, (*batch_shape, get_observation_size(model, has_briefs)), np.float32)
        self.model_id = get_model_id(model)

    def sample(self, mask: None = None, probability: None = None) -> Any:
        state = super().sample(mask, probability)
        state[..., -MODEL_ID_SIZE:] = self.model_id
        return state


def build_observation_space(simulator: Simulator, batch_shape: tuple[int, ...] = ()) -> spaces.Space[Any]:
    config = simulator.model.config
    state_space = StateSpace(simulator.model, simulator.task_runner.has_briefs, batch_shape)
    if not config.attends_to_words:
        return state_space
    history_space = spaces.MultiDiscrete(np.full((config.window or 0, config.max_tokens), config.vocab_size))
    return spaces.Dict(
        {
            "state": state_space,
            "history": batch_space(history_space, *batch_shape) if batch_shape else history_space,
        }
    )


def build_action_space(model: Model) -> spaces.MultiDiscrete:
    return spaces.MultiDiscrete(np.full(model.config.max_tokens, model.config.vocab_size))


class Adapter:
    """A mixin that exposes `Episodes` as NumPy observations, rewards and info dicts."""

    episodes: Episodes
    render_mode: str | None

    def _initialize_adapter(
        self, num_envs: int, render_mode: str | None, vector_reward: bool, arguments: Mapping[str, Any]
    ) -> None:
        if render_mode not in (None, *RENDER_MODES):
            raise make_unknown_name_error("render mode", render_mode, RENDER_MODES)
        self.episodes, self.render_mode, self.vector_reward = (
            build_episodes(num_envs, arguments),
            render_mode,
            vector_reward,
        )
        self.simulator = self.episodes.simulator
        self.model = self.simulator.model
        self.reward_names = tuple(self.simulator.scorer.components)
        self._printed_line_count = 0
        if vector_reward:
            self.reward_dim = len(self.reward_names)
            self.reward_space = spaces.Box(-np.inf, np.inf, (self.reward_dim,), np.float32)

    def fork(self, seed: int | None = None) -> Self:
        """Return an independent copy of this env in its current state, which shares the frozen models.

        Given the same actions, the copy produces the same transitions, unless `seed` is given.
        """
        clone = copy.copy(self)
        clone.episodes = self.episodes.fork(seed)
        return clone

    @property
    def briefs(self) -> list[str]:
        """For each env, the brief of the side that the agent plays next."""
        dialogues = self.episodes.dialogues
        return replace(
            dialogues, turn_counts=dialogues.turn_counts * (self.simulator.partner is None)
        ).get_brief_texts()

    def _get_observations(self) -> Any:
        return to_arrays(self.model, self.simulator.observe(self.episodes.dialogues))

    def _build_infos(self, env_indices: Indices, transition: Transition | None) -> dict[str, Any]:
        """Return info arrays over all envs. `transition` covers `env_indices`; the other envs were just reset."""
        num_envs = self.episodes.num_envs
        agent_texts, partner_texts, endings = np.full((3, num_envs), "", object)
        dialogues = self.episodes.dialogues
        partner_texts[:] = [history[-1] if history else "" for history in dialogues.public_histories]
        truncated_utterance_counts = np.zeros(num_envs)
        rewards = {name: np.zeros(num_envs) for name in self.reward_names}
        if transition is not None:
            agent_texts[env_indices], endings[env_indices] = transition.turns.texts, transition.endings
            truncated_utterance_counts[env_indices] = transition.truncated_utterance_counts
            partner_texts[env_indices] = transition.heard_texts
            for name, values in transition.components.items():
                rewards[name][env_indices] = values
        infos = {
            "said": agent_texts,
            "heard": partner_texts,
            "ending": endings,
            "cut": truncated_utterance_counts,
            "rewards": rewards,
        }
        if partner_names := self.simulator.get_partner_names(dialogues):
            infos["partner"] = np.array(partner_names, object)
        if self.simulator.task_runner.has_tools:
            infos["is_call"] = call_mask = np.zeros(num_envs, bool)
            if transition is not None:
                call_mask[env_indices] = transition.turns.is_call
        if self.simulator.task_runner.has_outcome:
            # The other side's outcome is exposed only in self-play.
            outcome_keys = ["outcome", *["other_outcome"] * self.simulator.has_per_side_rewards]
            for side_offset, name in enumerate(outcome_keys):
                infos[name] = outcomes = np.zeros(num_envs)
                if transition is not None:
                    outcomes[env_indices] = transition.outcomes[
                        range(len(env_indices)), transition.turns.sides ^ side_offset
                    ]
        return infos

    def _build_rewards(
        self, env_indices: Indices, transition: Transition | None, infos: Mapping[str, Any]
    ) -> np.ndarray:
        if self.vector_reward:
            return np.stack(list(infos["rewards"].values()), axis=1).astype(np.float32)
        rewards = np.zeros(self.episodes.num_envs)
        if transition is not None:
            rewards[env_indices] = transition.reward
        return rewards

    def _format_transcripts(self) -> list[Sequence[str]]:
        """Return each env's transcript, with one line per turn and two for each tool call of the agent."""
        dialogues, is_self_play = self.episodes.dialogues, self.simulator.partner is None
        speaker_labels, transcripts = ("agent", "agent 2" if is_self_play else "partner"), []
        rows = zip(dialogues.public_histories, dialogues.calls, dialogues.turn_counts.tolist(), strict=True)
        for history, calls, turn_count in rows:
            opener_length = len(history) - turn_count
            lines = [
                _format_line(speaker_labels[(index - opener_length) % 2], text)
                for index, text in enumerate(history)
            ]
            agent_calls = (call for call in calls if is_self_play or (call.turn - opener_length) % 2 == 0)
            transcripts.append(interleave_calls(lines, agent_calls, _format_call))
        return [*transcripts]

    def _print_new_turns(self) -> None:
        """In "human" mode, print the turns of the first env that have not been printed yet."""
        if self.render_mode == "human":
            lines, dialogues = self._format_transcripts()[0], self.episodes.dialogues
            if dialogues.turn_counts[0] == 0 and dialogues.histories[0] == dialogues.public_histories[0]:
                self._printed_line_count = 0
            for line in lines[self._printed_line_count :]:
                print(line)
            self._printed_line_count = len(lines)


class SingleAdapter(Adapter):
    """An `Adapter` of one dialogue."""

    @property
    def history(self) -> tuple[str, ...]:
        """The texts that the agent has observed, oldest first: the turns, and its own calls and their results."""
        return self.episodes.agent_histories[0]

    def render(self) -> Any:
        """Return the transcript in "ansi" mode. In "human" mode, `reset` and `step` print the new turns."""
        return "\n".join(self._format_transcripts()[0]) if self.render_mode == "ansi" else None


def _format_line(label: str, text: str) -> str:
    return f"{label:>7}: {printable(text)}"


def _format_call(call: ToolCall) -> tuple[str, str]:
    return _format_line("call", call.text), _format_line("result", call.result)


def get_row(batch: Any, row: int) -> Any:
    """Return index `row` of `batch`, an array or a nested dict of arrays, with NumPy scalars converted to Python's."""
    if isinstance(batch, dict):
        return {name: get_row(value, row) for name, value in batch.items()}
    return batch[row].copy() if batch.ndim > 1 else batch.item(row)
