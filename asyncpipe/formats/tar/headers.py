"""Lists a tar's members from their headers, and leaves their bytes where they are.

Each header says only where the next one is, and on a far store each step costs a round trip. So
scouts run ahead: each looks for a header further on, and follows the chain from there. What a scout
has found counts only once the true chain has met it.
"""

from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from asyncpipe.engine.ahead import fetched_ahead
from asyncpipe.errors import FormatError
from asyncpipe.formats.tar.links import NO_TARGET, link_problem, normalised
from asyncpipe.formats.tar.parser import BLOCK, TarEntry, TarParser, is_header
from asyncpipe.storage.backends.local import read_ranges
from asyncpipe.storage.client import Stream
from asyncpipe.storage.urls import is_local

_LEAST_READ, _MOST_READ = 4 << 10, 256 << 10
_WORTH_A_STEP = 32 << 10  # Reads grow while the members are smaller than this.
_FIRST_STEPS = 4
_LOCAL_STEPS = 16  # In each call of a thread.
_STEPS_PER_SCOUT, _LEAST_STRETCH = 16, 1 << 20
_SCOUTS, _SCOUTS_PER_ROUND = 16, 128


@dataclass(slots=True)
class Extent:
    """Stands in for a member's bytes. To read it again, fetch from `start` to `end`."""

    start: int
    end: int
    size: int = 0
    wanted: bool = False
    linked_at: int | None = None  # For a hard link, where its target's bytes are.

    def __len__(self) -> int:
        return self.size


class _Walk:
    """Follows the chain of headers from `offset` on."""

    def __init__(self, offset: int, size: int, limit: int) -> None:
        self.parser = TarParser(offset, limit, None, keeps_data=False)
        self.at = self.last_end = offset
        self.steps = 0
        self._size = size
        self._length = _LEAST_READ

    @property
    def next_read(self) -> tuple[int, int]:
        return self.at, min(self._size, self.at + self._length)

    def feed(self, data: bytes) -> Iterator[TarEntry]:
        self.steps += 1
        for entry in self.parser.feed(data):
            self.last_end = entry.end
            yield entry
        skipped = self.parser.skip(self._size - self.at - len(data))
        self.at += len(data) + skipped
        self._length = (
            _LEAST_READ if skipped >= _WORTH_A_STEP else min(2 * self._length, _MOST_READ)
        )


