"""The local filesystem."""

import io
import os
import stat
from collections.abc import Mapping
from functools import partial
from typing import Any

from aiofiles.threadpool.binary import AsyncFileIO

from asyncpipe.engine.context import Context
from asyncpipe.storage.backends.base import CHUNK_BYTES, Backend, Body, Info
from asyncpipe.storage.faults import ChangedError


class Local(Backend):
    timed = False

    def __init__(self, ctx: Context, scheme: str, options: Mapping[str, Any]) -> None:
        self._threads = ctx.threads

    async def get(self, url: str, start: int, end: int | None, known: Info | None) -> Body:
        # `aiofiles.open` would leak the file if it were cancelled while opening.
        raw = await self._threads.open(partial(_LocalFile, url, start))
        size = 4 * CHUNK_BYTES if end is None else min(4 * CHUNK_BYTES, end - start)
        read = partial(AsyncFileIO(raw, loop=None, executor=self._threads).read, size)
        return Body(raw.info, start, read, raw.close, splittable=False)

    async def get_small(self, url: str) -> bytes | None:
        return await self._threads.run(_read_small, url)  # One thread call. aiofiles takes three.

    async def stat(self, url: str) -> Info:
        return info_of(await self._threads.run(os.stat, url))


class _LocalFile(io.FileIO):
    """Raises if the file is overwritten in place. A rename over it leaves an open file intact."""

    def __init__(self, path: str, start: int = 0) -> None:
        super().__init__(path)
        if start:
            self.seek(start)
        self.info = info_of(os.fstat(self.fileno()))

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if self.info.size is not None and info_of(os.fstat(self.fileno())) != self.info:
            raise ChangedError
        return data


def info_of(status: os.stat_result) -> Info:
    # Pipes, and files such as those in /proc, have contents but no size.
    size = status.st_size if stat.S_ISREG(status.st_mode) and status.st_size else None
    return Info(f"{status.st_size}:{status.st_mtime_ns}", size)


def fill(buffer: memoryview, path: str, start: int) -> tuple[Info, int]:
    """Returns the file's version once it has been read, and the count of bytes. Blocks."""
    with io.BufferedReader(_LocalFile(path, start), 1) as file:
        filled = file.readinto(buffer)
        return info_of(os.fstat(file.fileno())), filled


def read_ranges(path: str, ranges: list[tuple[int, int]]) -> tuple[Info, list[bytes]]:
    """Returns the file's version once they have been read, and their bytes. Blocks."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        pieces = [os.pread(descriptor, end - start, start) for start, end in ranges]
        if any(len(data) < end - start for data, (start, end) in zip(pieces, ranges, strict=True)):
            raise OSError("a read came short")  # As it does beyond 2 GB.
        return info_of(os.fstat(descriptor)), pieces
    finally:
        os.close(descriptor)


def _read_small(path: str) -> bytes | None:
    with _LocalFile(path) as file:
        return file.read() if (file.info.size or 0) < 4 * CHUNK_BYTES else None
