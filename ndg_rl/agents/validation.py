"""Validation of a policy on dialogues that it is not trained on."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ndg_rl.agents.partners import TrainingPartners
from ndg_rl.agents.settings import TrainSettings
from ndg_rl.decoding.protocol import ReplyGenerator
from ndg_rl.envs.openers import load_start_arguments
from ndg_rl.envs.simulator import Simulator
from ndg_rl.envs.transcripts import Transcript, generate_transcripts
from ndg_rl.words import compute_distinct_n, find_most_common

COLLAPSE_THRESHOLD = 0.3
_LOGGED_DIALOGUE_COUNT = 5
_VALIDATION_SEED = 2**40


def _strip_partner_path(transcript: Transcript) -> Transcript:
    """Return `transcript` without the directories in its partner's name. The log is distributed with the run."""
    return replace(transcript, partner=transcript.partner and Path(transcript.partner).name)


class Validator:
    """An evaluator with fixed openers: the validation split of a data directory, or otherwise a seeded sample."""

    def __init__(self, simulator: Simulator, settings: TrainSettings, partners: TrainingPartners) -> None:
        self._partners = partners
        self.simulator, self.dialogue_count = simulator, settings.validation_dialogues
        split_path = Path(settings.data or "") / "valid.jsonl"
        if settings.data and split_path.is_file() and split_path.stat().st_size:
            start_arguments = load_start_arguments(settings.data, simulator.task_runner, "valid")
            self.simulator = simulator.replace(**start_arguments)

    @property
    def max_dialogue_count(self) -> int:
        """An upper bound on the number of dialogues that one validation runs."""
        uses_data = bool(self.simulator.openers or self.simulator.scenarios)
        return 2 * self.dialogue_count + uses_data * min(self.dialogue_count, _LOGGED_DIALOGUE_COUNT)

    def __call__(self, agent: ReplyGenerator) -> dict[str, Any]:
        """Return the validation metrics of `agent`.

        `"score"` is the mean total reward of a dialogue, over greedy and sampled dialogues. The other metrics,
        except `"sampled_reward"`, use only the greedy dialogues.
        """
        simulator = self.simulator.replace(partner=self._partners.build_partner(agent, is_validation=True))
        task_runner = simulator.task_runner
        greedy_agent = agent.using(decode="greedy")
        greedy_transcripts, sampled_transcripts = (
            list(generate_transcripts(simulator, decoding_agent, self.dialogue_count, _VALIDATION_SEED))
            for decoding_agent in (greedy_agent, agent.using(decode="sample"))
        )
        greedy_rewards, sampled_rewards = (
            [rewards["total"] for transcript in transcripts for rewards in transcript.rewards if rewards]
            for transcripts in (greedy_transcripts, sampled_transcripts)
        )
        agent_replies = [
            text
            for transcript in greedy_transcripts
            for text, rewards in zip(transcript.texts, transcript.rewards, strict=True)
            if rewards
        ]
        top_reply, top_reply_fraction = find_most_common(agent_replies)
        logged_transcripts = greedy_transcripts[:_LOGGED_DIALOGUE_COUNT]
        if simulator.scenarios and not task_runner.has_draw:
            # Every scenario of this task comes from the data, which must not appear in the log.
            logged_transcripts = []
        elif simulator.openers or simulator.scenarios:
            # The log is distributed with the run, so its dialogues start from sampled openers instead of the data.
            data_free_simulator = simulator.replace(openers=None, scenarios=None)
            logged_transcripts = list(
                generate_transcripts(
                    data_free_simulator, greedy_agent, len(logged_transcripts), _VALIDATION_SEED
                )
            )
        task_metrics = {}
        if task_runner.has_outcome:
            successes = [
                task_runner.compute_measures(transcript.scenario, transcript.history, transcript.state)[
                    "success"
                ]
                for transcript in greedy_transcripts
            ]
            outcomes = [transcript.outcome[0] for transcript in greedy_transcripts if transcript.outcome]
            task_metrics = {"outcome": float(np.mean(outcomes)), "success": float(np.mean(successes))}
        return {
            "score": float(np.mean([sum(greedy_rewards), sum(sampled_rewards)])) / self.dialogue_count,
            **task_metrics,
            "greedy_reward": float(np.mean(greedy_rewards)),
            "sampled_reward": float(np.mean(sampled_rewards)),
            "turns": float(np.mean([transcript.lasted for transcript in greedy_transcripts])),
            "distinct_2": compute_distinct_n([transcript.texts[0] for transcript in greedy_transcripts], 2),
            "commonest_share": top_reply_fraction,
            "commonest_reply": top_reply,
            "dialogues": [_strip_partner_path(transcript).to_json() for transcript in logged_transcripts],
        }
