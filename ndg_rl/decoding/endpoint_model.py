"""A chat model behind an OpenAI-compatible API, as an agent or a partner."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from ndg_rl.decoding.candidates import Histories
from ndg_rl.decoding.chat_messages import build_chat_messages
from ndg_rl.decoding.chat_model import trim_reply
from ndg_rl.decoding.language_agent import ChatSettings, resolve_temperature
from ndg_rl.decoding.protocol import ReplyGenerator
from ndg_rl.endpoint import ENDPOINT_PREFIX, request_completions, require_endpoint
from ndg_rl.models.model import SpeakerNames, require_histories
from ndg_rl.models.streams import Keys, fold_in, seeded
from ndg_rl.settings import Settings, bounded_field, parse_settings


@dataclass(frozen=True)
class EndpointSettings(Settings):
    system: str = ChatSettings.system
    """The system message. It may be empty. A task's brief replaces it."""
    max_tokens: int = bounded_field(256, low=1)
    """The maximum length of a reply, including any reasoning, in the chat model's tokens."""
    temperature: float = bounded_field(1.0, low=0)
    """The sampling temperature. 0 selects greedy decoding."""
    seed: int = 0
    """The random seed. Together with a dialogue's random key, it determines the seed of a request."""
    extra_body: dict[str, Any] = field(default_factory=dict)
    """Additional fields of each request, such as `{"reasoning_effort": "low"}`."""


class EndpointModel(ReplyGenerator):
    """Generates turns with the model `name` at `OPENAI_BASE_URL`. `settings` are fields of `EndpointSettings`."""

    def __init__(self, name: str, **settings: Any) -> None:
        self.name, self.__name__ = name, f"{ENDPOINT_PREFIX}{name}"
        self.label = f"The chat model '{self.__name__}'"
        self.settings = parse_settings(EndpointSettings, settings, "EndpointModel")
        self._used_key_count = 0
        require_endpoint(name)

    @property
    def definition(self) -> object:
        return self.name, self.settings

    def reply(
        self,
        histories: Histories,
        speakers: SpeakerNames = None,
        addressees: SpeakerNames = None,
        keys: Keys | None = None,
        briefs: Sequence[str] | None = None,
    ) -> list[str]:
        """Return one single-line reply per history. Without `keys`, every row of every call has a new seed."""
        self.validate_speakers(speakers, addressees)
        require_histories(histories)
        settings = self.settings
        if keys is None:
            keys = seeded(0, self._used_key_count + np.arange(len(histories)))
            self._used_key_count += len(histories)
        # Some servers accept only 32-bit signed seeds.
        seeds = (fold_in(keys, settings.seed % 2**63) >> np.uint64(33)).tolist()
        bodies = [
            {
                "temperature": settings.temperature,
                "max_completion_tokens": settings.max_tokens,
                **settings.extra_body,
                "messages": build_chat_messages(history, brief or settings.system),
                "seed": seed,
            }
            for history, brief, seed in zip(histories, briefs or [""] * len(histories), seeds, strict=True)
        ]
        # Lines are joined instead of dropped, because chat models often end with a question on a separate line.
        return [
            (trim_reply if is_truncated else str)(" ".join(text.split()))
            for text, is_truncated in request_completions(self.name, bodies)
        ]

    def using(self, **options: Any) -> Self:
        """Return a copy with `decode` ("greedy" or "sample") or `temperature` changed."""
        clone, temperature = copy.copy(self), self.settings.temperature
        clone.settings = replace(
            self.settings, temperature=resolve_temperature(temperature, temperature or 1.0, **options)
        )
        return clone
