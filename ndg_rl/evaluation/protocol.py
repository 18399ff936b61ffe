"""The evaluation protocols, which compute one agent's metrics in chit-chat or in a task."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ndg_rl.corpus import Dialogue, Episode
from ndg_rl.decoding.protocol import ReplyGenerator
from ndg_rl.envs.simulator import Simulator, Transition
from ndg_rl.envs.transcripts import FirstReplyCache, Transcript, generate_transcripts
from ndg_rl.evaluation.comparison.results import HUMAN_AGENT
from ndg_rl.evaluation.metrics.bleu import estimate_bleu
from ndg_rl.evaluation.metrics.intervals import Estimate, Metrics, estimate_mean, estimate_ratio
from ndg_rl.evaluation.metrics.judges import FluencyJudge, RelevanceJudge, SenseJudge
from ndg_rl.evaluation.metrics.rewards import estimate_reward_per_turn
from ndg_rl.evaluation.metrics.text import compute_text_metrics
from ndg_rl.evaluation.perplexity import dialogue_losses
from ndg_rl.rewards.contract import Scorer
from ndg_rl.rewards.extras import Question
from ndg_rl.tasks.contract import History
from ndg_rl.tasks.runner import to_object_array
from ndg_rl.words import is_repetition


class AgentResult(NamedTuple):
    metrics: Metrics
    transcripts: list[Transcript]
    """The dialogues with the simulator's own partner, or in self-play."""
    partner_metrics: dict[str, Metrics]
    """The metrics against each partner, by name. The first is the held-out partner."""


@dataclass
class ChatProtocol:
    simulator: Simulator
    dialogue_count: int
    seed: int
    use_held_out_reward: bool
    """Whether the reward is measured against the held-out partner."""
    dialogues: list[Dialogue] | None
    judges: tuple[SenseJudge, FluencyJudge, RelevanceJudge] | None
    _perplexity_cache: dict[int, Estimate] = field(default_factory=dict)

    @property
    def human_replies(self) -> list[list[str]]:
        """The human turns after each opener, or an empty list if any opener has none."""
        replies = [
            [turn.text for turn in dialogue[1 : 1 + self.simulator.max_turns]]
            for dialogue in self.dialogues or []
        ]
        return replies if all(replies) else []

    def evaluate_pair(
        self, agent: ReplyGenerator, partner: ReplyGenerator
    ) -> tuple[Metrics, list[Transcript]]:
        return self._run_episodes(self.simulator.replace(partner=partner), agent, {})

    def _run_episodes(
        self, simulator: Simulator, agent: ReplyGenerator, cache: FirstReplyCache
    ) -> tuple[Metrics, list[Transcript]]:
        transcripts = list(
            generate_transcripts(simulator, agent, self.dialogue_count, self.seed, first_reply_cache=cache)
        )
        turn_counts = [transcript.lasted for transcript in transcripts]
        return {
            "reward": estimate_reward_per_turn(transcripts),
            "turns": estimate_mean(turn_counts),
        }, transcripts

    def evaluate_agent(self, agent: ReplyGenerator, partners: Mapping[str, ReplyGenerator]) -> AgentResult:
        cache: FirstReplyCache = {}
        self_play_metrics, transcripts = self._run_episodes(self.simulator, agent, cache)
        # Without `use_held_out_reward`, only the lengths of these dialogues are used, so a trivial reward saves time.
        scorer = self.simulator.scorer if self.use_held_out_reward else Scorer(Question())
        partner_metrics = {
            name: self._run_episodes(self.simulator.replace(partner=partner, scorer=scorer), agent, cache)[0]
            for name, partner in partners.items()
        }
        held_out_metrics = next(iter(partner_metrics.values()))
        metrics = {
            "turns": self_play_metrics["turns"],
            "stranger_turns": held_out_metrics["turns"],
            "reward": (held_out_metrics if self.use_held_out_reward else self_play_metrics)["reward"],
            **compute_text_metrics(
                [transcript.opener for transcript in transcripts],
                [transcript.texts for transcript in transcripts],
                self.simulator.dull_replies,
            ),
        }
        if self.dialogues and (references := self.human_replies):
            metrics["bleu"] = estimate_bleu(
                [transcript.texts[0] for transcript in transcripts], [texts[0] for texts in references]
            )
            if agent.model and agent.decoder:
                if id(agent.decoder) not in self._perplexity_cache:
                    losses = dialogue_losses(agent.model, self.dialogues, agent.decoder)
                    self._perplexity_cache[id(agent.decoder)] = losses.perplexity()
                metrics["perplexity"] = self._perplexity_cache[id(agent.decoder)]
        return AgentResult(metrics, transcripts, partner_metrics)

    def compute_human_metrics(self) -> Metrics:
        simulator, replies = self.simulator, self.human_replies
        return (
            compute_text_metrics(simulator.openers or [], replies, simulator.dull_replies) if replies else {}
        )

    def compute_judge_metrics(self, transcripts: dict[str, list[Transcript]]) -> dict[str, Metrics]:
        """Return the judges' scores for the first replies of each agent in `transcripts`, and for the human ones.

        The sense judge scores all agents in one call, so that it encodes each opener once.
        """
        if not self.judges:
            return {}
        sense_judge, fluency_judge, relevance_judge = self.judges
        openers = [transcript.opener for transcript in next(iter(transcripts.values()))]
        first_replies = {
            name: [transcript.texts[0] for transcript in agent_transcripts]
            for name, agent_transcripts in transcripts.items()
        }
        first_replies |= (
            {HUMAN_AGENT: [texts[0] for texts in self.human_replies]} if self.human_replies else {}
        )
        sense_scores = sense_judge(
            openers * len(first_replies), [text for texts in first_replies.values() for text in texts]
        )
        return {
            name: {
                "sense": estimate_mean(scores),
                "fluency": estimate_ratio(*fluency_judge(texts)),
                "relevance": estimate_mean(relevance_judge([opener[-1] for opener in openers], texts)),
            }
            for (name, texts), scores in zip(
                first_replies.items(), np.split(sense_scores, len(first_replies)), strict=True
            )
        }


