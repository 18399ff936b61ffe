"""Additional built-in rewards: those of Li's 2016 lecture, the task outcome, and three shaping terms."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ndg_rl.decoding.sampling import sample_tokens
from ndg_rl.kernels.packing import Indices
from ndg_rl.models.encoder import Context
from ndg_rl.models.streams import Keys, fold_in
from ndg_rl.models.tokenizer import END_TOKEN_ID
from ndg_rl.rewards import paper
from ndg_rl.rewards.contract import Reward
from ndg_rl.rewards.turns import FloatArray, Turns
from ndg_rl.rollout import run_rollout
from ndg_rl.words import count_repeated_bigrams, is_repetition


class Mmi(Reward):
    """Scores exp(r3 / 2), the geometric mean of the per-token forward and backward probabilities.

    The value is in (0, 1], so a product that includes it is monotonic in its other factors.
    """

    name = "mmi"
    needs = paper.COHERENCE.needs

    def score(self, turns: Turns) -> FloatArray:
        return np.exp(paper.COHERENCE.score(turns) / 2)


class Informativeness(Reward):
    """Scores the mean tf-idf of the reply's tokens, divided by the maximum idf. Duplicate tokens count once."""

    name = "informativeness"

    def score(self, turns: Turns) -> FloatArray:
        token_idf = turns.model.network.rarity.cpu().numpy()
        tokens = np.sort(turns.tokens, axis=1)
        is_first_occurrence = np.diff(tokens, axis=1, prepend=END_TOKEN_ID) != 0
        return (token_idf[tokens] * is_first_occurrence).sum(1) / turns.lengths / max(token_idf.max(), 1e-6)


@dataclass(frozen=True)
class _EncodedDialogues:
    """The states of a rollout that needs no texts. `speaker_ids` has the next speaker first."""

    context: Context
    speaker_ids: Indices
    keys: Keys

    def __len__(self) -> int:
        return len(self.keys)

    def take(self, rows: Indices) -> _EncodedDialogues:
        return _EncodedDialogues(self.context.select_rows(rows), self.speaker_ids[rows], self.keys[rows])


class TurnsBeforeDull(Reward):
    """Counts the turns before the first dull one in a rollout of the supervised model, up to `horizon`.

    The count includes the reply.
    """

    name = "turns_before_dull"

    def __init__(self, horizon: int = 4) -> None:
        self.horizon = horizon

    def score(self, turns: Turns) -> FloatArray:
        model, network = turns.model, turns.model.network

        def sample_turn(
            states: _EncodedDialogues, rows: Indices, step_index: int
        ) -> tuple[NDArray[np.bool_], _EncodedDialogues, NDArray[np.bool_]]:
            observation = network.build_observation(states.context, states.speaker_ids)
            condition = network.build_forward_condition(observation)
            tokens = sample_tokens(model.get_fast_decoder(), condition, fold_in(states.keys, step_index))
            is_dull = np.array([text in turns.dull_replies for text in model.decode(tokens)])
            context = network.encoder.extend_context(states.context, tokens)
            return is_dull, _EncodedDialogues(context, states.speaker_ids[:, ::-1], states.keys), is_dull

        states = _EncodedDialogues(turns.context_after, turns.speaker_ids[:, ::-1], turns.random_keys)
        turn_counts = np.where(turns.is_dull, 0.0, self.horizon > 0)
        start_rows = np.flatnonzero(turn_counts)
        for rows, is_dull in run_rollout(states.take(start_rows), sample_turn, self.horizon - 1):
            turn_counts[start_rows[rows]] += ~is_dull
        return turn_counts


class Outcome(Reward):
    """Scores the speaker's task outcome at the terminal step, and 0 at every earlier step."""

    name = "outcome"

    def score(self, turns: Turns) -> FloatArray:
        return turns.outcomes


class StepReward(Reward):
    """Scores the task's `step_reward` at every step."""

    name = "step_reward"

    def score(self, turns: Turns) -> FloatArray:
        return turns.step_rewards


class Alive(Reward):
    """Scores 1 for a reply that is neither dull nor a repetition of the speaker's previous turn.

    Add this survival bonus to a negative reward, so that early termination does not maximize the return.
    """

    name = "alive"

    def score(self, turns: Turns) -> list[bool]:
        return [
            not (is_dull or (len(history) > 1 and is_repetition(text, history[-2])))
            for text, history, is_dull in zip(turns.texts, turns.histories, turns.is_dull, strict=True)
        ]


class Question(Reward):
    """Scores 1 for a reply that contains at least one word and a question mark."""

    name = "question"

    def score(self, turns: Turns) -> list[bool]:
        question_marks = set("?\uff1f\u061f")
        return [
            bool(words) and not question_marks.isdisjoint(text)
            for text, words in zip(turns.texts, turns.words, strict=True)
        ]


class Repetition(Reward):
    """Scores the maximum of the reply's fraction of repeated bigrams and its word overlap with an earlier turn.

    The value is in [0, 1]. Use it with a negative weight.
    """

    name = "repetition"

    def score(self, turns: Turns) -> list[float]:
        return [
            max(count_repeated_bigrams(words) / max(len(words) - 1, 1), history_overlap)
            for words, history_overlap in zip(turns.words, turns.overlaps, strict=True)
        ]
