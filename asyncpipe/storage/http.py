"""HTTP. fsspec lists index pages and builds the session; bodies are read from aiohttp itself.

fsspec's own reads drop headers, can't seek in a stream, and report any failure as "not found".
"""

from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import Any

import aiohttp
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from asyncpipe.storage.backend import (
    CHUNK_BYTES,
    MAX_CONNECTIONS,
    STALL_SECONDS,
    Backend,
    Body,
    Entry,
    ShorterError,
)
from asyncpipe.storage.filesystem import files_among
from asyncpipe.storage.urls import is_pattern


class _Index(HTTPFileSystem):  # type: ignore[misc]
    """fsspec's walk takes a page that it can't reach for an empty folder."""

    async def _ls(self, url: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return await super()._ls(url, *args, **kwargs)
        except FileNotFoundError:
            raise
        except OSError as error:
            raise aiohttp.ClientError(f"{url}: {error!r}") from error


class Http(Backend):
    def __init__(self, fs: HTTPFileSystem, session: aiohttp.ClientSession) -> None:
        self._fs = fs
        self._session = session
        self._request = dict(fs.kwargs)
        self._headers = {"Accept-Encoding": "identity", **self._request.pop("headers", {})}

    @classmethod
    async def connect(cls, options: Mapping[str, Any]) -> "Http":
        client = {
            # The default limits a whole request to five minutes, which cuts long streams.
            "timeout": aiohttp.ClientTimeout(sock_connect=STALL_SECONDS, sock_read=STALL_SECONDS),
            "read_bufsize": CHUNK_BYTES,
            **options.get("client_kwargs", {}),
        }
        if "connector" not in client:
            client["connector"] = aiohttp.TCPConnector(limit=MAX_CONNECTIONS)
        settings = {**options, "client_kwargs": client}
        fs = _Index(**settings, asynchronous=True, skip_instance_cache=True)
        return cls(fs, await fs.set_session())

    @asynccontextmanager
    async def open(self, url: str, start: int) -> AsyncIterator[Body]:
        headers = {"Range": f"bytes={start}-"} if start else {}
        # Ranges count the bytes as they are stored, so a Content-Encoding is left to the reader.
        async with self._get(url, headers, auto_decompress=False) as response:
            got = response.headers
            ranged = response.status == 206
            size = got.get("Content-Range" if ranged else "Content-Length", "").rpartition("/")[2]
            version = got.get("ETag") or f"{size}:{got.get('Last-Modified', '')}"
            # As they came off the socket: aiohttp's other reads join them, which is a copy.
            chunks = (chunk async for chunk, _ in response.content.iter_chunks())
            async with aclosing(chunks):
                yield Body(chunks, version, start if ranged else 0)

    async def read(self, url: str) -> bytes:
        async with self._get(url, {}) as response:
            return await response.read()

    async def list(self, pattern: str) -> Iterable[Entry]:
        if not is_pattern(pattern):
            return [(pattern, None)]
        found = await self._fs._glob(pattern + "**" * pattern.endswith("/"), detail=True)
        return [(url, None) for url, _ in files_among(found) if "?" not in url]

    async def aclose(self) -> None:
        await self._session.close()

    @asynccontextmanager
    async def _get(
        self, url: str, headers: dict[str, str], **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        # Quoting a presigned URL again would break its signature.
        target = URL(url, encoded="?" in url and url.isascii() and " " not in url)
        options = {**self._request, **options, "headers": self._headers | headers}
        async with self._session.get(target, **options) as response:
            if response.status == 416:
                raise ShorterError
            if response.status not in (200, 206):
                raise OSError(f"HTTP {response.status} {response.reason}")
            yield response
