"""A value that each worker builds for itself."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

from asyncpipe import arguments

T = TypeVar("T")


def per_worker(factory: Callable[[], T]) -> Callable[[], T]:
    """A picklable getter that calls `factory` once in each process and thread that uses it."""
    arguments.plain_function("factory", factory)
    return Getter(factory)


class _Values(threading.local):
    pid: int | None = None
    value: Any = None


class Getter(Generic[T]):
    def __init__(self, factory: Callable[[], T], values: _Values | None = None) -> None:
        self._factory = factory
        self._values = values or _Values()

    def __call__(self) -> T:
        values = self._values
        if values.pid != os.getpid():  # A handle does not survive a fork.
            values.value = arguments.plain_result("factory", self._factory())
            values.pid = os.getpid()
            _built.add(values)
        return cast(T, values.value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Getter, (self._factory,)

    def reduce_for_a_worker(self) -> tuple[Any, ...]:
        """With a name, so that a worker keeps its value when it is sent the job again."""
        return _named, (_names.setdefault(self, os.urandom(16)), self._factory)


_names: weakref.WeakKeyDictionary[Getter[Any], bytes] = weakref.WeakKeyDictionary()
_values_by_name: weakref.WeakValueDictionary[bytes, _Values] = weakref.WeakValueDictionary()
_built: weakref.WeakSet[_Values] = weakref.WeakSet()


def _named(name: bytes, factory: Callable[[], T]) -> Getter[T]:
    return Getter(factory, _values_by_name.setdefault(name, _Values()))


def release() -> None:
    """Let go of this thread's values, so that their finalizers run while modules are whole."""
    for values in list(_built):
        values.pid = values.value = None
