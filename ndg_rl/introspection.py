"""Inspection of users' functions and classes, without calling them."""

import ast
import contextlib
import dis
import functools
import inspect
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_LIBRARY_DIRECTORIES = (
    *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parent),
)
_CACHED_FUNCTION_TYPE = type(functools.cache(len))


def is_user_code(definition: type | types.FunctionType) -> bool:
    """Return whether `definition` is outside ndg_rl, the standard library and the installed packages."""
    file = getattr(sys.modules.get(definition.__module__), "__file__", None)
    if file is None:
        return definition.__module__ not in sys.stdlib_module_names
    return not any(map(Path(file).is_relative_to, _LIBRARY_DIRECTORIES))


def unwrap_function(value: Any) -> Any:
    """Return the function inside a static or class method, a property or a cache. Other values are returned as is."""
    if isinstance(value, staticmethod | classmethod) or type(value) is _CACHED_FUNCTION_TYPE:
        return unwrap_function(value.__wrapped__)
    if isinstance(value, property):
        return unwrap_function(value.fget)
    if isinstance(value, functools.cached_property):
        return unwrap_function(value.func)
    return value


def walk_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield `code` and the code of every function that is nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from walk_code(constant)


def get_function_variables(function: types.FunctionType) -> dict[str, object]:
    """Return the closure of `function` and the global variables that it reads."""
    global_names = {
        instruction.argval
        for code in walk_code(function.__code__)
        for instruction in dis.get_instructions(code)
        if instruction.opname == "LOAD_GLOBAL"
    }
    variables = {
        name: function.__globals__[name] for name in sorted(global_names & function.__globals__.keys())
    }
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable is not assigned yet.
            variables[name] = cell.cell_contents
    return variables


def get_lambda_source(function: types.FunctionType) -> str:
    """Return the lambda expression of `function`, or "" if its source is unavailable.

    `inspect.getsource` returns whole lines, which may hold the other arguments of a call.
    """
    try:
        tree = ast.parse("".join(inspect.findsource(function)[0]))
    except OSError, SyntaxError:
        return ""
    code = function.__code__
    position = max((line or 0, column or 0) for line, _, column, _ in code.co_positions())
    for node in ast.walk(tree):
        if not (isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno):
            continue
        if (node.lineno, node.col_offset) <= position < (node.end_lineno or 0, node.end_col_offset or 0):
            return ast.unparse(node)
    return ""
