"""What GCS and Azure share: parts as they are stored, whose replies name their version."""

from abc import abstractmethod
from typing import Any, NamedTuple

from asyncpipe.storage.backends.base import PART_BYTES, Info
from asyncpipe.storage.backends.filesystem import AsyncFilesystem
from asyncpipe.storage.content_encoding import codings, decode
from asyncpipe.storage.faults import PermanentError


class FetchedRange(NamedTuple):
    data: bytes
    start: int  # 0 if the range was ignored.
    encoding: str
    pinned: bool  # Whether the reply shows that it is of the version that was asked for.


class Cloud(AsyncFilesystem):
    @abstractmethod
    async def _fetch(self, url: str, start: int, end: int, info: Info | None) -> FetchedRange: ...

    async def _read(self, url: str, start: int, end: int, info: Info) -> bytes:
        part = await self._fetch(url, start, end, info)
        if not part.pinned:
            await self._check(url, info)
        if codings(info.encoding) and not part.encoding:
            raise PermanentError(
                f"it is stored with Content-Encoding: {info.encoding}, which something on the way "
                "undid. Let the Accept-Encoding header through any proxy."
            )
        return part.data[start - part.start :]

    async def _read_if_small(self, url: str) -> bytes | None:
        part = await self._fetch(url, 0, 2 * PART_BYTES, None)
        if len(part.data) == 2 * PART_BYTES:
            return None
        if codings(part.encoding):
            return await self._threads.run(decode, part.data, part.encoding, url)
        return part.data


def entry(bucket: str, name: str, size: int | None) -> dict[str, Any]:
    """As fsspec's `ls` gives them."""
    kind = "directory" if size is None else "file"
    return {"name": f"{bucket}/{name}", "size": size, "type": kind}
