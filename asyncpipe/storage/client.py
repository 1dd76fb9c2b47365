"""The entry point for readers: an object's bytes, from the cache or from its store."""

import io
from collections.abc import Callable
from contextlib import aclosing
from functools import partial

from asyncpipe.storage import backends
from asyncpipe.storage.backends.base import PART_BYTES, SMALL_BYTES, Chunks, Info
from asyncpipe.storage.backends.content_encoding import decode
from asyncpipe.storage.backends.local import fill
from asyncpipe.storage.cache import cache_for
from asyncpipe.storage.faults import ChangedError, StalledError
from asyncpipe.storage.reading.decoding import content
from asyncpipe.storage.reading.pieces import gated, in_pieces
from asyncpipe.storage.reading.ranges import Claim, ParallelRead
from asyncpipe.storage.reading.signed_links import ExpiryFallback, idle_connection
from asyncpipe.storage.reading.transfer import VersionedObject
from asyncpipe.storage.retry import Tries
from asyncpipe.storage.urls import is_local, safe_seconds

_DETOUR_READS = 256


class Stream(VersionedObject):
    """One object, as readers see it. Every read through it gets the same version."""

    cached = True  # Whether it goes through its storage's cache, if that has one.
    _by_ranges = False  # Whether its reader jumps about, as in Parquet and zip.
    _fallback: ExpiryFallback | None = None
    _detour = 0  # How many more ranges skip the small-object client, since it left one unread.

    def chunks(self, start: int, end: int | None = None, eager: bool = False) -> Chunks:
        """Its content. With `eager`, parallel parts start at once, as for a fast consumer."""
        return content(self, partial(self._stored, eager=eager), start, end)

    def _stored(
        self,
        start: int,
        end: int | None,
        eager: bool,
        claim: Claim | None = None,
        failures: int = 0,
    ) -> Chunks:
        """The stored bytes, within the limits on open files that a wide `mix` sets."""
        input_budget, reader_memory = self.ctx.input_budget, self.ctx.reader_memory
        fetch = partial(self._chunks, eager=eager, failures=failures)
        if input_budget is not None and eager:
            return gated(input_budget.mix_budget.reads, partial(fetch, start, end), claim)
        if reader_memory is not None:
            return in_pieces(self, reader_memory, start, end, partial(fetch, claim=None))
        return fetch(start, end, claim)

    def _chunks(
        self, start: int, end: int | None, claim: Claim | None, eager: bool, failures: int
    ) -> Chunks:
        def fetch(position: int, claim: Claim | None) -> Chunks:
            if claim is not None and not safe_seconds(self.file.url):
                claim = partial(self._claim_while_open, claim)
            chunks = ParallelRead(self, position, end, eager, failures).chunks(claim)
            if not (self._by_ranges and self.is_signed):
                return chunks
            self._fallback = self._fallback or ExpiryFallback(self)
            return self._fallback.chunks(self, chunks, position, end)

        cache = cache_for(self.ctx, self.file) if self.cached else None
        return cache.read(self, start, end, fetch, claim) if cache else fetch(start, claim)

    async def _claim_while_open(self, claim: Claim, size: int, hang_up: Callable[[], None]) -> None:
        """Keeps the request open while waiting for memory, since the link may expire by then."""
        with idle_connection(self, hang_up) as granted:
            await claim(size, (lambda: None) if granted else hang_up)

    async def read(self, start: int, end: int | None) -> bytes:
        return await _joined(self.chunks(start, end, True))

    async def read_range(self, start: int, end: int) -> bytes:
        """`read`, at less CPU for a small range once `info` is known. Many may run at once.

        It keeps no request open against a link's expiry, since that would be one for every file.
        """
        info, tries, input_budget = self.info, self.tries(), self.ctx.input_budget
        if self._detour:
            self._detour -= 1
        elif info is not None and self._is_small_range(info, start, end):
            if input_budget is None:
                data = await self._small_range(tries, info, start, end)
            else:
                async with input_budget.mix_budget.reads:
                    data = await self._small_range(tries, info, start, end)
            if data is not None:
                return data
        stored = partial(self._stored, eager=True, failures=tries.failures)
        return await _joined(content(self, stored, start, end))

    def _is_small_range(self, info: Info, start: int, end: int) -> bool:
        return (
            0 <= start < end <= min(start + SMALL_BYTES, info.size or 0)
            and info.has_version
            and not info.encoding
            and self.seeks
            and not (self.cached and cache_for(self.ctx, self.file))
        )

    async def _small_range(self, tries: Tries, info: Info, start: int, end: int) -> bytes | None:
        """One try. The full client makes any others, since it can continue a broken reply."""
        url = self.file.url
        try:
            backend = await backends.connect(self.ctx.outermost, url, self.file.storage)
            if not backend.can_get_range(url, info):
                return None
            data = await tries.once(
                lambda store: store.get_range(url, start, end, info), True, backend=backend
            )
        except StalledError:
            data = None  # It may just be slow. A read in chunks can tell that from a stall.
        except Exception as error:
            await tries.back_off(error)
            return None
        if data is None:
            self._detour = _DETOUR_READS
        return data

    async def read_into(self, buffer: memoryview, start: int) -> int:
        """Fills it, and returns the count. For many megabytes, this is much quicker than `read`."""
        if is_local(url := self.file.url):
            threads, tries = self.ctx.threads, self.tries()
            info, filled = await tries.until_done(lambda _: threads.run(fill, buffer, url, start))
            self.check(info)
            return filled
        filled = 0
        async with aclosing(self.chunks(start, start + len(buffer), True)) as chunks:
            async for chunk in chunks:
                buffer[filled : filled + len(chunk)] = chunk
                filled += len(chunk)
        return filled

    async def first_bytes(self, count: int) -> bytes:
        """Also sets `size`, from a GET like those that follow, since a HEAD may disagree."""
        self._by_ranges = True
        if len(data := await self.read(0, count)) < count and not self.decoded:
            self.size = len(data)
        return data

    async def read_all(self, claim: Claim | None = None) -> bytes:
        """The object, with any Content-Encoding undone."""
        file, failures = self.file, 0
        if (file.size or 0) < 2 * PART_BYTES and cache_for(self.ctx, file) is None:
            tries, input_budget = self.tries(), self.ctx.input_budget
            if input_budget is None:
                data = await self._small(tries)
            else:
                async with input_budget.mix_budget.reads:
                    data = await self._small(tries)
            if data is not None:
                return data
            failures = tries.failures
        data = await _joined(self._stored(0, None, True, claim, failures))
        if self.info is None or not self.info.encoding:
            return data
        return await self.ctx.threads.run(decode, data, self.info.encoding, file.url)

    async def _small(self, tries: Tries) -> bytes | None:
        url, storage = self.file.url, self.file.storage
        while True:
            try:
                backend = await backends.connect(self.ctx.outermost, url, storage)
                if not backend.can_get_small(url):
                    return None
                return await tries.once(lambda store: store.get_small(url), True, backend=backend)
            except ChangedError:
                raise self.changed() from None
            except Exception as error:
                if isinstance(error, StalledError) and not backend.hides_progress:
                    return None  # It may just be slow. A read in chunks can tell that from a stall.
                await tries.back_off(error)


async def _joined(chunks: Chunks) -> bytes:
    async with aclosing(chunks):
        first = await anext(chunks, b"")
        if not (second := await anext(chunks, b"")):
            return first
        # Chunk by chunk: one big join would block the loop, and need twice the memory.
        joined = io.BytesIO()
        joined.writelines((first, second))
        async for chunk in chunks:
            joined.write(chunk)
    return joined.getvalue()