@dataclass
class TaskProtocol:
    simulator: Simulator
    dialogue_count: int
    seed: int
    episodes: list[Episode]
    """The human dialogues for this task, if the data has any."""

    def evaluate_pair(
        self, agent: ReplyGenerator, partner: ReplyGenerator
    ) -> tuple[Metrics, list[Transcript]]:
        return self._run_episodes(self.simulator.replace(partner=partner), agent)

    def evaluate_agent(self, agent: ReplyGenerator, partners: Mapping[str, ReplyGenerator]) -> AgentResult:
        metrics, transcripts = self._run_episodes(self.simulator, agent)
        partner_metrics = {name: self.evaluate_pair(agent, partner)[0] for name, partner in partners.items()}
        held_out_metrics = next(iter(partner_metrics.values()))
        metrics |= {f"stranger_{name}": estimate for name, estimate in held_out_metrics.items()}
        # `dialogue_losses` reads only public turns, so it would score a turn without the results that it depends on.
        if (
            self.episodes
            and agent.model
            and agent.decoder
            and not any(episode.calls for episode in self.episodes)
        ):
            views = [episode.to_view(0) for episode in self.episodes]
            brief_pairs = [self.simulator.task_runner.get_briefs([episode.scenario]) for episode in views]
            turn_briefs = [
                [pair[(index - episode.opener_turns) % 2] for index in range(len(episode.turns))]
                for pair, episode in zip(brief_pairs, views, strict=True)
            ]
            dialogues = [episode.turns for episode in views]
            metrics["perplexity"] = dialogue_losses(
                agent.model, dialogues, agent.decoder, briefs=turn_briefs
            ).perplexity()
        return AgentResult(metrics, transcripts, partner_metrics)

    def _run_episodes(self, simulator: Simulator, agent: ReplyGenerator) -> tuple[Metrics, list[Transcript]]:
        # Maps the ID of a transcript to its negative log-likelihood and its token count.
        loss_totals: dict[int, np.ndarray] = {}

        def accumulate_losses(active_transcripts: list[Transcript], transition: Transition) -> None:
            rows = np.stack([-transition.turns.forward.sum(1), transition.turns.lengths], axis=1)
            for transcript, row in zip(active_transcripts, rows, strict=True):
                loss_totals[id(transcript)] = loss_totals.get(id(transcript), 0) + row

        transcripts = list(
            generate_transcripts(
                simulator, agent, self.dialogue_count, self.seed, step_callback=accumulate_losses
            )
        )
        agent_turns = [transcript.texts[::2] for transcript in transcripts]
        repetition_counts = [
            sum(
                any(is_repetition(text, earlier_text) for earlier_text in texts[:index])
                for index, text in enumerate(texts)
            )
            for texts in agent_turns
        ]
        metrics = self._compute_outcome_metrics(
            [transcript.scenario for transcript in transcripts],
            [transcript.history for transcript in transcripts],
            [transcript.state for transcript in transcripts],
        ) | {
            "length": estimate_mean([len(transcript.texts) for transcript in transcripts]),
            "repeats": estimate_ratio(repetition_counts, [*map(len, agent_turns)]),
            "drift": estimate_ratio(*np.array([loss_totals[id(transcript)] for transcript in transcripts]).T),
            "reward": estimate_reward_per_turn(transcripts),
        }
        return metrics, transcripts

    def _compute_outcome_metrics(
        self, scenarios: list[object], histories: list[History], states: list[object]
    ) -> Metrics:
        task_runner = self.simulator.task_runner
        outcomes, measures = (
            task_runner.compute_outcomes(to_object_array(scenarios), histories, states),
            [*map(task_runner.compute_measures, scenarios, histories, states, strict=True)],
        )
        metrics = {"outcome": estimate_mean(outcomes[:, 0]), "partner_outcome": estimate_mean(outcomes[:, 1])}
        for name in dict.fromkeys(name for row in measures for name in row):
            values = np.array([row.get(name, np.nan) for row in measures])
            metrics[name] = estimate_ratio(np.nan_to_num(values), ~np.isnan(values))
        return metrics

    def compute_human_metrics(self) -> Metrics:
        """Return the metrics of the `episodes` that record their `last_moves`, or an empty dict if none does."""
        episodes = [episode for episode in self.episodes if episode.last_moves]
        histories = [(*(text for _, text in episode.turns), *episode.last_moves) for episode in episodes]
        if not episodes:
            return {}
        return self._compute_outcome_metrics(
            [episode.scenario for episode in episodes], histories, [None] * len(episodes)
        ) | {"length": estimate_mean([len(episode.turns) - episode.opener_turns for episode in episodes])}
