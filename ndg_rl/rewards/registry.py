"""Resolution of a `reward=` argument to a `Reward`."""

import math
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

from ndg_rl.endpoint import ENDPOINT_PREFIX
from ndg_rl.errors import InputError
from ndg_rl.plugins import find_plugin, wrap_plugin_errors
from ndg_rl.rewards import default, extras, paper
from ndg_rl.rewards.contract import REGISTERED_REWARDS, CompositeReward, Product, Reward, Sum, TurnReward
from ndg_rl.rewards.endpoint_judge import EndpointJudge
from ndg_rl.rewards.learned import LearnedReward
from ndg_rl.storage import compute_fingerprint

RewardSource = str | os.PathLike[str] | Reward | Callable[..., Any] | Mapping[Any, float]

BUILT_IN_REWARDS: dict[str, Reward] = {
    reward.name: reward
    for reward in (
        default.DEFAULT_REWARD,
        *default.DEFAULT_REWARD.children,
        paper.LI2016,
        *paper.LI2016.children,
        default.LM_DEFAULT_REWARD,
        *default.LM_DEFAULT_REWARD.children,
        default.MmiCoherence(),
        default.Sense(),
        extras.Mmi(),
        extras.Informativeness(),
        extras.TurnsBeforeDull(),
        extras.Outcome(),
        extras.StepReward(),
        extras.Alive(),
        extras.Question(),
        extras.Repetition(),
    )
}


def resolve_reward(source: RewardSource) -> Reward:
    """Return the `Reward` that `source` specifies.

    `source` is a registered name, a `file.py:name` spec, a reward directory, `openai:MODEL`, a formula of those, a
    function, a `Reward` instance or subclass, or a mapping from any of these to weights. A formula is a sum of
    products, such as `"mmi * informativeness + -0.5 * repetition"`.
    """
    if isinstance(source, Reward):
        return source
    if isinstance(source, str | os.PathLike):
        return _parse_formula(os.fspath(source))
    if isinstance(source, Mapping):
        return Sum([(resolve_reward(term), weight) for term, weight in source.items()])
    if isinstance(source, type) and issubclass(source, Reward):
        with wrap_plugin_errors(f"The reward '{source.__name__}'"):
            return source()
    if callable(source):
        return TurnReward(cast(Callable[..., float], source))
    raise InputError(
        f"`reward` is {source!r:.80}; expected a name, a function, a Reward or a mapping from those to weights."
    )


def product(*sources: RewardSource) -> Reward:
    """Return the product of the rewards in `sources`, such as Li's `product("mmi", "informativeness")`."""
    return Product(*map(resolve_reward, sources))


def _parse_formula(formula: str) -> Reward:
    file_path, _, name = formula.rpartition(":")
    # A path may contain operator characters, so an existing path is not parsed.
    # `os.path.isfile` returns False for a formula longer than the maximum file name, and does not raise.
    if _is_reward_directory(formula) or (name.isidentifier() and os.path.isfile(file_path)):  # noqa: PTH113
        return _load_named_reward(formula)
    terms = []
    for term in re.split(r"(?<!\de)\+", re.sub(r"\s-\s", " + -1 * ", formula)):
        factors = [factor.strip() for factor in term.split("*")]
        coefficients = [
            factor
            for factor in factors
            if re.fullmatch(r"-?[\d.]*\d\.?(e[-+]?\d+)?", factor) and factor.count(".") < 2
        ]
        rewards = [_load_named_reward(factor) for factor in factors if factor not in coefficients]
        if not rewards:
            raise InputError(
                f"The term {term.strip()!r} of the reward {formula!r} has only numbers; expected a reward's name."
            )
        terms.append(
            (rewards[0] if len(rewards) == 1 else Product(*rewards), math.prod(map(float, coefficients)))
        )
    return terms[0][0] if len(terms) == 1 and terms[0][1] == 1 else Sum(terms)


def _is_reward_directory(name: str) -> bool:
    return name not in BUILT_IN_REWARDS and os.path.isfile(f"{name}/reward.json")  # noqa: PTH113


def _load_named_reward(name: str) -> Reward:
    if name.startswith(ENDPOINT_PREFIX):
        return EndpointJudge(name.removeprefix(ENDPOINT_PREFIX))
    if _is_reward_directory(name):
        return LearnedReward(Path(name))
    plugin = find_plugin("reward", name, BUILT_IN_REWARDS, REGISTERED_REWARDS)
    reward = resolve_reward(plugin)
    if isinstance(reward, TurnReward):
        reward.name = name.rpartition(":")[2]
    return reward


def compute_reward_fingerprint(reward: Reward) -> str:
    """Return a hash of the structure and weights of `reward`, and of its plugin files and reward directories."""
    if isinstance(reward, CompositeReward):
        weights = getattr(reward, "weights", ())
        return compute_fingerprint(
            type(reward).__name__, repr(weights), *map(compute_reward_fingerprint, reward.children)
        )
    if isinstance(reward, LearnedReward):
        return reward.fingerprint
    if isinstance(reward, EndpointJudge):
        return compute_fingerprint(reward.label, reward.criterion, repr(reward.options))
    function = reward.function if isinstance(reward, TurnReward) else type(reward).score
    source_file = Path(getattr(getattr(function, "__code__", None), "co_filename", ""))
    is_plugin_file = source_file.is_file() and source_file.parent != Path(__file__).parent
    return compute_fingerprint(reward.label, source_file if is_plugin_file else "")
