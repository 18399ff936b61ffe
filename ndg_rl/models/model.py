"""A frozen supervised model, and its storage in a model directory."""

import functools
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ndg_rl import storage
from ndg_rl.errors import InputError, make_unknown_name_error
from ndg_rl.jobs.tensor_file import copy_tensors, get_named_tensors, read_tensors, write_tensors
from ndg_rl.kernels.layers import configure_layers
from ndg_rl.kernels.packing import Indices
from ndg_rl.kernels.precision import DTYPES, resolve_device, resolve_precision
from ndg_rl.models.config import GENERIC_SPEAKER, MmiWeights, ModelConfig
from ndg_rl.models.decoder import Decoder
from ndg_rl.models.encoder import Context
from ndg_rl.models.network import Network, Observation
from ndg_rl.models.quantized import QuantizedDecoder
from ndg_rl.models.tokenizer import Tokenizer, Tokens, pad_rows
from ndg_rl.settings import Settings, parse_settings

BUNDLED_DIRECTORY = Path(__file__).parent.parent / "bundled"
TASK_FILE = "task.safetensors"
OPENERS_FILE = "openers.json"
MODEL_FILES = (
    "weights.safetensors",
    "tokenizer.json",
    "sense.safetensors",
    TASK_FILE,
    OPENERS_FILE,
    "model.json",
)
"""The files of model format 1. The optional sense.safetensors is not read, but is replaced with its model."""
MAX_BRIEF_TOKENS = 1024

_ENGLISH_WORDS = frozenset(b"the you and that it what have this with like about your would they".split())
_MIN_ENGLISH_FRACTION = 0.02

SpeakerNames = str | None | Sequence[str | None]
"""One speaker name for the entire batch, or one for each row. None means the generic speaker, "anyone"."""


@dataclass(frozen=True)
class Description(Settings):
    """The contents of `model.json`."""

    config: ModelConfig
    speakers: tuple[str, ...] = (GENERIC_SPEAKER,)
    dull_replies: tuple[str, ...] = ()
    mmi: MmiWeights = field(default_factory=MmiWeights)
    validation: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.speakers[:1] != (GENERIC_SPEAKER,):
            raise InputError(f"`speakers` must start with {GENERIC_SPEAKER!r}; got {self.speakers!r:.80}.")


@dataclass(frozen=True)
class Openers(Settings):
    """The contents of `openers.json`: the default first messages of the model's dialogues."""

    train: tuple[str, ...]
    test: tuple[str, ...]
    """The openers that are held out for evaluation and the benchmark."""

    def __post_init__(self) -> None:
        if not self.train or not self.test:
            raise InputError(
                f"`train` and `test` must be non-empty; got {len(self.train)} and {len(self.test)} openers."
            )


@dataclass(frozen=True)
class StoredNetwork:
    """A network whose weights are in the model `directory`, and have not been read."""

    directory: Path
    description: Description
    device: torch.device

    @property
    def config(self) -> ModelConfig:
        return self.description.config

    def read_frequency(self) -> torch.Tensor:
        """Return the `[V]` unigram log-probabilities, without building the network."""
        return read_tensors(self.directory / "weights.safetensors")["frequency"].float()

    def load(self) -> Network:
        config, weights_path = self.config, self.directory / "weights.safetensors"
        stored_weights = read_tensors(weights_path)
        # This check precedes `build_network`, so that incorrect sizes cannot cause a large allocation.
        axis_sizes = {size for tensor in stored_weights.values() for size in tensor.shape}
        if not axis_sizes >= {config.embedding_size, config.hidden_size, config.state_size}:
            raise InputError(
                f"The sizes in {self.directory / 'model.json'} (embedding_size {config.embedding_size}, hidden_size "
                f"{config.hidden_size}, state size {config.state_size}) do not match the shapes in weights.safetensors."
            )
        network = build_network(self.description, seed=0)
        copy_tensors(get_named_tensors(network), stored_weights, weights_path)
        return network.to(self.device)


