"""The readers of lines, JSONL and CSV."""

from abc import abstractmethod
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, TypeVar

from asyncpipe.engine.context import Context
from asyncpipe.errors import FormatError
from asyncpipe.formats.csv_layout import CsvOptions, Layout, find_layout
from asyncpipe.formats.csv_table import Table
from asyncpipe.formats.json_text import JsonLines
from asyncpipe.formats.lines import (
    HEAD_BYTES,
    NO_RECORD,
    UNDECIDED,
    LineParser,
    RecordParser,
    text_style,
)
from asyncpipe.formats.plain import Peekable, Plain
from asyncpipe.formats.records import MAX_LINE_BYTES
from asyncpipe.formats.tar import BLOCK, is_header
from asyncpipe.ops.interleave import Bookmark, Interleave, Records
from asyncpipe.storage.client import Stream
from asyncpipe.storage.file import File

T = TypeVar("T")

_START = (0, "", False, 0, "", "", None)
_MAX_HEAD_BYTES = 16 << 20
_NOT_TEXT = {
    b"PK\x03\x04": "a zip, or a spreadsheet. Use read_archive(), or save it as CSV",
    b"PAR1\x15": "Parquet. Use read_parquet()",
}


@dataclass(frozen=True, eq=False)
class _ReadText(Interleave[T]):
    """A place is `(offset, version, compressed, line, encoding, newline, layout)`."""

    encoding: str | None
    default_encoding = "utf-8"
    has_quotes = False

    @abstractmethod
    def parser(self, layout: Any, newline: str, limit: int) -> RecordParser: ...

    async def layout(self, ctx: Context, chunks: Peekable, encoding: str, newline: str) -> Any:
        """What must be known of the file's start in order to read the rest."""
        return None

    async def records(self, ctx: Context, file: File, place: Bookmark) -> Records[T]:
        offset, version, compressed, number, encoding, newline, layout = place or _START
        stream = Stream(ctx, ctx.stats[self.name], file, version)
        plain, limit = Plain(stream, compressed), file.storage.max_record_bytes or MAX_LINE_BYTES
        if ctx.holding is not None:
            ctx.holding.head_bytes = HEAD_BYTES
        async with aclosing(plain.chunks(offset)) as raw:
            chunks = Peekable(raw)
            if place is None:
                _refuse_other_formats(head := await chunks.peek(HEAD_BYTES))
                encoding, newline = text_style(
                    head, self.encoding, self.default_encoding, self.has_quotes
                )
                del head
                layout = await self.layout(ctx, chunks, encoding, newline)
            lines = LineParser(offset, number, encoding, newline, limit)
            parser = self.parser(layout, newline, limit)
            chunk: bytes | None = b""
            while chunk is not None:
                chunk = await anext(chunks, None)
                for line in lines.close() if chunk is None else lines.feed(chunk):
                    if (record := parser.feed(line, lines.number)) is not NO_RECORD:
                        where = lines.offset, stream.version, plain.compressed, lines.number
                        yield record, (*where, lines.encoding, newline, layout), stream.version
                    elif ctx.pacer.due():
                        await ctx.pacer.pause()
        if (unfinished := parser.close()) is not None:
            yield unfinished, None, ""


def _refuse_other_formats(head: bytes) -> None:
    for magic, what in _NOT_TEXT.items():
        if head.startswith(magic):
            raise FormatError(f"It is not text, but {what}.")
    if is_header(head[:BLOCK]):
        raise FormatError("It is not text, but a tar. Use read_archive().")


@dataclass(frozen=True, eq=False)
class ReadLines(_ReadText[str]):
    @property
    def signature(self) -> str:
        return f"read_lines(encoding={self.encoding!r}, interleave={self.width})"

    def parser(self, layout: Any, newline: str, limit: int) -> RecordParser:
        return RecordParser()


@dataclass(frozen=True, eq=False)
class ReadJsonl(_ReadText[Any]):
    @property
    def signature(self) -> str:
        return f"read_jsonl(encoding={self.encoding!r}, interleave={self.width})"

    def parser(self, layout: Any, newline: str, limit: int) -> RecordParser:
        return JsonLines()


@dataclass(frozen=True, eq=False)
class ReadCsv(_ReadText[dict[str, str]]):
    options: CsvOptions
    default_encoding = UNDECIDED
    has_quotes = True

    @property
    def signature(self) -> str:
        options = "".join(f"{name}={value!r}, " for name, value in vars(self.options).items())
        return f"read_csv({options}encoding={self.encoding!r}, interleave={self.width})"

    def parser(self, layout: Any, newline: str, limit: int) -> RecordParser:
        return Table(Layout(*layout), newline, self.options, limit)

    async def layout(self, ctx: Context, chunks: Peekable, encoding: str, newline: str) -> Any:
        def from_head(head: bytes, whole: bool) -> Layout | None:
            parser = LineParser(0, 0, encoding, newline, _MAX_HEAD_BYTES)
            lines = [*parser.feed(head), *(parser.close() if whole else ())]
            return find_layout(lines, newline, self.options, whole)

        size = HEAD_BYTES
        while True:
            head = await chunks.peek(size)
            if len(head) < size and head.count(newline.encode()) < 3:
                chunks.raise_if_damaged()  # Rather than puzzle over what little came before.
            last = len(head) < size or size == _MAX_HEAD_BYTES
            if (layout := await ctx.threads.run(from_head, head, last)) is not None:
                return layout
            size *= 4
