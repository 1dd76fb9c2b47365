"""The indexed reader of TFRecord files. An entry's tag is the record's own checksum."""

from collections.abc import Callable
from contextlib import aclosing
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.errors import FormatError
from asyncpipe.formats.record_index import entry
from asyncpipe.formats.records import BadRecord
from asyncpipe.formats.signatures import SIGNATURE_BYTES
from asyncpipe.formats.tfrecord import FrameParser, TfrecordFraming, stored_checksum
from asyncpipe.formats.tfrecord_headers import FrameHeaders
from asyncpipe.ops.readers.read_archives import limit_of
from asyncpipe.ops.readers.read_tfrecord import ReadTfrecord
from asyncpipe.ops.records.building import Scan
from asyncpipe.ops.records.catalog import Part
from asyncpipe.ops.records.spans import MisfitError, Parse, SpanReader
from asyncpipe.ops.records.stage import refuse_compressed
from asyncpipe.storage.client import Stream
from asyncpipe.storage.file import File
from asyncpipe.storage.urls import name_of


class IndexedTfrecord(SpanReader[Any], ReadTfrecord):
    async def recipe(self, ctx: Context) -> Callable[[File], object]:
        """To skip bad records, the scan has to parse them all. Else options don't matter."""
        await ctx.threads.run(self.converter)  # So that protobuf is not imported on the loop.
        return lambda file: "read_tfrecord" if self.on_error == "raise" else self.signature

    async def scan(self, ctx: Context, scan: Scan) -> None:
        stream, index, head = scan.stream, scan.index, scan.head[:SIGNATURE_BYTES]
        framing, convert, limit = TfrecordFraming(), self.converter(), limit_of(stream.file)
        refuse_compressed(framing.codec_of(head, name_of(stream.file.url)), "Decompress it")
        framing.check_start(head)
        offset, skips = 0, self.on_error != "raise"
        if not skips:
            async with aclosing(FrameHeaders(stream, scan.head, limit).read()) as found:
                async for frame in found:
                    index.add(entry(*frame))
                    index.reach(offset := frame.start + frame.size)
        if offset == stream.size:
            return
        frames = FrameParser(framing, offset, limit)
        async with aclosing(stream.chunks(offset)) as chunks:
            async for chunk in chunks:
                for data in frames.feed(chunk):
                    record = convert(data, frames.start) if skips else data
                    if type(record) is BadRecord:
                        index.add_bad(record.reason)
                    else:
                        index.add(
                            entry(frames.start, frames.offset - frames.start, frames.checksum)
                        )
                    if ctx.pacer.due():
                        await ctx.pacer.pause()
                index.reach(min(frames.offset, stream.size or 0))
        frames.close()

    def parser_for(self, ctx: Context, part: Part, stream: Stream) -> Parse:
        framing, convert = TfrecordFraming(), self.converter()

        def parse(data: bytes, start: int, tag: int) -> Any:
            if framing.size_at(data) != len(data) or stored_checksum(data, len(data)) != tag:
                raise MisfitError
            if (
                type(record := convert(framing.payload(data, 0, len(data), start), start))
                is BadRecord
            ):
                raise FormatError(record.reason)
            return record

        return parse
