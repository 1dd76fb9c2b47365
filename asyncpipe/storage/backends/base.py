"""What each kind of store provides: single requests. Retries and all else are built on them."""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from asyncpipe.storage.backends.hedging import Hedger

CHUNK_BYTES = 256 << 10
PART_BYTES = 4 << 20
MAX_CONNECTIONS = 512

Entry: TypeAlias = tuple[str, int | None]  # A URL, and its size if that is known.
Named: TypeAlias = tuple[str, Entry]  # With its name below some folder.


class Info(NamedTuple):
    version: str  # Saved states hold its hash, so its form must never change.
    size: int | None
    has_version: bool = True  # Whether `version` tells apart two objects of one size.
    alias: str | None = None  # Another form of the same version.
    encoding: str = ""  # HTTP's Content-Encoding.


class Body(NamedTuple):
    info: Info
    start: int  # Where it begins: 0 if the store would not seek.
    read: Callable[[], Awaitable[bytes]]  # The next chunk, or b"" at the end.
    close: Callable[[], object]
    splittable: bool = True  # Whether ranges beside this one are worth asking for.


@dataclass
class ListPage:
    """Part of a folder's listing. Names are relative to the folder."""

    files: list[Named] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    next: str | None = None
    versions: dict[str, str] = field(default_factory=dict)  # By URL, where the listing has them.


@dataclass(frozen=True)
class ListQuery:
    """A store may ignore `stem`, `deep` and `nested`, which only save requests."""

    folder: str  # A URL whose path ends in a slash.
    stem: str  # How the wanted names begin.
    deep: bool  # Whether all that is in its subfolders is wanted too.
    token: str | None = None  # The last page's `next`.
    nested: bool = False  # Whether the wanted files lie in its subfolders.


class Backend(ABC):
    """Raises whatever its client raises; `faults` tells which of that is worth another try."""

    timed = True  # Whether a call that stalls can be given up and made again.
    hides_progress = False  # Whether a call moves megabytes without showing progress.
    hedger: Hedger | None = None
    gate: asyncio.Semaphore | None = None  # Waited for before a call's clock starts.

    @abstractmethod
    async def get(self, url: str, start: int, end: int | None, known: Info | None) -> Body:
        """The object from `start` to at least `end`. `known` is what an earlier reply said."""

    @abstractmethod
    async def stat(self, url: str) -> Info: ...

    async def former_version(self, url: str) -> str | None:
        """What an older saved state may call the version, if only a request can tell."""
        return None

    def can_get_small(self, url: str) -> bool:
        """Whether this object, if it is small, is cheaper to read without its version."""
        return False

    async def get_small(self, url: str) -> bytes | None:
        """The shortcut: all of a small object, or None if it needs `get` after all."""
        return None

    @property
    def for_retries(self) -> "Backend":
        return self

    async def aclose(self) -> None:  # noqa: B027 - some backends hold nothing open
        pass


class Remote(Backend):
    @abstractmethod
    async def page(self, query: ListQuery) -> ListPage: ...

    async def as_listed(self, url: str) -> str:
        """The URL as a listing would spell it."""
        return re.sub("^s3a:", "s3:", url)
