"""Walks a batch's containers, and keeps their types."""

import copy
import zlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch

from asyncpipe.engine.sizes import attributes_of

_PLAIN = (str, bytes, int, float, complex, type(None), np.generic)


def map_tensors(batch: Any, method: str, apply: Callable[[Any], Any]) -> Any:
    """A copy of `batch`, with `apply` called on each tensor and each object that has `method`."""

    def visit(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            if value.dtype.kind not in "biufc":
                return value
            value = torch.from_numpy(np.require(value, requirements=["C", "W"]))
        if hasattr(value, method):
            return apply(value)
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, Mapping):
            return _like(value, {key: visit(member) for key, member in value.items()})
        if isinstance(value, (list, tuple)):
            members = map(visit, value)
            return type(value)(*members) if hasattr(value, "_fields") else type(value)(members)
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


def _like(mapping: Mapping[Any, Any], members: dict[Any, Any]) -> Mapping[Any, Any]:
    if isinstance(mapping, MutableMapping):
        result = copy.copy(mapping)
        result.update(members)
        return result
    try:
        return type(mapping)(members)  # type: ignore[call-arg]
    except TypeError:
        return members


def tensors_in(value: Any, seen: set[int]) -> Iterator[torch.Tensor]:
    """Every tensor that `value` holds, a custom batch class's attributes included."""
    if isinstance(value, (*_PLAIN, type)) or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        yield value
        return
    members = attributes_of(value)
    if isinstance(value, (Mapping, list, tuple)):
        members += value.values() if isinstance(value, Mapping) else value
    for member in members:
        yield from tensors_in(member, seen)


def glimpse(value: Any, crc: int = 0, depth: int = 6) -> int:
    """A checksum of a bounded sample of `value`: enough to tell it from another batch."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        if isinstance(value, torch.Tensor) and value.layout is not torch.strided:
            return crc
        flat = value.reshape(-1)
        value = flat[:: len(flat) // 61 + 1].tolist()
    if isinstance(value, _PLAIN):
        return zlib.crc32(
            ascii(value[:256] if isinstance(value, (str, bytes)) else value).encode(), crc
        )
    if not isinstance(value, (list, tuple)):
        value = value.values() if isinstance(value, Mapping) else attributes_of(value)
    for member in islice(value, 64 if depth else 0):
        crc = glimpse(member, crc, depth - 1)
    return crc
