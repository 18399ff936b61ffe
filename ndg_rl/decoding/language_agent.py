"""Reply generation with a pretrained language model: prompt construction, sampling and detokenization."""

import copy
import os
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from ndg_rl import storage
from ndg_rl.decoding.candidates import Histories
from ndg_rl.decoding.protocol import ReplyGenerator
from ndg_rl.errors import InputError
from ndg_rl.jobs.destination import Destination, lock_output_directory
from ndg_rl.models.adapter import Adapter
from ndg_rl.models.chat_template import ChatTemplate, Prompt
from ndg_rl.models.language_model import Generator, LanguageModel
from ndg_rl.models.model import Model, SpeakerNames, require_histories
from ndg_rl.models.pretrained_source import store_location
from ndg_rl.models.streams import Keys, draw_uniforms, seeded
from ndg_rl.models.tuned_decoder import RUN_FILES
from ndg_rl.settings import Settings, bounded_field


@dataclass(frozen=True)
class ChatSettings(Settings):
    """Prompt and generation settings of a language model."""

    system: str = "You are chatting with a friend. Reply in one short sentence."
    """The system message. It may be empty. A task's brief replaces it."""
    max_tokens: int = bounded_field(24, low=1)
    """The maximum length of a reply, in the language model's tokens."""
    temperature: float = bounded_field(0.0, low=0)
    """The sampling temperature. 0 selects greedy decoding."""
    seed: int = 0
    """The random seed. Together with the history, it determines a sampled reply."""
    window: int | None = bounded_field(None, low=1)
    """The maximum number of turns in a prompt. None includes all turns that fit the context length."""
    batch: int = bounded_field(64, low=1)
    """The number of histories per generation batch."""


def resolve_temperature(
    current_temperature: float,
    sampling_temperature: float,
    /,
    decode: str | None = None,
    temperature: float | None = None,
    **extra_options: Any,
) -> float:
    """Return the temperature that the options of a language model's `using` select."""
    if extra_options or decode not in (None, "greedy", "sample") or (decode == "greedy" and temperature):
        options = {"decode": decode, "temperature": temperature, **extra_options}
        raise InputError(
            "A language model supports `decode='greedy'`, or `decode='sample'` with a `temperature`, "
            f"and takes no other option; got {options}."
        )
    if temperature is not None:
        return temperature
    return {None: current_temperature, "greedy": 0.0, "sample": sampling_temperature}[decode]


