"""The syntax of partner pools: a list, a mapping to weights, or a formula such as `"0.7 * a + 0.3 * b"`."""

import math
import numbers
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ndg_rl.errors import InputError
from ndg_rl.plugins import get_plugin_name

TERM_SEPARATOR = " + "
_WEIGHTED_TERM_PATTERN = re.compile(r"(-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*\*\s*(.*)", re.DOTALL)

PoolSource = Sequence[Any] | Mapping[Any, float]


class PoolMember(NamedTuple):
    name: str
    """The name in `info["partner"]` and in transcripts."""
    source: Any
    """Any single partner: a name, a path, an agent or a function."""
    weight: float = 1.0
    """The relative probability of this member."""


def parse_pool(source: object) -> list[PoolMember] | None:
    """Return the members of the pool `source`, or None if it is a single partner. Nested pools are flattened."""
    if isinstance(source, str):
        members = _parse_formula(source)
    elif isinstance(source, Mapping):
        members = [member for item, weight in source.items() for member in _parse_item(item, weight)]
    elif isinstance(source, list | tuple):
        members = [member for item in source for member in _parse_item(item, 1.0)]
    else:
        members = None
    if members is None:
        return None
    for member in members:
        _validate_weight(member.name, member.weight)
    if not 0 < sum(member.weight for member in members) < math.inf:
        raise InputError(
            f"The weights of a partner pool must have a positive, finite sum; got {source!r:.120}."
        )
    return members


def _parse_formula(formula: str) -> list[PoolMember] | None:
    is_single_name = TERM_SEPARATOR not in formula and not _WEIGHTED_TERM_PATTERN.fullmatch(formula)
    # A run stores "<...>" in place of a partner that was passed as an object.
    if is_single_name or formula.startswith("<") or _is_existing_path(formula):
        return None
    members = []
    for term in map(str.strip, formula.split(TERM_SEPARATOR)):
        match = _WEIGHTED_TERM_PATTERN.fullmatch(term)
        name, weight = (match[2], float(match[1])) if match else (term, 1.0)
        if not name:
            raise InputError(
                f"The partner pool {formula!r:.120} has a term without a name; expected a formula such as "
                "'0.7 * greedy + 0.3 * sample'."
            )
        members.append(PoolMember(name, name, weight))
    return members


def _is_existing_path(source: str) -> bool:
    """Return whether `source` is a path, with any `:name` or `@method`. A path may contain operator characters."""
    candidates = (source, *(source.rpartition(separator)[0] for separator in ":@"))
    return any(map(os.path.exists, candidates))


def _parse_item(item: Any, weight: Any) -> list[PoolMember]:
    if isinstance(item, PoolMember):
        return [item]
    name = os.fspath(item) if isinstance(item, str | os.PathLike) else get_plugin_name(item)
    _validate_weight(name, weight)
    if (nested_members := parse_pool(item)) is None:
        return [PoolMember(name, name if isinstance(item, os.PathLike) else item, float(weight))]
    return _scale_weights(nested_members, weight)


def _validate_weight(name: str, weight: Any) -> None:
    if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
        raise InputError(
            f"The weight of the partner '{name}' must be a finite number of at least 0; got {weight!r:.80}."
        )


def _scale_weights(members: Sequence[PoolMember], total_weight: float) -> list[PoolMember]:
    weight_sum = sum(member.weight for member in members)
    return [member._replace(weight=total_weight * member.weight / weight_sum) for member in members]


def format_pool(members: Sequence[PoolMember]) -> str:
    """Return the formula of `members`. `parse_pool` inverts it if each member's name is its source."""
    for member in members:
        if TERM_SEPARATOR in member.name:
            raise InputError(
                f"The pool member {member.name!r} contains {TERM_SEPARATOR!r}, which separates members. Rename it."
            )
    return TERM_SEPARATOR.join(
        member.name if member.weight == 1 and len(members) > 1 else f"{member.weight!r} * {member.name}"
        for member in members
    )


def to_partner_setting(source: Any) -> Any:
    """Return the formula of `source` if it is a pool of names and paths, and otherwise `source` itself."""
    members = parse_pool(source)
    return (
        format_pool(members)
        if members and all(member.source == member.name for member in members)
        else source
    )


def list_partner_sources(source: Any) -> list[Any]:
    """Return the source of each member of the pool `source`, or `[source]` if it is not a pool."""
    members = parse_pool(source)
    return [source] if members is None else [member.source for member in members]


def map_partner_names(source: str, convert_name: Callable[[str], str]) -> str:
    """Apply `convert_name` to `source`, or to each member if it is the formula of a pool."""
    if (members := parse_pool(source)) is None:
        return convert_name(source)
    return format_pool([member._replace(name=convert_name(member.name)) for member in members])


def expand_member(members: Sequence[PoolMember], name: str, sources: Mapping[str, Any]) -> list[PoolMember]:
    """Replace the member `name` with one member for each of `sources`. They share its weight equally."""
    replacements = [PoolMember(*item) for item in sources.items()]
    return [
        new_member
        for member in members
        for new_member in (_scale_weights(replacements, member.weight) if member.name == name else [member])
    ]
