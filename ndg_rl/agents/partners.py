"""The members of a training run's partner pool that come from its own policy: `self` and `snapshots`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ndg_rl.agents.protocol import TrainablePolicy
from ndg_rl.decoding.protocol import DialogueBatch, ReplyGenerator
from ndg_rl.decoding.utterances import Utterances
from ndg_rl.envs.simulator import Simulator
from ndg_rl.models.model import Model
from ndg_rl.models.streams import Keys
from ndg_rl.pools import expand_member, parse_pool

SELF, SNAPSHOTS = "self", "snapshots"


class _PolicyMember(ReplyGenerator):
    """A placeholder in a simulator's pool, because the simulator is built before the policy."""


class _SharedModelSnapshot(ReplyGenerator):
    """A snapshot that borrows the language model of `policy`, so that the base weights are in memory only once."""

    def __init__(self, policy: TrainablePolicy, weights: Mapping[str, Tensor]) -> None:
        self.policy, self.weights = policy, weights

    def generate_turns(self, dialogues: DialogueBatch, keys: Keys, model: Model) -> Utterances:
        with self.policy.use_weights(self.weights):
            return self.policy.agent(decode="sample").generate_turns(dialogues, keys, model)


def build_snapshot_partner(policy: TrainablePolicy, weights: Mapping[str, Tensor]) -> ReplyGenerator:
    """Return a partner that samples from `policy` with `weights`, which are as from `copy_weights`."""
    with policy.use_weights(weights):
        agent = policy.agent(decode="sample")
    # An agent with an LSTM decoder has its own copy of the weights.
    return _SharedModelSnapshot(policy, weights) if agent.decoder is None else agent


def replace_policy_members(partner: Any) -> Any:
    """Return the partner source `partner`, with a placeholder for each `self` and `snapshots` in its pool."""
    members = parse_pool([partner] if partner == SNAPSHOTS else partner)
    if members is None:
        return partner
    return [
        member._replace(source=_PolicyMember()) if member.source in (SELF, SNAPSHOTS) else member
        for member in members
    ]


class TrainingPartners:
    """Builds the partner of each update and validation, from a `simulator` whose pool may have placeholders."""

    def __init__(self, simulator: Simulator) -> None:
        self._simulator, pool = simulator.replace(), simulator.partner_pool
        pairs = zip(pool.members, pool.generators, strict=True) if pool else ()
        self._members = [member._replace(source=generator) for member, generator in pairs]
        self.policy_names = {
            member.name for member in self._members if isinstance(member.source, _PolicyMember)
        }
        """The names among `self` and `snapshots` that are in the pool."""
        self.snapshots: dict[int, ReplyGenerator] = {}
        """The snapshots by update count, in ascending order. The first is the policy at the start of RL."""

    def build_partner(self, agent: ReplyGenerator, is_validation: bool = False) -> ReplyGenerator | None:
        """Return the partner of `agent`, which plays `self`, and also `snapshots` until there is one.

        Validation uses only the first snapshot, so that its scores are comparable between updates.
        """
        if not self.policy_names:
            return self._simulator.partner
        agent = agent.using(decode="sample")
        snapshots = {f"{SNAPSHOTS}:{update}": partner for update, partner in self.snapshots.items()}
        snapshots = dict([*snapshots.items()][: 1 if is_validation else None]) or {SNAPSHOTS: agent}
        members = self._members
        for name in sorted(self.policy_names):
            members = expand_member(members, name, {SELF: agent} if name == SELF else snapshots)
        return self._simulator.resolve_partner(members)
