"""The model, task, reward, partner and initial states of a simulator, loaded from its arguments."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch

from ndg_rl.decoding.protocol import ReplyGenerator
from ndg_rl.envs.agent_loading import AgentSource, resolve_agent
from ndg_rl.envs.default_partner import DEFAULT_PARTNER
from ndg_rl.envs.dialogues import (
    Dialogues,
)
from ndg_rl.envs.encoding import DialogueEncoder
from ndg_rl.envs.openers import History, OpenerSource, ScenarioSource, load_openers, load_scenarios
from ndg_rl.envs.partner_pool import PartnerPool
from ndg_rl.envs.task_rewards import (
    get_last_move_models,
)
from ndg_rl.errors import InputError
from ndg_rl.models.model import ModelSource
from ndg_rl.pools import PoolSource, parse_pool
from ndg_rl.rewards.contract import Product, Scorer, Sum, TurnReward
from ndg_rl.rewards.default import Brevity, Coherence, InformationFlow, Sense
from ndg_rl.rewards.dull_replies import DullReplies
from ndg_rl.rewards.endpoint_judge import EndpointJudge
from ndg_rl.rewards.extras import Alive, Outcome, Question, Repetition, StepReward
from ndg_rl.rewards.registry import RewardSource, resolve_reward
from ndg_rl.tasks.checker import probe_task
from ndg_rl.tasks.definition import overrides_any
from ndg_rl.tasks.registry import BUILT_IN_TASKS, TaskSource, load_task, load_task_model
from ndg_rl.tasks.runner import TaskRunner

PartnerSource = AgentSource | PoolSource

_TEXT_REWARD_TYPES = (
    Outcome,
    StepReward,
    Question,
    Alive,
    Repetition,
    Brevity,
    InformationFlow,
    Sense,
    EndpointJudge,
    Product,
    Sum,
)
"""The built-in rewards that read no encoder state and no score of the supervised model."""


class SimulatorComponents:
    """The parts of a `Simulator`. Every env adapter takes these arguments; None selects the task's default.

    Args:
        model: A `Model`, a model directory or a run directory. In chit-chat, the default is the bundled model.
        reward: A name, a formula, `"file.py:name"`, a function, a `Reward`, or a mapping of those to weights.
            The default is the task's `"outcome"` and `"step_reward"`, or in chit-chat `"default"`.
        partner: A decoding method of the model, an agent or its directory, a function from histories to replies,
            `"file.py:name"`, `"hf:MODEL"`, `"openai:MODEL"`, or a scripted partner of the task. A list of those, or a
            mapping to weights, is a pool. With `"self"` the agent generates every turn. In chit-chat the
            default is `"default"` (`load_default_partner`). In a task it is the task's, or else `"supervised"`.
        openers: A file, a data directory, or a list of messages or histories. The default is the model's
            training openers if it has any, as the bundled model does; otherwise the model samples openers.
        max_turns: The number of turns after the opener, counting both sides, at which a dialogue is truncated.
            The chit-chat default is 8.
        speaker: The agent's persona.
        partner_speaker: The partner's persona.
        dull_replies: The replies that terminate a chit-chat dialogue. They replace the model's list.
        device: `"cpu"` or `"cuda"`; `"auto"` is the CPU. It is ignored for a `Model` object.
        precision: `"auto"`, `"fp32"`, `"int16"`, `"bf16"` or `"int8"`. It is ignored for a `Model` object.
        task: A name, `"file.py:name"` or a `Task`. The default is chit-chat.
        scenarios: A data directory, a dialogue file, or a list. By default the task samples scenarios.
    """

    use_fallback_partner = True
    """Whether the supervised model generates `turn.answer` for a reward when there is no partner."""
    is_text_only = False
    """Whether dialogues are not encoded, so that observations have width 0. See `to_text_only`."""

    def __init__(
        self,
        model: ModelSource = None,
        reward: RewardSource | None = None,
        partner: PartnerSource | None = None,
        openers: OpenerSource | None = None,
        max_turns: int | None = None,
        speaker: str | None = None,
        partner_speaker: str | None = None,
        dull_replies: Sequence[str] | None = None,
        device: str | torch.device = "auto",
        precision: str = "auto",
        task: TaskSource = None,
        scenarios: ScenarioSource | None = None,
    ) -> None:
        loaded_task = load_task(task)
        self.max_turns = loaded_task.max_turns if max_turns is None else max_turns
        if not isinstance(self.max_turns, int | np.integer) or self.max_turns < 1:
            raise InputError(f"`max_turns` must be an integer of at least 1; got {self.max_turns!r}.")
        self.model = load_task_model(loaded_task, model, device, precision)
        self.dull_replies = DullReplies(self.model, dull_replies)
        self._plugin_sources = reward, partner, task
        self._load_plugins()
        self.openers = None if openers is None else load_openers(openers)
        self.scenarios = None if scenarios is None else load_scenarios(scenarios, self.task_runner)
        self.speaker_ids = self.model.get_speaker_pair_ids(speaker, partner_speaker, 1)
        # Otherwise `start` validates the task, because its scenarios or openers may be supplied only then.
        if self.task_runner.has_draw or self.scenarios:
            self.validate_task()

    def validate_task(
        self, scenarios: Sequence[Any] | None = None, openers: Sequence[History] | None = None
    ) -> None:
        """Run the task checker, once. `scenarios` and `openers` default to the simulator's, and then to the task's."""
        task_runner = self.task_runner
        if not task_runner.is_validated and type(task_runner.task) not in BUILT_IN_TASKS.values():
            scenarios = self.scenarios if scenarios is None else scenarios
            models = get_last_move_models(self.model, self.partner)
            probe_task(task_runner, models, self.max_turns, scenarios, openers or self.openers)
        task_runner.is_validated = True

    def _load_plugins(self) -> None:
        reward, partner, task = self._plugin_sources
        self.task_runner = task_runner = TaskRunner(load_task(task), self.dull_replies)
        if reward is None:
            task_runner.require_outcome()
        self.scorer = Scorer(resolve_reward(task_runner.default_reward if reward is None else reward))
        for component in self.scorer.components.values():
            if isinstance(component, Outcome | StepReward) and not overrides_any(
                task_runner.task, name := type(component).name
            ):
                raise InputError(
                    f"The reward '{name}' needs a task that defines `{name}`; the task {task_runner.name} does not."
                )
        if partner is None:
            partner = task_runner.get_default_partner(
                "supervised" if task_runner.has_goal else DEFAULT_PARTNER
            )
        self.partner = self.resolve_partner(partner)

    def __getstate__(self) -> dict[str, Any]:
        # Plugins are pickled as their sources, so that another process can load their files.
        return {
            name: value
            for name, value in vars(self).items()
            if name not in ("scorer", "partner", "task_runner")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._load_plugins()

    def replace(self, **overrides: Any) -> Self:
        """Return a shallow copy of this simulator, with the attributes in `overrides` replaced."""
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), **overrides)
        return clone

    def to_text_only(self) -> Self:
        """Return a copy that does not encode dialogues, or this simulator if any of its parts uses the network.

        The copy leaves the weights of a lazily loaded `model` unread. It is for agents that read only text.
        """
        # A per-turn function reads only text, except that `turn.answer` is sampled in self-play.
        text_reward_types = {*_TEXT_REWARD_TYPES, *[TurnReward] * bool(self.partner)}
        encoded_reward_types = {*map(type, self.scorer.components.values())} - text_reward_types
        if (
            self.model.is_loaded
            or overrides_any(self.task_runner.task, "last_moves")
            or (encoded_reward_types and not (encoded_reward_types == {Coherence} and self.model.is_english))
        ):
            return self
        return self.replace(is_text_only=True)

    @property
    def has_per_side_rewards(self) -> bool:
        """Whether this is self-play with a separate outcome per side. In chit-chat, both sides share all reward."""
        return self.partner is None and self.task_runner.has_outcome

    @property
    def partner_pool(self) -> PartnerPool | None:
        return self.partner if isinstance(self.partner, PartnerPool) else None

    @property
    def encoder(self) -> DialogueEncoder:
        return DialogueEncoder(self.model, self.is_text_only)

    def resolve_agent(self, source: AgentSource, role: str = "partner") -> ReplyGenerator:
        """Return the generator for `source`, which may name a scripted partner. `role` identifies it in errors."""
        return resolve_agent(source, self.model, role=role, task_runner=self.task_runner)

    def resolve_partner(self, source: Any) -> ReplyGenerator | None:
        """Return the generator or the pool for the `PartnerSource` `source`, or None for `"self"`."""
        if (members := parse_pool(source)) is not None:
            return PartnerPool(members, self.resolve_agent)
        return None if source == "self" else self.resolve_agent(source)

    def get_partner_names(self, dialogues: Dialogues) -> list[str] | None:
        """Return the name of the pool member that plays in each of `dialogues`, or None if there is no pool."""
        if (pool := self.partner_pool) is None:
            return None
        return [pool.names[index] for index in pool.select_members(dialogues).tolist()]
