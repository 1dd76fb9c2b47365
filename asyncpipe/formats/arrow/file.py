"""Finds and fetches the record batches of an Arrow IPC file or stream.

A file's footer says where its messages are. A stream has none, so each message's header leads to
the next.
"""

from asyncio import Lock
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from asyncpipe.engine.ahead import fetched_ahead, for_each
from asyncpipe.engine.extras import need
from asyncpipe.errors import FormatError
from asyncpipe.formats.arrow import messages
from asyncpipe.formats.arrow.decoder import BatchDecoder, FetchedBatch, too_large_batch
from asyncpipe.formats.arrow.messages import MARKER, IpcFooter, IpcMessage, MessageHeader
from asyncpipe.formats.forward import NEAR_BYTES, ForwardReader
from asyncpipe.formats.records import MAX_MEMBER_BYTES, BadRecord, too_large
from asyncpipe.formats.signatures import SIGNATURE_BYTES, describe

_MAGIC = b"ARROW1"
_MAX_HEADER_BYTES = 64 << 20
_MOST_PADDING = 72  # Between the messages of a file: an end marker, and alignment to 64 bytes.
_MOST_SAVED_DELTAS = 64
_REQUESTS_AT_ONCE = 16
_SPARSE_BYTES = 64 << 10  # Of a batch. Above this, headers are fetched without what lies between.


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class StoredDictionary:
    """A message that sets a dictionary, or adds to the `earlier` ones."""

    start: int
    base: int  # The start of the message that set it.
    earlier: "StoredDictionary | None"
    deltas: int
    size: int  # With the earlier ones.

    def starts(self, first: int = 0) -> list[int]:
        """Of the messages up to this one, but for the `first` so many."""
        found: list[int] = []
        each: StoredDictionary | None = self
        while each is not None and each.deltas >= first:
            found.append(each.start)
            each = each.earlier
        return found[::-1]


Dictionaries: TypeAlias = Mapping[int, StoredDictionary]  # By id.
DictionaryChange: TypeAlias = tuple[int, int, int, bool]  # Start, size, id, and whether a delta.
# Where a walk can begin: an offset, the batches and rows before it, and its dictionaries' starts.
WalkStart: TypeAlias = tuple[int, int, int, tuple[int, ...]]


def changed(dictionaries: Dictionaries, change: DictionaryChange) -> Dictionaries:
    start, size, id, is_delta = change
    if not is_delta:
        return {**dictionaries, id: StoredDictionary(start, start, None, 0, size)}
    if (earlier := dictionaries.get(id)) is None:
        raise FormatError(f"The message at byte {start} adds to a dictionary that it lacks.")
    added = StoredDictionary(start, earlier.base, earlier, earlier.deltas + 1, earlier.size + size)
    return {**dictionaries, id: added}


class StoredBatch(NamedTuple):
    number: int
    start: int
    size: int  # Of its header and its chosen columns.
    dictionaries: Dictionaries


class FoundBatch(NamedTuple):
    stored: StoredBatch
    header: MessageHeader
    first_row: int
    before: WalkStart  # Each leads to this batch and to the next, perhaps by way of earlier ones.
    after: WalkStart


