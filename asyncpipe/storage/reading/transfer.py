"""One range of one version of an object, over as many requests as that takes."""

import math
from collections.abc import Awaitable, Callable
from functools import partial

from asyncpipe.engine.census import host_of
from asyncpipe.engine.context import Context
from asyncpipe.engine.hashing import blake2
from asyncpipe.engine.outages import Visit
from asyncpipe.engine.stats import StageStats
from asyncpipe.errors import Error, StateError
from asyncpipe.storage.backends.base import Backend, Body, Info
from asyncpipe.storage.faults import (
    ChangedError,
    PastEndError,
    PermanentError,
    StalledError,
    TransientError,
    replaced,
)
from asyncpipe.storage.file import File
from asyncpipe.storage.reading.expiry import safe_seconds
from asyncpipe.storage.retry import Tries
from asyncpipe.storage.urls import redact

# Where a store gives no version, a new request goes back this far, and the bytes must agree.
OVERLAP_BYTES = 16 << 10


class RangeIgnoredError(Error):
    """The store sent the object from its start. It is handled, and never reaches a user."""


class VersionedObject:
    """An object, held to a saved `version`, or else to the first that is seen."""

    def __init__(self, ctx: Context, stats: StageStats, file: File, version: str = "") -> None:
        self.ctx = ctx
        self.stats = stats
        self.file = file
        self.version = version
        self.info: Info | None = None
        self.size: int | None = None  # From any reply that has given it.
        self.replaced = False
        self.failures = 0  # Of another way to read it. The next tries count on from there.
        self.seeks = True  # Until the store is seen to ignore a range.
        watch = ctx.watch_over(stats)
        self._visit: Visit | None = None if watch is None else watch.visit(file.url)

    @property
    def is_signed(self) -> bool:
        """Whether its URL looks like a link that will expire."""
        return safe_seconds(self.file.url) < math.inf

    @property
    def idle_requests(self) -> dict[Callable[[], None], str | None]:
        """Those that the pass keeps open and unread: what ends each, and its host."""
        return self.ctx.outermost.once("idle requests", dict)

    def close_idle_requests(self) -> None:
        """A server that takes one request at a time answers no other while one is left open."""
        for end, host in list(self.idle_requests.items()):
            if host == host_of(self.file.url):
                end()

    def tries(self) -> Tries:
        tries = Tries(self.ctx, self.stats, self.file.storage, self.file.url, visit=self._visit)
        tries.failures, self.failures = self.failures, 0
        return tries

    async def look_up(self) -> Info:
        """What the store says of it now, unchecked."""

        def request(backend: Backend) -> Awaitable[Info]:
            return backend.stat(self.file.url)

        return await self.tries().until_done(request, hedged=True)

    def check(self, info: Info) -> None:
        if self.info is not None and info[:2] == self.info[:2]:
            return
        if not self._fits(info) or len({self.size, info.size} - {None}) > 1:
            raise self.changed()
        self.version, self.info = self.version or digest(info.version), self.info or info
        self.size = self.size if info.size is None else info.size

    async def confirm(self, info: Info) -> None:
        """As `check`, but the store is asked before a saved version is refused."""

        def request(backend: Backend) -> Awaitable[str | None]:
            return backend.former_version(self.file.url)

        if self.info is None and not self._fits(info):
            info = info._replace(alias=await self.tries().until_done(request))
        self.check(info)

    def _fits(self, info: Info) -> bool:
        return self.version in ("", digest(info.version), info.alias and digest(info.alias))

    def changed(self) -> Error:
        self.replaced = True
        url = redact(self.file.url)
        if self.info is not None or not self.version:
            return replaced(url)
        return StateError(
            f"{url} has changed since the state was saved, so its saved position means nothing. "
            "Restore the file (a copy must keep its modification time), or start without the "
            "state and call set_epoch()."
        )


