"""The reader of a format that the user parses."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, aclosing, contextmanager
from types import CoroutineType
from typing import Any

from asyncpipe import arguments
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, T
from asyncpipe.errors import FormatError, UsageError
from asyncpipe.formats import codecs
from asyncpipe.formats.plain import Plain
from asyncpipe.formats.records import MAX_MEMBER_BYTES, too_large
from asyncpipe.ops.readers.interleave import Bookmark, Interleave, Records
from asyncpipe.ops.user_cursors import freeze, thaw
from asyncpipe.storage.client import Stream
from asyncpipe.storage.file import File
from asyncpipe.storage.urls import name_of

_BLOCK_BYTES = 64 << 10  # Fetched at least, for a read that does not follow the last one.
_SKIPPABLE_BYTES = 1 << 20  # A gap up to this size is read through, rather than sought past.


class RecordStream:
    """One file's bytes, for the function that `read_records` is given.

    Requests are retried and cached, and held to one version of the file. A file whose name ends
    in .gz, .zst, .bz2 or .xz is decompressed, and offsets then count its plain bytes.
    """

    def __init__(self, stream: Stream, fetched: tuple[int, bytes] | None = None) -> None:
        """`fetched` is the offset and the bytes of a record that an index has found."""
        self.file: File = stream.file
        self._stream = stream
        # By name, since the first bytes of an unknown format may look like anything.
        self._compressed = codecs.by_name(name_of(self.file.url)) is not None
        self._limit = self.file.storage.max_record_bytes or MAX_MEMBER_BYTES
        self._size = None if fetched is None else stream.size
        self.came_short = False  # Whether a read has met the end.
        self.error: Exception | None = None  # Of a read that failed, even if it was caught.
        self._fetched = self._buffer_start, self._buffer = fetched or (0, b"")
        self._following: AsyncGenerator[bytes, None] | None = None  # What comes after the buffer.
        self._given: list[AsyncGenerator[bytes, None]] = []
        self._lock = asyncio.Lock()  # Reads may be gathered.

    async def size(self) -> int:
        """Its length in bytes. A compressed file has to be read through once for that."""
        stream = self._stream
        if self._size is None and not self._compressed:
            with self._noting_errors():
                await stream.first_bytes(1)
            self._size = None if stream.decoded else stream.size
        if self._size is None:
            async with aclosing(self._chunks(0)) as chunks:
                self._size = sum([len(chunk) async for chunk in chunks])
        return self._size

    async def read(self, start: int, end: int) -> bytes:
        """The bytes `[start:end]`, or fewer at the file's end.

        Reads that move forward share one request, so it is fine to make many small ones.
        """
        if not (type(start) is type(end) is int and 0 <= start <= end):
            start = arguments.integer("start", start, minimum=0)
            end = arguments.integer("end", end, minimum=start)
        if start < self._buffer_start or end > self._buffer_start + len(self._buffer):
            async with self._lock:
                with self._noting_errors():
                    await self._fill(start, min(end, start + self._limit + 1))
            self.came_short |= end > self._buffer_start + len(self._buffer)
        data = self._buffer[start - self._buffer_start : end - self._buffer_start]
        if len(data) > self._limit:
            raise FormatError(too_large(f"The record at byte {start:,}", self._limit))
        return data

    def chunks(self, start: int = 0) -> AsyncIterator[bytes]:
        """The bytes from `start` to the file's end, in pieces of any size."""
        self._given = [each for each in self._given if getattr(each, "ag_frame", None)]
        self._given.append(self._chunks(arguments.integer("start", start, minimum=0)))
        return self._given[-1]

    async def check_not_cut(self, position: int) -> None:
        """A function that trusts a length field would take a record's first part for all of it."""
        if position > (size := await self.size()):
            raise FormatError(
                f"It is cut off: a record ends at byte {position:,}, and the file at {size:,}."
            )

    async def aclose(self) -> None:
        for chunks in filter(None, (self._following, *self._given)):
            await chunks.aclose()

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error = self.error or error
            raise

    async def _chunks(self, start: int) -> AsyncGenerator[bytes, None]:
        source = Plain(self._stream, compressed=True) if self._compressed else self._stream
        offset, fetched = self._fetched
        if offset <= start < offset + len(fetched):
            yield fetched[start - offset :]
            start = offset + len(fetched)
        with self._noting_errors():
            async with aclosing(source.chunks(start)) as chunks:
                async for chunk in chunks:
                    yield chunk

    async def _fill(self, start: int, end: int) -> None:
        """Makes the buffer hold `[start:end]`, as far as the file goes."""
        stream, at = self._stream, self._buffer_start + len(self._buffer)
        can_seek = not (self._compressed or stream.decoded) and stream.seeks
        reach = at if self._following is None else at + _SKIPPABLE_BYTES
        if start < self._buffer_start or (can_seek and start > reach):
            if self._following is not None:
                await self._following.aclose()
            self._following, self._buffer, self._buffer_start, at = None, b"", start, start
            if can_seek:  # As for a footer, or by an index.
                self._buffer = await stream.read(start, max(end, start + _BLOCK_BYTES))
                at += len(self._buffer)
        pieces = [self._buffer[start - self._buffer_start :]]
        try:
            while at < end and at != self._size:
                self._following = self._following or self._chunks(at)
                if (chunk := await anext(self._following, None)) is None:
                    self._size = at if at > start else self._size  # Else it may end sooner.
                    break
                pieces.append(chunk[max(0, start - at) :])
                at += len(chunk)
        except BaseException:
            self._following = None
            raise
        finally:
            self._buffer, self._buffer_start = b"".join(pieces), min(start, at)
        stream.ctx.hold("buffer", len(self._buffer))


