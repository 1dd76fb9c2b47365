"""Estimates the memory that an item holds."""

import sys
from collections.abc import Collection, Mapping
from dataclasses import fields, is_dataclass
from itertools import islice
from types import ModuleType
from typing import Any

_OVERHEAD = 32
_MAX_DEPTH = 8
_MAX_MEMBERS = 256
_SCALARS = frozenset({int, float, bool, type(None)})
_STRINGS = frozenset({bytes, str, bytearray})


def weigh(value: Any) -> int:
    return _OVERHEAD if type(value) in _SCALARS else _weigh(value, _MAX_DEPTH, set())


def _weigh(value: Any, depth: int, seen: set[int]) -> int:
    kind = type(value)
    if kind in _STRINGS:
        return _OVERHEAD + len(value)
    if kind in _SCALARS or not depth or id(value) in seen:
        return _OVERHEAD
    seen.add(id(value))
    if kind is dict:
        return _weigh_members(value.values(), depth, seen)
    if kind is list or kind is tuple:
        if len(value) > 8 and type(value[0]) is type(value[-1]) is type(value[1]) is int:
            return _OVERHEAD * len(value)  # Token ids: too many, and too alike, to visit.
        return _weigh_members(value, depth, seen)
    try:
        return _weigh_object(value, depth, seen)
    except Exception:
        return _OVERHEAD  # An estimate is no reason to fail, whatever a property raises.


def _weigh_object(value: Any, depth: int, seen: set[int]) -> int:
    if isinstance(size := getattr(value, "nbytes", None), int):
        return _OVERHEAD + size
    if hasattr(value, "getbands"):  # Pillow keeps its pixels out of Python's sight.
        return int(value.width * value.height * len(value.getbands()))
    members: Collection[Any] = ()
    if isinstance(value, Mapping):
        members = value.values()
    elif isinstance(value, (list, tuple, set, frozenset)):
        members = value
    elif isinstance(value, (type, ModuleType)):
        pass
    elif is_dataclass(value):
        members = [getattr(value, field.name) for field in fields(value)]
    elif hasattr(value, "__dict__"):
        members = vars(value).values()
    return sys.getsizeof(value) + _weigh_members(members, depth, seen)


def _weigh_members(members: Collection[Any], depth: int, seen: set[int]) -> int:
    count = len(members)
    total = 0
    for member in members if count <= _MAX_MEMBERS else islice(members, _MAX_MEMBERS):
        total += _weigh(member, depth - 1, seen)
    return _OVERHEAD + (total if count <= _MAX_MEMBERS else total * count // _MAX_MEMBERS)
