"""The mutable state of an env adapter: a fixed number of envs, each with a dialogue and a random generator."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ndg_rl.decoding.utterances import Utterances
from ndg_rl.envs.dialogues import Dialogues
from ndg_rl.envs.openers import History, to_history
from ndg_rl.envs.simulator import Simulator, Transition
from ndg_rl.errors import InputError, make_unknown_name_error
from ndg_rl.kernels.packing import Indices
from ndg_rl.models.streams import Keys

RESET_OPTIONS = ("history", "speaker", "partner_speaker", "scenario", "scenarios", "reset_mask")
_PREFETCH_COUNT = 16

Seed = int | Sequence[int | None] | None


class Episodes:
    """The current dialogues of `num_envs` envs.

    One key from an env's generator determines an episode, independently of the other envs. So the initial states of
    future episodes can be prefetched in one batch for all envs.
    """

    def __init__(self, simulator: Simulator, num_envs: int) -> None:
        if not isinstance(num_envs, int | np.integer) or num_envs < 1:
            raise InputError(f"`num_envs` must be an integer of at least 1; got {num_envs!r}.")
        self.simulator, self.num_envs, self.env_ids = simulator, num_envs, np.arange(num_envs)
        self.generators = np.random.default_rng().spawn(num_envs)
        self._dialogues: Dialogues | None = None
        self._prefetch_cache: Dialogues | None = None
        self._cache_index_by_key: dict[int, int] = {}

    @property
    def dialogues(self) -> Dialogues:
        if self._dialogues is None:
            raise InputError("The env has no episode yet. Call reset() first.")
        return self._dialogues

    @property
    def agent_histories(self) -> list[History]:
        """The texts that each env's agent has observed: the turns, and its own tool calls and their results."""
        return list(self.simulator.get_agent_view(self.dialogues).histories)

    def seed(self, seed: Seed, env_indices: Indices) -> None:
        """Seed the generators at `env_indices`. An integer `seed` gives env i `seed + i`; None keeps its state."""
        if seed is None:
            return
        seeds = (
            [int(seed) + env_id for env_id in range(self.num_envs)]
            if isinstance(seed, int | np.integer)
            else seed
        )
        if not isinstance(seeds, Sequence) or len(seeds) != self.num_envs:
            raise InputError(
                f"`seed` must be an integer or a list of {self.num_envs} integers; got {seed!r:.80}."
            )
        for row in env_indices.tolist():
            if (env_seed := seeds[row]) is not None:
                self.generators[row] = np.random.default_rng(
                    int(env_seed) if env_seed >= 0 else int(env_seed) % 2**64
                )

    def _draw_keys(self, env_indices: Indices) -> Keys:
        return np.array(
            [self.generators[row].bit_generator.random_raw() for row in env_indices.tolist()], np.uint64
        )

    def _peek_keys(self, episode_count: int) -> list[Keys]:
        """Return the keys of each env's next `episode_count` episodes, without advancing the generators."""
        keys = []
        for bit_generator in (generator.bit_generator for generator in self.generators):
            state = bit_generator.state
            keys.append(bit_generator.random_raw(episode_count))
            bit_generator.state = state
        return keys

    def reset(self, env_indices: Indices, options: Mapping[str, Any] | None = None) -> None:
        """Start new dialogues at the ascending indices `env_indices`. `options` apply only to that episode."""
        options = options or {}
        for name in options:
            if name not in RESET_OPTIONS:
                raise make_unknown_name_error("reset option", name, RESET_OPTIONS)
        if self._dialogues is None and len(env_indices) < self.num_envs:
            raise InputError(
                f"The first reset must include all {self.num_envs} envs; the reset mask selects {len(env_indices)}."
            )
        if not len(env_indices):
            return
        if options.keys() - {"reset_mask"}:
            start_arguments = (
                self._parse_histories(options, env_indices),
                self._parse_speaker_ids(options)[env_indices],
                self._parse_scenarios(options, env_indices),
            )
            new_dialogues = self.simulator.start(self._draw_keys(env_indices), *start_arguments)
        else:
            new_dialogues = self._start_with_prefetch(self._draw_keys(env_indices))
        self._dialogues = (
            new_dialogues if self._dialogues is None else self._dialogues.put(env_indices, new_dialogues)
        )

    def _start_with_prefetch(self, episode_keys: Keys) -> Dialogues:
        requested_keys = episode_keys.tolist()
        if self._prefetch_cache is None or not all(key in self._cache_index_by_key for key in requested_keys):
            # The first reset does not prefetch, because the envs may never need a second episode.
            future_keys = (
                [] if self._dialogues is None else self._peek_keys(-(-_PREFETCH_COUNT // self.num_envs))
            )
            keys = np.unique(np.concatenate([episode_keys, *future_keys]))
            cache_indices = np.array([self._cache_index_by_key.get(key, -1) for key in keys.tolist()])
            dialogue_batches = [self.simulator.start(keys[cache_indices < 0])]
            if self._prefetch_cache is not None and (cache_indices >= 0).any():
                dialogue_batches.append(self._prefetch_cache.take(cache_indices[cache_indices >= 0]))
            self._prefetch_cache = Dialogues.concatenate(dialogue_batches)
            cached_keys = [*keys[cache_indices < 0].tolist(), *keys[cache_indices >= 0].tolist()]
            self._cache_index_by_key = {key: index for index, key in enumerate(cached_keys)}
        return self._prefetch_cache.take(np.array([self._cache_index_by_key[key] for key in requested_keys]))

    def _parse_histories(self, options: Mapping[str, Any], env_indices: Indices) -> list[History] | None:
        history_option = options.get("history")
        if history_option is None:
            return None
        if (
            isinstance(history_option, list | tuple)
            and history_option
            and not any(isinstance(item, str) for item in history_option)
        ):
            if len(history_option) != self.num_envs:
                raise InputError(
                    f"The option `history` must be one history, or one for each of the {self.num_envs} envs; "
                    f"got {len(history_option)} histories."
                )
            return [to_history(history_option[row]) for row in env_indices]
        return [to_history(history_option)] * len(env_indices)

    def _parse_scenarios(self, options: Mapping[str, Any], env_indices: Indices) -> list[Any] | None:
        if not options.keys() & {"scenario", "scenarios"}:
            return None
        task_runner = self.simulator.task_runner
        scenarios = options.get("scenarios", [options.get("scenario")] * self.num_envs)
        if not task_runner.has_goal:
            raise InputError(
                "Chit-chat has no scenario, so the options `scenario` and `scenarios` are invalid. "
                "Create the env with a `task`."
            )
        if not isinstance(scenarios, list | tuple) or len(scenarios) != self.num_envs:
            raise InputError(
                f"The option `scenarios` must be a list with one for each of the {self.num_envs} envs; "
                f"got {scenarios!r:.80}."
            )
        return [task_runner.freeze_scenario(scenarios[row]) for row in env_indices]

    def _parse_speaker_ids(self, options: Mapping[str, Any]) -> Indices:
        speaker_ids = self.simulator.speaker_ids.repeat(self.num_envs, axis=0)
        for side, name in enumerate(("speaker", "partner_speaker")):
            if name in options:
                speaker_ids[:, side] = self.simulator.model.get_speaker_ids(options[name], self.num_envs)
        return speaker_ids

    def step(self, env_indices: Indices, utterances: Utterances) -> Transition:
        """Step the envs at the ascending indices `env_indices`. If a plugin raises, the state is unchanged."""
        transition = self.simulator.step(self.dialogues.take(env_indices), utterances)
        self.apply_transition(env_indices, transition)
        return transition

    def apply_transition(self, env_indices: Indices, transition: Transition) -> None:
        self._dialogues = self.dialogues.put(env_indices, transition.dialogues)

    def fork(self, seed: int | None = None) -> Episodes:
        """Return an independent copy. It has the same random state, unless `seed` is given."""
        clone = copy.copy(self)
        clone.generators = copy.deepcopy(self.generators)
        if seed is not None:
            clone.seed(seed, self.env_ids)
            clone._dialogues = replace(self.dialogues, keys=clone._draw_keys(self.env_ids))
        return clone
