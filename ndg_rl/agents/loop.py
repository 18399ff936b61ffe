"""The training loop that all algorithms share: updates, validation, logging and checkpoints."""

import math
from collections.abc import Sequence
from typing import Any

from ndg_rl.agents.endpoint_usage import UsageMeter, describe_expected_calls
from ndg_rl.agents.estimators import adapt_kl_weight
from ndg_rl.agents.events import Callback
from ndg_rl.agents.run import Run
from ndg_rl.agents.run_logger import RunLogger
from ndg_rl.agents.snapshots import SnapshotStore
from ndg_rl.agents.trainer import Trainer
from ndg_rl.agents.validation import COLLAPSE_THRESHOLD
from ndg_rl.decoding.agent import load_agent
from ndg_rl.jobs.job import CHECKPOINT_FILE, Job
from ndg_rl.migrations import upgrade_run_progress
from ndg_rl.models.tuned_decoder import AGENT_FILE
from ndg_rl.terminal import create_progress_bar

_MIN_ENTROPY = 0.2


def run_updates(trainer: Trainer, job: Job, callbacks: Sequence[Callback] = ()) -> None:
    settings, algorithm, is_main_process = trainer.settings, trainer.algorithm, trainer.ranks.is_main_process
    if is_main_process and not (
        algorithm.simulator.is_text_only or (job.directory / CHECKPOINT_FILE).is_file()
    ):
        trainer.model.save(job.directory / "model")
    initial_progress: dict[str, Any] = {
        "update": 0,
        "replies": 0,
        "validated": -1,
        "best_score": None,
        "kl": 0.0,
    }
    initial_progress |= {"kl_weight": settings.kl_weight, "snapshots": []}
    tensors = trainer.get_checkpoint_tensors()
    job.register_state(tensors, trainer.optimizer, initial_progress)
    progress, logger = job.progress, RunLogger(job, callbacks)
    snapshot_store = SnapshotStore(trainer, job)
    start_update = progress["update"]
    # A checkpoint of release 0.1.0 from after the start of RL has no reference, and keeps the supervised model.
    if start_update > settings.warm_up and not progress.get("has_reference"):
        trainer.policy.reference_weights = None
    else:
        progress["has_reference"] = True
    if upgrade_message := upgrade_run_progress(
        progress, lambda: _count_logged_replies(job), lambda: _score_saved_agent(trainer, job)
    ):
        job.log_message(upgrade_message)
    if not start_update and (unused_settings := trainer.find_unused_settings()):
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in unused_settings)
        job.log_message(f"{settings.algorithm} at a discount of {settings.gamma:g} does not use {flags}.")
    if estimate := describe_expected_calls(trainer, progress["update"], progress["replies"]):
        job.log_message(estimate)
    if progress["validated"] < 0:
        _run_validation(trainer, job, logger)
    # A validation may have written a checkpoint just before a snapshot was due.
    snapshot_store.save_if_due()
    with create_progress_bar(is_main_process) as progress_bar:
        task_id = progress_bar.add_task("training", total=1)
        # Only `should_continue` checks the time budget, so that all ranks stop at the same update.
        while settings.get_budget_fraction(progress["update"], progress["replies"], 0) < 1 and (
            not progress["update"] or job.should_continue()
        ):
            algorithm.kl_weight = progress["kl_weight"]
            usage_meter = UsageMeter()
            metrics = trainer.run_update(progress["update"])
            metrics |= (usage := usage_meter.measure_usage(trainer.ranks))
            progress["update"] += 1
            progress["replies"] += int(metrics["replies"])
            logger.log_row(
                {"update": progress["update"], **metrics, "kl_weight": progress["kl_weight"]},
                algorithm.statistics.dialogues,
            )
            if settings.kl_target is not None and "kl" in metrics:
                progress["kl_weight"] = adapt_kl_weight(
                    progress["kl_weight"], metrics["kl"], progress["kl"], settings.kl_target
                )
                progress["kl"] = metrics["kl"]
            if progress["update"] % settings.validate_every == 0 or progress["update"] == settings.warm_up:
                _log_update_metrics(job, metrics)
                _run_validation(trainer, job, logger)
                _log_missing_signal(job, metrics)
            elif progress["update"] == settings.warm_up + 1:
                _log_missing_signal(job, metrics)
            snapshot_store.save_if_due()
            if usage:
                # A request of the next update may fail.
                job.save_checkpoint()
            budget_fraction = settings.get_budget_fraction(
                progress["update"], progress["replies"], job.elapsed_seconds
            )
            progress_bar.update(task_id, completed=budget_fraction)
    if progress["validated"] < progress["update"]:
        _run_validation(trainer, job, logger)
    if progress["update"] == start_update:
        job.log_message(
            f"The budget is already exhausted, after {start_update} updates in {job.elapsed_seconds / 60:.1f} "
            "minutes. To continue, raise --updates, --replies or --minutes."
        )
    job.save_checkpoint()


