"""Estimates the memory that an item holds, in time that does not grow with the item."""

import sys
from collections.abc import Collection, Mapping
from itertools import islice
from types import MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

_OVERHEAD = 32
_MAX_DEPTH = 8
# A record's fields differ, so each is measured, up to this many. A long list is only sampled.
_MAX_FIELDS = 64
_SHORT_LIST = 8
_LIST_SAMPLES = 64  # Nested lists divide this budget among them.
_SCALARS = frozenset({int, float, bool, type(None)})
_STRINGS = frozenset({bytes, str, bytearray})


def estimate_size(value: Any) -> int:
    kind = type(value)
    if kind in _SCALARS:
        return _OVERHEAD
    if kind in _STRINGS:
        return _OVERHEAD + len(value)
    return (kind is dict and _flat(value)) or _weigh(value, _MAX_DEPTH, _LIST_SAMPLES, set())


def _flat(record: dict[Any, Any]) -> int:
    """The fast path, for a dict of strings, numbers and arrays of numbers. 0 for any other."""
    if len(record) > _MAX_FIELDS:
        return 0
    total = _OVERHEAD * (1 + len(record))
    for member in record.values():
        if (kind := type(member)) in _STRINGS:
            total += len(member)
        elif kind is np.ndarray and not member.dtype.hasobject:
            total += member.nbytes
        elif kind not in _SCALARS:
            return 0
    return total


def _weigh(value: Any, depth: int, samples: int, seen: set[int]) -> int:
    kind = type(value)
    if kind in _STRINGS:
        return _OVERHEAD + len(value)
    if kind in _SCALARS or not depth or id(value) in seen:
        return _OVERHEAD
    seen.add(id(value))
    if kind is dict and (size := _flat(value)):
        return size
    members: Collection[Any]
    if kind is np.ndarray and value.dtype == object:  # Its `nbytes` counts only pointers.
        members = value.flat[:: -(-value.size // samples) or 1].tolist()
        size, count, samples = _OVERHEAD + int(value.nbytes), int(value.size), 2
    elif kind is list or kind is tuple:
        if len(value) > _SHORT_LIST and type(value[0]) is type(value[1]) is type(value[-1]) is int:
            return _OVERHEAD * len(value)
        size, members = _OVERHEAD, value
        if len(value) > _SHORT_LIST:
            members = value[:: -(-len(value) // samples)]
        count, samples = len(value), max(2, samples // max(1, len(members)))
    else:
        try:
            size, members = (_OVERHEAD, value.values()) if kind is dict else _look_into(value)
            count = len(members)
            if count > _MAX_FIELDS:
                members = list(islice(members, _MAX_FIELDS))
        except Exception:
            return _OVERHEAD  # An estimate is no reason to fail, whatever a property raises.
    total = 0
    for member in members:
        total += _weigh(member, depth - 1, samples, seen)
    return size + total * count // max(1, len(members))


def _look_into(value: Any) -> tuple[int, Collection[Any]]:
    """An object's own size, and the objects that it holds."""
    if isinstance(size := getattr(value, "nbytes", None), int):
        return _OVERHEAD + size, ()
    if hasattr(value, "getbands"):  # Pillow keeps its pixels out of Python's sight.
        return int(value.width * value.height * len(value.getbands())), ()
    if isinstance(value, (type, ModuleType)):
        return _OVERHEAD, ()
    if isinstance(value, (Mapping, list, tuple, set, frozenset)):
        return _OVERHEAD, value.values() if isinstance(value, Mapping) else value
    return sys.getsizeof(value), attributes_of(value)


def attributes_of(value: Any) -> list[Any]:
    members = list(getattr(value, "__dict__", {}).values())
    for kind in type(value).__mro__:
        if "__slots__" in vars(kind):
            slots = (name for name, v in vars(kind).items() if type(v) is MemberDescriptorType)
            members += (getattr(value, name, None) for name in slots)
    return members