class TarHeaders:
    """Gives the entries and errors that `TarReader` would, with an `Extent` for any data."""

    def __init__(self, stream: Stream, limit: int, end_marker: bool) -> None:
        self._stream = stream
        self._size = stream.size or 0
        self._limit = limit
        self._end_marker = end_marker
        self._scouted = self._scout_steps = 0

    async def read(self, wants: Callable[[str], bool] | None) -> AsyncGenerator[TarEntry, None]:
        targets: dict[str, TarEntry] | None = None  # Kept only once there is a link.
        async with aclosing(self._entries()) as entries:
            async for entry in entries:
                wanted = wants is None or wants(entry.name)
                is_file = entry.target is None and entry.problem is None
                if wanted and is_file and entry.data_start + entry.size > self._size:
                    continue  # It is cut, which the walk is about to say.
                if targets is None and entry.target is not None and wanted:
                    targets = await self._targets_before(entry)
                source = entry if targets is None else _follow(entry, targets)
                extent: Any = Extent(entry.start, entry.data_start)
                problem = None
                if wanted and entry.target is not None:
                    reason = NO_TARGET if source is None else source.problem
                    problem = reason and link_problem(entry, reason)
                elif wanted:
                    problem = entry.problem
                if wanted and problem is None and source is not None:
                    end = min(self._size, entry.end)
                    linked_at = None if source is entry else source.data_start
                    extent = Extent(entry.start, end, source.size, True, linked_at)
                yield TarEntry(entry.name, extent, entry.start, entry.end, problem, entry.target)

    async def _targets_before(self, link: TarEntry) -> dict[str, TarEntry]:
        targets: dict[str, TarEntry] = {}
        async with aclosing(self._entries()) as entries:
            async for entry in entries:
                if entry.start >= link.start:
                    break
                _follow(entry, targets)
        return targets

    async def _entries(self) -> AsyncGenerator[TarEntry, None]:
        ctx, walk = self._stream.ctx, _Walk(0, self._size, self._limit)
        while walk.at < self._size:
            if is_local(self._stream.file.url) or (walk.steps < _FIRST_STEPS and not self._scouted):
                for entry in await self._step(walk):
                    yield entry
                continue
            stride = self._scouted // self._scout_steps if self._scouted else walk.at // walk.steps
            stretch = max(_LEAST_STRETCH, _STEPS_PER_SCOUT * stride) // BLOCK * BLOCK
            starts = range(walk.last_end, self._size, stretch)[:_SCOUTS_PER_ROUND]
            self._scouted = self._scout_steps = 0
            scouts = fetched_ahead(ctx, starts, partial(self._scout, starts), ctx.scaled(_SCOUTS))
            async with aclosing(scouts):
                async for start, found in scouts:
                    ends = {entry.end: number for number, entry in enumerate(found, 1)}
                    ends |= {start: 0} if found and start == starts[0] else {}
                    while walk.last_end not in ends and walk.at < min(self._size, start + stretch):
                        for entry in await self._step(walk):
                            yield entry
                    if rest := found[ends.get(walk.last_end, len(found)) :]:
                        walk = _Walk(rest[-1].end, self._size, self._limit)
                        for entry in rest:
                            yield entry
            # The last stretch ends with the end marker, which only the true chain may judge.
            while walk.at < min(self._size, starts[-1] + stretch):
                for entry in await self._step(walk):
                    yield entry
        walk.parser.close(self._end_marker)

    async def _step(self, walk: _Walk) -> Iterator[TarEntry]:
        """The entries of one read, or of several local ones. An error comes after them."""
        stream, entries = self._stream, list[TarEntry]()

        def on_disk() -> bool:
            for _ in range(_LOCAL_STEPS):
                try:
                    info, (data,) = read_ranges(stream.file.url, [walk.next_read])
                except OSError:
                    return False
                if info != stream.info:
                    return False
                entries.extend(walk.feed(data))
                if walk.at >= self._size:
                    break
            return True

        def replay(error: FormatError | None) -> Iterator[TarEntry]:
            yield from entries
            if error is not None:
                raise error

        try:
            if not (is_local(stream.file.url) and await stream.ctx.threads.run(on_disk)):
                entries.extend(walk.feed(await self._read(*walk.next_read)))
        except FormatError as error:
            return replay(error)
        return replay(None)

    async def _scout(self, starts: range, start: int) -> list[TarEntry]:
        """The entries from the first header in this stretch, up to the first in the next one."""
        stop, length = min(self._size, start + starts.step), min(1 << 20, starts.step >> 15 << 9)
        at, first, data = start, 0 if start == starts[0] else None, b""
        while first is None and (at := at + len(data)) < stop:
            data = await self._read(at, min(stop, at + length))
            first = _first_header(data)
        walk, found = _Walk(at + (first or 0), self._size, self._limit), list[TarEntry]()
        with suppress(FormatError):  # If it is a real one, the true chain will meet it.
            found.extend(walk.feed(data[first:]) if first is not None and data else ())
            while first is not None and walk.at < self._size:
                if found and found[-1].start >= stop:
                    break
                found.extend(walk.feed(await self._read(*walk.next_read)))
        self._scouted += max(stop, walk.at) - start
        self._scout_steps += max(1, walk.steps)
        return [entry for entry in found if entry.end < self._size]

    async def _read(self, start: int, end: int) -> bytes:
        if len(data := await self._stream.read_range(start, end)) < end - start:
            raise self._stream.changed()
        return data


def _first_header(data: bytes) -> int | None:
    """A header's checksum begins with a zero or a space, which rules most blocks out quickly."""
    blocks = (BLOCK * number for number, byte in enumerate(data[148::BLOCK]) if byte in b"0 ")
    return next((at for at in blocks if is_header(data[at : at + BLOCK])), None)


def _follow(entry: TarEntry, targets: dict[str, TarEntry]) -> TarEntry | None:
    """The member that has this one's bytes, which later links to its name will get too."""
    source = entry if entry.target is None else targets.get(normalised(entry.target))
    if source is None:
        targets.pop(normalised(entry.name), None)
    else:
        targets[normalised(entry.name)] = source
    return source
