"""Any fsspec filesystem, through its blocking interface in threads."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import Any

import fsspec

from asyncpipe.engine.threads import Threads
from asyncpipe.storage.backend import CHUNK_BYTES, Backend, Body, Entry
from asyncpipe.storage.urls import is_pattern

_VERSION_FIELDS = ("ETag", "etag", "generation", "md5Hash", "mtime", "last_modified", "created")


class Filesystem(Backend):
    def __init__(self, threads: Threads, options: Mapping[str, Any]) -> None:
        self._threads = threads
        self._options = options

    @asynccontextmanager
    async def open(self, url: str, start: int) -> AsyncIterator[Body]:
        fs, path = await self._threads.run(self._locate, url)
        info = await self._threads.run(fs.info, path)
        stamp = next((info[name] for name in _VERSION_FIELDS if info.get(name)), "")
        size = info.get("size")

        async def chunks() -> AsyncGenerator[bytes, None]:
            # By position: some filesystems hand every reader the same file object.
            for offset in range(start, size, 32 * CHUNK_BYTES):
                end = min(size, offset + 32 * CHUNK_BYTES)
                yield await self._threads.run(fs.cat_file, path, start=offset, end=end)

        async with aclosing(chunks()) as body:
            yield Body(body, f"{size}:{stamp}", start)

    async def read(self, url: str) -> bytes:
        fs, path = await self._threads.run(self._locate, url)
        return bytes(await self._threads.run(fs.cat_file, path))

    async def list(self, pattern: str) -> Iterable[Entry]:
        return await self._threads.run(self._list, pattern)

    def _list(self, pattern: str) -> Iterable[Entry]:
        fs, path = self._locate(pattern)
        fs.invalidate_cache()
        found = (fs.glob if is_pattern(path.rstrip("/")) else fs.find)(path, detail=True)
        # In a chain such as zip://*.tar::s3://bucket/a.zip, one link holds the path.
        links = pattern.split("::")
        at = next(n for n, link in enumerate(links) if "://" in link)
        scheme = links[at].partition("://")[0]
        return [
            ("::".join([*links[:at], f"{scheme}://{name}", *links[at + 1 :]]), size)
            for name, size in files_among(found)
        ]

    def _locate(self, url: str) -> tuple[Any, str]:
        fs, path = fsspec.core.url_to_fs(url, **self._options)
        return fs, path


def files_among(found: Mapping[str, Mapping[str, Any]]) -> Iterable[Entry]:
    """The files in one of fsspec's detailed listings, which hold folders too."""
    return (
        (name, info.get("size"))
        for name, info in found.items()
        if info["type"] != "directory" and not name.endswith("/")
    )
