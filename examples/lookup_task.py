"""A task with a tool: a visitor asks for a person's room, which only a directory has. See docs/tasks.md."""

from types import MappingProxyType
from typing import Any

import numpy as np

import ndg_rl

NAMES = ("Ann", "Bob", "Cy", "Dee")
History = tuple[str, ...]


def ask_tersely(scenario: Any, history: History) -> str:
    return f"{scenario['name']}?"


def ask_politely(scenario: Any, history: History, rng: np.random.Generator) -> str:
    return f"{rng.choice(['Hello, where is', 'Could you find'])} {scenario['name']}?"


def answer_as_novice(scenario: Any, history: History, rng: np.random.Generator) -> str:
    """Look up the right name about half of the time, and report the result."""
    if history and history[-1].isdigit():
        return f"Room {history[-1]}."
    return f"lookup {scenario['name'] if rng.random() < 0.4 else rng.choice(NAMES)}"


class Lookup(ndg_rl.Task):
    max_turns, partner_opens, partner = 1, True, ("terse", "polite")
    scripted_partners = MappingProxyType(
        {"terse": ask_tersely, "polite": ask_politely, "novice": answer_as_novice}
    )
    pretraining = MappingProxyType(
        {"vocab_size": 320, "embedding_size": 32, "hidden_size": 64, "batch_tokens": 1024, "steps": 400}
    )

    def draw(self, rng: np.random.Generator) -> dict[str, Any]:
        rooms = dict(zip(NAMES, map(str, 1 + rng.permutation(9)), strict=False))
        return {"rooms": rooms, "name": str(rng.choice(NAMES))}

    def brief(self, scenario: Any, side: int) -> str:
        if side == 0:
            return 'Write "lookup NAME" to get the room of a person, and then tell the visitor.'
        return f"Ask for the room of {scenario['name']}."

    def call_tool(self, scenario: Any, state: Any, side: int, text: str) -> tuple[str, Any] | None:
        if side == 1 or not text.startswith("lookup "):
            return None
        return scenario["rooms"].get(text.removeprefix("lookup "), "no match"), state

    def ending(self, scenario: Any, history: History) -> None:
        return None

    def step_reward(self, scenario: Any, history: History, side: int, call: Any = None) -> float:
        return -0.05 if call else 0.0

    def outcome(self, scenario: Any, history: History, side: int) -> float:
        return float([*filter(str.isdigit, history[-1])] == [scenario["rooms"][scenario["name"]]])
