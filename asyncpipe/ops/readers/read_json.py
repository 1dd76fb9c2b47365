"""The reader of files that hold one JSON value."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any, TypeAlias

from asyncpipe.engine.context import Context
from asyncpipe.errors import FormatError
from asyncpipe.formats.json_file import (
    ElementParser,
    WholeValueParser,
    is_blank,
    refuse_json_lines,
    start_of_array,
)
from asyncpipe.formats.json_text import JSONL_NAME
from asyncpipe.formats.lines import HEAD_BYTES, choose_encoding
from asyncpipe.formats.plain import Peekable, Plain
from asyncpipe.formats.records import MAX_LINE_BYTES, MAX_MEMBER_BYTES
from asyncpipe.ops.readers.interleave import Bookmark, Interleave, Records
from asyncpipe.ops.readers.read_text import HEAD_SIZES, refuse_other_formats
from asyncpipe.storage.client import Stream
from asyncpipe.storage.file import File
from asyncpipe.storage.urls import name_of

JsonParser: TypeAlias = ElementParser | WholeValueParser

_START = (0, "", False, "")
_SLICE_BYTES = 64 << 10  # Searched for delimiters in one go.


class ReadJson(Interleave[Any]):
    """A bookmark is `(offset of the next delimiter, version, compressed, encoding)`."""

    encoding: str | None

    @property
    def signature(self) -> str:
        return f"read_json(encoding={self.encoding!r}, interleave={self.width})"

    async def records(self, ctx: Context, file: File, bookmark: Bookmark) -> Records[Any]:
        offset, version, compressed, encoding = bookmark or _START
        stream = Stream(ctx, ctx.stats[self.name], file, version)
        plain = Plain(stream, compressed)
        if ctx.reader_memory is not None:
            ctx.reader_memory.head_bytes = HEAD_BYTES
        async with aclosing(plain.chunks(offset)) as raw:
            chunks = Peekable(raw)
            parser: JsonParser
            if bookmark is None:
                encoding, parser = await self.inspect(file, chunks)
            else:
                parser = ElementParser(offset, encoding, _limit_of(file))
            is_array = type(parser) is ElementParser
            async with aclosing(parse_slices(ctx, parser, chunks)) as slices:
                async for records in slices:
                    for record in records:
                        after = parser.offset, stream.version, plain.compressed, encoding
                        yield record, after if is_array else None, stream.version

    async def inspect(self, file: File, chunks: Peekable) -> tuple[str, JsonParser]:
        """The file's encoding, and its parser. It takes what is before an array from `chunks`."""
        name = name_of(file.url)
        refuse_other_formats(head := await chunks.peek(HEAD_BYTES), name)
        encoding = choose_encoding(head, self.encoding)
        # Rows that are long arrays begin as one array does, so look further if the name warns.
        may_be_rows, newline = JSONL_NAME.search(name), "\n".encode(encoding)
        for size in HEAD_SIZES:
            head = await chunks.peek(size)
            in_first_row = may_be_rows and newline not in head[:-16]
            if len(head) < size or not (in_first_row or is_blank(head, encoding)):
                break
        if is_blank(head, encoding):
            chunks.raise_if_damaged()
            what = f"only white space in its first {len(head):,} bytes" if head else "no bytes"
            raise FormatError(f"It is empty, and so is not JSON: it has {what}.")
        if newline in head or "\r".encode(encoding) in head:
            refuse_json_lines(head, encoding)
        if (start := start_of_array(head, encoding)) is None:
            return encoding, WholeValueParser(encoding, _limit_of(file, MAX_MEMBER_BYTES))
        if start:
            await chunks.take(start)
        return encoding, ElementParser(start, encoding, _limit_of(file))


async def parse_slices(
    ctx: Context, parser: JsonParser, chunks: Peekable
) -> AsyncGenerator[Iterator[Any], None]:
    """The records of each slice of the file, which must be taken before the next slice is."""
    async for chunk in chunks:
        for at in range(0, len(chunk), _SLICE_BYTES):
            yield parser.feed(chunk[at : at + _SLICE_BYTES])
            if ctx.pacer.due():
                await ctx.pacer.pause()
    yield parser.close()


def _limit_of(file: File, default: int = MAX_LINE_BYTES) -> int:
    return file.storage.max_record_bytes or default
