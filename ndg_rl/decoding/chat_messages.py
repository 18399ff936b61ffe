"""Conversion of a history to chat messages, the format of chat APIs and of language-model trainers."""

from collections.abc import Sequence

from ndg_rl.models.chat_template import FIRST_USER_TURN

ChatMessage = dict[str, str]


def build_chat_messages(history: Sequence[str], system_message: str) -> list[ChatMessage]:
    """Return the prompt of the next speaker of `history`. The last turn has the user role, and roles alternate.

    Many chat templates require that the user speaks first, so `FIRST_USER_TURN` precedes a history of even length.
    """
    turns = [FIRST_USER_TURN, *history] if len(history) % 2 == 0 else history
    return [{"role": "system", "content": system_message}] * bool(system_message) + [
        {"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)
    ]
