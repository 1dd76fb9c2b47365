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
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from typing import IO, TypeAlias

from asyncpipe.engine.census import host_of
from asyncpipe.engine.crowd import keepable_files
from asyncpipe.errors import StorageError
from asyncpipe.storage.backends.base import CHUNK_BYTES
from asyncpipe.storage.faults import wait_before_retry
from asyncpipe.storage.reading.expiry import safe_seconds
from asyncpipe.storage.reading.transfer import Transfer, VersionedObject

Chunks: TypeAlias = AsyncGenerator[bytes, None]

CONNECTION_BYTES = 1 << 20  # What one holds in its buffers while nobody reads it.
RENEW_SECONDS = 10.0  # S3 closes a connection that has been idle for 20.
_MIN_SPARE = 4


class StandbyRequest:
    """Near its link's end, keeps replacing an idle `transfer` with one from `position()`."""

    def __init__(
        self,
        obj: VersionedObject,
        transfer: Transfer,
        position: Callable[[], int],
        on_refusal: Callable[[], None],
    ) -> None:
        self._transfer = transfer
        self._cancel = obj.ctx.spawn(self._renew, obj, position, on_refusal)

    def take(self) -> Transfer:
        """The latest, which is then the caller's to read or close."""
        self._cancel()
        return self._transfer

    async def _renew(
        self, obj: VersionedObject, position: Callable[[], int], on_refusal: Callable[[], None]
    ) -> None:
        while (safe := safe_seconds(obj.file.url)) < math.inf:
            await asyncio.sleep(max(safe, RENEW_SECONDS))
            spare = Transfer(obj, position(), self._transfer.end)
            try:
                await spare.connect()
                spare, self._transfer = self._transfer, spare
            except Exception as error:
                if wait_before_retry(error) is None:
                    on_refusal()
                    return
            finally:
                spare.close()


@contextmanager
def idle_connection(
    obj: VersionedObject, close_idle_requests: Callable[[], None]
) -> Iterator[bool]:
    """Whether descriptors and memory allow one more to stay open while nobody reads it."""
    idle = obj.idle_requests
    most = min(keepable_files() // 4, max(_MIN_SPARE, obj.ctx.share // 2 // CONNECTION_BYTES))
    if len(idle) >= most:
        yield False
        return
    idle[close_idle_requests] = host_of(obj.file.url)
    try:
        yield True
    finally:
        del idle[close_idle_requests]


class ExpiryFallback:
    """For an object that is read by ranges in any order, for as long as its `obj` lives.

    Once its link has expired, a lifeline copies it to a temporary file, which serves the rest.
    """

    def __init__(self, obj: VersionedObject) -> None:
        self._obj = copy.copy(obj)  # Or this would keep it alive.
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
            # An open request fills its buffers with megabytes, so it waits for the link's end.
            if safe := safe_seconds(self._obj.file.url):
                self._begun.set()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._needed.wait(), safe)
                    return
            # The ranges report their own failures.
            with idle_connection(self._obj, self._needed.set) as granted, suppress(Exception):
                if not granted:
                    return
                try:
                    await transfer.connect()
                except Exception:
                    transfer.close()  # The lifeline tries again.
                self._begun.set()
                standby = StandbyRequest(self._obj, transfer, lambda: 0, self._needed.set)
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
            await asyncio.Event().wait()


def _read(file: IO[bytes], start: int, end: int | None) -> bytes:
    count = CHUNK_BYTES if end is None else min(CHUNK_BYTES, end - start)
    return os.pread(file.fileno(), count, start)


def _call_on(loop: asyncio.AbstractEventLoop, call: Callable[[], None]) -> None:
    with suppress(RuntimeError):  # It has been closed.
        loop.call_soon_threadsafe(call)
