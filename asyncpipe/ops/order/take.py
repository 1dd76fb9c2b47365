"""Items by their position."""

from dataclasses import dataclass, replace
from typing import TypeVar

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items
from asyncpipe.engine.stage import LengthQuery, UnaryStage
from asyncpipe.ops.indexed import Index, View

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Take(UnaryStage[T]):
    count: int
    keeps_values = True

    @property
    def signature(self) -> str:
        return f"take({self.count}{', indexed' * self.indexed})"

    def length(self, count: LengthQuery) -> int | None:
        length = self.upstream.length(count)
        return None if length is None else min(length, self.count)

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        taken, position = cursor or (0, None)
        if taken == self.count:
            return
        async with ctx.open(self.upstream, position) as items:
            async for value, position, origin in items:
                taken += 1
                ctx.stats[self.name].items += 1
                yield value, (taken, position), origin
                if taken == self.count:
                    return


@dataclass(frozen=True, eq=False)
class TakeIndexed(View[T], Take[T]):
    async def rearrange(self, ctx: Context, index: Index[T]) -> Index[T]:
        return replace(index, size=min(index.size, self.count))


@dataclass(frozen=True, eq=False)
class Skip(UnaryStage[T]):
    count: int
    keeps_values = True

    @property
    def signature(self) -> str:
        return f"skip({self.count}{', indexed' * self.indexed})"

    def length(self, count: LengthQuery) -> int | None:
        length = self.upstream.length(count)
        return None if length is None else max(0, length - self.count)

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        to_drop = self.count if cursor is None else 0
        async with ctx.open(self.upstream, cursor) as items:
            async for item in items:
                if to_drop:
                    to_drop -= 1
                else:
                    ctx.stats[self.name].items += 1
                    yield item


@dataclass(frozen=True, eq=False)
class SkipIndexed(View[T], Skip[T]):
    async def rearrange(self, ctx: Context, index: Index[T]) -> Index[T]:
        return index.through(max(0, index.size - self.count), lambda at: at + self.count)


@dataclass(frozen=True, eq=False)
class Pick(View[T]):
    """The one item at `position`, which may count from the end, or else none."""

    position: int

    @property
    def signature(self) -> None:
        return None

    async def rearrange(self, ctx: Context, index: Index[T]) -> Index[T]:
        size = int(-index.size <= self.position < index.size)
        return index.through(size, lambda at: at + self.position % index.size)
