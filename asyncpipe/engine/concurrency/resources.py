"""What is kept from pass to pass: a loader's threads and workers, and a loop's connections."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable
from contextlib import AsyncExitStack
from typing import Any, Protocol, TypeVar, cast

from asyncpipe.engine.concurrency.threads import cpu_seconds_of
from asyncpipe.errors import Error

_JOIN_SECONDS = 1.7  # Just over the time after which the fork server kills a worker.


class Resource(Protocol):
    def close(self) -> None:
        """Tell it to end, without waiting."""

    def join(self, deadline: float) -> None:
        """Wait until it has ended, or until the monotonic clock reaches `deadline`."""
        return  # For a resource that ends as soon as it is closed.


class AsyncCloseable(Protocol):
    async def aclose(self) -> None: ...


R = TypeVar("R", bound=Resource)
C = TypeVar("C", bound=AsyncCloseable)


class Resources:
    """Usable from any loop. A finalizer holds it, so it must not refer to the user's functions."""

    def __init__(self) -> None:
        self._held: dict[str, Resource] = {}
        self.closed = False
        self.inputs_with_workers: dict[int, int] = {}  # Each input's number, by order of first use.
        self.epochs_overlap = False  # With `head_start=True`. A job is then sent only once.

    def get(self, key: str, create: Callable[[], R]) -> R:
        if key not in self._held:
            self._held[key] = create()
            if self.closed:
                self._held[key].close()
        return cast(R, self._held[key])

    def cpu_seconds(self) -> float:
        """What their threads have used in this process. 0 where the system does not tell."""
        held = list(self._held.values())
        threads = (thread for each in held for thread in list(getattr(each, "threads", ())))
        return sum(map(cpu_seconds_of, threads))

    def close(self) -> None:
        self.closed = True
        for resource in list(self._held.values()):
            resource.close()

    def join(self, wait: bool = True) -> None:
        try:
            self._join_by(time.monotonic() + (_JOIN_SECONDS if wait else 0))
        except KeyboardInterrupt:  # Stop waiting, but still close the other resources' sockets.
            self._join_by(time.monotonic())
            raise

    def _join_by(self, deadline: float) -> None:
        for resource in list(self._held.values()):
            resource.join(deadline)


class Connections:
    """Clients that are tied to the loop on which they were opened."""

    def __init__(self) -> None:
        self.opened: dict[Hashable, Any] = {}
        self._opening: defaultdict[Hashable, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._stack = AsyncExitStack()
        self._closed = False

    @property
    def opening(self) -> bool:
        return any(lock.locked() for lock in self._opening.values())

    async def get(self, key: Hashable, connect: Callable[[], Awaitable[C]]) -> C:
        if key not in self.opened:
            async with self._opening[key]:
                if self._closed:
                    raise Error("The loader is closed.")
                if key not in self.opened:
                    self.opened[key] = connection = await connect()
                    self._stack.push_async_callback(connection.aclose)
        return cast(C, self.opened[key])

    async def aclose(self) -> None:
        self._closed = True
        self.opened.clear()
        await self._stack.aclose()
