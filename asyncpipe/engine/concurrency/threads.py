"""A pool of daemon threads, which the program can exit without.

The standard pool joins its threads at exit, so one stuck call would hang the program.
"""

import asyncio
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from io import IOBase
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=IOBase)

NAME = "asyncpipe"
busy: set[int] = set()  # Ids of the threads that are in a call. runtime/shutdown.py waits for them.
stuck: set[int] = set()  # Those for which that wait timed out, so that `join` does not wait again.
_LONGEST_IMPORT_SECONDS = 10.0


class Threads(Executor):
    """Up to `limit` daemon threads, started as they are needed."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self.threads: list[threading.Thread] = []
        self._idle = threading.Semaphore(0)
        self._closed = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        call = partial(fn, *args, **kwargs)
        if self._closed:  # A run that is stopping may still need calls for its clean-up.
            _start(_run_call, future, call)
            return future
        self._calls.put((future, call))
        if not self._idle.acquire(blocking=False) and len(self.threads) < self._limit:
            self.threads.append(_start(self._serve))
        if self._closed:  # Closed just now, so the other threads may have ended without this call.
            _start(self._serve)
        return future

    async def run(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Await a call. If this is cancelled, a call that has begun runs to its end."""
        return await asyncio.wrap_future(self.submit(fn, *args, **kwargs))

    async def finish(self, fn: Callable[[], object]) -> None:
        """Await a clean-up, which runs even if this is cancelled."""
        await asyncio.shield(asyncio.wrap_future(self.submit(fn)))

    async def open(self, open_file: Callable[[], F]) -> F:
        """A file opened in a thread, and closed again if this is cancelled while it opens."""
        future = self.submit(open_file)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            future.add_done_callback(_close_result)
            raise

    def close(self) -> None:
        if not self._closed:  # With two of these in the queue, no thread would see it empty.
            self._closed = True
            self._calls.put(None)

    def join(self, deadline: float) -> None:
        for thread in self.threads:
            if thread is not threading.current_thread() and thread.ident not in stuck:
                thread.join(max(0, deadline - time.monotonic()))

    def _serve(self) -> None:
        while True:
            call = self._calls.get()
            if call is not None:
                _run_call(*call)
                del call
                self._idle.release()
                continue
            last = self._calls.empty()
            self._calls.put(None)  # So that the next thread ends too.
            if last:
                return


def cpu_seconds_of(thread: threading.Thread) -> float:
    with suppress(OSError), open(f"/proc/self/task/{thread.native_id}/stat", "rb") as file:
        user, system = file.read().rpartition(b")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
    return 0.0


def only_waits() -> None:
    """Tell the exit not to wait for the current call, which only waits for another process."""
    busy.discard(threading.get_ident())


def _start(target: Callable[..., None], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name=NAME, daemon=True)
    thread.start()
    return thread


def _run_call(future: Future[T], call: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        busy.add(thread := threading.get_ident())
        try:
            future.set_result(call())
        except StopIteration as error:  # An asyncio future would never deliver this one.
            future.set_exception(RuntimeError(f"{error!r} was raised in a thread"))
        except BaseException as error:
            future.set_exception(error)
        finally:
            busy.discard(thread)
            stuck.discard(thread)


def _close_result(future: Future[F]) -> None:
    if not future.cancelled() and future.exception() is None:
        future.result().close()


def _wait_for_imports() -> None:
    """A fork would deadlock on the lock of a module that one of our threads is importing."""
    ours = {thread.ident for thread in threading.enumerate() if thread.name == NAME}
    ours -= {threading.get_ident(), None}
    locks = getattr(sys.modules["_frozen_importlib"], "_module_locks", {})
    deadline = time.monotonic() + _LONGEST_IMPORT_SECONDS
    while ours and time.monotonic() < deadline:
        if not any(getattr(lock(), "owner", None) in ours for lock in list(locks.values())):
            return
        time.sleep(0.002)


os.register_at_fork(before=_wait_for_imports, after_in_child=busy.clear)
