"""The simulator as a native TorchRL env."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from ndg_rl.envs.adapters.base import build_episodes
from ndg_rl.envs.simulator import Simulator, Transition
from ndg_rl.models.observations import get_observation_size, to_tensordict_entries


def build_transition_entries(simulator: Simulator, transition: Transition) -> dict[str, Any]:
    """Return the `[B]` arrays of `transition` under their TensorDict keys."""
    entries = {
        "reward": transition.reward.astype(np.float32),
        "rewards": {name: values.astype(np.float32) for name, values in transition.components.items()},
        "terminated": transition.terminated,
        "truncated": transition.truncated,
        "done": transition.done,
    }
    if simulator.task_runner.has_outcome:
        entries |= {
            "outcome": transition.outcomes[:, 0].astype(np.float32),
            "other_side_reward": transition.other_side_reward.astype(np.float32),
        }
    if simulator.task_runner.has_tools:
        entries["is_call"] = transition.turns.is_call
    return entries


class TorchRLEnv(EnvBase):
    """A batch of `num_envs` dialogues. Env i with seed s equals the Gymnasium env with seed s + i.

    Keys: `"observation"` (and `"history"` for word attention), `"action"`, `"reward"`, each component under
    `"rewards"`, and the three done flags. A task adds side 0's `"outcome"`, and `"other_side_reward"` as in
    `Transition`. Tools add `"is_call"`, and a pool `"partner"`, an index into `simulator.partner_pool.names`. An env
    whose `"_step"` is false keeps its state. Strings are slow in a TensorDict, so the texts are in `transition`.
    Keywords of `reset` are the Gymnasium env's options; other arguments are those of `Simulator`.

    Args:
        reference_temperature: If given, `"reference_log_prob"` holds the action's log-probability under the
            supervised model at this temperature, for a KL penalty.
    """

    def __init__(
        self, num_envs: int = 1, reference_temperature: float | None = None, **arguments: Any
    ) -> None:
        episodes = build_episodes(num_envs, arguments)
        model, config = episodes.simulator.model, episodes.simulator.model.config
        super().__init__(device=model.device, batch_size=torch.Size([num_envs]))
        self.episodes, self.simulator, self.model = episodes, episodes.simulator, model
        self.reference_temperature = reference_temperature
        self.transition: Transition | None = None
        """The transition of the last step, including its texts."""
        batch_shape, column_shape = (num_envs,), (num_envs, 1)
        observation_specs = {
            "observation": Bounded(
                -1.0, 1.0, (num_envs, get_observation_size(model, self.simulator.task_runner.has_briefs))
            ),
            "rewards": Composite(
                {name: Unbounded(column_shape) for name in self.simulator.scorer.components},
                shape=batch_shape,
            ),
        }
        if config.attends_to_words:
            observation_specs["history"] = Categorical(
                config.vocab_size, (num_envs, config.window, config.max_tokens)
            )
        if self.simulator.task_runner.has_outcome:
            observation_specs |= {name: Unbounded(column_shape) for name in ("outcome", "other_side_reward")}
        if self.simulator.task_runner.has_tools:
            observation_specs["is_call"] = Categorical(2, column_shape, dtype=torch.bool)
        if pool := self.simulator.partner_pool:
            observation_specs["partner"] = Categorical(len(pool.names), column_shape)
        if reference_temperature is not None:
            observation_specs["reference_log_prob"] = Unbounded(column_shape)
        self.observation_spec = Composite(observation_specs, shape=batch_shape)
        self.action_spec = Categorical(config.vocab_size, (num_envs, config.max_tokens))
        self.reward_spec = Unbounded(column_shape)
        done_specs = {
            name: Categorical(2, column_shape, dtype=torch.bool)
            for name in ("done", "terminated", "truncated")
        }
        self.done_spec = Composite(done_specs, shape=batch_shape)

    @property
    def unwrapped(self) -> TorchRLEnv:
        return self

    @property
    def histories(self) -> list[tuple[str, ...]]:
        """The texts that each env's agent has observed, oldest first."""
        return self.episodes.agent_histories

    def _set_seed(self, seed: int | None) -> None:
        self.episodes.seed(seed, self.episodes.env_ids)
        if seed is not None:
            # A collector seeds only its env, and a policy samples from torch's generator.
            torch.default_generator.manual_seed(seed % 2**63)

    def _reset(
        self, tensordict: TensorDictBase | None = None, seed: int | None = None, **options: Any
    ) -> TensorDict:
        self.episodes.seed(seed, self.episodes.env_ids)
        reset_mask = None if tensordict is None else tensordict.get("_reset", None)
        self.episodes.reset(
            self.episodes.env_ids if reset_mask is None else np.flatnonzero(reset_mask.cpu().numpy()), options
        )
        return self._build_initial_output()

    def _build_initial_output(self) -> TensorDict:
        """Return the current observations, with zero reward components and false done flags."""
        output = self.full_observation_spec.zero().update(self.full_done_spec.zero())
        if pool := self.simulator.partner_pool:
            output["partner"] = torch.as_tensor(pool.select_members(self.episodes.dialogues))[:, None]
        return output.update(
            to_tensordict_entries(self.model, self.simulator.observe(self.episodes.dialogues))
        )

    def _step(self, tensordict: TensorDictBase) -> TensorDict:
        step_mask = tensordict.get("_step", None)
        env_indices = self.episodes.env_ids if step_mask is None else np.flatnonzero(step_mask.cpu().numpy())
        utterances = self.simulator.utter(tensordict["action"], tuple(self.batch_size))
        transition = self.transition = self.episodes.step(env_indices, utterances.take(env_indices))
        entries = build_transition_entries(self.simulator, transition)
        if self.reference_temperature is not None:
            entries["reference_log_prob"] = transition.turns.compute_reference_log_probs(
                self.reference_temperature
            )
        step_outputs = TensorDict(entries, [len(env_indices)], self.device).apply(
            lambda values: values[:, None]
        )
        output = self._build_initial_output().update(self.full_reward_spec.zero())
        output[torch.as_tensor(env_indices)] = step_outputs
        if step_mask is not None:
            skip_mask = ~step_mask.view(self.batch_size)
            output[skip_mask] = output[skip_mask].update(
                tensordict.select(*self.done_keys, strict=False)[skip_mask]
            )
        return output
