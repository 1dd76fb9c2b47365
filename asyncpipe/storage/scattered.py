"""Reads a long sequence of small byte ranges from many files, and gives them in order.

The ranges are taken a window at a time. Within a window, neighbours are joined into one read.
"""

from asyncio import Lock
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from os.path import dirname
from time import perf_counter
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from asyncpipe.engine import machine
from asyncpipe.engine.concurrency.signal import LoopSignal
from asyncpipe.engine.concurrency.tasks import Scope
from asyncpipe.engine.context import Context
from asyncpipe.engine.log import logger
from asyncpipe.engine.stats import StageCounters
from asyncpipe.storage.backends.base import Info
from asyncpipe.storage.backends.local import read_ranges
from asyncpipe.storage.cache import cache_for
from asyncpipe.storage.client import Stream
from asyncpipe.storage.reading.local_disks import is_on_local_disk
from asyncpipe.storage.urls import is_local

_IN_FLIGHT = 256
_DISK_THREADS = 4  # More would only compete for the GIL. A network mount gets all the threads.
_BYTES_AHEAD = 128 << 20
_WINDOWS_AHEAD = 8
_FIRST_RANGES = 64
_RANGE_BYTES = 256  # The memory that a range takes beside its data.
_JOINED_BYTES = 2 << 20
_CACHED_ALONE_BYTES, _PAGE_BYTES = 32 << 10, 128 << 10
_GAP_SHARE = 16  # A gap is read through if its neighbours together are this many times as long.
_READS_PER_CALL = {True: 128, False: 8}  # By whether they are on a local disk.

Array = np.ndarray[Any, Any]


class Ranges(NamedTuple):
    """Byte ranges in the order of their use. Each has a file's number, and a note to hand back."""

    files: Array
    starts: Array
    sizes: Array
    notes: list[Any]
    # From a shuffle by blocks. Ranges of one group are read together, with any gaps between them,
    # and the groups that are mixed with each other have the same upper 32 bits.
    groups: Array | None = None

    def part(self, start: int, end: int | None) -> "Ranges":
        return Ranges(*(None if each is None else each[start:end] for each in self))  # type: ignore[arg-type]


@dataclass(slots=True)
class _Read:
    file: int
    start: int
    end: int
    ranges: list[tuple[int, int, int]]  # Each one's number in the window, start and end.


@dataclass(slots=True)
class _Window:
    notes: list[Any]
    results: list[bytes | Exception | None]
    size: int


