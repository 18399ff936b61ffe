"""The trainer, which builds a simulator, a policy and an algorithm from settings and runs updates."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase

from ndg_rl import storage
from ndg_rl.agents.algorithm import Algorithm
from ndg_rl.agents.estimators import normalize_advantages
from ndg_rl.agents.language_policy import build_language_policy
from ndg_rl.agents.options import GroupOptions
from ndg_rl.agents.partners import TrainingPartners, replace_policy_members
from ndg_rl.agents.policy import Policy
from ndg_rl.agents.protocol import TrainablePolicy
from ndg_rl.agents.registry import ALGORITHMS, AlgorithmSource, load_algorithm
from ndg_rl.agents.resolution import Layer, merge_settings
from ndg_rl.agents.settings import TrainSettings, find_flag_options
from ndg_rl.agents.statistics import Statistics
from ndg_rl.agents.trust_region import TrustRegion
from ndg_rl.agents.validation import Validator
from ndg_rl.agents.warm_up import SupervisedFineTuning
from ndg_rl.corpus import compute_data_fingerprint
from ndg_rl.decoding.agent import Agent, load_agent, require_lstm_agent
from ndg_rl.decoding.protocol import ReplyGenerator
from ndg_rl.envs.agent_loading import AgentSource
from ndg_rl.envs.openers import load_start_arguments
from ndg_rl.envs.simulator import Simulator
from ndg_rl.errors import PluginError
from ndg_rl.jobs.optimization import step_optimizer
from ndg_rl.jobs.ranks import Ranks
from ndg_rl.jobs.tensor_file import get_named_tensors
from ndg_rl.models.language_model import translate_oom_error
from ndg_rl.models.model import load_model, reject_run_directory
from ndg_rl.models.streams import derive_seed
from ndg_rl.plugins import compute_code_fingerprint, wrap_plugin_errors
from ndg_rl.rewards.registry import RewardSource, compute_reward_fingerprint
from ndg_rl.tasks.registry import TaskSource, load_task

_CRITIC_LEARNING_RATE = 3e-3
_KL_SAMPLE_FRACTION, _MIN_KL_SAMPLE_COUNT = 1 / 8, 32
"""The part of an update's replies on which the trust region measures KL."""
_REFERENCE_PREFIX = "warm_up_reference.policy."


def _build_lstm_policy(
    initial_agent: ReplyGenerator | None, settings: TrainSettings, simulator: Simulator
) -> Policy:
    """Return a policy that starts from `initial_agent`, the agent of `--init`, or else from the supervised model."""
    lstm_agent = require_lstm_agent(initial_agent or Agent(simulator.model), "--init without --policy")
    return Policy(
        lstm_agent, settings.temperature, task=simulator.task_runner.task, scenarios=simulator.scenarios
    )


