"""A pool of partners. An episode's key selects one member for the whole episode."""

from collections.abc import Callable, Sequence

import numpy as np

from ndg_rl.decoding.protocol import ReplyGenerator
from ndg_rl.decoding.utterances import Utterances
from ndg_rl.envs.agent_loading import AgentSource
from ndg_rl.envs.dialogues import POOL_STREAM, Dialogues
from ndg_rl.errors import InputError
from ndg_rl.kernels.packing import Indices
from ndg_rl.models.streams import Keys, draw_uniforms, fold_in
from ndg_rl.pools import PoolMember


class PartnerPool(ReplyGenerator):
    """The loaded `members` of a pool. `Simulator.generate_replies` passes each dialogue to its member."""

    label = "A partner pool"

    def __init__(
        self, members: Sequence[PoolMember], resolve_agent: Callable[[AgentSource], ReplyGenerator]
    ) -> None:
        self.names: list[str] = []
        """The members' names. A repeated name gets the suffix "#2", "#3" and so on."""
        for index, member in enumerate(members):
            if member.source == "self":
                raise InputError(
                    "An env's partner pool cannot contain 'self', because a step would be one turn in some "
                    "episodes and two in others. Add a copy of the agent to the pool instead."
                )
            repeat_count = sum(other.name == member.name for other in members[:index])
            self.names.append(f"{member.name}#{repeat_count + 1}" if repeat_count else member.name)
        self.generators = [resolve_agent(member.source) for member in members]
        self.members = members
        cumulative_weights = np.cumsum([member.weight for member in members])
        self._thresholds = cumulative_weights / cumulative_weights[-1]

    @property
    def definition(self) -> object:
        return [generator.definition for generator in self.generators]

    def get_named_definitions(self) -> list[object]:
        """Return the definitions of the members that were loaded by name."""
        pairs = zip(self.members, self.generators, strict=True)
        return [generator.definition for member, generator in pairs if isinstance(member.source, str)]

    def select_members(self, dialogues: Dialogues) -> Indices:
        """Return the `[B]` member indices of `dialogues`. They depend only on `episode_keys` and the weights."""
        uniform_draws = draw_uniforms(fold_in(dialogues.episode_keys, POOL_STREAM), 1)[:, 0]
        return np.searchsorted(self._thresholds, uniform_draws, side="right")

    def group_rows(self, dialogues: Dialogues) -> list[tuple[ReplyGenerator, Indices]]:
        """Return each member that plays in `dialogues`, with the ascending indices of its rows."""
        member_indices = self.select_members(dialogues)
        return [
            (self.generators[index], np.flatnonzero(member_indices == index))
            for index in np.unique(member_indices).tolist()
        ]

    def generate_by_member(
        self,
        dialogues: Dialogues,
        keys: Keys,
        generate_replies: Callable[[ReplyGenerator, Dialogues, Keys], Utterances],
    ) -> Utterances:
        """Call `generate_replies` once for each member's rows, and return the results in the order of `dialogues`."""
        groups, states = self.group_rows(dialogues), dialogues.states.copy()
        texts, tokens = [], []
        for member, rows in groups:
            utterances = generate_replies(member, dialogues.take(rows), keys[rows])
            texts += utterances.texts
            tokens.append(utterances.tokens)
            if utterances.states is not None:
                states[rows] = utterances.states
        source_indices = np.argsort(np.concatenate([rows for _, rows in groups]))
        return Utterances(np.concatenate(tokens), texts).take(source_indices)._replace(states=states)
