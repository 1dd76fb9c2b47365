"""Random access to a file, for formats such as zip and Parquet that are read by byte ranges."""

import io
from collections.abc import Callable
from contextlib import aclosing
from typing import Any, Self, TypeAlias, TypeVar

from asyncpipe.errors import FormatError
from asyncpipe.formats.codecs import MAGIC_BYTES, recognise
from asyncpipe.formats.plain import Plain
from asyncpipe.formats.records import too_large
from asyncpipe.storage.client import Stream

T = TypeVar("T")
Fetched: TypeAlias = list[tuple[int, bytes | memoryview]]  # Ranges of a file, each with its start.

_TAIL_BYTES = 66 << 10  # Holds most Parquet footers, and a zip's end record with any comment.


class MissingRangeError(Exception):
    def __init__(self, start: int, end: int) -> None:
        self.start, self.end = start, end


class PartialFile(io.RawIOBase):
    """A file of which only some ranges have been fetched, each kept as `(start, bytes)`. Reading
    anything else raises `MissingRangeError`, so a blocking library never waits for the network."""

    def __init__(self, size: int, fetched: Fetched) -> None:
        self.size = size
        self.fetched = fetched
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

    def read(self, count: int | None = -1) -> bytes:
        return bytes(self.read_buffer(count))

    def read_buffer(self, count: int | None = -1) -> memoryview:
        """Arrow calls this in place of `read`, which saves a copy."""
        end = self.size if count is None or count < 0 else min(self.size, self._at + count)
        view = self.view(self._at, end)
        self._at += len(view)
        return view

    def view(self, start: int, end: int) -> memoryview:
        for offset, data in self.fetched:
            if offset <= start and end <= offset + len(data):
                return memoryview(data)[start - offset : end - offset]
        if start >= end:
            return memoryview(b"")
        raise MissingRangeError(start, end)


class Seekable:
    def __init__(self, stream: Stream, limit: int, size: int, tail: bytes) -> None:
        self.size = size
        self.tail = tail
        self._stream = stream
        self._limit = limit

    @classmethod
    async def open(cls, stream: Stream, limit: int, ends_well: Callable[[bytes], bool]) -> Self:
        """A file that is compressed, or whose store gives no size or ranges, is read into memory,
        up to `limit` bytes. `ends_well` says whether the last bytes are the format's footer, which
        shows that the file is not compressed even if it starts as if it were."""
        head = await stream.first_bytes(MAGIC_BYTES)
        if (size := stream.size) is not None and not stream.decoded:
            tail = await stream.read(max(0, size - _TAIL_BYTES), size) if size else b""
            if stream.seeks and (ends_well(tail) or recognise(head) is None):
                return cls(stream, limit, size, tail)
        whole = io.BytesIO()
        async with aclosing(Plain(stream).chunks(0)) as chunks:
            async for chunk in chunks:
                if whole.write(chunk) and whole.tell() > limit:
                    subject = "It can't be read by ranges (download() it), and it"
                    raise FormatError(too_large(subject, limit))
        return cls(stream, limit, whole.tell(), whole.getvalue())

    async def read(self, start: int, end: int) -> bytes:
        if (held := self._in_tail(start, end)) is not None:
            return bytes(held)
        return await self._stream.read(start, end)

    async def read_into(self, allocate: Callable[[int], Any], start: int, end: int) -> memoryview:
        """`read`, into a buffer that `allocate` gives for so many bytes."""
        if (held := self._in_tail(start, end)) is not None:
            return held
        buffer = memoryview(allocate(end - start)).cast("B")
        return buffer[: await self._stream.read_into(buffer, start)]

    def _in_tail(self, start: int, end: int) -> memoryview | None:
        if not 0 <= start <= end <= self.size:
            raise FormatError(f"It is damaged: it points to bytes {start} to {end} of {self.size}.")
        inside = start - (self.size - len(self.tail))
        return memoryview(self.tail)[inside : inside + end - start] if inside >= 0 else None

    async def parse(self, parser: Callable[[Any], T]) -> T:
        """Runs a blocking parser in a thread. If it reads a missing range, that range is fetched
        and the parser starts again."""
        file = PartialFile(self.size, [(self.size - len(self.tail), self.tail)])
        while True:
            try:
                return await self._stream.ctx.threads.run(parser, file)
            except MissingRangeError as gap:
                if gap.end - gap.start > self._limit:
                    raise FormatError(too_large("Its index", self._limit)) from None
                file.fetched.append((gap.start, await self.read(gap.start, gap.end)))
