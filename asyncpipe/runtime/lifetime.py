"""All that a loader has to release: passes, connections, threads, workers and its own loop."""

import asyncio
import os
import signal
import sys
import threading
from typing import Any

from asyncpipe.engine.concurrency.forks import never_collect_in_a_fork
from asyncpipe.engine.concurrency.resources import Connections, Resources
from asyncpipe.errors import Error
from asyncpipe.runtime import exiting
from asyncpipe.runtime.background_loop import BackgroundLoop, running_loop
from asyncpipe.runtime.run import Run

CLOSED = "The loader is closed. Make a new one with pipe.loader()."


class Lifetime:
    """Apart from the loader, so that a finalizer can hold it when the loader is collected."""

    def __init__(self) -> None:
        exiting.arm()
        never_collect_in_a_fork(self)
        self.pid = os.getpid()
        self.resources = Resources()
        self._runs: set[Run[Any]] = set()
        self._background: BackgroundLoop | None = None
        # So that no pass reaches the loop behind the word to end. A signal handler may re-enter.
        self._starting = threading.RLock()
        self._ending = False
        # Only for loops on which they are sure to be closed. Elsewhere a pass has its own.
        self._connections: dict[asyncio.AbstractEventLoop, Connections] = {}

    def start_here(self, run: Run[Any]) -> None:
        """Run a pass on the running loop."""
        exiting.watch(run)
        self._start(run)

    def _start(self, run: Run[Any]) -> None:
        self._runs.add(run)
        run.start(self._connections.get(asyncio.get_running_loop()), self._runs.discard)

    def start_in_background(self, run: Run[Any]) -> None:
        exiting.watch(run)
        with self._starting:
            if self._background is None:
                self._background = loop = BackgroundLoop(self._wind_down)
                loop.call(self.keep_connections)
                if not self._ending:
                    self.resources.get("loop", lambda: loop)
            elif self._ending:
                raise Error(CLOSED)
            self._runs.add(run)
            self._background.call(self._start, run)
            if self._ending:  # First used by a finalizer at exit. The loop ends with this pass.
                self._background.close()

    def keep_connections(self) -> None:
        """Keep the running loop's connections from pass to pass, until `aclose` runs on it."""
        self._connections.setdefault(asyncio.get_running_loop(), Connections())

    def close(self) -> None:
        if self._signal():
            self.resources.join()

    async def aclose(self) -> None:
        if self._signal():
            joined = exiting.in_background(self.resources.join)
            await self._wind_down()
            await asyncio.shield(asyncio.wrap_future(joined))

    def collect(self) -> None:
        """Close for a finalizer, which may run inside a loop, or on a thread that it would join."""
        if self.resources.closed or not self._signal():
            return
        if running_loop() is None and threading.current_thread() is threading.main_thread():
            try:
                self.resources.join(wait=not exiting.interrupted)
            except KeyboardInterrupt:
                _interrupt_again()
        elif not sys.is_finalizing():
            exiting.in_background(self.resources.join)

    def _signal(self) -> bool:
        """Tell everything to end, without waiting. A fork leaves its parent's things alone."""
        if self.pid != os.getpid():
            return False
        if not self._ending:  # Late in the exit, a halted daemon thread may hold the lock.
            with self._starting:
                self._ending = True
        for run in list(self._runs):
            run.stop(CLOSED)
        self.resources.close()
        return True

    async def _wind_down(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            for run in list(self._runs):
                if run.loop is loop:
                    await run.wait()
        finally:
            if (connections := self._connections.pop(loop, None)) is not None:
                await connections.aclose()


def _interrupt_again() -> None:
    """Python ignores what a finalizer raises, so the signal is sent anew, to arrive after it."""
    if (main := threading.main_thread()).is_alive():
        timer = threading.Timer(0.02, signal.pthread_kill, (main.ident, signal.SIGINT))
        timer.daemon = True
        timer.start()
    else:
        exiting.note_interrupt()
