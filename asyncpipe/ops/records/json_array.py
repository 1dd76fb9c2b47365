"""The indexed reader of JSON files. A record's span is all that lies between its delimiters."""

import zlib
from collections.abc import Callable
from contextlib import aclosing
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.formats.codecs import MAGIC_BYTES, recognise
from asyncpipe.formats.json_file import value_in
from asyncpipe.formats.plain import Peekable
from asyncpipe.formats.record_index import entry
from asyncpipe.formats.records import BadRecord
from asyncpipe.ops.readers.read_json import ReadJson, parse_slices
from asyncpipe.ops.records.building import Scan
from asyncpipe.ops.records.catalog import Part
from asyncpipe.ops.records.spans import MisfitError, Parse, SpanReader
from asyncpipe.ops.records.stage import refuse_compressed
from asyncpipe.storage.client import Stream
from asyncpipe.storage.file import File
from asyncpipe.storage.urls import name_of


class IndexedJson(SpanReader[Any], ReadJson):
    files_at_once = 8

    async def recipe(self, ctx: Context) -> Callable[[File], object]:
        return lambda file: self.signature

    async def scan(self, ctx: Context, scan: Scan) -> None:
        file, index = scan.stream.file, scan.index
        refuse_compressed(recognise(scan.head[:MAGIC_BYTES], name_of(file.url)), "Decompress it")
        async with aclosing(scan.stream.chunks(0)) as raw:
            index.about["encoding"], parser = await self.inspect(file, chunks := Peekable(raw))
            async with aclosing(parse_slices(ctx, parser, chunks)) as slices:
                async for records in slices:
                    for record in records:
                        if type(record) is BadRecord:
                            index.add_bad(record.reason)
                        else:
                            size, tag = len(parser.data), zlib.crc32(parser.data)
                            index.add(entry(parser.offset - size, size, tag))
                        if ctx.pacer.due():
                            await ctx.pacer.pause()
                    index.reach(parser.offset)

    def parser_for(self, ctx: Context, part: Part, stream: Stream) -> Parse:
        encoding = part.index.about["encoding"]

        def parse(data: bytes, start: int, tag: int) -> Any:
            if not data or zlib.crc32(data) != tag:
                raise MisfitError
            return value_in(data, encoding)

        return parse
