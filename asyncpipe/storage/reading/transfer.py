"""One range of one version of an object, over as many requests as that takes."""

import math
from collections.abc import Callable
from functools import cached_property, partial

from asyncpipe.engine.context import Context
from asyncpipe.engine.hashing import blake2
from asyncpipe.engine.outages import WatchedRead, host_of
from asyncpipe.engine.stats import StageCounters
from asyncpipe.errors import Error, StateError
from asyncpipe.storage import faults
from asyncpipe.storage.backends.base import Backend, Body, Info
from asyncpipe.storage.file import File
from asyncpipe.storage.retry import Tries
from asyncpipe.storage.urls import redact, safe_seconds

# Without a version to compare, a new request re-reads this many bytes, and they must match.
OVERLAP_BYTES = 16 << 10


class RangeIgnoredError(Error):
    """The store sent the object from its start. It is handled, and never reaches a user."""


class VersionedObject:
    """An object whose replies must all have one version: the saved `version`, or the first seen."""

    def __init__(self, ctx: Context, stats: StageCounters, file: File, version: str = "") -> None:
        self.ctx = ctx
        self.stats = stats
        self.file = file
        self.version = version
        self.info: Info | None = None
        self.size: int | None = None  # From any reply that has given it.
        self.replaced = False
        self.seeks = True  # Until the store is seen to ignore a range.
        # Whether a Content-Encoding is undone, or None until known. If so, `size` is still the
        # stored size.
        self.decoded: bool | None = None
        watch = ctx.watch_over(stats)
        self._visit: WatchedRead | None = None if watch is None else watch.visit(file.url)

    @cached_property
    def is_signed(self) -> bool:
        """Whether its URL looks like a link that will expire."""
        return safe_seconds(self.file.url) < math.inf

    @property
    def idle_requests(self) -> dict[Callable[[], None], str | None]:
        """The requests that the pass keeps open and unread: each one's closer, and its host."""
        return self.ctx.outermost.once("idle requests", dict)

    def close_idle_requests(self) -> None:
        """Closes those to this host, in case it serves only one request at a time."""
        for end, host in list(self.idle_requests.items()):
            if host == host_of(self.file.url):
                end()

    def tries(self, failures: int = 0) -> Tries:
        file = self.file
        return Tries(self.ctx, self.stats, file.storage, file.url, "read", self._visit, failures)

    async def look_up(self) -> Info:
        """The object's current `Info`, which is not checked against the expected version."""
        return await self.tries().until_done(lambda store: store.stat(self.file.url), hedged=True)

    def check(self, info: Info) -> None:
        """Raise unless a reply describes the expected version. The first reply sets that."""
        if self.info is not None and info.matches(self.info):
            return
        if not self._fits(info) or len({self.size, info.size} - {None}) > 1:
            raise self.changed()
        self.version, self.info = self.version or digest(info.version), self.info or info
        self.size = self.size if info.size is None else info.size

    async def confirm(self, info: Info) -> None:
        """Like `check`, but a saved version may also match the form that release 0.1.0 used."""
        if self.info is None and not self._fits(info):
            alias = await self.tries().until_done(lambda store: store.former_version(self.file.url))
            info = info._replace(alias=alias)
        self.check(info)

    def _fits(self, info: Info) -> bool:
        return self.version in ("", digest(info.version), info.alias and digest(info.alias))

    def changed(self) -> Error:
        """The error to raise when the object is not the expected version."""
        self.replaced = True
        url = redact(self.file.url)
        if self.info is not None or not self.version:
            return faults.replaced(url)
        return StateError(
            f"{url} has changed since the state was saved, so its saved position means nothing. "
            "Restore the file (a copy must keep its modification time), or start without the "
            "state and call set_epoch()."
        )


class Transfer:
    """Reads from `position` to `end`, with retries. After `close`, the next read reconnects."""

    def __init__(
        self,
        obj: VersionedObject,
        position: int,
        end: int | None,
        must_seek: bool = False,
        failures: int = 0,  # Those that the small-object client has had with this read.
    ) -> None:
        self.position = position
        self.end = end
        self.splittable = False
        self._obj = obj
        self._must_seek = must_seek
        self._tries = obj.tries(failures)
        self._body: Body | None = None
        self._body_at = 0  # The offset of the body's next chunk.
        self._tail = b""  # The last bytes delivered, if the object has no version.
        self._unread: bytes | None = None

    async def connect(self) -> None:
        """Opens the request, with no retry, and leaves its reply unread."""
        self._unread = await self._receive()

    async def read(self) -> bytes:
        """The next chunk, or b"" at the end."""
        while self.end is None or self.position < self.end:
            try:
                if chunk := self._new_part_of(await self._receive()):
                    self.position += len(chunk)
                    self._tries.failures = 0
                    return chunk
            except faults.PastEndError:
                await self._check_end()
            except faults.ChangedError:
                raise self._obj.changed() from None
            except Exception as error:
                if not self.is_open and (self.is_failing or isinstance(error, faults.StalledError)):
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
        request = partial(self._open, start)
        body, chunk = await self._tries.once(request, True, lambda unused: unused[0].close())
        self._body, self._body_at = body, body.start
        await self._obj.confirm(body.info)
        self.splittable = body.splittable and body.info.has_version
        if (size := self._obj.size) is not None:
            self.end = size if self.end is None else min(self.end, size)
        if body.start > start:
            raise faults.PermanentError(
                f"the server was asked for byte {start}, and sent {body.start}"
            )
        if body.start < start:
            self._obj.seeks = False
            if self._must_seek:
                raise RangeIgnoredError
        return chunk

    async def _open(self, start: int, backend: Backend) -> tuple[Body, bytes]:
        """Also reads the first chunk, so that a hedge covers a stall after the headers."""
        info = self._obj.info
        to_the_end = info is not None and self.end == info.size and not self._must_seek
        body = await backend.get(self._obj.file.url, start, None if to_the_end else self.end, info)
        try:
            return body, await body.read()
        except BaseException:
            body.close()
            raise

    def _new_part_of(self, chunk: bytes) -> bytes:
        """Drops the bytes that were delivered already, once they are seen to agree with them."""
        assert self._body is not None
        info = self._body.info
        if not chunk:
            if (size := self._obj.size) is not None and self.position < size:
                raise faults.TransientError(
                    f"the reply broke off at byte {self._body_at} of {size}"
                )
            if self._body_at < self.position and self._tail:
                raise faults.ChangedError
            self.end = self.position
            return b""
        at, self._body_at = self._body_at, self._body_at + len(chunk)
        if at < self.position:
            tail_at = self.position - len(self._tail)
            again = chunk[max(0, tail_at - at) : self.position - at]
            if not self._tail.startswith(again, max(0, at - tail_at)):
                raise faults.ChangedError
            chunk = chunk[self.position - at :]
        if self.end is not None:
            chunk = chunk[: max(0, self.end - self.position)]
        if not info.has_version:
            self._tail = (self._tail + chunk[-OVERLAP_BYTES:])[-OVERLAP_BYTES:]
        return chunk

    async def _check_end(self) -> None:
        """The store has no byte at `position`: either the object ends there, or it was replaced."""
        info = await self._obj.look_up()
        self._obj.check(info)
        if info.size is not None and info.size > self.position:
            raise self._obj.changed()
        self.end = self.position


def digest(version: str) -> str:
    return blake2(version.encode(errors="surrogatepass"), size=8).hexdigest()
