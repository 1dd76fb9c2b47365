"""The iterator over one pass of a loader."""

import os
import weakref
from typing import Any, Generic, Protocol, Self, TypeVar, cast

from asyncpipe.checkpoint.state import Position
from asyncpipe.engine.items import Origin
from asyncpipe.errors import Error
from asyncpipe.observe.monitor import Monitor
from asyncpipe.ops.order.prefetch import Prefetch
from asyncpipe.runtime import shutdown
from asyncpipe.runtime.epochs import EpochTracker
from asyncpipe.runtime.run import Run

T_co = TypeVar("T_co", covariant=True)

_FORKED = "This pass belongs to the parent process. Start a new loop over the loader here."


class PassHooks:
    """All that an adapter can add to a pass. Each is called on the consumer's thread."""

    def before_start(self) -> None:
        """The pass's epoch has not been chosen yet."""

    def extend(self, plan: Prefetch[Any]) -> Prefetch[Any]:
        """The stages to run, now that the position is set."""
        return plan

    def receive(self, value: Any, origin: Origin) -> Any:
        """What the consumer gets. If this raises, the item does not count as delivered."""
        return value

    def at_end(self, epochs: EpochTracker) -> None:
        """The pass has given its last item, and was not drained."""
        epochs.finish_epoch()


class PassRunner(Protocol):
    """What a pass needs of a `Runner`, where these are described."""

    monitor: Monitor

    def start(self, blocking: bool, hooks: PassHooks) -> tuple[Run[Any], Position]: ...
    def take(self, run: Run[Any], position: Position, hooks: PassHooks) -> tuple[Any] | None: ...
    def relabel(self, error: BaseException) -> None: ...
    def abandon(self, run: Run[Any] | None) -> None: ...
    def rewind(self, run: Run[Any]) -> bool: ...
    def close(self) -> None: ...
    async def aclose(self) -> None: ...


class Pass(Generic[T_co]):
    """One epoch's iterator. It only reads the last queue, so a cancelled `anext` loses nothing.

    It starts at its first item, and stops when it is dropped, as by `break`. A traceback through
    a method would keep it alive, so the methods that wait delete `self` on their way out.
    """

    def __init__(
        self, runner: PassRunner, hooks: PassHooks | None = None, *, owns_runner: bool = False
    ) -> None:
        self.position: Position | None = None  # None until the pass has started.
        self.over = False
        self._runner = runner
        self._hooks = hooks or PassHooks()
        self._owns_runner = owns_runner
        self._run: Run[T_co] | None = None
        self._closed = False

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        try:
            run = self._run or self._start(blocking=True)
            if not run.output.ready():
                self._check_can_wait(blocking=True)
                self._runner.monitor.block(run.output)
            if (item := self._take(run)) is None:
                raise StopIteration
            return item[0]
        except BaseException as error:
            if type(error) is Error and self._rewind_if_halted():
                return Pass.__next__(self)
            if self.over and self._owns_runner:
                self._runner.close()
            shutdown.end_daemon_thread_if_closed(error)
            raise
        finally:
            del self

    async def __anext__(self) -> T_co:
        try:
            run = self._run or self._start(blocking=False)
            if self._on_callers_loop and run.pacer.due():
                await run.give_way()
            if not run.output.ready():
                self._check_can_wait(blocking=False)
                await self._runner.monitor.wait(run.output)
            if (item := self._take(run)) is None:
                raise StopAsyncIteration
            return item[0]
        except Exception as error:
            if type(error) is Error and self._rewind_if_halted():
                return await Pass.__anext__(self)
            if self.over and self._owns_runner:
                await self._runner.aclose()
            shutdown.end_daemon_thread_if_closed(error)
            raise
        finally:
            del self

    def close(self) -> None:
        """End the pass now, as dropping the iterator does."""
        self._closed = True
        if self._run is not None:
            self._leave()
        if self._owns_runner:
            self._runner.close()

    async def aclose(self) -> None:
        """End the pass now, and wait for its tasks."""
        self._closed = True
        if self._run is not None:
            self._leave()
            await self._run.wait()
        if self._owns_runner:
            await self._runner.aclose()

    def _start(self, blocking: bool) -> Run[T_co]:
        if self._closed:
            raise Error(shutdown.PASS_CLOSED)
        run, self.position = self._runner.start(blocking, self._hooks)
        self._run, self._on_callers_loop, self._pid = run, not blocking, os.getpid()
        self._leave = weakref.finalize(self, _leave, weakref.ref(self._runner), weakref.ref(run))
        return run

    def _rewind_if_halted(self) -> bool:
        """Runs are halted at exit. If an exit handler reads on, a new one starts where this was."""
        run = self._run
        if run is None or not run.halted or self.over or not self._runner.rewind(run):
            return False
        self._leave.detach()
        self._run = None
        return True

    def _check_can_wait(self, blocking: bool) -> None:
        if self._pid != os.getpid():
            raise Error(_FORKED)
        if blocking and self._on_callers_loop:
            raise Error("This pass was started by `async for`, so `next()` can't wait for it.")

    def _take(self, run: Run[T_co]) -> tuple[T_co] | None:
        try:
            taken = self._runner.take(run, cast(Position, self.position), self._hooks)
        except BaseException as error:
            self._runner.relabel(error)
            if not run.halted:
                self.over = True
                self._leave()
            raise
        self.over |= taken is None
        return taken


def _leave(runner_ref: weakref.ref[PassRunner], run_ref: weakref.ref[Run[Any]]) -> None:
    if (runner := runner_ref()) is not None:
        runner.abandon(run_ref())
    shutdown.wait_for_stopped_runs()
