"""What a backend provides: single requests, on which retries and all else are built."""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from asyncpipe.storage.backends.hedging import Hedger

CHUNK_BYTES = 256 << 10
PART_BYTES = 4 << 20
SMALL_BYTES = 1 << 20  # The largest reply that the small-object client takes.
MAX_CONNECTIONS = 512

Chunks: TypeAlias = AsyncGenerator[bytes, None]
Entry: TypeAlias = tuple[str, int | None]  # A URL, and its size if that is known.
Named: TypeAlias = tuple[str, Entry]  # An entry, with its path relative to the listed folder.


class Info(NamedTuple):
    version: str  # Saved states hold its hash, so its form must never change.
    size: int | None
    has_version: bool = True  # False if the store gave no ETag or date, but only a size.
    alias: str | None = None  # Another string by which a saved state may know this version.
    encoding: str = ""  # HTTP's Content-Encoding.
    generation: str | None = None  # On GCS, which can be asked for exactly this version.

    def matches(self, other: "Info") -> bool:
        return self.version == other.version and self.size == other.size


class Body(NamedTuple):
    info: Info
    start: int  # The offset of its first byte: 0 if the store ignored the range.
    read: Callable[[], Awaitable[bytes]]  # The next chunk, or b"" at the end.
    close: Callable[[], object]
    splittable: bool = True  # Whether fetching other ranges in parallel is worthwhile.


@dataclass
class ListPage:
    """Part of a folder's listing. Names are relative to the folder."""

    files: list[Named] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    next: str | None = None
    versions: dict[str, str] = field(default_factory=dict)  # By URL, where the listing has them.

    def add_file(self, name: str, url: str, size: int | None, version: str | None = None) -> None:
        self.files.append((name, (url, size)))
        if version:
            self.versions[url] = version


@dataclass(frozen=True)
class ListQuery:
    """Asks for one page. `stem`, `deep` and `nested` save requests, and may be ignored."""

    folder: str  # A URL whose path ends in a slash.
    stem: str  # The prefix of the wanted names.
    deep: bool  # Whether the files in all its subfolders are wanted too.
    token: str | None = None  # The last page's `next`.
    nested: bool = False  # Whether the wanted files lie in its subfolders.


class Backend(ABC):
    """Makes one request and never retries. `faults.py` classifies whatever its client raises."""

    timed = True  # Whether a stalled call may be timed out and made again.
    hides_progress = False  # Whether one call may move megabytes, and so needs a longer timeout.
    hedger: Hedger | None = None
    for_retries: "Backend | None" = None  # Makes the later tries, if not this one itself.
    call_limit: asyncio.Semaphore | None = None  # Acquired before a call's timeout starts.

    @abstractmethod
    async def get(self, url: str, start: int, end: int | None, known: Info | None) -> Body:
        """The object from `start` to at least `end`. `known` is what an earlier reply said."""

    @abstractmethod
    async def stat(self, url: str) -> Info: ...

    async def page(self, query: ListQuery) -> ListPage:
        """One page of a folder's listing. Local folders are listed without a backend."""
        raise NotImplementedError

    async def as_listed(self, url: str) -> str:
        """The URL as a listing would spell it."""
        return re.sub("^s3a:", "s3:", url)

    async def former_version(self, url: str) -> str | None:
        """The version as release 0.1.0 saved it, where that takes an extra request to learn."""
        return None

    def can_get_small(self, url: str) -> bool:
        """Whether `get_small` is worth trying. It is cheaper than `get`, but gives no version."""
        return True

    async def get_small(self, url: str) -> bytes | None:
        """The whole of a small object, or None if the caller has to use `get` instead."""
        return None

    def can_get_range(self, url: str, known: Info) -> bool:
        """Whether `get_range` is worth trying. It is cheaper than `get`."""
        return False

    async def get_range(self, url: str, start: int, end: int, known: Info) -> bytes | None:
        """A small range inside the `known` version, or None if the caller has to use `get`."""
        return None

    async def aclose(self) -> None:  # noqa: B027 - some backends hold nothing open
        pass


def range_header(start: int, end: int | None) -> dict[str, str]:
    """HTTP's `Range` header, or none for a whole object."""
    ranged = start or end is not None
    return {"Range": f"bytes={start}-{'' if end is None else end - 1}"} if ranged else {}