class ReadRecords(Interleave[T]):
    """A bookmark is the function's own position, and the file's version."""

    fn: Callable[[RecordStream, Any], AsyncIterable[tuple[T, Any]]]

    @property
    def signature(self) -> str:
        return f"read_records(interleave={self.width})"

    def records(self, ctx: Context, file: File, bookmark: Bookmark) -> Records[T]:
        position, version = bookmark or (None, "")
        stream = Stream(ctx, ctx.stats[self.name], file, version)
        return self.records_in(RecordStream(stream), position)

    async def records_in(self, source: RecordStream, position: Cursor) -> Records[T]:
        stream = source._stream
        async with AsyncExitStack() as stack:
            stack.push_async_callback(source.aclose)
            pairs: Any = self.fn(source, thaw(position))
            if not inspect.isasyncgen(pairs):
                if inspect.iscoroutine(pairs):
                    pairs.close()
                raise UsageError(
                    "read_records() takes an async generator: `async def fn(stream, position):` "
                    "with `yield record, position`."
                )
            stack.push_async_callback(pairs.aclose)
            while True:
                try:
                    pair: Any = await anext(pairs)
                except Exception as error:
                    # A function that hid a failed read would lose the rest of the file, and one
                    # that gave it another class would have an outage skipped as damage.
                    if source.error is not None and source.error is not error:
                        raise source.error from source.error.__cause__
                    if isinstance(error, StopAsyncIteration):
                        return
                    raise
                if source.error is not None:
                    raise source.error
                before, position = position, _position_in(pair)
                if position == before:
                    raise UsageError(
                        f"The function yielded the position {pair[1]!r} that it was at already, so "
                        "a resume would repeat a record. Yield the position after each record."
                    )
                if source.came_short and type(position) is int:
                    await source.check_not_cut(position)
                yield pair[0], (position, stream.version), stream.version


def _position_in(pair: Any) -> Cursor:
    if type(pair) is not tuple or len(pair) != 2 or pair[1] is None:
        raise UsageError(
            f"The function must yield (record, position after it), and no position may be None, "
            f"which is the file's start. It yielded {pair!r:.60}."
        )
    if type(pair[0]) is CoroutineType:
        pair[0].close()
        raise UsageError("The function yielded a coroutine. Write `yield await stream.read(...)`.")
    try:
        return freeze(pair[1])
    except TypeError as error:
        raise UsageError(f"The function yielded {pair[1]!r:.60}, but {error}.") from None
