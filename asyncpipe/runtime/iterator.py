"""The iterator over one pass of a loader."""

from __future__ import annotations

import os
import weakref
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, cast

from asyncpipe.engine.claims import release
from asyncpipe.engine.drain import Drain
from asyncpipe.errors import Error
from asyncpipe.ops.sources.iterables import IterableSource
from asyncpipe.runtime import exiting
from asyncpipe.runtime.run import Run

if TYPE_CHECKING:
    from asyncpipe.runtime.loader import Loader

T_co = TypeVar("T_co", covariant=True)

_CLOSED = "This pass has been closed."
_FORKED = "This pass belongs to the parent process. Start a new loop over the loader here."
_CANNOT_GO_ON = (
    "This pass was stopped as the program began to exit, and it can't resume from its position. "
    "Finish reading it before the script ends, and not in an atexit handler."
)


class Pass(Generic[T_co]):
    """One epoch's iterator. It only reads the last queue, so a cancelled `anext` loses nothing.

    It starts at its first item, and stops when it is dropped, as by `break`. A traceback would
    keep it from being dropped, so the methods that wait let go of `self` on their way out.
    """

    def __init__(self, loader: Loader[T_co], *, owns_loader: bool = False) -> None:
        self._loader = loader
        self._owns_loader = owns_loader
        self._run: Run[T_co] | None = None
        self._over = self._closed = False

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        try:
            run = self._run or self._start(blocking=True)
            if not run.output.ready():
                self._check_can_wait(run, blocking=True)
                self._loader._monitor.block(run.output)
            if (item := self._take(run)) is None:
                raise StopIteration
            return cast(T_co, item[0])
        except BaseException as error:
            if type(error) is Error and self._rewind_if_halted():
                return Pass.__next__(self)
            if self._over and self._owns_loader:
                self._loader.close()
            raise
        finally:
            del self

    async def __anext__(self) -> T_co:
        try:
            run = self._run or self._start(blocking=False)
            if self._on_callers_loop and run.pacer.due():
                await run.give_way()
            if not run.output.ready():
                self._check_can_wait(run, blocking=False)
                await self._loader._monitor.wait(run.output)
            if (item := self._take(run)) is None:
                raise StopAsyncIteration
            return cast(T_co, item[0])
        except Exception as error:
            if type(error) is Error and self._rewind_if_halted():
                return await Pass.__anext__(self)
            if self._over and self._owns_loader:
                await self._loader.aclose()
            raise
        finally:
            del self

    def close(self) -> None:
        """End the pass now, as dropping the iterator does."""
        self._closed = True
        if self._run is not None:
            self._leave()
        if self._owns_loader:
            self._loader.close()

    async def aclose(self) -> None:
        """End the pass now, and wait for its tasks."""
        self._closed = True
        if self._run is not None:
            self._leave()
            await self._run.wait()
        if self._owns_loader:
            await self._loader.aclose()

    def _start(self, blocking: bool) -> Run[T_co]:
        if self._closed:
            raise Error(_CLOSED)
        self._run = self._loader._begin(blocking)
        self._on_callers_loop = not blocking
        self._position = self._loader._position
        self._pid = os.getpid()
        loader, run = weakref.ref(self._loader), weakref.ref(self._run)
        self._leave = weakref.finalize(self, _leave, loader, run)
        return self._run

    def _rewind_if_halted(self) -> bool:
        """For an exit handler that reads on: the next item then starts a run from the position."""
        loader, run = self._loader, self._run
        if run is None or not run.halted or loader._run is not run or self._over:
            return False
        stages = loader._stage.chain()
        spent = any(isinstance(each, IterableSource) and each.history.used for each in stages)
        if spent or loader._unresumable or loader._in_step or loader._cut_short:
            raise Error(_CANNOT_GO_ON) from None
        self._leave.detach()
        self._run = None
        loader._move_to(self._position, "the program's exit")
        return True

    def _check_can_wait(self, run: Run[T_co], blocking: bool) -> None:
        if self._pid != os.getpid():
            raise Error(_FORKED)
        if blocking and self._on_callers_loop:
            raise Error("This pass was started by `async for`, so `next()` can't wait for it.")

    def _take(self, run: Run[T_co]) -> tuple[Any] | None:
        loader = self._loader
        loader._about_to_take()
        if loader._head_start is not None and self._pid == os.getpid():
            loader._begin_next_epoch(run)
        try:
            item = run.output.pop()
            value = None if item is None else loader._receive(item[0], item[2])
        except BaseException:
            if not run.halted:
                self._over = True
                self._leave()
            raise
        if item is None:
            self._over = True
            if loader._run is run:
                drained = loader._drain.asked  # Then the epoch is left part way, as by `break`.
                loader._run, loader._drain, loader._consumer = None, Drain(), None
                loader._tidy_up()
                if not drained:
                    loader._end_epoch()
            return None
        if loader._queues is not None:
            release(item[2])
        self._position.cursor = item[1]
        self._position.delivered += 1
        loader._monitor.took(self._position, loader._known_length)
        return (value,)


def _leave(loader_ref: weakref.ref[Loader[Any]], run_ref: weakref.ref[Run[Any]]) -> None:
    loader = loader_ref()
    if loader is not None and loader._run is run_ref():
        loader._stop(_CLOSED)
    exiting.settle()
