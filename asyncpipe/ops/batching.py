"""Items to lists of items."""

from dataclasses import dataclass
from typing import TypeVar

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items
from asyncpipe.engine.stage import Count, Operator

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Batch(Operator[list[T]]):
    size: int
    drop_last: bool

    @property
    def signature(self) -> str:
        return f"batch({self.size}{', drop_last=True' * self.drop_last})"

    def length(self, count: Count) -> int | None:
        length = self.upstream.length(count)
        if length is None:
            return None
        return length // self.size if self.drop_last else -(-length // self.size)

    async def run(self, ctx: Context, cursor: Cursor) -> Items[list[T]]:
        stats = ctx.stats[self.name]
        values, origins = [], []
        async with ctx.open(self.upstream, cursor) as items:
            async for value, position, origin in items:
                values.append(value)
                origins.append(origin)
                if len(values) == self.size:
                    stats.items += 1
                    yield values, position, tuple(origins)
                    values, origins = [], []
        if self.drop_last:
            stats.skipped += len(values)
        elif values:
            stats.items += 1
            yield values, position, tuple(origins)
