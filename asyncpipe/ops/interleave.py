"""What every many-record reader shares: files that take turns, fetching ahead, and the cursor."""

import sys
from abc import abstractmethod
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Item, Items, Origin, identity, locate
from asyncpipe.engine.queue import Queue
from asyncpipe.engine.skips import Log, Marked, OnError, Skipper
from asyncpipe.engine.stage import Operator
from asyncpipe.engine.stats import StageStats
from asyncpipe.engine.tasks import Scope
from asyncpipe.errors import StateError
from asyncpipe.storage.file import File, Storage, as_file
from asyncpipe.storage.urls import redact

T = TypeVar("T")

# Where a reader takes up a file again: None at its start, and after its last record.
Place: TypeAlias = Any

_FILES_AHEAD = 4
_RECORDS_AHEAD = 1024
_BYTES_AHEAD = 32 << 20  # For all open files together.


@dataclass(frozen=True, eq=False)
class Interleave(Operator[T]):
    """`width` slots give a record each in turn. A slot whose file has ended takes the next file.

    The cursor holds the position before the oldest open file, that file's number, how many files
    have been taken, whose turn it is, and each slot's `(file number, records given, place)`.
    """

    width: int
    storage: Storage | None
    on_error: OnError

    @abstractmethod
    def records(
        self, ctx: Context, file: File, place: Place
    ) -> AsyncGenerator[tuple[T, Place], None]:
        """The records from `place` on, each with the place after it."""

    @property
    def looks_ahead(self) -> bool:
        return True

    @property
    def replays(self) -> bool:
        return True

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        before, oldest, taken, turn, saved = cursor or (None, 0, 0, 0, (None,) * self.width)
        stats = ctx.stats[self.name]
        log: Log = []
        skipper = Skipper(ctx, self.name, self.on_error, log)
        with ctx.background() as scope:
            opener = _Opener(self, ctx, scope, before, oldest, taken)
            scope.spawn(opener.run, {slot[0]: slot for slot in saved if slot is not None})
            files = await opener.reopened(saved)
            slots: list[Any] = list(saved)
            start = opener.start(files)
            idle = 0
            while idle < self.width:
                slot = turn
                file = files[slot]
                if file is None:
                    if (file := await opener.next()) is None:
                        idle, turn = idle + 1, (turn + 1) % self.width
                        continue
                    files[slot], slots[slot] = file, (file.number, 0, None)
                    start = opener.start(files)
                idle = 0
                count = slots[slot][1]
                origin = (*file.origin, count)
                if not file.records.ready():
                    await file.records.wait()
                item = None
                try:
                    if ctx.skip_again and _rest_of(origin) in ctx.skip_again:
                        skipper.record(_rest_of(origin))
                    else:
                        item = file.records.pop()
                except Exception as error:
                    located = locate(error, self.name, origin if count else file.origin, file.value)
                    if isinstance(located, StateError):
                        raise located from None
                    await skipper.skip_or_raise(located, _rest_of(origin))
                if item is None or item[1] is None:
                    file.close()
                    files[slot] = slots[slot] = None
                    start = opener.start(files)
                else:
                    slots[slot] = (file.number, count + 1, item[1])
                if item is not None:
                    turn = (turn + 1) % self.width
                    skipper.in_a_row = 0
                    stats.items += 1
                    position = (*start, turn, tuple(slots))
                    yield item[0], Marked(position, log, len(log)) if log else position, origin
                if ctx.pacer.due():
                    await ctx.pacer.pause()


def _rest_of(origin: Origin) -> tuple[int, ...]:
    """Names a record and those after it, apart from the record alone, which a map might skip."""
    return (*identity(origin), -1, -1)


@dataclass(frozen=True)
class _Open:
    number: int
    value: Any
    before: Cursor
    origin: Origin
    records: Queue[Any]
    close: Callable[[], None]
    nbytes = 0  # Its records are weighed in their own queue.


class _Opener:
    """Starts fetching files a few ahead of their turn."""

    def __init__(
        self,
        stage: Interleave[Any],
        ctx: Context,
        scope: Scope,
        position: Cursor,
        oldest: int,
        taken: int,
    ) -> None:
        self._stage = stage
        self._ctx = ctx
        self._scope = scope
        self._position = position  # After the last file that was taken.
        self._oldest = oldest
        self._taken = taken
        # Enough for every slot at once, or the first files would be fetched one after another.
        self._ahead = max(stage.width, _FILES_AHEAD)
        self._max_bytes = min(_BYTES_AHEAD, ctx.share) // (stage.width + self._ahead)
        self._opened: Queue[_Open | None] = Queue(self._ahead, sys.maxsize, StageStats())

    def start(self, files: list[_Open | None]) -> tuple[Cursor, int, int]:
        """The cursor's part that changes only when a file is taken or ends."""
        oldest = min(filter(None, files), key=lambda file: file.number, default=None)
        if oldest is None:
            return self._position, self._taken, self._taken
        return oldest.before, oldest.number, self._taken

    async def reopened(self, slots: tuple[Any, ...]) -> list[_Open | None]:
        files = {}
        for number in range(self._oldest, self._taken):
            if (item := await self._pop()) is None:
                raise StateError(f"Stage '{self._stage.name}' has fewer files than when saved.")
            files[number] = item[0]
        return [None if slot is None else files[slot[0]] for slot in slots]

    async def next(self) -> _Open | None:
        if (item := await self._pop()) is None:
            return None
        self._taken += 1
        return item[0]

    async def _pop(self) -> Item[_Open | None] | None:
        await self._opened.wait()
        if (item := self._opened.pop()) is not None:
            self._position = item[1]
        return item

    async def run(self, unfinished: dict[int, Any]) -> None:
        await self._opened.fill_and_end(self._open_each(unfinished))

    async def _open_each(self, unfinished: dict[int, Any]) -> Items[_Open | None]:
        number, before, first_new = self._oldest, self._position, self._taken
        async with self._ctx.open(self._stage.upstream, before) as items:
            async for value, after, origin in items:
                file = None
                if number >= first_new or number in unfinished:
                    place = unfinished[number][2] if number < first_new else None
                    file = self._open(number, value, before, origin, place)
                yield file, after, origin
                number, before = number + 1, after

    def _open(self, number: int, value: Any, before: Cursor, origin: Origin, place: Place) -> _Open:
        stage, ctx = self._stage, self._ctx
        records: Queue[Any] = Queue(_RECORDS_AHEAD, self._max_bytes, ctx.stats[stage.name])
        try:
            file = as_file(value, stage.storage)
        except TypeError as error:
            records.end(error)
            return _Open(number, value, before, origin, records, lambda: None)

        async def read() -> Items[Any]:
            async with aclosing(stage.records(ctx, file, place)) as pairs:
                async for record, after in pairs:
                    yield record, after, origin
                    if ctx.pacer.due():
                        await ctx.pacer.pause()

        close = self._scope.spawn(records.fill_and_end, read())
        labelled = (redact(file.url), *identity(origin))
        return _Open(number, value, before, labelled, records, close)
