"""A Hugging Face language model, wrapped as a function from histories to replies."""

import re
from collections.abc import Sequence
from typing import Any

from ndg_rl.decoding.candidates import Histories
from ndg_rl.decoding.language_agent import ChatSettings, LanguageModelSpeaker
from ndg_rl.kernels.precision import resolve_device
from ndg_rl.models.language_model import LanguageModel
from ndg_rl.models.model import SpeakerNames
from ndg_rl.models.streams import Keys
from ndg_rl.settings import parse_settings

_COMPLETE_SENTENCES_PATTERN = re.compile(r".*(?:[.!?](?=\s|$)|[\u3002\uff01\uff1f])")


class ChatModel(LanguageModelSpeaker):
    """Generates the next turn of each history with the model `name`. `settings` are fields of `ChatSettings`.

    A reply depends only on its history, its brief and the settings, not on earlier calls or global random state.
    """

    def __init__(self, name: str, device: str = "auto", precision: str = "auto", **settings: Any) -> None:
        self.__name__ = f"hf:{name}"
        chat_settings = parse_settings(ChatSettings, settings, "ChatModel")
        torch_device = resolve_device(device)
        if precision == "auto" and torch_device.type == "cpu":
            precision = "fp32"
        super().__init__(LanguageModel(name, torch_device, precision), chat_settings)

    def reply(
        self,
        histories: Histories,
        speakers: SpeakerNames = None,
        addressees: SpeakerNames = None,
        keys: Keys | None = None,
        briefs: Sequence[str] | None = None,
    ) -> list[str]:
        """Return one trimmed reply per history, ignoring `keys`. A history may also be a single message."""
        if not isinstance(histories, str):
            histories = [[history] if isinstance(history, str) else history for history in histories]
        return [*map(trim_reply, super().reply(histories, speakers, addressees, briefs=briefs))]

    def __call__(self, histories: Sequence[Sequence[str]], briefs: Sequence[str] | None = None) -> list[str]:
        return self.reply(histories, briefs=briefs)


def trim_reply(text: str) -> str:
    """Return the first line of `text`, without an incomplete sentence that follows a complete one."""
    first_line = text.strip().partition("\n")[0].strip().strip('"')
    match = _COMPLETE_SENTENCES_PATTERN.match(first_line)
    return match[0] if match else first_line
