"""Deal or No Deal (Lewis et al. 2017): two sides with different values divide books, hats and balls."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
from torch import Tensor

from ndg_rl.corpus import Episode
from ndg_rl.errors import InputError
from ndg_rl.models.model import Model
from ndg_rl.tasks.contract import History, Task
from ndg_rl.tasks.deal_choice import SideView, fit_share_classifier, get_share_classifier
from ndg_rl.tasks.deal_partners import NEGOTIATORS
from ndg_rl.tasks.deal_rules import (
    ITEM_NAMES,
    MAX_ITEM_COUNT,
    NO_DEAL_TOKEN,
    SELECTION_TOKEN,
    Share,
    compute_complement,
    compute_share_value,
    enumerate_opponent_valuations,
    enumerate_valuations,
    format_brief,
    is_pareto_optimal,
    parse_share,
)
from ndg_rl.words import is_repetition

_ITEM_NAME_PATTERN = re.compile(r"\b(?:basket ?)?(book|hat|ball)(?=s?\b)")
_VALID_ITEM_COUNTS = [
    counts for counts in itertools.product(range(1, MAX_ITEM_COUNT + 1), repeat=3) if 5 <= sum(counts) <= 7
]


def permute_items(episode: Episode) -> list[Episode]:
    """Return `episode` under all six permutations of the three item names.

    The names do not affect the outcome, so this augments the small corpus.
    """

    def apply_permutation(permutation: Share) -> Episode:
        name_mapping = {
            ITEM_NAMES[item_index]: new_name
            for new_name, item_index in zip(ITEM_NAMES, permutation, strict=True)
        }
        turns = tuple(
            turn._replace(text=_ITEM_NAME_PATTERN.sub(lambda match: name_mapping[match[1]], turn.text))
            for turn in episode.turns
        )
        scenario = episode.scenario | {
            "counts": [episode.scenario["counts"][index] for index in permutation],
            "values": [[values[index] for index in permutation] for values in episode.scenario["values"]],
        }
        moves = tuple(
            move and " ".join(move.split()[index] for index in permutation) for move in episode.last_moves
        )
        return Episode(turns, scenario, episode.opener_turns, moves)

    return [*map(apply_permutation, itertools.permutations(range(3)))]


class Deal(Task):
    """Both sides observe the item counts. Each has private values, which sum to 10 over all items.

    - **Scenario**: `{"counts": [1, 4, 1], "values": [[0, 2, 2], [4, 1, 2]], "first": 0}`. `first` speaks first.
    - **Ending**: "selection", when a turn contains `<selection>`, or "no_deal", when it contains `<no_deal>`.
    - **Last move**: each side privately selects its share, such as "0 4 0". A classifier that is fitted during
      pretraining predicts it from the dialogue. After "no_deal", both moves are empty.
    - **Outcome**: if the shares sum to the counts, each side gets the value of its share. Otherwise both get 0.
    """

    name = "deal"
    max_turns = 20
    partner = "supervised"
    scripted_partners = NEGOTIATORS
    held_out_partner = "reciprocal"
    partner_opens = True
    temperature = 0.5
    training = MappingProxyType(
        {
            "candidates": 8,
            "credit": "episode",
            "kl_weight": 0.03,
            "lstm": {"batch": 512, "minibatch": 512, "temperature": 0.7, "validation_dialogues": 512},
        }
    )
    pretraining = MappingProxyType(
        {"vocab_size": 768, "embedding_size": 96, "hidden_size": 192, "dropout": 0.1, "batch_tokens": 2048}
        | {
            "backward_share": 0.02,
            "blank_share": 0.02,
            "weight_decay": 0.1,
            "decay_steps": 1600,
            "validate_every": 800,
        }
    )

    def draw(self, rng: np.random.Generator) -> dict[str, Any]:
        while True:
            counts = _VALID_ITEM_COUNTS[rng.integers(len(_VALID_ITEM_COUNTS))]
            valuations = enumerate_valuations(counts)
            side_values = valuations[rng.integers(len(valuations))] if valuations else None
            if side_values and (opponent_valuations := enumerate_opponent_valuations(counts, side_values)):
                return {
                    "counts": list(counts),
                    "values": [
                        list(side_values),
                        list(opponent_valuations[rng.integers(len(opponent_valuations))]),
                    ],
                    "first": int(rng.integers(2)),
                }

    def brief(self, scenario: dict[str, Any], side: int) -> str:
        if not all(0 < count <= MAX_ITEM_COUNT for count in scenario["counts"]):
            raise InputError(
                f"The scenario's `counts` are {scenario['counts']}; expected 1 to {MAX_ITEM_COUNT} of each item."
            )
        return format_brief(scenario["counts"], scenario["values"][side])

    def opening(self, scenario: dict[str, Any]) -> list[str] | None:
        return None if scenario["first"] else []

    def ending(self, scenario: dict[str, Any], history: History) -> str:
        if NO_DEAL_TOKEN in history[-1]:
            return "no_deal"
        return "selection" if SELECTION_TOKEN in history[-1] else ""

    def last_moves(
        self, scenarios: Sequence[Any], histories: Sequence[History], side: int, model: Model
    ) -> list[str]:
        views = [
            _build_view(scenario, history, side)
            for scenario, history in zip(scenarios, histories, strict=True)
        ]
        shares = get_share_classifier(model).predict_shares(model, views)
        return [
            "" if NO_DEAL_TOKEN in history[-1] else " ".join(map(str, share or ()))
            for share, history in zip(shares, histories, strict=True)
        ]

    def demonstrations(self, episode: Episode) -> list[Episode]:
        """Return the item permutations of `episode`, with or without agreement, so that the model learns to refuse."""
        return permute_items(episode)

    def fit(self, model: Model, episodes: Iterable[Episode], seed: int) -> dict[str, Tensor]:
        examples = [
            (
                _build_view(
                    permuted_episode.scenario, tuple(text for _, text in permuted_episode.turns), side
                ),
                parse_share(move),
            )
            for episode in episodes
            for permuted_episode in permute_items(episode)
            for side, move in enumerate(permuted_episode.last_moves)
            # One missing move is missing data in the corpus. Two missing moves mean that there was no deal.
            if move or not any(permuted_episode.last_moves)
        ]
        if not examples:
            raise InputError(
                '0 training dialogues have "last_moves"; expected at least one to fit the share classifier.'
            )
        return fit_share_classifier(model, examples, seed)

    def get_agreed_shares(self, scenario: dict[str, Any], history: History) -> tuple[Share, Share] | None:
        first_share, second_share = map(parse_share, history[-2:])
        return (
            (first_share, second_share)
            if first_share
            and second_share
            and compute_complement(scenario["counts"], first_share) == second_share
            else None
        )

    def outcome(self, scenario: dict[str, Any], history: History, side: int) -> float:
        shares = self.get_agreed_shares(scenario, history)
        return compute_share_value(shares[side], scenario["values"][side]) if shares else 0

    def measures(self, scenario: dict[str, Any], history: History) -> dict[str, float]:
        """Return `success`, which is 1 for an agreement, and Pareto optimality, which is NaN without one."""
        if not self.get_agreed_shares(scenario, history):
            return {"success": 0, "Pareto optimal": math.nan}
        points = [self.outcome(scenario, history, side) for side in (0, 1)]
        return {"success": 1, "Pareto optimal": int(is_pareto_optimal(scenario, points))}

    def variants(self, scenario: dict[str, Any]) -> list[dict[str, Any]]:
        return [scenario, scenario | {"values": scenario["values"][::-1], "first": 1 - scenario["first"]}]

    def redraw(
        self, scenario: dict[str, Any], history: History, side: int, rng: np.random.Generator
    ) -> dict[str, Any]:
        counts, side_values = tuple(scenario["counts"]), scenario["values"][side]
        opponent_valuations = (
            enumerate_opponent_valuations(counts, tuple(side_values))
            or enumerate_valuations(counts)
            or [side_values]
        )
        return scenario | {
            "values": [side_values, list(opponent_valuations[rng.integers(len(opponent_valuations))])][
                :: -1 if side else 1
            ]
        }


def _build_view(scenario: dict[str, Any], history: History, side: int) -> SideView:
    # The other side cannot answer an offer in the turn that ends the dialogue, yet would read it as agreed.
    if history and SELECTION_TOKEN in history[-1]:
        history = (*history[:-1], SELECTION_TOKEN)
    return SideView(
        tuple(scenario["counts"]), tuple(scenario["values"][side]), tuple(history), scenario["first"] == side
    )


class DealWithoutRepeats(Deal):
    """A variant of `Deal` that ends with an outcome of 0 for both sides if side 0 repeats any of its earlier turns."""

    name = "deal_without_repeats"

    def ending(self, scenario: dict[str, Any], history: History) -> str:
        is_side_0_turn = (len(history) + scenario["first"]) % 2 == 1
        if is_side_0_turn and any(
            is_repetition(history[-1], earlier_turn) for earlier_turn in history[-3::-2]
        ):
            return "repeat"
        return super().ending(scenario, history)

    def get_agreed_shares(self, scenario: dict[str, Any], history: History) -> tuple[Share, Share] | None:
        return (
            None
            if self.ending(scenario, history[:-2]) == "repeat"
            else super().get_agreed_shares(scenario, history)
        )
