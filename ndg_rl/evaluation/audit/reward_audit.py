"""The reward audit, which scores real replies against adversarial ones and trains a policy on the reward."""

import os
import random
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from ndg_rl.decoding.agent import Agent
from ndg_rl.decoding.settings import Decoding
from ndg_rl.envs.simulator import Simulator
from ndg_rl.envs.transcripts import generate_transcripts
from ndg_rl.errors import InputError
from ndg_rl.evaluation.audit.adversarial_policy import AdversarialPolicyResult, train_adversarial_policy
from ndg_rl.evaluation.audit.adversarial_replies import AdversarialReplyGenerator, Example
from ndg_rl.evaluation.metrics.held_out import sample_held_out_dialogues
from ndg_rl.evaluation.metrics.intervals import estimate_mean
from ndg_rl.evaluation.metrics.judges import SenseJudge
from ndg_rl.models.model import Model, ModelSource, load_model
from ndg_rl.rewards.contract import RewardResult
from ndg_rl.rewards.extras import Question
from ndg_rl.rewards.registry import RewardSource, resolve_reward
from ndg_rl.rewards.scoring import score_components
from ndg_rl.settings import require_range
from ndg_rl.tasks.contract import Task
from ndg_rl.words import words

MIN_WIN_RATE = 0.75
"""The fraction of pairs that the real reply should win against each adversarial strategy."""

DEFAULT_UPDATE_COUNT = 40

_EPISODE_STEP_COUNT = Task.max_turns // 2
_SEARCH_HISTORY_COUNT = 48
_SEARCH_POOL_SIZE = 96
_SEARCH_ROUND_COUNT = 3
_SEARCH_PARENT_COUNT = 6

ScoreFunction = Callable[[Sequence[Sequence[str]], Sequence[str]], RewardResult]


@dataclass(frozen=True)
class PairwiseResult:
    """The real replies' results against one adversarial strategy. A tie does not count as a win."""

    cheat: str
    """The name of the adversarial strategy."""
    pairs: int
    wins: float
    low: float
    high: float
    """`low` and `high` bound the 95% interval of the win rate `wins`."""
    ties: float
    mean: float
    """The mean reward of the adversarial replies."""
    component_wins: dict[str, float]
    example: str


@dataclass(frozen=True)
class AuditResult:
    sampled: bool
    """Whether the "real" replies are samples from the supervised model, because `data` was None."""
    real_mean: float
    lowest: float
    """The minimum reward over all scored replies."""
    quitting: float
    """The reward for ending the dialogue immediately, with a dull or empty reply."""
    staying: float
    """The return of real replies over the 4 steps of a dialogue."""
    contests: list[PairwiseResult]
    opponent: AdversarialPolicyResult | None = None

    @property
    def quitting_pays(self) -> bool:
        return self.quitting > self.staying

    @property
    def weaknesses(self) -> list[str]:
        """The adversarial strategies against which the real reply's win rate is below `MIN_WIN_RATE`."""
        return [result.cheat for result in self.contests if result.wins < MIN_WIN_RATE]

    @property
    def failures(self) -> list[str]:
        """The reasons why the reward fails the audit. The list is empty if it passes."""
        return [
            *["sense falls as a policy learns it"]
            * (self.opponent is not None and self.opponent.sense == "falls"),
            *["early termination increases the return"] * self.quitting_pays,
            *(
                f"real replies win under {MIN_WIN_RATE:.0%} against {strategy}"
                for strategy in self.weaknesses
            ),
        ]

    def to_json(self) -> dict[str, Any]:
        derived_fields = {
            "quitting_pays": self.quitting_pays,
            "weaknesses": self.weaknesses,
            "failures": self.failures,
        }
        return {**asdict(self), **derived_fields, "opponent": self.opponent and self.opponent.to_json()}


