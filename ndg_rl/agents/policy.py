"""The LSTM policy and the critic, as TorchRL modules."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor, nn
from torch.nn import functional

from ndg_rl.agents.protocol import TrainablePolicy
from ndg_rl.corpus import sample_items
from ndg_rl.decoding.agent import Agent, load_agent, require_lstm_agent
from ndg_rl.decoding.sampling import SampleOutput, Sampler, sample_utterances
from ndg_rl.decoding.settings import Decoding
from ndg_rl.decoding.utterances import Utterances
from ndg_rl.envs.dialogues import Dialogues
from ndg_rl.envs.simulator import BoolArray
from ndg_rl.errors import InputError
from ndg_rl.kernels.layers import Dense
from ndg_rl.kernels.packing import to_device
from ndg_rl.models.decoder import Condition
from ndg_rl.models.model import ModelSource, is_run
from ndg_rl.models.network import Observation
from ndg_rl.models.observations import from_arrays, get_observation_size
from ndg_rl.models.streams import Keys, seeded
from ndg_rl.models.tokenizer import END_TOKEN_ID, Tokens, compute_token_mask
from ndg_rl.models.tuned_decoder import copy_decoder, get_agent_weights, save_decoder
from ndg_rl.tasks.registry import TaskSource, load_task, load_task_model
from ndg_rl.tasks.runner import TaskRunner

_WHITENING_SCENARIO_COUNT = 256


class UtteranceDistribution(torch.distributions.Distribution):
    """The policy's distribution over actions, for a batch of observations."""

    def __init__(self, policy: Policy, observation: Observation, batch_shape: tuple[int, ...]) -> None:
        # Replies to the same state are scored as a prefix tree, which computes a shared prefix once.
        unique_observation, self._inverse_indices = observation.deduplicate_rows()
        self.policy, self._max_tokens = policy, policy.decoder.config.max_tokens
        self._unique_condition = policy.compute_condition(unique_observation)
        self._last_scored_tokens: Tokens | None = None
        super().__init__(torch.Size(batch_shape), torch.Size([self._max_tokens]), validate_args=False)

    @property
    def condition(self) -> Condition:
        if self._inverse_indices is None:
            return self._unique_condition
        return self._unique_condition.select_rows(
            to_device(self._inverse_indices, self.policy.decoder.device)
        )

    def _reduce_tokens(self, token_values: Tensor) -> Tensor:
        token_values = token_values.view(*self.batch_shape, self._max_tokens)
        return token_values if self.policy.is_per_token else token_values.sum(-1)

    def sample_with_log_prob(self, is_greedy: bool = False) -> tuple[Tensor, Tensor]:
        output = self.policy.sample_tokens(self.condition, is_greedy)
        actions = torch.as_tensor(output.tokens, device=output.log_probs.device)
        return actions.view(*self.batch_shape, -1), self._reduce_tokens(output.log_probs)

    @property
    def mode(self) -> Tensor:
        """The greedily decoded actions."""
        return self.sample_with_log_prob(is_greedy=True)[0]

    def sample(self, sample_shape: Any = ()) -> Tensor:
        actions = [self.sample_with_log_prob()[0] for _ in range(torch.Size(sample_shape).numel())]
        return torch.stack(actions).view(*sample_shape, *self.batch_shape, -1)

    def compute_token_log_probs(self, actions: Any, temperature: float | None = None) -> Tensor:
        """Return the teacher-forced `[..., T]` log-probabilities of `actions`, including the end token.

        Positions after the end token are 0 and have no gradient.
        """
        tokens = torch.as_tensor(actions).cpu().numpy().reshape(-1, self._max_tokens)
        self._last_scored_tokens = tokens
        log_probs = self.policy.decoder.compute_log_probs(
            self._unique_condition, tokens, self._inverse_indices, temperature or self.policy.temperature
        )
        return log_probs.view(*self.batch_shape, self._max_tokens)

    def log_prob(self, value: Any) -> Tensor:
        return self._reduce_tokens(self.compute_token_log_probs(value))

    def entropy(self) -> Tensor:
        """Return an unbiased entropy estimate from the tokens of the last scored actions, or of new samples."""
        policy, tokens = self.policy, self._last_scored_tokens
        if tokens is None:
            tokens = policy.sample_tokens(self.condition).tokens
        return self._reduce_tokens(
            policy.decoder.compute_entropies(self.condition, tokens, policy.temperature)
        )


