"""A pretrained language model as the policy. Only its LoRA adapter is trained."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from tensordict import TensorDictBase
from torch import Tensor

from ndg_rl.agents.protocol import TrainablePolicy
from ndg_rl.agents.settings import TrainSettings
from ndg_rl.decoding.language_agent import ChatSettings, LanguageAgent
from ndg_rl.decoding.protocol import ReplyGenerator
from ndg_rl.decoding.utterances import Utterances
from ndg_rl.envs.dialogues import Dialogues
from ndg_rl.envs.simulator import BoolArray, Simulator
from ndg_rl.errors import InputError, import_extra
from ndg_rl.kernels.precision import resolve_fastest_device
from ndg_rl.kernels.token_tree import group_by_prefix
from ndg_rl.models.adapter import Adapter
from ndg_rl.models.frozen_layers import find_frozen_layers
from ndg_rl.models.language_model import MAX_SCORING_NODES, Generator, LanguageModel
from ndg_rl.models.model import Model
from ndg_rl.models.network import Observation
from ndg_rl.models.streams import Keys, draw_uniforms
from ndg_rl.models.tokenizer import pad_rows

_OPENER_TURN_COUNT = 8
_SAMPLING_BATCH_SIZE = 256


class LanguagePolicy(TrainablePolicy):
    """A language-model policy. A sample stores its prompt and reply token ids, so scoring never retokenizes.

    All earlier turns are in the prompt, whose tokens are not scored.
    """

    has_shared_prompts = True
    scoring_batch_size = None  # `compute_log_probs` forms its own batches, by shared prefix.

    def __init__(
        self, agent: LanguageAgent, temperature: float, model: Model, trained_layer_count: int | None = None
    ) -> None:
        """Initialize the policy. `model` is the simulator's, whose tokenizer encodes the utterances.

        RL trains only the top `trained_layer_count` layers, if the architecture allows that. None means all.
        """
        super().__init__()
        self.model = model
        self.language_agent, self.network, self.temperature = agent, agent.adapter.network, temperature
        self.in_keys = ["prompt", "prompt_length"]
        language_model = agent.language_model
        self._frozen_layers = (
            find_frozen_layers(language_model.network, trained_layer_count)
            if trained_layer_count and language_model.use_token_trees
            else None
        )
        self.clear_cache()

    def clear_cache(self) -> None:
        self._generator = Generator(
            self.language_agent.language_model, _SAMPLING_BATCH_SIZE, self._frozen_layers
        )

    def _build_entries(self, prompts: list[list[int]], replies: list[list[int]]) -> dict[str, Any]:
        max_tokens = self.language_agent.settings.max_tokens
        return {
            "prompt": pad_rows(prompts, self.language_agent.language_model.context_length),
            "prompt_length": np.array([*map(len, prompts)]),
            "action": pad_rows(replies, max_tokens),
            "token_mask": np.arange(max_tokens) < np.array([*map(len, replies)])[:, None],
        }

    def sample(
        self,
        dialogues: Dialogues,
        observation: Observation,
        keys: Keys,
        greedy_mask: BoolArray | None = None,
        prefix: tuple[Sequence[str], int] | None = None,
    ) -> tuple[Utterances, dict[str, Any]]:
        agent = self.language_agent
        prompts = agent.encode_prompts(dialogues.histories, dialogues.get_brief_texts())
        forced_prefixes = prefix and [tokens[: prefix[1]] for tokens in agent.encode_replies(prefix[0])]
        greedy_mask = np.zeros(len(keys), bool) if greedy_mask is None else greedy_mask
        uniform_draws = draw_uniforms(keys, agent.settings.max_tokens)
        output = self._generator(prompts, uniform_draws, self.temperature, greedy_mask, forced_prefixes)
        utterances = Utterances.from_texts(self.model, agent.decode_replies(output.tokens))
        return utterances, self._build_entries(prompts, output.tokens) | {"action_log_prob": output.log_probs}

    def encode_examples(
        self, dialogues: Dialogues, observation: Observation, replies: Sequence[str]
    ) -> dict[str, Any]:
        prompts = self.language_agent.encode_prompts(dialogues.histories, dialogues.get_brief_texts())
        return self._build_entries(prompts, self.language_agent.encode_replies(replies))

    def _compute_log_probs(
        self, samples: TensorDictBase, temperature: float, generator: Generator | None
    ) -> Tensor:
        actions = samples["action"]
        log_probs = self.language_agent.language_model.compute_log_probs(
            *_get_token_rows(samples), actions.shape[-1], temperature, generator
        )
        return log_probs.view(actions.shape).to(actions.device)

    def log_probs(self, samples: TensorDictBase, temperature: float | None = None) -> Tensor:
        return self._compute_log_probs(samples, temperature or self.temperature, self._generator)

    def compute_example_log_probs(self, samples: TensorDictBase) -> Tensor:
        return self._compute_log_probs(samples, 1.0, None)

    def split_micro_batches(self, samples: TensorDictBase) -> Sequence[TensorDictBase]:
        """Group `samples` by shared prefix, into token trees that need no activation checkpointing."""
        if samples.ndim > 1:
            return super().split_micro_batches(samples)
        inputs = [[*prompt, *reply][:-1] for prompt, reply in zip(*_get_token_rows(samples), strict=True)]
        max_rows = self.micro_batch_size or len(inputs)
        return [samples[rows] for rows, _ in group_by_prefix(inputs, MAX_SCORING_NODES, max_rows)]

    def compute_base_log_probs(self, samples: TensorDictBase) -> Tensor:
        with self.network.disable_adapter():
            return self._compute_log_probs(samples, self.temperature, self._generator).sum(-1)

    def find_truncated_replies(self, sample_entries: Mapping[str, Any]) -> BoolArray:
        end_tokens = [*self.language_agent.language_model.end_tokens]
        return sample_entries["token_mask"][:, -1] & ~np.isin(sample_entries["action"][:, -1], end_tokens)

    def agent(self, **decoding_options: Any) -> LanguageAgent:
        """Return an agent that shares the policy's weights. Call this again after further training."""
        adapter, model = self.language_agent.adapter, self.language_agent.model
        settings = replace(self.language_agent.settings, temperature=self.temperature)
        return LanguageAgent(adapter, settings, model, self.temperature).using(**decoding_options)

    def get_trainable_weights(self) -> dict[str, Tensor]:
        return self.language_agent.adapter.get_weights()

    def get_metadata(self) -> dict[str, Any]:
        agent = self.language_agent
        return {"chat": asdict(agent.settings), "revision": agent.language_model.revision}

    def write_weights(self, run_directory: Path) -> None:
        self.language_agent.adapter.save(run_directory)


