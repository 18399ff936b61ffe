"""The teacher of Deal's warm-up: a small network that learns the game without text, by policy gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from benchmarks.deal_game import ACCEPT, NO_SHARE, TURN_COUNT, Side, count_shares, play_games
from ndg_rl.agents.estimators import compute_discounted_returns, compute_rloo_advantages
from ndg_rl.decoding.protocol import DialogueBatch, ReplyGenerator
from ndg_rl.decoding.utterances import Utterances
from ndg_rl.kernels.packing import Indices
from ndg_rl.models.model import Model
from ndg_rl.models.streams import Keys
from ndg_rl.tasks.deal_choice import SideView
from ndg_rl.tasks.deal_partners import (
    TRAINING_WORDINGS,
    Strategy,
    build_speaker_views,
    format_proposals,
    is_acceptance,
    parse_offers,
)
from ndg_rl.tasks.deal_rules import SELECTION_TOKEN, TOTAL_VALUE, Share, enumerate_shares

WORDING = TRAINING_WORDINGS[1]
DISCOUNT, REPETITION_PENALTY = 0.98, 0.3
_FEATURE_COUNT, _HIDDEN_SIZE = 6, 32
_GROUP_COUNT, _GROUP_SIZE = 128, 8
_LEARNING_RATE, _ENTROPY_WEIGHT = 0.02, 0.1


class Teacher(nn.Module):
    """Scores each action from the points of both sides. It observes only its own brief and the offers."""

    def __init__(self) -> None:
        super().__init__()
        self.action = nn.Linear(_FEATURE_COUNT, _HIDDEN_SIZE)
        self.context = nn.Linear(3 * _FEATURE_COUNT + 2, _HIDDEN_SIZE)
        self.output = nn.Sequential(
            nn.ReLU(), nn.Linear(_HIDDEN_SIZE, _HIDDEN_SIZE), nn.ReLU(), nn.Linear(_HIDDEN_SIZE, 1)
        )

    def forward(self, side: Side, turn_indices: Indices | int) -> Tensor:
        """Return the `[B, S]` logits of the actions at `turn_indices`."""
        rows, probabilities = np.arange(len(side.points)), side.infer_valuations()
        mean, mean_square = ((probabilities @ side.other_points**power)[:, 0] for power in (1, 2))
        columns = [
            (side.points - TOTAL_VALUE / 2) / 3,
            (mean - TOTAL_VALUE / 2) / 3,
            np.sqrt((mean_square - mean**2).clip(0)),
            count_shares(side.proposals) > 0,
            count_shares(side.offers) > 0,
            np.broadcast_to(np.arange(NO_SHARE + 1) == NO_SHARE, mean.shape),
        ]
        features, offers = np.stack(columns, axis=-1), side.offers[rows, turn_indices]
        recent_shares = offers, side.offers[rows, turn_indices - 1], side.proposals[rows, turn_indices - 1]
        elapsed = np.full((len(rows), 1), np.reshape(turn_indices, (-1, 1)), np.float32)
        context = np.hstack(
            [*(features[rows, shares] for shares in recent_shares), elapsed / 3, 2 / (1 + elapsed)]
        )
        features[:, ACCEPT, :3] = features[rows, offers, :3]
        mask = side.get_proposal_mask()
        mask[:, ACCEPT] = offers != NO_SHARE
        hidden = self.action(torch.from_numpy(features)) + self.context(torch.from_numpy(context))[:, None]
        return self.output(hidden)[..., 0].masked_fill(torch.from_numpy(~mask), -torch.inf)


def sample_actions(logits: Tensor, rng: np.random.Generator) -> Indices:
    return (logits.detach().numpy() + rng.gumbel(size=logits.shape)).argmax(1)


def _compute_loss(
    teacher: Teacher, scenarios: Sequence[Any], strategies: Sequence[Strategy], rng: np.random.Generator
) -> Tensor:
    """Return the REINFORCE loss of one game per scenario. Each `_GROUP_SIZE` consecutive games share a baseline."""
    log_probs, entropies, rewards = (torch.zeros(len(scenarios), TURN_COUNT) for _ in range(3))

    def select_actions(side: Side, rows: Indices, turn_index: int) -> Indices:
        distribution = Categorical(logits=teacher(side, turn_index), validate_args=False)
        actions = sample_actions(distribution.logits, rng)
        log_probs[rows, turn_index] = distribution.log_prob(torch.from_numpy(actions))
        entropies[rows, turn_index] = distribution.entropy()
        is_repeated = (side.proposals == actions[:, None]).any(1) & (actions != ACCEPT)
        rewards[rows, turn_index] = -REPETITION_PENALTY * torch.from_numpy(is_repeated)
        return actions

    agent, turn_counts, shares = play_games(select_actions, scenarios, strategies, rng)
    rows = np.arange(len(scenarios))
    rewards[rows, turn_counts - 1] += torch.from_numpy(agent.points[rows, shares])
    returns = compute_discounted_returns(rewards, DISCOUNT)[:, 0]
    advantages = compute_rloo_advantages(returns.view(-1, _GROUP_SIZE)).view(-1, 1)
    return -(advantages * log_probs + _ENTROPY_WEIGHT * entropies).sum(1).mean()


def train_teacher(scenarios: Sequence[Any], strategies: Sequence[Strategy], update_count: int) -> Teacher:
    """Return a teacher that is trained on random pairs of `scenarios` and the partners' `strategies`."""
    torch.manual_seed(0)
    teacher, rng = Teacher(), np.random.default_rng(0)
    optimizer = torch.optim.Adam(teacher.parameters(), _LEARNING_RATE)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, update_count)
    for _ in range(update_count):
        batch_scenarios, batch_strategies = (
            [items[index] for index in rng.integers(len(items), size=_GROUP_COUNT).repeat(_GROUP_SIZE)]
            for items in (scenarios, strategies)
        )
        optimizer.zero_grad()
        _compute_loss(teacher, batch_scenarios, batch_strategies, rng).backward()
        optimizer.step()
        scheduler.step()
    return teacher


