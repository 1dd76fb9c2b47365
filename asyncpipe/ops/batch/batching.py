"""Items to lists of items."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from asyncpipe.engine.concurrency.queue import Queue
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items
from asyncpipe.engine.stage import LengthQuery, UnaryStage

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Batch(UnaryStage[list[T]]):
    size: int
    drop_last: bool
    batches = regroups = True

    @property
    def signature(self) -> str:
        return f"batch({self.size}{', drop_last=True' * self.drop_last})"

    def length(self, count: LengthQuery) -> int | None:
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


@dataclass(frozen=True, eq=False)
class TimedBatch(UnaryStage[list[T]]):
    size: int
    max_wait: float
    batches = regroups = varies = True

    @property
    def signature(self) -> str:
        return f"batch({self.size}, max_wait)"

    @property
    def timed(self) -> bool:
        return True

    @property
    def looks_ahead(self) -> bool:
        return True

    async def run(self, ctx: Context, cursor: Cursor) -> Items[list[T]]:
        stats = ctx.stats[self.name]
        # The input is read in a task of its own, since a wait that timed out would end it.
        queue: Queue[T] = Queue(self.size, ctx.share, stats)
        with ctx.background() as scope:
            scope.spawn(queue.fill_and_end, self.upstream.run(ctx, cursor))
            await queue.wait()
            while (first := queue.pop()) is not None:
                batch = [first]
                with suppress(TimeoutError):
                    async with asyncio.timeout(self.max_wait):
                        while len(batch) < self.size and (queue or not queue.ended):
                            await queue.wait()
                            batch += [item] if queue and (item := queue.pop()) else []
                values, positions, origins = zip(*batch, strict=True)
                stats.items += 1
                yield list(values), positions[-1], origins
                await queue.wait()
