"""The first items of a pipeline."""

from dataclasses import dataclass, replace
from typing import TypeVar

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items
from asyncpipe.engine.stage import Count, Operator
from asyncpipe.ops.indexed import Index, View

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Take(Operator[T]):
    count: int

    @property
    def signature(self) -> str:
        return f"take({self.count}{', indexed' * self.indexed})"

    def length(self, count: Count) -> int | None:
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
    def rearrange(self, ctx: Context, index: Index[T]) -> Index[T]:
        return replace(index, size=min(index.size, self.count))
