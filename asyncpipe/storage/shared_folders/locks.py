"""Makes a file that several processes want. The lock only saves duplicate work."""

import asyncio
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self, TypeVar

from asyncpipe.engine.concurrency.threads import Threads
from asyncpipe.storage.shared_folders import drafts
from asyncpipe.storage.shared_folders.drafts import DRAFTS, Draft

T = TypeVar("T")


def write_all(descriptor: int, data: bytes, offset: int) -> None:
    view = memoryview(data)
    while view:
        written = os.pwrite(descriptor, view, offset)
        view, offset = view[written:], offset + written


def drafts_beside(path: str) -> str:
    return os.path.join(os.path.dirname(path), DRAFTS)


def sweep_beside(path: str) -> None:
    drafts.sweep(drafts_beside(path))
    drafts.remove_if_empty(drafts_beside(path))


class LockedDraft:
    """Holds the lock file at `path`, and a draft. Another machine may hold the same lock too."""

    def __init__(self, threads: Threads, path: str) -> None:
        self.path = path
        self.leaving = False  # Set on exit, so that a long call in a thread can stop early.
        self._threads = threads
        self._lock: int | None = None
        self._draft: Draft | None = None
        self._calling = threading.Lock()  # A cancelled call goes on using the draft.

    async def __aenter__(self) -> Self:
        await self.try_to_enter(wait=True)
        return self

    async def try_to_enter(self, wait: bool = False) -> None:
        """Without `wait`, `run` does nothing if another process holds the lock."""
        try:
            pause = 0.01
            # Polled, since a thread that waited for the lock could not be cancelled.
            while not await self._threads.run(self._acquire) and wait:
                await asyncio.sleep(pause)
                pause = min(0.5, 1.5 * pause)
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *exc_info: object) -> None:
        self.leaving = True
        await self._threads.finish(self._release)

    async def run(self, fn: Callable[..., T], *args: Any) -> T | None:
        """Calls `fn(draft, *args)` in a thread, if the lock is held."""

        def call() -> T | None:
            with self._calling:
                if self._lock is None:
                    return None
                self._draft = self._draft or Draft(drafts_beside(self.path))
                return fn(self._draft, *args)

        return await self._threads.run(call)

    def _acquire(self) -> bool:
        with self._calling:
            if self.leaving:
                return False
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                # The last holder may have deleted it since it was opened.
                if drafts.try_lock(descriptor) and drafts.has_name(descriptor, self.path):
                    self._lock = descriptor
            finally:
                if self._lock is None:
                    drafts.unlock_and_close(descriptor)
            return self._lock is not None

    def _release(self) -> None:
        with self._calling:
            lock, draft, self._lock, self._draft = self._lock, self._draft, None, None
            if draft is not None:
                draft.close()
                drafts.remove_if_empty(drafts_beside(self.path))
            if lock is not None:
                with suppress(OSError):
                    if drafts.has_name(lock, self.path):
                        os.unlink(self.path)
                drafts.unlock_and_close(lock)
