"""A thread pool that can be left behind.

The standard pool joins its threads at exit, so one stuck call would hang the program.
"""

import asyncio
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from io import IOBase
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=IOBase)

NAME = "asyncpipe"
busy: set[int] = set()  # The threads that are in a call, which the exit waits for.
stuck: set[int] = set()  # Those that it has waited for in vain.
os.register_at_fork(after_in_child=busy.clear)


class Threads(Executor):
    """Up to `limit` daemon threads, started as they are needed."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._idle = threading.Semaphore(0)
        self._closed = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        call = partial(fn, *args, **kwargs)
        if self._closed:  # A pass that is winding down may still be making calls.
            _start(_settle, future, call)
            return future
        self._calls.put((future, call))
        if not self._idle.acquire(blocking=False) and len(self._threads) < self._limit:
            self._threads.append(_start(self._serve))
        if self._closed:  # Closed meanwhile: the others may have left ahead of this call.
            _start(self._serve)
        return future

    async def run(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Await a call. If this is cancelled, a call that has begun runs on unobserved."""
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
        self._closed = True
        self._calls.put(None)

    def join(self, deadline: float) -> None:
        for thread in self._threads:
            if thread is not threading.current_thread() and thread.ident not in stuck:
                thread.join(max(0, deadline - time.monotonic()))

    def _serve(self) -> None:
        while True:
            call = self._calls.get()
            if call is not None:
                _settle(*call)
                del call
                self._idle.release()
                continue
            last = self._calls.empty()
            self._calls.put(None)  # Passes the word on to the next thread.
            if last:
                return


def only_waits() -> None:
    """The rest of this thread's call waits for another process, so the exit need not wait too."""
    busy.discard(threading.get_ident())


def _start(target: Callable[..., None], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name=NAME, daemon=True)
    thread.start()
    return thread


def _settle(future: Future[T], call: Callable[[], T]) -> None:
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
