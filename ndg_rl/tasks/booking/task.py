"""`Booking`, which connects the database, the rules and the users to the task interface."""

import random
from collections.abc import Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np

from ndg_rl.corpus import Episode
from ndg_rl.models.model import BUNDLED_DIRECTORY
from ndg_rl.tasks.booking.database import (
    ANY,
    INITIAL_STATE,
    VALUES,
    Scenario,
    State,
    fill_placeholders,
    parse_call,
    restore_placeholders,
    run_tool,
)
from ndg_rl.tasks.booking.rule_agent import CARELESS_AGENT, RuleAgent, track_beliefs
from ndg_rl.tasks.booking.rules import (
    MAX_AGENT_TURNS,
    MAX_MISSES,
    SUCCESS,
    compute_progress,
    draw_scenario,
    validate_scenario,
)
from ndg_rl.tasks.booking.users import RETRIEVAL_USER, TRAINING_USERS, USERS
from ndg_rl.tasks.booking.wording import join_phrases
from ndg_rl.tasks.contract import History, Task

GOALS_PER_DIALOGUE = 8
"""The number of goals, each with its own database, that are drawn for the sentences of one MultiWOZ dialogue."""

AGENT_BRIEF = f"""Help the user to find a restaurant. Then book a table or give facts, as they ask.
To call a tool, write only: search FOOD AREA PRICE, or: book DAY TIME PEOPLE
Example: search thai any cheap
Foods: {" ".join(VALUES["food"])}. Areas: {" ".join(VALUES["area"])}. Prices: {" ".join(VALUES["price"])}.
Copy from the last results, or write [name] [address] [phone] [postcode] [reference].
You fail after {MAX_MISSES + 1} unsuitable offers, a wrong booking, or a fact that they did not ask for."""


def _run_rule_agent(agent: RuleAgent, scenario: Scenario, history: History, rng: np.random.Generator) -> str:
    return agent.write_turn(history, random.Random(rng.random()))


class Booking(Task):
    """The agent finds a restaurant for a user with a private goal, and books a table or gives facts about it.

    - **Scenario**: the goal, and a seed for the database. Only side 1's brief describes it.
    - **Partner**: scripted. By default it is one of the three training users or, with MultiWOZ, the retrieval user.
    - **Ending**: as soon as the goal is met or can no longer be met. See `rules.compute_progress`.
    - **Outcome**: 1 to both sides if the goal is met, and otherwise 0.
    """

    name = "booking"
    max_turns = 2 * MAX_AGENT_TURNS - 1
    model = str(BUNDLED_DIRECTORY / "booking")
    partner_opens = True
    held_out_partner = "chatty"
    demonstrated_sides = (0,)
    scripted_partners = MappingProxyType(
        {
            **USERS,
            "rules": partial(_run_rule_agent, RuleAgent()),
            "careless": partial(_run_rule_agent, CARELESS_AGENT),
        }
    )
    training = MappingProxyType({"lstm": {"temperature": 1.0, "credit": "episode"}})
    pretraining = MappingProxyType(
        {"vocab_size": 1024, "embedding_size": 64, "hidden_size": 128, "max_tokens": 64, "dropout": 0.0}
        | {"backward_share": 0.0, "blank_share": 0.0, "weight_decay": 0.01, "batch_tokens": 1536}
    )

    def draw(self, rng: np.random.Generator) -> Scenario:
        return draw_scenario(int(rng.integers(2**48)))

    def variants(self, scenario: Scenario) -> list[Scenario]:
        if _has_only_sentences(scenario):
            seeds = range(scenario["seed"] * GOALS_PER_DIALOGUE, (scenario["seed"] + 1) * GOALS_PER_DIALOGUE)
            return [{**scenario, **draw_scenario(seed)} for seed in seeds]
        validate_scenario(scenario)
        return [scenario]

    def brief(self, scenario: Scenario, side: int) -> str:
        if not side:
            return AGENT_BRIEF
        if _has_only_sentences(scenario):
            return ""
        validate_scenario(scenario)
        constraints = ", ".join(f"{value} {slot}" for slot, value in scenario["constraints"].items())
        if scenario["facts"]:
            return f"You want a restaurant: {constraints}. Then ask for only its {join_phrases(scenario['facts'])}."
        table = "{day} at {time} for {people}".format_map(scenario["table"])
        return f"You want a restaurant: {constraints}. Then ask for a table on {table}."

    def answer(self, scenario: Scenario, history: History, state: State | None = None) -> str:
        users = [RETRIEVAL_USER] if "sentences" in scenario else [*TRAINING_USERS.values()]
        return users[scenario["seed"] % len(users)](scenario, history, state)

    def demonstrate(self, scenario: Scenario, history: History, rng: np.random.Generator) -> str:
        return _run_rule_agent(CARELESS_AGENT, scenario, history, rng)

    def call_tool(self, scenario: Scenario, state: Any, side: int, text: str) -> tuple[str, State] | None:
        call = None if side else parse_call(text)
        return run_tool(scenario, state or INITIAL_STATE, *call) if call else None

    def fill_turn(self, scenario: Scenario, state: Any, side: int, text: str) -> str:
        return text if side else fill_placeholders(text, state or INITIAL_STATE)

    def ending(self, scenario: Scenario, history: History, state: State | None = None) -> str:
        return "" if len(history) % 2 else compute_progress(scenario, history, state or INITIAL_STATE).ending

    def outcome(self, scenario: Scenario, history: History, side: int, state: State | None = None) -> float:
        return float(compute_progress(scenario, history, state or INITIAL_STATE).ending == SUCCESS)

    def measures(self, scenario: Scenario, history: History, state: State | None = None) -> dict[str, float]:
        progress = compute_progress(scenario, history, state or INITIAL_STATE)
        failures = {name: float(progress.ending == name) for name in ("wrong_fact", "wrong_booking")}
        return {"misses": progress.miss_count, **failures}

    def demonstrations(self, episode: Episode) -> Sequence[Episode]:
        """Restore the placeholders in the agent's turns. MultiWOZ's dialogues have no calls, and are dropped."""
        if _has_only_sentences(episode.scenario):
            return []
        state, turns = INITIAL_STATE, [*episode.turns]
        for index in range(episode.opener_turns, len(turns), 2):
            for call in episode.calls:
                if call.turn == index and (result := self.call_tool(episode.scenario, state, 0, call.text)):
                    state = result[1]
            turns[index] = turns[index]._replace(text=restore_placeholders(turns[index].text, state))
        return [episode._replace(turns=tuple(turns))]

    def redraw(self, scenario: Scenario, history: History, side: int, rng: np.random.Generator) -> Scenario:
        """Sample a goal and a database, and keep the values and requests that the user has stated."""
        if side:
            return scenario
        beliefs = track_beliefs(history)
        candidate = self.draw(rng)
        while (beliefs.facts or beliefs.needs_table) and bool(candidate["facts"]) != bool(beliefs.facts):
            candidate = self.draw(rng)
        constraints, table = (
            {slot: beliefs.values.get(slot, value) for slot, value in candidate[key].items()}
            for key in ("constraints", "table")
        )
        constraints |= {
            slot: value for slot, value in candidate["first_choice"].items() if constraints[slot] == ANY
        }
        facts = beliefs.facts or candidate["facts"]
        return {**scenario, **candidate, "constraints": constraints, "table": table, "facts": facts}


def _has_only_sentences(scenario: object) -> bool:
    """Return whether `scenario` comes from the MultiWOZ reader, and has no goal yet."""
    return isinstance(scenario, dict) and scenario.keys() == {"seed", "sentences"}
