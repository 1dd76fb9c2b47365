"""Reads and restores the state that decides an epoch's order and random numbers.

That is the global generators, and what a sampler or dataset keeps: its generators, its counters,
and the lists of indices that it shuffles in place. `discovery.py` finds those.
"""

import ctypes
import random
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch

from asyncpipe.engine.randomness import hash64

Values: TypeAlias = dict[str, Any]  # By name. Each is made of tuples, dicts, bytes and scalars.
Variables: TypeAlias = dict[str, "StateVariable"]


@dataclass(frozen=True)
class StateVariable:
    get: Callable[[], Any]
    set: Callable[[Any], object]

    def fingerprint(self, value: Any) -> int:
        """Of its initial value. If two loaders' match, one may take the other's saved value."""
        return zlib.crc32(repr(value).encode())


@dataclass(frozen=True)
class RngVariable(StateVariable):
    reseed: Callable[[int], object]


class _IndexList(StateVariable):
    def fingerprint(self, value: Any) -> int:
        """Ignores the order of the indices."""
        return int(hash64(value[0], np.frombuffer(value[2], np.uint64)).sum())


def generators_in(variables: Variables) -> Variables:
    return {name: each for name, each in variables.items() if isinstance(each, RngVariable)}


def values_of(variables: Variables) -> Values:
    return {name: variable.get() for name, variable in variables.items()}


def assign(variables: Variables, values: Values) -> None:
    for name in values.keys() & variables.keys():
        variables[name].set(values[name])


@contextmanager
def preserved(variables: Variables) -> Iterator[None]:
    before = values_of(variables)
    try:
        yield
    finally:
        assign(variables, before)


def _torch_generator(generator: torch.Generator) -> RngVariable:
    return RngVariable(
        lambda: generator.get_state().numpy().tobytes(),
        lambda state: generator.set_state(torch.from_numpy(np.frombuffer(state, np.uint8).copy())),
        lambda seed: generator.manual_seed(seed % 2**63),
    )


def _numpy_generator(get: Callable[[], Any], put: Callable[[Any], object]) -> RngVariable:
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

    return RngVariable(lambda: frozen(get()), lambda state: put(thawed(state)), reseed)


def _random_state(generator: np.random.RandomState) -> RngVariable:
    plain = _numpy_generator(partial(generator.get_state, legacy=False), generator.set_state)
    return _cached(plain, lambda: _memory(generator) + _memory(generator._bit_generator))


def _python_generator(generator: Any) -> RngVariable:
    plain = RngVariable(generator.getstate, generator.setstate, generator.seed)
    if type(generator) is not random.Random:  # A subclass may keep its state elsewhere.
        return plain
    return _cached(plain, lambda: (_memory(generator), generator.gauss_next))  # type: ignore[attr-defined]


def _cached(generator: RngVariable, peek: Callable[[], object]) -> RngVariable:
    """Rereads the state only if `peek` has changed: a Mersenne Twister's takes up to 100 µs."""
    latest: tuple[object, Any] = None, None

    def get() -> Any:
        nonlocal latest
        if (raw := peek()) != latest[0]:
            latest = raw, generator.get()
        return latest[1]

    return replace(generator, get=get)


def _memory(value: object) -> bytes:
    """The C fields of an object, which is where these generators keep their state."""
    header = object.__basicsize__
    return ctypes.string_at(id(value) + header, type(value).__basicsize__ - header)


GLOBALS: Variables = {
    "random": _python_generator(random._inst),
    "numpy": _random_state(np.random.mtrand._rand),
    "torch": _torch_generator(torch.default_generator),
}


def as_generator(value: Any) -> StateVariable | None:
    if isinstance(value, torch.Generator):
        return _torch_generator(value)
    if isinstance(value, np.random.RandomState):
        return _random_state(value)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return _numpy_generator(lambda: bits.state, partial(setattr, bits, "state"))
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return _python_generator(value)
    return None


def as_index_list(value: Any) -> StateVariable | None:
    if _read_indices(value) is None:
        return None
    return _IndexList(partial(_read_indices, value), partial(_write_indices, value))


def _read_indices(value: Any) -> tuple[int, tuple[int, ...] | None, bytes] | None:
    """(Checksum of a dict's keys, lengths of any rows, the numbers), or None if not indices."""
    if (numbers := _numbers(value)) is not None:
        return 0, None, numbers
    if not (isinstance(value, (list, dict)) and value):
        return None
    rows, parts = list(value.values()) if isinstance(value, dict) else value, []
    for row in rows:
        if getattr(row, "ndim", 1) != 1 or (numbers := _numbers(row)) is None:
            return None
        parts.append(numbers)
    keys = zlib.crc32(repr(list(value)).encode()) if isinstance(value, dict) else 0
    return keys, tuple(map(len, rows)), b"".join(parts)


def _numbers(value: Any) -> bytes | None:
    if isinstance(value, torch.Tensor):
        usable = value.is_cpu and value.layout is torch.strided and value.dtype is torch.int64
        return value.numpy().tobytes() if usable else None
    if type(value) is np.ndarray:
        usable = value.dtype.kind in "iu" and value.flags.writeable
        return value.astype(np.int64).tobytes() if usable else None
    if type(value) is list and set(map(type, value)) <= {int, np.int64, np.int32}:
        with suppress(OverflowError):
            return np.array(value, np.int64).tobytes()
    return None


def _write_indices(target: Any, saved: tuple[int, tuple[int, ...] | None, bytes] | None) -> None:
    if saved is None:
        return
    _, lengths, raw = saved
    numbers = np.frombuffer(raw, np.int64).copy()
    if lengths is None:
        target[:] = _like(
            target, numbers if type(target) is list else numbers.reshape(target.shape)
        )
        return
    rows = np.split(numbers, np.cumsum(lengths[:-1], dtype=int))
    if isinstance(target, dict):
        for key, row in zip(list(target), rows, strict=False):
            target[key] = _like(target[key], row)
    else:
        target[:] = [_like(target[0] if target else [], row) for row in rows]


def _like(model: Any, numbers: np.ndarray[Any, Any]) -> Any:
    if isinstance(model, torch.Tensor):
        return torch.from_numpy(numbers)
    return numbers.astype(model.dtype) if isinstance(model, np.ndarray) else numbers.tolist()
