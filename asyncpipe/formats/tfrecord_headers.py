"""Lists a TFRecord file's large records from their headers, and leaves their data where it is.

Each header says only where the next one is, and on a far store each step costs a round trip. So
scouts look for headers further on. What one has found counts only once the true chain has met it.
"""

import re
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial
from typing import NamedTuple

from asyncpipe.engine.ahead import fetched_ahead
from asyncpipe.formats.tfrecord import FOOTER_BYTES, HEADER_BYTES, TfrecordFraming, stored_checksum
from asyncpipe.storage.backends.local import read_ranges
from asyncpipe.storage.client import Stream
from asyncpipe.storage.urls import is_local

_WORTH_A_STEP = 32 << 10  # The mean size below which it is quicker to read records through.
_FIRST_STEPS, _RECENT = 4, 16
_STEPS_PER_SCOUT, _SCOUTS = 32, 8
_WORTH_SCOUTS = 2 << 20  # For larger records, a scout's search takes longer than its steps save.
_SEARCH_STEPS = 4  # Of half a record each.
_LENGTHS_TOP = re.compile(rb"\0\0\0\0[^\0]")  # And the first byte of its checksum.


class FrameSpan(NamedTuple):
    start: int
    size: int
    checksum: int


class FrameHeaders:
    """It stops at small records and at anything amiss, and leaves the rest to a `FrameParser`."""

    def __init__(self, stream: Stream, head: bytes, limit: int) -> None:
        self._stream = stream
        self._head = head
        self._size = stream.size or 0
        self._most = HEADER_BYTES + limit + FOOTER_BYTES
        self._framing = TfrecordFraming()

    async def read(self) -> AsyncGenerator[FrameSpan, None]:
        ctx, found = self._stream.ctx, await self._walk(0, self._size, _FIRST_STEPS)
        for frame in found.values():
            yield frame
        recent = deque((frame.size for frame in found.values()), _RECENT)
        if (at := sum(recent)) < _WORTH_A_STEP * _FIRST_STEPS:
            return
        starts = range(at, self._size, _STEPS_PER_SCOUT * at // len(recent))
        scouts = fetched_ahead(ctx, starts, partial(self._scout, starts), ctx.scaled(_SCOUTS))
        async with aclosing(scouts):
            async for start, found in scouts:
                while at < (stop := min(self._size, start + starts.step)):
                    if at not in found:
                        found |= await self._walk(at, stop, _FIRST_STEPS)
                    if at not in found or sum(recent) < _WORTH_A_STEP * len(recent):
                        return
                    yield found[at]
                    recent.append(found[at].size)
                    at += found[at].size

    async def _scout(self, starts: range, start: int) -> dict[int, FrameSpan]:
        stop, typical = min(self._size, start + starts.step), starts.step // _STEPS_PER_SCOUT
        for at in range(start, stop, typical // 2)[: _SEARCH_STEPS * (typical <= _WORTH_SCOUTS)]:
            data = await self._read(at, at + typical // 2 + HEADER_BYTES)
            if (first := await self._stream.ctx.threads.run(self._first_header, data)) is not None:
                return await self._walk(at + first, stop, 2 * _STEPS_PER_SCOUT)
        return {}

    def _first_header(self, data: bytes) -> int | None:
        likely = (found.start() - 4 for found in _LENGTHS_TOP.finditer(data, 4))
        return next((at for at in likely if self._framing.size_at(data, at)), None)

    async def _walk(self, at: int, stop: int, steps: int) -> dict[int, FrameSpan]:
        """The records that begin from `at` to `stop`, by their starts."""
        stream, found = self._stream, dict[int, FrameSpan]()
        header = await self._read(at, at + HEADER_BYTES)

        def next_seam() -> tuple[int, int] | None:
            """The range of this record's footer and the next one's header."""
            size = self._framing.size_at(header) if at < stop and len(found) < steps else None
            if size is None or size > min(self._most, self._size - at):
                return None
            return at + size - FOOTER_BYTES, min(self._size, at + size + HEADER_BYTES)

        def step(seam: tuple[int, int], data: bytes) -> None:
            nonlocal at, header
            end = seam[0] + FOOTER_BYTES
            found[at] = FrameSpan(at, end - at, stored_checksum(data, FOOTER_BYTES))
            at, header = end, data[FOOTER_BYTES:]

        def on_disk() -> None:
            """All in one call of a thread. It leaves any trouble to the stream."""
            with suppress(OSError):
                while seam := next_seam():
                    info, (data,) = read_ranges(stream.file.url, [seam])
                    if info != stream.info:
                        break
                    step(seam, data)

        if is_local(stream.file.url) and self._size > len(self._head):
            await stream.ctx.threads.run(on_disk)
        while seam := next_seam():
            step(seam, await self._read(*seam))
        return found

    async def _read(self, start: int, end: int) -> bytes:
        if (end := min(end, self._size)) <= len(self._head):
            return self._head[start:end]
        if len(data := await self._stream.read_range(start, end)) < end - start:
            raise self._stream.changed()
        return data
