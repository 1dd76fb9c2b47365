"""The queue that joins stages, bounded in items and in bytes."""

import sys
from collections import deque
from contextlib import aclosing
from time import perf_counter
from typing import Generic

from asyncpipe.engine.concurrency.signal import Signal
from asyncpipe.engine.items import Item, Items, Origin, T
from asyncpipe.engine.sizes import estimate_size
from asyncpipe.engine.stats import StageCounters
from asyncpipe.errors import Error

_LONG = 1024
_STRETCH, _STRETCH_BYTES = 4, 4 << 20


class Queue(Generic[T]):
    """Either end may be a task or a thread. An empty queue has room for an item of any size."""

    def __init__(
        self,
        max_items: int,
        max_bytes: int,
        stats: StageCounters,
        *,
        lazy: bool = False,
        stretches: bool = False,
    ) -> None:
        """Both options save wake-ups. A `lazy` or long queue wakes its writer only when it is half
        empty. One that `stretches` takes several times `max_items`, if they are small.
        """
        self._max_items = max_items
        self._most_small = max_items * _STRETCH if stretches else 0
        self._refills_at = max_items // 2 if lazy or max_items >= _LONG else sys.maxsize
        self._max_bytes = max_bytes
        self.stats = stats
        self._entries: deque[tuple[Item[T], int]] = deque()
        # Each end writes only its own total, so two threads need no lock.
        self._bytes_in = 0
        self._bytes_out = 0
        self._error: BaseException | None = None
        self._broken: str | None = None
        self._room = Signal()
        self._arrival = Signal()
        self.ended = False
        self.source: Origin | None = None  # For diagnostics: the file that is being read into it.
        stats.watch(self)

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def used(self) -> bool:
        """Whether anything has ever been put in it."""
        return self._bytes_in > 0

    def has_room(self) -> bool:
        count, held = len(self._entries), self._bytes_in - self._bytes_out
        is_short = count < self._max_items or (count < self._most_small and held < _STRETCH_BYTES)
        return not count or (is_short and held < self._max_bytes)

    def put(self, item: Item[T]) -> bool:
        """Returns whether there is room for another."""
        if self._broken is None:
            size = estimate_size(item[0])
            self._bytes_in += size
            self._entries.append((item, size))
            self._arrival.notify()
        held = self._bytes_in - self._bytes_out
        return held < self._max_bytes and (len(self._entries) < self._max_items or self.has_room())

    async def wait_for_room(self) -> None:
        await self._room.wait(self.has_room)

    def block_for_room(self) -> None:
        self._room.block(self.has_room)

    async def fill(self, items: Items[T]) -> None:
        """Put all of `items`. Each is requested only once there is room for it."""
        async with aclosing(items):
            async for item in items:
                has_room = self.put(item)
                del item
                if not has_room:
                    await self.wait_for_room()

    async def fill_and_end(self, items: Items[T]) -> None:
        try:
            await self.fill(items)
        except Exception as error:
            self.end(error)
        else:
            self.end()

    def end(self, error: BaseException | None = None) -> None:
        """Nothing more will come. The reader gets `error` after the items that are queued."""
        if not self.ended:
            self._error = error
            self.ended = True
            self._arrival.notify()

    def abandon(self, reason: str) -> None:
        """Drop what is queued. Reading on raises an error, so it can't pass for the data's end."""
        self._broken = self._broken or reason
        self._error = None
        self._entries.clear()
        self.ended = True
        self._arrival.notify()
        self._room.notify()

    async def wait_until_empty(self) -> None:
        await self._room.wait(lambda: not self._entries)

    def starved(self) -> bool:
        return self._arrival.awaited

    def fullness(self) -> float:
        held = self._bytes_in - self._bytes_out if self._entries else 0
        return max(len(self._entries) / self._max_items, held / max(1, self._max_bytes))

    def under_way(self) -> tuple[Origin, int] | None:
        return None if self.source is None else (self.source, 1)

    def ready(self) -> bool:
        return bool(self._entries) or self.ended

    async def wait(self) -> None:
        started = perf_counter()
        await self._arrival.wait(self.ready)
        self.stats.wait_s += perf_counter() - started

    def block(self, timeout: float | None = None) -> None:
        started = perf_counter()
        self._arrival.block(self.ready, timeout)
        self.stats.wait_s += perf_counter() - started

    def pop(self) -> Item[T] | None:
        """The next item of a queue that is `ready`, or None at the end."""
        if self._broken is not None:
            raise Error(self._broken)
        if self._entries:
            item, size = self._entries.popleft()
            self._bytes_out += size
            if len(self._entries) <= self._refills_at:
                self._room.notify()
            return item
        if self._error is not None:
            self._broken = f"This pass has already failed: {self._error}"
            try:
                raise self._error
            finally:
                self._error = None  # Or its traceback would keep the reader's frames alive.
        return None

    async def items(self) -> Items[T]:
        while True:
            if not self.ready():
                await self.wait()
            item = self.pop()
            if item is None:
                return
            yield item
