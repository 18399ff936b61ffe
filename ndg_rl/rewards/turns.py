"""The input of a batched reward: `Turns`, whose scores from the frozen models are computed on demand."""

import copy
import functools
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ndg_rl.decoding.sampling import sample_tokens
from ndg_rl.errors import make_unknown_name_error
from ndg_rl.kernels.packing import Indices
from ndg_rl.models.encoder import Context
from ndg_rl.models.model import Model
from ndg_rl.models.network import Observation
from ndg_rl.models.reward_model import Ratings, VectorCache, load_reward_model
from ndg_rl.models.streams import Keys, seeded
from ndg_rl.models.tokenizer import Tokens, compute_lengths
from ndg_rl.rewards.dull_replies import DullReplies
from ndg_rl.rewards.lstm_scores import SCORE_NAMES, compute_lstm_scores
from ndg_rl.rewards.turn import Turn
from ndg_rl.words import compute_overlap, get_word_set, words

FloatArray = NDArray[np.floating]

_MAX_OVERLAP_TURNS = 16


class TaskView(NamedTuple):
    """The task-specific fields of a batch of B replies."""

    scenarios: NDArray[np.object_]
    sides: Indices
    outcomes: FloatArray
    briefs: torch.Tensor | None = None
    """The speakers' encoded briefs, of shape `[B, H]`."""
    addressee_briefs: torch.Tensor | None = None
    states: NDArray[np.object_] | None = None
    """The task's states after the step."""
    step_rewards: FloatArray | None = None
    call_mask: NDArray[np.bool_] | None = None


