"""For formats that are read by ranges: an object's bytes at any offset, and a blocking view."""

import io
from collections.abc import Callable
from contextlib import aclosing
from typing import Any, Self, TypeVar

from asyncpipe.errors import FormatError
from asyncpipe.formats.codecs import MAGIC_BYTES, recognise
from asyncpipe.formats.plain import Plain
from asyncpipe.formats.records import too_large
from asyncpipe.storage.client import Stream

T = TypeVar("T")

_TAIL_BYTES = 66 << 10  # Holds most Parquet footers, and a zip's end record with any comment.


class NotHeldError(Exception):
    def __init__(self, start: int, end: int) -> None:
        self.start, self.end = start, end


class Patchwork(io.RawIOBase):
    """A file of which only some ranges are held, so that a library never waits for the network."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.held: list[tuple[int, bytes]] = []
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (at := offset + (0, self._at, self.size)[whence]) < 0:
            raise OSError("a position before the start")
        self._at = at
        return at

    def tell(self) -> int:
        return self._at

    def read(self, count: int | None = -1) -> bytes:
        return bytes(self.read_buffer(count))

    def read_buffer(self, count: int | None = -1) -> memoryview:
        """What Arrow calls, to save a copy."""
        end = self.size if count is None or count < 0 else min(self.size, self._at + count)
        view = self.view(self._at, end)
        self._at += len(view)
        return view

    def view(self, start: int, end: int) -> memoryview:
        for offset, data in self.held:
            if offset <= start and end <= offset + len(data):
                return memoryview(data)[start - offset : end - offset]
        if start >= end:
            return memoryview(b"")
        raise NotHeldError(start, end)


class Seekable:
    def __init__(self, stream: Stream, limit: int, size: int, tail: bytes) -> None:
        self.size = size
        self.tail = tail
        self._stream = stream
        self._limit = limit

    @classmethod
    async def open(cls, stream: Stream, limit: int, ends_well: Callable[[bytes], bool]) -> Self:
        """One that is compressed or encoded, or has no size or ranges, is held in memory."""
        head = await stream.first_bytes(MAGIC_BYTES)
        if (size := stream.size) is not None and not stream.decoded:
            tail = await stream.read(max(0, size - _TAIL_BYTES), size) if size else b""
            if stream.seeks and (ends_well(tail) or recognise(head) is None):
                return cls(stream, limit, size, tail)
        whole = io.BytesIO()
        async with aclosing(Plain(stream).chunks(0)) as chunks:
            async for chunk in chunks:
                if whole.write(chunk) and whole.tell() > limit:
                    raise FormatError(
                        too_large("It can't be read by ranges (download() it), and it", limit)
                    )
        return cls(stream, limit, whole.tell(), whole.getvalue())

    async def read(self, start: int, end: int) -> bytes:
        if not 0 <= start <= end <= self.size:
            raise FormatError(f"It is damaged: it points to bytes {start} to {end} of {self.size}.")
        if (inside := start - (self.size - len(self.tail))) >= 0:
            return self.tail[inside : inside + end - start]
        return await self._stream.read(start, end)

    async def parse(self, parser: Callable[[Any], T]) -> T:
        """Runs a blocking parser in a thread, again each time it has asked for more bytes."""
        file = Patchwork(self.size)
        file.held.append((self.size - len(self.tail), self.tail))
        while True:
            try:
                return await self._stream.ctx.threads.run(parser, file)
            except NotHeldError as gap:
                if gap.end - gap.start > self._limit:
                    raise FormatError(too_large("Its index", self._limit)) from None
                file.held.append((gap.start, await self.read(gap.start, gap.end)))