class ArrowFile:
    decoder: BatchDecoder

    def __init__(self, source: ForwardReader) -> None:
        self.source = source
        self.on_dictionary: Callable[[DictionaryChange], None] = lambda change: None
        self.dictionaries: Dictionaries = {}  # Those of a file. They hold for all its batches.
        self.footer: IpcFooter | None = None
        self._ctx = source.stream.ctx
        self._allocate = need("pyarrow", "Arrow").allocate_buffer
        self._prefix_bytes: int | None = None  # The same for all messages.
        self._first = 0  # Where a stream's schema ends.
        self._held: dict[int, list[IpcMessage]] = {}  # By id: the dictionary last used.
        self._holding = Lock()

    async def open(self, decoder: Callable[[MessageHeader], BatchDecoder], seeks: bool) -> None:
        """If it is a file, or if the caller `seeks`, a source that can't is read into memory."""
        source = self.source
        await source.open()
        head = await source.peek(SIGNATURE_BYTES)
        _refuse_other_formats(head)
        if seeks or head.startswith(_MAGIC):
            limit = source.stream.file.storage.max_record_bytes
            await source.hold_whole(max(limit or 0, MAX_MEMBER_BYTES))
        if head.startswith(_MAGIC):
            self.footer = await self._read_footer()
            schema = self.footer.schema
        else:
            schema = await self._read_schema(head)
        self.decoder = await self._ctx.threads.run(decoder, schema)
        for span in self.footer.dictionaries if self.footer else ():
            header = await self._listed(source, span, messages.DICTIONARY)
            self.dictionaries = self._with(self.dictionaries, header)

    async def batches(
        self, start: WalkStart | None = None, first: int = 0, only_headers: bool = False
    ) -> AsyncGenerator[FoundBatch, None]:
        """Those that have rows, from number `first` on. The latest can be given to `fetch`."""
        at, number, row, saved = before = start or (self._first, 0, 0, ())
        dictionaries = self.dictionaries
        for each in saved:
            header = await self._header(self.source, each, messages.DICTIONARY)
            dictionaries = await self._passing(dictionaries, header, only_headers)
        headers = self._in_file(number, only_headers) if self.footer else self._in_stream(at)
        async with aclosing(headers):
            async for header in headers:
                if header.kind == messages.DICTIONARY:
                    dictionaries = await self._passing(dictionaries, header, only_headers)
                    continue
                after = before
                if self.footer:
                    after = 0, number + 1, row + header.rows, ()
                # A state can't list any number of deltas. Past that, a resume walks over the rest.
                elif sum(each.deltas for each in dictionaries.values()) <= _MOST_SAVED_DELTAS:
                    saved = tuple(sorted(at for d in dictionaries.values() for at in d.starts()))
                    after = header.end, number + 1, row + header.rows, saved
                if header.rows and number >= first:
                    size = sum(end - start for start, end in self._ranges(header)[0])
                    size += header.body_start - header.start
                    stored = StoredBatch(number, header.start, size, dictionaries)
                    yield FoundBatch(stored, header, row, before, after)
                before, number, row = after, number + 1, row + header.rows

    async def fetch(self, found: FoundBatch) -> FetchedBatch | BadRecord:
        """The batch that `batches` has just given. It raises only if the file ends there."""
        return await self._fetch(self.source, found.stored, found.header)

    async def fetch_any(self, stored: StoredBatch) -> FetchedBatch:
        """From a source that can seek. Several calls may run at once."""
        source = self.source.fork(stored.size if self.decoder.reads_all else 0)
        header = await self._header(source, stored.start, messages.RECORD_BATCH)
        if isinstance(fetched := await self._fetch(source, stored, header), BadRecord):
            raise FormatError(fetched.reason)
        return fetched

    async def _fetch(
        self, source: ForwardReader, stored: StoredBatch, header: MessageHeader
    ) -> FetchedBatch | BadRecord:
        if stored.size > self.decoder.limit:
            what = f"Record batch {stored.number}, of {stored.size:,} bytes,"
            return BadRecord(too_large_batch(what, self.decoder.limit))
        ranges, buffers = self._ranges(header)
        if buffers is not None:
            try:
                header = header.with_buffers(buffers, sum(end - start for start, end in ranges))
            except messages.UNREADABLE as error:
                return BadRecord(_damaged(header.start, error))
        message = await self._with_body(source, header, ranges)
        by_id = {id: await self._messages_of(id, each) for id, each in stored.dictionaries.items()}
        size = len(message.body) + sum(each.size for each in stored.dictionaries.values())
        self._ctx.hold("record batch", 4 * size if header.is_compressed else size)
        return FetchedBatch(stored.number, message, by_id)

    def _ranges(self, header: MessageHeader) -> tuple[list[tuple[int, int]], Any]:
        """The ranges of the body to fetch. Unless that is all, where buffers lie once they join."""
        is_small = header.body_bytes <= NEAR_BYTES and not header.is_compressed
        if is_small or (needed := self.decoder.buffers_needed(header)) is None:
            return [(0, header.body_bytes)], None
        ranges: list[tuple[int, int]] = []
        buffers, before = np.zeros_like(header.buffers), 0
        numbers = np.flatnonzero(needed & (header.buffers[:, 1] > 0))
        for (start, size), n in sorted(zip(header.buffers[numbers].tolist(), numbers, strict=True)):
            if not ranges or start - ranges[-1][1] > _SPARSE_BYTES:
                before += ranges[-1][1] - ranges[-1][0] if ranges else 0
                ranges.append((start - start % 8, start))
            end = min(header.body_bytes, start + size + -(start + size) % 8)  # To keep alignment.
            ranges[-1] = ranges[-1][0], max(ranges[-1][1], end)
            buffers[n] = before + start - ranges[-1][0], size
        return ranges, buffers

    async def _with_body(
        self,
        source: ForwardReader,
        header: MessageHeader,
        ranges: list[tuple[int, int]] | None = None,
    ) -> IpcMessage:
        body = memoryview(self._allocate(header.body_bytes)).cast("B")
        jobs, at = [], 0
        for start, end in [(0, header.body_bytes)] if ranges is None else ranges:
            jobs.append((body[at : at + end - start], header.body_start + start))
            at += end - start

        async def fill(source: ForwardReader, view: memoryview, start: int) -> None:
            if await source.fill(view, start) < len(view):
                raise _cut(header.start)

        if len(jobs) > 1 and source.size is not None:
            await for_each(self._ctx, jobs, lambda j: fill(source.fork(), *j), _REQUESTS_AT_ONCE)
        else:
            for job in jobs:
                await fill(source, *job)
        return IpcMessage(header, body)

    async def _passing(
        self, dictionaries: Dictionaries, header: MessageHeader, only_headers: bool
    ) -> Dictionaries:
        """Fetches a stream's dictionary now, since the source may be unable to come back."""
        after = self._with(dictionaries, header)
        if not only_headers:
            await self._messages_of(header.id, after[header.id], header)
        return after

    async def _messages_of(
        self, id: int, latest: StoredDictionary, header: MessageHeader | None = None
    ) -> list[IpcMessage]:
        """`header` is that of the `latest`, if the walk has just read it."""
        async with self._holding:
            held, other = self._held.get(id, []), self.source.fork()
            held = self._held[id] = held if held and held[0].header.start == latest.base else []
            for start in latest.starts(len(held)):
                if header is not None and start == header.start:
                    held.append(await self._with_body(self.source, header))
                else:
                    own = await self._header(other, start, messages.DICTIONARY)
                    held.append(await self._with_body(other, own))
            return held[: latest.deltas + 1]

    def _with(self, dictionaries: Dictionaries, header: MessageHeader) -> Dictionaries:
        change = header.start, header.end - header.start, header.id, header.is_delta
        after = changed(dictionaries, change)
        if sum(each.size for each in after.values()) > self.decoder.limit:
            what = f"The size of its dictionaries at byte {header.start}"
            raise FormatError(too_large(what, self.decoder.limit))
        self.on_dictionary(change)
        return after

    async def _in_stream(self, at: int) -> AsyncGenerator[MessageHeader, None]:
        source = self.source
        while (header := await self._header_or_end(source, at)) is not None:
            if header.kind == messages.SCHEMA:
                raise FormatError(f"It has a second schema at byte {at}. {_JOINED}")
            yield header
            at = header.end
        if any(await source.read(at + (self._prefix_bytes or 0), SIGNATURE_BYTES)):
            raise FormatError(f"It goes on after its end marker at byte {at}. {_JOINED}")

    async def _in_file(self, first: int, only_headers: bool) -> AsyncGenerator[MessageHeader, None]:
        assert self.footer is not None
        spans, kind = self.footer.batches[first:], messages.RECORD_BATCH
        if not (only_headers and (self.source.size or 0) > _SPARSE_BYTES * len(spans)):
            for span in spans:
                yield await self._listed(self.source, span, kind)
            return

        def read(span: tuple[int, int]) -> Awaitable[MessageHeader]:
            return self._listed(self.source.fork(), span, kind)

        at_once = self._ctx.scaled(_REQUESTS_AT_ONCE)
        async with aclosing(fetched_ahead(self._ctx, spans, read, at_once)) as headers:
            async for _, header in headers:
                yield header

    async def _listed(
        self, source: ForwardReader, span: tuple[int, int], kind: int
    ) -> MessageHeader:
        if (header := await self._header(source, span[0], kind)).end != span[1]:
            raise FormatError(_damaged(span[0], "its length is not the one in the footer"))
        return header

    async def _header(self, source: ForwardReader, start: int, kind: int) -> MessageHeader:
        if (header := await self._header_or_end(source, start)) is None or header.kind != kind:
            raise FormatError(_damaged(start, "it is of another kind than it should be"))
        return header

    async def _header_or_end(self, source: ForwardReader, start: int) -> MessageHeader | None:
        prefix = await source.read(start, 4)
        if not prefix:
            raise FormatError(
                f"It ends by byte {start} without the end marker of an Arrow stream, so it is cut "
                "short or its writer was not closed. To take the rows that it has, pass "
                'on_error="skip".'
            )
        has_marker = prefix == MARKER
        prefix += await source.read(start + 4, 4) if has_marker else b""
        self._prefix_bytes = self._prefix_bytes or (8 if has_marker else 4)
        if len(prefix) not in (4, 8) or prefix == MARKER:
            raise _cut(start)
        if len(prefix) != self._prefix_bytes:  # Or a stretch of zeros would pass for the end.
            raise FormatError(_damaged(start, f"it starts {bytes(prefix)!r}"))
        if not (size := int.from_bytes(prefix[-4:], "little")):
            return None
        if size > _MAX_HEADER_BYTES:
            reason = f"it claims {size:,} bytes, and the limit is {_MAX_HEADER_BYTES:,}"
            raise FormatError(_damaged(start, reason))
        if len(data := await source.read(start + len(prefix), size)) < size:
            raise _cut(start)
        try:
            header = MessageHeader(data, start, start + len(prefix) + size)
        except messages.UNREADABLE as error:
            raise FormatError(_damaged(start, error)) from error
        if source.size is not None and header.end > source.size:
            raise _cut(start)
        return header

    async def _read_schema(self, head: bytes) -> MessageHeader:
        try:
            schema = await self._header(self.source, 0, messages.SCHEMA)
        except FormatError:
            if head.startswith(MARKER):
                raise
            raise FormatError(f"It is not Arrow: it starts {head[:16]!r}.") from None
        self._first = schema.end
        return schema

    async def _read_footer(self) -> IpcFooter:
        source, size = self.source.fork(), self.source.size or 0
        end = max(0, size - 4 - len(_MAGIC))
        if not (tail := await source.read(end, size - end)).endswith(_MAGIC) or end < 8:
            raise FormatError(
                f"It is cut short, or its writer was not closed: it ends at byte {size} with "
                f"{bytes(tail)!r}, and not with the footer of an Arrow file."
            )
        length = int.from_bytes(tail[:4], "little")
        try:
            if length > min(end, _MAX_HEADER_BYTES):
                raise ValueError(f"it claims {length:,} bytes")
            data = await source.read(end - length, length)
            return await self._ctx.threads.run(_checked_footer, data, end - length)
        except messages.UNREADABLE as error:
            raise FormatError(f"Its footer, before byte {size}, is damaged ({error}).") from error


