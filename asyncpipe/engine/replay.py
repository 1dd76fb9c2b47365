"""Resuming a stage that holds several inputs at once, by rereading them.

Such a stage saves a window of its input: from before the oldest item that it holds to after the
latest that has shaped its output. A reread that differs from the saved one is refused.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items, checksum
from asyncpipe.engine.skips import SkippedBetween
from asyncpipe.engine.stage import UnaryStage
from asyncpipe.errors import StateError

# A place between two inputs: the upstream's cursor, the next one's number, and a running checksum.
Point: TypeAlias = tuple[Cursor, int, int]


def window(first: Point, last: Point) -> Cursor:
    return first, last[1], last[2], SkippedBetween(first[0], last[0])


def other_samples(stage: str) -> StateError:
    return StateError(
        f"Stage '{stage}' reread its input to resume, and got other samples than the saved run "
        "did. A file or a filter has changed since, or only one of the runs skipped a sample."
    )


class Replay:
    def __init__(self, stage: UnaryStage[Any], ctx: Context, saved: Cursor) -> None:
        self._stage = stage
        self._ctx = ctx
        start, length, expected, skipped = saved or ((None, 0, 0), 0, 0, ())
        self.end: Point = start  # The saved window's end, once `items` has begun to yield.
        self.length: int = length  # How many inputs there had been by then.
        self.held: list[Point] = []  # The point before each of its inputs that is still held.
        self._expected: int = expected
        ctx.skip_again.update(skipped)

    async def items(self, still_held: Callable[[int], bool]) -> Items[Any]:
        """The window's inputs that are `still_held`, by number, and then all that follow it.

        Each has the points before and after it in place of its cursor.
        """
        point = self.end
        async with self._ctx.open(self._stage.upstream, point[0]) as items:
            held = []
            while point[1] < self.length and (item := await anext(items, None)) is not None:
                before, point = point, (item[1], point[1] + 1, checksum(item[2], point[2]))
                if still_held(before[1]):
                    held.append((item[0], (before, point), item[2]))
            if point[1] < self.length and self._ctx.drain.asked:
                return
            if point[1:] != (self.length, self._expected):
                raise other_samples(self._stage.name)
            self.end, self.held = point, [points[0] for _, points, _ in held]
            held.reverse()
            while held:
                yield held.pop()
                if self._ctx.pacer.due():
                    await self._ctx.pacer.pause()
            async for value, cursor, origin in items:
                before, point = point, (cursor, point[1] + 1, checksum(origin, point[2]))
                yield value, (before, point), origin
