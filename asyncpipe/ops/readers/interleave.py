"""The base of all record readers: it interleaves files, fetches ahead and keeps the cursor."""

import asyncio
import sys
from abc import abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from time import perf_counter, thread_time
from typing import Any, Self, TypeAlias

from asyncpipe.engine.concurrency.queue import Queue
from asyncpipe.engine.concurrency.tasks import Scope
from asyncpipe.engine.context import Context
from asyncpipe.engine.cursors import CursorWithSkips
from asyncpipe.engine.items import (
    Cursor,
    Item,
    Items,
    Origin,
    T,
    identity,
    locate,
    record_of,
    was_made_of_another,
)
from asyncpipe.engine.replay import Point, WindowReader, window
from asyncpipe.engine.rewind import Rewind
from asyncpipe.engine.skips import OnError, Skipper
from asyncpipe.engine.stage import UnaryStage
from asyncpipe.engine.stats import StageCounters
from asyncpipe.engine.tracking import BufferTracker, Tracker, made_of
from asyncpipe.engine.traits import FileUse, Flow, Resume, Skips, Traits
from asyncpipe.engine.used import Used
from asyncpipe.errors import FormatError, StateError
from asyncpipe.formats.json_text import NotJsonLines
from asyncpipe.formats.records import BadRecord, in_file
from asyncpipe.ops.order.shard import stripes_for
from asyncpipe.ops.readers.used_records import (
    CLOSED,
    CLOSES,
    OPENED,
    OwedRecords,
    opening,
    used_files,
)
from asyncpipe.ops.readers.wide_mix import RECORDS_AHEAD, read_within_budget
from asyncpipe.ops.sources.files import hidden_urls
from asyncpipe.storage.file import File, Storage, as_file
from asyncpipe.storage.urls import redact

# Where a reader resumes within a file. None at its start, and after its last record.
Bookmark: TypeAlias = Any
Records: TypeAlias = AsyncGenerator[tuple[T | BadRecord, Bookmark, str], None]
Takes: TypeAlias = Callable[[int], bool]  # Whether a file's n-th record is this rank's.

_FILES_AHEAD = 4
_BYTES_AHEAD = 32 << 20  # For all open files together.
_RECORDS_PER_TURN = 8  # For a file that no slot has yet, so that it does not delay those in use.
# Several files in use take such short turns too at first, or later stages would hardly run until
# every queue was full. Long turns cost less, so there are only this many.
_SHORT_TURNS = 512


