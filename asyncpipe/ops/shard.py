"""The place at which data is divided among ranks."""

from dataclasses import dataclass
from typing import TypeVar

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items
from asyncpipe.engine.stage import Operator

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Shard(Operator[T]):
    """A loader is rank 0 of 1, whose share is everything."""

    problem: str | None = None  # Why the planner could find no place for it.

    @property
    def signature(self) -> None:
        return None

    @property
    def one_to_one(self) -> bool:
        return True

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        async with ctx.open(self.upstream, cursor) as items:
            async for item in items:
                ctx.stats[self.name].items += 1
                yield item
