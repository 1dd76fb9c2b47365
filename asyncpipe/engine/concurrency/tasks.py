"""A pass's background tasks, all children of the one task group that its `Run` holds.

Tasks are cancelled the asyncio way, once, so that a user's `finally: await ...` completes. The
group's own cancellation, which repeats until a task ends, follows after a grace period.
"""

import asyncio
import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

import anyio
from anyio.abc import TaskGroup

from asyncpipe.engine.concurrency.signal import Signal

_GRACE_SECONDS = 2.0
_GUEST_SLICE_SECONDS = 0.0005
_OWN_SLICE_SECONDS = 0.002  # On the loader's own loop nobody is kept waiting, so yield less often.

_cancelled: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()


def was_cancelled() -> bool:
    """Whether its scope has cancelled the current task.

    `Task.cancelling()` can't tell: on Python 3.11, a failure in a `TaskGroup` may leave it set.
    """
    return asyncio.current_task() in _cancelled


class _Child:
    def __init__(self) -> None:
        self.task: asyncio.Task[Any] | None = None
        self.cancelled = False

    def cancel(self) -> None:
        if not self.cancelled:
            self.cancelled = True
            if self.task is not None:
                _cancelled.add(self.task)
                self.task.cancel()


class Scope:
    """The tasks of one running stage. Unlike a task group, a generator may yield inside it."""

    def __init__(self, group: TaskGroup, in_pass: set[_Child], ended: Signal) -> None:
        self._group = group
        self._in_pass = in_pass  # The pass's unfinished tasks.
        self._ended = ended
        self._unfinished: set[_Child] = set()
        self.cancelled = False

    def spawn(self, fn: Callable[..., Awaitable[None]], *args: Any) -> Callable[[], None]:
        """Start a task, and return the function that cancels it."""
        child = _Child()
        if not self.cancelled:
            self._unfinished.add(child)
            self._in_pass.add(child)
            self._group.start_soon(self._run, child, fn, args, name="asyncpipe")
        return child.cancel

    def cancel(self) -> None:
        self.cancelled = True
        for child in self._unfinished:
            child.cancel()

    async def _run(self, child: _Child, fn: Callable[..., Awaitable[None]], args: Any) -> None:
        child.task = asyncio.current_task()
        try:
            if not child.cancelled:
                await fn(*args)
        except asyncio.CancelledError:
            if not child.cancelled:
                raise  # Cancelled from outside. That ends the pass, with an error for the consumer.
        finally:
            self._unfinished.discard(child)
            self._in_pass.discard(child)
            self._ended.notify()


class Tasks:
    def __init__(self, group: TaskGroup) -> None:
        self._group = group
        self._ended = Signal()
        self._unfinished: set[_Child] = set()
        self._root = Scope(group, self._unfinished, self._ended)
        self._scopes = {self._root: None}  # Those that are open, oldest first.
        self.spawn = self._root.spawn  # For a task that no stage's scope should cancel.

    @contextmanager
    def scope(self) -> Iterator[Scope]:
        """Leaving it cancels the tasks spawned in it."""
        scope = Scope(self._group, self._unfinished, self._ended)
        self._scopes[scope] = None
        if self._root.cancelled:  # The pass is closing.
            scope.cancel()
        try:
            yield scope
        finally:
            del self._scopes[scope]
            scope.cancel()

    async def aclose(self) -> None:
        for scope in list(self._scopes):
            scope.cancel()
        with anyio.move_on_after(_GRACE_SECONDS):
            await self._ended.wait(lambda: not self._unfinished)
        self._group.cancel_scope.cancel()


class Pacer:
    """Yields to the event loop at intervals, since generators and ready queues never suspend.

    In each iteration of the loop, all of a pass's tasks together get one time slice.
    """

    def __init__(self, on_callers_loop: bool) -> None:
        self._slice = _GUEST_SLICE_SECONDS if on_callers_loop else _OWN_SLICE_SECONDS
        self.deadline = 0.0
        self._renewing = False

    def due(self) -> bool:
        return perf_counter() > self.deadline

    async def pause(self) -> None:
        if not self._renewing:
            self._renewing = True
            asyncio.get_running_loop().call_soon(self._renew)
        await asyncio.sleep(0)

    def _renew(self) -> None:
        self._renewing = False
        self.deadline = perf_counter() + self._slice
