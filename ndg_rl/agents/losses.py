"""Algorithms that are defined by a loss function over the candidates of each state."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from tensordict import TensorDictBase
from torch import Tensor

from ndg_rl.agents.algorithm import pad_samples
from ndg_rl.agents.groups import ForkingAlgorithm
from ndg_rl.agents.options import CandidateOptions
from ndg_rl.errors import InputError, PluginError
from ndg_rl.plugins import get_plugin_name


class Batch(NamedTuple):
    """The input of a loss function. Each field has shape `[states, candidates]`.

    A candidate is one reply or, with a nonzero discount, all replies of one side in a dialogue.
    """

    returns: Tensor
    """The returns, including the frequency penalty and the mean KL penalty of the candidate's replies."""
    log_probs: Tensor
    """The log-probabilities under the policy, with gradient, summed over each candidate's tokens."""
    reference_log_probs: Tensor
    """The log-probabilities under the reference model of the KL penalty."""
    sampled_log_probs: Tensor
    """The log-probabilities at sampling time. They differ from `log_probs` after an update's first optimizer step."""
    lengths: Tensor
    """The token counts, including end tokens."""


class CandidateLoss(ForkingAlgorithm):
    """An algorithm that forks as GRPO does and calls `loss_function`. Samples are `[states, candidates, steps]`."""

    loss_function: Callable[..., Tensor]
    loss_parameters: list[str]
    reuses_samples = True

    def collect(self, update: int, seed: int) -> TensorDictBase:
        samples, returns = self.collect_candidates(seed)
        group_size, step_indices = self.options.candidates, samples["step"]
        last_step = int(step_indices.max())
        side_count = min(self.side_count, last_step + 1)
        state_indices = samples["dialogue"] // group_size * side_count + step_indices % side_count
        groups = pad_samples(
            samples.set("return", returns[samples["dialogue"], step_indices]),
            (state_indices, samples["dialogue"] % group_size, step_indices // side_count),
            (len(returns) // group_size * side_count, group_size, last_step // side_count + 1),
        )
        # If a dialogue ended before side 1's first turn, that side's group lacks a candidate and is dropped.
        return groups[groups["step_mask"][..., 0].all(1)]

    def forward(self, samples: TensorDictBase) -> Tensor:
        step_mask = samples["step_mask"]
        log_probs = self.policy.log_probs(samples[step_mask]).sum(-1)
        # The mean over a candidate's replies, unlike their sum, does not favor short dialogues.
        kl_penalties = samples["kl_penalty"].sum(-1) / step_mask.sum(-1)
        batch = Batch(
            samples["return"][..., 0] - kl_penalties,
            log_probs.new_zeros(step_mask.shape).masked_scatter(step_mask, log_probs).sum(-1),
            samples["reference_log_prob"].sum(-1),
            samples["action_log_prob"].sum((-1, -2)),
            samples["token_mask"].sum((-1, -2)),
        )
        loss = type(self).loss_function(
            batch, **{name: getattr(self.options, name) for name in self.loss_parameters}
        )
        if not isinstance(loss, Tensor) or loss.dim():
            loss_description = (
                f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"type {type(loss).__name__}"
            )
            raise PluginError(
                f"The algorithm '{self.settings.algorithm}' returned a loss of {loss_description}; "
                "expected a scalar tensor, such as the result of .mean()."
            )
        return loss * len(samples)


def build_algorithm_class(loss_function: Callable[..., Tensor]) -> type[CandidateLoss]:
    """Return an algorithm class for `loss_function`, whose parameters after the batch become its options."""
    name = get_plugin_name(loss_function)
    parameters = [*inspect.signature(loss_function).parameters.values()][1:]
    if required_names := [parameter.name for parameter in parameters if parameter.default is parameter.empty]:
        raise InputError(
            f"The algorithm '{name}' has no default for {', '.join(required_names)}; "
            "expected a batch parameter followed only by options with defaults."
        )
    fields = [
        (parameter.name, _infer_option_type(parameter.default), dataclasses.field(default=parameter.default))
        for parameter in parameters
    ]
    options_class = dataclasses.make_dataclass("Options", fields, bases=(CandidateOptions,), frozen=True)
    loss_parameters = [parameter.name for parameter in parameters]
    class_attributes = {
        "loss_function": loss_function,
        "loss_parameters": loss_parameters,
        "Options": options_class,
    }
    return type(name, (CandidateLoss,), class_attributes)


def _infer_option_type(default_value: object) -> Any:
    return (
        type(default_value)
        if isinstance(default_value, bool | str)
        else int | float
        if isinstance(default_value, int | float)
        else Any
    )