@dataclass(eq=False)
class Turns:
    """A batch of B replies and their histories. Each score is computed on first access and cached.

    In the equations, a is the reply and q the turn that it answers. A score is a `[B, T]` array of per-token
    log-probabilities that includes the end token and is 0 on padding.
    """

    model: Model
    dull_replies: DullReplies
    texts: Sequence[str]
    histories: Sequence[tuple[str, ...]]
    tokens: Tokens
    """The token IDs of the replies, of shape `[B, T]`."""
    context_before: Context
    """The encoded histories."""
    context_after: Context
    """The encoded histories with the replies appended."""
    speaker_ids: Indices
    """The speaker and addressee IDs, of shape `[B, 2]`."""
    done: NDArray[np.bool_]
    """Whether each dialogue ends with this step, of shape `[B]`."""
    partner_texts: Sequence[str | None] | None = None
    """The partners' answers. An entry is "" if the partner took no turn, and None if there is no partner."""
    task: TaskView | None = None
    vector_caches: Sequence[VectorCache] | None = None
    """Each dialogue's cache for the reward model, so that a turn is encoded once."""
    has_read_outcomes: bool = field(default=False, init=False, repr=False)
    _score_cache: dict[str, FloatArray] = field(default_factory=dict, init=False, repr=False)
    _truncation_cache: dict[int, Turns] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, row: int) -> Turn:
        return Turn(self.texts[row], self.histories[row], self, row)

    @property
    def scenarios(self) -> list[Any]:
        return [None] * len(self) if self.task is None else [*self.task.scenarios]

    @property
    def sides(self) -> Indices:
        """The speakers' sides, of shape `[B]`. Side 0 speaks first after the opener, and side 1 second."""
        return np.zeros(len(self), np.int64) if self.task is None else self.task.sides

    @property
    def outcomes(self) -> FloatArray:
        """The speakers' task outcomes, of shape `[B]`. Rows whose dialogue continues are 0."""
        self.has_read_outcomes = True
        return np.zeros(len(self)) if self.task is None else self.task.outcomes

    @property
    def states(self) -> list[Any]:
        """The task's state after each step."""
        return [None] * len(self) if self.task is None or self.task.states is None else [*self.task.states]

    @property
    def step_rewards(self) -> FloatArray:
        """The values of the task's `step_reward`, of shape `[B]`."""
        rewards = None if self.task is None else self.task.step_rewards
        return np.zeros(len(self)) if rewards is None else rewards

    @property
    def is_call(self) -> NDArray[np.bool_]:
        """Whether each reply is a tool call, of shape `[B]`. The answer to a call is its result."""
        call_mask = None if self.task is None else self.task.call_mask
        return np.zeros(len(self), bool) if call_mask is None else call_mask

    def replace_outcomes(self, outcomes: FloatArray) -> Turns:
        """Return a shallow copy that has `outcomes` and shares the cached scores."""
        assert self.task is not None
        clone = copy.copy(self)
        clone.task = self.task._replace(outcomes=outcomes)
        return clone

    def build_observation(self, rows: Indices, is_addressee: bool = False) -> Observation:
        """Return the speakers' observations before the replies in `rows`, or the addressees' after them."""
        context = self.context_after if is_addressee else self.context_before
        briefs = self.task and (self.task.addressee_briefs if is_addressee else self.task.briefs)
        return self.model.network.build_observation(
            context if len(rows) == len(self) else context.select_rows(rows),
            self.speaker_ids[rows, :: -1 if is_addressee else 1],
            briefs[rows] if isinstance(briefs, torch.Tensor) else None,
        )

    @functools.cached_property
    def lengths(self) -> Indices:
        """The token count |a| of each reply including the end token, of shape `[B]`."""
        return compute_lengths(self.tokens)

    @functools.cached_property
    def words(self) -> list[tuple[str, ...]]:
        return [words(text) for text in self.texts]

    @functools.cached_property
    def is_dull(self) -> NDArray[np.bool_]:
        return np.array([text in self.dull_replies for text in self.texts])

    @functools.cached_property
    def depths(self) -> Indices:
        """The number of turns in each history, of shape `[B]`."""
        return np.array([len(history) for history in self.histories])

    @property
    def message_tokens(self) -> Tokens:
        """The token IDs of q, of shape `[B, T]`. A row is empty if its history is empty."""
        return self.context_before.tokens[:, -1]

    @property
    def vectors(self) -> FloatArray:
        """The encoder vector of each reply, of shape `[B, H]`."""
        return self.context_after.vectors[:, -1].float().cpu().numpy()

    @property
    def own_previous_vectors(self) -> FloatArray:
        """The encoder vector of each speaker's previous turn, of shape `[B, H]`. It is valid where `depths >= 2`."""
        return self.context_before.vectors[:, -2].float().cpu().numpy()

    @functools.cached_property
    def overlaps(self) -> FloatArray:
        """The maximum word overlap of each reply with any of the last 16 turns, of shape `[B]`."""
        return np.array(
            [
                max(
                    [
                        compute_overlap(reply_words, get_word_set(text))
                        for text in history[-_MAX_OVERLAP_TURNS:]
                    ],
                    default=0.0,
                )
                for reply_words, history in zip(map(get_word_set, self.texts), self.histories, strict=True)
            ]
        )

    @functools.cached_property
    def ratings(self) -> Ratings:
        """The reward model's ratings of how sensible, specific and relevant each English reply is."""
        reward_model = load_reward_model(self.model.device, self.model.precision)
        return reward_model.rate_replies(self.histories, self.texts, self.vector_caches)

    @functools.cached_property
    def random_keys(self) -> Keys:
        """Random keys of shape `[B]` for a reward that samples. Each depends only on its reply's tokens."""
        return seeded(0, [zlib.crc32(row.tobytes()) for row in self.tokens])

    @functools.cached_property
    def answers(self) -> list[str]:
        """The partners' answers. For a row without a partner, the answer is sampled from the supervised model."""
        partner_texts = list(self.partner_texts or [None] * len(self))
        if len(rows := np.flatnonzero([text is None for text in partner_texts])):
            condition = self.model.network.build_forward_condition(
                self.build_observation(rows, is_addressee=True)
            )
            tokens = sample_tokens(self.model.get_fast_decoder(), condition, self.random_keys[rows])
            for row, text in zip(rows, self.model.decode(tokens), strict=True):
                partner_texts[row] = text
        return [text or "" for text in partner_texts]

    @property
    def has_read_answers(self) -> bool:
        return "answers" in vars(self)

    @property
    def forward(self) -> FloatArray:
        """The per-token log p(a | history), of shape `[B, T]`."""
        return self._get_score("forward")

    @property
    def language_model(self) -> FloatArray:
        """The per-token log p(a), of shape `[B, T]`."""
        return self._get_score("language_model")

    @property
    def backward(self) -> FloatArray:
        """The per-token log p_backward(q | a), of shape `[B, T]`."""
        return self._get_score("backward")

    @property
    def message_language_model(self) -> FloatArray:
        """The per-token log p(q), of shape `[B, T]`."""
        return self._get_score("message_language_model")

    @property
    def dull(self) -> FloatArray:
        """The per-token log p(s | history, a) of each of the D dull replies s, of shape `[B, D, T]`."""
        return self._get_score("dull")

    @functools.cached_property
    def unigram(self) -> FloatArray:
        """The per-token log p(a) under a unigram model of the training data, of shape `[B, T]`."""
        return self.model.network.frequency.cpu().numpy()[self.tokens] * (
            np.arange(self.tokens.shape[1]) < self.lengths[:, None]
        )

    def compute_reference_log_probs(self, temperature: float) -> FloatArray:
        """Return the `[B]` sequence log-probabilities log p(a | history) at `temperature`, for a KL penalty."""
        network = self.model.network
        condition = network.build_forward_condition(self.build_observation(np.arange(len(self))))
        log_probs = network.decoder.compute_log_probs(condition, self.tokens, temperature=temperature)
        return log_probs.sum(1).cpu().numpy()

    def truncate_history(self, turn_count: int) -> Turns:
        """Return the same replies with each history truncated to its last `turn_count` turns: 0, 1 or 2."""
        if turn_count not in self._truncation_cache:
            depths = np.minimum(self.depths, turn_count)
            recent_tokens = np.concatenate([self.context_before.tokens[:, -2:], self.tokens[:, None]], axis=1)
            turn_mask = np.arange(-2, 1) >= -depths[:, None]
            padded_mask = np.pad(turn_mask, ((0, 0), (1, 0)), constant_values=True)
            token_rows = np.pad(recent_tokens, ((0, 0), (1, 0), (0, 0)))[padded_mask]
            reply_indices = np.cumsum(depths + 2) - 1
            contexts = self.model.network.encoder.encode_dialogues(
                token_rows, depths + 2, np.concatenate([reply_indices - 1, reply_indices])
            )
            context_before, context_after = (
                contexts.select_rows(rows) for rows in np.split(np.arange(2 * len(self)), 2)
            )
            histories = [
                history[len(history) - depth :] for history, depth in zip(self.histories, depths, strict=True)
            ]
            self._truncation_cache[turn_count] = replace(
                self, histories=histories, context_before=context_before, context_after=context_after
            )
        return self._truncation_cache[turn_count]

    def _get_score(self, name: str) -> FloatArray:
        self.compute_scores([name])
        return self._score_cache[name]

    def compute_scores(self, names: Iterable[str]) -> None:
        """Compute and cache the scores in `names` that are not yet cached, in one decoder pass."""
        missing_names = set(names) - self._score_cache.keys()
        if unknown_names := missing_names.difference(SCORE_NAMES):
            raise make_unknown_name_error("score", unknown_names.pop(), SCORE_NAMES)
        if not missing_names:
            return
        for name, score in compute_lstm_scores(self, missing_names).items():
            # All rewards share these arrays, so they are read-only.
            score.flags.writeable = False
            self._score_cache[name] = score
