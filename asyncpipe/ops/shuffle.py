"""Shuffling a stream through a buffer whose contents need not be saved.

Each input gets a hashed key a little past its own number, and leaves once no later input could have
a smaller one. So no item waits long, and what is held follows from the keys alone: a resume rereads
from the oldest held item and leaves out those that had gone.
"""

import heapq
import zlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Item, Items, Origin, identity
from asyncpipe.engine.randomness import derive, hash64
from asyncpipe.engine.skips import SkippedBetween
from asyncpipe.engine.stage import Count, Operator
from asyncpipe.errors import StateError

T = TypeVar("T")

_ONE = 1 << 32  # Keys are fixed-point numbers.


@dataclass(frozen=True, eq=False)
class ShuffleBuffer(Operator[T]):
    size: int

    @property
    def signature(self) -> str:
        return f"shuffle({self.size})"

    @property
    def replays(self) -> bool:
        return True

    def length(self, count: Count) -> int | None:
        return self.upstream.length(count)

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        stats = ctx.stats[self.name]
        start, read, checksum, last, drained, skipped = cursor or ((None, 0, 0), 0, 0, -1, 0, ())
        ctx.skip_again.update(skipped)
        buffer = _Buffer(self.size, derive(*ctx.key, self.number), start, last)
        async with ctx.open(self.upstream, buffer.position) as items:
            while buffer.read < read and (item := await anext(items, None)) is not None:
                buffer.add(item)
            if (buffer.read, buffer.checksum) != (read, checksum):
                raise StateError(
                    f"Stage '{self.name}' reread its input to resume, and got other samples than "
                    "the saved run did. The data, or a filter before it, has changed, or a sample "
                    "that could be read then was skipped now."
                )
            while True:
                while buffer.has_due():
                    stats.items += 1
                    yield buffer.pop()
                if (item := await anext(items, None)) is None:
                    break
                buffer.add(item)
        for item in buffer.drain(drained):
            stats.items += 1
            yield item
            if ctx.pacer.due():
                await ctx.pacer.pause()


class _Buffer:
    """Its cursor is the `(position, number, checksum)` before the oldest held input, how many were
    read, their checksum, the number of the last to leave, how many have been drained at the end,
    and what was skipped on the way.
    """

    def __init__(self, size: int, seed: int, start: tuple[Cursor, int, int], last: int) -> None:
        self._size = size
        self._seed = seed % 2**64
        self._drain_seed = seed >> 64
        self.position, self.read, self.checksum = start
        self._last = last
        self._gone_up_to = (self._key(last), last) if last >= 0 else (-1, -1)
        self._heap: list[tuple[int, int, Any, Origin]] = []
        self._starts: deque[tuple[Cursor, int, int]] = deque()
        self._held: set[int] = set()

    def _key(self, number: int) -> int:
        first, second = divmod(hash64(self._seed, number), _ONE)
        if number < self._size:  # None of these is due until the buffer has filled.
            return self._size * (_ONE + 2 * min(first, second))
        return number * _ONE + 2 * self._size * first

    def add(self, item: Item[Any]) -> None:
        value, position, origin = item
        number = self.read
        key = self._key(number)
        if (key, number) > self._gone_up_to:
            heapq.heappush(self._heap, (key, number, value, origin))
            self._starts.append((self.position, number, self.checksum))
            self._held.add(number)
        self.position, self.read = position, number + 1
        self.checksum = zlib.crc32(repr(identity(origin)).encode(), self.checksum)

    def has_due(self) -> bool:
        return bool(self._heap) and self._heap[0][0] < self.read * _ONE

    def pop(self) -> Item[Any]:
        _, self._last, value, origin = heapq.heappop(self._heap)
        self._held.remove(self._last)
        while self._starts and self._starts[0][1] not in self._held:
            self._starts.popleft()
        return value, self._cursor(0), origin

    def drain(self, drained: int) -> Iterator[Item[Any]]:
        """In a fresh order: by key, the end of the input would come last."""
        rest = self._heap
        rest.sort(key=lambda entry: hash64(self._drain_seed, entry[1]), reverse=True)
        del rest[len(rest) - drained :]
        while rest:
            drained += 1
            _, _, value, origin = rest.pop()
            yield value, self._cursor(drained), origin

    def _cursor(self, drained: int) -> Cursor:
        start = self._starts[0] if self._starts else (self.position, self.read, self.checksum)
        skipped = SkippedBetween(start[0], self.position)
        return start, self.read, self.checksum, self._last, drained, skipped