class Interleave(UnaryStage[T]):
    """Takes one record from each of `width` slots, round-robin. Each slot reads file after file.

    The cursor is the window of open files, the next slot, and each slot's
    `(file number, records given, bookmark)`. If a file owes records to a change of the pipeline,
    its slot also says how far it has got with leaving those out.
    """

    width: int
    storage: Storage | None
    on_error: OnError
    field = None  # Each input is itself the file. See `FileReader`.
    file_use = FileUse.READS_RECORDS
    remedy = "which waits for storage: raise its interleave=, or keep a copy with Storage(cache=)"
    resume_cost = "seeks in each open file, and rereads a compressed one up to there"

    @abstractmethod
    def records(self, ctx: Context, file: File, bookmark: Bookmark) -> Records[T]:
        """The records from `bookmark` on, each with the next bookmark and the file's version."""

    def open_records(self, ctx: Context, file: File, bookmark: Bookmark) -> Records[T]:
        records = self.records(ctx, file, bookmark)
        is_hidden = self.on_error == "raise" and file.url in hidden_urls(ctx)
        return _until_damaged(records) if is_hidden else records

    def for_file(self, ctx: Context, file: tuple[int, ...]) -> tuple[Self, Takes | None]:
        """The reader for the file with this identity, and which records to keep, if not all."""
        stripes = stripes_for(self.name, ctx)
        if file in stripes:
            return self, stripes[file].takes
        if (archive := stripes.get(file[:-1])) is not None:  # From an archive that ranks share.
            return self, lambda record: archive.takes(record + file[-1])
        return self, None

    def bytes_per_file(self, ctx: Context) -> int:
        """What each open file may fetch ahead by itself, beside its queue of records."""
        return 0 if ctx.reader_memory is not None else ctx.stage_memory // 2 // self.open_files

    @property
    def open_files(self) -> int:
        """Each slot's file, and at least one more for each, so that all are fetched in parallel."""
        return self.width + max(self.width, _FILES_AHEAD)

    @property
    def traits(self) -> Traits:
        return Traits(
            Flow.EXPAND,
            resume=Resume.BUFFERS if self.width > 1 else Resume.REREADS,
            skips=Skips.NEVER if self.on_error == "raise" else Skips.ON_ERROR,
            files=self.file_use,
            looks_ahead=True,
        )

    def tracker(self) -> Tracker:
        return _FileTracker()

    @property
    def rewinds(self) -> bool:
        return not (self.indexed or self.traits.gives_columns)

    def rewind(self, back: Rewind, cursor: Cursor, used: Used) -> Cursor:
        start = None, 0, (None,) * self.width
        saved, slot, slots = cursor or start
        return back.window(saved, used_files(saved, slot, slots, used, back.events())), *start[1:]

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        saved, slot, saved_slots = cursor or (None, 0, (None,) * self.width)
        slots: list[Any] = list(saved_slots)
        stats = ctx.stats[self.name]
        skipper = Skipper(ctx, [self], self.on_error, shards=True)
        with ctx.background() as scope:
            opener = _Opener(self, ctx, scope, saved, saved_slots)
            files = await opener.reopened()
            files_window = None  # Computed again only when the set of open files changes.
            empty_slots, pacer, skip_again = 0, ctx.pacer, ctx.skip_again
            event = _unheeded if ctx.journal is None else ctx.journal.event
            while empty_slots < self.width:
                if (file := files[slot]) is None:
                    if (file := await opener.next()) is None:
                        empty_slots, slot = empty_slots + 1, (slot + 1) % self.width
                        continue
                    files[slot], slots[slot] = file, (file.number, *file.start)
                    files_window = None
                    event(OPENED)
                empty_slots = 0
                count = slots[slot][1]
                if not file.records.ready():
                    cpu = thread_time()
                    if file.wanted is not None:
                        file.wanted.set()
                    await file.records.wait()
                    stats.excused_wait_s += thread_time() - cpu  # The loop was busy parsing.
                record = None
                try:
                    if not (skip_again and skipper.skips_again(file.origin_of(count), True)):
                        record = file.records.pop()
                except Exception as error:
                    origin = file.origin_of(count)
                    located = locate(error, self.name, origin if count else origin[:-1], file.value)
                    if isinstance(located, StateError):
                        raise
                    if isinstance(located, NotJsonLines) and self.on_error == "skip":
                        raise
                    try:
                        await skipper.skip_or_raise(located, self.name, origin, whole_file=True)
                    finally:
                        del located  # Its traceback refers to this frame.
                if record is not None and (
                    (file.takes is not None and not file.takes(count))
                    or (file.owed is not None and file.owed.leaves_out(record[0]))
                ):
                    # This record is another rank's, or was delivered. Read the same slot again.
                    slots[slot] = (file.number, count + 1, None)
                    if record[1] is None and type(record[0]) is not BadRecord:
                        file.close()
                        files[slot] = slots[slot] = files_window = None
                        event(CLOSED)
                    record = None
                elif record is not None and type(record[0]) is BadRecord:
                    # Read the same slot again: a cursor needs its bookmark after this record.
                    await self._skip_record(skipper, file, count, record[0])
                    slots[slot] = (file.number, count + 1, None)
                    record = None
                elif record is None or record[1] is None:
                    file.close()
                    files[slot] = slots[slot] = files_window = None
                    event(CLOSED if record is None else CLOSES)
                else:
                    slots[slot] = (file.number, count + 1, record[1])
                if record is not None and file.owed is not None:
                    slots[slot] = file.owed.giving(ctx, (*file.identity, count), slots[slot])
                if record is not None:
                    slot = (slot + 1) % self.width
                    skipper.in_a_row = 0
                    files_window = files_window or opener.window(files)
                    position = files_window, slot, tuple(slots)
                    origin = (file.url, record[2][0], *file.identity, count)
                    origin = record_of(origin, count) if file.is_made else origin
                    position = skipper.mark(position) if skipper.log else position
                    if file.wanted is None:
                        yield record[0], position, origin
                    else:  # Drop our reference: thousands of mix inputs can't each keep one.
                        box, record = [record[0]], None
                        yield box.pop(), position, origin
                elif perf_counter() > pacer.deadline:
                    await pacer.pause()
        await skipper.finish(from_start=cursor is None)

    async def _skip_record(
        self, skipper: Skipper, file: "_ActiveFile", count: int, bad: BadRecord
    ) -> None:
        origin = file.origin_of(count)
        only_this = (*origin, 0)  # Without the 0, it would mean that the rest was skipped too.
        if not skipper.skips_again(only_this):
            error = locate(in_file(file.url, bad.reason), self.name, origin, file.value)
            try:
                await skipper.skip_or_raise(error, self.name, only_this)
            finally:
                del error  # Its traceback refers to this frame.


def _unheeded(event: int) -> None:
    pass


async def _until_damaged(records: Records[T]) -> Records[T]:
    """Ends a hidden file where release 0.1.0 would have raised. No saved state lies beyond that."""
    with suppress(FormatError):
        async with aclosing(records):
            async for record in records:
                if type(record[0]) is BadRecord:
                    return
                yield record


def finished_files(cursor: Cursor, numbers: Iterable[int]) -> list[int]:
    """Those of the files that an `Interleave`'s cursor has passed, and that no slot has."""
    opened, _, slots = cursor.cursor if isinstance(cursor, CursorWithSkips) else cursor
    unfinished = {slot[0] for slot in slots if slot}
    return [number for number in numbers if number < opened[1] and number not in unfinished]


