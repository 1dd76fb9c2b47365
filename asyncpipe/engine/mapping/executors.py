"""The executors on which the concurrent map runs a job: the event loop, or threads."""

import asyncio
from collections.abc import Callable
from time import perf_counter
from types import CoroutineType
from typing import Any, Protocol

from asyncpipe.engine.concurrency.signal import LoopSignal
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Origin, is_batch
from asyncpipe.engine.mapping.steps import (
    Dropped,
    Failure,
    Job,
    Pending,
    Report,
    Step,
    Task,
    is_interruption,
)
from asyncpipe.engine.mapping.tuning import FIRST_LIMIT, Tuner
from asyncpipe.engine.randomness import PassKey, current_call

# The seconds of work to aim for in one task, and the most items in it. Handing a task over costs
# this process up to a millisecond.
_SAMPLE_CHUNKS = 0.01, 64
_BATCH_CHUNKS = 0.05, 8
_SILENCE_TICK, _SILENT_TICKS = 0.05, 3
_set_call = current_call.set  # Python looks up a method of an imported name the slow way.


class Executor(Protocol):
    @property
    def chunk(self) -> int:
        """How many items a task should hold. All three values may change as it runs."""

    @property
    def concurrency(self) -> int:
        """How many tasks may be running."""

    @property
    def look_ahead(self) -> int:
        """How many tasks may be running or finished, ahead of the consumer."""

    async def call(self, value: Any, origin: Origin) -> Any:
        """One item's outcome. Raising ends the pass, despite `on_error`."""


class ChunkExecutor(Executor, Protocol):
    """One whose `chunk` may be over 1."""

    async def run(self, task: Task) -> list[Any]:
        """Outcomes for the first one or more items."""


class LoopExecutor:
    """Awaits an async function. It leaves `current_call` set in the task that it runs in."""

    def __init__(
        self, ctx: Context, step: Step, concurrency: int | None, may_overload: bool
    ) -> None:
        self.chunk = 1
        self._tuner: Tuner | None = None
        if concurrency is None:
            self._tuner = tuner = ctx.memo.tuners.setdefault(step.name, Tuner())
            tuner.begin_pass()
        self._set(concurrency or tuner.limit)
        self._may_overload = may_overload
        self._misuse: Failure | None = None
        self._running = 0
        self._crowded_at = 0.0  # When over FIRST_LIMIT calls were last running.
        self._freed = LoopSignal()
        self._key = ctx.key
        self._connections = ctx.connections
        self._step = step
        self._stats = ctx.stats[step.name]

    async def call(self, value: Any, origin: Origin) -> Any:
        if self._running >= self.concurrency:  # A retry, just after the tuner has backed off.
            await self._freed.wait(lambda: self._running < self.concurrency)
        if self._misuse is not None:  # Further calls would fail too, and might block the loop.
            return self._misuse
        started = perf_counter()
        self._running += 1
        if self._running > FIRST_LIMIT:
            self._crowded_at = started
        step = self._step
        try:
            if type(value) is Pending:
                if value.call is not None:
                    _set_call(value.call)
                value, outcome = value.value, value.awaitable
            else:
                _set_call([self._key, step.number, None if step.grouped else origin, None])
                if step.before is not None:
                    step.before(self._key, step.number, origin)
                outcome = step.fn(value if step.whole else step.argument(value))
            if type(outcome) is CoroutineType or step.is_awaitable(outcome):
                outcome = await outcome
            if not step.whole or type(outcome) is Failure:
                outcome = step.outcome(value, outcome)
        except BaseException as error:
            if is_interruption(error):
                raise
            outcome = Failure(step.name, error, value, origin)
        finally:
            self._running -= 1
            if self._freed.waiters:
                self._freed.notify()
        self._stats.busy_s += (seconds := perf_counter() - started)
        if self._tuner is not None and self._tuner.note(seconds):
            self._set(self._tuner.limit)
        if type(outcome) is Failure:
            self._note_failure(outcome, crowded=self._crowded_at >= started)
            try:
                return outcome
            finally:
                del self, outcome  # The failure's traceback refers to this frame.
        if type(outcome) is not Dropped:
            self._stats.items += 1
        return outcome

    def _note_failure(self, failure: Failure, crowded: bool) -> None:
        if failure.final:
            self._misuse = failure
        elif self._tuner is not None and self._may_overload:
            self._tuner.note_failure(crowded)
            self._set(self._tuner.limit)
            if crowded:
                failure.advice = (
                    f"Tuning had over {FIRST_LIMIT} calls running. If that is too many for a "
                    "service, set concurrency=, or retries= if a call may be made twice."
                )

    async def widen_if_silent(self, on_widened: Callable[[], None]) -> None:
        """Few reads start at first, so the first batch is quick. If none returns, start more."""
        tuner, ticks = self._tuner, 0
        while tuner is not None and not (self._may_overload or tuner.answered):
            if ticks == _SILENT_TICKS:
                tuner.widen()
                self._set(tuner.limit)
                on_widened()
                return
            ticks = ticks + 1 if self._running and not self._connections.opening else 0
            await asyncio.sleep(_SILENCE_TICK)

    def _set(self, concurrency: int) -> None:
        self.concurrency = concurrency
        self.look_ahead = 8 * concurrency  # Network calls have a long slow tail.


class ThreadExecutor:
    """Makes a blocking call in a thread: to the job itself, or to a worker process that runs it.

    Quick items travel in chunks, so that the hand-over costs little beside the work.
    """

    def __init__(
        self,
        ctx: Context,
        job: Job,
        call: Callable[[PassKey, Task], Report],
        concurrency: int,
        look_ahead: int,
        spare_threads: int = 0,
        owner: str | None = None,
    ) -> None:
        """Stages with the same `owner` share their threads."""
        self.concurrency = concurrency
        self.look_ahead = look_ahead
        self.chunk = 1
        # In a wide mix every input would pay for a slow ramp, and chunks are capped there anyway.
        self._growth = 2 if ctx.input_budget is None else 16
        self._key = ctx.key
        self._call = call
        self._batched = job.batched
        self._stats = [ctx.stats[step.name] for step in job.steps]
        self._threads = ctx.threads_for(owner or job.steps[0].name, concurrency + spare_threads)

    async def call(self, value: Any, origin: Origin) -> Any:
        return (await self.run([(value, origin)]))[0]

    async def run(self, task: Task) -> list[Any]:
        report = await self._report(task)
        for stats, items, busy_s in zip(self._stats, report.items, report.busy_s, strict=True):
            stats.items += items
            stats.busy_s += busy_s
        if self._batched or not is_batch(task[0][1]):
            seconds, most = _BATCH_CHUNKS if self._batched else _SAMPLE_CHUNKS
            ideal = seconds * len(report.outcomes) / max(sum(report.busy_s), 1e-9)
            self.chunk = max(1, min(int(ideal), self._growth * self.chunk, most))
        outcomes, report.outcomes = report.outcomes, []  # A failure's frames refer to the report.
        return outcomes

    async def _report(self, task: Task) -> Report:
        return await self._threads.run(self._call, self._key, task)
