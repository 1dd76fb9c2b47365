"""A value that each worker builds for itself."""

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

from asyncpipe import arguments

T = TypeVar("T")


def per_worker(factory: Callable[[], T]) -> Callable[[], T]:
    """A picklable getter that calls `factory` once in each process and thread that uses it."""
    arguments.plain_function("factory", factory)
    return _Getter(factory)


class _Getter(Generic[T]):
    def __init__(self, factory: Callable[[], T]) -> None:
        self._factory = factory
        self._local = threading.local()

    def __call__(self) -> T:
        if getattr(self._local, "pid", None) != os.getpid():  # A handle does not survive a fork.
            self._local.value = arguments.plain_result("factory", self._factory())
            self._local.pid = os.getpid()
        return cast(T, self._local.value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Getter, (self._factory,)
