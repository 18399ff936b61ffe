"""Settings of the network, of its MMI objectives and of pretraining."""

from dataclasses import dataclass
from typing import Literal

from ndg_rl.errors import InputError
from ndg_rl.settings import Settings, bounded_field

Persona = Literal["none", "speaker", "speaker-addressee"]
Attention = Literal["none", "memory", "word", "both"]
PrecisionName = Literal["auto", "fp32", "int16", "bf16", "int8"]

GENERIC_SPEAKER = "anyone"
ATTENTION_WINDOW = 6


@dataclass(frozen=True)
class ModelConfig(Settings):
    """The sizes and options of the network."""

    vocab_size: int = bounded_field(4096, low=1, high=2**18)
    """Maximum number of subword tokens. A small corpus yields fewer."""
    embedding_size: int = bounded_field(256, low=1, high=2**18)
    """Dimension of the token embeddings."""
    hidden_size: int = bounded_field(384, low=1, high=2**18)
    """Hidden size of each LSTM."""
    layers: int = bounded_field(1, low=1, high=64)
    """Number of LSTM layers in the utterance encoder and in the decoder."""
    max_tokens: int = bounded_field(32, low=1, high=512)
    """Maximum number of tokens in an action. Longer utterances are truncated."""
    persona: Persona = "none"
    """Condition the decoder on an embedding of the speaker, or of the speaker and the addressee."""
    persona_size: int = bounded_field(32, low=1, high=2**18)
    """Dimension of the speaker embeddings."""
    window: int | None = bounded_field(None, low=1, high=64)
    """Number of turns in the context. None means all turns, or 6 with attention."""
    attention: Attention = "none"
    """Attend over earlier sentences (memory), their words, or both."""
    briefs: bool = False
    """Whether the decoder is conditioned on a task's private briefs. Pretraining sets it from --task."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.attention not in ("none", "memory", "word", "both"):
            raise InputError(f"attention must be none, memory, word or both, not {self.attention!r}.")
        if self.attention != "none" and self.window is None:
            object.__setattr__(self, "window", ATTENTION_WINDOW)

    @property
    def attends_to_sentences(self) -> bool:
        return self.attention in ("memory", "both")

    @property
    def attends_to_words(self) -> bool:
        return self.attention in ("word", "both")

    @property
    def persona_width(self) -> int:
        return 0 if self.persona == "none" else self.persona_size

    @property
    def state_size(self) -> int:
        """The total dimension of the last utterance's vector, the context vector and the speaker embedding."""
        return 2 * self.hidden_size + self.persona_width


@dataclass(frozen=True)
class MmiWeights(Settings):
    """λ, γ and the threshold of the two MMI objectives. `ndg tune` fits them."""

    antilm_lambda: float = bounded_field(0.4, low=0)
    antilm_gamma: float = bounded_field(0.5)
    antilm_threshold: int = bounded_field(4, low=0)
    bidi_lambda: float = bounded_field(0.5, low=0, high=1)
    bidi_gamma: float = bounded_field(0.5)
    tuned: bool = False
    bidi_temperature: float = bounded_field(0.0, low=0)
    """The temperature at which MMI-bidi samples its N-best list. 0 means beam search."""


@dataclass(frozen=True)
class PretrainSettings(Settings):
    """The hyperparameters of supervised training."""

    seed: int = bounded_field(0, low=0)
    """Random seed. The same seed gives the same model."""
    minutes: float | None = bounded_field(None, low=0, exclude_low=True)
    """Time limit in minutes. It applies even if validation perplexity is still improving."""
    steps: int | None = bounded_field(None, low=1)
    """Stop after this many gradient steps."""
    batch_tokens: int = bounded_field(4096, low=1)
    """Number of tokens in a batch, summed over all ranks."""
    learning_rate: float | None = bounded_field(None, low=0, exclude_low=True)
    """Peak learning rate, halved at each validation without improvement. None means 0.007, or 0.001 with --init."""
    new_learning_rate: float = bounded_field(0.01, low=0, exclude_low=True)
    """With --init, the peak learning rate of the speaker embeddings and attention layers that are added."""
    decay_steps: int | None = bounded_field(None, low=1)
    """Instead of halving the learning rate, decay it linearly to 0 over this many steps, and then stop."""
    weight_decay: float = bounded_field(0.1, low=0)
    """AdamW weight decay, applied to weight matrices only."""
    dropout: float = bounded_field(0.15, low=0, high=0.9)
    """Dropout probability for embeddings, states and outputs."""
    shortlist: int = bounded_field(1024, low=1)
    """Sampled-softmax size on a CPU, until the learning rate halves. The vocabulary size gives the exact softmax."""
    backward_share: float = bounded_field(0.25, low=0, high=0.45)
    """Fraction of turns that train the backward model in an epoch."""
    blank_share: float = bounded_field(0.1, low=0, high=0.45)
    """Fraction of turns that train the language model in an epoch."""
    anyone_share: float = bounded_field(0.1, low=0, high=0.9)
    """Fraction of turns whose speaker is masked, which trains the generic speaker "anyone"."""
    casual_share: float = bounded_field(0.0, low=0, high=0.9)
    """Fraction of encoder inputs that are lowercased and stripped of punctuation, to resemble informal typing."""
    speaker_turns: int = bounded_field(60, low=1)
    """Minimum number of turns for a speaker to get an embedding."""
    validate_every: int | None = bounded_field(None, low=1)
    """Number of steps between validations. None means one epoch, clamped to between 50 and 2,000 steps."""
    patience: int = bounded_field(3, low=1)
    """Stop after this many validations without improvement (early stopping)."""
    checkpoint_seconds: float = bounded_field(60.0, low=0)
    """Interval between checkpoints, in seconds."""
