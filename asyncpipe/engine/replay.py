"""Resuming by reading some items again, and checking that they are those of the saved run."""

from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, TypeAlias

from asyncpipe.engine.context import Context
from asyncpipe.engine.cursors import Between, skips_in
from asyncpipe.engine.items import Cursor, Items, Origin, checksum
from asyncpipe.engine.rewind import Rewind
from asyncpipe.engine.skips import at_end
from asyncpipe.engine.stage import UnaryStage
from asyncpipe.engine.used import Used, all_but
from asyncpipe.errors import StateError

# A position between two inputs: the upstream's cursor, then the count and checksum up to there.
Point: TypeAlias = tuple[Cursor, int, int]


def other_samples(stage: str) -> str:
    return (
        f"Stage '{stage}' reread its input to resume, and got other samples than the saved run "
        "did. A file or a filter has changed since, or only one of the runs skipped a sample. "
        'For a changed filter(), pass allow=("filter",) to load_state_dict(). If you have, it lies '
        "where it can't be changed, as above pipe() or within flat_map(), or it comes too soon "
        "after a new world size or a state of an earlier release. Restore it. In the last two "
        "cases, change it some steps later. See docs/steering.md."
    )


@dataclass(slots=True, eq=False)
class Replay:
    """A running count and checksum of items, which must pass through those of the saved run.

    `differs` is the message if they don't. `too_few` is that for an input which ends too soon, and
    is given the saved count and the present one. A checksum of None is not compared.
    """

    saved_count: int
    saved_crc: int | None
    differs: str
    too_few: Callable[[int, int], str] | None = None
    count: int = 0
    crc: int = 0

    def add(self, origin: Origin) -> bool:
        """Count one more item. Returns whether it lies beyond the saved position."""
        return self.advance(checksum(origin, self.crc))

    def advance(self, crc: int) -> bool:
        """`add`, for a caller that has its own kind of checksum."""
        self.count, self.crc = self.count + 1, crc
        if self.count == self.saved_count and self.saved_crc not in (None, crc):
            raise StateError(self.differs)
        return self.count > self.saved_count

    def finish(self) -> None:
        """The items have ended."""
        if self.count < self.saved_count:
            too_few = self.too_few
            raise StateError(too_few(self.saved_count, self.count) if too_few else self.differs)


def window(first: Point, last: Point) -> Cursor:
    """The stretch of its input that a stage must reread: from before the oldest item that it
    holds, to after the latest one that has affected its output."""
    return first, last[1], last[2], Between(first[0], last[0])


def bounds(saved: Cursor) -> tuple[int, int]:
    """The numbers of a saved window's first input, and of the one after its last."""
    return (0, 0) if saved is None else (saved[0][1], saved[1])


class WindowReader:
    """The input of a stage that holds several items at once, and has a `window` in its cursor."""

    def __init__(self, stage: UnaryStage[Any], ctx: Context, saved: Cursor) -> None:
        self._upstream = stage.upstream
        self._ctx = ctx.begin_tracing() if stage.rewinds else ctx
        start, length, crc, skipped = saved or ((None, 0, 0), 0, 0, ())
        self.end: Point = start  # The saved window's end, once `items` has begun to yield.
        self.length: int = length  # How many inputs there had been by then.
        self.held: list[Point] = []  # The point before each of its inputs that is still held.
        self._replay = Replay(length, crc, other_samples(stage.name))
        _, self._replay.count, self._replay.crc = start
        ctx.skip_again.update(skips_in(skipped))

    def at_end(self, last: Point) -> Point:
        """The point after the last input, once the input has ended."""
        return at_end(self._ctx, self._upstream, last[0]), last[1], last[2]

    async def items(self, still_held: Callable[[int], bool] = lambda _: True) -> Items[Any]:
        """The window's inputs that are `still_held`, by number, and then all that follow it.

        In place of its cursor, each has the points before and after it.
        """
        point, replay = self.end, self._replay
        async with aclosing(self._upstream.open(self._ctx, point[0])) as items:
            held = []  # None is yielded until all the window has been checked.
            while point[1] < self.length and (item := await anext(items, None)) is not None:
                replay.add(item[2])
                before, point = point, (item[1], replay.count, replay.crc)
                if still_held(before[1]):
                    held.append((item[0], (before, point), item[2]))
            if point[1] < self.length and self._ctx.drain.asked:
                return
            replay.finish()
            self.end, self.held = point, [points[0] for _, points, _ in held]
            held.reverse()
            while held:
                yield held.pop()
                if self._ctx.pacer.due():
                    await self._ctx.pacer.pause()
            async for value, cursor, origin in items:
                before, point = point, (cursor, point[1] + 1, checksum(origin, point[2]))
                yield value, (before, point), origin


class Unordered:
    """The input of a map that delivers its results as they finish. The cursor is a window up to
    the furthest input delivered, and the undelivered ones in it."""

    def __init__(self, stage: UnaryStage[Any], ctx: Context, cursor: Cursor) -> None:
        saved, gaps = cursor or (None, ())
        self._reader = WindowReader(stage, ctx, saved)
        self._saved_gaps = frozenset(gaps)
        self._furthest: Point | None = None
        # The point before each undelivered input, by number: within the window, and after it.
        self._gaps: dict[int, Point] = {}
        self._beyond: dict[int, Point] = {}

    async def inputs(self) -> Items[Any]:
        async with aclosing(self._reader.items(self._saved_gaps.__contains__)) as items:
            async for item in items:
                before = item[1][0]
                if before[1] >= self._reader.length:
                    self._beyond[before[1]] = before
                elif not self._gaps and self._furthest is None:
                    self._gaps = {held[1]: held for held in self._reader.held}
                yield item

    @staticmethod
    def rewind(back: Rewind, cursor: Cursor, used: Used) -> Cursor:
        """If any outputs are `used`, they must be one for each input, and in order."""
        saved, gaps = cursor or (None, ())
        first, read = bounds(saved)
        return back.window(saved, all_but(gaps, first, read).then(used.moved(first))), ()

    def mark_delivered(self, before: Point, after: Point) -> Cursor:
        """Marks the input between these points as delivered, and gives the cursor after it."""
        furthest = self._furthest or self._reader.end
        for number in range(furthest[1], after[1]):
            self._gaps[number] = self._beyond.pop(number)
        del self._gaps[before[1]]
        self._furthest = last = after if after[1] > furthest[1] else furthest
        return window(next(iter(self._gaps.values()), last), last), tuple(self._gaps)
