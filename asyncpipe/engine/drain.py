"""Asking a pass's sources to stop, so that what is under way can run out."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Self

from asyncpipe.engine.concurrency.signal import Signal
from asyncpipe.engine.items import T


class DrainedError(Exception):
    """A source's wait was ended by a drain. It never reaches a user."""


class Drain:
    """Whether `Loader.drain()` has been called. Sources then end, and the rest runs on."""

    def __init__(self) -> None:
        self.asked = False
        self.changed = Signal()

    def ask(self) -> None:
        self.asked = True
        self.changed.notify()


class Interruptible:
    """Lets a drain end the waits of a source that might otherwise wait for ever."""

    def __init__(self, drain: Drain, spawn: Callable[..., Callable[[], None]]) -> None:
        self._drain = drain
        self._spawn = spawn
        self._limit: asyncio.Timeout | None = None

    def __enter__(self) -> Self:
        self._stop_watching = self._spawn(self._watch)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stop_watching()

    async def wait(self, call: Callable[[], Awaitable[T]]) -> T:
        """Await `call()`. A drain cancels it, by making its timeout due, and raises here."""
        if self._drain.asked:
            raise DrainedError
        self._limit = limit = asyncio.timeout(None)
        try:
            async with limit:
                return await call()
        except TimeoutError:
            if limit.expired():
                raise DrainedError from None
            raise
        finally:
            self._limit = None

    async def _watch(self) -> None:
        await self._drain.changed.wait(lambda: self._drain.asked)
        if self._limit is not None:
            self._limit.reschedule(0)