class ScatteredReads:
    """`stream_of` gives the stream for a file's number, whose version must be known already."""

    def __init__(
        self, ctx: Context, stats: StageCounters, stream_of: Callable[[int], Stream]
    ) -> None:
        self._ctx = ctx
        self._stats = stats
        self._stream_of = stream_of
        self._windows: deque[_Window] = deque()
        self._calls: deque[tuple[_Window, list[_Read]]] = deque()
        self._runners = 0
        self._most_runners = min(_IN_FLIGHT, machine.open_files() // 4)
        self._pages: WeakValueDictionary[tuple[int, int], Lock] = WeakValueDictionary()
        self._given = 0
        self._ended = False
        self._error: Exception | None = None
        self._progress, self._room = LoopSignal(), LoopSignal()
        stats.watch(self)

    def __len__(self) -> int:
        return sum(r is not None for window in list(self._windows) for r in window.results)

    def fullness(self) -> float:
        windows = list(self._windows)
        planned = sum(len(window.results) for window in windows)
        return len(self) / planned if planned else 0.0

    def starved(self) -> bool:
        return self._progress.awaited

    def under_way(self) -> None:
        return None

    async def read(
        self, wanted: AsyncGenerator[Ranges, None]
    ) -> AsyncGenerator[tuple[Any, bytes | Exception], None]:
        """Each range's note, with its bytes or else the error that its read has met."""
        with self._ctx.background() as scope:
            scope.spawn(self._plan, scope, wanted)
            while True:
                await self._wait(lambda: self._windows or self._ended)
                if not self._windows:
                    break
                results = self._windows[0].results
                for at, note in enumerate(self._windows[0].notes):
                    if results[at] is None:
                        await self._wait(lambda: results[at] is not None)  # noqa: B023
                    box, results[at] = [results[at]], None
                    yield note, box.pop()  # type: ignore[misc]
                self._given += len(self._windows.popleft().notes)
                self._room.notify()
        if self._error is not None:
            raise self._error

    async def _wait(self, ready: Callable[[], object]) -> None:
        started = perf_counter()
        await self._progress.wait(ready)
        self._stats.wait_s += perf_counter() - started

    @property
    def _memory(self) -> int:
        memory, budget = self._ctx.stage_memory, self._ctx.input_budget
        return memory if budget is None else min(memory, budget.memory)

    def _has_room(self, size: int) -> bool:
        count, held = len(self._windows), size + sum(window.size for window in self._windows)
        is_near = count < 2 or (held <= _BYTES_AHEAD and count < self._ctx.scaled(_WINDOWS_AHEAD))
        return not count or (is_near and held <= self._memory)

    def _is_in_demand(self) -> bool:
        """It starts slowly, or each input of a `mix` would wait for the others' look-ahead."""
        ahead = sum(len(window.notes) for window in self._windows)
        return ahead < _FIRST_RANGES + 4 * self._given

    async def _plan(self, scope: Scope, wanted: AsyncGenerator[Ranges, None]) -> None:
        try:
            async with aclosing(wanted), aclosing(self._in_windows(wanted)) as windows:
                async for ranges in windows:
                    window = _Window(ranges.notes, [None] * len(ranges.notes), _cost(ranges))
                    await self._room.wait(partial(self._has_room, window.size))
                    is_cached = self._is_cached(self._stream_of(int(ranges.files[0])))
                    reads = await self._ctx.threads.run(_joined, ranges, is_cached)
                    self._calls += ((window, call) for call in self._in_calls(reads))
                    self._windows.append(window)
                    self._progress.notify()
                    most = max(1, self._ctx.scaled(self._most_runners))
                    if reads and self._is_on_disk(reads[0]):
                        most = min(most, _DISK_THREADS)
                    for _ in range(min(most - self._runners, len(self._calls))):
                        self._runners += 1
                        scope.spawn(self._run)
                    await self._room.wait(self._is_in_demand)
        except Exception as error:
            self._error = error  # Raised after the ranges before it.
        self._ended = True
        self._progress.notify()

    async def _in_windows(
        self, wanted: AsyncGenerator[Ranges, None]
    ) -> AsyncGenerator[Ranges, None]:
        """Groups that are mixed with each other stay in one window, as far as memory allows."""
        held: list[Ranges] = []
        size = 0
        async for ranges in wanted:
            if ranges.groups is None:
                for window in _cut(ranges, min(self._memory, _BYTES_AHEAD) // 4):
                    yield window
            elif len(ranges.groups):
                mixed = ranges.groups >> 32
                last = int(np.flatnonzero(mixed != mixed[-1]).max(initial=-1)) + 1
                is_new = last or (held and held[-1].groups[-1] >> 32 != mixed[0])  # type: ignore[index]
                if is_new or size >= self._memory:
                    for window in self._mixed([*held, ranges.part(0, last)], size):
                        yield window
                    held, size, ranges = [], 0, ranges.part(last, None)
                held.append(ranges)
                size += _cost(ranges)
        for window in self._mixed(held, size) if held else ():
            yield window

    def _mixed(self, parts: list[Ranges], size: int) -> Iterator[Ranges]:
        """`size` is that of the groups which are mixed with each other among them."""
        if size >= self._memory and self._ctx.memo.first_time("blocks are read again"):
            logger.warning(
                "The blocks that shuffle(block=) mixes at a time take more than the %.0f MB that "
                "their reader may hold, so each is fetched several times. Raise the loader's "
                "memory=, or mix fewer items, as in shuffle(2000, block=100).",
                self._memory / 2**20,
            )
        return _cut(_merged(parts), self._memory)

    def _is_cached(self, stream: Stream) -> bool:
        return cache_for(self._ctx, stream.file) is not None

    async def _fetch(self, stream: Stream, read: _Read) -> bytes:
        """A cache's entry serves only the very same range, so short ones go by fixed pages."""
        is_alone = len(read.ranges) == 1 and read.end - read.start >= _CACHED_ALONE_BYTES
        if is_alone or not self._is_cached(stream):
            return await stream.read_range(read.start, read.end)
        first, pages = read.start - read.start % _PAGE_BYTES, []
        for at in range(first, read.end, _PAGE_BYTES):
            async with self._pages.setdefault((read.file, at), Lock()):  # To fetch it only once.
                pages.append(await stream.read(at, at + _PAGE_BYTES))
        return b"".join(pages)[read.start - first : read.end - first]

    def _is_on_disk(self, read: _Read) -> bool:
        url = self._stream_of(read.file).file.url
        return is_local(url) and is_on_local_disk(dirname(url))

    def _in_calls(self, reads: list[_Read]) -> Iterator[list[_Read]]:
        """A request for each remote read, and a thread's call for several local ones."""
        call: list[_Read] = []
        size = most = 0
        for read in reads:
            if not is_local(self._stream_of(read.file).file.url):
                yield [read]
                continue
            most = most or _READS_PER_CALL[self._is_on_disk(read)]
            call.append(read)
            if len(call) == most or (size := size + read.end - read.start) >= _JOINED_BYTES:
                yield call
                call, size = [], 0
        if call:
            yield call

    async def _run(self) -> None:
        while self._calls:
            window, reads = self._calls.popleft()
            if is_local(self._stream_of(reads[0].file).file.url):
                reads = await self._read_local(window, reads)
            for read in reads:
                stream = self._stream_of(read.file)
                try:
                    data = await self._fetch(stream, read) if read.end else b""
                    if len(data) != read.end - read.start:
                        raise stream.changed()
                    _hand_out(window, read, data)
                except Exception as error:
                    for at, _, _ in read.ranges:
                        window.results[at] = error
                data = b""
            self._progress.notify()
            if self._ctx.pacer.due():
                await self._ctx.pacer.pause()
        self._runners -= 1

    async def _read_local(self, window: _Window, reads: list[_Read]) -> list[_Read]:
        """Returns those that failed, for the usual retries and errors."""
        by_file: defaultdict[int, list[_Read]] = defaultdict(list)
        for read in reads:
            by_file[read.file].append(read)
        streams = [self._stream_of(file) for file in by_file]

        def read_all() -> list[_Read]:
            failed = []
            for stream, own in zip(streams, by_file.values(), strict=True):
                info: Info | None = None
                with suppress(OSError):
                    info, pieces = read_ranges(stream.file.url, [(r.start, r.end) for r in own])
                if info is None or info != stream.info:
                    failed += own
                    continue
                for read, data in zip(own, pieces, strict=True):
                    _hand_out(window, read, data)
            return failed

        return await self._ctx.threads.run(read_all)


def _hand_out(window: _Window, read: _Read, data: bytes) -> None:
    results, base = window.results, read.start
    for at, start, end in read.ranges:
        results[at] = data[start - base : end - base]


def _cost(ranges: Ranges) -> int:
    return int(ranges.sizes.sum()) + _RANGE_BYTES * len(ranges.sizes)


def _merged(parts: list[Ranges]) -> Ranges:
    files, starts, sizes, notes, groups = zip(*parts, strict=True)
    arrays = map(np.concatenate, (files, starts, sizes))
    return Ranges(*arrays, [note for each in notes for note in each], np.concatenate(groups))  # type: ignore[call-arg,arg-type]


def _cut(ranges: Ranges, most_bytes: int) -> Iterator[Ranges]:
    if len(ranges.notes):
        shares = np.cumsum(ranges.sizes + _RANGE_BYTES) // max(1, most_bytes)
        edges = [0, *(np.flatnonzero(np.diff(shares)) + 1).tolist(), len(shares)]
        yield from (ranges.part(start, end) for start, end in pairwise(edges))


def _joined(ranges: Ranges, is_cached: bool) -> list[_Read]:
    """The reads that cover the ranges, in the order of their first use."""
    order = np.lexsort((ranges.starts, ranges.files))
    groups = order if ranges.groups is None else ranges.groups[order]
    columns = order, ranges.files[order], ranges.starts[order], ranges.sizes[order], groups
    reads: list[_Read] = []
    read, last_size, last_group = _Read(-1, 0, 0, []), 0, -1
    for at, file, start, size, group in zip(*(each.tolist() for each in columns), strict=True):
        if not size:
            reads.append(_Read(file, 0, 0, [(at, 0, 0)]))
            continue
        is_near = group == last_group or (start - read.end) * _GAP_SHARE <= size + last_size
        is_near &= not (is_cached and max(size, last_size) >= _CACHED_ALONE_BYTES)
        if file == read.file and is_near and start + size - read.start <= _JOINED_BYTES:
            read.end = max(read.end, start + size)
            read.ranges.append((at, start, start + size))
        else:
            reads.append(read := _Read(file, start, start + size, [(at, start, start + size)]))
        last_size, last_group = size, group
    return sorted(reads, key=lambda read: min(read.ranges))
