"""Immutable scenarios and states. Forked dialogues share those objects, so a mutation would leak between them."""

import copy
import math
from typing import Any, NoReturn

from ndg_rl.errors import InputError


def _reject_mutation(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise TypeError(
        "code that changes its scenario or state is not allowed, because forked dialogues share them. "
        "Build a new value, as in `state | {key: value}`, or modify a `copy.deepcopy`"
    )


class FrozenList(list[Any]):
    """A read-only list. Copies, slices and concatenations are plain lists."""

    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _reject_mutation
    append = clear = extend = insert = pop = remove = reverse = sort = _reject_mutation

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenList, (list(self),)

    def __copy__(self) -> list[Any]:
        return list(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> list[Any]:
        return [copy.deepcopy(item, memo) for item in self]


class FrozenDict(dict[str, Any]):
    """A read-only dict. Copies and unions are plain dicts."""

    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = _reject_mutation
    clear = pop = popitem = setdefault = update = _reject_mutation

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)

    def __copy__(self) -> dict[str, Any]:
        return dict(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return {key: copy.deepcopy(value, memo) for key, value in self.items()}


def freeze_scenario(value: Any) -> Any:
    """Return a read-only copy of the JSON `value`. NumPy arrays and scalars become lists and Python scalars.

    Raises `InputError` for a value that a JSON round trip would change, so that a saved scenario behaves identically.
    """
    if value is None or type(value) in (FrozenDict, FrozenList, str, int, bool):
        return value
    if isinstance(value, list):
        return FrozenList(map(freeze_scenario, value))
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise InputError(f"the key {key!r:.40} is not a string. Use string keys, or a list")
        return FrozenDict({str.__str__(key): freeze_scenario(item) for key, item in value.items()})
    if isinstance(value, tuple):
        raise InputError(f"the tuple {value!r:.40} would be read back as a list. Use a list")
    if hasattr(value, "tolist"):
        return freeze_scenario(value.tolist())
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    raise InputError(
        f"{value!r:.40} has no JSON representation; expected a dict, list, string, finite number, bool or None"
    )
