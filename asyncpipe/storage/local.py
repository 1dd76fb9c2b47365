"""The local filesystem."""

import glob
import os
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

from aiofiles.threadpool.binary import AsyncFileIO

from asyncpipe.engine.threads import Threads
from asyncpipe.storage.backend import CHUNK_BYTES, Backend, Body, Entry
from asyncpipe.storage.urls import is_pattern


class Local(Backend):
    def __init__(self, threads: Threads) -> None:
        self._threads = threads

    @asynccontextmanager
    async def open(self, url: str, start: int) -> AsyncIterator[Body]:
        # `aiofiles.open` would leak the file if it were cancelled while opening.
        async with self._threads.opened(lambda: open(url, "rb", buffering=0)) as raw:
            status = await self._threads.run(os.fstat, raw.fileno())
            if start:
                raw.seek(start)
            file = AsyncFileIO(raw, loop=None, executor=self._threads)

            async def chunks() -> AsyncGenerator[bytes, None]:
                while chunk := await file.read(4 * CHUNK_BYTES):
                    yield chunk

            async with aclosing(chunks()) as body:
                yield Body(body, f"{status.st_size}:{status.st_mtime_ns}", start)

    async def read(self, url: str) -> bytes:
        return await self._threads.run(Path(url).read_bytes)  # One hop, where aiofiles takes three.

    async def list(self, pattern: str) -> Iterable[Entry]:
        return await self._threads.run(lambda: list(_find(pattern)))


def _find(pattern: str) -> Iterator[Entry]:
    if os.path.isdir(pattern):
        yield from _walk(pattern, ())
    elif os.path.exists(pattern) or not is_pattern(pattern):
        yield pattern, os.path.getsize(pattern)
    else:
        # Brackets in the name of a folder that exists, such as the current one, are no wildcard.
        root = next(folder for folder in Path(pattern).parents if folder.is_dir())
        escaped = os.path.join(glob.escape(str(root)), Path(pattern).relative_to(root))
        for path in glob.iglob(escaped, recursive=True):
            if not os.path.isdir(path):
                yield path, size_of(path)


def _walk(folder: str, above: tuple[str, ...]) -> Iterator[Entry]:
    """Follows links, but not round in a circle. Unlike `os.walk`, an unreadable folder raises."""
    real = os.path.realpath(folder)
    if real not in above:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_dir():
                    yield from _walk(entry.path, (*above, real))
                else:
                    yield entry.path, size_of(entry.path)


def size_of(path: str) -> int | None:
    """None for a missing file or a broken link, which is left for its reader to report."""
    try:
        return os.path.getsize(path)
    except OSError:
        return None