class Model:
    """The tokenizer and the frozen network, with the model's speakers, dull replies and MMI weights."""

    def __init__(
        self,
        network: Network | StoredNetwork,
        tokenizer: Tokenizer,
        description: Description,
        precision: str = "auto",
        task_weights: dict[str, torch.Tensor] | None = None,
        openers: Openers | None = None,
    ) -> None:
        self._network_source, self.tokenizer, self.description = network, tokenizer, description
        self.config = network.config
        self.device = network.device
        self.precision = resolve_precision(precision, self.device)
        self.dtype = DTYPES[self.precision]
        if isinstance(network, Network):
            self.load_network()
        self.task_weights = task_weights
        """The weights that a task fitted in pretraining, such as those of the network for its final action."""
        self.openers = openers
        """The stored openers, or None if the model samples its openers."""
        self._speaker_ids = {name: index for index, name in enumerate(description.speakers)}

    @functools.cached_property
    @torch.inference_mode(False)
    def network(self) -> Network:
        """The frozen network. A lazily loaded model reads its weights on first access."""
        source = self._network_source
        network = source.load() if isinstance(source, StoredNetwork) else source
        configure_layers(network, self.precision, is_frozen=True)
        return network

    def load_network(self) -> Network:
        """Return `network`, reading and validating its weights now if they have not been read."""
        return self.network

    @property
    def is_loaded(self) -> bool:
        """Whether the network's weights have been read."""
        return "network" in vars(self)

    def has_same_encoder(self, other: Model) -> bool:
        """Return whether the encoder states of `other` are valid inputs of this model's decoders."""
        return self is other or (
            (self.fingerprint, self.device, self.dtype) == (other.fingerprint, other.device, other.dtype)
        )

    @property
    def speakers(self) -> tuple[str, ...]:
        return self.description.speakers

    @property
    def dull_replies(self) -> tuple[str, ...]:
        return self.description.dull_replies

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the weights and the vocabulary, independent of the machine and the precision."""
        weights = sorted(get_named_tensors(self.network).items())
        return storage.compute_fingerprint(
            b"\0".join(self.tokenizer.pieces), *(tensor.cpu().numpy().tobytes() for _, tensor in weights)
        )

    @functools.cached_property
    def is_english(self) -> bool:
        """Whether 14 common English words are at least 2% of the tokens of the model's training data."""
        is_english_word = [piece.strip().lower() in _ENGLISH_WORDS for piece in self.tokenizer.pieces]
        source = self._network_source
        frequency = (
            source.read_frequency()
            if isinstance(source, StoredNetwork) and not self.is_loaded
            else self.network.frequency
        )
        return bool(frequency.softmax(0)[is_english_word].sum() >= _MIN_ENGLISH_FRACTION)

    def get_fast_decoder(self, decoder: Decoder | None = None) -> Decoder:
        """Return `decoder`, by default the model's, in the precision for sampling, rewards and MMI's backward term."""
        exact_decoder = decoder or self.network.decoder
        if self.precision != "int8" or not exact_decoder.is_frozen:
            return exact_decoder
        return exact_decoder.get_derived("quantized", lambda: QuantizedDecoder(exact_decoder))

    def encode(self, texts: Sequence[str]) -> Tokens:
        """Return the `[B, T]` token ids of `texts`, truncated and padded to `config.max_tokens`."""
        return pad_rows(self.encode_untruncated(texts), self.config.max_tokens)

    def encode_untruncated(self, texts: Sequence[str]) -> list[list[int]]:
        _require_texts(texts)
        return self.tokenizer.encode_batch(texts, torch.get_num_threads())

    def truncate_start(self, text: str) -> str:
        """Return `text` if it has at most `config.max_tokens` tokens, and otherwise a suffix with fewer than that."""
        token_ids, max_tokens = self.tokenizer.encode(text), self.config.max_tokens
        if len(token_ids) <= max_tokens:
            return text
        # A suffix that starts inside a word may be encoded as more tokens than it was decoded from.
        suffixes = (self.tokenizer.decode(token_ids[-length:]) for length in range(max_tokens - 1, 0, -1))
        return next((suffix for suffix in suffixes if len(self.tokenizer.encode(suffix)) < max_tokens), "")

    def encode_briefs(self, briefs: Sequence[str]) -> torch.Tensor:
        """Return the `[B, H]` mean-pooled vectors of `briefs`, without truncation."""
        text_indices = {text: index for index, text in enumerate(dict.fromkeys(briefs))}
        vectors = self.network.encoder.encode_mean_pooled(tokenize_briefs(self.tokenizer, list(text_indices)))
        return vectors[[text_indices[text] for text in briefs]]

    def decode(self, tokens: Tokens) -> list[str]:
        """Return the texts of `[B, T]` `tokens`. NUL, which HDF5 and C strings cannot store, becomes U+FFFD."""
        return [text.replace("\0", "\ufffd") for text in self.tokenizer.decode_rows(tokens)]

    def get_speaker_ids(self, names: SpeakerNames, row_count: int) -> Indices:
        """Return the `[row_count]` speaker ids for `names`. A single name is broadcast."""
        name_list = [names] if names is None or isinstance(names, str) else list(names)
        if len(name_list) not in (1, row_count):
            raise InputError(
                f"Expected one speaker, or one for each of the {row_count} rows; got {len(name_list)}."
            )
        for name in name_list:
            if name is not None and name not in self._speaker_ids:
                if self.config.persona == "none":
                    raise InputError(f"Unknown speaker {name!r}: this model was trained without --persona.")
                raise make_unknown_name_error("speaker", name, self.speakers)
        speaker_ids = [self._speaker_ids[name or GENERIC_SPEAKER] for name in name_list]
        return np.resize(np.array(speaker_ids, np.int64), row_count)

    def get_speaker_pair_ids(
        self, speakers: SpeakerNames, addressees: SpeakerNames, row_count: int
    ) -> Indices:
        """Return the `[row_count, 2]` ids of the next turn's `speakers` and `addressees`."""
        return np.stack(
            [self.get_speaker_ids(speakers, row_count), self.get_speaker_ids(addressees, row_count)], axis=1
        )

    def encode_histories(self, histories: Sequence[Sequence[str]]) -> Context:
        """Return the context of `histories`. Each is a possibly empty list of turns, oldest first."""
        require_histories(histories)
        max_turn_count = self.network.encoder.retained_turn_count if self.config.window else 0
        # A history that extends the previous one shares its rows, so that each dialogue is encoded once.
        texts: list[str] = []
        row_counts, last_indices, previous_turns = [], [], None
        for history in histories:
            turns = ("", *history[-max_turn_count:])
            if previous_turns is None or turns[: len(previous_turns)] != previous_turns:
                row_counts.append(0)
            texts += turns[row_counts[-1] :]
            row_counts[-1], previous_turns = len(turns), turns
            last_indices.append(len(texts) - 1)
        text_indices = {text: index for index, text in enumerate(dict.fromkeys(texts))}
        tokens = self.encode(list(text_indices))[[text_indices[text] for text in texts]]
        return self.network.encoder.encode_dialogues(tokens, np.array(row_counts), np.array(last_indices))

    def build_observation(
        self,
        histories: Sequence[Sequence[str]],
        speakers: SpeakerNames = None,
        addressees: SpeakerNames = None,
    ) -> Observation:
        return self.network.build_observation(
            self.encode_histories(histories), self.get_speaker_pair_ids(speakers, addressees, len(histories))
        )

    def log_prob(
        self,
        histories: Sequence[Sequence[str]],
        replies: Sequence[str],
        speakers: SpeakerNames = None,
        addressees: SpeakerNames = None,
    ) -> NDArray[np.float32]:
        """Return `[B]` log p(reply | history), summed over the tokens of `replies`, including the end token."""
        condition = self.network.build_forward_condition(
            self.build_observation(histories, speakers, addressees)
        )
        return self.network.decoder.compute_log_probs(condition, self.encode(replies)).sum(1).cpu().numpy()

    def save(self, directory: Path, use_fp16: bool = False) -> None:
        """Write the model's files to `directory`. `use_fp16` rounds the weights, which changes the fingerprint."""
        storage.write_json(directory / "tokenizer.json", self.tokenizer.to_json())
        weights = get_named_tensors(self.network)
        # Weights that were loaded from fp16 convert back to it losslessly.
        use_fp16 = use_fp16 or all(tensor.half().float().equal(tensor) for tensor in weights.values())
        write_tensors(
            directory / "weights.safetensors",
            {name: tensor.half() if use_fp16 else tensor for name, tensor in weights.items()},
        )
        if self.task_weights is not None:
            write_tensors(directory / TASK_FILE, self.task_weights)
        if self.openers is not None:
            storage.write_json(directory / OPENERS_FILE, asdict(self.openers))
        write_description(directory, self.description)


