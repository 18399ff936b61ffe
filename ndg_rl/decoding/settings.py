"""The decoding method and its options."""

from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

from ndg_rl.errors import InputError, make_unknown_name_error
from ndg_rl.models.config import MmiWeights
from ndg_rl.settings import Settings, bounded_field

Method = Literal["greedy", "sample", "beam", "mmi-antilm", "mmi-bidi", "rollouts"]
METHODS: tuple[Method, ...] = get_args(Method)

_DEFAULT_WIDTHS = {"greedy": 1, "sample": 10, "beam": 10, "mmi-antilm": 10, "mmi-bidi": 200, "rollouts": 10}
_SEARCH_METHODS = ("beam", "mmi-antilm", "mmi-bidi")
_METHODS_BY_OPTION = {
    **dict.fromkeys(("top_k", "top_p"), ("sample",)),
    "beam_width": ("sample", "rollouts", *_SEARCH_METHODS),
    "rollouts": ("rollouts",),
    **dict.fromkeys(("sibling_penalty", "length_bonus"), _SEARCH_METHODS),
    "mmi_lambda": ("mmi-antilm", "mmi-bidi"),
    "mmi_threshold": ("mmi-antilm",),
    "mmi_temperature": ("mmi-bidi",),
}
"""The methods that use each option. `temperature` is retained under every method, for later sampling."""


@dataclass(frozen=True)
class Decoding(Settings):
    """Settings for decoding a reply."""

    decode: Method = "sample"
    """The decoding method."""
    temperature: float = bounded_field(1.0, low=0)
    """Sampling: the softmax temperature. Values below 1 sharpen the distribution."""
    top_k: int | None = bounded_field(None, low=1)
    """Sampling: restrict to this many of the most probable tokens."""
    top_p: float | None = bounded_field(None, low=0, high=1, exclude_low=True)
    """Sampling: restrict to the most probable tokens with this cumulative probability."""
    beam_width: int | None = bounded_field(None, low=1, high=2000)
    """The beam size, or the sample count for an N-best list or for rollouts. None means 10, or 200 for mmi-bidi."""
    sibling_penalty: float = bounded_field(0.0, low=0, high=100)
    """Beam and MMI: the score penalty per higher-scoring sibling, applied only during beam selection."""
    mmi_lambda: float | None = None
    """MMI: the weight of the language model or the backward model. None uses the model's stored value."""
    mmi_threshold: int | None = bounded_field(None, low=0)
    """mmi-antilm: the number of initial tokens that are penalized. None uses the model's stored value."""
    length_bonus: float | None = bounded_field(None, low=-100, high=100)
    """Gamma, the score bonus per token. None uses the model's stored value under MMI, and otherwise 0."""
    rollouts: int = bounded_field(5, low=1, high=1000)
    """Rollouts: the number of simulated dialogues per candidate."""
    mmi_temperature: float | None = bounded_field(None, low=0)
    """mmi-bidi: sample the N-best list at this temperature. 0 uses beam search, and None the model's stored value."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.decode not in METHODS:
            raise make_unknown_name_error("decoder", self.decode, METHODS)
        self.require_range("mmi_lambda", low=0, high=1 if self.decode == "mmi-bidi" else 100)
        for name, methods in _METHODS_BY_OPTION.items():
            if self.decode not in methods and getattr(self, name) != getattr(Decoding, name):
                raise _make_unused_option_error(name, self.decode, methods)
        if self.mmi_temperature and self.sibling_penalty:
            raise InputError(
                f"--sibling-penalty has no effect with --mmi-temperature {self.mmi_temperature}, "
                "which replaces the beam search."
            )

    def with_options(self, **options: Any) -> Decoding:
        """Return a copy with `options` overridden. A sampling option switches "greedy" to "sample"."""
        current_options = asdict(self)
        for name in options.keys() - current_options.keys():
            raise make_unknown_name_error("decoding option", name, current_options)
        use_sampling = self.decode == "greedy" and any(
            options.get(name) for name in ("temperature", "top_k", "top_p")
        )
        decode = options.get("decode", "sample" if use_sampling else self.decode)
        applicable_options = {
            name: value
            for name, value in current_options.items()
            if decode in _METHODS_BY_OPTION.get(name, METHODS)
        }
        decoding_settings = Decoding(**{**applicable_options, **options, "decode": decode})
        if decode not in ("sample", "rollouts") and options.get("temperature", 1) not in (0, 1):
            raise _make_unused_option_error("temperature", decode, ("sample",))
        return decoding_settings

    def get_list_temperature(self, model_weights: MmiWeights) -> float:
        """Return the temperature at which mmi-bidi samples its N-best list, or 0 if no such list is sampled."""
        if self.decode != "mmi-bidi" or self.sibling_penalty:
            return 0.0
        return model_weights.bidi_temperature if self.mmi_temperature is None else self.mmi_temperature

    @property
    def width(self) -> int:
        return self.beam_width or _DEFAULT_WIDTHS[self.decode]


def _make_unused_option_error(option: str, decode: str, methods: tuple[str, ...]) -> InputError:
    flag = option.replace("_", "-")
    return InputError(f"--{flag} has no effect under --decode {decode}. It applies to: {', '.join(methods)}.")


def split_method_suffix(source: str, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return `source` without a method suffix, as in `"rl@greedy"`, and `options` with that method as `decode`."""
    name, _, method = source.rpartition("@")
    if not name or method not in METHODS:
        return source, options
    if options.get("decode", method) != method:
        raise InputError(
            f"The suffix of {source} and `decode={options['decode']!r}` contradict each other. Pass only one of them."
        )
    return name, {**options, "decode": method}
