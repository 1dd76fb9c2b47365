"""The cursor of a map that delivers its results as they finish."""

from contextlib import aclosing
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items
from asyncpipe.engine.replay import Point, WindowReader, window
from asyncpipe.engine.stage import UnaryStage


class Unordered:
    """The cursor is a window up to the furthest input delivered, and the undelivered ones in it."""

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

    def mark_delivered(self, before: Point, after: Point) -> Cursor:
        """Marks the input between these points as delivered, and gives the cursor after it."""
        furthest = self._furthest or self._reader.end
        for number in range(furthest[1], after[1]):
            self._gaps[number] = self._beyond.pop(number)
        del self._gaps[before[1]]
        self._furthest = last = after if after[1] > furthest[1] else furthest
        return window(next(iter(self._gaps.values()), last), last), tuple(self._gaps)
