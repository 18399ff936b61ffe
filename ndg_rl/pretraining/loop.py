"""Supervised training: it reads a data directory and writes a model directory."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from ndg_rl.corpus import Dialogue, compute_data_fingerprint, read_split
from ndg_rl.errors import InputError
from ndg_rl.jobs.destination import Destination, open_job
from ndg_rl.jobs.job import Job
from ndg_rl.jobs.optimization import step_optimizer
from ndg_rl.jobs.ranks import Ranks
from ndg_rl.jobs.tensor_file import get_named_tensors, write_tensors
from ndg_rl.kernels.layers import SeededDropout, configure_layers, skip_dropout
from ndg_rl.kernels.packing import Indices
from ndg_rl.kernels.precision import resolve_precision
from ndg_rl.kernels.shortlist import Shortlist
from ndg_rl.models.config import GENERIC_SPEAKER, ModelConfig, PretrainSettings
from ndg_rl.models.model import (
    MODEL_FILES,
    TASK_FILE,
    Description,
    Model,
    ModelSource,
    build_network,
    load_model,
)
from ndg_rl.models.network import Network
from ndg_rl.models.streams import derive_seed
from ndg_rl.models.tokenizer import Tokenizer
from ndg_rl.pretraining.dataset import TokenizedSplit, compute_token_statistics, summarize_corpus
from ndg_rl.pretraining.likelihood import Validation, assign_roles, compute_role_losses
from ndg_rl.pretraining.transfer import require_transferable, transfer_weights
from ndg_rl.terminal import create_progress_bar

_WARMUP_STEPS = 40
_AVERAGING_INTERVAL = 4
_MIN_IMPROVEMENT = 0.002
_DEFAULT_LEARNING_RATE, _FINE_TUNING_LEARNING_RATE = 7e-3, 1e-3


class PretrainingTask(NamedTuple):
    """The data and callbacks that a task contributes to pretraining."""

    name: str
    read_dialogues: Callable[[str], Iterable[Dialogue]]
    """Maps a split's name to its dialogues for behaviour cloning."""
    read_briefs: Callable[[str], Iterable[Sequence[str]]] | None
    """Maps a split's name to a pair of briefs for each dialogue: those of its first and second turns' speakers."""
    fit_weights: Callable[[Model], dict[str, Tensor] | None]
    read_target_masks: Callable[[str], Iterable[Sequence[bool]]] | None = None
    """Maps a split's name to whether each turn of each dialogue is a prediction target. None selects all turns."""


def pretrain_model(
    data_directory: Path,
    output_directory: Path,
    config: ModelConfig,
    settings: PretrainSettings,
    parent_model: Model | None,
    init: ModelSource,
    task: PretrainingTask | None,
    resume: bool,
    overwrite: bool,
    device: str,
    precision: str,
) -> dict[str, float]:
    """Implement `ndg_rl.pretrain` for resolved `settings`. `parent_model` is the model loaded from `init`."""
    ranks = Ranks(device)
    if settings.learning_rate is None:
        learning_rate = _DEFAULT_LEARNING_RATE if init is None else _FINE_TUNING_LEARNING_RATE
        settings = replace(settings, learning_rate=learning_rate)
    destination = Destination(output_directory, "training", MODEL_FILES, resume, overwrite)
    if parent_model:
        require_transferable(parent_model.config, config)
    if ranks.is_main_process:
        destination.check_writable([init])
    precision = resolve_precision(precision, ranks.device).replace("int8", "bf16")
    run_metadata = {
        "settings": asdict(settings),
        "config": asdict(config),
        "task": task and task.name,
        "precision": precision,
        "fingerprints": {
            "data": compute_data_fingerprint(data_directory),
            "init": parent_model and parent_model.fingerprint,
        },
    }
    trainer = Pretrainer(data_directory, config, settings, parent_model, ranks, precision, task)
    with open_job(destination, run_metadata, ranks) as job:
        best_perplexities = trainer.run_training(job)
        if (
            task
            and ranks.is_main_process
            and (task_weights := task.fit_weights(load_model(job.directory, ranks.device, precision)))
        ):
            write_tensors(job.directory / TASK_FILE, task_weights)
        return best_perplexities


