"""Open requests that let a read finish after its link has expired.

A server checks a signature when a request begins, so one plain GET outlives its link. A read that
takes several requests keeps such a GET open beside them.
"""

import asyncio
import copy
import math
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from typing import IO

from asyncpipe.engine.mix_budget import max_idle_files
from asyncpipe.engine.outages import host_of
from asyncpipe.errors import StorageError
from asyncpipe.storage.backends.base import CHUNK_BYTES, Chunks
from asyncpipe.storage.faults import is_transient
from asyncpipe.storage.reading.transfer import Transfer, VersionedObject
from asyncpipe.storage.urls import safe_seconds

CONNECTION_BYTES = 1 << 20  # What an open request buffers while nobody reads it.
RENEW_SECONDS = 10.0  # S3 closes a connection that has been idle for 20.
_MIN_IDLE = 4


class StandbyRequest:
    """Holds an unread `transfer`. Near the link's expiry, keeps reopening it at `position()`."""

    def __init__(
        self,
        obj: VersionedObject,
        transfer: Transfer,
        position: Callable[[], int],
        refused: asyncio.Event | None = None,
    ) -> None:
        self.refused = refused or asyncio.Event()  # Set once the link takes no new requests.
        self._transfer = transfer
        self._cancel = obj.ctx.spawn(self._renew, obj, position)

    def take(self) -> Transfer:
        """Stops renewing, and returns the latest transfer for the caller to read or close."""
        self._cancel()
        return self._transfer

    async def _renew(self, obj: VersionedObject, position: Callable[[], int]) -> None:
        while (safe := safe_seconds(obj.file.url)) < math.inf:
            await asyncio.sleep(max(safe, RENEW_SECONDS))
            spare = Transfer(obj, position(), self._transfer.end)
            try:
                await spare.connect()
                spare, self._transfer = self._transfer, spare
            except Exception as error:
                if not is_transient(error):
                    self.refused.set()
                    return
            finally:
                spare.close()


@contextmanager
def idle_connection(obj: VersionedObject, close: Callable[[], None]) -> Iterator[bool]:
    """Registers an open, unread request. Yields False if descriptors or memory don't allow it."""
    idle = obj.idle_requests
    most = min(max_idle_files() // 4, max(_MIN_IDLE, obj.ctx.stage_memory // 2 // CONNECTION_BYTES))
    if len(idle) >= most:
        yield False
        return
    idle[close] = host_of(obj.file.url)
    try:
        yield True
    finally:
        del idle[close]


class ExpiryFallback:
    """Lets random access to an object go on after its link has expired.

    A standby request then copies the object to a temporary file, which serves the remaining reads.
    It ends when the object is garbage collected.
    """

    def __init__(self, obj: VersionedObject) -> None:
        self._obj = copy.copy(obj)  # A reference to `obj` itself would keep it alive.
        self._copy: IO[bytes] | None = None
        self._begun, self._needed, self._settled = (asyncio.Event() for _ in range(3))
        loop, cancel = asyncio.get_running_loop(), obj.ctx.spawn(self._stand_by)
        weakref.finalize(obj, _call_on, loop, cancel).atexit = False

    async def chunks(
        self, obj: VersionedObject, fetch: Chunks, start: int, end: int | None
    ) -> Chunks:
        await self._begun.wait()
        if self._copy is None:
            try:
                async with aclosing(fetch):
                    async for chunk in fetch:
                        start += len(chunk)
                        yield chunk
                return
            except StorageError as error:
                if not isinstance(error.__cause__, PermissionError):
                    raise
                self._needed.set()
                await self._settled.wait()
                if self._copy is None:
                    raise
        assert self._obj.info is not None
        obj.check(self._obj.info)
        while chunk := await obj.ctx.threads.run(_read, self._copy, start, end):
            start += len(chunk)
            yield chunk

    async def _stand_by(self) -> None:
        transfer = Transfer(self._obj, 0, None)
        try:
            # An open request buffers megabytes, so don't open it until the link is about to expire.
            if safe := safe_seconds(self._obj.file.url):
                self._begun.set()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._needed.wait(), safe)
                    return
            # Errors are dropped here, since the ranged reads report their own.
            with idle_connection(self._obj, self._needed.set) as granted, suppress(Exception):
                if not granted:
                    return
                try:
                    await transfer.connect()
                except Exception:
                    transfer.close()  # The standby request tries again.
                self._begun.set()
                standby = StandbyRequest(self._obj, transfer, lambda: 0, self._needed)
                try:
                    await self._needed.wait()
                finally:
                    transfer = standby.take()
                await self._keep_copy(transfer)
        finally:
            transfer.close()
            self._begun.set()
            self._settled.set()

    async def _keep_copy(self, transfer: Transfer) -> None:
        threads = self._obj.ctx.threads
        with await threads.open(tempfile.TemporaryFile) as file:
            while chunk := await transfer.read():
                await threads.run(file.write, chunk)
            await threads.run(file.flush)
            self._copy = file
            self._settled.set()
            await asyncio.Event().wait()  # Keep the file until this task is cancelled.


def _read(file: IO[bytes], start: int, end: int | None) -> bytes:
    count = CHUNK_BYTES if end is None else min(CHUNK_BYTES, end - start)
    return os.pread(file.fileno(), count, start)


def _call_on(loop: asyncio.AbstractEventLoop, call: Callable[[], None]) -> None:
    with suppress(RuntimeError):  # The loop has been closed.
        loop.call_soon_threadsafe(call)