def tokenize_briefs(tokenizer: Tokenizer, briefs: Sequence[str]) -> Tokens:
    """Return the `[B, T]` token ids of `briefs`, padded to the longest plus its end token."""
    _require_texts(briefs)
    rows = tokenizer.encode_batch(briefs)
    if (max_length := max(map(len, rows))) > MAX_BRIEF_TOKENS:
        raise InputError(f"A brief has {max_length:,} tokens; expected at most {MAX_BRIEF_TOKENS:,}.")
    return pad_rows(rows, max_length + 1)


def require_histories(histories: Sequence[Sequence[str]]) -> None:
    """Raise `InputError` unless each of `histories` is a list of strings. A string would be read as its characters."""
    if isinstance(histories, str) or not all(
        isinstance(history, list | tuple | np.ndarray) and all(isinstance(text, str) for text in history)
        for history in histories
    ):
        raise InputError(
            f'`histories` must be a list of lists of strings, such as [["Hi!"]]; got {histories!r:.80}.'
        )


def _require_texts(texts: Sequence[str]) -> None:
    if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
        raise InputError(f"Expected a list of strings; got {texts!r:.80}.")


def write_description(directory: Path, description: Description) -> None:
    storage.write_manifest(directory, "model", asdict(description))


ModelSource = Model | str | os.PathLike[str] | None


