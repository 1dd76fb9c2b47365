"""The places where the concurrent map can run a job."""

from collections.abc import Callable
from time import perf_counter
from typing import Any, Protocol

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import is_batch
from asyncpipe.engine.randomness import PassKey
from asyncpipe.engine.steps import Dropped, Failure, Job, Report, Step, Task
from asyncpipe.engine.threads import Threads

_TASK_SECONDS = 0.01
_MAX_CHUNK = 64


class Executor(Protocol):
    concurrency: int  # Tasks that may be running.
    look_ahead: int  # Tasks that may be running or finished, ahead of the consumer.
    chunk: int  # Items that one task should hold, for now.

    async def run(self, task: Task) -> list[Any]:
        """Outcomes for the first one or more items. Raising ends the pass, despite `on_error`."""


class LoopExecutor:
    """Awaits an async function."""

    chunk = 1

    def __init__(self, ctx: Context, step: Step, concurrency: int) -> None:
        self.concurrency = concurrency
        self.look_ahead = 8 * concurrency  # Network calls have a long slow tail.
        self._key = ctx.key
        self._step = step
        self._stats = ctx.stats[step.name]

    async def run(self, task: Task) -> list[Any]:
        started = perf_counter()
        outcome = await self._step.acall(self._key, *task[0])
        self._stats.busy_s += perf_counter() - started
        if type(outcome) is not Failure and type(outcome) is not Dropped:
            self._stats.items += 1
        return [outcome]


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
    ) -> None:
        self.concurrency = concurrency
        self.look_ahead = look_ahead
        self.chunk = 1
        self._key = ctx.key
        self._call = call
        self._stats = [ctx.stats[step.name] for step in job.steps]
        self._threads = ctx.resources.get(
            f"threads of {job.steps[0].name}", lambda: Threads(concurrency + spare_threads)
        )

    async def run(self, task: Task) -> list[Any]:
        report = await self._threads.run(self._call, self._key, task)
        for stats, items, busy_s in zip(self._stats, report.items, report.busy_s, strict=True):
            stats.items += items
            stats.busy_s += busy_s
        if not is_batch(task[0][1]):  # A batch is a chunk already.
            ideal = _TASK_SECONDS * len(report.outcomes) / max(sum(report.busy_s), 1e-9)
            self.chunk = max(1, min(int(ideal), 2 * self.chunk, _MAX_CHUNK))
        return report.outcomes
