"""Streams a file's plain (decompressed) bytes. Decompression runs in a thread."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, nullcontext

from asyncpipe.errors import FormatError
from asyncpipe.formats import codecs
from asyncpipe.formats.codecs import MAGIC_BYTES, PIECE_BYTES, Codec, Decompressor, recognise
from asyncpipe.storage.client import Stream
from asyncpipe.storage.urls import name_of

_SMALL_PIECE_BYTES = 16 << 10  # Used in a wide mix, where very many files are open at once.
# The memory that a decompressor holds: gzip's, and the others' at their usual levels.
_GZIP_BYTES, _WINDOW_BYTES = 48 << 10, 8 << 20


class Plain:
    """Reading from byte 0 sets `compressed`. Save it, and pass it back in order to resume."""

    def __init__(self, stream: Stream, compressed: bool = False) -> None:
        self.stream = stream
        self.compressed = compressed

    async def chunks(self, start: int) -> AsyncGenerator[bytes, None]:
        """From plain byte `start` on. A compressed file has to be reread up to there."""
        seek = 0 if self.compressed else start
        async with aclosing(self.stream.chunks(seek)) as raw:
            source = Peekable(raw)
            name = name_of(self.stream.file.url)
            codec = None if seek else recognise(await source.peek(MAGIC_BYTES), name)
            # Detect it again: a saved `compressed` may be of an encoding that `stream` now undoes.
            self.compressed, skip = codec is not None, start - seek
            plain = aclosing(self._inflate(codec, source)) if codec else nullcontext(source)
            async with plain as pieces:
                async for piece in pieces:
                    if len(piece) > skip:
                        yield piece[skip:]
                    skip = max(0, skip - len(piece))

    async def _inflate(self, codec: Codec, source: "Peekable") -> AsyncGenerator[bytes, None]:
        ctx, is_gzip = self.stream.ctx, codec is codecs.GZIP
        # Small pieces change how much a damaged file gives, and only gzip saves much by them.
        is_wide = ctx.input_budget is not None and ctx.input_budget.mix_budget.always_in_pieces
        is_small = is_gzip and is_wide and not ctx.in_format_2_epoch
        size = _SMALL_PIECE_BYTES if is_small else PIECE_BYTES
        ctx.hold("decompressor", 2 * size + (_GZIP_BYTES if is_gzip else _WINDOW_BYTES))
        decompressor = Decompressor(codec, size)
        # Feed equal sizes, or the amount of output before damage would depend on the network.
        while decompressor.feed(await source.take(size)):
            while piece := await ctx.threads.run(decompressor.read):
                yield piece


class Peekable(AsyncIterator[bytes]):
    """Chunks with look-ahead. An error met while peeking is raised after the bytes before it."""

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks = chunks
        self._buffer = b""
        self._error: FormatError | None = None

    async def peek(self, count: int) -> bytes:
        pieces, size = [self._buffer] if self._buffer else [], len(self._buffer)
        try:
            while size < count and not self._error and (more := await anext(self._chunks, b"")):
                pieces.append(more)
                size += len(more)
        except FormatError as error:
            self._error = error
        self._buffer = b"".join(pieces)
        return self._buffer[:count]

    async def take(self, count: int) -> bytes:
        taken = await self.peek(count)
        self._buffer = self._buffer[count:]
        return taken or await anext(self, b"")

    def raise_if_damaged(self) -> None:
        if self._error is not None:
            raise self._error

    async def __anext__(self) -> bytes:
        if self._buffer:
            buffered, self._buffer = self._buffer, b""
            return buffered
        self.raise_if_damaged()
        return await anext(self._chunks)