class Trainer:
    """A data-parallel trainer: each rank collects a shard of the dialogues, and all take the same optimizer steps.

    The arguments `reward`, `partner`, `algorithm` and `task` override the fields of the same name in `settings`.
    """

    def __init__(
        self,
        settings: TrainSettings,
        ranks: Ranks,
        reward: RewardSource | None = None,
        partner: AgentSource | None = None,
        algorithm: AlgorithmSource | None = None,
        task: TaskSource = None,
        device: str = "cpu",
        base_revision: str | None = None,
    ) -> None:
        task = load_task(task or settings.task)
        self.settings = settings = merge_settings(task, settings)
        self.ranks = ranks
        algorithm_class, self._algorithm_fingerprint = load_algorithm(algorithm or settings.algorithm)
        reject_run_directory(
            settings.model, "--model", f" To continue from its agent, pass --init {settings.model}."
        )
        model_device = "auto" if device == "auto" else str(ranks.device)
        initial_agent = (
            load_agent(settings.init, model=settings.model, device=model_device, precision=settings.precision)
            if settings.init
            else None
        )
        self.model = (initial_agent and initial_agent.model) or load_model(
            settings.model or task.model, model_device, settings.precision, is_lazy=not settings.model
        )
        simulator = Simulator(
            self.model,
            settings.reward if reward is None else reward,
            replace_policy_members(settings.partner if partner is None else partner),
            max_turns=settings.max_turns,
            speaker=settings.speaker,
            partner_speaker=settings.partner_speaker,
            dull_replies=settings.dull_replies or None,
            task=task,
        )
        simulator = simulator.replace(
            **load_start_arguments(settings.data, simulator.task_runner, "train", settings.openers == "any")
        )
        simulator.validate_task()
        # A critic reads the LSTM's observations.
        if settings.policy and simulator.task_runner.has_goal and not algorithm_class.uses_critic:
            simulator = simulator.to_text_only()
        self.partners = TrainingPartners(simulator)
        self.validator = Validator(simulator, settings, self.partners)
        self.policy: TrainablePolicy = (
            build_language_policy(initial_agent, settings, simulator, model_device, base_revision)
            if settings.policy
            else _build_lstm_policy(initial_agent, settings, simulator)
        )
        local_batch_size = max(settings.batch // ranks.world_size, 1)
        with self._enter_algorithm_context(settings.seed):
            self.algorithm = algorithm_class(simulator, self.policy, settings, local_batch_size)
        self.algorithm.ranks = ranks
        warm_up_batch_size = max((settings.warm_up_batch or settings.batch) // ranks.world_size, 1)
        self.fine_tuning = (
            SupervisedFineTuning(simulator, self.policy, settings, warm_up_batch_size, ranks)
            if settings.warm_up
            else None
        )
        self.optimizer = torch.optim.Adam(self._build_parameter_groups(), settings.learning_rate, fused=True)
        self.trust_region = TrustRegion(self.policy, settings.max_update_kl, ranks)
        self.start_weights = self.policy.copy_weights() if settings.warm_up or settings.init else None
        """The weights at the start of RL, or None if they are those of the model that the policy is based on."""
        self.policy.reference_weights = self.start_weights

    def start_rl(self) -> None:
        """Make the current policy the KL reference, and discard the optimizer state of the warm-up."""
        for name, weight in (self.start_weights or {}).items():
            weight.copy_(self.policy.get_parameter(name).detach())
        self.policy.reference_weights = self.start_weights
        self.optimizer.state.clear()

    def _build_parameter_groups(self) -> list[dict[str, Any]]:
        """Return a parameter group for the policy, and one for the algorithm's other parameters if it has any."""
        trainable_parameters = [*self.policy.get_trainable_parameters().values()]
        policy_parameters = set(self.policy.parameters())
        extra_parameters = [
            parameter
            for parameter in self.algorithm.parameters()
            if parameter.requires_grad and parameter not in policy_parameters
        ]
        extra_group = {"params": extra_parameters, "lr": _CRITIC_LEARNING_RATE}
        return [{"params": trainable_parameters}, *[extra_group] * bool(extra_parameters)]

    @contextlib.contextmanager
    def _enter_algorithm_context(self, seed: int) -> Iterator[None]:
        """Seed torch's CPU generator with `seed`, and wrap a plugin algorithm's exceptions in `PluginError`."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed % 2**63)
            with (
                wrap_plugin_errors(f"The algorithm '{self.settings.algorithm}'")
                if self._algorithm_fingerprint
                else contextlib.nullcontext()
            ):
                yield

    def find_unused_settings(self) -> list[str]:
        """Return the names of the settings that differ from their defaults and that this run does not read."""
        settings, algorithm = self.settings, self.algorithm
        used_names = find_flag_options(algorithm.Options)
        unused_names = {
            name
            for algorithm_class in ALGORITHMS.values()
            for name in find_flag_options(algorithm_class.Options)
        }
        unused_names = unused_names - used_names | (
            set() if algorithm.reuses_samples else {"minibatch", "epochs"}
        )
        # A plugin that inherits no built-in options may read any setting.
        unused_names = unused_names if used_names or not self._algorithm_fingerprint else set()
        unused_names |= (
            set() if settings.policy else {"lora_rank", "trained_layers", "system", "reply_tokens"}
        )
        unused_names |= (
            set() if settings.warm_up else {"warm_up_batch", "warm_up_learning_rate", "warm_up_return_weight"}
        )
        unused_names |= set() if settings.gamma else {"depth", "gae_lambda", "credit"}
        defaults = merge_settings(
            algorithm.simulator.task_runner.task,
            explicit_layers=[Layer("train", {"policy": settings.policy, "reward": settings.reward})],
        )
        return sorted(name for name in unused_names if getattr(settings, name) != getattr(defaults, name))

    def get_run_metadata(self) -> dict[str, Any]:
        """Return the metadata that is stored with the settings and must be unchanged when the run is resumed."""
        data_path, simulator = self.settings.data and Path(self.settings.data), self.algorithm.simulator
        data_fingerprint = data_path and (
            compute_data_fingerprint(data_path)
            if data_path.is_dir()
            else storage.compute_fingerprint(data_path)
        )
        fingerprints = {
            "model": None if simulator.is_text_only else self.model.fingerprint,
            "data": data_fingerprint,
            "reward": compute_reward_fingerprint(simulator.scorer.root),
            "algorithm": self._algorithm_fingerprint,
            "task": compute_code_fingerprint(simulator.task_runner.task),
        }
        return {"precision": self.model.precision, "fingerprints": fingerprints} | self.policy.get_metadata()

    def run_update(self, update_index: int) -> dict[str, float]:
        """Collect samples and train on them. Return the mean metrics over the replies of all ranks."""
        settings, ranks = self.settings, self.ranks
        is_warm_up = update_index < settings.warm_up
        algorithm = self.fine_tuning if self.fine_tuning and is_warm_up else self.algorithm
        if update_index == settings.warm_up:
            self.start_rl()
        learning_rate = self.optimizer.param_groups[0]["lr"] = (
            settings.warm_up_learning_rate
            if is_warm_up
            else settings.learning_rate * self.trust_region.learning_rate_scale.item()
        )
        seed = derive_seed(settings.seed, update_index, ranks.rank)
        algorithm.statistics = Statistics()
        self.policy.clear_cache()
        if self.partners.policy_names:
            algorithm.simulator.partner = self.partners.build_partner(self.policy.agent())
        with self._enter_algorithm_context(seed):
            samples = self._collect_samples(algorithm, update_index, seed)
            old_weights = None if is_warm_up else self.policy.copy_weights()
            losses = self._train_on_samples(algorithm, samples, seed)
        update_kl = 0.0
        if old_weights and losses:
            update_kl = self.trust_region.constrain_update(
                old_weights, self._select_kl_samples(samples, seed)
            )
        metrics = algorithm.statistics.compute_means(ranks)
        if not algorithm.simulator.task_runner.has_outcome:
            metrics.pop("outcome", None)
        metrics |= {} if is_warm_up else {"update_kl": update_kl}
        loss = ranks.all_reduce_sum([sum(losses)])[0] / max(len(losses), 1)
        return metrics | {"loss": loss, "learning_rate": learning_rate}

    def _collect_samples(self, algorithm: Algorithm, update_index: int, seed: int) -> TensorDictBase:
        samples, name = algorithm.collect(update_index, seed), self.settings.algorithm
        if not isinstance(samples, TensorDictBase) or "replies" not in algorithm.statistics.sums:
            raise PluginError(
                f"In the algorithm '{name}', collect returned a {type(samples).__name__}; "
                "expected a TensorDict whose samples come from act or play."
            )
        if not self.ranks.all_reduce_sum([len(samples)])[0]:
            raise PluginError(
                f"In the algorithm '{name}', collect returned no samples at update "
                f"{update_index}; expected at least one. To ignore a sample, set its loss to 0."
            )
        return samples

    def _train_on_samples(self, algorithm: Algorithm, samples: TensorDictBase, seed: int) -> list[float]:
        """Take the optimizer steps of one update, which may be none. Return this rank's term of each step's loss."""
        if algorithm.skips_zero_advantages and "advantage" in samples:
            samples = samples[samples["advantage"].unsqueeze(-1).flatten(1).any(1)]
        # A rank with an empty shard must make the same collective calls as the other ranks.
        advantages = samples.get("advantage", torch.zeros(0))
        square_sum, sample_count = self.ranks.all_reduce_sum(
            [advantages.double().square().sum().item(), len(samples)]
        )
        if not sample_count:
            return []
        if "advantage" in samples:
            samples["advantage"] = normalize_advantages(advantages, square_sum / sample_count)
        minibatches = (
            self._build_minibatches(samples, seed)
            if algorithm.reuses_samples
            else [torch.arange(len(samples))]
        )
        return [self.run_optimizer_step(algorithm, samples[indices]) for indices in minibatches]

    def _select_kl_samples(self, samples: TensorDictBase, seed: int) -> TensorDictBase:
        """Return a random subset of the replies in `samples`, or none if a plugin dropped their log-probabilities."""
        if "action_log_prob" not in samples:
            return samples[:0]
        replies = samples[samples["step_mask"]] if "step_mask" in samples else samples.reshape(-1)
        reply_count = max(int(len(replies) * _KL_SAMPLE_FRACTION), _MIN_KL_SAMPLE_COUNT)
        return replies[self._shuffle_indices(replies, torch.Generator().manual_seed(seed))[:reply_count]]

    def _shuffle_indices(self, samples: TensorDictBase, generator: torch.Generator) -> torch.Tensor:
        """Return a permutation of the rows of `samples`. A group stays together if its replies share computation."""
        permutation = torch.randperm(len(samples), generator=generator)
        if not (self.policy.has_shared_prompts and "dialogue" in samples and samples.ndim == 1):
            return permutation
        group_size = options.candidates if isinstance(options := self.algorithm.options, GroupOptions) else 1
        group_indices = (samples["dialogue"] // group_size).unique(return_inverse=True)[1].cpu()
        return permutation[group_indices].argsort(stable=True)

    def _build_minibatches(self, samples: TensorDictBase, seed: int) -> list[torch.Tensor]:
        """Return the row indices into `samples` of each minibatch, for all epochs."""
        generator, sample_count, ranks = torch.Generator().manual_seed(seed), len(samples), self.ranks
        # A sample may contain several replies.
        reply_count = int(samples["step_mask"].sum()) if "step_mask" in samples else sample_count
        # Dialogue lengths vary, so the ranks' sample counts differ. All must take the same number of steps.
        total_reply_count, *sample_counts = ranks.all_reduce_sum(
            [reply_count, *(sample_count * (rank == ranks.rank) for rank in range(ranks.world_size))]
        )
        minibatch_count = max(
            min(math.ceil(total_reply_count / self.settings.minibatch), int(max(sample_counts))), 1
        )
        return [
            indices
            for _ in range(self.settings.epochs)
            for indices in self._shuffle_indices(samples, generator).tensor_split(minibatch_count)
        ]

    def run_optimizer_step(self, algorithm: Algorithm, samples: TensorDictBase) -> float:
        """Take one optimizer step on the mean loss over all ranks' `samples`. Return this rank's term of that mean."""
        sample_count = self.ranks.all_reduce_sum([len(samples)])[0]
        micro_batches = self.policy.split_micro_batches(samples) if len(samples) else ()
        parameter_groups = [group["params"] for group in self.optimizer.param_groups]
        with translate_oom_error():
            loss = step_optimizer(
                self.optimizer, map(algorithm, micro_batches), sample_count, parameter_groups, self.ranks
            )
        return loss / sample_count

    def get_checkpoint_tensors(self) -> dict[str, torch.Tensor]:
        """Return the tensors that change in training, except for the optimizer's."""
        policy_pointers = {tensor.data_ptr() for tensor in get_named_tensors(self.policy).values()}
        # TorchRL's modules store constants as buffers, which need not be saved.
        algorithm_tensors = {
            name: tensor
            for name, tensor in get_named_tensors(self.algorithm).items()
            if tensor.data_ptr() not in policy_pointers and not name.startswith(("loss.", "advantage."))
        }
        return {
            **self.policy.get_trainable_weights(),
            **algorithm_tensors,
            **{_REFERENCE_PREFIX + name: weight for name, weight in (self.start_weights or {}).items()},
            "trust_region.learning_rate_scale": self.trust_region.learning_rate_scale,
        }