class LanguageModelSpeaker(ReplyGenerator):
    """Generates the next turn of each history. `using(decode="sample")` samples at `sampling_temperature`."""

    label = "A language model"

    def __init__(
        self, language_model: LanguageModel, settings: ChatSettings, sampling_temperature: float = 1.0
    ) -> None:
        settings.require_range("max_tokens", high=language_model.context_length // 2)
        self.language_model, self.settings = language_model, settings
        self.sampling_temperature = sampling_temperature
        self.tokenizer, self.network = language_model.tokenizer, language_model.network
        self.generator = Generator(language_model, settings.batch)
        self._template = self._create_template()

    @property
    def template(self) -> ChatTemplate:
        """The chat template. It is rebuilt after an assignment to `tokenizer.chat_template`."""
        if self._template.source != self.tokenizer.chat_template:
            self._template = self._create_template()
        return self._template

    def _create_template(self) -> ChatTemplate:
        """Create the chat template, with an empty reasoning block as its prefill if the model would open one.

        Some models open a reasoning block that their template does not show.
        """
        template = ChatTemplate(self.tokenizer)
        for token_id, empty_block in template.find_reasoning_blocks().items():
            prompt = template.build_prompt("", ["Hello."], self.language_model.context_length - 1)
            with torch.no_grad():
                if self.language_model.compute_log_probs([prompt.token_ids], [[token_id]], 1).exp() > 0.5:
                    return ChatTemplate(self.tokenizer, prefill=empty_block)
        return template

    def get_fingerprint_parts(self) -> dict[str, object]:
        return {"revision": self.language_model.revision, "adapter": None, "chat": self.settings}

    def _build_prompt(self, history: Sequence[str], brief: str) -> Prompt:
        settings = self.settings
        turns = history if settings.window is None else history[-settings.window :]
        max_prompt_tokens = self.language_model.context_length - settings.max_tokens
        return self.template.build_prompt(brief or settings.system, turns, max_prompt_tokens)

    def format_prompt(self, history: Sequence[str], brief: str = "") -> str:
        """Return the prompt text for `history` and `brief`. The last turn always has the user role."""
        return self._build_prompt(history, brief).text

    def encode_prompts(
        self, histories: Sequence[Sequence[str]], briefs: Sequence[str] | None = None
    ) -> list[list[int]]:
        """Return the prompt token ids for `histories`, dropping the oldest turns until a reply fits the context."""
        prompt_inputs = list(zip(map(tuple, histories), briefs or [""] * len(histories), strict=True))
        token_ids = {
            prompt_input: self._build_prompt(*prompt_input).token_ids
            for prompt_input in dict.fromkeys(prompt_inputs)
        }
        return [token_ids[prompt_input] for prompt_input in prompt_inputs]

    def encode_replies(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the token ids that the model would generate for each of `texts`, including the end token."""
        end_tokens, max_tokens = self.language_model.end_tokens, self.settings.max_tokens
        return [self.template.encode_reply(text, end_tokens, max_tokens) for text in texts]

    def decode_replies(self, token_rows: Sequence[Sequence[int]]) -> list[str]:
        return [self.template.decode_reply(row) for row in token_rows]

    def reply(
        self,
        histories: Histories,
        speakers: SpeakerNames = None,
        addressees: SpeakerNames = None,
        keys: Keys | None = None,
        briefs: Sequence[str] | None = None,
    ) -> list[str]:
        """Return one reply per history. Without `keys`, `settings.seed` and the prompt determine a sample."""
        self.validate_speakers(speakers, addressees)
        require_histories(histories)
        prompts, settings = self.encode_prompts(histories, briefs), self.settings
        if keys is None:
            keys = seeded(settings.seed, [zlib.crc32(np.array(prompt).tobytes()) for prompt in prompts])
        is_greedy = np.full(len(prompts), not settings.temperature)
        return self.decode_replies(
            self.generator(
                prompts, draw_uniforms(keys, settings.max_tokens), settings.temperature or 1, is_greedy
            ).tokens
        )

    def using(self, **options: Any) -> Self:
        """Return a copy that shares the weights, with `decode` ("greedy" or "sample") or `temperature` changed."""
        temperature = resolve_temperature(self.settings.temperature, self.sampling_temperature, **options)
        clone = copy.copy(self)
        clone.settings = replace(self.settings, temperature=temperature)
        return clone


class LanguageAgent(LanguageModelSpeaker):
    """A language model with a trained adapter. `model` is the LSTM that its training used, or None."""

    def __init__(
        self, adapter: Adapter, settings: ChatSettings, model: Model | None, sampling_temperature: float
    ) -> None:
        # The prompt format is derived from the base model, so that training never changes it.
        with adapter.network.disable_adapter():
            super().__init__(adapter.model, settings, sampling_temperature)
        self.adapter, self.model = adapter, model

    def get_fingerprint_parts(self) -> dict[str, object]:
        return super().get_fingerprint_parts() | {"adapter": self.adapter.get_weights()}

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the adapter, the chat settings and any `model` to the directory `folder`, for `load_agent`."""
        destination = Destination(Path(folder), "run", RUN_FILES, overwrite=overwrite)
        with lock_output_directory(destination) as run_directory:
            if self.model is not None:
                self.model.save(run_directory / "model")
            self.adapter.save(run_directory)
            policy = f"hf:{store_location(self.language_model.name, run_directory)}"
            settings = {"policy": policy, "temperature": self.sampling_temperature, "openers": "any"}
            storage.write_manifest(
                run_directory, "run", {"settings": settings, "chat": asdict(self.settings)}
            )
