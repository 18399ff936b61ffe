"""The env settings of a comparison. They default to the settings that its runs were trained with."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from ndg_rl import storage
from ndg_rl.agents.run import Run
from ndg_rl.corpus import compute_data_fingerprint, read_split
from ndg_rl.errors import InputError
from ndg_rl.plugins import get_plugin_name, references_user_code
from ndg_rl.rewards.contract import Scorer
from ndg_rl.rewards.learned import LearnedReward
from ndg_rl.rewards.registry import compute_reward_fingerprint, resolve_reward
from ndg_rl.tasks.contract import ChitChat
from ndg_rl.tasks.registry import TaskSource

SAMPLED_DATA = "sampled"
"""The value of `data` that samples the openers or scenarios, regardless of the runs' training data."""


@dataclass(frozen=True)
class Conditions:
    """The env settings of a comparison. Each field is inherited from the `TrainSettings` field of the same name."""

    reward: str
    max_turns: int
    data: str | None = None
    dull_replies: tuple[str, ...] = ()
    speaker: str | None = None
    partner_speaker: str | None = None

    def format_summary(self) -> str:
        values = {
            "Reward": self.reward,
            "Turn limit": self.max_turns,
            "Data": self.data or SAMPLED_DATA,
            "Dull replies": ", ".join(map(repr, self.dull_replies)),
            "Speaker": self.speaker,
            "Partner speaker": self.partner_speaker,
        }
        return " ".join(f"{label}: {value}." for label, value in values.items() if value)


CONDITION_NAMES = tuple(field.name for field in fields(Conditions))


def require_equal(name: str, values: Mapping[str, object], advice: str) -> None:
    """Raise if `values`, the setting `name` of each run or recipe, are not all equal."""
    labels_by_value = {value: label for label, value in reversed([*values.items()])}
    if len(labels_by_value) > 1:
        formatted_values = ", ".join(
            f"{label} has {value!r}" for value, label in reversed(labels_by_value.items())
        )
        raise InputError(f"A comparison needs one value of {name}, but {formatted_values}. {advice}")


def resolve_conditions(runs: Mapping[str, Run], task: TaskSource, **overrides: Any) -> dict[str, Any]:
    """Return `overrides`, with each None replaced by the value that the `runs` of `task` were trained with."""
    runs = {
        label: run
        for label, run in runs.items()
        if run.is_trained and _get_task_name(run.settings.task) == _get_task_name(task)
    }
    conditions = {
        name: _inherit_setting(name, runs) if value is None and runs else value
        for name, value in overrides.items()
    }
    if (
        (data := overrides["data"]) is not None
        and os.fspath(data) == SAMPLED_DATA
        and not Path(data).exists()
    ):
        conditions["data"] = None
    return conditions


def _get_task_name(task: TaskSource) -> str:
    """Return a name for `task` that is equal for its object, its `file.py:name` spec and the forms in a manifest."""
    source = task or ChitChat.name
    if isinstance(source, str | os.PathLike):
        return os.fspath(source).rpartition(":")[2].strip("<>").lower().replace("_", "")
    return _get_task_name(get_plugin_name(source))


def _inherit_setting(name: str, runs: Mapping[str, Run]) -> Any:
    if name == "data":
        return _inherit_data(runs)
    flag = "--turns" if name == "max_turns" else f"--{name.replace('_', '-')}"
    values = {label: getattr(run.settings, name) for label, run in runs.items()}
    require_equal(name, values, f"Pass {flag}.")
    for label, run in runs.items() if name == "reward" else ():
        _validate_reward(label, run)
    return next(iter(values.values())) or None


def _validate_reward(label: str, run: Run) -> None:
    """Raise unless the stored reward of `run` is unchanged, and loads without executing a plugin file."""
    reward_spec = run.settings.reward or ""
    prefix = f"{label} was trained on the reward {reward_spec}"
    if references_user_code(reward_spec):
        raise InputError(f"{prefix}, which must be passed explicitly. Pass --reward.")
    try:
        reward = resolve_reward(reward_spec)
    except InputError as error:
        raise InputError(f"{prefix}, which cannot be loaded. Pass --reward. {error}") from error
    is_fitted = any(isinstance(component, LearnedReward) for component in Scorer(reward).components.values())
    if is_fitted and compute_reward_fingerprint(reward) != run.fingerprints.get("reward"):
        raise InputError(f"{prefix}, whose files have changed since. Pass --reward.")


def _inherit_data(runs: Mapping[str, Run]) -> str | None:
    """Return a path to the training data of `runs`, or None. Data is matched by fingerprint, so paths may differ."""
    advice = f"Pass --data PATH, or --data {SAMPLED_DATA}."
    fingerprints = {label: run.fingerprints.get("data") for label, run in runs.items()}
    require_equal("the data's fingerprint", fingerprints, advice)
    if not (expected_fingerprint := next(iter(fingerprints.values()))):
        return None
    paths = [Path(path) for path in dict.fromkeys(run.settings.data or "" for run in runs.values())]
    for path in filter(Path.exists, paths):
        if (
            compute_data_fingerprint(path) if path.is_dir() else storage.compute_fingerprint(path)
        ) == expected_fingerprint:
            if path.is_dir() and not ((path / "test.jsonl").exists() and any(read_split(path, "test"))):
                raise InputError(f"The runs' data {path} has no test dialogues. {advice}")
            return str(path)
    raise InputError(
        f"{next(iter(runs))} was trained on {paths[0]}, which is missing or has changed. {advice}"
    )
