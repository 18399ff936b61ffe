"""Parsing, merging and range validation of settings, which are frozen dataclasses."""

import dataclasses
import functools
import math
import tomllib
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from ndg_rl.errors import InputError, MissingPathError, make_unknown_name_error

BUDGET_SETTINGS = ("minutes", "steps", "updates", "replies")
"""The settings that limit a job's length. They may change on resuming, since no training step depends on them."""


class Settings:
    """Base class of settings dataclasses. Parsing rejects an unknown key, so a typo cannot select a default."""

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    def __post_init__(self) -> None:
        """Check the range of each field that `bounded_field` declares."""
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            if field.metadata:
                self.require_range(field.name, **field.metadata)

    def require_range(
        self, *names: str, low: float = -math.inf, high: float = math.inf, exclude_low: bool = False
    ) -> None:
        """Raise unless each field in `names` is None or finite and in [`low`, `high`].

        With `exclude_low`, the interval is (`low`, `high`].
        """
        for name in names:
            if (value := getattr(self, name)) is not None:
                require_range(name, value, low, high, exclude_low)


def bounded_field(
    default: float | None, low: float = -math.inf, high: float = math.inf, exclude_low: bool = False
) -> Any:
    """Return a field of a `Settings` dataclass. Its value must pass `Settings.require_range` with these bounds."""
    return dataclasses.field(default=default, metadata={"low": low, "high": high, "exclude_low": exclude_low})


def require_range(
    name: str, value: float, low: float, high: float = math.inf, exclude_low: bool = False
) -> None:
    if not (math.isfinite(value) and low <= value <= high) or (exclude_low and value == low):
        bound_descriptions = [f"{'above' if exclude_low else 'at least'} {low}"] * (low > -math.inf)
        bound_descriptions += [f"at most {high}"] * (high < math.inf)
        raise InputError(f"{name} must be {' and '.join(bound_descriptions) or 'finite'}, not {value}.")


@functools.lru_cache
def _build_type_adapter(settings_type: Any) -> Any:
    import pydantic

    return pydantic.TypeAdapter(settings_type)


def parse_settings[T](settings_type: type[T], fields: object, source: object) -> T:
    """Validate `fields` and convert them to `settings_type`. An error message starts with `source`."""
    import pydantic

    try:
        return _build_type_adapter(settings_type).validate_python(fields)  # type: ignore[arg-type]
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        field_path = ".".join(map(str, first_error["loc"]))
        is_unknown_key = first_error["type"] == "unexpected_keyword_argument"
        reason = "no such setting" if is_unknown_key else first_error["msg"]
        raise InputError(f"{source}: {field_path + ': ' if field_path else ''}{reason}") from error


def parse_options[T](options_type: type[T], options: Mapping[str, Any], plugin_name: str) -> T:
    """Validate the `options` of a plugin and convert them to its dataclass, `options_type`."""
    field_names = [field.name for field in dataclasses.fields(options_type)]  # type: ignore[arg-type]
    for name in options.keys() - set(field_names):
        raise make_unknown_name_error(f"option of {plugin_name}:", name, field_names)
    return parse_settings(options_type, dict(options), f"The options of {plugin_name}")


def read_toml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise MissingPathError(f"There is no settings file at {path}.")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8, which TOML requires. Save it as UTF-8. ({error})") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error


def list_differences(
    stored_values: Mapping[str, Any], requested_values: Mapping[str, Any], prefix: str = ""
) -> list[str]:
    """Return one line for each key whose value differs between two nested mappings. Lines start with `prefix`."""
    lines = []
    for key in {**stored_values, **requested_values}:
        old_value, new_value = stored_values.get(key), requested_values.get(key)
        if isinstance(old_value, Mapping) and isinstance(new_value, Mapping):
            lines += list_differences(old_value, new_value, f"{prefix}{key}.")
        elif old_value != new_value:
            lines.append(f"{prefix}{key}: was {old_value!r}, now {new_value!r}")
    return lines


def merge_overrides(stored_settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `stored_settings` updated with `overrides`. A budget in `overrides` clears all stored budgets."""
    new_budget = {
        name: value for name, value in overrides.items() if name in BUDGET_SETTINGS and value is not None
    }
    cleared_budget = {name: None for name in BUDGET_SETTINGS if new_budget and name in stored_settings}
    return {**stored_settings, **cleared_budget, **overrides}


def select_fields(settings: Any, names: Container[str]) -> dict[str, Any]:
    """Return the fields of the dataclass `settings` whose names are in `names`."""
    return {name: value for name, value in dataclasses.asdict(settings).items() if name in names}
