"""Checks that a stored job matches the job that requests to resume it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ndg_rl.errors import InputError
from ndg_rl.migrations import fill_unrecorded_keys
from ndg_rl.settings import BUDGET_SETTINGS, list_differences
from ndg_rl.terminal import log_message

_MUTABLE_SETTINGS = (*BUDGET_SETTINGS, "checkpoint_seconds", "precision", "model", "data")
"""Settings that may change on resuming. The model and the data are compared by fingerprint instead of path."""
_HARDWARE_KEYS = ("precision", "ranks", "hardware")
_PLUGIN_KEYS = tuple(
    f"{section}.{role}"
    for section in ("fingerprints", "inputs")
    for role in ("reward", "partner", "algorithm", "task")
)


def require_resumable_settings(
    directory: Path, stored_settings: Mapping[str, Any], requested_settings: Mapping[str, Any]
) -> None:
    """Raise if `requested_settings` differ from `stored_settings` in a setting that may not change."""
    _require_no_differences(
        directory, _list_manifest_differences({"settings": stored_settings}, {"settings": requested_settings})
    )


def require_resumable(
    directory: Path, stored_manifest: Mapping[str, Any], requested_manifest: Mapping[str, Any]
) -> None:
    """Raise if `stored_manifest` and `requested_manifest` describe different jobs, and log a change of hardware."""
    differences = _list_manifest_differences(stored_manifest, requested_manifest)
    if stored_manifest.get("plugin_error"):
        # A plugin that stopped the job has to be fixed, which changes its fingerprint.
        differences = [line for line in differences if not line.startswith(_PLUGIN_KEYS)]
    _require_no_differences(directory, [line for line in differences if not line.startswith(_HARDWARE_KEYS)])
    if differences:
        log_message(
            "Resuming on other hardware, so the result will not be bit-exact:\n  " + "\n  ".join(differences)
        )


def _list_manifest_differences(
    stored_manifest: Mapping[str, Any], requested_manifest: Mapping[str, Any]
) -> list[str]:
    stored_manifest, requested_manifest = json.loads(json.dumps([stored_manifest, requested_manifest]))
    stored_manifest = fill_unrecorded_keys(stored_manifest, requested_manifest)
    ignored_prefixes = ["versions:", "plugin_error:", *(f"settings.{name}:" for name in _MUTABLE_SETTINGS)]
    # An input that only one manifest has is an attribute that the plugin creates or changes as it runs.
    ignored_prefixes += [
        f"inputs.{name}:"
        for name in {*stored_manifest.get("inputs", ())} ^ {*requested_manifest.get("inputs", ())}
    ]
    differences = list_differences(stored_manifest, requested_manifest)
    return [line for line in differences if not line.startswith(tuple(ignored_prefixes))]


def _require_no_differences(directory: Path, differences: list[str]) -> None:
    if differences:
        raise InputError(
            f"{directory} cannot be resumed with other settings or data:\n  " + "\n  ".join(differences)
        )
