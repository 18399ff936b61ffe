"""Simulation of complete dialogues, recorded as transcripts."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ndg_rl.corpus import ToolCall, sample_items
from ndg_rl.decoding.protocol import ReplyGenerator
from ndg_rl.decoding.utterances import Utterances
from ndg_rl.envs.agent_loading import AgentSource, load_agent_and_model
from ndg_rl.envs.dialogues import AGENT_STREAM, Dialogues
from ndg_rl.envs.openers import History
from ndg_rl.envs.simulator import Simulator, Transition
from ndg_rl.models.streams import fold_in, seeded
from ndg_rl.pools import expand_member, parse_pool
from ndg_rl.settings import require_range
from ndg_rl.tasks.registry import infer_task, load_task
from ndg_rl.tasks.runner import TaskRunner

_DIALOGUE_BATCH_SIZE = 512
_FAILURE_ENDINGS = ("dull", "repeat")

FirstReplyCache = dict[Hashable, Utterances]
"""A cache of one agent's first replies, keyed by initial state, so that a second simulation does not decode them."""


@dataclass
class Transcript:
    opener: History
    speakers: tuple[str, str]
    """The names of the speaker of the first generated turn and of its addressee."""
    texts: list[str] = field(default_factory=list)
    """The generated turns, without tool calls."""
    rewards: list[dict[str, float] | None] = field(default_factory=list)
    """For each of `texts`, the "total" reward and each component, or None for a partner's turn.

    The rewards of a turn include those of the tool calls before it.
    """
    ending: str = ""
    """The first termination or truncation reason, as in `Transition.endings`, even if the dialogue continued."""
    lasted: int = 0
    """The number of generated turns before the first dull or repeated turn."""
    scenario: Any = None
    outcome: list[float] | None = None
    """In a task, the outcomes of side 0 and side 1."""
    last_moves: History = ()
    calls: tuple[ToolCall, ...] = ()
    """The tool calls of both sides. A call's `turn` is an index into `history`."""
    state: Any = None
    """The task's state after the last step."""
    partner: str | None = None
    """The name of the pool member that played side 1, or None if the partner is not a pool."""
    _call_rewards: dict[str, float] = field(default_factory=dict, repr=False)

    @property
    def history(self) -> History:
        """The opener, the generated turns and the last moves, as `Task.outcome` receives them."""
        return (*self.opener, *self.texts, *self.last_moves)

    def add_step(self, transition: Transition, row: int, rewards: dict[str, float]) -> None:
        """Append the agent's turn at `row` of `transition` with its `rewards`, and the partner's reply if any."""
        self.state = transition.dialogues.states[row]
        if tool_history := transition.dialogues.tool_history:
            self.calls = tool_history.calls[row]
            rewards = {name: value + self._call_rewards.get(name, 0.0) for name, value in rewards.items()}
            if transition.tool_results[row] is not None:
                self._call_rewards = rewards
                return
            self._call_rewards = {}
        if transition.other_side_reward[row] and self.rewards and (previous_rewards := self.rewards[-1]):
            previous_rewards["total"] += float(transition.other_side_reward[row])
        self.texts.append(transition.turns.texts[row])
        self.rewards.append(rewards)
        turn_count_before_partner = len(self.texts)
        if (partner_reply := transition.partner_replies[row]) is not None:
            self.texts.append(partner_reply)
            self.rewards.append(None)
        if not self.ending:
            self.ending = transition.endings[row]
            turn_count = turn_count_before_partner if self.ending in _FAILURE_ENDINGS else len(self.texts)
            self.lasted = turn_count - (self.ending.removeprefix("partner_") in _FAILURE_ENDINGS)

    def to_json(self) -> dict[str, Any]:
        """Return the dialogue in the corpus format, with `rewards` on the agent's turns."""
        turns: list[dict[str, Any]] = []
        for index, text in enumerate([*self.opener, *self.texts], start=-len(self.opener)):
            turns.append({"speaker": self.speakers[index % 2], "text": text})
            if index >= 0 and self.rewards[index] is not None:
                turns[-1]["rewards"] = self.rewards[index]
        task_fields = (
            {"scenario": self.scenario, "outcome": self.outcome}
            if self.outcome or self.scenario is not None
            else {}
        )
        return {
            "turns": turns,
            "opener_turns": len(self.opener),
            "lasted": self.lasted,
            "ending": self.ending,
            **task_fields,
            **({"last_moves": [*self.last_moves]} if self.last_moves else {}),
            **({"calls": [call._asdict() for call in self.calls]} if self.calls else {}),
            **({} if self.state is None else {"state": self.state}),
            **({} if self.partner is None else {"partner": self.partner}),
        }


