"""The warm-up: supervised fine-tuning of the policy on data or on a task's demonstrator, before RL."""

import random
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from ndg_rl.agents.algorithm import Algorithm
from ndg_rl.agents.protocol import TrainablePolicy
from ndg_rl.agents.return_weighting import resample_by_return
from ndg_rl.agents.settings import TrainSettings
from ndg_rl.corpus import Episode, Turn, read_episodes, sample_items
from ndg_rl.envs.simulator import Simulator
from ndg_rl.envs.transcripts import Transcript, generate_transcripts
from ndg_rl.errors import InputError, PluginError
from ndg_rl.jobs.ranks import Ranks
from ndg_rl.models.observations import to_tensordict_entries
from ndg_rl.models.streams import derive_seed, seeded
from ndg_rl.tasks.runner import DEMONSTRATOR

_MAX_DIALOGUE_COUNT, _MAX_REPLIES_PER_DIALOGUE = 50_000, 4
_DEMONSTRATION_BATCH_SIZE, _MAX_DEMONSTRATION_ATTEMPTS = 8, 10

type _Example = tuple[Episode, int]
"""An episode, and the index of the turn to predict."""


def _split_examples(episodes: Iterable[Episode], max_replies: int | None = None) -> list[_Example]:
    """Return the first `max_replies` utterances of side 0 in each of `episodes`, including its tool calls."""
    return [
        (view, turn_index)
        for view in (episode.to_view(0) for episode in episodes)
        for turn_index in range(view.opener_turns, len(view.turns), 2)[:max_replies]
    ]


def _to_episode(transcript: Transcript) -> Episode:
    texts = enumerate((*transcript.opener, *transcript.texts), start=-len(transcript.opener))
    turns = tuple(Turn(transcript.speakers[index % 2], text) for index, text in texts)
    return Episode(
        turns,
        transcript.scenario,
        len(transcript.opener),
        transcript.last_moves,
        transcript.outcome,
        calls=transcript.calls,
    )


def _read_examples(data_directory: str, simulator: Simulator, settings: TrainSettings) -> list[_Example]:
    """Return the examples in the train split of `data_directory`, with its dialogues weighted and shuffled."""
    episodes: Iterable[Episode] = read_episodes(data_directory, "train", bool(simulator.scenarios))
    if simulator.scenarios:
        episodes = simulator.task_runner.select_demonstrations(episodes)
    selected_episodes = sample_items(episodes, _MAX_DIALOGUE_COUNT)
    if settings.warm_up_return_weight:
        selected_episodes = resample_by_return(selected_episodes, settings.warm_up_return_weight)
    random.Random(settings.seed).shuffle(selected_episodes)
    examples = _split_examples(selected_episodes, None if simulator.scenarios else _MAX_REPLIES_PER_DIALOGUE)
    if not examples:
        raise InputError(f"--data {data_directory} has no reply by side 0; --warm-up requires at least one.")
    return examples


class SupervisedFineTuning(Algorithm):
    """Maximum-likelihood training. An update is one optimizer step on `--warm-up-batch` replies, in epochs.

    Side 0's replies from one dialogue are consecutive examples, because they share a prompt prefix.
    """

    def __init__(
        self,
        simulator: Simulator,
        policy: TrainablePolicy,
        settings: TrainSettings,
        local_batch_size: int,
        ranks: Ranks,
    ) -> None:
        is_per_token = policy.is_per_token
        super().__init__(simulator, policy, replace(settings, options={}), local_batch_size)
        policy.is_per_token = is_per_token
        self._ranks, self._examples = ranks, None
        if settings.data and Path(settings.data).is_dir():
            self._examples = _read_examples(settings.data, simulator, settings)
        elif settings.warm_up_return_weight:
            raise InputError(
                f"--warm-up-return-weight {settings.warm_up_return_weight} requires --data to be a data directory "
                f"of logged dialogues; got {settings.data!r}."
            )
        elif DEMONSTRATOR not in simulator.task_runner.agent_scripts:
            raise InputError(
                f"--warm-up {settings.warm_up} requires --data to be a data directory, or a task that defines "
                f"`demonstrate`; got {settings.data!r}."
            )

    def _select_examples(self, update: int, seed: int) -> list[_Example]:
        """Return this rank's next examples of the data or, without data, of new dialogues of the demonstrator."""
        batch_size = self.local_batch_size
        if self._examples:
            offset = (update * self._ranks.world_size + self._ranks.rank) * batch_size
            return [
                self._examples[index % len(self._examples)] for index in range(offset, offset + batch_size)
            ]
        examples: list[_Example] = []
        for attempt in range(_MAX_DEMONSTRATION_ATTEMPTS * batch_size):
            transcripts = generate_transcripts(
                self.simulator, DEMONSTRATOR, _DEMONSTRATION_BATCH_SIZE, derive_seed(seed, attempt)
            )
            episodes = self.simulator.task_runner.select_demonstrations(map(_to_episode, transcripts))
            if len(examples := examples + _split_examples(episodes)) >= batch_size:
                return examples[:batch_size]
        raise PluginError(
            f"The task's `demonstrations` kept {len(examples)} replies of its `demonstrate`; expected {batch_size}."
        )

    def collect(self, update: int, seed: int) -> TensorDictBase:
        simulator, examples = self.simulator, self._select_examples(update, seed)
        histories = [
            tuple(text for _, text in episode.turns[:turn_index]) for episode, turn_index in examples
        ]
        replies = [episode.turns[turn_index].text for episode, turn_index in examples]
        scenarios = [episode.scenario for episode, _ in examples]
        dialogues = simulator.start(
            seeded(seed, np.arange(len(replies))),
            histories,
            scenarios=scenarios if simulator.scenarios or not self._examples else None,
        )
        observation = simulator.observe(dialogues)
        entries = self.policy.encode_examples(dialogues, observation, replies) | to_tensordict_entries(
            simulator.model, observation
        )
        self.statistics.add(replies=np.ones(len(replies)))
        return TensorDict(entries, [len(replies)], simulator.model.device)

    def forward(self, samples: TensorDictBase) -> Tensor:
        return -self.policy.compute_example_log_probs(samples).sum()
