"""What each kind of store provides."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TypeAlias

CHUNK_BYTES = 256 << 10
MAX_CONNECTIONS = 512
STALL_SECONDS = 60.0

Entry: TypeAlias = tuple[str, int | None]  # A URL, and its size if that is known.


@dataclass(frozen=True)
class Body:
    chunks: AsyncIterator[bytes]
    version: str  # Differs whenever the object does, as far as the store lets us tell.
    start: int  # Where the chunks begin: 0 if the store would not seek.


class ShorterError(Exception):
    """The object ends before the byte that was asked for."""


class Backend(ABC):
    """Raises whatever its client raises; callers make that a `StorageError`."""

    @abstractmethod
    def open(self, url: str, start: int) -> AbstractAsyncContextManager[Body]:
        """The object from byte `start` on."""

    @abstractmethod
    async def list(self, pattern: str) -> Iterable[Entry]:
        """The files in a folder and below, those that match a glob, or the one named."""

    async def read(self, url: str) -> bytes:
        async with self.open(url, 0) as body:
            return b"".join([chunk async for chunk in body.chunks])

    async def aclose(self) -> None:  # noqa: B027 - most backends hold nothing open
        pass
