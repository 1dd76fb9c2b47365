"""Ends what loaders have started: on a close, on collection, at the program's exit and in a fork.

A loader's `Lifetime` ends when the loader is closed or collected. Its runs are stopped, its
resources (threads, workers, its own loop) are told to end, and then they are waited for.

At exit, in this order:

1. Python waits for the non-daemon threads, and `_on_exit` becomes the newest `atexit` handler.
2. `_on_exit` runs first. It halts every run and waits for calls that are under way, because a
   later handler may free what they use, which would crash native code. No loader is closed yet.
3. The program's handlers and `weakref` finalizers run, and may read on: a halted pass starts a new
   run from its position. A daemon thread that tries the same is first made to wait 2 s.
4. Ours are among those finalizers, newest first. A pass's stops its run and calls
   `wait_for_stopped_runs`, and a loader's ends its `Lifetime`. A daemon thread that is still
   reading then gets a `SystemExit`, for which `threading` prints no traceback.

Ctrl-C cancels the waits, but not the steps. A forked child runs no clean-up of what it inherited,
which would act on its parent's files and sockets. This module registers handlers of its own, and
never replaces or removes anyone else's. For a worker's exit, see bridge/worker/main.py.
`ap.DataLoader` has no runs: as in torch, its workers are `multiprocessing`'s, and end with those.
"""

import asyncio
import atexit
import ctypes
import math
import os
import signal
import socket
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from functools import cache
from typing import Any

from asyncpipe.engine.concurrency import threads
from asyncpipe.engine.concurrency.resources import Connections, Resources
from asyncpipe.errors import Error
from asyncpipe.runtime.background_loop import BackgroundLoop, running_loop
from asyncpipe.runtime.run import Run

CLOSED = "The loader is closed. Make a new one with pipe.loader()."
PASS_CLOSED = "This pass has been closed."
_HALTED = "This pass has been closed, since the program is exiting."

_POLL_SECONDS = 0.005
_LONGEST_CLOSE_SECONDS = 2.0
# The exit gives up on calls once they have used no CPU for the first limit, or after the second.
_IDLE_SECONDS, _LONGEST_CALL_SECONDS = 2.0, 10.0
_SOME_CPU_SECONDS = 0.1
# A call that is blocked in these modules, as on an empty queue, can't crash: it gets a short wait.
_WAITING_MODULES, _WAITING_SECONDS = ("threading", "multiprocessing.connection"), 0.2
# How long a daemon thread is kept from starting a run. Not for ever: a handler may be joining it.
_HOLD_SECONDS = 2.0

# The unfinished runs. This also keeps their tasks alive, since a loop refers to those weakly.
_runs: dict[Run[Any], "Lifetime"] = {}
_lifetimes: "weakref.WeakSet[Lifetime]" = weakref.WeakSet()
_this_thread = threading.local()
_daemons: list[threading.Thread] = []  # The program's own, when the exit began.
_held_until = math.inf
_exiting = _interrupted = _timed_out = False


