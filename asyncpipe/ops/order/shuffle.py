"""Shuffling a stream through a buffer whose contents need not be saved.

Each input gets a hashed key a little past its own number, and leaves once no later input could have
a smaller one. So no item waits long, and what is held follows from the keys alone: a resume rereads
from the oldest held item and leaves out those that had gone.
"""

import heapq
from collections import deque
from collections.abc import Iterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Item, Items, Origin
from asyncpipe.engine.randomness import hash64
from asyncpipe.engine.replay import Point, Replay, window
from asyncpipe.engine.stage import LengthQuery, UnaryStage
from asyncpipe.ops.seeded import Seeded

T = TypeVar("T")

_ONE = 1 << 32  # Keys are fixed-point numbers.
_HASHED_AT_ONCE = 512


@dataclass(frozen=True, eq=False)
class ShuffleBuffer(UnaryStage[T], Seeded[T]):
    size: int
    shuffles = varies = holds_back = True
    keeps_values = True

    @property
    def signature(self) -> str:
        seed = "" if self.seed is None else f", seed={self.seed}"
        return f"shuffle({self.size}{seed})"

    @property
    def replays(self) -> bool:
        return True

    def length(self, count: LengthQuery) -> int | None:
        return self.upstream.length(count)

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        stats = ctx.stats[self.name]
        saved, last, drained = cursor or (None, -1, 0)
        replay = Replay(self, ctx, saved)
        buffer = _Buffer(self.size, self.order_key(ctx), last)
        async with aclosing(replay.items(buffer.still_held)) as items:
            async for item in items:
                buffer.add(item)
                if buffer.end[1] <= replay.length:  # Refilling, after a resume.
                    if len(buffer) < len(replay.held):
                        continue
                    buffer.end = replay.end
                while buffer.has_due():
                    stats.items += 1
                    yield buffer.pop()
        await ctx.threads.run(buffer.order_for_draining)
        for item in buffer.drain(drained):
            stats.items += 1
            yield item
            if ctx.pacer.due():
                await ctx.pacer.pause()


class _Buffer:
    """Its cursor is the window of held inputs, the number of the last to have left by its key,
    and how many have been drained since the input ended.
    """

    def __init__(self, size: int, seed: int, last: int) -> None:
        self._size = size
        self._seed = seed % 2**64
        self._drain_seed = seed >> 64
        self._last = last
        self._block = -1
        self._hashes: list[int] = []
        self._gone_up_to = (self._key(last), last) if last >= 0 else (-1, -1)
        self._heap: list[tuple[int, int, Any, Origin]] = []
        self._starts: deque[Point] = deque()
        self._held: set[int] = set()
        self.end: Point = (None, 0, 0)

    def __len__(self) -> int:
        return len(self._heap)

    def still_held(self, number: int) -> bool:
        return (self._key(number), number) > self._gone_up_to

    def add(self, item: Item[Any]) -> None:
        value, (before, self.end), origin = item
        number = before[1]
        heapq.heappush(self._heap, (self._key(number), number, value, origin))
        self._starts.append(before)
        self._held.add(number)

    def has_due(self) -> bool:
        return bool(self._heap) and self._heap[0][0] < self.end[1] * _ONE

    def pop(self) -> Item[Any]:
        _, self._last, value, origin = heapq.heappop(self._heap)
        self._held.remove(self._last)
        while self._starts and self._starts[0][1] not in self._held:
            self._starts.popleft()
        return value, self._cursor(0), origin

    def order_for_draining(self) -> None:
        """A fresh order, last first: by key, the end of the input would come last."""
        numbers = np.array([entry[1] for entry in self._heap], np.uint64)
        order = np.argsort(hash64(self._drain_seed, numbers))[::-1]
        self._heap = [self._heap[place] for place in order.tolist()]

    def drain(self, drained: int) -> Iterator[Item[Any]]:
        del self._heap[len(self._heap) - drained :]
        while self._heap:
            drained += 1
            _, _, value, origin = self._heap.pop()
            yield value, self._cursor(drained), origin

    def _key(self, number: int) -> int:
        block, place = divmod(number, _HASHED_AT_ONCE)
        if block != self._block:
            numbers = np.arange(_HASHED_AT_ONCE, dtype=np.uint64) + np.uint64(number - place)
            self._block, self._hashes = block, hash64(self._seed, numbers).tolist()
        first, second = divmod(self._hashes[place], _ONE)
        if number < self._size:  # None of these is due until the buffer has filled.
            return self._size * (_ONE + 2 * min(first, second))
        return number * _ONE + 2 * self._size * first

    def _cursor(self, drained: int) -> Cursor:
        return window(self._starts[0] if self._starts else self.end, self.end), self._last, drained
