"""Inside a `RayHost`'s actor: serves a pipeline's feeds through method calls."""

import pickle
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from asyncpipe.bridge.transport.serialization import joined
from asyncpipe.engine import machine
from asyncpipe.engine.concurrency.signal import Signal
from asyncpipe.engine.concurrency.threads import Threads
from asyncpipe.runtime.host.feed import Feed
from asyncpipe.runtime.host.server import HostServer
from asyncpipe.runtime.hosting.messages import News

_POLL_SECONDS = 0.05  # While a feed waits for an item, it looks this often for logs to send.


@dataclass
class _Served:
    feed: Feed
    thread: Threads = field(default_factory=lambda: Threads(1))
    changed: Signal = field(default_factory=Signal)
    turn: int = 0  # The number of the next message.
    closed: bool = False

    def message(self) -> tuple[bytes, list[Any]] | None:
        while not (self.closed or self.feed.ended):
            if self.feed.wait(_POLL_SECONDS):
                parts, shared = self.feed.message()
                return joined(parts), [s.write(np.empty(s.nbytes, np.uint8)) for s in shared]
        return None


class HostActor:
    """Its methods are async, so that any number of calls can wait at once."""

    def __init__(self, cores: int) -> None:
        machine.assigned_cores = cores
        self._server = HostServer()
        self._opening = Threads(1)
        self._feeds: dict[int, _Served] = {}

    async def ready(self) -> None:
        """It returns once Ray has placed and started the actor."""

    async def open(self, name: int, request: bytes) -> None:
        feed = await self._opening.run(lambda: self._server.open(pickle.loads(request)))
        self._feeds[name] = _Served(feed)

    async def take(self, name: int, number: int) -> tuple[bytes, list[Any]] | None:
        """That message of the feed, or None past its end. Calls may arrive in any order."""
        if (served := self._feeds.get(name)) is None:
            return None
        await served.changed.wait(lambda: served.turn == number or served.closed)
        try:
            return None if served.closed else await served.thread.run(served.message)
        finally:
            served.turn += 1
            served.changed.notify()

    async def drain(self, name: int) -> None:
        if (served := self._feeds.get(name)) is not None:
            served.feed.drain()

    async def leave(self, name: int) -> None:
        if (served := self._feeds.pop(name, None)) is not None:
            served.closed = True
            served.feed.close()
            served.thread.close()
            served.changed.notify()

    async def news(self) -> News:
        return self._server.news()

    async def close(self) -> News:
        await self._opening.run(self._server.close)
        return self._server.news(last=True)
