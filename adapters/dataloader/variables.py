"""The values that decide an epoch's order and random numbers, read and set from outside.

They are the global generators and what a sampler keeps: its generators, its counters, and the lists
of indices that it shuffles in place.
"""

import random
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from numbers import Integral
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.data import Dataset

from asyncpipe.engine.randomness import hash64

Values: TypeAlias = dict[str, Any]  # By name. Each is a nest of tuples, dicts, bytes and scalars.

_DEPTH = 5
_MOST_MEMBERS = 256  # A larger container holds data, and not a sampler's parts.
_EPOCH_COUNTERS = ("epoch", "_epoch")


@dataclass(frozen=True)
class Variable:
    get: Callable[[], Any]
    set: Callable[[Any], object]

    def fingerprint(self, value: Any) -> int:
        """The same for two variables that are set up alike, so one can take the other's value."""
        return zlib.crc32(repr(value).encode())


@dataclass(frozen=True)
class Generator(Variable):
    reseed: Callable[[int], object]


class _IndexList(Variable):
    def fingerprint(self, value: Any) -> int:
        """Whatever their order."""
        return int(hash64(0, np.frombuffer(value[1], np.uint64)).sum())


def values_of(variables: Mapping[str, Variable]) -> Values:
    return {name: variable.get() for name, variable in variables.items()}


def assign(variables: Mapping[str, Variable], values: Values) -> None:
    for name in values.keys() & variables.keys():
        variables[name].set(values[name])


@contextmanager
def preserved(variables: Mapping[str, Variable]) -> Iterator[None]:
    before = values_of(variables)
    try:
        yield
    finally:
        assign(variables, before)


def torch_generator(generator: torch.Generator) -> Generator:
    return Generator(
        lambda: generator.get_state().numpy().tobytes(),
        lambda state: generator.set_state(torch.from_numpy(np.frombuffer(state, np.uint8).copy())),
        lambda seed: generator.manual_seed(seed % 2**63),
    )


def _numpy_generator(get: Callable[[], Any], put: Callable[[Any], object]) -> Generator:
    def frozen(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: frozen(member) for key, member in value.items()}
        return (value.dtype.str, value.tobytes()) if isinstance(value, np.ndarray) else value

    def thawed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: thawed(member) for key, member in value.items()}
        return np.frombuffer(value[1], value[0]).copy() if isinstance(value, tuple) else value

    def reseed(seed: int) -> None:
        put(get() | getattr(np.random, get()["bit_generator"])(seed).state)

    return Generator(lambda: frozen(get()), lambda state: put(thawed(state)), reseed)


GLOBALS: dict[str, Variable] = {
    "random": Generator(random.getstate, random.setstate, random.seed),
    "numpy": _numpy_generator(partial(np.random.get_state, legacy=False), np.random.set_state),
    "torch": torch_generator(torch.default_generator),
}


def _generator(value: Any) -> Variable | None:
    if isinstance(value, torch.Generator):
        return torch_generator(value)
    if isinstance(value, np.random.RandomState):
        return _numpy_generator(partial(value.get_state, legacy=False), value.set_state)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return _numpy_generator(lambda: bits.state, partial(setattr, bits, "state"))
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Generator(value.getstate, value.setstate, value.seed)
    return None


def _index_list(value: Any) -> Variable | None:
    if _read_indices(value) is None:
        return None
    return _IndexList(partial(_read_indices, value), partial(_write_indices, value))


def _read_indices(value: Any) -> tuple[tuple[int, ...] | None, bytes] | None:
    """The lengths of the rows, if it is a list of lists, and the numbers. None for other data."""
    if isinstance(value, torch.Tensor):
        usable = value.is_cpu and value.layout is torch.strided and value.dtype is torch.int64
        return (None, value.numpy().tobytes()) if usable else None
    if type(value) is np.ndarray:
        usable = value.dtype.kind in "iu" and value.flags.writeable
        return (None, value.astype(np.int64).tobytes()) if usable else None
    if type(value) is not list:
        return None
    nested = bool(value) and all(type(row) is list for row in value)
    flat = list(chain.from_iterable(value)) if nested else value
    if not all(kind is not bool and issubclass(kind, Integral) for kind in set(map(type, flat))):
        return None
    try:
        return tuple(map(len, value)) if nested else None, np.array(flat, np.int64).tobytes()
    except OverflowError:
        return None


def _write_indices(target: Any, saved: tuple[tuple[int, ...] | None, bytes] | None) -> None:
    if saved is None:
        return
    lengths, numbers = saved[0], np.frombuffer(saved[1], np.int64).copy()
    if isinstance(target, list) and lengths is not None:
        target[:] = [row.tolist() for row in np.split(numbers, np.cumsum(lengths[:-1], dtype=int))]
    elif isinstance(target, list):
        target[:] = numbers.tolist()
    else:
        np.asarray(target)[...] = numbers.reshape(target.shape)


def variables_in(roots: Mapping[str, Any], dataset: Any) -> dict[str, Variable]:
    """By their paths from the roots. Of the root "dataset", only the generators and the epoch."""
    found: dict[str, Variable] = {}
    seen = {id(torch.default_generator)}

    def visit(path: str, value: Any, depth: int, own: bool) -> None:
        is_data = isinstance(value, Dataset) or value is dataset
        if id(value) in seen or (is_data and not path.startswith("dataset")):
            return
        seen.add(id(value))
        if variable := _generator(value) or (_index_list(value) if own else None):
            found[path] = variable
            return
        if depth == _DEPTH or isinstance(value, (type, ModuleType, torch.Tensor)):
            return
        if isinstance(value, (list, tuple, dict)):
            if len(value) <= _MOST_MEMBERS:
                for key, member in value.items() if isinstance(value, dict) else enumerate(value):
                    visit(f"{path}[{key}]", member, depth + 1, own)
            return
        fields = _fields(value)
        is_sampler = not path.startswith("dataset") and hasattr(type(value), "__iter__")
        for name, member in list(fields.items()):
            if type(member) is not int:
                visit(f"{path}.{name}", member, depth + 1, is_sampler and not is_torchs(value))
            elif is_sampler or (name in _EPOCH_COUNTERS and isinstance(value, Dataset)):
                found[f"{path}.{name}"] = Variable(
                    partial(_counter, fields, name), partial(_set_counter, fields, name)
                )

    for path, root in roots.items():
        visit(path, root, 0, False)
    return found


def _fields(value: Any) -> dict[str, Any]:
    try:
        fields = object.__getattribute__(value, "__dict__")  # A proxy's __getattr__ is not woken.
    except AttributeError:
        return {}
    return fields if type(fields) is dict else {}


def _counter(fields: dict[str, Any], name: str) -> int | None:
    return int(value) if isinstance(value := fields.get(name), Integral) else None


def _set_counter(fields: dict[str, Any], name: str, value: int | None) -> None:
    if value is not None:
        fields[name] = value


def is_torchs(sampler: Any) -> bool:
    """Those shuffle nothing in place, and draw only from torch's generators."""
    return type(sampler) in (list, tuple, range) or type(sampler).__module__ in (
        "torch.utils.data.sampler",
        "torch.utils.data.distributed",
    )


def nested_samplers(sampler: Any) -> Iterator[Any]:
    while sampler is not None:
        yield sampler
        inner = getattr(sampler, "sampler", None)
        sampler = None if inner is sampler else inner
