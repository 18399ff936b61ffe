"""Fingerprints of the parts of a run's inputs: a plugin object's parameters, a partner's weights, a model's options.

Each is keyed by a path, such as `task.price` or `partner.decoder`, so that a resume error can name the changed part.
"""

import dataclasses
import enum
import functools
import numbers
import re
import types
from collections.abc import Iterator, Mapping, Set
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from ndg_rl.decoding.protocol import ReplyGenerator
from ndg_rl.introspection import get_function_variables, get_lambda_source, is_user_code, unwrap_function
from ndg_rl.models.model import Model
from ndg_rl.plugins import compute_code_fingerprint, is_file_plugin
from ndg_rl.rewards.contract import CompositeReward, Reward
from ndg_rl.rewards.learned import LearnedReward
from ndg_rl.storage import compute_fingerprint
from ndg_rl.tasks.contract import Task

_MAX_DEPTH = 12

_VisitedObjects = dict[int, object]
"""The visited objects by id. The references prevent the id of a temporary from being reused."""


def fingerprint_inputs(inputs: Mapping[str, object]) -> dict[str, str]:
    """Return a fingerprint for each part of each value in `inputs`, keyed by its dotted path."""
    # The keys of a weighted mapping of rewards are the rewards.
    root_objects = {
        f"{name}.{index}" if isinstance(value, Mapping) else name: root
        for name, value in inputs.items()
        for index, root in enumerate(value if isinstance(value, Mapping) else [value])
    }
    return {
        path: digest
        for name, root in root_objects.items()
        for path, digest in _iterate_fingerprints(name, root, {}, 0)
    }


def _iterate_fingerprints(
    path: str, value: object, visited_objects: _VisitedObjects, depth: int
) -> Iterator[tuple[str, str]]:
    value = unwrap_function(value)
    if depth > _MAX_DEPTH or id(value) in visited_objects:
        return
    members = _get_members(value, is_root=depth == 0)
    if members is not None or isinstance(value, list | dict):
        visited_objects[id(value)] = value
    if members is None:
        yield path, _fingerprint_value(value, visited_objects, depth)
        return
    for name, member in members.items():
        yield from _iterate_fingerprints(f"{path}.{name}", member, visited_objects, depth + 1)


def _get_members(value: Any, is_root: bool) -> Mapping[Any, object] | None:
    """Return the named parts that determine how `value` behaves, or None if it is hashed as a single value."""
    match value:
        case Model():
            options = {"dull_replies": value.dull_replies, "mmi": repr(value.description.mmi)}
            return {"weights": value.fingerprint, "task_weights": value.task_weights, **options}
        case ReplyGenerator() if (parts := value.get_fingerprint_parts()) is not None:
            return parts
        case LearnedReward():
            return {"files": value.fingerprint}
        case CompositeReward():
            return dict(enumerate(value.children))
        case functools.partial() | functools.partialmethod():
            # Resuming ignores a path that only one side has, so the names of the keywords are an input too.
            return {"function": value.func, "args": (value.args, sorted(value.keywords)), **value.keywords}
        case types.MethodType():
            return {"function": value.__func__, "self": value.__self__}
        case _ if is_file_plugin(value):
            return {"code": compute_code_fingerprint(value)}
        case types.FunctionType() if is_root or is_user_code(value):
            is_lambda = value.__code__.co_name == "<lambda>"
            return {
                "code": get_lambda_source(value) if is_lambda else compute_code_fingerprint(value),
                **get_function_variables(value),
                "defaults": (value.__defaults__, value.__kwdefaults__),
            }
        case type() if is_root or is_user_code(value):
            return _get_class_attributes(value)
        case type() | types.FunctionType() | enum.Enum() | Mapping() | Set() | list() | tuple() | str():
            return None
        case torch.nn.Module():
            options = {name: item for name, item in vars(value).items() if not name.startswith("_")}
            return {**options, "weights": value.state_dict()}
    is_record = isinstance(value, Task | Reward | types.SimpleNamespace) or dataclasses.is_dataclass(value)
    if not (is_root or is_record or is_user_code(type(value))):
        return None
    slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    return {**_get_class_attributes(type(value)), **slots, **getattr(value, "__dict__", {})}


def _get_class_attributes(cls: type) -> dict[str, object]:
    return {
        name: attribute
        for base in reversed(cls.__mro__)
        if is_user_code(base)
        for name, attribute in vars(base).items()
        if not name.startswith("__") or name == "__call__"
    }


def _fingerprint_value(value: Any, visited_objects: _VisitedObjects, depth: int) -> str:
    """Return a hash of `value` that is equal in every process. An unsupported type is hashed by its name only."""

    def fingerprint_item(item: object) -> str:
        if item is None or isinstance(item, str | int | float):
            return repr(item)
        # A set's order differs between processes, so one item must not affect how another is traversed.
        item_visited_objects = dict(visited_objects) if isinstance(value, Set) else visited_objects
        return repr(sorted(_iterate_fingerprints("", item, item_visited_objects, depth + 1)))

    match value:
        case None | numbers.Number() | str() | bytes() | PurePath() | enum.Enum() | range() | np.generic():
            return compute_fingerprint(ascii(value))
        case re.Pattern():
            return compute_fingerprint(ascii((value.pattern, value.flags)))
        case torch.Tensor() if value.layout == torch.strided and not value.is_meta:
            return compute_fingerprint(value.detach().float().cpu().numpy().tobytes())
        case np.ndarray() if not value.dtype.hasobject:
            return compute_fingerprint(value.tobytes())
        case Mapping():
            return compute_fingerprint("mapping", ascii(sorted(map(fingerprint_item, value.items()))))
        case Set():
            return compute_fingerprint("set", ascii(sorted(map(fingerprint_item, value))))
        case list() | tuple() | np.ndarray():
            return compute_fingerprint(ascii([*map(fingerprint_item, value)]))
        case type() | types.FunctionType() | types.BuiltinFunctionType():
            return compute_fingerprint(value.__qualname__)
    return compute_fingerprint(type(value).__qualname__)
