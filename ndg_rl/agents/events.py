"""The events that a training run passes to callbacks and to TensorBoard. This module does not import torch."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ndg_rl.agents.run import Run
from ndg_rl.errors import InputError


@dataclass(frozen=True)
class TrainingEvent:
    """One update or one validation of a run."""

    kind: Literal["update", "validation"]
    update: int
    """The number of updates so far."""
    metrics: dict[str, float]
    """The numbers in the log's row. The names of a validation's start with "validation/"."""
    dialogues: list[str]
    """Sample dialogues as plain text, with one line per turn."""
    run: Run

    @classmethod
    def from_row(cls, run: Run, row: Mapping[str, Any]) -> TrainingEvent:
        """Return the event of the log row `row`, whose `"dialogues"` are in the corpus format."""
        fields, prefix = (row["validation"], "validation/") if "validation" in row else (row, "")
        metrics = {
            prefix + name: float(value)
            for name, value in fields.items()
            if isinstance(value, int | float) and name not in ("update", "seconds")
        }
        dialogues = [*map(format_dialogue, fields.get("dialogues", ()))]
        return cls("validation" if prefix else "update", row["update"], metrics, dialogues, run)


Callback = Callable[[TrainingEvent], object]


def parse_callbacks(callbacks: Callback | Iterable[Callback] | None) -> list[Callback]:
    """Return `callbacks` as a list. Raise `InputError` unless each is callable."""
    items = [] if callbacks is None else [*callbacks] if isinstance(callbacks, Iterable) else [callbacks]
    if not all(map(callable, items)):
        raise InputError(
            f"`callbacks` is {callbacks!r:.80}; expected a function of a TrainingEvent, or a list of them."
        )
    return items


def format_dialogue(dialogue: Mapping[str, Any]) -> str:
    """Return the scenario, turns, tool calls and outcome of `dialogue`, which is in the corpus format."""
    scenario, outcome = dialogue.get("scenario"), dialogue.get("outcome")
    lines = [] if scenario is None else [f"scenario: {json.dumps(scenario, ensure_ascii=False)}"]
    for index, turn in enumerate(dialogue["turns"]):
        side = (index - dialogue.get("opener_turns", 1)) % 2
        for call in dialogue.get("calls", ()):
            if call["turn"] == index:
                lines += [f"side {side} calls: {call['text']}", f"result: {call['result']}"]
        lines.append(f"side {side}: {turn['text']}")
    return "\n".join(lines if outcome is None else [*lines, f"outcome: {outcome}"])