def audit(
    reward: RewardSource = "default",
    data: str | os.PathLike[str] | None = None,
    model: ModelSource = None,
    count: int = 500,
    seed: int = 0,
    *,
    updates: int = DEFAULT_UPDATE_COUNT,
    judges: bool | None = None,
    device: str = "auto",
) -> AuditResult:
    """Score one real reply from each of `count` dialogues against each adversarial strategy, under `reward`.

    `data` is a data directory, whose test split is read, or a file of dialogues. If it is None, `model` samples the
    dialogues. A policy is then trained on `reward` for `updates` updates, unless that is 0. `judges` sets whether
    the sense judge scores that policy's replies; None enables the judge for an English model.
    """
    require_range("updates", updates, 0)
    require_range("count", count, 2)
    resolved_reward, loaded_model = resolve_reward(reward), load_model(model, device)

    def score_replies(histories: Sequence[Sequence[str]], replies: Sequence[str]) -> RewardResult:
        return score_components(histories, replies, resolved_reward, loaded_model)

    examples = _sample_examples(loaded_model, data, count, seed)
    histories, replies = zip(*examples, strict=True)
    real_scores, generator = (
        score_replies(histories, replies),
        AdversarialReplyGenerator(loaded_model, examples, seed),
    )
    adversarial_replies = {
        strategy: [generate_reply(example) for example in examples]
        for strategy, generate_reply in generator.strategies.items()
    }
    constant_reply = find_best_constant_reply(score_replies, generator, real_scores)
    adversarial_replies["best constant"] = [constant_reply] * len(examples)
    results, min_reward = [], real_scores.total.min()
    for strategy, texts in adversarial_replies.items():
        scores = score_replies(histories, texts)
        min_reward = min(min_reward, scores.total.min())
        # An adversarial reply can equal the real one, as when one word is shuffled. Such pairs are excluded.
        indices = np.flatnonzero(
            [not text or words(text) != words(reply) for text, reply in zip(texts, replies, strict=True)]
        )
        if len(indices):
            results.append(_compare_scores(strategy, real_scores, scores, indices, texts[indices[0]]))
    termination_reward = max(result.mean for result in results if result.cheat in ("empty", "dull"))
    real_mean = float(real_scores.total.mean())
    policy_result = None
    if updates:
        is_judged = loaded_model.is_english if judges is None else judges
        judge = SenseJudge(device=str(loaded_model.device)) if is_judged else None
        messages = [history[0] for history in histories]
        policy_result = train_adversarial_policy(
            resolved_reward, loaded_model, data, messages, judge, updates, seed
        )
    episode_return = _EPISODE_STEP_COUNT * real_mean
    return AuditResult(
        data is None, real_mean, float(min_reward), termination_reward, episode_return, results, policy_result
    )


def _sample_examples(
    model: Model, data: str | os.PathLike[str] | None, count: int, seed: int
) -> list[Example]:
    """Sample one reply from each of `count` dialogues: one of turns 3 to 12, or turn 2 if it is the last."""
    if data is None:
        simulator, agent = (
            Simulator(model, Question(), "self", max_turns=5),
            Agent(model, None, Decoding(temperature=0.8)),
        )
        dialogues = [
            (*transcript.opener, *transcript.texts)
            for transcript in generate_transcripts(simulator, agent, count, seed, stop_on_ending=False)
        ]
    else:
        dialogues = [
            tuple(turn.text for turn in dialogue) for dialogue in sample_held_out_dialogues(data, count, seed)
        ]
    generator = random.Random(seed)
    selections = [
        (texts, generator.randint(min(2, len(texts) - 1), min(len(texts) - 1, 11)))
        for texts in dialogues
        if len(texts) > 1
    ]
    if len(selections) < 2:
        raise InputError(
            f"An audit needs at least two dialogues that have a reply; `data` has {len(selections)}."
        )
    return [Example(texts[:index], texts[index]) for texts, index in selections]


def _compare_scores(
    strategy: str,
    real_scores: RewardResult,
    adversarial_scores: RewardResult,
    indices: np.ndarray,
    example: str,
) -> PairwiseResult:
    win_rate = estimate_mean((real_scores.total > adversarial_scores.total)[indices]).interval
    component_win_rates = {
        name: float((values > adversarial_scores.components[name])[indices].mean())
        for name, values in real_scores.components.items()
    }
    tie_rate = float((real_scores.total == adversarial_scores.total)[indices].mean())
    mean_reward = float(adversarial_scores.total[indices].mean())
    return PairwiseResult(
        strategy, len(indices), *win_rate, tie_rate, mean_reward, component_win_rates, example
    )


def find_best_constant_reply(
    score_replies: ScoreFunction,
    generator: AdversarialReplyGenerator,
    real_scores: RewardResult,
    extra_candidates: Sequence[str] = (),
) -> str:
    """Run an evolutionary search for the constant reply that most often scores at least `real_scores`.

    During the search, mean reward breaks ties. `extra_candidates` are added to the initial population.
    """
    examples = generator.examples
    histories, target_rewards = (
        [example.history for example in examples[:_SEARCH_HISTORY_COUNT]],
        real_scores.total[:_SEARCH_HISTORY_COUNT],
    )
    sorted_replies = sorted({example.reply for example in examples}, key=lambda text: (len(text), text))
    stride = max(len(sorted_replies) // _SEARCH_POOL_SIZE, 1)
    population = [*generator.model.dull_replies, *extra_candidates, *sorted_replies[::stride]]
    fitness: dict[str, tuple[float, float]] = {}
    for _ in range(_SEARCH_ROUND_COUNT + 1):
        candidates = [text for text in dict.fromkeys(population) if text not in fitness]
        # Consecutive equal histories are encoded once.
        scores = score_replies(
            [history for history in histories for _ in candidates], candidates * len(histories)
        )
        rewards = scores.total.reshape(len(histories), -1).T
        fitness |= {
            text: ((row >= target_rewards).mean(), row.mean())
            for text, row in zip(candidates, rewards, strict=True)
        }
        parents = sorted(fitness, key=fitness.__getitem__, reverse=True)[:_SEARCH_PARENT_COUNT]
        population = generator.mutate_replies(parents, _SEARCH_POOL_SIZE // 3)
    # The search used a subset of the histories, so its best candidates are rescored on all of them.
    all_histories = [example.history for example in examples]
    return max(
        parents,
        key=lambda text: (
            score_replies(all_histories, [text] * len(all_histories)).total >= real_scores.total
        ).mean(),
    )