class _FileTracker(BufferTracker):
    def gave(self, item: Item[Any]) -> Origin:
        file = item[2][2:-1]
        origin = made_of(item[2], [h for h in self.held.values() if identity(h.origin) == file])
        self.finish(*finished_files(item[1], self.held))
        return origin


@dataclass(frozen=True)
class _ActiveFile:
    number: int
    value: Any
    url: str
    identity: tuple[int, ...]
    before: Point
    after: Point
    records: Queue[Any]
    close: Callable[[], None]
    takes: Takes | None
    wanted: asyncio.Event | None  # In a wide mix: set to wake a reader that waits until needed.
    is_made: bool  # Whether another stage made it of one of its own items.
    start: tuple[int, Bookmark]  # The records that lie before the place where it is opened.
    owed: OwedRecords | None
    nbytes = 0  # For `estimate_size`. Its records are counted in their own queue.

    def origin_of(self, record: int) -> Origin:
        return (self.url, "", *self.identity, record)


class _Opener:
    """Starts reading each file a few files before a slot needs it."""

    def __init__(
        self, stage: Interleave[Any], ctx: Context, scope: Scope, saved: Cursor, slots: Cursor
    ) -> None:
        self._stage = stage
        self._ctx = ctx
        self._scope = scope
        self._inputs = WindowReader(stage, ctx, saved)
        self._slots = slots
        self._reopened: dict[int, Any] = {slot[0]: slot for slot in slots if slot}
        self._latest: Point | None = None  # After the last file taken, if one has been.
        self._last_taken = -1  # The number of the last file that a slot has taken.
        self._short_turns = _SHORT_TURNS if stage.width > 1 else 0
        ahead = ctx.scaled(stage.open_files - stage.width)
        self._files = stage.width + ahead
        share = ctx.stage_memory if ctx.input_budget is None else ctx.stage_memory // 4
        self._max_bytes = min(_BYTES_AHEAD, share) // self._files
        self._opened: Queue[_ActiveFile] = Queue(ahead, sys.maxsize, StageCounters())
        scope.spawn(self._opened.fill_and_end, self._open_each())

    async def reopened(self) -> list[_ActiveFile | None]:
        files = {number: await self.next() for number in sorted(self._reopened)}
        self._latest = None
        return [None if slot is None else files[slot[0]] for slot in self._slots]

    async def next(self) -> _ActiveFile | None:
        await self._opened.wait()
        if (item := self._opened.pop()) is None:
            return None
        self._latest, self._last_taken = item[0].after, item[0].number
        return item[0]

    def window(self, files: list[_ActiveFile | None]) -> Cursor:
        last = self._latest or self._inputs.end
        oldest = min(filter(None, files), key=lambda file: file.number, default=None)
        return window(last if oldest is None else oldest.before, last)

    async def _open_each(self) -> Items[_ActiveFile]:
        async with aclosing(self._inputs.items(self._reopened.__contains__)) as items:
            async for value, (before, after), origin in items:
                stats = self._ctx.stats[self._stage.name]
                records: Queue[Any] = Queue(RECORDS_AHEAD, self._max_bytes, stats)
                wanted = None if self._ctx.input_budget is None else asyncio.Event()
                which = identity(origin)
                reader, takes = self._stage.for_file(self._ctx, which)
                start, owed = opening(self._ctx.used_part_of(origin), self._reopened.get(before[1]))
                close = self._scope.spawn(
                    self._read, reader, value, before[1], start[1], records, wanted
                )
                url = ""
                with suppress(TypeError):  # Reading it will say what is wrong with it.
                    url = redact(as_file(value, None).url)
                records.source = (url, "", *which)
                file = _ActiveFile(
                    before[1],
                    value,
                    url,
                    which,
                    before,
                    after,
                    records,
                    close,
                    takes,
                    wanted,
                    was_made_of_another(which),
                    start,
                    owed,
                )
                yield file, None, origin

    def _gives_way(self, number: int) -> bool:
        if number > self._last_taken:
            return True
        self._short_turns -= 1
        return self._short_turns >= 0

    async def _read(
        self,
        reader: Interleave[Any],
        value: Any,
        number: int,
        bookmark: Bookmark,
        into: Queue[Any],
        wanted: asyncio.Event | None,
    ) -> None:
        """Queues each record, with its bookmark as the cursor and the version as the origin."""
        ctx, pacer, url = self._ctx, self._ctx.pacer, ""
        try:
            file = as_file(value, self._stage.storage)
            url = redact(file.url)
            records_of = reader.open_records
            if wanted is not None:
                await read_within_budget(ctx, records_of, file, bookmark, into, wanted, self._files)
            else:
                async with aclosing(records_of(ctx, file, bookmark)) as records:
                    async for record, after, version in records:
                        if not into.put((record, after, (version,))):
                            await into.wait_for_room()
                        gives_way = not len(into) % _RECORDS_PER_TURN and self._gives_way(number)
                        if gives_way or perf_counter() > pacer.deadline:
                            await pacer.pause()
        except Exception as error:
            if isinstance(error, FormatError):
                error.args = in_file(url, error.args[0]).args
            into.end(error)
        else:
            into.end()