class Transfer:
    """From `position` to `end` or the object's end. Closing it only hangs up: it can read on."""

    def __init__(
        self, obj: VersionedObject, position: int, end: int | None, must_seek: bool = False
    ) -> None:
        self.position = position
        self.end = end
        self.splittable = False
        self._obj = obj
        self._must_seek = must_seek
        self._tries = obj.tries()
        self._body: Body | None = None
        self._body_at = 0
        self._tail = b""
        self._unread: bytes | None = None

    async def connect(self) -> None:
        """One try at the request, whose reply then waits to be read."""
        self._unread = await self._receive()

    async def read(self) -> bytes:
        """The next chunk, or b"" at the end."""
        while self.end is None or self.position < self.end:
            try:
                if chunk := self._new_part_of(await self._receive()):
                    self.position += len(chunk)
                    self._tries.failures = 0
                    return chunk
            except PastEndError:
                await self._check_end()
            except ChangedError:
                raise self._obj.changed() from None
            except Exception as error:
                if not self.is_open and (self.is_failing or isinstance(error, StalledError)):
                    self._obj.close_idle_requests()
                self.close()
                await self._tries.back_off(error)
        self.close()
        return b""

    @property
    def is_open(self) -> bool:
        return self._body is not None

    @property
    def is_failing(self) -> bool:
        return self._tries.failures > 0

    def close(self) -> None:
        body, self._body, self._unread = self._body, None, None
        if body is not None:
            body.close()

    async def _receive(self) -> bytes:
        if (unread := self._unread) is not None:
            self._unread = None
            return unread
        if self._body is not None:
            return await self._tries.follow_up(self._body.read)
        start = self.position - len(self._tail)
        body, chunk = await self._tries.once(partial(self._open, start), True, _hang_up)
        self._body, self._body_at = body, body.start
        await self._obj.confirm(body.info)
        self.splittable = body.splittable and body.info.has_version
        if (size := self._obj.size) is not None:
            self.end = size if self.end is None else min(self.end, size)
        if body.start > start:
            raise PermanentError(f"the server was asked for byte {start}, and sent {body.start}")
        if body.start < start:
            self._obj.seeks = False
            if self._must_seek:
                raise RangeIgnoredError
        return chunk

    async def _open(self, start: int, backend: Backend) -> tuple[Body, bytes]:
        """With the first chunk, so that a hedge also covers a reply that stalls after its head."""
        info = self._obj.info
        to_the_end = info is not None and self.end == info.size and not self._must_seek
        body = await backend.get(self._obj.file.url, start, None if to_the_end else self.end, info)
        try:
            return body, await body.read()
        except BaseException:
            body.close()
            raise

    def _new_part_of(self, chunk: bytes) -> bytes:
        assert self._body is not None
        info = self._body.info
        if not chunk:
            if (size := self._obj.size) is not None and self.position < size:
                raise TransientError(f"the reply broke off at byte {self._body_at} of {size}")
            if self._body_at < self.position and self._tail:
                raise ChangedError
            self.end = self.position
            return b""
        at, self._body_at = self._body_at, self._body_at + len(chunk)
        if at < self.position:
            tail_at = self.position - len(self._tail)
            again = chunk[max(0, tail_at - at) : self.position - at]
            if not self._tail.startswith(again, max(0, at - tail_at)):
                raise ChangedError
            chunk = chunk[self.position - at :]
        if self.end is not None:
            chunk = chunk[: max(0, self.end - self.position)]
        if not info.has_version:
            self._tail = (self._tail + chunk[-OVERLAP_BYTES:])[-OVERLAP_BYTES:]
        return chunk

    async def _check_end(self) -> None:
        """Nothing is at `position`: either the object ends by there, or it has been replaced."""
        info = await self._obj.look_up()
        self._obj.check(info)
        if info.size is not None and info.size > self.position:
            raise self._obj.changed()
        self.end = self.position


def _hang_up(opened: tuple[Body, bytes]) -> None:
    opened[0].close()


def digest(version: str) -> str:
    return blake2(version.encode(errors="surrogatepass"), size=8).hexdigest()
