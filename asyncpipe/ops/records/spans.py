"""The indexed readers whose records each lie in one span of bytes."""

import asyncio
from abc import abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from asyncpipe.engine.concurrency.tasks import Scope
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Items, Origin, T
from asyncpipe.engine.sizes import estimate_size
from asyncpipe.errors import StorageError
from asyncpipe.ops.indexed import BLOCK, Block, Picks
from asyncpipe.ops.layout import Layout
from asyncpipe.ops.records.catalog import Catalog, Part
from asyncpipe.ops.records.stage import IndexedReader, origins_of
from asyncpipe.storage.client import Stream
from asyncpipe.storage.scattered import Ranges, ScatteredReads
from asyncpipe.storage.seeking import stream_for

# Makes a record, or a `Later`, from a span's bytes, its start and its tag.
Parse: TypeAlias = Callable[[bytes, int, int], Any]

_RUN_BYTES, _MOST_RUN_ITEMS = 1 << 20, 1024
_MIXED_BYTES, _MOST_MIXED = 48 << 20, 32
_LATER_ITEMS, _LATER_BYTES = 64, 32 << 20


class Later(NamedTuple):
    """A record that takes a thread, or more reads."""

    make: Callable[[], Awaitable[Any]]
    size: int | None = None  # Of the record, if that is known.


class MisfitError(Exception):
    """The bytes are not those that the scan saw. A user gets a `StorageError`."""


class _Unfinished(NamedTuple):
    result: asyncio.Future[tuple[Any, Exception | None]]
    owner: int
    origin: Origin
    size: int


class SpanReader(IndexedReader[T]):
    why_misfit = "the file was changed and kept its size and date, or the index is damaged"

    @abstractmethod
    def parser_for(self, ctx: Context, part: Part, stream: Stream) -> Parse: ...

    def layout_of(self, catalog: Catalog, length: int | None) -> Layout:
        record_bytes = max(1, catalog.stored_bytes // max(1, len(catalog)))
        length = length or max(1, min(_MOST_RUN_ITEMS, _RUN_BYTES // record_bytes))
        mixed = max(2, min(_MOST_MIXED, _MIXED_BYTES // (length * record_bytes)))
        return Layout.of(len(catalog), length)._replace(mixed=mixed)

    async def fetch(self, ctx: Context, catalog: Catalog, picks: Picks) -> Items[T]:
        stats, parts, drain = ctx.stats[self.name], catalog.parts, ctx.drain

        @cache
        def stream_of(owner: int) -> Stream:
            found = parts[owner].found
            assert found.info is not None
            return stream_for(ctx, stats, found.file, found.info)

        parser_of = cache(lambda owner: self.parser_for(ctx, parts[owner], stream_of(owner)))
        spans = ScatteredReads(ctx, stats, stream_of).read(self._ranges(ctx, catalog, picks))
        waiting: deque[_Unfinished] = deque()
        waiting_bytes = 0
        most_items, most_bytes = ctx.scaled(_LATER_ITEMS), min(_LATER_BYTES, ctx.stage_memory // 4)
        typical = most_bytes  # A record's size, as the latest ones suggest.
        with ctx.background() as scope:
            async for (owner, origin, start, tag), data in ctx.closing(spans):
                if drain.asked:
                    return
                try:
                    if isinstance(data, Exception):
                        raise data
                    record, error = parser_of(owner)(data, start, tag), None
                except Exception as failure:
                    record, error = None, failure
                if not (waiting or error or type(record) is Later):
                    yield record, None, origin
                    continue
                size = 0 if isinstance(data, Exception) else len(data)
                if type(record) is Later:
                    size += typical if record.size is None else record.size
                waiting.append(_Unfinished(_started(scope, record, error), owner, origin, size))
                waiting_bytes += size
                while waiting and (
                    waiting[0].result.done()
                    or len(waiting) >= most_items
                    or waiting_bytes > most_bytes
                ):
                    waiting_bytes -= (first := waiting.popleft()).size
                    record = await self._result(ctx, catalog, first)
                    typical = max(typical // 2, estimate_size(record))
                    yield record, None, first.origin
            while waiting and not drain.asked:
                first = waiting.popleft()
                yield await self._result(ctx, catalog, first), None, first.origin

    async def _ranges(
        self, ctx: Context, catalog: Catalog, picks: Picks
    ) -> AsyncGenerator[Ranges, None]:
        def look_up(block: Block) -> Ranges:
            owners, rows, numbers = catalog.locate(block.positions)
            entries = catalog.entries(owners, rows)
            origins = origins_of(ctx, catalog, block, owners, numbers)
            columns = owners.tolist(), origins, entries.starts.tolist(), entries.tags.tolist()
            notes = list(zip(*columns, strict=True))
            return Ranges(owners, entries.starts, entries.sizes, notes, block.groups)

        for block in picks.growing(BLOCK):
            if len(block.positions):
                try:
                    yield await ctx.threads.run(look_up, block)
                except StorageError as error:
                    error.stage = self.name
                    raise
            elif ctx.pacer.due():
                await ctx.pacer.pause()

    async def _result(self, ctx: Context, catalog: Catalog, pending: _Unfinished) -> Any:
        record, error = await pending.result
        if error is None:
            return record
        part = catalog.parts[pending.owner]
        if isinstance(error, MisfitError):
            await ctx.threads.run(catalog.folder.discard, part.found.name)
            error = StorageError(
                f"{part.origin[0]} does not fit its index: {self.why_misfit}. The index has been "
                "discarded, and a new loader builds it again."
            )
        raise self.located(error, part, pending.origin)


def _started(
    scope: Scope, record: Any, error: Exception | None
) -> asyncio.Future[tuple[Any, Exception | None]]:
    result: asyncio.Future[tuple[Any, Exception | None]] = asyncio.Future()

    async def make() -> None:
        try:
            outcome: tuple[Any, Exception | None] = await record.make(), None
        except Exception as failure:
            outcome = None, failure
        with suppress(asyncio.InvalidStateError):  # Its reader has been cancelled.
            result.set_result(outcome)

    if type(record) is Later:
        scope.spawn(make)
    else:
        result.set_result((record, error))
    return result
