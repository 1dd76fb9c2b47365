"""At exit, halts every pass before the first `atexit` handler runs.

A handler or a finalizer may free what a pass is using, which crashes native code. No loader is
closed early for that, since a handler may yet read it: its pass then resumes from its position.
"""

import atexit
import math
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cache
from typing import Any

from asyncpipe.engine.concurrency import threads
from asyncpipe.errors import Error
from asyncpipe.runtime.run import Run

_POLL_SECONDS = 0.005
_LONGEST_CLOSE_SECONDS = 2.0
# A call is waited for until it has used no CPU for so long, or else for the second limit.
_IDLE_SECONDS, _LONGEST_CALL_SECONDS = 2.0, 10.0
_SOME_CPU_SECONDS = 0.1
# A call that waits in one of these, as on an empty queue, is in no native code that could crash.
_WAITING_MODULES, _WAITING_SECONDS = ("threading", "multiprocessing.connection"), 0.2
# A daemon thread that reads on is held while the handlers run, but one of them may be joining it.
_HOLD_SECONDS = 2.0
_HALTED = "This pass has been closed, since the program is exiting."

_runs: weakref.WeakKeyDictionary[Run[Any], None] = weakref.WeakKeyDictionary()
_daemons: list[threading.Thread] = []  # The program's own, as the exit began.
_held_until = math.inf
_waits = False  # Not before the exit, nor once a wait has been in vain.
_ending = threading.local()
interrupted = False

os.register_at_fork(after_in_child=_runs.clear)


@cache
def arm() -> None:
    """Handlers run youngest first, so ours is registered as late as can be."""
    with suppress(RuntimeError):  # The main thread has ended.
        threading._register_atexit(atexit.register, _begin)  # type: ignore[attr-defined]


class _AtThreadEnd:
    """For a thread that outlives the main one, and may register handlers of its own."""

    def __del__(self, main: Callable[[], threading.Thread] = threading.main_thread) -> None:
        if not main().is_alive():
            atexit.register(_begin)


def watch(run: Run[Any]) -> None:
    """Called as it starts, by the thread that starts it."""
    _runs[run] = None
    if (thread := threading.current_thread()) in _daemons:
        del _runs[run]
        while time.monotonic() < _held_until:
            time.sleep(_POLL_SECONDS)
        _runs[run] = None
    elif not thread.daemon and thread is not threading.main_thread():
        vars(_ending).setdefault("mark", _AtThreadEnd())


def settle() -> None:
    """At exit, let the passes that have been stopped wind down."""
    _wait_while(lambda: any(map(_is_winding_down, _watched())))


def in_background(join: Callable[[], None]) -> Future[None]:
    """Run a wait in a thread. The exit waits for it, or it would kill workers that are ending."""
    thread = threads.Threads(1)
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


@cache
def _begin() -> None:
    global _waits, _held_until
    _waits, report = True, threading.excepthook

    def report_unless_closed(args: threading.ExceptHookArgs) -> None:
        """A daemon thread that still reads is told that its pass was closed, which is no news."""
        closed = args.exc_type is Error and "closed" in str(args.exc_value)
        if not (closed and threading.current_thread().daemon):
            report(args)

    threading.excepthook = report_unless_closed
    _daemons.extend(t for t in threading.enumerate() if t.daemon and t.name != threads.NAME)
    _halt()
    last_call = time.monotonic()

    def busy() -> bool:
        nonlocal last_call
        if _halt() or _any_call_works():
            last_call = time.monotonic()
            return True
        return bool(threads.busy) and time.monotonic() < last_call + _WAITING_SECONDS

    _wait_while(busy)
    threads.stuck.update(threads.busy)
    _held_until = time.monotonic() + _HOLD_SECONDS


def _any_call_works() -> bool:
    frames = sys._current_frames()
    modules = (frames[each].f_globals.get("__name__") for each in threads.busy & set(frames))
    return any(module not in _WAITING_MODULES for module in modules)


def _halt() -> bool:
    """Whether any pass is left. A call that is under way may have begun another."""
    runs = _watched()
    for run in runs:
        if not (run.finished or run.stopping):
            run.halted = True
            run.stop(_HALTED)
    return any(map(_is_winding_down, runs))


def _watched() -> list[Run[Any]]:
    runs = (reference() for reference in _runs.keyrefs())  # A copy, as other threads may add.
    return [run for run in runs if run is not None]


def _is_winding_down(run: Run[Any]) -> bool:
    return run.stopping and run.loop is not None and run.loop.is_running()


def _wait_while(busy: Callable[[], bool]) -> None:
    global _waits
    if threading.current_thread() is not threading.main_thread():
        return
    began = worked_at = time.monotonic()
    worked = -math.inf
    try:
        while _waits and not interrupted and busy():
            time.sleep(_POLL_SECONDS)
            now, others = time.monotonic(), time.process_time() - time.thread_time()
            if others > worked + _SOME_CPU_SECONDS:
                worked, worked_at = others, now
            _waits = now < min(worked_at + _IDLE_SECONDS, began + _LONGEST_CALL_SECONDS)
    except KeyboardInterrupt:
        note_interrupt()
