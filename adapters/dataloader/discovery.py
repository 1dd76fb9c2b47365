"""Searches a sampler or a dataset for the variables that a state must hold."""

import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from logging import Logger
from numbers import Integral
from types import MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from asyncpipe.adapters.dataloader.variables import (
    StateVariable,
    Variables,
    as_generator,
    as_index_list,
)
from asyncpipe.engine.fields import namespace

_NOT_SEARCHED = (type, ModuleType, str, bytes, int, float, type(None), Logger, DataLoader)
_MAX_OBJECTS = 20_000  # The search is breadth-first, and stops after so many.
_MAX_MEMBERS = 256  # A larger container is not searched, unless it holds datasets or samplers.


def sampler_variables(sampler: Any, generator: Any, dataset: Any) -> Variables:
    """Its generators, integer fields and lists of indices, by their paths."""
    found: Variables = {}

    def is_leaf(path: str, value: Any, holder: Any) -> bool:
        is_data = isinstance(value, Dataset) or value is dataset
        is_own = hasattr(type(holder), "__iter__") and not _is_torch_sampler(holder)
        if not is_data and (variable := as_generator(value) or (is_own and as_index_list(value))):
            found[path] = variable
        elif not is_data and hasattr(type(value), "__iter__"):
            found.update(_counters(path, value, ""))
        return is_data or path in found

    _search({"generator": generator, "sampler": sampler}, is_leaf)
    return found


def dataset_variables(dataset: Any, collate_fn: Any) -> Variables:
    """Their generators and epoch counters, by their paths."""
    found: Variables = {}

    def is_leaf(path: str, value: Any, _: Any) -> bool:
        if variable := as_generator(value):
            found[path] = variable
        found.update(_counters(path, value, "epoch"))
        return variable is not None

    _search({"dataset": dataset, "collate_fn": collate_fn}, is_leaf)
    return found


def _search(roots: dict[str, Any], is_leaf: Callable[[str, Any, Any], bool]) -> None:
    """`is_leaf` is given each value's path, the value, and the object whose field leads to it."""
    seen = {id(torch.default_generator), id(np.random.mtrand._rand), id(random._inst)}
    left = deque((path, root, None) for path, root in roots.items())
    while left and len(seen) < _MAX_OBJECTS:
        path, value, holder = left.popleft()
        if id(value) in seen or isinstance(value, _NOT_SEARCHED):
            continue
        seen.add(id(value))
        if not is_leaf(path, value, holder):
            left += ((f"{path}[{key}]", member, holder) for key, member in _members(value))
            left += ((f"{path}.{name}", each, value) for name, each in [*_fields(value).items()])


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, partial):
        return [("func", value.func), *enumerate(value.args), *value.keywords.items()]
    if isinstance(value, MethodType):
        return [("self", value.__self__)]
    if type(value) not in (list, tuple, dict, defaultdict, OrderedDict) or not value:
        return ()
    members = value.items() if isinstance(value, dict) else enumerate(value)
    first = next(iter(value.values() if isinstance(value, dict) else value))
    if len(value) > _MAX_MEMBERS and not isinstance(first, (Dataset, Sampler)):
        return ()
    return list(islice(members, _MAX_OBJECTS))


def _counters(path: str, value: Any, word: str) -> Variables:
    """Its integer fields whose names contain `word`."""
    fields = _fields(value)
    return {
        f"{path}.{name}": StateVariable(
            partial(_counter, fields, name), partial(_set_counter, fields, name)
        )
        for name, member in fields.items()
        if type(member) is int and word in name
    }


def _fields(value: Any) -> dict[str, Any]:
    return fields if type(fields := namespace(value)) is dict else {}


def _counter(fields: dict[str, Any], name: str) -> int | None:
    return int(value) if isinstance(value := fields.get(name), Integral) else None


def _set_counter(fields: dict[str, Any], name: str, value: int | None) -> None:
    if value is not None:
        fields[name] = value


def is_iterable(loader: DataLoader[Any]) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def has_custom_sampler(loader: DataLoader[Any]) -> bool:
    """If so, it may draw from any global generator."""
    samplers = nested_samplers(loader._index_sampler)
    return not is_iterable(loader) and not all(map(_is_torch_sampler, samplers))


def _is_torch_sampler(sampler: Any) -> bool:
    """torch's own samplers shuffle nothing in place, and draw only from torch's generators."""
    return type(sampler) in (list, tuple, range) or type(sampler).__module__ in (
        "torch.utils.data.sampler",
        "torch.utils.data.distributed",
    )


def nested_samplers(sampler: Any) -> Iterator[Any]:
    while sampler is not None:
        yield sampler
        inner = getattr(sampler, "sampler", None)
        sampler = None if inner is sampler else inner
