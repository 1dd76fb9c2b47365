"""One run of a plan: the task that owns all of its work, and the queue that the consumer reads."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Generic

import anyio

from asyncpipe.engine.concurrency.queue import Queue
from asyncpipe.engine.concurrency.resources import Connections
from asyncpipe.engine.concurrency.signal import Signal
from asyncpipe.engine.concurrency.tasks import Pacer, Tasks
from asyncpipe.engine.context import Context, Settings, current_pass, io_threads
from asyncpipe.engine.items import Items, T
from asyncpipe.engine.skips import refuse_empty_epoch
from asyncpipe.errors import Error

_anyio_loaded = threading.Event()


def _load_anyio() -> None:
    """anyio imports its asyncio backend on first use, which would block a caller's loop 20 ms."""
    anyio.run(anyio.sleep, 0)
    _anyio_loaded.set()


@dataclass(eq=False, repr=False)
class Run(Generic[T]):
    """It does not refer to the consumer's iterator, so a dropped iterator is collected at once."""

    settings: Settings
    produce: Callable[[Context], Items[T]]
    output: Queue[T]
    feeder: "Run[Any] | None" = None  # On the same loop. This run reads it, and stops it too.
    prepare: Callable[[Context], Awaitable[None]] | None = None

    def __post_init__(self) -> None:
        self.pacer = Pacer(self.settings.on_callers_loop)
        self.failed = False
        self.halted = False  # Stopped by the program's exit, and not by its consumer.
        self.finished = False
        self.loop: asyncio.AbstractEventLoop | None = None
        self._stopping = False
        self._complete = False
        self._error: BaseException | None = None
        self._changed = Signal()

    @property
    def stopping(self) -> bool:
        return self._stopping and not self.finished

    def start(self, connections: Connections | None, on_finish: Callable[[], object]) -> None:
        """Begin on the running loop. Without `connections`, the run opens and closes its own."""
        self.loop = asyncio.get_running_loop()
        self._task = self.loop.create_task(self._main(connections), name="asyncpipe")
        # A callback, because a task that is cancelled before its first step runs no `finally`.
        self._task.add_done_callback(lambda task: self._finish(task, on_finish))

    def stop(self, reason: str) -> None:
        """End the pass, from any thread. Reading on raises an error that gives `reason`."""
        self.output.abandon(reason)
        self._stopping = True
        self._changed.notify()

    async def give_way(self) -> None:
        """Yield to the event loop. A consumer that never waits would starve the stages on it."""
        started = perf_counter()
        await self.pacer.pause()
        self.output.stats.wait_s += perf_counter() - started

    async def wait(self) -> None:
        await self._changed.wait(lambda: self.finished)

    async def _main(self, shared: Connections | None) -> None:
        if not _anyio_loaded.is_set():
            await io_threads(self.settings.resources).run(_load_anyio)
        connections = shared or Connections()
        try:
            async with anyio.create_task_group() as group:
                tasks = Tasks(group)
                try:
                    with tasks.scope() as scope:
                        ctx = Context(self.settings, tasks, connections, self.pacer)
                        scope.spawn(self._fill, ctx)
                        await self._changed.wait(lambda: self._stopping)
                finally:
                    self._stop_feeder()
                    await tasks.aclose()
            if self.feeder is not None:
                await self.feeder.wait()
        finally:
            if shared is None:
                await connections.aclose()

    def _stop_feeder(self) -> None:
        if self.feeder is not None:
            self.feeder.stop("The pass that it fed has ended.")

    async def _fill(self, ctx: Context) -> None:
        current_pass.set(ctx)
        try:
            if self.prepare is not None:
                await self.prepare(ctx)
            await self.output.fill(self.produce(ctx))
            if self.settings.fresh and not self.output.used:
                refuse_empty_epoch(ctx)
        except Exception as error:
            self._error = error
        finally:
            ctx.loop = None
        self._complete = self._stopping = True
        self._changed.notify()

    def _finish(self, task: asyncio.Task[None], on_finish: Callable[[], object]) -> None:
        """The consumer learns of the end only now, when no task of the run is left."""
        del self._task
        self._stop_feeder()
        crash = None if task.cancelled() else task.exception()
        while isinstance(crash, BaseExceptionGroup):
            crash = crash.exceptions[0]
        error, self._error = self._error or crash, None
        if error is None and not self._complete:
            error = Error("The pass was cancelled from outside, as when its event loop ends.")
        self.output.end(error)
        self.failed, self.finished = error is not None, True
        on_finish()
        self._changed.notify()