def play_dialogues(
    simulator: Simulator,
    agent: ReplyGenerator,
    dialogues: Dialogues,
    stop_on_ending: bool = True,
    step_callback: Callable[[list[Transcript], Transition], None] | None = None,
    first_reply_cache: FirstReplyCache | None = None,
) -> list[Transcript]:
    """Run `agent` until each of `dialogues` is done or, without `stop_on_ending`, until `max_turns`.

    A task with an outcome always stops on an ending, because the outcome is computed then. `step_callback` receives
    the active transcripts and the transition of each step.
    """
    stop_on_ending, transcripts = stop_on_ending or simulator.task_runner.has_outcome, []
    partner_names: Sequence[str | None] = simulator.get_partner_names(dialogues) or [None] * len(dialogues)
    for history, speaker_ids, scenario, partner_name in zip(
        dialogues.public_histories,
        dialogues.speaker_ids.tolist(),
        dialogues.scenarios,
        partner_names,
        strict=True,
    ):
        speaker_names = [
            simulator.model.speakers[speaker_id] if speaker_id else default_name
            for speaker_id, default_name in zip(speaker_ids, "ba", strict=True)
        ]
        transcripts.append(
            Transcript(history, (speaker_names[0], speaker_names[1]), scenario=scenario, partner=partner_name)
        )
    cache = {} if first_reply_cache is None else first_reply_cache
    cache_key = tuple(dialogues.histories), dialogues.keys.tobytes(), repr(dialogues.states.tolist())
    if cache_key not in cache:
        cache[cache_key] = simulator.generate_replies(agent, dialogues, fold_in(dialogues.keys, AGENT_STREAM))
    for row_indices, transition in simulator.play(agent, dialogues, cache[cache_key], stop_on_ending):
        active_transcripts = [transcripts[row] for row in row_indices]
        if step_callback:
            step_callback(active_transcripts, transition)
        reward_columns = {
            name: values.tolist()
            for name, values in {"total": transition.reward, **transition.components}.items()
        }
        for row, transcript in enumerate(active_transcripts):
            transcript.add_step(
                transition, row, {name: values[row] for name, values in reward_columns.items()}
            )
            if simulator.task_runner.has_outcome:
                transcript.outcome = transition.outcomes[row].tolist()
                transcript.last_moves = transition.last_moves[row]
    return transcripts


def resolve_dialogue_count(simulator: Simulator, count: int | None) -> int:
    """Validate and return `count`. It defaults to the number of the simulator's openers or scenarios, or to 100."""
    count = len(simulator.openers or simulator.scenarios or range(100)) if count is None else count
    require_range("count", count, 1)
    return count


def generate_transcripts(
    simulator: Simulator,
    agent: AgentSource,
    count: int | None = None,
    seed: int = 0,
    stop_on_ending: bool = True,
    step_callback: Callable[[list[Transcript], Transition], None] | None = None,
    first_reply_cache: FirstReplyCache | None = None,
) -> Iterator[Transcript]:
    """Yield `count` transcripts of `agent`, cycling through the simulator's openers and scenarios in order.

    If there are more than `count` of those, `seed` selects a random subset.
    """
    count, loaded_agent = resolve_dialogue_count(simulator, count), simulator.resolve_agent(agent, "agent")
    openers, scenarios = (
        itertools.cycle(sample_items(items or [], count, seed))
        for items in (simulator.openers, simulator.scenarios)
    )
    for start_index in range(0, count, _DIALOGUE_BATCH_SIZE):
        keys = seeded(seed, np.arange(start_index, min(start_index + _DIALOGUE_BATCH_SIZE, count)))
        batch_histories, batch_scenarios = (
            list(itertools.islice(iterator, len(keys))) or None for iterator in (openers, scenarios)
        )
        dialogues = simulator.start(keys, batch_histories, scenarios=batch_scenarios)
        yield from play_dialogues(
            simulator, loaded_agent, dialogues, stop_on_ending, step_callback, first_reply_cache
        )


def load_simulation(agent: AgentSource | None, **arguments: Any) -> tuple[Simulator, ReplyGenerator]:
    """Return a `Simulator` with `arguments`, by default in self-play and in the task of `agent`, and that agent."""
    model_options = {
        name: arguments.pop(name) for name in ("model", "device", "precision") if name in arguments
    }
    task = load_task(infer_task(arguments.pop("task", None), agent, model_options.get("model")))
    loaded_agent, model = load_agent_and_model(agent, **model_options, task=task)
    arguments.setdefault("partner", TaskRunner(task).get_default_partner("self"))
    if members := parse_pool(arguments["partner"]):
        arguments["partner"] = expand_member(members, "self", {"self": loaded_agent})
    return Simulator(model, **arguments, task=task), loaded_agent


def simulate(
    agent: AgentSource | None = None,
    count: int | None = None,
    seed: int = 0,
    stop: bool = True,
    **arguments: Any,
) -> list[Transcript]:
    """Return `count` transcripts of `agent` in self-play, or with a task's partner. `arguments` go to `Simulator`.

    `agent` defaults to the agent of `model`. An agent that is given by name samples, unless the name has a method
    suffix. Without `stop`, a chit-chat dialogue continues to `max_turns` after a dull or repeated turn.
    """
    return list(generate_transcripts(*load_simulation(agent, **arguments), count, seed, stop))
