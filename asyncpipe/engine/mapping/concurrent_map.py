"""Runs a map's calls concurrently on any executor, within limits on calls and memory."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any, TypeAlias, cast

from asyncpipe.engine.concurrency.signal import LoopSignal
from asyncpipe.engine.concurrency.tasks import Scope, was_cancelled
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Item, Items, Origin
from asyncpipe.engine.mapping.executors import ChunkExecutor, Executor, LoopExecutor
from asyncpipe.engine.mapping.steps import CHUNK_BYTES, Outcomes, Pending
from asyncpipe.engine.sizes import estimate_size
from asyncpipe.engine.stats import StageCounters

# The size assumed for a result until one is seen, so that a small budget holds from the start.
_FIRST_GUESS_BYTES = 4 << 20
# One runner can make any number of calls that don't suspend, so only a few are woken at a time.
_MAX_WAKING = 4
# Buffering more finished results than this gains nothing, whatever the budget.
_AMPLE_BYTES = 8 << 20
_STEADY_FROM = 32  # With this many calls running, new ones start at an even rate.
_CALLS_PER_ROUND, _MAX_ROUNDS = 64, 4
_QUICK_SECONDS, _MOST_QUICK_ITEMS = 0.002, 64  # For calls that use up their input within this time.
_SPARE_STATS = StageCounters()  # For calls outside any stage. Nothing reads it.

_Input: TypeAlias = tuple[Any, Cursor, Origin, int]  # An item and its size.


class _Chunk:
    """The items of one call. `_new_chunk` sets its fields, since an `__init__` is slow."""

    __slots__ = ("results", "size")
    results: list[Item[Any]] | Exception | None  # Last first, to be popped. None until it ends.
    size: int  # Of its results, or until then what has been reserved for them.


# A call's first item, its number of items, its chunk, and when it began if it is traced.
_Call: TypeAlias = tuple[Origin, int, _Chunk, float | None]

# The map whose runner the current task is, and that runner's number.
_running: ContextVar[tuple["ConcurrentMap", int] | None] = ContextVar("asyncpipe_runner")
_inline_stats: ContextVar[StageCounters] = ContextVar("asyncpipe_stats", default=_SPARE_STATS)


def running_stats() -> StageCounters:
    """The counters of the stage whose async function is calling, or else spare ones."""
    running = _running.get(None)
    return _inline_stats.get() if running is None else running[0]._stats


def context_for(stats: StageCounters) -> contextvars.Context:
    """For async calls that run without a task, to isolate their context variables as one would."""
    context = contextvars.copy_context()
    context.run(_inline_stats.set, stats)
    context.run(_running.set, None)
    return context


async def reserve_result_bytes(size: int, before_waiting: Callable[[], None]) -> None:
    """For a call in an ordered map that knows its result's size: waits until that much is free."""
    running = _running.get()
    assert running is not None
    await running[0]._reserve(running[1], size, before_waiting)


