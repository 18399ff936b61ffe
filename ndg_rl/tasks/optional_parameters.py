"""Calls to a task's methods, which receive an optional argument, such as `state`, only if they declare it."""

import functools
import inspect
from annotationlib import Format
from collections.abc import Callable, Iterable
from typing import Any


def get_parameter_names(function: Callable[..., Any]) -> tuple[str, ...]:
    """Return the names of the parameters of `function`, without the `self` of a bound method."""
    # The cache holds plain functions only, so that it keeps no task instance alive.
    if inspect.ismethod(function):
        return get_parameter_names(function.__func__)[1:]
    return (_inspect_cached if inspect.isfunction(function) else _inspect_parameters)(function)


def _inspect_parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    try:
        return tuple(inspect.signature(function, annotation_format=Format.FORWARDREF).parameters)
    except TypeError, ValueError:
        return ()


_inspect_cached = functools.lru_cache(maxsize=256)(_inspect_parameters)


def map_rows(
    function: Callable[..., Any], *columns: Iterable[Any], **optional_columns: Iterable[Any]
) -> list[Any]:
    """Call `function` on each row of `columns`. A column of `optional_columns` is read only if it has that parameter.

    An optional parameter may be at any position: `columns` fill the other parameters in order.
    """
    parameter_names = get_parameter_names(function)
    if not (names := [name for name in optional_columns if name in parameter_names]):
        return [*map(function, *columns, strict=True)]
    # The parameters before the first optional one are passed by position, and the rest by keyword.
    positional_count = min(len(columns), *map(parameter_names.index, names))
    required_names = [name for name in parameter_names if name not in names]
    if len(required_names) < len(columns):
        raise TypeError(
            f"expected {len(columns)} parameters besides {', '.join(names)}; got {', '.join(parameter_names)}"
        )
    keywords = [*required_names[positional_count : len(columns)], *names]
    return [
        function(*row[:positional_count], **dict(zip(keywords, row[positional_count:], strict=True)))
        for row in zip(*columns, *(optional_columns[name] for name in names), strict=True)
    ]


def call_with_state(function: Callable[..., Any], *arguments: Any, state: Any = None) -> Any:
    """Call `function` with `arguments`, and with `state` if it has that parameter."""
    if "state" not in get_parameter_names(function):
        return function(*arguments)
    return map_rows(function, *([argument] for argument in arguments), state=[state])[0]