def format_action(counts: Share, action: int, has_offer: bool) -> str:
    """Return the text of `action`. If `has_offer`, a proposal starts with a refusal."""
    if action == ACCEPT:
        return WORDING.acceptance
    return WORDING.refusal * has_offer + [*format_proposals(counts, WORDING.proposal)][action]


@dataclass(frozen=True, eq=False)
class TeacherAgent(ReplyGenerator):
    """Plays the actions of `teacher` in text. Like the scripts, it parses offers with the share classifier."""

    teacher: Teacher

    def generate_turns(self, dialogues: DialogueBatch, keys: Keys, model: Model) -> Utterances:
        views = build_speaker_views(dialogues)
        side = Side.from_briefs([(view.counts, view.values) for view in views])
        for row, (view, offers) in enumerate(zip(views, parse_offers(views, model), strict=True)):
            shares, proposals = enumerate_shares(view.counts), format_proposals(view.counts, WORDING.proposal)
            for index, text in enumerate(view.history):
                if index in offers:
                    side.offers[row, (index + 1) // 2] = shares.index(offers[index])
                elif share := proposals.get(text.removeprefix(WORDING.refusal)):
                    side.proposals[row, index // 2] = shares.index(share)
        turn_indices = np.array([len(view.history) // 2 for view in views])
        has_offers = side.offers[np.arange(len(views)), turn_indices] != NO_SHARE
        actions = self.teacher(side, turn_indices).argmax(1).tolist()
        texts = map(self._format_turn, views, actions, has_offers.tolist(), strict=True)
        return Utterances.from_texts(model, [*texts])

    def _format_turn(self, view: SideView, action: int, has_offer: bool) -> str:
        history = view.history
        is_accepted = not has_offer and len(history) > 1 and is_acceptance(history[-1])
        if is_accepted or (action == ACCEPT and history[-2:-1] == (WORDING.acceptance,)):
            return SELECTION_TOKEN
        return format_action(view.counts, action, has_offer)
