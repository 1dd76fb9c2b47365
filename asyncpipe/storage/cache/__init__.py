"""A disk cache in front of a store. Whatever goes wrong with it, the store is read instead."""

import os
from collections.abc import Callable
from contextlib import aclosing, suppress

from asyncpipe.engine.concurrency.resources import Resource
from asyncpipe.engine.context import Context
from asyncpipe.engine.hashing import blake2
from asyncpipe.engine.log import warn
from asyncpipe.storage.backends.base import Chunks
from asyncpipe.storage.cache import entry
from asyncpipe.storage.cache.quota import BusyError, Quota
from asyncpipe.storage.drafts import is_gone
from asyncpipe.storage.file import File
from asyncpipe.storage.reading.ranges import Claim
from asyncpipe.storage.reading.transfer import VersionedObject, digest
from asyncpipe.storage.secrets import address
from asyncpipe.storage.urls import is_local, redact

_FORMAT = "asyncpipe-cache-1"


def cache_for(ctx: Context, file: File) -> "DiskCache | None":
    folder, limit = file.storage.cache, file.storage.cache_bytes
    if folder is None or is_local(file.url):
        return None
    return ctx.resources.get(f"cache of {limit} in {folder}", lambda: DiskCache(folder, limit))


class DiskCache(Resource):
    def __init__(self, folder: str, limit: int | None) -> None:
        self._folder = folder
        self._root = os.path.join(folder, _FORMAT)
        self._quota = Quota(self._root, limit)
        self._writable = True

    async def read(
        self,
        obj: VersionedObject,
        start: int,
        end: int | None,
        fetch: Callable[[int, Claim | None], Chunks],
        claim: Claim | None,
    ) -> Chunks:
        """Serves it from an entry for the whole object or this exact range, or else `fetch`."""
        threads = obj.ctx.threads
        whole = self._path(obj.file, None)
        found = await threads.run(entry.read, whole, start)
        if found is None and (released := self._path(obj.file, None, True)) != whole:
            found = await threads.run(entry.read, released, start)
            whole = whole if found is None else released
        path, base = whole, 0
        if found is None and end is not None:
            path, base = self._path(obj.file, (start, end)), start
            found = await threads.run(entry.read, path, 0)
        position = start
        if found is not None:
            info = obj.info or await obj.look_up()
            version, stop = digest(info.version), base + found.size
            object_stop = info.size if path == whole else min(info.size or 0, end or 0)
            fits = found.version == version and (info.size is None or stop == object_stop)
            if fits:
                obj.check(info)
                stop = stop if end is None else min(end, stop)
                if claim is not None:
                    await claim(stop - start, lambda: None)
                    claim = None
            while fits and found is not None and found.version == version:
                skip = (position - base) % entry.BLOCK
                if chunk := found.data[skip : skip + max(0, stop - position)]:
                    position += len(chunk)
                    yield chunk
                if position >= stop:
                    return
                found = await threads.run(entry.read, path, position - base)
            await threads.run(self._quota.remove, path)  # Outdated, damaged or just evicted.
        chunks = fetch(position, claim)
        if position == base and self._writable and (end is None or path != whole):
            chunks = self._storing(obj, path, chunks, start, end)
        async with aclosing(chunks):
            async for chunk in chunks:
                yield chunk

    def close(self) -> None:
        """It holds nothing open. It is a resource so that it lasts as long as its loader."""

    async def _storing(
        self, obj: VersionedObject, path: str, chunks: Chunks, start: int, end: int | None
    ) -> Chunks:
        """Passes the chunks on, and writes them to a new entry for as long as that works."""
        async with aclosing(chunks):
            chunk = await anext(chunks, b"")
            assert obj.info is not None
            size = obj.info.size
            expected = None if size is None else max(0, min(size, end or size) - start)
            writer = entry.EntryWriter(self._quota, path, digest(obj.info.version), expected)
            writer.closed = not obj.info.has_version
            if writer.closed and obj.ctx.outermost.memo.first_time(f"unversioned in {self._root}"):
                warn(
                    f"{redact(obj.file.url)} and its likes are not cached: their store gives no "
                    "ETag or date, so a copy could not be told from a newer one. Use download() "
                    "for them."
                )
            unwritten, received = [], 0
            try:
                while True:
                    received += len(chunk)
                    last = not chunk or received == expected
                    if not writer.closed:
                        unwritten.append(chunk)
                        if last or sum(map(len, unwritten)) >= entry.BLOCK:
                            await self._write(obj.ctx, writer, unwritten, last)
                            unwritten = []
                    if chunk:
                        yield chunk
                    if last:
                        return
                    chunk = await anext(chunks, b"")
            finally:
                if not writer.closed:
                    await obj.ctx.threads.finish(writer.discard)

    async def _write(
        self, ctx: Context, writer: entry.EntryWriter, chunks: list[bytes], last: bool
    ) -> None:
        """If that fails, the entry is discarded and the read goes on without it."""
        try:
            with suppress(BusyError):
                if self._writable and await ctx.threads.run(writer.write, chunks, last):
                    return
        except OSError as error:
            # If another process deleted the draft, only this entry is lost.
            if self._writable and not is_gone(error):
                self._writable = False
                warn(
                    f"The cache in {self._folder} is turned off, since it can't be written: "
                    f"{error.strerror}. Reading goes on. Free some space, or lower cache_bytes."
                )
        await ctx.threads.finish(writer.discard)

    def _path(self, file: File, span: tuple[int, int] | None, as_released: bool = False) -> str:
        key = f"{address(file.url, file.storage, as_released)} {span}".encode()
        name = blake2(key, size=16).hexdigest()
        return os.path.join(self._root, name[:2], name)
