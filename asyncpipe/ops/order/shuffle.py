"""Shuffling: by a permutation of an index, or through a buffer whose contents need not be saved.

In a buffer, each input gets a random key a little above its own number, and leaves once no later
input could have a smaller one. So no item waits long, and what is held follows from the keys alone:
a resume rereads from the oldest held item, and leaves out those that had been given.
"""

import heapq
from collections import deque
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Item, Items, Origin, T
from asyncpipe.engine.randomness import Permutation, hash64
from asyncpipe.engine.replay import Point, WindowReader, bounds, other_samples, window
from asyncpipe.engine.rewind import Rewind
from asyncpipe.engine.stage import UnaryStage
from asyncpipe.engine.traits import Flow, Order, Resume, Traits
from asyncpipe.engine.used import Used
from asyncpipe.errors import StateError
from asyncpipe.ops.indexed import Index, View
from asyncpipe.ops.seeded import Seeded

_ONE = 1 << 32  # Keys are fixed-point numbers.
_HASHED_AT_ONCE = 512


class Permute(View[T], Seeded[T]):
    traits = Traits(Flow.REORDER, Order.SHUFFLED, keeps_values=True)

    @property
    def signature(self) -> str:
        return "shuffle()" if self.seed is None else f"shuffle(seed={self.seed})"

    async def rearrange(self, ctx: Context, index: Index[T]) -> Index[T]:
        return index.through(index.size, Permutation(self.order_key(ctx), index.size))


class ShuffleBuffer(UnaryStage[T], Seeded[T]):
    size: int
    traits = Traits(Flow.REORDER, Order.SHUFFLED, Resume.BUFFERS, keeps_values=True)

    @property
    def signature(self) -> str:
        seed = "" if self.seed is None else f", seed={self.seed}"
        return f"shuffle({self.size}{seed})"

    @property
    def resume_cost(self) -> str:
        return f"rereads at most about {3 * self.size:,} inputs"

    def inputs_for(self, outputs: int) -> int:
        return outputs + 3 * self.size

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        saved, last, drained = cursor or (None, -1, 0)
        reader = WindowReader(self, ctx, saved)
        buffer = _Buffer(self.size, self.order_key(ctx), last)
        async for item in ctx.closing(reader.items(buffer.still_held)):
            buffer.add(item)
            if buffer.end[1] <= reader.length:  # After a resume, give nothing until it is refilled.
                if len(buffer) < len(reader.held):
                    continue
                buffer.end = reader.end
            elif drained:  # The saved run had seen its input end.
                raise StateError(other_samples(self.name))
            while buffer.has_due():
                yield buffer.pop()
        buffer.end = reader.at_end(buffer.end)
        if ctx.journal is not None and not drained:
            ctx.journal.event(buffer.end[1])
        await ctx.threads.run(buffer.order_for_draining)
        for item in buffer.drain(drained):
            yield item

    def rewind(self, back: Rewind, cursor: Cursor, used: Used) -> Cursor:
        """It is run on numbers alone. Its one event is its input's end, with the length."""
        saved, last, drained = cursor or (None, -1, 0)
        (first, read), inputs = bounds(saved), Used()
        buffer = _Buffer(self.size, self.order_key(back), last)

        def add(number: int) -> None:
            buffer.add((number, ((None, number, 0), (None, number + 1, 0)), ()))

        for number in range(first, read):
            if buffer.still_held(number):
                add(number)
            else:
                inputs.add(number)
        buffer.end, rest = (None, read, 0), None
        given_at_the_end = [(True, [read])] * drained
        for how, lengths in chain(given_at_the_end, zip(used, back.events(), strict=False)):
            if lengths and rest is None:
                for number in range(buffer.end[1], lengths[0]):
                    add(number)
                buffer.order_for_draining()
                rest = buffer.drain(0)
            while rest is None and not buffer.has_due():
                add(buffer.end[1])
            inputs.add((buffer.pop() if rest is None else next(rest))[0], how)
        return back.window(saved, inputs), -1, 0


class _Buffer:
    """A heap of items by key. Its cursor has the window of inputs to reread, the number of the last
    input to leave by its key, and how many have been given since the input ended.
    """

    def __init__(self, size: int, seed: int, last: int) -> None:
        self._size = size
        self._seed = seed % 2**64
        self._drain_seed = seed >> 64
        self._last = last
        self._block = -1
        self._hashes: list[int] = []
        self._last_given = (self._key(last), last) if last >= 0 else (-1, -1)
        self._heap: list[tuple[int, int, Any, Origin]] = []
        self._starts: deque[Point] = deque()  # The point before each input, from the oldest held.
        self._held: set[int] = set()
        self.end: Point = (None, 0, 0)

    def __len__(self) -> int:
        return len(self._heap)

    def still_held(self, number: int) -> bool:
        return (self._key(number), number) > self._last_given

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
        """Shuffle what is left anew: by key, the last inputs would always come last.

        It is kept in reverse, since `drain` pops from the end.
        """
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
