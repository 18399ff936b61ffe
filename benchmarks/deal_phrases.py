"""People's turns from the training corpus, by meaning, and a randomized training partner that speaks with them."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np

from benchmarks.deal_game import sample_schedule
from ndg_rl.corpus import Episode, read_episodes
from ndg_rl.decoding.protocol import DialogueBatch, ReplyGenerator
from ndg_rl.decoding.utterances import Utterances
from ndg_rl.envs.dialogues import Dialogues
from ndg_rl.models.model import Model
from ndg_rl.models.streams import Keys
from ndg_rl.tasks.deal import Deal, permute_items
from ndg_rl.tasks.deal_partners import (
    OFFER_PATTERN,
    REFUSAL_PATTERN,
    TRAINING_WORDINGS,
    Negotiator,
    Position,
    format_proposals,
    is_acceptance,
)
from ndg_rl.tasks.deal_rules import SELECTION_TOKEN, Share, parse_share

_MAX_WORD_COUNT, _LABEL_BATCH_SIZE = 24, 512
_TEMPLATE_PROBABILITY = 0.2


@dataclass(frozen=True, eq=False)
class Phrases:
    proposals: dict[tuple[Share, Share], list[str]]
    """The texts by item counts and proposer's share."""
    acceptances: list[str]
    refusals: list[str]

    def sample_proposal(self, counts: Share, share: Share, is_opener: bool, rng: np.random.Generator) -> str:
        """Return a person's proposal of `share` or, sometimes and whenever there is none, a script's."""
        if (texts := self.proposals.get((counts, share))) and rng.random() > _TEMPLATE_PROBABILITY:
            return sample_item(texts, rng)
        wording = sample_item(TRAINING_WORDINGS, rng)
        proposals = format_proposals(counts, wording.proposal)
        return wording.refusal * (not is_opener) + [*proposals][[*proposals.values()].index(share)]


def sample_item[T](items: Sequence[T], rng: np.random.Generator) -> T:
    return items[int(rng.random() * len(items))]


def _label_proposals(episodes: Sequence[Episode], model: Model) -> Iterator[Episode]:
    """Yield the one-turn `episodes` that give an agreement if the other side accepts, with their last moves."""
    task, scenarios = Deal(), [episode.scenario for episode in episodes]
    histories = [(episode.turns[0].text, "deal", SELECTION_TOKEN) for episode in episodes]
    moves_by_side = [task.last_moves(scenarios, histories, side, model) for side in (0, 1)]
    for episode, *moves in zip(episodes, *moves_by_side, strict=True):
        if task.get_agreed_shares(episode.scenario, tuple(moves)):
            yield episode._replace(last_moves=tuple(moves))


def collect_phrases(model: Model, data: Path) -> Phrases:
    """Return the turns of the train split of `data`. The share classifier labels each proposal without its context."""
    phrases, proposals = Phrases(defaultdict(list), [], []), []
    for episode in read_episodes(data, "train"):
        scenarios = [variant | {"first": 0} for variant in Deal().variants(episode.scenario)]
        for index, turn in enumerate(episode.turns[:-1]):
            mention_count, words = len(OFFER_PATTERN.findall(turn.text)), turn.text.split()
            # A later turn that names one item usually depends on its context.
            if mention_count > bool(index) and len(words) <= _MAX_WORD_COUNT and "or" not in words:
                proposals.append(Episode((turn,), scenarios[index % 2], 0, ()))
            elif not mention_count and is_acceptance(turn.text):
                phrases.acceptances.append(turn.text)
            elif not mention_count and REFUSAL_PATTERN.search(turn.text):
                phrases.refusals.append(turn.text)
    for batch in itertools.batched(proposals, _LABEL_BATCH_SIZE, strict=False):
        for episode in itertools.chain.from_iterable(map(permute_items, _label_proposals(batch, model))):
            key = tuple(episode.scenario["counts"]), parse_share(episode.last_moves[0]) or ()
            phrases.proposals[key].append(episode.turns[0].text)
    return phrases


def _follow_random_schedule(
    turn_index: int, offered_points: Sequence[int], rng: np.random.Generator
) -> Position:
    return sample_schedule(rng)(turn_index, offered_points, rng)


@dataclass(frozen=True, eq=False)
class RandomizedPartner(ReplyGenerator):
    """A script that follows one schedule of `sample_schedule` per episode, and speaks with `phrases`."""

    phrases: Phrases

    def generate_turns(self, dialogues: DialogueBatch, keys: Keys, model: Model) -> Utterances:
        wording = TRAINING_WORDINGS[0]
        episode_keys = cast(Dialogues, dialogues).episode_keys
        turns = Negotiator(_follow_random_schedule, [wording]).generate_turns(dialogues, episode_keys, model)
        texts = []
        for text, scenario, history, key in zip(
            turns.texts, dialogues.scenarios, dialogues.histories, keys.tolist(), strict=True
        ):
            counts, rng = tuple(scenario["counts"]), np.random.default_rng(key)
            if share := format_proposals(counts, wording.proposal).get(text.removeprefix(wording.refusal)):
                text = self.phrases.sample_proposal(counts, share, not history, rng)
            elif text == wording.acceptance:
                text = sample_item(self.phrases.acceptances, rng)
            texts.append(text)
        return Utterances.from_texts(model, texts)
