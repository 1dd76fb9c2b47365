"""Walks the containers of a batch, to its tensors."""

import array
import copy
from collections import UserString
from collections.abc import Callable, Iterator, Mapping, MutableMapping, MutableSequence, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch

from asyncpipe.adapters.torch import tensors
from asyncpipe.engine.sizes import attributes_of

_SCALARS = (int, float, complex, type(None), np.generic)
_PLAIN = (*_SCALARS, str, bytes, bytearray, memoryview, range, array.array, UserString)
_TORCH_DTYPES = frozenset(map(np.dtype, "?bBhilefd"))


def map_tensors(batch: Any, method: str, apply: Callable[[Any], Any]) -> Any:
    """A copy of `batch`, with `apply` called on each tensor and each object that has `method`."""

    def visit(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            if value.dtype.kind not in "biufc":
                return value
            native = value.dtype.newbyteorder("=")
            value = torch.from_numpy(np.require(value, native, requirements=["C", "W"]))
        if hasattr(value, method):
            return apply(value)
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, Mapping):
            return _mapping_like(value, {key: visit(member) for key, member in value.items()})
        if isinstance(value, Sequence):
            return _sequence_like(value, [visit(member) for member in value])
        if is_dataclass(value):
            record = copy.copy(value)
            for field in fields(value):
                object.__setattr__(record, field.name, visit(getattr(value, field.name)))
            return record
        if method == "to":
            raise TypeError(
                f"a {type(value).__name__} can't be moved to the device; give it a to() method, "
                "or take it out of the batch"
            )
        return value

    return visit(batch)


def with_tensors(batch: Any) -> Any:
    """With its numeric arrays as tensors, without a copy. It runs on the trainer's thread for each
    batch of columns, so a plain column takes the shortest way."""
    if type(batch) is np.ndarray and batch.dtype in _TORCH_DTYPES and batch.flags.carray:
        return torch.from_numpy(batch)
    if type(batch) is dict:
        return {name: with_tensors(column) for name, column in batch.items()}
    return map_tensors(batch, "pin_memory", lambda value: value)


def memory_of(batch: Any) -> list[torch.Tensor]:
    """Plain tensors over all that `batch` holds, a custom class's attributes included."""
    return [part for tensor in _tensors_in(batch, {}) for part in tensors.own_memory(tensor)]


def _mapping_like(mapping: Any, members: dict[Any, Any]) -> Any:
    try:
        if not isinstance(mapping, MutableMapping):
            return type(mapping)(members)
        result = copy.copy(mapping)
        result.update(members)
    except TypeError:
        return members
    return result


def _sequence_like(sequence: Any, members: list[Any]) -> Any:
    kind = type(sequence)
    if kind is list:
        return members
    if isinstance(sequence, tuple) and hasattr(sequence, "_fields"):
        return kind(*members)
    try:
        if not isinstance(sequence, MutableSequence):
            return kind(members)
        result = copy.copy(sequence)  # It may have attributes, or take other arguments.
        for index, member in enumerate(members):
            result[index] = member
    except TypeError:
        return members
    return result


def _tensors_in(value: Any, seen: dict[int, Any]) -> Iterator[torch.Tensor]:
    if isinstance(value, (*_PLAIN, type)) or id(value) in seen:
        return
    seen[id(value)] = value  # Held, or a later object could get its id.
    members = attributes_of(value)
    if isinstance(value, torch.Tensor):
        yield value
        members += tensors.inner_tensors(value)
    elif isinstance(value, Mapping):
        members += value.values()
    elif isinstance(value, (Sequence, set, frozenset)):
        members += value
    for member in members:
        yield from _tensors_in(member, seen)
