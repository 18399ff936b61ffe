"""Exceptions that a user can cause. The command line prints them without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class InputError(ValueError):
    """An invalid file, name, setting or value that the user can correct."""


class MissingPathError(InputError, FileNotFoundError):
    """A required file or directory does not exist."""


class PluginError(InputError):
    """A user-defined reward, partner or agent raised an exception or returned an invalid value."""


class EndpointError(InputError):
    """A request to a chat endpoint failed, after any retries."""


class MissingExtraError(InputError, ImportError):
    """An optional dependency is not installed."""


def make_unknown_name_error(kind: str, name: object, known_names: Iterable[str]) -> InputError:
    """Return the error for a `name` that is not in `known_names`.

    The message suggests the closest matches, and lists all of `known_names` if there are at most 16.
    """
    sorted_names = sorted(known_names)
    names_by_lowercase = {known_name.lower(): known_name for known_name in sorted_names}
    is_long_list = len(sorted_names) > 16
    close_matches = difflib.get_close_matches(
        str(name).lower(), names_by_lowercase, n=3, cutoff=0 if is_long_list else 0.6
    )
    message = f"Unknown {kind} {name!r}."
    if close_matches:
        message += f" Did you mean {' or '.join(repr(names_by_lowercase[match]) for match in close_matches)}?"
    if sorted_names and not is_long_list:
        message += f" Choose from: {', '.join(sorted_names)}."
    return InputError(message)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import the optional `module`. If it is missing, raise an error with the command that installs `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"Importing {module} requires the '{extra}' extra ({error}). "
            f"In a clone of ndg_rl, run: pip install '.[{extra}]'"
        ) from error
