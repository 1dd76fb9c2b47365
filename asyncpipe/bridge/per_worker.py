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
    return _Getter(factory)


class _Values(threading.local):
    pid: int | None = None
    value: Any = None


class _Getter(Generic[T]):  # A cached item's pickle may name it, so its name and module are fixed.
    def __init__(self, factory: Callable[[], T], values: _Values | None = None) -> None:
        self._factory = factory
        self._values = values or _Values()

    def __call__(self) -> T:
        values = self._values
        if values.pid != os.getpid():  # Also in a fork, which must not share an open handle.
            values.value = arguments.plain_result("factory", self._factory())
            values.pid = os.getpid()
            _built.add(values)
        return cast(T, values.value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Getter, (self._factory,)

    def reduce_for_a_worker(self) -> tuple[Any, ...]:
        """Adds a unique name, by which a worker finds its value when it is sent the job again."""
        return _named, (_names.setdefault(self, os.urandom(16)), self._factory)


_names: weakref.WeakKeyDictionary[_Getter[Any], bytes] = weakref.WeakKeyDictionary()
_values_by_name: weakref.WeakValueDictionary[bytes, _Values] = weakref.WeakValueDictionary()
_built: weakref.WeakSet[_Values] = weakref.WeakSet()


def _named(name: bytes, factory: Callable[[], T]) -> _Getter[T]:
    return _Getter(factory, _values_by_name.setdefault(name, _Values()))


def release() -> None:
    """Drop this thread's values, so that their finalizers run before modules are torn down."""
    for values in list(_built):
        values.pid = values.value = None