class Policy(TrainablePolicy):
    """A trainable copy of the forward decoder of a model or an agent, with dropout disabled.

    Called on a TensorDict, it writes `"action"`, `"action_log_prob"` and `"token_mask"`, and it is an actor for
    TorchRL's losses. If `is_per_token` is true, log-probabilities are `[..., T]` instead of one per action.
    Pass the env's `task` to add a trainable input for briefs. If `seed` is None, torch's global generator is used.
    For a task without `draw`, also pass representative `scenarios`, whose briefs are used to whiten that input.
    """

    def __init__(
        self,
        model: ModelSource | Agent = None,
        temperature: float = 1.0,
        is_per_token: bool = False,
        seed: int | None = None,
        task: TaskSource = None,
        scenarios: Sequence[Any] | None = None,
    ) -> None:
        super().__init__()
        if isinstance(model, str | os.PathLike) and (is_run(model) or model == "rl"):
            model = require_lstm_agent(load_agent(model), "`Policy`")
        task_runner = TaskRunner(load_task(task))
        initial_agent = model if isinstance(model, Agent) else Agent(load_task_model(task_runner.task, model))
        self.model, initial_decoder = initial_agent.model, initial_agent.decoder
        self.decoder = copy_decoder(self.model, initial_decoder, use_briefs=task_runner.has_briefs)
        if initial_decoder.brief is None and self.decoder.brief is not None:
            if scenarios and not task_runner.has_draw:
                brief_texts = task_runner.get_briefs(sample_items(scenarios, _WHITENING_SCENARIO_COUNT))
            else:
                keys = seeded(0, np.arange(_WHITENING_SCENARIO_COUNT))
                brief_texts = task_runner.get_briefs(task_runner.draw_scenarios(keys))
            self.decoder.brief.fit_whitening(self.model.encode_briefs(brief_texts))
        if self.decoder.brief is not None:
            self.decoder.brief.requires_grad_(task_runner.has_briefs or task is None)
        self.temperature, self.is_per_token = temperature, is_per_token
        self.in_keys = ["observation", *["history"] * self.model.config.attends_to_words]
        self._seed, self._call_count = seed, 0

    def compute_condition(self, observation: Observation) -> Condition:
        if observation.brief is not None and self.decoder.brief is None:
            raise InputError(
                "`observation` contains a task's briefs, but this policy has no input for briefs. "
                "Pass the env's task, as in Policy(task=...)."
            )
        return self.model.network.build_forward_condition(observation, self.decoder)

    def sample_tokens(self, condition: Condition, is_greedy: bool = False) -> SampleOutput:
        self._call_count += 1
        row_indices = np.arange(len(condition.features))
        if self._seed is None:
            keys = seeded(int(torch.randint(2**62, ())), row_indices)
        else:
            keys = seeded(self._seed, 2**32 + self._call_count, row_indices)
        greedy_mask = row_indices >= 0 if is_greedy else None
        return sample_utterances(
            self.decoder, condition, keys, Sampler(self.temperature), greedy_mask=greedy_mask
        )

    @torch.no_grad()
    def sample(
        self,
        dialogues: Dialogues,
        observation: Observation,
        keys: Keys,
        greedy_mask: BoolArray | None = None,
        prefix: tuple[Sequence[str], int] | None = None,
    ) -> tuple[Utterances, dict[str, Any]]:
        forced_tokens = None if prefix is None else self.model.encode(prefix[0])[:, : prefix[1]]
        condition = self.compute_condition(observation)
        output = sample_utterances(
            self.decoder, condition, keys, Sampler(self.temperature), forced_tokens, greedy_mask
        )
        sample_entries = {
            "action": output.tokens,
            "action_log_prob": output.log_probs,
            "token_mask": compute_token_mask(output.tokens),
        }
        return Utterances.from_tokens(self.model, output.tokens), sample_entries

    def encode_examples(
        self, dialogues: Dialogues, observation: Observation, replies: Sequence[str]
    ) -> dict[str, Any]:
        return {"action": self.model.encode(replies)}

    def log_probs(self, samples: TensorDictBase, temperature: float | None = None) -> Tensor:
        return self.get_dist(samples).compute_token_log_probs(samples["action"], temperature)

    def distribution(self, observations: Any) -> UtteranceDistribution:
        """Return the action distribution for `observations` from a Gymnasium env or from `Simulator.observe`."""
        observation, batch_shape = from_arrays(self.model, observations)
        return UtteranceDistribution(self, observation, batch_shape)

    def _get_observations(self, tensordict: TensorDictBase) -> Any:
        state = tensordict["observation"]
        return {"state": state, "history": tensordict["history"]} if "history" in self.in_keys else state

    def get_dist(self, tensordict: TensorDictBase) -> UtteranceDistribution:
        return self.distribution(self._get_observations(tensordict))

    def compute_base_log_probs(self, samples: TensorDictBase) -> Tensor:
        network, tokens = self.model.network, samples["action"].cpu().numpy()
        observation = from_arrays(self.model, self._get_observations(samples))[0]
        unique_observation, inverse_indices = observation.deduplicate_rows()
        condition = network.build_forward_condition(unique_observation)
        return network.decoder.compute_log_probs(condition, tokens, inverse_indices, self.temperature).sum(1)

    def find_truncated_replies(self, sample_entries: Mapping[str, Any]) -> BoolArray:
        return sample_entries["action"][:, -1] != END_TOKEN_ID

    @torch.no_grad()
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        actions, log_probs = self.get_dist(tensordict).sample_with_log_prob(
            is_greedy=interaction_type() not in (None, InteractionType.RANDOM)
        )
        token_mask = torch.as_tensor(compute_token_mask(actions.cpu().numpy()), device=actions.device)
        return tensordict.update(dict(zip(self.out_keys, (actions, log_probs, token_mask), strict=True)))

    def agent(self, **decoding_options: Any) -> Agent:
        """Return an agent with a frozen copy of the weights. `decoding_options` are fields of `Decoding`."""
        decoding_settings = Decoding(temperature=self.temperature).with_options(**decoding_options)
        return Agent(self.model, copy_decoder(self.model, self.decoder, is_frozen=True), decoding_settings)

    def get_trainable_weights(self) -> dict[str, Tensor]:
        return get_agent_weights(self.decoder)

    def write_weights(self, run_directory: Path) -> None:
        save_decoder(self.decoder, run_directory)


