"""A user's function from histories to replies, as a `ReplyGenerator`."""

import inspect
from collections.abc import Callable, Sequence

from ndg_rl.decoding.candidates import Histories
from ndg_rl.decoding.protocol import ReplyGenerator
from ndg_rl.errors import InputError, PluginError
from ndg_rl.models.model import SpeakerNames
from ndg_rl.models.streams import Keys
from ndg_rl.plugins import get_plugin_name, load_object, wrap_plugin_errors

ReplyFunction = Callable[[list[list[str]]], Sequence[str]]
"""A function from a batch of histories, each a list of texts with the oldest first, to one reply per history.

If the function has a parameter `briefs`, it also receives the speaker's brief for each history.
"""


class FunctionAgent(ReplyGenerator):
    """Calls `function` and validates its replies. `role` and `name` identify it in error messages."""

    def __init__(self, function: ReplyFunction, role: str = "agent", name: str | None = None) -> None:
        self.function, self.label = function, f"The {role} '{name or get_plugin_name(function)}'"
        try:
            self._parameter_names = set(inspect.signature(function).parameters)
        except TypeError, ValueError:
            self._parameter_names = set()

    @property
    def definition(self) -> object:
        return self.function

    def reply(
        self,
        histories: Histories,
        speakers: SpeakerNames = None,
        addressees: SpeakerNames = None,
        keys: Keys | None = None,
        briefs: Sequence[str] | None = None,
    ) -> list[str]:
        self.validate_speakers(speakers, addressees)
        optional_arguments = {"briefs": briefs or [""] * len(histories), "keys": keys}
        arguments = {name: optional_arguments[name] for name in self._parameter_names & {*optional_arguments}}
        with wrap_plugin_errors(self.label):
            replies = self.function([list(history) for history in histories], **arguments)
            is_list = hasattr(replies, "__iter__") and not isinstance(replies, str | dict)
            texts = list(replies) if is_list else None
        if texts is None or len(texts) != len(histories) or not all(isinstance(text, str) for text in texts):
            raise PluginError(
                f"{self.label} must return a list with one string for each of {len(histories)} histories, "
                f"not {replies!r:.120}."
            )
        return [str(text) for text in texts]


def to_reply_generator(value: object, role: str = "agent", name: str | None = None) -> ReplyGenerator:
    """Return `value` if it is a `ReplyGenerator`, and a `FunctionAgent` if it is a function."""
    if isinstance(value, ReplyGenerator):
        return value
    if not callable(value):
        raise InputError(
            f"{name} is not a function from histories to replies; its type is {type(value).__name__}."
            if name
            else f"The {role} must be a name, a directory, an Agent or a function; got {value!r:.80}."
        )
    return FunctionAgent(value, role, name)


def load_plugin_agent(spec: str, role: str = "agent") -> ReplyGenerator:
    """Execute the file of `spec`, which has the form `file.py:name`, and return that function or agent."""
    return to_reply_generator(load_object(spec), role, spec)
