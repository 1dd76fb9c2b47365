"""The readers of lines, JSONL and CSV."""

from contextlib import aclosing
from itertools import chain, islice
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import T
from asyncpipe.errors import FormatError, StateError
from asyncpipe.formats.csv.layout import CsvLayout, CsvOptions, find_layout
from asyncpipe.formats.csv.table import CsvParser
from asyncpipe.formats.json_text import JsonLinesParser, check_json_lines
from asyncpipe.formats.lines import (
    HEAD_BYTES,
    NO_RECORD,
    LineParser,
    RecordParser,
    choose_encoding,
    choose_newline,
)
from asyncpipe.formats.plain import Peekable, Plain
from asyncpipe.formats.records import MAX_LINE_BYTES
from asyncpipe.formats.signatures import identify, is_markup
from asyncpipe.formats.tar.parser import BLOCK, is_header
from asyncpipe.ops.readers.interleave import Bookmark, Interleave, Records
from asyncpipe.storage.client import Stream
from asyncpipe.storage.file import File
from asyncpipe.storage.urls import name_of, redact

_START = (0, "", False, 0, "", "", None)
HEAD_SIZES = [HEAD_BYTES << shift for shift in range(0, 9, 2)]  # Up to 16 MiB.
_MAX_HEAD_LINES = 1 << 16


class ReadText(Interleave[T]):
    """A bookmark is `(offset, version, compressed, line, encoding, newline, layout)`."""

    encoding: str | None
    has_quotes = False

    def parser(self, layout: Any, newline: str, limit: int) -> RecordParser:
        return RecordParser()

    async def layout(
        self, ctx: Context, name: str, chunks: Peekable, encoding: str, newline: str
    ) -> Any:
        """Inspects the file's start. The result is saved in each position, for use on a resume."""
        return None

    async def resumed(
        self, ctx: Context, stream: Stream, encoding: str, newline: str, layout: Any
    ) -> tuple[str, Any]:
        """Upgrades the encoding and the layout in a position that an earlier release saved."""
        return encoding, layout

    async def inspect(self, ctx: Context, name: str, chunks: Peekable) -> tuple[str, str, Any]:
        """The file's encoding, newline and layout."""
        refuse_other_formats(head := await chunks.peek(HEAD_BYTES), name)
        encoding = choose_encoding(head, self.encoding)
        newline = choose_newline(head, encoding, self.has_quotes)
        return encoding, newline, await self.layout(ctx, name, chunks, encoding, newline)

    async def records(self, ctx: Context, file: File, bookmark: Bookmark) -> Records[T]:
        offset, version, compressed, number, encoding, newline, layout = bookmark or _START
        stream = Stream(ctx, ctx.stats[self.name], file, version)
        plain, limit = Plain(stream, compressed), file.storage.max_record_bytes or MAX_LINE_BYTES
        if ctx.reader_memory is not None:
            ctx.reader_memory.head_bytes = HEAD_BYTES
        if bookmark is not None:
            encoding, layout = await self.resumed(ctx, stream, encoding, newline, layout)
        async with aclosing(plain.chunks(offset)) as raw:
            chunks = Peekable(raw)
            if bookmark is None:
                encoding, newline, layout = await self.inspect(ctx, name_of(file.url), chunks)
            lines = LineParser(offset, number, encoding, newline, limit)
            parser = self.parser(layout, newline, limit)
            chunk: bytes | None = b""
            while chunk is not None:
                chunk = await anext(chunks, None)
                for line in lines.close() if chunk is None else lines.feed(chunk):
                    if (record := parser.feed(line, lines.number)) is not NO_RECORD:
                        where = lines.offset, stream.version, plain.compressed, lines.number
                        yield record, (*where, encoding, newline, layout), stream.version
                    elif ctx.pacer.due():
                        await ctx.pacer.pause()
        if (unfinished := parser.close()) is not None:
            yield unfinished, None, ""


