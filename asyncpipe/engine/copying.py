"""Copies of items, for a stage that hands the same ones out again."""

import copy
import sys
from typing import Any

import numpy as np

_IMMUTABLE = frozenset({str, bytes, int, float, bool, complex, range, type(None)})


def private_copy(value: Any) -> Any:
    """Like `copy.deepcopy`, but faster, and of a tensor's view it copies only the view."""
    return value if type(value) in _IMMUTABLE else _copied(value, {})


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if id(value) in memo:
        return memo[id(value)]
    result: Any
    if kind is dict:
        result = memo[id(value)] = value.copy()
        _copy_values(result, memo)
    elif kind is list:
        result = memo[id(value)] = value.copy()
        if not _IMMUTABLE.issuperset(map(type, value)):
            result[:] = [_copied(each, memo) for each in value]
    elif kind is tuple:
        result = tuple([_copied(each, memo) for each in value])
    elif kind is np.ndarray and not value.dtype.hasobject:
        result = value.copy(order="K")
    elif issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        result = value.clone()
    else:
        result = _copied_object(value, memo)
    memo[id(value)] = result
    return result


def _copied_object(value: Any, memo: dict[int, Any]) -> Any:
    # Attributes and members are copied first, so that `deepcopy` finds them in the memo.
    shallow = memo[id(value)] = _shallow_copy(value)
    if shallow is not value:
        _copy_values(vars(shallow), memo)
        return shallow
    if isinstance(value, (dict, list, tuple)):
        for member in value.values() if isinstance(value, dict) else value:
            _copied(member, memo)
    del memo[id(value)]
    try:
        return copy.deepcopy(value, memo)
    except Exception:
        return value  # A handle, such as a lock or an open file.


def _shallow_copy(value: Any) -> Any:
    """A shallow copy if its `__dict__` is all its state, and otherwise the object itself."""
    kind: Any = type(value)
    if (
        hasattr(kind, "__deepcopy__")
        or isinstance(value, (dict, list, tuple, set, type))
        or not getattr(value, "__dict__", None)
        or getattr(kind, "__slots__", None)
        or (kind.__reduce_ex__, kind.__reduce__) != (object.__reduce_ex__, object.__reduce__)
        or kind.__getstate__ is not object.__getstate__
    ):
        return value
    try:
        return copy.copy(value)
    except Exception:
        return value


def _copy_values(mapping: dict[Any, Any], memo: dict[int, Any]) -> None:
    for key, member in mapping.items():
        if type(member) not in _IMMUTABLE:
            mapping[key] = _copied(member, memo)
