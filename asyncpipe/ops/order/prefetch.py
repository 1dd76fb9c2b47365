"""The stage that is a queue: `prefetch`, and the one that the consumer reads."""

from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import TypeVar

from asyncpipe.engine.concurrency.queue import Queue
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items
from asyncpipe.engine.stage import UnaryStage
from asyncpipe.engine.stats import StageStats

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Prefetch(UnaryStage[T]):
    max_items: int
    max_bytes: int | None
    keeps_values = True

    @property
    def signature(self) -> None:
        return None

    @property
    def one_to_one(self) -> bool:
        return True

    @property
    def looks_ahead(self) -> bool:
        return True

    def queue(self, share: int, stats: StageStats) -> Queue[T]:
        return Queue(self.max_items, min(share, self.max_bytes or share), stats)

    async def counted(self, ctx: Context, cursor: Cursor) -> Items[T]:
        """What goes into the queue."""
        stats = ctx.stats[self.name]
        async with ctx.open(self.upstream, cursor) as items:
            async for item in items:
                stats.items += 1
                yield item

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        own = replace(self, max_items=ctx.scaled(self.max_items))
        queue = own.queue(ctx.share, ctx.stats[self.name])
        with ctx.background() as scope:
            scope.spawn(queue.fill_and_end, self.counted(ctx, cursor))
            async with aclosing(queue.items()) as items:
                async for item in items:
                    yield item
