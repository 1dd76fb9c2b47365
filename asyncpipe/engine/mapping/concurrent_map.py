"""Runs a map's calls concurrently on any executor, within limits on calls and memory."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any, TypeAlias

from asyncpipe.engine.concurrency.signal import Signal
from asyncpipe.engine.concurrency.tasks import Scope
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Item, Items, Origin
from asyncpipe.engine.mapping.executors import Executor, LoopExecutor
from asyncpipe.engine.mapping.steps import CHUNK_BYTES, Task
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
_SPARE_STATS = StageCounters()  # For calls outside any stage. Nothing reads it.

_Input: TypeAlias = tuple[Item[Any], int]  # With its size.


@dataclass(slots=True, eq=False)
class _Chunk:
    results: list[Item[Any]] | None = None
    error: Exception | None = None
    size: int = 0
    reserved: int = 0


# The map, and the chunk of it, that the current task is running.
_running: ContextVar[tuple["ConcurrentMap", _Chunk] | None] = ContextVar("asyncpipe_chunk")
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
        self._input_ended = False
        self._input_error: Exception | None = None
        self._room = Signal()

        self._chunks: deque[_Chunk] = deque()  # In the order of delivery.
        self._started = 0  # Chunks that are running, or finished and not delivered.
        self._running_chunks = self._running_items = 0
        self._result_bytes = 0
        self._estimate = _FIRST_GUESS_BYTES
        self._measured = False
        self._progress = Signal()
        self._delivered = Signal()

        self._under_way: dict[int, tuple[Origin, int]] = {}  # By runner, oldest first.
        self._runners = 0
        self._waking = 0
        self._idle: list[asyncio.Future[None]] = []
        self._stats.watch(self)

    def __len__(self) -> int:
        return sum(len(chunk.results or ()) for chunk in list(self._chunks))

    def fullness(self) -> float:
        ready = (self._started - self._running_chunks) / self._executor.look_ahead
        return max(ready, self._result_bytes / max(1, min(self._max_bytes, _AMPLE_BYTES)))

    def starved(self) -> bool:
        return self._progress.awaited or 0 in self._under_way

    def under_way(self) -> tuple[Origin, int] | None:
        return next(iter(self._under_way.copy().values()), None)

    async def outcomes(self, items: Items[Any], begun: Item[Any] | None = None) -> Items[Any]:
        """Each item with its outcome in place of its value. Takes over closing `items`.

        `begun` comes first. It is a call that was started in this task, and must finish in it.
        """
        with self._ctx.background() as scope:
            scope.spawn(self._feed, scope, items)
            if isinstance(self._executor, LoopExecutor):
                scope.spawn(self._executor.widen_if_silent, partial(self._use_new_slots, scope))
            if begun is not None:
                self._running_chunks = self._started = 1
                started = perf_counter()
                (outcome,) = await self._call(0, [(begun[0], begun[2])])
                self._stats.wait_s += perf_counter() - started
                if (task := asyncio.current_task()) is not None and task.cancelling():
                    raise asyncio.CancelledError  # The function has swallowed it.
                self._running_chunks, self._started = self._running_chunks - 1, self._started - 1
                self._wake_runner(scope)
                yield outcome, begun[1], begun[2]
            while True:
                if not self._can_deliver():
                    started, had_work = perf_counter(), self._has_work()
                    await self._progress.wait(self._can_deliver)
                    self._stats.wait_s += (waited := perf_counter() - started)
                    self._stats.excused_wait_s += 0 if had_work or self._has_work() else waited
                if not self._chunks:
                    break
                chunk = self._chunks.popleft()
                if chunk.error is not None:
                    raise chunk.error
                self._started -= 1
                self._result_bytes -= chunk.size
                self._wake_runner(scope)
                self._delivered.notify()
                # Idle runners, and connections that a call opened, still refer to the chunk.
                results, chunk.results = deque(chunk.results or ()), []
                while results:
                    yield results.popleft()
        if self._input_error is not None:
            try:
                raise self._input_error
            finally:
                self._input_error = None  # Its traceback refers to this map.

    def _has_work(self) -> bool:
        """Whether it is waiting for its own calls, and not for input."""
        busy = self._running_chunks >= self._executor.concurrency
        return busy or bool(self._waiting) or (self._input_ended and self._started > 0)

    async def _call(self, runner: int, task: Task) -> list[Any]:
        self._under_way[runner], started = (task[0][1], len(task)), perf_counter()
        try:
            return await self._executor.run(task)
        finally:
            del self._under_way[runner]
            if self._stats.trace is not None:
                self._stats.trace(runner, started, perf_counter())

    def _can_deliver(self) -> bool:
        if self._chunks:
            return self._chunks[0].results is not None
        return self._input_ended and not self._waiting and not self._started

    async def _feed(self, scope: Scope, items: Items[Any]) -> None:
        try:
            async with aclosing(items):
                async for item in items:
                    size = self._weigh_input(item[0])
                    self._waiting.append((item, size))
                    self._input_bytes += size
                    self._waiting_bytes += size
                    del item
                    self._wake_runner(scope)
                    if not self._has_room():
                        await self._room.wait(self._has_room)
        except Exception as error:
            self._input_error = error  # Raised after the items before it.
        self._input_ended = True
        self._progress.notify()

    def _has_room(self) -> bool:
        wanted = self._executor.concurrency * self._executor.chunk
        if len(self._waiting) >= self._executor.chunk and self._waiting_bytes >= CHUNK_BYTES:
            return False
        return len(self._waiting) < wanted and (
            self._input_bytes < self._max_bytes or not self._input_bytes
        )

    def _can_start(self) -> bool:
        if not self._waiting:
            return False
        if not self._started:
            return True
        executor, running = self._executor, self._running_chunks
        finished = self._started - running
        if running >= executor.concurrency:
            return False
        # Lower the limit gradually as results pile up. Starting and stopping calls in bursts
        # would trigger the garbage collector again and again.
        eased = executor.concurrency * (1 - finished / executor.look_ahead) ** 2
        if running >= _STEADY_FROM and running >= eased and self._can_deliver():
            return False
        coming = self._running_items * self._estimate if running >= _STEADY_FROM else 0
        if self._result_bytes + coming >= _AMPLE_BYTES and finished >= 2:
            # Enough is buffered, unless a slow call at the front is holding up the next stage. Then
            # go on for one round of calls, or several if there are hundreds and one is always slow.
            rounds = min(max(1, executor.concurrency // _CALLS_PER_ROUND), _MAX_ROUNDS)
            gathered = finished >= rounds * executor.concurrency
            plenty = gathered and self._result_bytes >= 2 * _AMPLE_BYTES
            if plenty or self._can_deliver():
                return False
        return self._started < executor.look_ahead and self._free_bytes() >= self._estimate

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
        pacer = self._ctx.pacer
        while not scope.cancelled:
            self._waking -= 1
            while self._can_start() and not scope.cancelled:
                self._running_chunks += 1
                await self._run_chunk(scope, runner)
                self._running_chunks -= 1
                if pacer.due():
                    await pacer.pause()
            if not scope.cancelled:  # A user's function may have swallowed the cancellation.
                self._idle.append(asyncio.get_running_loop().create_future())
                await self._idle[-1]

    async def _run_chunk(self, scope: Scope, runner: int) -> None:
        count = self._affordable(min(self._executor.chunk, len(self._waiting)))
        inputs = [self._waiting.popleft() for _ in range(count)]
        self._waiting_bytes -= sum([size for _, size in inputs])
        chunk = self._new_chunk(len(self._chunks))
        while True:
            _running.set((self, chunk))
            self._running_items += count
            self._wake_runner(scope)
            self._room.notify()
            try:
                outcomes = await self._call(runner, [(i[0], i[2]) for i, _ in inputs[:count]])
            except Exception as error:
                outcomes, chunk.error = [], error
            self._running_items -= count
            self._finish(chunk, inputs, outcomes)
            del inputs[: len(outcomes)], outcomes
            if not inputs or chunk.error is not None:
                return
            # The results were larger than expected. The other inputs wait for room, in order.
            chunk = self._new_chunk(self._chunks.index(chunk) + 1)
            await self._delivered.wait(partial(self._can_continue, chunk))
            count = self._affordable(len(inputs))

    async def _reserve(self, chunk: _Chunk, size: int, before_waiting: Callable[[], None]) -> None:
        def fits() -> bool:
            return self._result_bytes + size <= self._max_bytes or self._chunks[0] is chunk

        if size > self._estimate:  # That much is already reserved for each running call.
            if not fits():
                before_waiting()
                await self._delivered.wait(fits)
            chunk.reserved = size
            self._result_bytes += size

    def _new_chunk(self, index: int) -> _Chunk:
        chunk = _Chunk()
        self._started += 1
        if self._ordered:
            self._chunks.insert(index, chunk)
        return chunk

    def _finish(self, chunk: _Chunk, inputs: list[_Input], outcomes: list[Any]) -> None:
        chunk.results = []
        for outcome, (item, size) in zip(outcomes, inputs, strict=False):
            chunk.results.append((outcome, item[1], item[2]))
            chunk.size += estimate_size(outcome)
            self._input_bytes -= size
        self._update_estimate(chunk.size // max(1, len(outcomes)))
        self._result_bytes += chunk.size - chunk.reserved
        if not self._ordered:
            self._chunks.append(chunk)
        self._room.notify()
        if self._chunks[0] is chunk:
            self._progress.notify()

    def _can_continue(self, chunk: _Chunk) -> bool:
        return self._free_bytes() >= self._estimate or not self._chunks or self._chunks[0] is chunk

    def _free_bytes(self) -> int:
        return self._max_bytes - self._result_bytes - self._running_items * self._estimate

    def _affordable(self, count: int) -> int:
        if count == 1:
            return 1
        return max(1, min(count, min(self._free_bytes(), CHUNK_BYTES) // self._estimate))

    def _update_estimate(self, size: int) -> None:
        """Raises the estimated size of a result at once, and lowers it slowly."""
        remembered = (7 * self._estimate + size) // 8 if self._measured else 1
        self._estimate = max(size, remembered, 1)
        self._measured = True
