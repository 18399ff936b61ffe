"""Static validation of a task class: detects members that would never be used."""

import difflib
import functools
import inspect
import re
from collections.abc import Iterable, Mapping
from types import FunctionType, ModuleType

from ndg_rl.decoding.settings import METHODS
from ndg_rl.errors import PluginError
from ndg_rl.introspection import get_function_variables, is_user_code, unwrap_function, walk_code
from ndg_rl.tasks.contract import Task

_CONTRACT_NAMES = frozenset(name for name in vars(Task) if not name.startswith("_"))
_MIN_SIMILARITY = 0.8
_RESERVED_PARTNER_NAMES = ("self", "scripted", "snapshots", "supervised", "default", "rl", *METHODS)


def overrides_any(task: Task, *methods: str) -> bool:
    """Return whether the class of `task` overrides any of `methods`."""
    return any(getattr(type(task), name) is not getattr(Task, name) for name in methods)


def validate_definition(task: Task) -> None:
    """Raise `PluginError` if `task` misspells a member of `Task`, or defines a method that would never be called."""
    task_name = task.name or type(task).__name__
    members = [member for base in type(task).__mro__ if base is not Task for member in vars(base).items()]
    member_names = {name for name, _ in members} | vars(task).keys()
    referenced_names = _find_referenced_names(member for _, member in members)
    for name in sorted(member_names - _CONTRACT_NAMES - referenced_names):
        if name.startswith("_"):
            continue
        for similar_name in difflib.get_close_matches(
            name, _CONTRACT_NAMES - member_names, 1, _MIN_SIMILARITY
        ):
            if callable(getattr(type(task), name, None)) == callable(getattr(Task, similar_name)):
                raise PluginError(
                    f"The task '{task_name}' defines `{name}`, which is never used. Did you mean `{similar_name}`? "
                    f"If not, rename it to `_{name}`."
                )
    for method in ("last_move", "last_moves", "measures", "step_reward"):
        if overrides_any(task, method) and not overrides_any(task, "outcome"):
            raise PluginError(
                f"The task '{task_name}' defines `{method}`, which is called only if it also defines `outcome`."
            )
    if overrides_any(task, "fill_turn") and not overrides_any(task, "call_tool"):
        raise PluginError(
            f"The task '{task_name}' defines `fill_turn`, which is called only if it also defines `call_tool`."
        )
    if not isinstance(task.max_calls, int) or task.max_calls < 1:
        raise PluginError(
            f"In the task '{task_name}', `max_calls` must be an integer of at least 1; got {task.max_calls!r:.80}."
        )
    if task.demonstrated_sides not in ((0,), (1,), (0, 1)):
        raise PluginError(
            f"In the task '{task_name}', `demonstrated_sides` must be (0,), (1,) or (0, 1); "
            f"got {task.demonstrated_sides!r:.80}."
        )
    _validate_scripted_partners(task_name, task.scripted_partners)


def _validate_scripted_partners(task_name: str, scripted_partners: object) -> None:
    if not isinstance(scripted_partners, Mapping) or not all(map(callable, scripted_partners.values())):
        raise PluginError(
            f"In the task '{task_name}', `scripted_partners` must map names to functions; "
            f"got {scripted_partners!r:.80}."
        )
    for name in scripted_partners:
        if not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name)) or name in _RESERVED_PARTNER_NAMES:
            raise PluginError(
                f"In the task '{task_name}', the scripted partner {name!r:.80} needs a name of letters, digits, "
                f"'_' and '-' other than {', '.join(_RESERVED_PARTNER_NAMES)}."
            )


def _find_referenced_names(members: Iterable[object]) -> set[str]:
    """Return the attribute and global names in the code of `members`, and of the user code that they refer to."""
    names, pending_values = set[str](), [*members]
    visited_values: dict[int, object] = {}
    while pending_values:
        value = unwrap_function(pending_values.pop())
        if id(value) in visited_values:
            continue
        visited_values[id(value)] = value
        match value:
            case functools.partial() | functools.partialmethod():
                pending_values.append(value.func)
            case type() if is_user_code(value) and not issubclass(value, Task):
                pending_values += [*vars(value).values(), *value.__bases__]
            case FunctionType():
                code_names = {name for code in walk_code(value.__code__) for name in code.co_names}
                names |= code_names
                pending_values.append(inspect.unwrap(value))
                for variable in get_function_variables(value).values() if is_user_code(value) else ():
                    if isinstance(variable, ModuleType):
                        pending_values += map(vars(variable).get, code_names)
                    else:
                        pending_values.append(variable)
    return names
