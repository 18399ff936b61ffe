"""The scripted users. Each turn is a function of the scenario, the public turns and the tools' state."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from ndg_rl.tasks.booking import wording
from ndg_rl.tasks.booking.database import ANY, CONSTRAINTS, DETAILS, INITIAL_STATE, Record, Scenario, State
from ndg_rl.tasks.booking.rules import Progress, compute_progress, parse_questions
from ndg_rl.tasks.booking.wording import Intent, Wording
from ndg_rl.tasks.contract import History


@dataclass(frozen=True)
class User:
    wording: Wording | None
    """None selects the real sentences in the scenario."""
    opening_counts: Sequence[int]
    """The possible numbers of constraints in the first turn."""
    detail_counts: Sequence[int]
    """The possible numbers of details in a request for a table."""
    max_answers: int = 3
    """The number of parts of a question that the user answers, starting from the first."""
    max_requests: int = 3
    """The number of facts that the user asks for in one turn."""
    change_probability: float = 0.0
    """The probability of stating the scenario's `first_choice` until the first miss."""
    explains_rejection: bool = True
    volunteers_value: bool = False
    """Whether an answer also states a value that the agent did not ask for."""

    def __call__(self, scenario: Scenario, history: History, state: State | None = None) -> str:
        """Return the user's turn after the public `history`."""
        progress = compute_progress(scenario, history, state or INITIAL_STATE)
        # This generator is the same at every turn, so a user who is not understood repeats the same act.
        episode_rng = random.Random(f"user {scenario['seed']}")
        changes_mind = episode_rng.random() < self.change_probability
        values = {**scenario["constraints"], **scenario["table"]}
        if changes_mind and not (progress.miss_count or progress.is_accepted):
            values |= scenario["first_choice"]
        intent: Intent
        if changes_mind and progress.has_new_offer and progress.miss_count == 1 and not progress.is_accepted:
            intent, slots = "change", [*scenario["first_choice"]]
        else:
            questions = parse_questions(history[-1]) if history and not progress.has_new_offer else ()
            intent, slots = self._select_act(values, progress, questions, episode_rng)
        turn_rng = random.Random(f"turn {scenario['seed']} {len(history)}")
        user_wording = self.wording or wording.RealSentences(scenario["sentences"])
        return user_wording.write_turn(intent, slots, values, turn_rng)

    def _select_act(
        self, values: Record, progress: Progress, questions: Sequence[str], rng: random.Random
    ) -> tuple[Intent, list[str]]:
        if progress.is_accepted and "day" not in values:
            return "request", progress.missing_facts[: self.max_requests]
        topics = DETAILS if progress.is_accepted else CONSTRAINTS
        preferences = [slot for slot in rng.sample(topics, len(topics)) if values[slot] != ANY]
        if answers := [slot for slot in questions if slot in topics][: self.max_answers]:
            unasked_slots = [slot for slot in preferences if slot not in questions]
            return "inform", answers + unasked_slots[: self.volunteers_value]
        if progress.is_accepted:
            return "book", preferences[: rng.choice(self.detail_counts)]
        if not progress.has_new_offer:
            return "open", preferences[: rng.choice(self.opening_counts)]
        if not self.explains_rejection:
            return "reject", []
        violations = [slot for slot in preferences if progress.offer and progress.offer[slot] != values[slot]]
        return "correct", violations[:1] or preferences


TRAINING_USERS = {
    "terse": User(wording.TERSE, opening_counts=(1, 2), detail_counts=(0, 1, 2, 3)),
    "fickle": User(wording.FORMAL, opening_counts=(3,), detail_counts=(3,), change_probability=1.0),
    "partial": User(
        wording.CASUAL,
        opening_counts=(1,),
        detail_counts=(0, 1),
        max_answers=1,
        max_requests=1,
        explains_rejection=False,
    ),
}
USERS = {
    **TRAINING_USERS,
    # Held out: neither its wording nor its combination of behaviours is in the bundled model's data.
    "chatty": User(
        wording.CHATTY,
        opening_counts=(1, 2),
        detail_counts=(1, 2),
        max_answers=2,
        max_requests=2,
        change_probability=0.5,
        volunteers_value=True,
    ),
}
RETRIEVAL_USER = User(None, opening_counts=(1, 2, 3), detail_counts=(1, 2, 3), change_probability=0.3)
