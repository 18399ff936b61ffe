"""The `Agent` class, which pairs a frozen decoder with decoding settings, and its loader."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ndg_rl import storage
from ndg_rl.decoding import methods
from ndg_rl.decoding.candidates import Candidate, Histories, rank_candidates
from ndg_rl.decoding.chat_model import ChatModel
from ndg_rl.decoding.endpoint_model import EndpointModel
from ndg_rl.decoding.hypotheses import Hypotheses, Objective
from ndg_rl.decoding.language_agent import ChatSettings, LanguageAgent
from ndg_rl.decoding.protocol import DialogueBatch, ReplyGenerator
from ndg_rl.decoding.settings import Decoding, split_method_suffix
from ndg_rl.decoding.utterances import Utterances
from ndg_rl.endpoint import ENDPOINT_PREFIX
from ndg_rl.errors import InputError, MissingPathError
from ndg_rl.jobs.destination import Destination, lock_output_directory
from ndg_rl.jobs.tensor_file import get_named_tensors
from ndg_rl.kernels.packing import Indices
from ndg_rl.kernels.precision import resolve_fastest_device
from ndg_rl.models.adapter import load_adapter
from ndg_rl.models.decoder import Decoder
from ndg_rl.models.encoder import Context
from ndg_rl.models.model import (
    BUNDLED_DIRECTORY,
    Model,
    ModelSource,
    SpeakerNames,
    has_model,
    is_run,
    load_model,
)
from ndg_rl.models.network import Observation
from ndg_rl.models.observations import from_arrays
from ndg_rl.models.streams import Keys, seeded
from ndg_rl.models.tokenizer import Tokens
from ndg_rl.models.tuned_decoder import RUN_FILES, load_decoder, save_decoder
from ndg_rl.settings import parse_settings, require_range

_REPLY_BATCH_SIZE = 2048


class Agent(ReplyGenerator):
    """Generates actions for env observations, or replies for text histories.

    Sampling is deterministic given `seed` and the sequence of earlier calls.
    """

    model: Model
    decoder: Decoder
    decoding: Decoding

    def __init__(
        self,
        model: Model,
        decoder: Decoder | None = None,
        decoding: Decoding | None = None,
        seed: int = 0,
    ) -> None:
        self.model = model
        self.decoder = decoder or model.network.decoder
        self.decoding = decoding or Decoding()
        self.seed, self._used_key_count = seed, 0

    def get_fingerprint_parts(self) -> dict[str, object]:
        return {"model": self.model, "decoder": get_named_tensors(self.decoder), "decoding": self.decoding}

    def with_supervised_decoding(self, decoding_settings: Decoding) -> Agent:
        is_supervised = self.decoder is self.model.network.decoder
        return Agent(self.model, None, decoding_settings, self.seed) if is_supervised else self

    def validate_speakers(self, speakers: SpeakerNames, addressees: SpeakerNames) -> None:
        if addressees is not None and self.model.config.persona != "speaker-addressee":
            raise InputError(
                "--addressee needs a model that was trained with --persona speaker-addressee; "
                f"this model's persona is {self.model.config.persona!r}."
            )
        self.model.get_speaker_pair_ids(speakers, addressees, 1)

    def using(self, **options: Any) -> Agent:
        """Return an agent that shares these weights, with the `Decoding` fields in `options` overridden.

        An example is `agent.using(decode="greedy")`.
        """
        return Agent(self.model, self.decoder, self.decoding.with_options(**options), self.seed)

    def _generate_keys(self, row_count: int) -> Keys:
        self._used_key_count += row_count
        # The label 2**32 separates these random streams from those of an env with the same seed.
        return seeded(self.seed, 2**32, np.arange(self._used_key_count - row_count, self._used_key_count))

    def act(self, observation: Any, message: str | Sequence[str] | None = None) -> Tokens:
        """Return the `[T]` action for one `observation`, or the `[B, T]` actions for a batch.

        mmi-bidi also requires `message`, the last turn of each dialogue, which is the env's `info["heard"]`.
        """
        observation_batch, batch_shape = from_arrays(self.model, observation)
        messages = None if observation_batch.history is None else observation_batch.history[:, -1]
        if message is not None:
            messages = self.model.encode(np.array(message, object).ravel().tolist())
            if len(messages) != len(observation_batch.state):
                raise InputError(
                    "`message` must have one text per observation; "
                    f"got {len(messages)} messages for {len(observation_batch.state)} observations."
                )
        keys = self._generate_keys(len(observation_batch.state))
        return methods.decode_replies(
            self.model, self.decoder, observation_batch, messages, keys, self.decoding
        ).reshape(*batch_shape, -1)

    def generate_turns(self, dialogues: DialogueBatch, keys: Keys, model: Model) -> Utterances:
        """Decode from the encoder states of `dialogues` if this agent's model computed them, and else from text."""
        if dialogues.is_encoded and self.model.has_same_encoder(model):
            tokens = self._generate_tokens(
                dialogues.context, dialogues.speaker_ids, keys, dialogues.get_brief_vectors()
            )
            return Utterances.from_tokens(model, tokens)
        speakers, addressees = np.array(model.speakers)[dialogues.speaker_ids.T].tolist()
        known_addressees = [name if name in self.model.speakers else None for name in addressees]
        brief_texts = None if dialogues.get_brief_vectors() is None else dialogues.get_brief_texts()
        histories = [[*map(self.model.truncate_start, history)] for history in dialogues.histories]
        return Utterances.from_texts(
            model, self.reply(histories, speakers, known_addressees, keys, brief_texts)
        )

    def _generate_tokens(
        self, context: Context, speaker_ids: Indices, keys: Keys, brief_vectors: Tensor | None = None
    ) -> Tokens:
        """Return `[B, T]` reply tokens for a `context` and `brief_vectors` that were encoded by `self.model`."""
        return methods.decode_replies(
            *self._build_decoding_inputs(context, speaker_ids, brief_vectors), keys, self.decoding
        )

    def reply(
        self,
        histories: Histories,
        speakers: SpeakerNames = None,
        addressees: SpeakerNames = None,
        keys: Keys | None = None,
        briefs: Sequence[str] | None = None,
    ) -> list[str]:
        if briefs is not None and (isinstance(briefs, str) or len(briefs) != len(histories)):
            raise InputError(
                f"`briefs` must be a list with one brief for each of the {len(histories)} histories; "
                f"got {briefs!r:.80}."
            )
        keys, replies = self._generate_keys(len(histories)) if keys is None else keys, []
        for batch_slice, context, speaker_ids in self._encode_batches(histories, speakers, addressees):
            brief_vectors = None if briefs is None else self.model.encode_briefs(briefs[batch_slice])
            replies += self.model.decode(
                self._generate_tokens(context, speaker_ids, keys[batch_slice], brief_vectors)
            )
        return replies

    @property
    def objective(self) -> Objective:
        """The scoring objective by which this agent ranks replies."""
        return Objective.from_decoding(self.decoding, self.model.description.mmi)

    def generate_hypotheses(
        self, histories: Histories, speakers: SpeakerNames = None, addressees: SpeakerNames = None
    ) -> Iterator[Hypotheses]:
        """Yield unranked N-best lists of token rows, for one batch of `histories` at a time."""
        for _, context, speaker_ids in self._encode_batches(histories, speakers, addressees):
            yield from methods.generate_hypotheses(
                *self._build_decoding_inputs(context, speaker_ids),
                self._generate_keys(len(speaker_ids)),
                self.decoding,
            )

    def nbest(
        self,
        histories: Histories,
        speakers: SpeakerNames = None,
        addressees: SpeakerNames = None,
        count: int | None = None,
    ) -> list[list[Candidate]]:
        """Return the `count` highest-scoring replies for each of `histories`, or all if `count` is None."""
        if count is not None:
            require_range("the length of an N-best list", count, 1)
        return [
            nbest_list
            for hypotheses in self.generate_hypotheses(histories, speakers, addressees)
            for nbest_list in rank_candidates(
                hypotheses, self.model.decode(hypotheses.tokens), self.objective, count
            )
        ]

    def rerank(
        self,
        histories: Histories,
        candidates: Sequence[Sequence[str]],
        speakers: SpeakerNames = None,
        addressees: SpeakerNames = None,
    ) -> list[list[Candidate]]:
        """Score the `candidates` of each history under `objective`, and return them in descending order."""
        if len(candidates) != len(histories) or any(
            isinstance(texts, str) or not len(texts) for texts in candidates
        ):
            raise InputError(
                f"`candidates` must have one non-empty list of texts for each of the {len(histories)} histories; "
                f"got {candidates!r:.80}."
            )
        nbest_lists = []
        for batch_slice, context, speaker_ids in self._encode_batches(
            histories, speakers, addressees, max(map(len, candidates), default=1)
        ):
            texts = [text for candidate_texts in candidates[batch_slice] for text in candidate_texts]
            message_indices = np.repeat(
                np.arange(len(speaker_ids)),
                [len(candidate_texts) for candidate_texts in candidates[batch_slice]],
            )
            hypotheses = methods.score_replies(
                *self._build_decoding_inputs(context, speaker_ids),
                message_indices,
                self.model.encode(texts),
                self.objective,
            )
            nbest_lists += rank_candidates(hypotheses, texts, self.objective)
        return nbest_lists

    def _encode_batches(
        self,
        histories: Histories,
        speakers: SpeakerNames,
        addressees: SpeakerNames,
        replies_per_history: int = 1,
    ) -> Iterator[tuple[slice, Context, Indices]]:
        speaker_ids = self.model.get_speaker_pair_ids(speakers, addressees, len(histories))
        batch_size = max(_REPLY_BATCH_SIZE // replies_per_history, 1)
        for start_index in range(0, len(histories), batch_size):
            batch_slice = slice(start_index, start_index + batch_size)
            yield batch_slice, self.model.encode_histories(histories[batch_slice]), speaker_ids[batch_slice]

    def _build_decoding_inputs(
        self, context: Context, speaker_ids: Indices, brief_vectors: Tensor | None = None
    ) -> tuple[Model, Decoder, Observation, Tokens]:
        observation = self.model.network.build_observation(context, speaker_ids, brief_vectors)
        return self.model, self.decoder, observation, context.tokens[:, -1]

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the decoder weights, model and decoding settings to the directory `folder`, for `load_agent`."""
        destination = Destination(Path(folder), "run", RUN_FILES, overwrite=overwrite)
        with lock_output_directory(destination) as run_directory:
            self.model.save(run_directory / "model")
            save_decoder(self.decoder, run_directory)
            manifest_fields = {
                "decoding": asdict(self.decoding),
                "fingerprints": {"model": self.model.fingerprint},
            }
            storage.write_manifest(run_directory, "run", {"settings": {}, **manifest_fields})


def require_lstm_agent(agent: ReplyGenerator, caller: str) -> Agent:
    """Return `agent` if it is an LSTM, and otherwise raise an `InputError` that names `caller`."""
    if not isinstance(agent, Agent):
        raise InputError(
            f"{caller} requires an LSTM agent, and this agent is a language model or a function."
        )
    return agent


def get_default_agent_name(model: ModelSource) -> str:
    """Return the path of `model` if it is a run directory, and otherwise `"supervised"`."""
    return os.fspath(model) if isinstance(model, str | os.PathLike) and is_run(model) else "supervised"


def load_agent(
    source: str | os.PathLike[str] | None = None,
    *,
    model: ModelSource = None,
    device: str = "auto",
    precision: str = "auto",
    seed: int = 0,
    **decoding_options: Any,
) -> ReplyGenerator:
    """Load the agent at `source`: `"supervised"`, `"rl"`, a model or run directory, `"hf:NAME"` or `"openai:MODEL"`.

    `source` defaults to the agent of `model`. Other keywords are fields of `Decoding`. A suffix of `source` also
    selects the decoding method, as in `"rl@sample"`. By default a supervised model samples, and a trained agent
    decodes greedily, as in its validation. With `decode="sample"`, a trained agent uses its training temperature.

    `model` is the model that `"supervised"` refers to; any other agent must be based on it. The result is an
    `Agent`, a `LanguageAgent` for a run that trained a language model, a `ChatModel` or an `EndpointModel`.
    """
    name, decoding_options = split_method_suffix(
        get_default_agent_name(model) if source is None else os.fspath(source), decoding_options
    )
    if name == "supervised":
        return Agent(load_model(model, device, precision), seed=seed).using(**decoding_options)
    if name.startswith("hf:"):
        return ChatModel(name.removeprefix("hf:"), device, precision, seed=seed).using(**decoding_options)
    if name.startswith(ENDPOINT_PREFIX):
        return EndpointModel(name.removeprefix(ENDPOINT_PREFIX), seed=seed).using(**decoding_options)
    directory = BUNDLED_DIRECTORY / "agent" if name == "rl" else Path(name)
    if not directory.is_dir():
        raise MissingPathError(
            f"There is no agent at {name}; expected 'supervised', 'rl', a model directory or a run directory."
        )
    if not is_run(directory):
        base_model = load_model(directory, device, precision)
        if model is not None and load_model(model, device, precision).fingerprint != base_model.fingerprint:
            raise InputError(
                f"{name} contains another model (fingerprint {base_model.fingerprint}) than the `model` argument; "
                "expected the same model."
            )
        return Agent(base_model, seed=seed).using(**decoding_options)
    model_source = model if has_model(model) or name == "rl" else directory
    manifest = storage.read_manifest(directory, "run")
    settings = stored_settings if isinstance(stored_settings := manifest.get("settings"), dict) else {}
    if settings.get("policy"):
        chat_settings = replace(
            parse_settings(ChatSettings, manifest.get("chat"), directory / "run.json"), seed=seed
        )
        adapter = load_adapter(directory, resolve_fastest_device(device), precision)
        trained_model = load_model(model_source, device, precision) if has_model(model_source) else None
        return LanguageAgent(adapter, chat_settings, trained_model, settings.get("temperature", 1.0)).using(
            **decoding_options
        )
    decoding_fields = manifest.get(
        "decoding", {"decode": "greedy", "temperature": settings.get("temperature")}
    )
    base_model = load_model(model_source, device, precision)
    stored_decoding = parse_settings(Decoding, decoding_fields, directory / "run.json")
    return Agent(base_model, load_decoder(directory, base_model), stored_decoding, seed).using(
        **decoding_options
    )