class Critic(TensorDictModuleBase):
    """A value network that computes `"state_value"` from `"observation"`. Its initial output is 0.

    If `use_elapsed` is true, it also reads `"elapsed"`, the turn count as a fraction of the turn limit. The remaining
    return depends on that fraction, which the observation does not contain.
    """

    def __init__(
        self,
        model: ModelSource = None,
        hidden_size: int = 128,
        seed: int = 0,
        use_elapsed: bool = False,
        task: TaskSource = None,
    ) -> None:
        super().__init__()
        task_runner = TaskRunner(load_task(task))
        model = load_task_model(task_runner.task, model)
        self.in_keys, self.out_keys = ["observation", *["elapsed"] * use_elapsed], ["state_value"]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.hidden, self.value = (
                Dense(get_observation_size(model, task_runner.has_briefs), hidden_size),
                nn.Linear(hidden_size, 1),
            )
            self.clock = Dense(1, hidden_size, use_bias=False) if use_elapsed else None
        nn.init.zeros_(self.value.weight)
        nn.init.zeros_(self.value.bias)
        self.to(model.device)

    def estimate_values(self, samples: TensorDictBase) -> Tensor:
        """Return the `[..., 1]` state values of `samples`."""
        # No custom kernel is used, because TorchRL's estimators call this under `vmap`.
        activations = functional.linear(samples["observation"], self.hidden.weight, self.hidden.bias)
        if self.clock is not None:
            activations = activations + samples["elapsed"][..., None] * self.clock.weight[:, 0]
        return self.value(activations.relu())

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict.set("state_value", self.estimate_values(tensordict))
