"""At exit, lets stopped passes wind down before the program's next `weakref` finalizer runs.

A client's finalizer may close its sockets, which crashes a loop that is still reading them. No
loader is ended early for that, since another finalizer may yet use it.
"""

import atexit
import os
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import cache
from typing import Any

from asyncpipe.engine.run import Run
from asyncpipe.engine.threads import Threads
from asyncpipe.errors import Error

_POLL_SECONDS = 0.005
_LONGEST_CLOSE_SECONDS = 2.0

_pids: weakref.WeakKeyDictionary[Run[Any], int] = weakref.WeakKeyDictionary()
_patience = 0.0  # The seconds left for all passes together. There are none before the exit.
interrupted = False


@cache
def arm() -> None:
    """With the first loader, not at import, so that older `atexit` handlers run after its end."""
    # Finalizers run youngest first, so ours is made just before. They run from an exit handler
    # that the first finalizer registers, and handlers too run youngest first.
    weakref.finalize(_begin, int).detach()
    atexit.register(weakref.finalize, _begin, _begin)


def watch(run: Run[Any]) -> None:
    _pids[run] = os.getpid()


def settle() -> None:
    global _patience
    if _patience <= 0 or threading.current_thread() is not threading.main_thread():
        return
    try:
        while _patience > 0 and not interrupted and _winding_down():
            time.sleep(_POLL_SECONDS)
            _patience -= _POLL_SECONDS
    except KeyboardInterrupt:
        note_interrupt()


def in_background(join: Callable[[], None]) -> Future[None]:
    """Run a wait in a thread. The exit waits for it, or it would kill workers that are ending."""
    thread = Threads(1)
    joined = thread.submit(join)
    thread.close()
    at_exit = weakref.finalize(joined, _wait_for, joined, os.getpid())
    joined.add_done_callback(lambda _: at_exit.detach())
    return joined


def _wait_for(joined: Future[None], pid: int) -> None:
    if pid == os.getpid() and not interrupted:
        try:
            wait([joined], _LONGEST_CLOSE_SECONDS)
        except KeyboardInterrupt:
            note_interrupt()


def note_interrupt() -> None:
    """Ctrl-C ends every wait of ours. Raised, it would skip the finalizers that are left."""
    global interrupted
    interrupted = True
    traceback.print_exc()


def _winding_down() -> bool:
    runs = (reference() for reference in _pids.keyrefs())  # A copy, as other threads may add.
    return any(run and run.stopping and _pids[run] == os.getpid() for run in runs)


def _begin() -> None:
    global _patience
    _patience, report = 1.0, threading.excepthook

    def report_unless_closed(args: threading.ExceptHookArgs) -> None:
        """A daemon thread that still reads is told that its pass was closed, which is no news."""
        closed = args.exc_type is Error and "closed" in str(args.exc_value)
        if not (closed and threading.current_thread().daemon):
            report(args)

    threading.excepthook = report_unless_closed
    settle()