@dataclass(eq=False, repr=False)
class ConcurrentMap:
    """A feeder reads the input, long-lived runners take chunks of it, and `outcomes` delivers.

    Inputs and results each get half of the stage's memory, so that neither can starve the other.
    A chunk always starts when none is ahead of it, so the budget can't deadlock.
    """

    _ctx: Context
    _executor: Executor
    _stats: StageCounters
    _ordered: bool
    _weigh_input: Callable[[Any], int]

    def __post_init__(self) -> None:
        self._max_bytes = self._ctx.stage_memory // 2

        self._waiting: deque[_Input] = deque()
        self._input_bytes = 0  # Of the items that are waiting or running.
        self._waiting_bytes = 0
        self._refills_below = 0  # With fewer items waiting than this, the feeder is woken.
        self._input_ended = False
        self._input_error: Exception | None = None
        self._room = LoopSignal()

        self._chunks: deque[_Chunk] = deque()  # In the order of delivery.
        self._started = 0  # Chunks that are running, or finished and not delivered.
        self._running_chunks = self._running_items = 0
        self._result_bytes = 0
        self._estimate = _FIRST_GUESS_BYTES
        self._measured = False
        self._progress = LoopSignal()
        self._delivered = LoopSignal()

        self._under_way: dict[int, _Call] = {}  # By runner, oldest first.
        self._runners = 0
        self._waking = 0
        self._latest_runner = 0  # The last to start a chunk.
        self._idle: list[asyncio.Future[None]] = []
        self._stats.watch(self)

    def __len__(self) -> int:
        return sum(len(c.results) for c in list(self._chunks) if isinstance(c.results, list))

    def fullness(self) -> float:
        ready = (self._started - self._running_chunks) / self._executor.look_ahead
        return max(ready, self._result_bytes / max(1, min(self._max_bytes, _AMPLE_BYTES)))

    def starved(self) -> bool:
        return self._progress.awaited or 0 in self._under_way

    def under_way(self) -> tuple[Origin, int] | None:
        oldest = next(iter(self._under_way.copy().values()), None)
        return None if oldest is None else oldest[:2]

    async def outcomes(self, items: Items[Any], begun: Item[Any] | None = None) -> Outcomes:
        """Takes over closing `items`.

        `begun` comes first. It is a call that was started in this task, and must finish in it.
        """
        with self._ctx.background() as scope:
            scope.spawn(self._feed, scope, items)
            if isinstance(self._executor, LoopExecutor):
                scope.spawn(self._executor.widen_if_silent, partial(self._use_new_slots, scope))
            if begun is not None:
                yield iter([await self._finish_begun(scope, *begun)])
            while True:
                if not self._can_deliver():
                    started, had_work = perf_counter(), self._has_work()
                    await self._progress.wait(self._can_deliver)
                    self._stats.wait_s += (waited := perf_counter() - started)
                    self._stats.excused_wait_s += 0 if had_work or self._has_work() else waited
                if not self._chunks:
                    break
                yield self._ready(scope)
        if self._input_error is not None:
            try:
                raise self._input_error
            finally:
                self._input_error = None  # Its traceback refers to this map.

    def _ready(self, scope: Scope) -> Iterator[Item[Any]]:
        """The results at the front. A chunk counts toward the limits until its turn comes."""
        executor, chunks = self._executor, self._chunks
        while chunks and (results := chunks[0].results) is not None:
            if type(results) is not list:
                try:
                    raise cast(Exception, results)
                finally:
                    results = chunks[0].results = None  # Its traceback refers to this map.
            self._started -= 1
            self._result_bytes -= chunks.popleft().size
            if self._running_chunks < executor.concurrency and self._waking < _MAX_WAKING:
                self._wake_runner(scope)
            if self._delivered.waiters:
                self._delivered.notify()
            while results:
                yield results.pop()

    def _has_work(self) -> bool:
        """Whether it is waiting for its own calls, and not for input."""
        busy = self._running_chunks >= self._executor.concurrency
        return busy or bool(self._waiting) or (self._input_ended and self._started > 0)

    async def _finish_begun(
        self, scope: Scope, call: Pending, cursor: Cursor, origin: Origin
    ) -> Item[Any]:
        self._running_chunks = self._started = 1
        self._under_way[0] = origin, 1, _Chunk(), (started := perf_counter())
        try:
            outcome = await self._executor.call(call, origin)
        finally:
            del self._under_way[0]
            if self._stats.trace is not None:
                self._stats.trace(0, started, perf_counter())
        self._stats.wait_s += perf_counter() - started
        if was_cancelled():
            raise asyncio.CancelledError  # The function has swallowed it.
        self._running_chunks -= 1
        self._started -= 1
        self._wake_runner(scope)
        return outcome, cursor, origin

    def _can_deliver(self) -> bool:
        if self._chunks:
            return self._chunks[0].results is not None
        return self._input_ended and not self._waiting and not self._started

    async def _feed(self, scope: Scope, items: Items[Any]) -> None:
        executor, stats = self._executor, self._stats
        waiting, weigh = self._waiting, self._weigh_input
        few_bytes = min(self._max_bytes, CHUNK_BYTES)
        quick = wanted = 0  # It reads `quick` more items than the runners could take at once.
        try:
            async with aclosing(items):
                async for value, cursor, origin in items:
                    size = weigh(value)
                    waiting.append((value, cursor, origin, size))
                    self._input_bytes += size
                    self._waiting_bytes += size
                    del value
                    if self._running_chunks < executor.concurrency and self._waking < _MAX_WAKING:
                        self._wake_runner(scope)
                    if len(waiting) < wanted and self._input_bytes < few_bytes:
                        continue
                    if not self._has_room():
                        started, done = perf_counter(), stats.items
                        await self._room.wait(self._has_room)
                        # Being woken costs more than a quick call, so then it reads further.
                        is_quick = perf_counter() - started < _QUICK_SECONDS
                        most = self._ctx.scaled(_MOST_QUICK_ITEMS) if is_quick else 0
                        most = most if executor.chunk == 1 else 0  # A chunk is enough.
                        quick = min(quick + stats.items - done, most)
                    wanted = self._refills_below + quick
        except Exception as error:
            self._input_error = error  # Raised after the items before it.
        self._input_ended = True
        self._progress.notify()

    def _has_room(self) -> bool:
        wanted = self._refills_below = self._executor.concurrency * self._executor.chunk
        if len(self._waiting) >= self._executor.chunk and self._waiting_bytes >= CHUNK_BYTES:
            return False
        return len(self._waiting) < wanted and (
            self._input_bytes < self._max_bytes or not self._input_bytes
        )

    def _can_start(self) -> bool:
        executor, running = self._executor, self._running_chunks
        if not self._waiting or running >= executor.concurrency:
            return False
        if not self._started:
            return True
        finished, held = self._started - running, self._result_bytes
        coming = self._running_items * self._estimate
        if self._started >= executor.look_ahead or held + coming + self._estimate > self._max_bytes:
            return False
        if running >= _STEADY_FROM:
            held += coming
            # Lower the limit gradually as results pile up. Starting and stopping calls in bursts
            # would trigger the garbage collector again and again.
            room = 1 - finished / executor.look_ahead
            if running >= executor.concurrency * room * room and self._can_deliver():
                return False
        if held < _AMPLE_BYTES or finished < 2:
            return True
        # Enough is buffered, unless a slow call at the front is holding up the next stage. Then go
        # on for one round of calls, or several if there are hundreds and one is always slow.
        rounds = min(max(1, executor.concurrency // _CALLS_PER_ROUND), _MAX_ROUNDS)
        gathered = finished >= rounds * executor.concurrency
        plenty = gathered and self._result_bytes >= 2 * _AMPLE_BYTES
        return not (plenty or self._can_deliver())

    def _use_new_slots(self, scope: Scope) -> None:
        self._room.notify()
        self._wake_runner(scope)

    def _wake_runner(self, scope: Scope) -> None:
        """Wake or start a runner, if there is work for it. Each one wakes the next."""
        if self._waking >= _MAX_WAKING or not self._can_start():
            return
        if self._idle:
            if not (wake := self._idle.pop()).done():
                self._waking += 1
                wake.set_result(None)
        elif self._runners < self._executor.concurrency:
            self._runners += 1
            self._waking += 1
            scope.spawn(self._run, scope, self._runners)

    async def _run(self, scope: Scope, runner: int) -> None:
        _running.set((self, runner))
        executor, pacer = self._executor, self._ctx.pacer
        self._waking -= 1
        while not scope.cancelled:  # A user's function may have swallowed the cancellation.
            if not self._can_start():
                self._room.notify()
                self._idle.append(asyncio.Future())
                await self._idle[-1]
                self._waking -= 1
                continue
            self._latest_runner = runner
            self._running_chunks += 1
            chunk = self._new_chunk()
            if executor.chunk > 1:
                await self._run_several(scope, runner, chunk)
            else:  # In place, since one more coroutine would add much to a quick call.
                value, cursor, origin, size = self._waiting.popleft()
                self._waiting_bytes -= size
                self._begin_call(scope, runner, chunk, origin, 1)
                try:
                    value = await executor.call(value, origin)
                except Exception as error:
                    self._end_call(runner, error)
                else:
                    self._input_bytes -= size
                    self._end_call(runner, [(value, cursor, origin)], estimate_size(value))
                del value, cursor
            self._running_chunks -= 1
            # If another runner has started a call meanwhile, this one has already given way.
            if self._latest_runner == runner and pacer.due():
                await pacer.pause()

    async def _run_several(self, scope: Scope, runner: int, chunk: _Chunk) -> None:
        count = self._affordable(min(self._executor.chunk, len(self._waiting)))
        inputs = [self._waiting.popleft() for _ in range(count)]
        self._waiting_bytes -= sum([each[3] for each in inputs])
        while True:
            self._begin_call(scope, runner, chunk, inputs[0][2], count)
            try:
                outcomes = await cast(ChunkExecutor, self._executor).run(
                    [(i[0], i[2]) for i in inputs[:count]]
                )
            except Exception as error:
                self._end_call(runner, error)
                return
            done = len(outcomes)
            self._input_bytes -= sum([each[3] for each in inputs[:done]])
            results = [(outcome, i[1], i[2]) for outcome, i in zip(outcomes, inputs, strict=False)]
            self._end_call(runner, results[::-1], sum(map(estimate_size, outcomes)))
            del inputs[:done], outcomes, results
            if not inputs:
                return
            # The results were larger than expected. The other inputs wait for room, in order.
            chunk = self._new_chunk(after=chunk)
            self._room.notify()
            await self._delivered.wait(partial(self._can_continue, chunk))
            count = self._affordable(len(inputs))

    async def _reserve(self, runner: int, size: int, before_waiting: Callable[[], None]) -> None:
        chunk = self._under_way[runner][2]

        def fits() -> bool:
            return self._result_bytes + size <= self._max_bytes or self._chunks[0] is chunk

        if size > self._estimate:  # That much is already reserved for each running call.
            if not fits():
                before_waiting()
                await self._delivered.wait(fits)
            self._result_bytes += size - chunk.size
            chunk.size = size

    def _new_chunk(self, after: _Chunk | None = None) -> _Chunk:
        chunk = _Chunk()
        chunk.results, chunk.size = None, 0
        self._started += 1
        if self._ordered:
            if after is None:
                self._chunks.append(chunk)
            else:
                self._chunks.insert(self._chunks.index(after) + 1, chunk)
        return chunk

    def _begin_call(
        self, scope: Scope, runner: int, chunk: _Chunk, origin: Origin, count: int
    ) -> None:
        self._running_items += count
        if self._running_chunks < self._executor.concurrency and self._waking < _MAX_WAKING:
            self._wake_runner(scope)
        if self._room.waiters and len(self._waiting) < self._refills_below:
            self._room.notify()
        started = perf_counter() if self._stats.trace else None
        self._under_way[runner] = origin, count, chunk, started

    def _end_call(self, runner: int, results: list[Item[Any]] | Exception, size: int = 0) -> None:
        _, count, chunk, started = self._under_way.pop(runner)
        if started is not None and self._stats.trace:
            self._stats.trace(runner, started, perf_counter())
        self._running_items -= count
        self._result_bytes += size - chunk.size
        chunk.results, chunk.size = results, size
        if size != self._estimate * count and isinstance(results, list):
            self._update_estimate(size // len(results))
        if not self._ordered:
            self._chunks.append(chunk)
        if self._progress.waiters and self._chunks[0] is chunk:
            self._progress.notify()

    def _can_continue(self, chunk: _Chunk) -> bool:
        return self._free_bytes() >= self._estimate or not self._chunks or self._chunks[0] is chunk

    def _free_bytes(self) -> int:
        return self._max_bytes - self._result_bytes - self._running_items * self._estimate

    def _affordable(self, count: int) -> int:
        return max(1, min(count, min(self._free_bytes(), CHUNK_BYTES) // self._estimate))

    def _update_estimate(self, size: int) -> None:
        """Raises the estimated size of a result at once, and lowers it slowly."""
        remembered = (7 * self._estimate + size) // 8 if self._measured else 1
        self._estimate = max(size, remembered, 1)
        self._measured = True