def _get_token_rows(samples: TensorDictBase) -> tuple[list[list[int]], list[list[int]]]:
    """Return the prompts and the replies of the flattened `samples`, without padding."""
    flat_samples = samples.reshape(-1)
    prompts, replies = (
        [row[:length].tolist() for row, length in zip(tokens.cpu().numpy(), lengths.tolist(), strict=True)]
        for tokens, lengths in (
            (flat_samples["prompt"], flat_samples["prompt_length"]),
            (flat_samples["action"], flat_samples["token_mask"].sum(-1)),
        )
    )
    return prompts, replies


def build_language_policy(
    initial_agent: ReplyGenerator | None,
    settings: TrainSettings,
    simulator: Simulator,
    device: str,
    base_revision: str | None,
) -> LanguagePolicy:
    """Return a policy that continues `initial_agent`, the agent of `--init`, or else has a new adapter."""
    window_size = 2 * simulator.max_turns + _OPENER_TURN_COUNT
    if initial_agent is None:
        import_extra("peft", "peft")
        model_name = (settings.policy or "").removeprefix("hf:")
        base_model = LanguageModel(
            model_name, resolve_fastest_device(device), settings.precision, base_revision
        )
        adapter = Adapter(base_model, settings.lora_rank, settings.seed)
        chat_settings = ChatSettings(window=window_size)
    elif isinstance(initial_agent, LanguageAgent):
        adapter, inherited_settings = initial_agent.adapter, initial_agent.settings
        # The history window of the --init agent never shrinks. None is unlimited.
        inherited_window = inherited_settings.window and max(inherited_settings.window, window_size)
        chat_settings = replace(inherited_settings, temperature=0.0, seed=0, window=inherited_window)
    else:
        raise InputError(
            f"--policy is {settings.policy!r}, which does not match the agent of --init {settings.init}; "
            "expected a language-model agent."
        )
    system_message = ChatSettings.system if settings.system is None else settings.system
    chat_settings = replace(chat_settings, system=system_message, max_tokens=settings.reply_tokens)
    trained_model = None if simulator.is_text_only else simulator.model
    agent = LanguageAgent(adapter, chat_settings, trained_model, settings.temperature)
    return LanguagePolicy(agent, settings.temperature, simulator.model, settings.trained_layers)
