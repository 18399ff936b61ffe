"""Resolution of the `algorithm` argument to an `Algorithm` subclass."""

from collections.abc import Callable
from typing import Any

from ndg_rl.agents.actor_critic import Ppo, Reinforce
from ndg_rl.agents.algorithm import Algorithm
from ndg_rl.agents.groups import Grpo, LookAhead
from ndg_rl.agents.losses import build_algorithm_class
from ndg_rl.agents.stages import PaperStages
from ndg_rl.errors import InputError
from ndg_rl.plugins import compute_code_fingerprint, find_plugin, get_plugin_name

AlgorithmSource = str | Callable[..., Any]

ALGORITHMS: dict[str, type[Algorithm]] = {
    "reinforce": Reinforce,
    "ppo": Ppo,
    "grpo": Grpo,
    "lookahead": LookAhead,
    "paper": PaperStages,
}
REGISTERED_ALGORITHMS: dict[str, Callable[..., Any]] = {}


def algorithm[Plugin: Callable[..., Any]](plugin: Plugin) -> Plugin:
    """Register `plugin` under its name. It is a loss function of a `Batch`, or a subclass of `Algorithm`."""
    REGISTERED_ALGORITHMS[get_plugin_name(plugin)] = plugin
    return plugin


def load_algorithm(source: AlgorithmSource) -> tuple[type[Algorithm], str | None]:
    """Return the algorithm class for `source`, and the fingerprint of its user code if it has any."""
    plugin = (
        find_plugin("algorithm", source, ALGORITHMS, REGISTERED_ALGORITHMS)
        if isinstance(source, str)
        else source
    )
    if isinstance(plugin, type) and issubclass(plugin, Algorithm):
        return plugin, compute_code_fingerprint(plugin)
    if isinstance(plugin, type) or not callable(plugin):
        raise InputError(
            f"`algorithm` is {plugin!r:.80}; expected a loss function of a batch, or a subclass of ndg_rl.Algorithm."
        )
    return build_algorithm_class(plugin), compute_code_fingerprint(plugin)