def _update_average(averaged_weights: Any, weights: Any, step: Tensor | int) -> None:
    """Update a moving average whose horizon is about a tenth of the steps so far, and at most 1,000 steps."""
    update_weight = min(_AVERAGING_INTERVAL * max(10 / (int(step) + 1), 1e-3), 1.0)
    get_ema_multi_avg_fn(1 - update_weight)(averaged_weights, weights, step)


class Pretrainer:
    """Maximizes the likelihood with AdamW. Validation and the saved model use a moving average of the weights."""

    def __init__(
        self,
        data_directory: Path,
        config: ModelConfig,
        settings: PretrainSettings,
        parent_model: Model | None,
        ranks: Ranks,
        precision: str,
        task: PretrainingTask | None = None,
    ) -> None:
        self.settings, self.ranks, self.precision = settings, ranks, precision
        read_dialogues = task.read_dialogues if task else functools.partial(read_split, data_directory)
        summary = summarize_corpus(read_dialogues("train"), count_speakers=config.persona != "none")
        read_briefs = task.read_briefs if task and task.read_briefs else lambda split: ()
        texts = [
            *summary.texts,
            *(text for pair in itertools.islice(read_briefs("train"), 1000) for text in pair),
        ]
        self.tokenizer = parent_model.tokenizer if parent_model else Tokenizer.train(texts, config.vocab_size)
        frequent_speakers = sorted(
            name
            for name, turn_count in summary.speaker_turn_counts.items()
            if turn_count >= settings.speaker_turns
        )
        parent_speakers = parent_model.speakers if parent_model and config.persona != "none" else ()
        speakers = tuple(dict.fromkeys([GENERIC_SPEAKER, *parent_speakers, *frequent_speakers]))
        if config.persona != "none" and len(speakers) == 1:
            raise InputError(
                f"No speaker has {settings.speaker_turns} turns. Lower --speaker-turns, or remove --persona."
            )
        config = replace(config, vocab_size=len(self.tokenizer))
        self.description = Description(config, speakers, summary.dull_replies)
        self.is_fine_tuning = parent_model is not None
        if parent_model:
            mmi_weights = replace(parent_model.description.mmi, tuned=False)
            self.description = Description(config, speakers, parent_model.dull_replies, mmi_weights)
        speaker_indices: dict[str | None, int] = {name: index for index, name in enumerate(speakers)}
        read_masks = task.read_target_masks if task and task.read_target_masks else lambda split: ()
        self.train_split, validation_split = (
            TokenizedSplit(
                read_dialogues(split),
                self.tokenizer,
                config,
                speaker_indices,
                read_briefs(split),
                read_masks(split),
            )
            for split in ("train", "valid")
        )
        if len(self.train_split.chunks) < ranks.world_size:
            raise InputError(
                f"{ranks.world_size} ranks need at least as many training dialogues; "
                f"got {len(self.train_split.chunks)}."
            )
        self.validation = Validation(validation_split, self.tokenizer, ranks)
        network, new_weight_names = self._initialize_network(parent_model)
        self.network = network.to(ranks.device)
        self._average = AveragedModel(self.network, multi_avg_fn=_update_average)
        self.averaged_network = cast(Network, self._average.module)
        configure_layers(self.network, precision, is_frozen=False)
        # A checkpoint identifies a parameter by its index, so matrices must precede vectors.
        parameter_groups = [
            {"params": [parameter], "lr": settings.new_learning_rate, "weight_decay": 0.0}
            if name in new_weight_names
            else {"params": [parameter], "weight_decay": settings.weight_decay * (parameter.dim() > 1)}
            for name, parameter in sorted(network.named_parameters(), key=lambda item: item[1].dim() == 1)
        ]
        learning_rate = settings.learning_rate or _DEFAULT_LEARNING_RATE
        self.optimizer = torch.optim.AdamW(parameter_groups, learning_rate, betas=(0.9, 0.98), fused=True)
        self._progress: dict[str, Any] = {
            "step": 0,
            "epoch": 0,
            "place": 0,
            "failures": 0,
            "validated": 0,
            "best": {},
            "loss": 0.0,
            "tokens": 0,
        }
        self._reset_scheduler()

    def _initialize_network(self, parent_model: Model | None) -> tuple[Network, set[str]]:
        """Return the initial network, and the names of the weights that it adds to `parent_model`."""
        network = build_network(self.description, self.settings.seed)
        log_frequencies, idf = map(
            torch.from_numpy, compute_token_statistics(self.train_split, network.config.vocab_size)
        )
        get_named_tensors(network)["decoder.head.bias"].copy_(log_frequencies - log_frequencies.mean())
        new_weight_names = transfer_weights(parent_model.network, network) if parent_model else set()
        network.frequency.copy_(log_frequencies)
        network.rarity.copy_(idf)
        return network, new_weight_names

    def iterate_batches(self, epoch: int = 0, start_index: int = 0) -> Iterator[tuple[int, int, Indices]]:
        """Yield (epoch, batch index, chunk indices) indefinitely, from batch `start_index` of `epoch`."""
        while True:
            seed = derive_seed(self.settings.seed, epoch)
            epoch_plan = self.train_split.plan_epoch(
                self.settings.batch_tokens, seed, min_chunk_count=self.ranks.world_size
            )
            yield from (
                (epoch, batch_index, epoch_plan[batch_index])
                for batch_index in range(start_index, len(epoch_plan))
            )
            epoch, start_index = epoch + 1, 0

    def _draw_shortlist(self, step: int) -> Shortlist | None:
        """Return the shortlist for `step`, which is identical on every rank, or None for the full softmax.

        A GPU uses the full softmax, because it takes a negligible fraction of a step there.
        """
        shortlist_size, log_frequencies = self.settings.shortlist, self.network.frequency
        if shortlist_size >= len(log_frequencies) or not log_frequencies.is_cpu:
            return None
        seed = derive_seed(self.settings.seed, step, 2**32)
        return Shortlist.from_frequencies(log_frequencies.numpy(), shortlist_size, seed)

    def run_optimizer_step(self, step: int, epoch: int, chunk_indices: Indices) -> tuple[float, int]:
        """Train on this rank's shard of `chunk_indices`. Return its summed loss and the token count of all ranks."""
        settings, ranks = self.settings, self.ranks
        batch = self.train_split.build_batch(chunk_indices[ranks.rank :: ranks.world_size])
        batch, roles = assign_roles(batch, settings, epoch, self.tokenizer)
        token_count = int(self.train_split.count_target_tokens(chunk_indices).sum())
        seed = derive_seed(settings.seed, step, ranks.rank)
        dropout = SeededDropout(settings.dropout, seed, ranks.device) if settings.dropout else skip_dropout
        # Low learning rates use the full softmax, so that a run to convergence ends on the exact objective.
        shortlist = self._draw_shortlist(step) if self._get_decay_factor(step) > 0.5 else None
        summed_loss = compute_role_losses(self.network, batch, roles, dropout, shortlist=shortlist).sum()
        loss = step_optimizer(
            self.optimizer, [summed_loss], token_count, [[*self.network.parameters()]], ranks
        )
        self._scheduler.step()
        if step % _AVERAGING_INTERVAL == 0 or step < _WARMUP_STEPS:
            # `AveragedModel` passes this counter to `_update_average`. A checkpoint does not contain it.
            self._average.n_averaged.fill_(step)
            self._average.update_parameters(self.network)
        return loss, token_count

    def _get_decay_factor(self, step: int) -> float:
        """Return the multiplier of the peak learning rate at `step`, excluding the warm-up. At 0, training ends."""
        if self.settings.decay_steps is not None:
            return max(1 - step / self.settings.decay_steps, 0.0)
        failure_count = self._progress["failures"]
        return 0.5**failure_count if failure_count < self.settings.patience else 0.0

    def _reset_scheduler(self) -> None:
        """Set the learning rate schedule from the progress counters, after a resume or a validation changed them."""
        self._scheduler = LambdaLR(
            self.optimizer,
            lambda step: self._get_decay_factor(step) * min((step + 1) / _WARMUP_STEPS, 1),
            last_epoch=self._progress["step"] - 1,
        )

    def _get_stop_reason(self, job: Job) -> str | None:
        """Return which limit ends training before the next step, or None. Every rank must call it."""
        settings, step, failure_count = self.settings, job.progress["step"], job.progress["failures"]
        if not self._get_decay_factor(step):
            if settings.decay_steps is not None:
                return f"the learning rate reached 0 (--decay-steps {settings.decay_steps})"
            return (
                f"{failure_count} validations improved the best perplexity by less than {_MIN_IMPROVEMENT:.1%} "
                f"(--patience {settings.patience})"
            )
        if step >= (settings.steps or math.inf):
            return f"the step limit was reached (--steps {settings.steps})"
        if step and not job.should_continue():
            return f"the time limit was reached (--minutes {settings.minutes:g})"
        return None

    def run_training(self, job: Job) -> dict[str, float]:
        """Train until a limit is reached, resuming `job` if it has a checkpoint. Return the best perplexities."""
        settings, train_split = self.settings, self.train_split
        averaged_weights = {
            f"average.{name}": tensor for name, tensor in get_named_tensors(self.averaged_network).items()
        }
        job.register_state(
            {**get_named_tensors(self.network), **averaged_weights}, self.optimizer, self._progress
        )
        self._reset_scheduler()
        progress = job.progress
        validation_interval = settings.validate_every or min(
            max(len(train_split.tokens) // settings.batch_tokens, 50), 2000
        )
        job.log_message(
            f"{train_split.turn_count:,} turns, {len(train_split.tokens):,} tokens, "
            f"{len(self.description.speakers) - 1} speakers. "
            f"{train_split.truncated_turn_count:,} turns were truncated to {train_split.max_tokens} tokens."
        )
        initial_step = progress["step"]
        if self.is_fine_tuning and not progress["best"]:
            # The initial weights are a candidate for the best model, so fine-tuning never saves a worse one.
            self._run_validation(job, is_scheduled=False)
        with create_progress_bar(self.ranks.is_main_process) as progress_bar:
            task_id = progress_bar.add_task("until the next validation", total=validation_interval)
            for epoch, batch_index, chunk_indices in self.iterate_batches(
                progress["epoch"], progress["place"]
            ):
                if stop_reason := self._get_stop_reason(job):
                    break
                loss, token_count = self.run_optimizer_step(progress["step"], epoch, chunk_indices)
                progress.update(step=progress["step"] + 1, epoch=epoch, place=batch_index + 1)
                progress["loss"] += self.ranks.all_reduce_sum([loss])[0]
                progress["tokens"] += token_count
                progress_bar.update(task_id, completed=progress["step"] % validation_interval)
                if progress["step"] % validation_interval == 0:
                    self._run_validation(job, is_scheduled=True)
        if progress["validated"] < progress["step"]:
            self._run_validation(job, is_scheduled=False)
        prefix = "There was nothing left to do" if progress["step"] == initial_step else "Stopped"
        job.log_message(f"{prefix} at step {progress['step']}: {stop_reason}.")
        job.save_checkpoint()
        return dict(progress["best"])

    def _run_validation(self, job: Job, is_scheduled: bool) -> None:
        progress = job.progress
        loss = progress["loss"] / max(progress["tokens"], 1)
        if not math.isfinite(loss):
            raise InputError(
                f"The loss is no longer finite: it is {loss} at step {progress['step']}. Lower --learning-rate."
            )
        configure_layers(self.averaged_network, self.precision, is_frozen=True)
        perplexities = self.validation.compute_perplexities(self.averaged_network)
        relative_improvement = 1 - perplexities["per_token"] / progress["best"].get("per_token", math.inf)
        if relative_improvement > 0:
            progress["best"] = perplexities
            if self.ranks.is_main_process:
                description = replace(self.description, validation=perplexities)
                Model(self.averaged_network, self.tokenizer, description, self.precision).save(job.directory)
        progress["failures"] += is_scheduled and relative_improvement < _MIN_IMPROVEMENT
        self._reset_scheduler()
        job.append_log_row(
            {
                "step": progress["step"],
                "epoch": progress["epoch"] + 1,
                "train_loss": loss or None,
                **perplexities,
            }
        )
        job.log_message(
            f"step {progress['step']:>6}  epoch {progress['epoch'] + 1:>3}  {job.elapsed_seconds:5.0f} s  "
            + f"train loss {loss:.3f}  " * bool(loss)
            + f"perplexity {perplexities['per_word']:.1f} per word, {perplexities['per_token']:.2f} per token"
            + "  saved" * (relative_improvement > 0)
        )
        progress.update(validated=progress["step"], loss=0.0, tokens=0)
        if self.ranks.is_main_process and relative_improvement > 0:
            # Without this checkpoint, a resumed job could overwrite these weights with earlier ones.
            job.save_checkpoint()