class Lifetime:
    """All that one loader has to release. It ends, at the latest, when `owner` is collected."""

    def __init__(self, owner: object) -> None:
        _register_on_exit()
        self.pid = os.getpid()
        self.resources = Resources()
        self._background: BackgroundLoop | None = None
        # Keeps a run from starting on a loop that is closing. Reentrant for signal handlers.
        self._starting = threading.RLock()
        self._ending = False
        self.halted = False  # Whether the exit has stopped one of its runs.
        # Only for loops on which `_wind_down` is sure to run. Elsewhere each run has its own.
        self._connections: dict[asyncio.AbstractEventLoop, Connections] = {}
        _lifetimes.add(self)
        weakref.finalize(owner, self._collect)

    def start(self, run: Run[Any]) -> None:
        """Start `run` on the caller's loop, or on the loader's own, which is made on demand."""
        self._register(run)
        if run.settings.on_callers_loop:
            self._start(run)
            return
        with self._starting:
            if self._background is None:
                self._background = loop = BackgroundLoop(self._wind_down)
                loop.call(self.keep_connections)
                if not self._ending:
                    self.resources.get("loop", lambda: loop)
            elif self._ending:
                del _runs[run]
                raise Error(CLOSED)
            self._background.call(self._start, run)
            if self._ending:  # A finalizer at exit is the first to read. End the loop after this.
                self._background.close()

    def keep_connections(self) -> None:
        """Keep the running loop's connections from pass to pass, until `aclose` runs on it."""
        self._connections.setdefault(asyncio.get_running_loop(), Connections())

    def close(self) -> None:
        if self._stop():
            self.resources.join()

    async def aclose(self) -> None:
        if self._stop():
            joined = self._join_in_thread()
            await self._wind_down()
            await asyncio.shield(asyncio.wrap_future(joined))

    def _collect(self) -> None:
        """`close` for a finalizer, which may run inside a loop or on a thread that we join."""
        if self.resources.closed or not self._stop():
            return
        if running_loop() is None and threading.current_thread() is threading.main_thread():
            try:
                self.resources.join(wait=not _interrupted)
            except KeyboardInterrupt:
                _pass_on_interrupt()
        elif not sys.is_finalizing():
            self._join_in_thread()

    def _register(self, run: Run[Any]) -> None:
        if self.halted or not self._ending:  # It may be resuming a pass that another thread began.
            _this_thread.has_read = True
        _runs[run] = self  # Before the check, or an exit that begins just now would miss it.
        if (thread := threading.current_thread()) in _daemons:
            del _runs[run]
            while time.monotonic() < _held_until:
                time.sleep(_POLL_SECONDS)
            _runs[run] = self
        elif not thread.daemon and thread is not threading.main_thread():
            vars(_this_thread).setdefault("at_end", _AtThreadEnd())

    def _start(self, run: Run[Any]) -> None:
        connections = self._connections.get(asyncio.get_running_loop())
        run.start(connections, lambda: _runs.pop(run, None))

    def _own_runs(self) -> list[Run[Any]]:
        return [run for run, lifetime in _runs.copy().items() if lifetime is self]

    def _stop(self) -> bool:
        """Tell everything to end, without waiting. False in a fork, which must touch nothing."""
        if self.pid != os.getpid():
            return False
        if not self._ending:  # Late in the exit, a frozen daemon thread may hold the lock.
            with self._starting:
                self._ending = True
        for run in self._own_runs():
            run.stop(CLOSED)
        self.resources.close()
        return True

    async def _wind_down(self) -> None:
        """Wait for the runs on this loop, and close its connections."""
        loop = asyncio.get_running_loop()
        try:
            for run in self._own_runs():
                if run.loop is loop:
                    await run.wait()
        finally:
            if (connections := self._connections.pop(loop, None)) is not None:
                await connections.aclose()

    def _join_in_thread(self) -> Future[None]:
        """The exit waits for this too. Otherwise it would kill workers that are flushing files."""
        thread = threads.Threads(1)
        joined = thread.submit(self.resources.join)
        thread.close()
        at_exit = weakref.finalize(joined, _wait_for, joined, self.pid)
        joined.add_done_callback(lambda _: at_exit.detach())
        return joined


def wait_for_stopped_runs() -> None:
    """During the exit, let stopped runs finish before the next handler. Otherwise do nothing."""
    _wait_while(_any_run_is_stopping)


def end_daemon_thread_if_closed(error: BaseException) -> None:
    """Raise `SystemExit` if `error` only tells a daemon thread that the exit has ended its reading.

    A thread that was not reading before has made a mistake, and is left to get the error.
    """
    if _exiting and type(error) is Error and _is_users_daemon(threading.current_thread()):
        was_reading = getattr(_this_thread, "has_read", False)
        if str(error) == _HALTED or (was_reading and str(error) in (CLOSED, PASS_CLOSED)):
            raise SystemExit from None


def _is_users_daemon(thread: threading.Thread) -> bool:
    return thread.daemon and thread.name != threads.NAME


@cache
def _register_on_exit() -> None:
    """`atexit` runs the newest handler first, so register ours only when the main thread ends."""
    with suppress(RuntimeError):  # It has ended already.
        threading._register_atexit(atexit.register, _on_exit)  # type: ignore[attr-defined]