def refuse_other_formats(head: bytes, name: str) -> None:
    kind, phrase = identify(head)
    if kind == "html":
        if not is_markup(name, head):
            raise FormatError(f"It is {phrase}. If HTML is meant, put .html in its name.")
    elif kind not in (None, "svg", "dvc"):
        raise FormatError(f"It is {phrase}.")
    if is_header(head[:BLOCK]):  # The oldest tars have no magic number.
        raise FormatError("It is a tar. Use read_archive().")


class ReadLines(ReadText[str]):
    @property
    def signature(self) -> str:
        return f"read_lines(encoding={self.encoding!r}, interleave={self.width})"


class ReadJsonl(ReadText[Any]):
    @property
    def signature(self) -> str:
        return f"read_jsonl(encoding={self.encoding!r}, interleave={self.width})"

    def parser(self, layout: Any, newline: str, limit: int) -> RecordParser:
        return JsonLinesParser()

    async def layout(
        self, ctx: Context, name: str, chunks: Peekable, encoding: str, newline: str
    ) -> None:
        for size in HEAD_SIZES:
            head = await chunks.peek(size)
            last = len(head) < size or size == HEAD_SIZES[-1]
            if len(head) < size and head.count(newline.encode()) < 1:
                chunks.raise_if_damaged()  # Or a cut first row would look like one JSON value.
            if check_json_lines(head.decode(encoding, "replace"), name, last):
                return


class ReadCsv(ReadText[dict[str, str]]):
    options: CsvOptions
    has_quotes = True

    @property
    def signature(self) -> str:
        # `quoted=None` and `True` give the same positions, so one can resume the other's state.
        shown = vars(self.options) | {"quoted": self.options.quoted is not False}
        options = "".join(f"{name}={value!r}, " for name, value in shown.items())
        return f"read_csv({options}encoding={self.encoding!r}, interleave={self.width})"

    def parser(self, layout: Any, newline: str, limit: int) -> RecordParser:
        return CsvParser(CsvLayout(*layout), newline, self.options, limit)

    async def layout(
        self, ctx: Context, name: str, chunks: Peekable, encoding: str, newline: str
    ) -> CsvLayout:
        most = (self.options.skip_lines or 0) + _MAX_HEAD_LINES

        def from_head(head: bytes, whole: bool) -> CsvLayout | None:
            parser = LineParser(0, 0, encoding, newline, len(head))
            lines = list(islice(chain(parser.feed(head), parser.close() if whole else ()), most))
            cut = len(lines) == most or len(head) == HEAD_SIZES[-1]
            layout = find_layout(lines, newline, self.options, name, whole or cut)
            if cut and layout is not None and not layout.names:
                raise FormatError(
                    f"It has no header within the limit of {HEAD_SIZES[-1]:,} bytes and "
                    f"{_MAX_HEAD_LINES:,} lines. If it is a CSV, pass names= and delimiter=."
                )
            return layout

        for size in HEAD_SIZES:
            head = await chunks.peek(size)
            if len(head) < size and head.count(newline.encode()) < 3:
                chunks.raise_if_damaged()  # Report a cut, and not an unclear layout.
            if (layout := await ctx.threads.run(from_head, head, len(head) < size)) is not None:
                return layout
        raise AssertionError("The largest head always settles it.")

    async def resumed(
        self, ctx: Context, stream: Stream, encoding: str, newline: str, layout: Any
    ) -> tuple[str, Any]:
        if len(layout) == len(CsvLayout._fields):
            return encoding, layout
        # Release 0.1.0 guessed encodings, and its layouts don't say whether cells are spaced.
        if encoding == "guessed cp1252" and self.encoding is None:
            raise StateError(
                f"The state was saved while the encoding of {redact(stream.file.url)} was guessed. "
                'Name it to resume: read_csv(encoding="cp1252"), if that guess was right.'
            )
        if encoding in ("undecided", "guessed cp1252"):
            encoding = self.encoding or "utf-8"
        async with aclosing(Plain(stream).chunks(0)) as raw:
            name = name_of(stream.file.url)
            return encoding, await self.layout(ctx, name, Peekable(raw), encoding, newline)
