"""The indexed readers of lines, JSONL and CSV."""

import zlib
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import T
from asyncpipe.formats.codecs import MAGIC_BYTES, recognise
from asyncpipe.formats.line_spans import SpanScanner, TextFormat
from asyncpipe.formats.plain import Peekable
from asyncpipe.formats.records import MAX_LINE_BYTES, BadRecord
from asyncpipe.ops.readers.read_text import ReadCsv, ReadJsonl, ReadLines, ReadText
from asyncpipe.ops.records.building import Scan
from asyncpipe.ops.records.catalog import Part
from asyncpipe.ops.records.spans import MisfitError, Parse, SpanReader
from asyncpipe.ops.records.stage import refuse_compressed
from asyncpipe.ops.records.workers import Guess
from asyncpipe.storage.client import Stream
from asyncpipe.storage.file import File
from asyncpipe.storage.urls import name_of

_PIECE_BYTES = 1 << 20
_SLICE_BYTES = 8 << 10  # Parsed between two looks at the clock.


class IndexedText(SpanReader[T], ReadText[T]):
    files_at_once = 8

    async def recipe(self, ctx: Context) -> Callable[[File], object]:
        return lambda file: (self.signature, getattr(self, "options", None))

    async def scan(self, ctx: Context, scan: Scan) -> None:
        stream, index, name = scan.stream, scan.index, name_of(scan.stream.file.url)
        refuse_compressed(
            recognise(scan.head[:MAGIC_BYTES], name) if scan.head else None,
            "Decompress it, or write it again with write_jsonl() under a plain name",
        )
        async with aclosing(stream.chunks(0)) as raw:
            chunks = Peekable(raw)
            index.about["text"] = await self.inspect(ctx, name, chunks)
            format = self._format(stream.file, *index.about["text"])
            await _TextScan(ctx, scan, format, self._format(stream.file, *index.about["text"])).run(
                chunks
            )

    def parser_for(self, ctx: Context, part: Part, stream: Stream) -> Parse:
        record_in = self._format(stream.file, *part.index.about["text"]).record_in

        def parse(data: bytes, start: int, tag: int) -> Any:
            if zlib.crc32(data) != tag or not data:
                raise MisfitError
            return record_in(data, start)

        return parse

    def _format(self, file: File, encoding: str, newline: str, layout: Any) -> TextFormat:
        limit = file.storage.max_record_bytes or MAX_LINE_BYTES
        return TextFormat(encoding, newline, limit, self.parser(layout, newline, limit))


class _TextScan:
    """Workers guess at pieces ahead. A piece whose guess does not hold is parsed here."""

    def __init__(self, ctx: Context, scan: Scan, format: TextFormat, unused: TextFormat) -> None:
        self._ctx = ctx
        self._index, self._workers = scan.index, scan.workers
        self._format, self._unused = format, unused
        self._scanner = SpanScanner(format)

    async def run(self, chunks: Peekable) -> None:
        workers, offset = self._workers, 0
        ahead: deque[tuple[int, bytes, Guess | None]] = deque()
        try:
            async with aclosing(self._pieces(chunks)) as pieces:
                async for piece in pieces:
                    # Only once past the header, which a worker would take for a record.
                    guesses = workers.are_worthwhile and self._index.count
                    guess = workers.submit(self._unused, offset, piece) if guesses else None
                    ahead.append((offset, piece, guess))
                    offset += len(piece)
                    while ahead and (guess is None or not workers.have_room):
                        await self._take(*ahead.popleft())
            while ahead:
                await self._take(*ahead.popleft())
        finally:
            for _, _, guess in ahead:
                if guess is not None:
                    workers.release(guess)
        self._parse(None)

    async def _pieces(self, chunks: Peekable) -> AsyncGenerator[bytes, None]:
        """Each ends with a line, if it has a line's end."""
        end, left = self._format.newline.encode(self._format.encoding), b""
        size = _SLICE_BYTES
        while more := await chunks.take(size):
            piece = left + more
            cut = piece.rfind(end) + len(end) if end in more else len(piece)
            piece, left = piece[:cut], piece[cut:]
            yield piece
            size = _PIECE_BYTES
        if left:
            yield left

    async def _take(self, offset: int, piece: bytes, guess: Guess | None) -> None:
        lines, found = self._scanner.lines, None
        if guess is not None:
            try:
                (found,) = (await guess).outcomes
            finally:
                self._workers.release(guess)
        if (
            type(found) is tuple
            and lines.offset == offset
            and not self._format.parser.within_a_record
        ):
            self._index.add(found[0])
            lines.offset, lines.number = offset + len(piece), lines.number + found[1]
        else:
            for at in range(0, len(piece), _SLICE_BYTES):
                self._parse(piece[at : at + _SLICE_BYTES])
                if self._ctx.pacer.due():
                    await self._ctx.pacer.pause()
        self._index.reach(offset + len(piece))

    def _parse(self, chunk: bytes | None) -> None:
        entries: list[bytes] = []
        try:
            for found in self._scanner.feed(chunk):
                if isinstance(found, BadRecord):
                    self._index.add(b"".join(entries))
                    entries = []
                    self._index.add_bad(found.reason)
                else:
                    entries.append(found)
        finally:
            self._index.add(b"".join(entries))


class IndexedLines(IndexedText[str], ReadLines):
    pass


class IndexedJsonl(IndexedText[Any], ReadJsonl):
    pass


class IndexedCsv(IndexedText[dict[str, str]], ReadCsv):
    pass
