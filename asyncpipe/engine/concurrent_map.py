"""The one bounded map, behind which every executor runs."""

import asyncio
from collections import deque
from contextlib import aclosing
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.executors import Executor
from asyncpipe.engine.items import Cursor, Item, Items, Origin
from asyncpipe.engine.signal import Signal
from asyncpipe.engine.sizes import weigh
from asyncpipe.engine.stats import StageStats
from asyncpipe.engine.tasks import Scope

# Assumed for a result until one has been seen, so that a small budget holds from the start.
_FIRST_GUESS_BYTES = 4 << 20
_CHUNK_BYTES = 4 << 20
# One runner gets through any number of calls that don't suspend, so waking them all is waste.
_MAX_WAKING = 4


@dataclass(slots=True, eq=False)
class _Chunk:
    places: list[tuple[Cursor, Origin]]
    outcomes: list[Any] | None = None
    error: Exception | None = None
    size: int = 0


class ConcurrentMap:
    """A feeder reads the input, long-lived runners take chunks of it, and `outcomes` hands on.

    Inputs and results each get half of the stage's memory, so that neither can starve the other.
    A chunk always starts when none is ahead of it, so the budget can't deadlock.
    """

    def __init__(self, ctx: Context, executor: Executor, stats: StageStats, ordered: bool) -> None:
        self._ctx = ctx
        self._executor = executor
        self._stats = stats
        self._ordered = ordered
        self._max_bytes = ctx.share // 2

        self._waiting: deque[tuple[Item[Any], int]] = deque()
        self._input_bytes = 0  # Of the items that are waiting or running.
        self._input_ended = False
        self._input_error: Exception | None = None
        self._room = Signal()

        self._chunks: deque[_Chunk] = deque()  # In the order in which they will be handed on.
        self._started = 0  # Chunks that are running, or finished and not handed on.
        self._running_items = 0
        self._result_bytes = 0
        self._estimate = _FIRST_GUESS_BYTES
        self._measured = False
        self._progress = Signal()

        self._runners = 0
        self._waking = 0
        self._idle: list[asyncio.Future[None]] = []
        stats.watch(self)

    def __len__(self) -> int:
        return sum(len(chunk.outcomes or ()) for chunk in list(self._chunks))

    async def outcomes(self, items: Items[Any]) -> Items[Any]:
        """Each item with its outcome in place of its value. Takes over closing `items`."""
        with self._ctx.background() as scope:
            scope.spawn(self._feed, scope, items)
            while True:
                if not self._can_hand_on():
                    started = perf_counter()
                    await self._progress.wait(self._can_hand_on)
                    self._stats.wait_s += perf_counter() - started
                if not self._chunks:
                    break
                chunk = self._chunks.popleft()
                if chunk.error is not None:
                    raise chunk.error
                self._started -= 1
                self._result_bytes -= chunk.size
                self._recruit(scope)
                for outcome, place in zip(chunk.outcomes or (), chunk.places, strict=True):
                    yield outcome, place[0], place[1]
        if self._input_error is not None:
            raise self._input_error

    def _can_hand_on(self) -> bool:
        if self._chunks:
            return self._chunks[0].outcomes is not None
        return self._input_ended and not self._waiting and not self._started

    async def _feed(self, scope: Scope, items: Items[Any]) -> None:
        try:
            async with aclosing(items):
                async for item in items:
                    size = weigh(item[0])
                    self._waiting.append((item, size))
                    self._input_bytes += size
                    del item
                    self._recruit(scope)
                    if not self._has_room():
                        await self._room.wait(self._has_room)
        except Exception as error:
            self._input_error = error  # Raised in its turn, after the items before it.
        self._input_ended = True
        self._progress.notify()

    def _has_room(self) -> bool:
        wanted = self._executor.concurrency * self._executor.chunk
        return len(self._waiting) < wanted and (
            self._input_bytes < self._max_bytes or not self._input_bytes
        )

    def _can_start(self) -> bool:
        if not self._waiting:
            return False
        expected = self._result_bytes + (self._running_items + 1) * self._estimate
        return not self._started or (
            self._started < self._executor.look_ahead and expected <= self._max_bytes
        )

    def _recruit(self, scope: Scope) -> None:
        """Wake or start a runner, if there is work for it. Each one recruits the next."""
        if self._waking >= _MAX_WAKING or not self._can_start():
            return
        if self._idle:
            if not (wake := self._idle.pop()).done():
                self._waking += 1
                wake.set_result(None)
        elif self._runners < self._executor.concurrency:
            self._runners += 1
            self._waking += 1
            scope.spawn(self._run, scope)

    async def _run(self, scope: Scope) -> None:
        pacer = self._ctx.pacer
        while not scope.cancelled:
            self._waking -= 1
            while self._can_start() and not scope.cancelled:
                await self._run_chunk(scope)
                if pacer.due():
                    await pacer.pause()
            if not scope.cancelled:  # A user's function may have swallowed the cancellation.
                self._idle.append(asyncio.get_running_loop().create_future())
                await self._idle[-1]

    async def _run_chunk(self, scope: Scope) -> None:
        count = self._chunk_size()
        task, places, input_bytes = [], [], 0
        for _ in range(count):
            (value, cursor, origin), size = self._waiting.popleft()
            task.append((value, origin))
            places.append((cursor, origin))
            input_bytes += size
        chunk = _Chunk(places)
        if self._ordered:
            self._chunks.append(chunk)
        self._started += 1
        self._running_items += count
        self._recruit(scope)
        self._room.notify()

        try:
            chunk.outcomes = await self._executor.run(task)
        except Exception as error:
            chunk.outcomes, chunk.error = [], error

        chunk.size = sum(map(weigh, chunk.outcomes))
        self._learn(chunk.size // count)
        self._result_bytes += chunk.size
        self._running_items -= count
        self._input_bytes -= input_bytes
        if not self._ordered:
            self._chunks.append(chunk)
        self._room.notify()
        if self._chunks[0] is chunk:
            self._progress.notify()

    def _chunk_size(self) -> int:
        if self._executor.chunk == 1:
            return 1
        free = self._max_bytes - self._result_bytes - self._running_items * self._estimate
        affordable = min(free, _CHUNK_BYTES) // self._estimate
        return max(1, min(self._executor.chunk, len(self._waiting), affordable))

    def _learn(self, size: int) -> None:
        """Believe a larger size at once, and a smaller one slowly."""
        remembered = (7 * self._estimate + size) // 8 if self._measured else 1
        self._estimate = max(size, remembered, 1)
        self._measured = True