class _AtThreadEnd:
    """Registers `_on_exit` again, after any handlers of a thread that outlives the main one."""

    def __del__(self, main: Callable[[], threading.Thread] = threading.main_thread) -> None:
        if not main().is_alive():
            atexit.register(_on_exit)


@cache
def _on_exit() -> None:
    global _exiting, _held_until
    _exiting = True
    _daemons.extend(filter(_is_users_daemon, threading.enumerate()))
    _halt_runs()
    last_call = time.monotonic()

    def busy() -> bool:
        nonlocal last_call
        _halt_runs()  # Again, since a call that is under way may have started another.
        if _any_run_is_stopping() or _any_call_is_working():
            last_call = time.monotonic()
            return True
        return bool(threads.busy) and time.monotonic() < last_call + _WAITING_SECONDS

    _wait_while(busy)
    threads.stuck.update(threads.busy)
    _held_until = time.monotonic() + _HOLD_SECONDS


def _halt_runs() -> None:
    for run, lifetime in _runs.copy().items():
        if not (run.finished or run.stopping):
            run.halted = lifetime.halted = True
            run.stop(_HALTED)


def _any_run_is_stopping() -> bool:
    return any(run.stopping and run.loop and run.loop.is_running() for run in _runs.copy())


def _any_call_is_working() -> bool:
    frames = sys._current_frames()
    modules = (frames[each].f_globals.get("__name__") for each in threads.busy & set(frames))
    return any(module not in _WAITING_MODULES for module in modules)


def _wait_while(busy: Callable[[], bool]) -> None:
    """Only during the exit, on the main thread. Once one wait has timed out, later ones skip."""
    global _timed_out
    if not _exiting or threading.current_thread() is not threading.main_thread():
        return
    began = worked_at = time.monotonic()
    worked = -math.inf  # The CPU seconds that other threads had used at `worked_at`.
    try:
        while not (_timed_out or _interrupted) and busy():
            time.sleep(_POLL_SECONDS)
            now, others = time.monotonic(), time.process_time() - time.thread_time()
            if others > worked + _SOME_CPU_SECONDS:
                worked, worked_at = others, now
            _timed_out = now >= min(worked_at + _IDLE_SECONDS, began + _LONGEST_CALL_SECONDS)
    except KeyboardInterrupt:
        _cancel_waits()


def _wait_for(joined: Future[None], pid: int) -> None:
    if pid == os.getpid() and not _interrupted:
        try:
            wait([joined], _LONGEST_CLOSE_SECONDS)
        except KeyboardInterrupt:
            _cancel_waits()


def _cancel_waits() -> None:
    """For Ctrl-C during the exit. It is printed, since raising it would skip later finalizers."""
    global _interrupted
    _interrupted = True
    traceback.print_exc()


def _pass_on_interrupt() -> None:
    """Python ignores what a finalizer raises, so send the signal again, to arrive just after."""
    if (main := threading.main_thread()).is_alive():
        timer = threading.Timer(0.02, signal.pthread_kill, (main.ident, signal.SIGINT))
        timer.daemon = True
        timer.start()
    else:
        _cancel_waits()


def _after_fork() -> None:
    """Leak all that the child inherited, so that no `finally` or finalizer of it ever runs."""
    if inherited := [*_lifetimes, *_runs]:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))  # A global would be freed at exit.
        _lifetimes.clear()
        _runs.clear()
    if "uvloop" in sys.modules:
        atexit.register(_restart_libuv_threads)


def _restart_libuv_threads() -> None:
    """libuv joins its DNS threads at exit, and crashes in a fork, where they no longer exist.

    A fork's first lookup starts new ones. This lookup is numeric, so it needs no network.
    """
    with closing(sys.modules["uvloop"].new_event_loop()) as loop:
        numeric = socket.NI_NUMERICHOST | socket.NI_NUMERICSERV
        loop.run_until_complete(loop.getnameinfo(("127.0.0.1", 0), numeric))


os.register_at_fork(after_in_child=_after_fork)
