"""The training settings, which define the command-line flags and the keys of recipe files."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from ndg_rl.agents.options import GrpoOptions, PaperOptions, PpoOptions
from ndg_rl.errors import InputError
from ndg_rl.models.config import PrecisionName
from ndg_rl.settings import Settings, bounded_field, parse_options, select_fields

DEFAULT_UPDATE_COUNT = 100
_DEFAULT_STOCK_WEIGHT, _DEFAULT_LIKELIHOOD_WEIGHT = 0.2, 0.1


@dataclass(frozen=True)
class RunSettings(Settings):
    """The settings that are independent of the algorithm."""

    model: str | None = None
    """The directory of the initial supervised model. None means the task's model, or the bundled one."""
    task: str | None = None
    """twenty_questions, deal, booking or file.py:name. A task may override the defaults. None means chit-chat."""
    policy: str | None = None
    """hf:NAME trains that causal language model instead of the LSTM, with different defaults for the fields below."""
    lora_rank: int = bounded_field(16, low=1, high=512)
    """The rank of a language model's LoRA adapter."""
    trained_layers: int | None = bounded_field(None, low=1)
    """The number of a language model's top layers that RL trains. None means all, as in --warm-up."""
    system: str | None = None
    """A language model's system message, unless a brief replaces it. None requests one short sentence."""
    reply_tokens: int = bounded_field(32, low=1, high=512)
    """The maximum length of a language model's reply, in its own tokens."""
    warm_up: int = bounded_field(0, low=0)
    """The number of initial updates of fine-tuning on --data or on the task's demonstrator, within the budget."""
    warm_up_batch: int | None = bounded_field(None, low=1)
    """The number of replies per update of --warm-up, summed over all ranks. None means --batch."""
    warm_up_learning_rate: float = bounded_field(1e-3, low=0, exclude_low=True)
    """The Adam learning rate of --warm-up."""
    warm_up_return_weight: float = bounded_field(0.0, low=0)
    """--warm-up weights a dialogue by exp(this × its standardized logged return). 0 weights all equally."""
    init: str | None = None
    """A trained agent to continue from: a run directory, or rl. Its model and agent settings are inherited."""
    data: str | None = None
    """A data directory or a file with openers or task scenarios. None means the env's defaults."""
    openers: Literal["any", "first"] = "any"
    """Which turns of --data are openers in training: any turn that has a reply, or only the first."""
    algorithm: str = "grpo"
    """grpo, ppo, reinforce, lookahead, paper, file.py:name, or the name of an installed plugin."""
    options: dict[str, bool | int | float | str] = field(default_factory=dict)
    """The options of the algorithm, as in --options beta 0.2."""
    reward: str | None = None
    """A name, file.py:name, openai:MODEL, or a formula such as "default + 0.2 * mmi". None: default, or outcome."""
    partner: str | None = None
    """self, default, a decoding method, a run directory, file.py:name, hf:MODEL or openai:MODEL. None means the
    task's, or self. Repeat the flag for a pool, with weights as in --partner "0.7 * greedy"."""
    speaker: str | None = None
    """The name of the agent's persona."""
    partner_speaker: str | None = None
    """The name of the partner's persona."""
    max_turns: int | None = bounded_field(None, low=1)
    """The maximum number of turns after the opener, for both sides. None means the task's limit: 8 in chit-chat."""
    dull_replies: tuple[str, ...] = ()
    """Replies that terminate a dialogue. They replace the model's list."""
    seed: int = bounded_field(0, low=0)
    """The random seed. Runs with the same seed are identical."""
    updates: int | None = bounded_field(None, low=1)
    """Stop after this many updates. If no budget is set, the limit is --warm-up plus 100."""
    minutes: float | None = bounded_field(None, low=0, exclude_low=True)
    """Stop after this many minutes."""
    replies: int | None = bounded_field(None, low=1)
    """Stop after this many sampled replies. This budget is comparable between algorithms."""
    batch: int = bounded_field(256, low=1)
    """The number of parallel dialogues, summed over all ranks. An update runs each to its end."""
    minibatch: int = bounded_field(256, low=1)
    """The number of replies per optimizer step, summed over all ranks."""
    epochs: int = bounded_field(1, low=1)
    """The number of passes over an update's replies (ppo, grpo)."""
    learning_rate: float = bounded_field(1e-3, low=0, exclude_low=True)
    """The maximum Adam learning rate of the policy in RL. It is lowered as --max-update-kl requires."""
    max_update_kl: float = bounded_field(0.5, low=0, exclude_low=True)
    """The maximum KL divergence, in nats per reply, by which one update may change the policy."""
    temperature: float = bounded_field(0.6, low=0, exclude_low=True)
    """The sampling temperature of the policy, also applied to the KL reference model."""
    kl_weight: float = bounded_field(0.01, low=0)
    """The penalty per nat of log-probability ratio to the reference, which is the policy at the start of RL."""
    kl_target: float | None = bounded_field(None, low=0, exclude_low=True)
    """If set, --kl-weight is adapted so that KL approaches this many nats per reply."""
    discount: float | None = bounded_field(None, low=0, high=1)
    """The discount factor per step. None means 1 with a task, and otherwise 0, or 0.5 with --depth."""
    stock_weight: float | None = bounded_field(None, low=0)
    """The weight of the penalty on frequent n-grams and replies. None means 0.2 with the default reward, else 0."""
    likelihood_weight: float | None = bounded_field(None, low=0)
    """A reward is scaled by p_reference(reply) to this power. None means 0.1 for the LSTM on the default reward."""
    validate_every: int = bounded_field(10, low=1)
    """The number of updates between validations."""
    validation_dialogues: int = bounded_field(128, low=1)
    """The number of dialogues per validation, for each of greedy decoding and sampling."""
    snapshots: int | None = bounded_field(None, low=0)
    """The number of snapshots to keep after the one at the start of RL. None means 8 for --partner snapshots, or 0."""
    snapshot_every: int = bounded_field(10, low=1)
    """The number of updates between snapshots."""
    precision: PrecisionName = "auto"
    """The numeric precision. auto selects the fastest that the hardware supports."""
    checkpoint_seconds: float = bounded_field(30.0, low=0)
    """The interval between checkpoints, in seconds."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.policy is not None and not self.policy.startswith("hf:"):
            raise InputError(f"--policy is {self.policy!r}; expected hf:NAME. To train the LSTM, omit it.")


@dataclass(frozen=True)
class TrainSettings(PaperOptions, PpoOptions, GrpoOptions, RunSettings):
    """The settings of an RL training run, including the options of all built-in algorithms."""

    @property
    def gamma(self) -> float:
        """The effective discount factor: `discount`, or its default if it is None."""
        return 0.5 * ((self.depth or 1) > 1) if self.discount is None else self.discount

    @property
    def effective_stock_weight(self) -> float:
        """`stock_weight`, or its default. That is 0 for a custom reward, whose optimal reply may be constant."""
        return (
            _DEFAULT_STOCK_WEIGHT * (self.reward in (None, "default", "lm_default"))
            if self.stock_weight is None
            else self.stock_weight
        )

    @property
    def effective_likelihood_weight(self) -> float:
        """`likelihood_weight`, or its default. That keeps the LSTM on the text that the reward model rates well."""
        if self.likelihood_weight is not None:
            return self.likelihood_weight
        return _DEFAULT_LIKELIHOOD_WEIGHT * (self.reward in (None, "default") and self.policy is None)

    def build_options(self, options_type: type) -> Any:
        """Return an instance of an algorithm's `Options` dataclass, from the options' flags and from `options`."""
        flag_names = find_flag_options(options_type)
        for name in flag_names & self.options.keys():
            raise InputError(
                f"The option {name} of {self.algorithm} has its own flag. "
                f"Pass --{name.replace('_', '-')} instead of --options {name}."
            )
        return parse_options(options_type, select_fields(self, flag_names) | self.options, self.algorithm)

    def get_budget_fraction(self, update_count: float, reply_count: float, elapsed_seconds: float) -> float:
        """Return the largest consumed fraction among the limits `updates`, `replies` and `minutes`."""
        limits = (self.updates, self.replies, self.minutes and self.minutes * 60)
        usage_limit_pairs = zip(
            (update_count, reply_count, elapsed_seconds),
            limits if any(limits) else (DEFAULT_UPDATE_COUNT, None, None),
            strict=True,
        )
        return max(usage / limit for usage, limit in usage_limit_pairs if limit)


def find_flag_options(options_type: type) -> set[str]:
    """Return the names of the fields that `options_type` inherits from the classes in `agents.options`."""
    return {option.name for option in fields(options_type) if option in fields(TrainSettings)}
