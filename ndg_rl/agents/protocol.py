"""The policy interface that algorithms use. The LSTM policy and the language-model policy implement it."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from ndg_rl.decoding.protocol import ReplyGenerator
from ndg_rl.decoding.utterances import Utterances
from ndg_rl.envs.dialogues import Dialogues
from ndg_rl.envs.simulator import BoolArray
from ndg_rl.models.network import Observation
from ndg_rl.models.streams import Keys


class TrainablePolicy(TensorDictModuleBase):
    """The base class of policies. A policy is also an actor for TorchRL's losses.

    A *sample* is a reply with the inputs that are needed to score it again. A TensorDict of N samples has at least
    `"action"`, `"action_log_prob"` and `"token_mask"`, each `[N, T]`. T is the maximum reply length in the policy's
    tokens.
    """

    temperature: float
    is_per_token: bool = True
    """Whether TorchRL's losses receive one log-probability per token instead of their sum."""
    has_shared_prompts = False
    """Whether replies to one dialogue share computation when scored, so that a minibatch should keep them together."""
    micro_batch_size: int | None = None
    """If set, an optimizer step accumulates gradients over micro-batches of this many replies, to limit memory use."""
    scoring_batch_size: int | None = 512
    """The number of replies per call of the KL reference. None means all."""
    reference_weights: Mapping[str, Tensor] | None = None
    """The trainable parameters of the KL reference. None means the model that the policy is based on."""

    def __init__(self) -> None:
        super().__init__()
        self.out_keys = ["action", "action_log_prob", "token_mask"]
        self.dist_sample_keys, self.log_prob_keys = ["action"], ["action_log_prob"]

    def sample(
        self,
        dialogues: Dialogues,
        observation: Observation,
        keys: Keys,
        greedy_mask: BoolArray | None = None,
        prefix: tuple[Sequence[str], int] | None = None,
    ) -> tuple[Utterances, dict[str, Any]]:
        """Return one reply per dialogue and the entries of the samples. Only `keys[i]` seeds row i.

        Rows where `greedy_mask` is true are decoded greedily. `prefix` is `(texts, token_count)`: each reply is
        teacher-forced on the first `token_count` tokens of its text.
        """
        raise NotImplementedError

    def encode_examples(
        self, dialogues: Dialogues, observation: Observation, replies: Sequence[str]
    ) -> dict[str, Any]:
        """Return the sample entries that `log_probs` needs to score `replies` in `dialogues`."""
        raise NotImplementedError

    def log_probs(self, samples: TensorDictBase, temperature: float | None = None) -> Tensor:
        """Return the differentiable `[..., T]` token log-probabilities of `samples`.

        They include the end token and are 0 on padding. `temperature` defaults to the sampling temperature.
        """
        raise NotImplementedError

    def compute_example_log_probs(self, samples: TensorDictBase) -> Tensor:
        """Return the `log_probs` that supervised fine-tuning maximizes: at temperature 1, with no layer frozen."""
        return self.log_probs(samples, temperature=1.0)

    def split_micro_batches(self, samples: TensorDictBase) -> Sequence[TensorDictBase]:
        """Split the non-empty `samples` of an optimizer step into the batches that one backward pass covers."""
        max_replies = self.micro_batch_size or samples.numel()
        return samples.split(max(max_replies * len(samples) // samples.numel(), 1))

    def reference_log_probs(self, samples: TensorDictBase) -> Tensor:
        """Return the `[N]` log-probabilities of `samples` under the KL reference model, at the policy's temperature."""
        chunks = samples.split(self.scoring_batch_size or len(samples))
        with torch.no_grad():
            if self.reference_weights is None:
                return torch.cat([self.compute_base_log_probs(chunk) for chunk in chunks])
            with self.use_weights(self.reference_weights):
                return torch.cat([self.log_probs(chunk).sum(-1) for chunk in chunks])

    def compute_base_log_probs(self, samples: TensorDictBase) -> Tensor:
        """Return the `[N]` log-probabilities of `samples` under the model that the policy is based on."""
        raise NotImplementedError

    def find_truncated_replies(self, sample_entries: Mapping[str, Any]) -> BoolArray:
        """Return a `[N]` mask of the replies from `sample` that reached the token limit without an end token."""
        raise NotImplementedError

    def clear_cache(self) -> None:
        """Drop what `sample` has cached. Call this before sampling with other weights."""

    def get_trainable_parameters(self) -> dict[str, Tensor]:
        """Return the parameters that the optimizer updates, by their names in this module."""
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def copy_weights(self) -> dict[str, Tensor]:
        """Return a detached copy of `get_trainable_parameters`."""
        return {name: weight.detach().clone() for name, weight in self.get_trainable_parameters().items()}

    @contextlib.contextmanager
    def use_weights(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Compute with `weights`, from `copy_weights`, in place of the current ones. No tensor is copied."""
        parameters = dict(self.named_parameters())
        current_weights = {name: parameters[name].data for name in weights}
        try:
            for name, weight in weights.items():
                parameters[name].data = weight
            yield
        finally:
            for name, weight in current_weights.items():
                parameters[name].data = weight

    def agent(self, **decoding_options: Any) -> ReplyGenerator:
        """Return an agent that replies with the current weights."""
        raise NotImplementedError

    def get_trainable_weights(self) -> dict[str, Tensor]:
        """Return the tensors that training modifies, by their names in a checkpoint."""
        raise NotImplementedError

    def get_metadata(self) -> dict[str, Any]:
        """Return the policy's entries of `run.json`."""
        return {}

    def write_weights(self, run_directory: Path) -> None:
        raise NotImplementedError

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the policy to the directory `folder`, which `load_agent` loads as a greedy agent."""
        self.agent(decode="greedy").save(folder, overwrite)

    def get_dist(self, tensordict: TensorDictBase) -> torch.distributions.Distribution:
        return _SampleDistribution(self, tensordict)


class _SampleDistribution(torch.distributions.Distribution):
    """A minimal distribution for TorchRL's losses. `log_prob` scores the actions in `samples` and ignores `value`."""

    def __init__(self, policy: TrainablePolicy, samples: TensorDictBase) -> None:
        super().__init__(samples.batch_size, samples["action"].shape[-1:], validate_args=False)
        self.policy, self.samples = policy, samples

    def log_prob(self, value: Tensor) -> Tensor:
        log_probs = self.policy.log_probs(self.samples)
        return log_probs if self.policy.is_per_token else log_probs.sum(-1)
