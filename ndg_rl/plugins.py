"""Lookup, loading and error reporting for user-defined rewards, algorithms and tasks."""

import contextlib
import functools
import importlib.util
import inspect
import os
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from ndg_rl.endpoint import ENDPOINT_PREFIX
from ndg_rl.errors import EndpointError, InputError, MissingPathError, PluginError, make_unknown_name_error
from ndg_rl.storage import compute_fingerprint

_MODULE_PREFIX = "ndg_rl_plugin_"


def is_file_plugin(plugin: object) -> bool:
    """Return whether `plugin` is defined in a file that `load_object` executed."""
    return str(getattr(plugin, "__module__", "")).startswith(_MODULE_PREFIX)


def is_file_spec(spec: str) -> bool:
    """Return whether `spec` has the form `file.py:name` or `file.py`."""
    return spec.endswith(".py") or spec.rpartition(":")[0].endswith(".py")


def strip_directories(source: str) -> str:
    """Return `source` with each absolute path of a plugin file or a language model reduced to its base name."""
    file_path, _, object_name = source.rpartition(":")
    if Path(file_path).is_absolute() and os.path.isfile(file_path):  # noqa: PTH113  Must not raise on a long formula.
        return f"{Path(file_path).name}:{object_name}"
    root_pattern = r"(?:[A-Za-z]:)?[/\\]"
    return re.sub(
        rf"(?<![^\s+*]){root_pattern}[^+*:]*?(?=[^/\\:]*\.py:)|(?<=hf:){root_pattern}.*[/\\](?=.)", "", source
    )


def load_object(spec: str) -> object:
    """Execute the file of `spec`, which has the form `file.py:name`, and return the value of that name."""
    if spec.endswith(".py"):
        raise InputError(f"The plugin spec {spec} has no object name; expected {spec}:NAME.")
    file_name, _, object_name = spec.rpartition(":")
    path = Path(file_name).expanduser().resolve()
    if not path.is_file():
        raise MissingPathError(f"There is no plugin file at {file_name}.")
    # An edited file gets a new module name, so a notebook never runs a stale module.
    module_name = f"{_MODULE_PREFIX}{compute_fingerprint(str(path), path)}"
    if module_name not in sys.modules:
        module_spec = importlib.util.spec_from_file_location(module_name, path)
        assert module_spec is not None
        module = sys.modules[module_name] = importlib.util.module_from_spec(module_spec)
        try:
            with wrap_plugin_errors(f"The plugin file {file_name}"):
                exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except BaseException:
            del sys.modules[module_name]
            raise
    module_namespace = vars(sys.modules[module_name])
    if object_name not in module_namespace:
        callable_names = [key for key, member in module_namespace.items() if callable(member)]
        raise make_unknown_name_error(f"name in {file_name}:", object_name, callable_names)
    return module_namespace[object_name]


@functools.cache
def _load_entry_points(kind: str, *_search_path: str) -> dict[str, metadata.EntryPoint]:
    return {entry.name: entry for entry in metadata.entry_points(group=f"ndg_rl.{kind}s")}


def find_plugin(
    kind: str, name: str, builtin_plugins: Mapping[str, Any], decorated_plugins: Mapping[str, Any]
) -> Any:
    """Resolve `name` to a built-in, a decorated function, a `file.py:name` or an entry point of `ndg_rl.{kind}s`."""
    entry_points = _load_entry_points(kind, *sys.path)
    if name in builtin_plugins:
        if (
            name in decorated_plugins and not is_file_plugin(decorated_plugins[name])
        ) or name in entry_points:
            raise InputError(
                f"'{name}' names both a built-in {kind} and a user-defined one. "
                f"Rename the user-defined {kind}, or pass it as an object."
            )
        return builtin_plugins[name]
    if name in decorated_plugins:
        return decorated_plugins[name]
    if is_file_spec(name):
        return load_object(name)
    if name not in entry_points:
        raise make_unknown_name_error(kind, name, {*builtin_plugins, *decorated_plugins, *entry_points})
    with wrap_plugin_errors(f"The installed {kind} '{name}'"):
        return entry_points[name].load()


def references_user_code(source: str) -> bool:
    """Return whether the stored setting `source` refers to a plugin file, a Python object or a chat endpoint.

    Such a setting is loaded only if the user passes it again.
    """
    return ".py:" in source or ENDPOINT_PREFIX in source or source.startswith("<")


def compute_code_fingerprint(plugin: Any) -> str | None:
    """Return a hash of the file of `plugin`, or of its source if it is passed as an object. Built-ins have None."""
    definition = plugin if inspect.isroutine(plugin) or inspect.isclass(plugin) else type(plugin)
    # A function from `exec` in an empty namespace has no module.
    if (definition.__module__ or "").startswith("ndg_rl."):
        return None
    if is_file_plugin(definition):
        return compute_fingerprint(Path(sys.modules[definition.__module__].__file__ or ""))
    try:
        return compute_fingerprint(inspect.getsource(definition))
    except OSError, TypeError:
        return compute_fingerprint(get_plugin_name(definition))


def get_plugin_name(plugin: object) -> str:
    return str(getattr(plugin, "__name__", type(plugin).__name__))


@contextlib.contextmanager
def wrap_plugin_errors(plugin_label: str) -> Iterator[None]:
    """Re-raise any exception from user code as a `PluginError` with `plugin_label`, the file and the line number."""
    try:
        yield
    except PluginError, EndpointError:
        raise
    except (Exception, SystemExit) as error:
        package_directory = str(Path(__file__).parent)
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if not frame.filename.startswith(package_directory)
        ]
        # A frame in the user's code is more informative than one in an intermediate library.
        frames.sort(key=lambda frame: "site-packages" in frame.filename)
        location = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
        raise PluginError(f"{plugin_label} raised {type(error).__name__}: {error}{location}") from error