def _count_logged_replies(job: Job) -> int:
    updates = Run(job.directory).updates if job.ranks.is_main_process else []
    return int(job.ranks.all_reduce_sum([sum(row["replies"] for row in updates)])[0])


def _score_saved_agent(trainer: Trainer, job: Job) -> float | None:
    if not (job.ranks.is_main_process and (job.directory / AGENT_FILE).is_file()):
        return None
    return trainer.validator(load_agent(job.directory, model=trainer.model))["score"]


def _run_validation(trainer: Trainer, job: Job, logger: RunLogger) -> None:
    """Validate the policy, and save it if its score is the best since the start or the end of the warm-up."""
    progress = job.progress
    progress["validated"] = progress["update"]
    if not trainer.ranks.is_main_process:
        return
    usage_meter = UsageMeter()
    metrics = trainer.validator(trainer.policy.agent()) | usage_meter.measure_usage()
    progress["success"] = metrics.get("success")
    # A warm-up optimizes the likelihood of the data, so its result is saved regardless of the reward.
    is_warm_up = progress["update"] <= trainer.settings.warm_up
    is_saved = is_warm_up or progress["best_score"] is None or metrics["score"] >= progress["best_score"]
    if is_saved:
        progress["best_score"] = metrics["score"]
        trainer.policy.write_weights(job.directory)
    # In a task, the optimal reply may be constant.
    is_collapsed = metrics["commonest_share"] > COLLAPSE_THRESHOLD and "outcome" not in metrics
    logger.log_row(
        {"update": progress["update"], "validation": {**metrics, "collapsed": is_collapsed, "kept": is_saved}}
    )
    if is_saved:
        # Otherwise a resumed run could replace this agent with an earlier one.
        job.save_checkpoint()
    metric_summary = f"{metrics['turns']:.2f} turns, " + (
        f"success {metrics['success']:.0%}"
        if "success" in metrics
        else f"distinct-2 {metrics['distinct_2']:.3f}"
    )
    job.log_message(
        f"  validation: reward {metrics['score']:.3f} per dialogue, {metric_summary}" + ", saved" * is_saved
    )
    if is_collapsed and progress["update"]:
        job.log_message(
            f"  Replies have collapsed: {metrics['commonest_share']:.0%} are {metrics['commonest_reply']!r}; "
            f"expected at most {COLLAPSE_THRESHOLD:.0%}. Raise --kl-weight, or test the reward with ndg audit."
        )


def _log_update_metrics(job: Job, metrics: dict[str, float]) -> None:
    metric_summary = "".join(
        f"  {name} {metrics[name]:.3f}"
        for name in (("reward", "outcome", "kl", "entropy") if "reward" in metrics else ("loss",))
        if name in metrics
    )
    job.log_message(
        f"update {job.progress['update']:>5}  {job.elapsed_seconds:4.0f} s{metric_summary.replace(' kl ', ' KL ')}"
    )


def _log_missing_signal(job: Job, metrics: dict[str, float]) -> None:
    """Log why the update with `metrics` could learn little or nothing, unless the task is already solved."""
    if job.progress.get("success") == 1:
        return
    if metrics.get("entropy", math.inf) < _MIN_ENTROPY:
        job.log_message(
            f"  The entropy is {metrics['entropy']:.2f} nats per reply, which is too low to learn: the samples of a "
            f"state are nearly identical. Expected at least {_MIN_ENTROPY}. Raise --temperature."
        )
    if metrics.get("reward_spread", 1) < 1e-6:
        job.log_message(
            f"  Every reply has the same reward, {metrics['reward']:g}, so there is no learning signal. "
            "Use a denser --reward, or raise --temperature."
        )
