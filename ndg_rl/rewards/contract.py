"""The reward plugin interface, and sums and products of rewards. This module does not import torch."""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ndg_rl.errors import InputError, PluginError
from ndg_rl.plugins import get_plugin_name, wrap_plugin_errors

if TYPE_CHECKING:
    from ndg_rl.rewards.turn import Turn
    from ndg_rl.rewards.turns import Turns

RewardArray = NDArray[np.float64]

REGISTERED_REWARDS: dict[str, Callable[..., Any]] = {}
_MAX_MAGNITUDE = 1e30


def reward[Function: Callable[..., Any]](function: Function) -> Function:
    """Register `function`, which maps one `Turn` to a number, as a reward under its `__name__`."""
    REGISTERED_REWARDS[get_plugin_name(function)] = function
    return function


class Reward:
    """Base class of batched rewards. Subclasses implement `score`."""

    needs: tuple[str, ...] = ()
    """The names of the `Turns` scores that `score` reads. Those of all rewards are computed in one decoder pass."""

    name: str = ""
    """The reward's key in `info["rewards"]`. It defaults to the class name."""

    def score(self, turns: Turns) -> Any:
        """Return one finite number per row of `turns`, as a list, an array or a tensor."""
        raise NotImplementedError("a Reward subclass must define score(self, turns)")

    def get_required_scores(self, turns: Turns) -> Iterable[str]:
        """Return `needs`. Override this method if the required scores depend on `turns.model`."""
        return self.needs

    @property
    def label(self) -> str:
        return self.name or type(self).__name__


class TurnReward(Reward):
    """Adapts a function of one `Turn` to the batched `Reward` interface."""

    def __init__(self, function: Callable[[Turn], float]) -> None:
        self.function, self.name = function, get_plugin_name(function)

    def score(self, turns: Turns) -> list[float]:
        return [self.function(turns[row]) for row in range(len(turns))]


class CompositeReward(Reward):
    """A reward computed from `children`. Every leaf reward and every named nested composite is a component."""

    def __init__(self, children: list[Reward], name: str) -> None:
        if not children:
            raise InputError("A sum or product of rewards received 0 rewards; expected at least one.")
        self.children, self.name = children, name
        self.needs = tuple(dict.fromkeys(score_name for child in children for score_name in child.needs))

    def get_required_scores(self, turns: Turns) -> Iterable[str]:
        return {name for child in self.children for name in child.get_required_scores(turns)}

    def combine_values(self, child_values: list[RewardArray]) -> RewardArray:
        raise NotImplementedError

    def score(self, turns: Turns) -> RewardArray:
        return Scorer(self)(turns).total


class Sum(CompositeReward):
    def __init__(self, weights: Mapping[Reward, float] | list[tuple[Reward, float]], name: str = "") -> None:
        terms = list(weights.items() if isinstance(weights, Mapping) else weights)
        super().__init__([child for child, _ in terms], name)
        for child, weight in terms:
            if not isinstance(weight, numbers.Real) or not math.isfinite(weight):
                raise InputError(
                    f"The weight of the reward '{child.label}' must be a finite number, not {weight!r}."
                )
        self.weights = [float(weight) for _, weight in terms]

    def combine_values(self, child_values: list[RewardArray]) -> RewardArray:
        return np.sum(
            [weight * values for weight, values in zip(self.weights, child_values, strict=True)], axis=0
        )


class Product(CompositeReward):
    def __init__(self, *children: Reward, name: str = "") -> None:
        super().__init__(list(children), name)

    def combine_values(self, child_values: list[RewardArray]) -> RewardArray:
        return np.prod(child_values, axis=0)


class RewardResult(NamedTuple):
    total: RewardArray
    """The combined reward, of shape `[B]`."""
    components: dict[str, RewardArray]
    """The unweighted values of each component by label, of shape `[B]`."""


class Scorer:
    """Evaluates the reward tree at `root`. A node that occurs several times runs once, and its output is validated."""

    def __init__(self, root: Reward) -> None:
        self.root = root
        self.components: dict[str, Reward] = {}
        self._collect_components(root)

    def _collect_components(self, node: Reward) -> None:
        if isinstance(node, CompositeReward):
            for child in node.children:
                self._collect_components(child)
            if node is self.root or not node.name:
                return
        if not any(node is component for component in self.components.values()):
            label, suffix_number = node.label, 1
            # "total" is reserved: saved dialogues store the combined reward under that key, with the components.
            while label in self.components or label == "total":
                suffix_number += 1
                label = f"{node.label}_{suffix_number}"
            self.components[label] = node

    def __call__(self, turns: Turns) -> RewardResult:
        turns.compute_scores(self.root.get_required_scores(turns))
        value_cache: dict[int, RewardArray] = {}

        def evaluate_node(node: Reward) -> RewardArray:
            if id(node) not in value_cache:
                with wrap_plugin_errors(f"The reward '{node.label}'"):
                    output = (
                        node.combine_values([*map(evaluate_node, node.children)])
                        if isinstance(node, CompositeReward)
                        else node.score(turns)
                    )
                value_cache[id(node)] = _validate_output(output, node, turns)
            return value_cache[id(node)]

        return RewardResult(
            evaluate_node(self.root), {label: evaluate_node(node) for label, node in self.components.items()}
        )


def _validate_output(output: Any, node: Reward, turns: Turns) -> RewardArray:
    """Return `output` as a float64 array of shape `[B]`, or raise a `PluginError` that names the reward `node`."""
    try:
        values = np.asarray(output.detach().cpu().double() if hasattr(output, "detach") else output)
    except ValueError, TypeError, RuntimeError:
        values = np.asarray(None)
    if values.shape == (len(turns),) and values.dtype.kind not in "biuf":
        for row, value in enumerate(output):
            if not isinstance(value, numbers.Real | np.bool_):
                raise PluginError(
                    f"The reward '{node.label}' returned {value!r:.80} in row {row}, for the reply "
                    f"{turns.texts[row]!r:.200}. It must return one number for each turn."
                )
    if values.dtype.kind not in "biuf":
        raise PluginError(
            f"The reward '{node.label}' must return one number for each turn, not {output!r:.80}."
        )
    if values.shape != (len(turns),):
        raise PluginError(
            f"The reward '{node.label}' returned shape {values.shape} for {len(turns)} turn(s). "
            "It must return one number for each turn."
        )
    values = values.astype(np.float64)
    if not (is_in_range := np.abs(values) < _MAX_MAGNITUDE).all():
        row = int(is_in_range.argmin())
        invalid_value = "NaN" if np.isnan(values[row]) else values[row]
        raise PluginError(
            f"The reward '{node.label}' returned {invalid_value} for the reply {turns.texts[row]!r:.200}. "
            f"Rewards must be finite, with an absolute value below {_MAX_MAGNITUDE}."
        )
    return values
