"""A condition variable that both tasks and threads can wait on and notify."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic


class Signal:
    """It takes no lock, so a finalizer can notify it at any point without a deadlock."""

    def __init__(self) -> None:
        self._waiters: deque[Callable[[], None]] = deque()

    @property
    def awaited(self) -> bool:
        return bool(self._waiters)

    def notify(self) -> None:
        if not self._waiters:
            return
        # Bounded, because a woken thread may queue itself again meanwhile.
        for _ in range(len(self._waiters)):
            try:
                wake = self._waiters.popleft()
            except IndexError:
                return
            wake()

    async def wait(self, ready: Callable[[], object]) -> None:
        while not ready():
            future = asyncio.get_running_loop().create_future()
            wake = partial(_wake_task, future, threading.get_ident())
            self._waiters.append(wake)
            try:
                # Another thread may have notified between the first check and the append.
                if not ready():
                    await future
            finally:
                self._forget(wake)

    def block(self, ready: Callable[[], object], timeout: float | None = None) -> None:
        deadline = None if timeout is None else monotonic() + timeout
        while not ready():
            left = -1 if deadline is None else min(deadline - monotonic(), threading.TIMEOUT_MAX)
            if deadline is not None and left <= 0:
                return
            lock = threading.Lock()
            lock.acquire()
            self._waiters.append(lock.release)
            try:
                if not ready():
                    lock.acquire(timeout=left)
            finally:
                self._forget(lock.release)

    def _forget(self, wake: Callable[[], None]) -> None:
        if self._waiters:
            with suppress(ValueError, IndexError):
                self._waiters.remove(wake)


def _wake_task(future: asyncio.Future[None], thread: int) -> None:
    try:
        if threading.get_ident() != thread:
            future.get_loop().call_soon_threadsafe(_wake_task, future, thread)
        elif not future.done():
            future.set_result(None)
    except RuntimeError:
        pass  # The waiter's loop is closed, so nobody is left to wake.


class LoopSignal:
    """A cheaper `Signal`, for the tasks of one event loop."""

    def __init__(self) -> None:
        self.waiters: list[asyncio.Future[None]] = []  # Testing this saves a call of `notify`.

    @property
    def awaited(self) -> bool:
        return not all(future.done() for future in self.waiters.copy())  # Some may be cancelled.

    def notify(self) -> None:
        for future in self.waiters:
            if not future.done():
                future.set_result(None)
        self.waiters.clear()

    async def wait(self, ready: Callable[[], object]) -> None:
        while not ready():
            self.waiters.append(asyncio.Future())
            await self.waiters[-1]
