"""The interface of everything that generates replies: LSTM agents, language models, functions and scripts."""

import os
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ndg_rl.decoding.candidates import Histories
from ndg_rl.decoding.settings import Decoding
from ndg_rl.decoding.utterances import Utterances
from ndg_rl.errors import InputError
from ndg_rl.kernels.packing import Indices
from ndg_rl.models.decoder import Decoder
from ndg_rl.models.encoder import Context
from ndg_rl.models.model import Model, SpeakerNames
from ndg_rl.models.streams import Keys


class DialogueBatch(Protocol):
    """The members of the simulator's `Dialogues` that a reply generator may read."""

    @property
    def histories(self) -> list[tuple[str, ...]]: ...
    @property
    def context(self) -> Context: ...
    @property
    def speaker_ids(self) -> Indices: ...
    @property
    def scenarios(self) -> NDArray[np.object_]: ...
    @property
    def states(self) -> NDArray[np.object_]: ...
    @property
    def sides(self) -> Indices: ...
    @property
    def is_encoded(self) -> bool: ...
    def get_brief_texts(self) -> list[str]: ...
    def get_brief_vectors(self) -> Tensor | None: ...


class ReplyGenerator:
    """The base class of agents and partners. A subclass implements `reply`; the other members have defaults.

    A generator that needs more of a dialogue than its text and its brief implements `generate_turns` instead.
    """

    label = "The agent"
    """The subject of error messages."""
    model: Model | None = None
    """The supervised model that the generator was trained with, or None if there is none."""
    decoder: Decoder | None = None
    """The LSTM decoder that generates the replies, or None if the generator is not an LSTM."""
    decoding: Decoding | None = None
    """The decoding settings of `decoder`, or None if there is none."""

    @property
    def rollout_decoding(self) -> Decoding | None:
        """The settings with which the simulator selects each turn by rollouts, or None if it calls `generate_turns`."""
        return self.decoding if self.decoding and self.decoding.decode == "rollouts" else None

    @property
    def definition(self) -> object:
        """The object whose fingerprint identifies the generator, or None if the task's fingerprint covers it."""
        return self

    def get_fingerprint_parts(self) -> dict[str, object] | None:
        """Return the named weights and settings that determine the replies, or None to inspect the attributes."""
        return None

    def reply(
        self,
        histories: Histories,
        speakers: SpeakerNames = None,
        addressees: SpeakerNames = None,
        keys: Keys | None = None,
        briefs: Sequence[str] | None = None,
    ) -> list[str]:
        """Return one reply for each of `histories`. A history is a list of texts, oldest first.

        `keys` holds the random key of each history and, in a task, `briefs` holds the speaker's brief.
        """
        raise InputError(f"{self.label} runs only inside the simulator, so it does not implement `reply`.")

    def __call__(self, *args: Any, **kwargs: Any) -> list[str]:
        """Call `reply`."""
        return self.reply(*args, **kwargs)

    def generate_turns(self, dialogues: DialogueBatch, keys: Keys, model: Model) -> Utterances:
        """Return the next turn of each of `dialogues`, in the vocabulary of `model`, the simulator's model."""
        texts = self.reply(dialogues.histories, keys=keys, briefs=dialogues.get_brief_texts())
        return Utterances.from_texts(model, texts)

    def using(self, **options: Any) -> ReplyGenerator:
        """Return a generator that shares these weights, with the decoding `options` overridden."""
        if options:
            raise InputError(
                f"{self.label} implements its own decoding, so it does not accept decoding options; got {options}."
            )
        return self

    def with_supervised_decoding(self, decoding_settings: Decoding) -> ReplyGenerator:
        """Return a copy that uses `decoding_settings` if this is a supervised model, and otherwise this generator."""
        return self

    def validate_speakers(self, speakers: SpeakerNames, addressees: SpeakerNames) -> None:
        """Raise `InputError` unless the generator can reply as `speakers` to `addressees`."""
        if speakers or addressees:
            raise InputError(
                f"{self.label} has no personas, so `speakers` and `addressees` must be None; "
                f"got {speakers!r:.80} and {addressees!r:.80}."
            )

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the generator to the directory `folder`, for `load_agent`."""
        raise InputError(f"{self.label} has no trained weights to save to {folder}.")
