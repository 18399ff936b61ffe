"""Conversion of what earlier releases stored to the current formats. No other module converts a stored value."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

_PROGRESS_VERSION = 2
_ADDED_MANIFEST_KEYS = {"hardware", "revision", "inputs"}
_ADDED_TENSOR_PREFIXES = ("critic.clock.weight", "warm_up_reference.", "trust_region.")


def upgrade_manifest(kind: str, manifest: dict[str, Any]) -> dict[str, Any]:
    """Return `manifest` with the settings that reproduce the behavior of the release that wrote it."""
    settings = manifest.get("settings")
    if kind != "run" or not isinstance(settings, dict) or "algorithm" not in settings:
        return manifest
    if "openers" not in settings:
        # Release 0.1.0 used only first turns as openers, and applied `stock_weight` only in GRPO.
        stock_weight = settings.get("stock_weight") if settings["algorithm"] == "grpo" else 0.0
        settings = settings | {"openers": "first", "stock_weight": stock_weight}
    if settings.get("warm_up") and "learning_rate" in settings:
        # Release 0.1.0 used one learning rate for the warm-up and for RL.
        settings = {"warm_up_learning_rate": settings["learning_rate"]} | settings
    # Release 0.1.0 compared only the complete dialogues of a group.
    return manifest | {"settings": {"credit": "episode"} | settings}


def fill_unrecorded_keys(stored: Mapping[str, Any], requested: Mapping[str, Any]) -> dict[str, Any]:
    """Return the manifest `stored`, with the value in `requested` for each key that its release did not record.

    A key of the model's config is filled only if it is falsy, because an earlier release lacked that feature.
    """
    filled_keys = {
        name: requested[name] for name in _ADDED_MANIFEST_KEYS & requested.keys() if stored.get(name) is None
    }
    for section in requested.keys() & {"settings", "config"}:
        filled_keys[section] = {
            name: value for name, value in requested[section].items() if section == "settings" or not value
        } | stored.get(section, {})
    return {**stored, **filled_keys}


def upgrade_checkpoint[T](stored_tensors: dict[str, T], initial_tensors: Mapping[str, T]) -> dict[str, T]:
    """Return `stored_tensors`, with the initial value of each tensor that an earlier release did not store."""
    return {
        name: tensor for name, tensor in initial_tensors.items() if name.startswith(_ADDED_TENSOR_PREFIXES)
    } | stored_tensors


def upgrade_run_progress(
    progress: dict[str, Any], count_replies: Callable[[], int], score_agent: Callable[[], float | None]
) -> str | None:
    """Complete the counters `progress` in place if release 0.1.0 stored them, and return a notice for the user.

    That release selected its agent under other built-in rewards, and at f8af794 recorded reply counts only in its log.
    """
    has_version = "version" in progress
    progress["version"] = _PROGRESS_VERSION
    if not progress["update"] or (has_version and progress["replies"]):
        return None
    progress.update(replies=progress["replies"] or count_replies(), best_score=score_agent())
    return (
        "The run was started with release 0.1.0. "
        "It continues with the current rewards and env rules: see CHANGELOG.md."
    )


def find_host_event_files(run_directory: Path) -> list[str]:
    """Return the TensorBoard files of a run of release 0.1.0, which named them after the host."""
    return [f"tensorboard/{path.name}" for path in run_directory.glob("tensorboard/events.out.tfevents.*")]
