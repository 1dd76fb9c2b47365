"""Files that processes share. The system frees a lock when its holder dies, however it dies."""

import asyncio
import fcntl
import os
import threading
from collections.abc import Callable
from typing import Any, Self

from asyncpipe.engine.threads import Threads


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def unlock_and_close(descriptor: int) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough if a fork holds a copy.
    finally:
        os.close(descriptor)


def write_all(descriptor: int, data: bytes, offset: int) -> None:
    view = memoryview(data)
    while view:
        written = os.pwrite(descriptor, view, offset)
        view, offset = view[written:], offset + written


class Exclusive:
    """A scratch file that is also a lock. Leaving deletes it, unless it has been renamed."""

    def __init__(self, threads: Threads, path: str) -> None:
        self.path = path
        self.leaving = False  # A long call should give up when it sees this.
        self._threads = threads
        self._descriptor: int | None = None
        self._calling = threading.Lock()  # A cancelled call runs on, and must keep the file.

    async def __aenter__(self) -> Self:
        try:
            pause = 0.01
            # Polled, since a thread that waited for the lock could not be cancelled.
            while not await self._threads.run(self._acquire):
                await asyncio.sleep(pause)
                pause = min(0.5, 1.5 * pause)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def try_to_enter(self) -> None:
        """Without waiting. If another holds the lock, `run` does nothing."""
        try:
            await self._threads.run(self._acquire)
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *exc_info: object) -> None:
        self.leaving = True
        await self._threads.finish(self._release)

    async def run(self, fn: Callable[..., object], *args: Any) -> None:
        """`fn(descriptor, *args)`, in a thread."""

        def call() -> None:
            with self._calling:
                if self._descriptor is not None:
                    fn(self._descriptor, *args)

        await self._threads.run(call)

    def _acquire(self) -> bool:
        with self._calling:
            if self.leaving:
                return False
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                # The last holder may have renamed or deleted it since it was opened.
                if try_lock(descriptor) and self._is_named(descriptor):
                    self._descriptor = descriptor
            finally:
                if self._descriptor is None:
                    os.close(descriptor)
            return self._descriptor is not None

    def _release(self) -> None:
        with self._calling:
            descriptor, self._descriptor = self._descriptor, None
            if descriptor is not None:
                try:
                    if self._is_named(descriptor):
                        os.unlink(self.path)
                finally:
                    unlock_and_close(descriptor)

    def _is_named(self, descriptor: int) -> bool:
        try:
            return os.path.samestat(os.fstat(descriptor), os.stat(self.path))
        except FileNotFoundError:
            return False
