"""The report's learning curves, and the grouping of runs that may share a plot."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import NamedTuple

from ndg_rl.agents.validation import COLLAPSE_THRESHOLD
from ndg_rl.evaluation.pages.entries import Recipe, RunEntry
from ndg_rl.evaluation.pages.glossary import COMPONENT_PREFIX, REWARD_DESCRIPTIONS, describe_component
from ndg_rl.evaluation.pages.plots import render_plot


class Panel(NamedTuple):
    title: str
    description: str
    direction: int
    depends_on: tuple[str, ...] = ()
    """The settings that must be equal, besides the model and the task, for runs to share a plot."""


class Curve(NamedTuple):
    panel: Panel
    conditions: str
    """The settings that distinguish this plot's runs from those in other plots of the same panel."""
    recipes: list[Recipe]
    image_url: str
    """The plot, as an SVG data URL."""


_REWARD_SETTINGS = ("reward", "reward_code")
_ENV_SETTINGS = ("partner", "max_turns", "dull_replies")
_VALIDATION_SETTINGS = ("data", "validation_dialogues")

_TASK_PANELS = {
    "outcome": Panel("outcome", "The terminal reward of a sampled dialogue.", 1, _ENV_SETTINGS),
    "validation/outcome": Panel(
        "validation outcome", "The terminal reward of a greedy dialogue.", 1, ("data", *_ENV_SETTINGS)
    ),
    "validation/success": Panel(
        "validation success",
        "The fraction of greedy dialogues that reach the goal.",
        1,
        ("data", *_ENV_SETTINGS),
    ),
}
_REWARD_PANELS = {
    "reward": Panel("reward", "The mean training reward of a sampled reply.", 1, _REWARD_SETTINGS),
    "validation/greedy_reward": Panel(
        "validation reward",
        "The mean training reward of a greedy reply.",
        1,
        (*_REWARD_SETTINGS, "data", "partner"),
    ),
}
_POLICY_PANELS = {
    "kl": Panel(
        "KL", "The KL divergence of the policy from the reference model, in nats per reply.", 0, ("policy",)
    ),
    "entropy": Panel(
        "entropy", "The policy's entropy, in nats per reply. Near 0, it stops exploring.", 0, ("policy",)
    ),
}
_CHAT_PANELS = {
    "validation/turns": Panel(
        "validation turns",
        "The number of greedy turns before the first dull or repeated turn.",
        1,
        ("data", *_ENV_SETTINGS),
    ),
    "validation/distinct_2": Panel(
        "validation distinct-2",
        "Distinct bigrams in the first replies, per word.",
        1,
        _VALIDATION_SETTINGS,
    ),
    "validation/commonest_share": Panel(
        "validation most common reply",
        f"Its fraction of all greedy turns. A value above {COLLAPSE_THRESHOLD:g} indicates mode collapse.",
        -1,
        (*_VALIDATION_SETTINGS, *_ENV_SETTINGS),
    ),
}


def build_learning_curves(recipes: Sequence[Recipe]) -> list[Curve]:
    """Return a plot for each panel and each set of comparable runs. Each run is a line in its recipe's color."""
    logged_keys = dict.fromkeys(key for recipe in recipes for entry in recipe.entries for key in entry.series)
    component_names = [
        key.removeprefix(COMPONENT_PREFIX) for key in logged_keys if key.startswith(COMPONENT_PREFIX)
    ]
    # Two user-defined rewards may have components with the same name and different code.
    component_panels = {
        COMPONENT_PREFIX + name: Panel(name, "", 0, () if name in REWARD_DESCRIPTIONS else _REWARD_SETTINGS)
        for name in component_names
    }
    panels = _TASK_PANELS | _REWARD_PANELS | component_panels | _POLICY_PANELS | _CHAT_PANELS
    return [curve for key, panel in panels.items() for curve in _build_panel_curves(key, panel, recipes)]


def _build_panel_curves(key: str, panel: Panel, recipes: Sequence[Recipe]) -> Iterator[Curve]:
    setting_names = ("model", "task", *panel.depends_on)
    recipe_groups: dict[tuple[str, ...], list[Recipe]] = {}
    for recipe in recipes:
        if entries := [entry for entry in recipe.entries if _should_plot(entry, key)]:
            recipe_groups.setdefault(_get_setting_values(entries[0], setting_names), []).append(
                recipe._replace(entries=entries)
            )
    differing_names = [
        name for name, *values in zip(setting_names, *recipe_groups, strict=True) if len(set(values)) > 1
    ]
    # Different reward names imply different code, so the code fingerprint is then omitted.
    displayed_names = [
        name for name in differing_names if name != "reward_code" or "reward" not in differing_names
    ]
    for values, group_recipes in recipe_groups.items():
        conditions_text = "; ".join(
            f"{name.replace('_', ' ')}: {values[setting_names.index(name)]}" for name in displayed_names
        )
        lines = [(recipe.color, entry.series[key]) for recipe in group_recipes for entry in recipe.entries]
        yield Curve(
            _resolve_component_panel(key, panel, group_recipes),
            conditions_text,
            group_recipes,
            render_plot(lines),
        )


def _should_plot(entry: RunEntry, key: str) -> bool:
    """Return whether to plot `key` for `entry`.

    A task with an outcome omits the chit-chat panels, because constant replies and short dialogues may be optimal.
    """
    omitted_keys = (
        (*_CHAT_PANELS, f"{COMPONENT_PREFIX}outcome") if "validation/outcome" in entry.series else ()
    )
    return key in entry.series and key not in omitted_keys


def _get_setting_values(entry: RunEntry, names: Sequence[str]) -> tuple[str, ...]:
    fingerprints = entry.run.fingerprints
    values = asdict(entry.settings) | {
        "task": entry.task,
        "model": fingerprints.get("model"),
        "data": fingerprints.get("data"),
        "reward_code": fingerprints.get("reward"),
    }
    return tuple(str(values.get(name) or "none") for name in names)


def _resolve_component_panel(key: str, panel: Panel, recipes: Sequence[Recipe]) -> Panel:
    """Return `panel`, with the description and direction from the rewards of `recipes` if `key` is a component."""
    if not key.startswith(COMPONENT_PREFIX):
        return panel
    metrics = [
        recipe.entries[0].components.get(panel.title, describe_component(panel.title)) for recipe in recipes
    ]
    has_common_direction = len({metric.direction for metric in metrics}) == 1
    return panel._replace(
        description=metrics[0].description, direction=metrics[0].direction * has_common_direction
    )
