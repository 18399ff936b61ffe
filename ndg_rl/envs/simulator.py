"""The batched transition function of the dialogue env. The simulator is stateless: `Dialogues` holds the state."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ndg_rl.decoding.agent import Agent
from ndg_rl.decoding.protocol import ReplyGenerator
from ndg_rl.decoding.settings import Decoding
from ndg_rl.decoding.utterances import Utterances
from ndg_rl.envs.actions import parse_actions
from ndg_rl.envs.components import SimulatorComponents
from ndg_rl.envs.dialogues import (
    AGENT_STREAM,
    OPENER_STREAM,
    PARTNER_STREAM,
    SCENARIO_STREAM,
    Dialogues,
)
from ndg_rl.envs.openers import History
from ndg_rl.envs.partner_pool import PartnerPool
from ndg_rl.envs.planning import plan_replies, resample_hidden_information
from ndg_rl.envs.task_rewards import (
    compute_other_side_reward,
    compute_outcomes,
    compute_step_rewards,
)
from ndg_rl.envs.transition import BoolArray, Transition, TurnResult
from ndg_rl.envs.turn_taking import UtteranceResult, apply_utterances, complete_turns, find_endings
from ndg_rl.kernels.packing import Indices
from ndg_rl.models.network import Observation
from ndg_rl.models.streams import Keys, fold_in
from ndg_rl.rewards.contract import RewardArray
from ndg_rl.rewards.turns import TaskView, Turns
from ndg_rl.rollout import run_rollout
from ndg_rl.tasks.runner import to_object_array

__all__ = ["BoolArray", "Simulator", "Transition"]


class Simulator(SimulatorComponents):
    """The stateless dialogue simulator. `SimulatorComponents` documents its arguments."""

    def generate_replies(self, agent: ReplyGenerator, dialogues: Dialogues, keys: Keys) -> Utterances:
        """Return the next utterance of `agent` in each of `dialogues`, using the random `keys`."""
        if isinstance(agent, PartnerPool):
            return agent.generate_by_member(dialogues, keys, self.generate_replies)
        if decoding := agent.rollout_decoding:
            return self._plan_replies(agent, decoding, replace(dialogues, keys=keys))
        return agent.generate_turns(dialogues, keys, self.model)

    def start(
        self,
        keys: Keys,
        histories: Sequence[History] | None = None,
        speaker_ids: Indices | None = None,
        scenarios: Sequence[Any] | None = None,
    ) -> Dialogues:
        """Return one new dialogue per key. `histories` and `scenarios` are sampled from `keys` if they are None."""
        zeros, opener_keys = np.zeros(len(keys), np.int64), fold_in(keys, OPENER_STREAM)
        if scenarios is None and self.scenarios is not None:
            scenarios = [
                self.scenarios[key % len(self.scenarios)] for key in fold_in(keys, SCENARIO_STREAM).tolist()
            ]
        if scenarios is not None:
            scenarios = [*map(self.task_runner.freeze_scenario, scenarios)]
        self.validate_task(scenarios or None, histories if histories and any(histories) else None)
        scenario_array = (
            self.task_runner.draw_scenarios(fold_in(keys, SCENARIO_STREAM))
            if scenarios is None
            else to_object_array(scenarios)
        )
        if histories is None and self.openers is not None:
            histories = [self.openers[key % len(self.openers)] for key in opener_keys.tolist()]
        openings = self.task_runner.get_openings(scenario_array) if histories is None else histories
        initial_histories = [opening or () for opening in openings]
        speaker_ids = self.speaker_ids[zeros] if speaker_ids is None else speaker_ids
        dialogues = self.encoder.create_dialogues(
            self.task_runner, initial_histories, speaker_ids, keys, scenario_array
        )
        if not len(rows := np.flatnonzero([opening is None for opening in openings])):
            return dialogues
        empty_dialogues = replace(
            dialogues.take(rows), speaker_ids=speaker_ids[rows, ::-1], turn_counts=zeros[rows] - 1
        )
        return dialogues.put(rows, self._add_openers(empty_dialogues))

    def _add_openers(self, dialogues: Dialogues) -> Dialogues:
        task = self.task_runner.task
        if task.partner_opens and self.partner is not None:
            return self._complete_turns(self.partner, dialogues, OPENER_STREAM).dialogues
        if self.model.openers is None:
            supervised_agent = Agent(self.model, decoding=Decoding(temperature=task.temperature))
            return self._complete_turns(supervised_agent, dialogues, OPENER_STREAM).dialogues
        texts, keys = self.model.openers.train, fold_in(dialogues.keys, OPENER_STREAM)
        openers = Utterances.from_texts(self.model, [texts[key % len(texts)] for key in keys.tolist()])
        return self.encoder.append_turns(dialogues, openers)

    def _complete_turns(self, speaker: ReplyGenerator, dialogues: Dialogues, stream: int) -> UtteranceResult:
        def generate_utterances(states: Dialogues) -> Utterances:
            return self.generate_replies(speaker, states, fold_in(states.keys, stream))

        return complete_turns(self.encoder, self.task_runner, dialogues, generate_utterances)

    def get_agent_view(self, dialogues: Dialogues) -> Dialogues:
        """Return `dialogues` as the agent observes them: as side 0 or, in self-play, as the next speaker."""
        return dialogues if self.partner is None else dialogues.view_as(0)

    def observe(self, dialogues: Dialogues) -> Observation:
        """Return the agent's observation of `dialogues`. It has no brief or call of the partner, even when done."""
        if self.is_text_only:
            return Observation(dialogues.context.summary, None, None)
        briefs = dialogues.get_brief_vectors(dialogues.sides * (self.partner is None))
        context = self.get_agent_view(dialogues).context
        return self.model.network.build_observation(context, dialogues.speaker_ids, briefs)

    def utter(self, actions: Any, shape: tuple[int, ...]) -> Utterances:
        """Convert `actions`, which are token id rows or texts with the batch shape `shape`, to utterances."""
        return parse_actions(self.model, actions, shape)

    def speak(self, dialogues: Dialogues, utterances: Utterances) -> TurnResult:
        """Apply `utterances` and evaluate the task's termination rule, without a partner's answer or a reward."""
        result = apply_utterances(self.encoder, self.task_runner, dialogues, utterances)
        return TurnResult(result.dialogues, find_endings(self.task_runner, result))

    def step(self, dialogues: Dialogues, utterances: Utterances, always_answer: bool = False) -> Transition:
        """Apply the agent's `utterances`, let the partner answer those that are turns, and compute the reward.

        With `always_answer`, the partner also replies to a turn that terminates the dialogue.
        """
        task_runner = self.task_runner
        agent_result = apply_utterances(self.encoder, task_runner, dialogues, utterances)
        next_dialogues, truncated_utterance_counts = agent_result.dialogues, agent_result.truncated_counts
        endings = find_endings(task_runner, agent_result)
        is_turn = next_dialogues.turn_counts > dialogues.turn_counts
        partner_replies: list[str | None] = [None] * len(dialogues)
        rows = np.flatnonzero(
            is_turn
            & ((np.array(endings) == "") | always_answer)
            & (next_dialogues.turn_counts < self.max_turns)
        )
        if self.partner is not None and len(rows):
            partner_result = self._complete_turns(self.partner, next_dialogues.take(rows), PARTNER_STREAM)
            next_dialogues = next_dialogues.put(rows, partner_result.dialogues)
            truncated_utterance_counts[rows] += partner_result.truncated_counts
            replies = zip(
                partner_result.utterances.texts, find_endings(task_runner, partner_result), strict=True
            )
            for row, (text, ending) in zip(rows.tolist(), replies, strict=True):
                partner_replies[row], endings[row] = text, endings[row] or (ending and f"partner_{ending}")
        terminated = np.array(endings) != ""
        truncated = ~terminated & is_turn & (next_dialogues.turn_counts >= self.max_turns)
        for row in np.flatnonzero(truncated).tolist():
            endings[row] = "limit"
        done = terminated | truncated
        outcomes, last_moves = compute_outcomes(task_runner, self.model, self.partner, next_dialogues, done)
        # In self-play, the supervised model supplies `turn.answer` wherever a partner would have replied.
        fallback_mask = is_turn & ~terminated & (self.partner is None and self.use_fallback_partner)
        answers = zip(agent_result.tool_results, partner_replies, fallback_mask.tolist(), strict=True)
        turns = Turns(
            self.model,
            self.dull_replies,
            agent_result.utterances.texts,
            dialogues.histories,
            agent_result.utterances.tokens,
            dialogues.context,
            agent_result.reply_context,
            dialogues.speaker_ids,
            done,
            [None if use_fallback else result or reply or "" for result, reply, use_fallback in answers],
            TaskView(
                dialogues.scenarios,
                dialogues.sides,
                outcomes[range(len(dialogues)), dialogues.sides],
                dialogues.get_brief_vectors(),
                dialogues.get_brief_vectors(1 - dialogues.sides),
                next_dialogues.states,
                compute_step_rewards(task_runner, dialogues, next_dialogues, agent_result.tool_results),
                ~is_turn,
            ),
            dialogues.vector_caches,
        )
        reward, components = self.scorer(turns)
        return Transition(
            next_dialogues,
            reward,
            components,
            terminated,
            truncated,
            partner_replies,
            agent_result.tool_results,
            endings,
            truncated_utterance_counts,
            turns,
            outcomes,
            last_moves,
            compute_other_side_reward(self.scorer, turns, outcomes)
            if self.has_per_side_rewards
            else np.zeros(len(dialogues)),
        )

    def play(
        self,
        agent: ReplyGenerator,
        dialogues: Dialogues,
        first_utterances: Utterances | None = None,
        stop_on_ending: bool = True,
    ) -> Iterator[tuple[Indices, Transition]]:
        """Run `agent` until all `dialogues` are done. Yield each step's active indices and its transition.

        `first_utterances` replaces the agent's first turns. Without `stop_on_ending`, only `max_turns` ends a dialogue.
        """

        def step(
            states: Dialogues, rows: Indices, step_index: int
        ) -> tuple[Transition, Dialogues, BoolArray]:
            utterances = (
                first_utterances
                if step_index == 0 and first_utterances is not None
                else self.generate_replies(agent, states, fold_in(states.keys, AGENT_STREAM))
            )
            transition = self.step(states, utterances, always_answer=not stop_on_ending)
            done = transition.done if stop_on_ending else transition.dialogues.turn_counts >= self.max_turns
            return transition, transition.dialogues, done

        return run_rollout(dialogues, step)

    def _plan_replies(self, planner: ReplyGenerator, decoding: Decoding, dialogues: Dialogues) -> Utterances:
        """Return the replies that `planner` selects by rollouts.

        The planner has no access to the actual partner or to its brief. Rollouts use the task's scripted partner or the
        supervised model, in scenarios that the task resamples.
        """
        sampler = planner.using(decode="sample")
        use_scripted_partner = self.task_runner.is_scripted and not dialogues.sides.any()
        rollout_simulator = self.replace(
            partner=self.resolve_agent("scripted" if use_scripted_partner else "supervised")
        )

        def compute_returns(states: Dialogues, utterances: Utterances) -> RewardArray:
            returns = np.zeros(len(states))
            for rows, transition in rollout_simulator.play(sampler, states, utterances):
                returns[rows] += transition.reward
            return returns

        return plan_replies(
            dialogues,
            decoding.width,
            decoding.rollouts,
            lambda states: self.generate_replies(sampler, states, fold_in(states.keys, AGENT_STREAM)),
            lambda states: resample_hidden_information(self.encoder, self.task_runner, states),
            compute_returns,
        )