def is_run(source: object) -> bool:
    """Return whether `source` is the path of a run directory."""
    return isinstance(source, str | os.PathLike) and (Path(source) / "run.json").is_file()


def has_model(source: ModelSource) -> bool:
    """Return whether `source` is neither None nor a language-model run that was trained without an LSTM."""
    if isinstance(source, Model | None) or not is_run(source):
        return source is not None
    settings = storage.read_manifest(Path(source), "run").get("settings")
    return Path(source, "model").is_dir() or not (isinstance(settings, dict) and settings.get("policy"))


def reject_run_directory(source: object, flag: str, advice: str = "") -> None:
    """Raise `InputError` if `source` is a run directory, because `flag` would load its model and not its agent.

    `advice` is appended to the message.
    """
    if is_run(source):
        run_directory = Path(source)  # type: ignore[arg-type]
        raise InputError(
            f"{run_directory} is a run directory, and {flag} would drop its agent. "
            f"To use only its supervised model, pass {flag} {run_directory / 'model'}.{advice}"
        )


def resolve_model_directory(source: str | os.PathLike[str] | None) -> Path:
    """Return the model directory for the name or path `source`. A run directory resolves to its `model/`."""
    if source in (None, "bundled"):
        return BUNDLED_DIRECTORY / "model"
    directory = Path(source or "")
    return directory / "model" if is_run(directory) else directory


def load_model(
    source: ModelSource = None,
    device: str | torch.device = "auto",
    precision: str = "auto",
    is_lazy: bool = False,
) -> Model:
    """Load the model in the model or run directory `source`, or the bundled model if `source` is None.

    If `source` is a `Model`, it is returned unchanged. With `is_lazy`, the weights are read on first use.
    """
    if isinstance(source, Model):
        return source
    directory = resolve_model_directory(source)
    description = parse_settings(
        Description, storage.read_manifest(directory, "model"), directory / "model.json"
    )
    vocabulary: dict[str, Any] = storage.read_json(directory / "tokenizer.json")
    try:
        tokenizer = Tokenizer.from_json(vocabulary)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{directory / 'tokenizer.json'} is corrupt: expected a base64 SentencePiece model in `sentencepiece`."
        ) from error
    if len(tokenizer) != description.config.vocab_size:
        raise InputError(
            f"{directory / 'tokenizer.json'} belongs to another model: it has {len(tokenizer)} tokens; "
            f"expected {description.config.vocab_size}."
        )
    task_weights = read_tensors(directory / TASK_FILE) if (directory / TASK_FILE).exists() else None
    openers_path = directory / OPENERS_FILE
    openers = (
        parse_settings(Openers, storage.read_json(openers_path), openers_path)
        if openers_path.exists()
        else None
    )
    model = Model(
        StoredNetwork(directory, description, resolve_device(device)),
        tokenizer,
        description,
        precision,
        task_weights,
        openers,
    )
    if not is_lazy:
        model.load_network()
    return model


def build_network(description: Description, seed: int) -> Network:
    """Return a network that is initialized from `seed`, without changing the global random state."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return Network(description.config, len(description.speakers))
