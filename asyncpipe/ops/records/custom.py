"""The indexed reader of a user's format. The index has the position before each record."""

import json
import zlib
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from asyncpipe.engine.concurrency.resources import Resource
from asyncpipe.engine.context import Context
from asyncpipe.engine.cursors import cursor_from_json
from asyncpipe.engine.items import Cursor, T
from asyncpipe.engine.log import warn
from asyncpipe.formats import codecs
from asyncpipe.formats.record_index import RecordIndex, entry
from asyncpipe.ops.cache.fingerprinting import Fingerprint
from asyncpipe.ops.cache.fingerprinting.parts import HashInput
from asyncpipe.ops.readers.read_records import ReadRecords, RecordStream
from asyncpipe.ops.records.building import Scan
from asyncpipe.ops.records.catalog import Part
from asyncpipe.ops.records.spans import Later, MisfitError, Parse, SpanReader
from asyncpipe.ops.records.stage import refuse_compressed
from asyncpipe.storage.client import Stream
from asyncpipe.storage.file import File
from asyncpipe.storage.urls import name_of

# An entry's start is 0 for the file's start, the position if that is a whole number below this, and
# otherwise this plus the offset of its JSON in the extra bytes.
_IN_EXTRA = 1 << 47
_MOST_FETCHED = 16 << 20  # Of a longer record, the function may want only a part.


@dataclass
class _FunctionHash(Resource):
    """Made once for each loader, since a function may change its own variables as it runs."""

    found: list[bytes | None] = field(default_factory=list)

    def close(self) -> None:
        """It holds nothing open."""


class IndexedRecords(SpanReader[T], ReadRecords[T]):
    why_misfit = (
        "from a position that it gave before, the function now gives another next position or "
        "none, or else the index is damaged"
    )

    async def recipe(self, ctx: Context) -> Callable[[File], object]:
        known = ctx.resources.get(f"function of {self.name}", _FunctionHash)
        if not known.found:
            parts = partial(iter, [HashInput("the function", self.fn)])
            made = await ctx.threads.run(Fingerprint, parts, lambda value: None, known)
            known.found.append(made.hash if made.opaque is None else None)
            if made.opaque is not None:
                warn(
                    f"Stage '{self.name}' indexes its files anew for each loader. It can't "
                    f"fingerprint {made.opaque}, so a change to the function could not be told."
                )
        return lambda file: known.found[0] and (self.signature, known.found[0])

    async def scan(self, ctx: Context, scan: Scan) -> None:
        stream, index, before = scan.stream, scan.index, None
        refuse_compressed(codecs.by_name(name_of(stream.file.url)), "Decompress it")
        async with aclosing(self.records_in(RecordStream(stream), None)) as records:
            async for _, (after, _), _ in records:
                start, size = before or 0, 0
                if before is not None and not (type(before) is int and 0 < before < _IN_EXTRA):
                    start = _IN_EXTRA + index.add_extra(json.dumps(before).encode() + b"\n")
                elif type(after) is int and start < after <= (stream.size or 0):
                    size = min(after - start, _MOST_FETCHED)  # Most likely they are offsets.
                    index.reach(after)
                index.add(entry(start, size, _tag(before, after)))
                before = after
                if ctx.pacer.due():
                    await ctx.pacer.pause()

    def parser_for(self, ctx: Context, part: Part, stream: Stream) -> Parse:
        async def record_at(data: bytes, start: int, tag: int) -> Any:
            position = start or None
            if start >= _IN_EXTRA:
                position = await ctx.threads.run(_position_at, part.index, start - _IN_EXTRA)
            source = RecordStream(stream, (start if data else 0, data))
            async with aclosing(self.records_in(source, position)) as records:
                found = await anext(records, None)
            if found is None or _tag(position, found[1][0]) != tag:
                raise MisfitError
            return found[0]

        return lambda *span: Later(partial(record_at, *span))


def _tag(before: Cursor, after: Cursor) -> int:
    return zlib.crc32(ascii((before, after)).encode())


def _position_at(index: RecordIndex, offset: int) -> Cursor:
    """Blocks."""
    start = index.sections[0] + offset
    with index.mapped() as memory:
        line = memory[start : memory.find(b"\n", start)]
    try:
        return cursor_from_json(json.loads(line))
    except ValueError:
        raise MisfitError from None
