"""Reads a file mostly forward, with few requests, and jumps over long stretches where it can."""

import io
from collections.abc import AsyncGenerator
from copy import copy
from typing import Self

from asyncpipe.errors import FormatError
from asyncpipe.formats.codecs import MAGIC_BYTES, recognise
from asyncpipe.formats.plain import Plain
from asyncpipe.formats.records import too_large
from asyncpipe.storage.client import Stream
from asyncpipe.storage.urls import is_local, name_of

NEAR_BYTES = 256 << 10  # A shorter gap is read through, since a request would take longer.
_LEAST_BLOCK, _LOCAL_BLOCK, _REMOTE_BLOCK = 16 << 10, 1 << 20, 4 << 20


class ForwardReader:
    """Its blocks grow for as long as reads follow each other, and start small after a jump.

    A file that is compressed as a whole, a pipe, and an object without ranges can't seek. They
    are read through one request, and only forward.
    """

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.size: int | None = None  # Known if it can seek.
        self.reads_all = False  # If so, one open request takes the place of a store's blocks.
        self._start, self._buffer = 0, b""
        self._run = 0  # The bytes since the last jump.
        self._expected = 0
        self._following: AsyncGenerator[bytes, None] | None = None  # What comes after the buffer.
        self._is_local = is_local(stream.file.url)

    async def open(self) -> None:
        stream, file = self.stream, self.stream.file
        if self._is_local and not file.size and (await stream.look_up()).size is None:
            return  # A pipe gives its bytes only once.
        head = await stream.first_bytes(_LEAST_BLOCK)
        is_plain = recognise(head[:MAGIC_BYTES], name_of(file.url)) is None
        if is_plain and stream.seeks and not stream.decoded and stream.size is not None:
            self.size, self._buffer = stream.size, head

    def fork(self, expected: int = 0) -> Self:
        """Another reader of a file that can seek. It is `expected` to read so many bytes."""
        other = copy(self)
        other.reads_all, other._following, other._run = False, None, 0
        other._expected = expected
        return other

    async def hold_whole(self, limit: int) -> None:
        """Makes it able to seek. No more than its first bytes may have been read."""
        whole = io.BytesIO()
        while self.size is None:
            if whole.write(self._buffer) and whole.tell() > limit:
                subject = "It can't be read by ranges (decompress or download() it), and it"
                raise FormatError(too_large(subject, limit))
            if not await self._follow():
                self._start, self._buffer, self.size = 0, whole.getvalue(), whole.tell()
                self.stream.ctx.hold("buffer", self.size)

    async def peek(self, count: int) -> bytes:
        """The file's first bytes, which can then be read again."""
        while self.size is None and len(head := self._buffer) < count:
            has_more = await self._follow()
            self._start, self._buffer = 0, head + self._buffer
            if not has_more:
                break
        return self._buffer[:count]

    async def read(self, start: int, count: int) -> bytearray:
        """Fewer at the file's end."""
        data = bytearray(count)
        return data[: await self.fill(memoryview(data), start)]

    async def fill(self, view: memoryview, start: int) -> int:
        """Returns the count of bytes, which is short only at the file's end."""
        done, pacer = 0, self.stream.ctx.pacer
        while done < len(view):
            at, left = start + done, len(view) - done
            if 0 <= (inside := at - self._start) < len(self._buffer):
                count = min(left, len(self._buffer) - inside, _REMOTE_BLOCK)
                view[done : done + count] = memoryview(self._buffer)[inside : inside + count]
                done += count
            elif self.size is not None and at >= self.size:
                break
            elif self.size is None or await self._follows_to(at):
                if not await self._follow():
                    break
            elif left >= (block := self._block_at(at)):
                count = await self.stream.read_into(view[done:], at)
                self._start, self._buffer, self._run = at + count, b"", self._run + count
                return done + count
            else:
                data = await self.stream.read(at, min(self.size, at + block))
                self._start, self._buffer, self._run = at, data, self._run + len(data)
                self.stream.ctx.hold("buffer", len(data))
                if not data:
                    break
            if pacer.due():
                await pacer.pause()
        return done

    async def aclose(self) -> None:
        following, self._following = self._following, None
        if following is not None:
            await following.aclose()

    def _is_near(self, at: int) -> bool:
        return 0 <= at - self._start - len(self._buffer) <= NEAR_BYTES

    async def _follows_to(self, at: int) -> bool:
        follows = self.reads_all and not self._is_local
        if not (follows and self._is_near(at)):
            await self.aclose()
        if follows and self._following is None:
            self._start, self._buffer = at, b""
        return follows

    async def _follow(self) -> bool:
        self._start, self._buffer = self._start + len(self._buffer), b""
        if self._following is None:
            if self.size is None:
                self._following = Plain(self.stream).chunks(self._start)
            else:  # With its end, or a disk cache would not keep it.
                self._following = self.stream.chunks(self._start, self.size)
        self._buffer = await anext(self._following, b"")
        return bool(self._buffer)

    def _block_at(self, at: int) -> int:
        if self._expected:
            block, self._expected = self._expected, 0
            return min(block, _REMOTE_BLOCK)
        self._run = self._run if self._is_near(at) else 0
        most = _LOCAL_BLOCK if self._is_local else _REMOTE_BLOCK
        if (memory := self.stream.ctx.reader_memory) is not None:
            most = min(most, memory.piece_bytes)
        return min(most, max(_LEAST_BLOCK, self._run))