_JOINED = "It is damaged, or is several streams joined together. Keep each in a file of its own."


def _checked_footer(data: bytearray, start: int) -> IpcFooter:
    """Nothing else would show that a damaged footer has left some messages out."""
    footer = messages.parse_footer(data)
    # Before the first comes only the schema, which is about as long as its copy in the footer.
    end, most = 0, 2 * len(data) + 2 * _MOST_PADDING
    for span in (*sorted((*footer.dictionaries, *footer.batches)), (start, start)):
        if not 0 <= span[0] - end <= most or span[1] < span[0]:
            raise ValueError(f"it does not account for the bytes from {end} on")
        end, most = span[1], _MOST_PADDING
    return footer


def _refuse_other_formats(head: bytes) -> None:
    if head.startswith((_MAGIC, MARKER)):
        return
    if not head:
        raise FormatError("It is not Arrow: it is empty.")
    if head.startswith(b"FEA1"):
        raise FormatError(
            "It is Feather 1, which is not Arrow IPC. Convert it with "
            "pyarrow.feather.write_feather(pyarrow.feather.read_table(old), new)."
        )
    if (what := describe(head, "arrow")) is not None:
        raise FormatError(f"It is not Arrow. It is {what}.")


def _damaged(start: int, reason: object) -> str:
    return f"The header of the message at byte {start} is damaged ({reason})."


def _cut(start: int) -> FormatError:
    return FormatError(f"It is cut short, inside the message that starts at byte {start}.")
