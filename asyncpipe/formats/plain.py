"""An object's plain bytes, as a stream: any compression is undone, off the loop."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from asyncpipe.errors import FormatError
from asyncpipe.formats.codecs import GZIP, MAGIC_BYTES, PIECE_BYTES, Codec, Frames, recognise
from asyncpipe.storage.client import Stream
from asyncpipe.storage.urls import name_of

_SMALL_PIECE_BYTES = 16 << 10  # For one of very many open files.
_GZIP_BYTES = 48 << 10
_WINDOW_BYTES = 8 << 20  # The most that the other codecs keep at their usual levels.


class Plain:
    """`compressed` is learnt at the start, and must be given to resume."""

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
            # A saved place may say `compressed` of what the stream now undoes by itself.
            self.compressed, skip = codec is not None, start - seek
            async with aclosing(self._undo(codec, source)) as pieces:
                async for piece in pieces:
                    if len(piece) > skip:
                        yield piece[skip:]
                    skip = max(0, skip - len(piece))

    async def _undo(self, codec: Codec | None, source: "Peekable") -> AsyncGenerator[bytes, None]:
        if codec is None:
            async for chunk in source:
                yield chunk
            return
        ctx = self.stream.ctx
        size = PIECE_BYTES if ctx.holding is None else _SMALL_PIECE_BYTES
        ctx.hold("decompressor", 2 * size + (_GZIP_BYTES if codec is GZIP else _WINDOW_BYTES))
        frames = Frames(codec, size)
        # In even pieces, or how much comes out ahead of damage would depend on the network.
        while frames.feed(await source.take(size)):
            while piece := await ctx.threads.run(frames.read):
                yield piece


class Peekable:
    """Chunks whose next bytes can be looked at. Damage that a look meets is raised in its turn."""

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks = chunks
        self._held = b""
        self._error: FormatError | None = None

    async def peek(self, count: int) -> bytes:
        pieces, size = [self._held] if self._held else [], len(self._held)
        try:
            while size < count and not self._error and (more := await anext(self._chunks, b"")):
                pieces.append(more)
                size += len(more)
        except FormatError as error:
            self._error = error
        self._held = b"".join(pieces)
        return self._held[:count]

    async def take(self, count: int) -> bytes:
        taken = await self.peek(count)
        self._held = self._held[count:]
        return taken or await anext(self, b"")

    def raise_if_damaged(self) -> None:
        if self._error is not None:
            raise self._error

    def __aiter__(self) -> "Peekable":
        return self

    async def __anext__(self) -> bytes:
        if self._held:
            held, self._held = self._held, b""
            return held
        self.raise_if_damaged()
        return await anext(self._chunks)
