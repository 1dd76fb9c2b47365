"""Items to lists of items."""

import asyncio
from contextlib import suppress
from dataclasses import field

from asyncpipe.engine.bands import EVERY_SAMPLE, Band
from asyncpipe.engine.concurrency.queue import Queue
from asyncpipe.engine.context import Context
from asyncpipe.engine.dealing import RankInfo
from asyncpipe.engine.items import Cursor, Items, T
from asyncpipe.engine.stage import LengthQuery, Stage, UnaryStage
from asyncpipe.engine.traits import Flow, Order, Traits


class Batch(UnaryStage[list[T]]):
    size: int
    drop_last: bool
    traits = Traits(Flow.BATCH)

    @property
    def signature(self) -> str:
        return f"batch({self.size}{', drop_last=True' * self.drop_last})"

    def length(self, query: LengthQuery) -> int | None:
        length = self.upstream.length(query)
        if length is None:
            return None
        return length // self.size if self.drop_last else -(-length // self.size)

    def inputs_for(self, outputs: int) -> int:
        return outputs * self.size

    async def run(self, ctx: Context, cursor: Cursor) -> Items[list[T]]:
        values, origins = [], []
        async for value, position, origin in ctx.input(cursor):
            values.append(value)
            origins.append(origin)
            if len(values) == self.size:
                yield values, position, tuple(origins)
                values, origins = [], []
        if self.drop_last:
            ctx.stats[self.name].skipped += len(values)
        elif values:
            yield values, position, tuple(origins)


class TimedBatch(UnaryStage[list[T]]):
    size: int
    max_wait: float
    traits = Traits(Flow.BATCH, Order.TIMED, looks_ahead=True)

    @property
    def signature(self) -> str:
        return f"batch({self.size}, max_wait)"

    def inputs_for(self, outputs: int) -> int:
        return outputs * self.size

    def for_rank(self, rank_info: RankInfo, among: int) -> Stage[list[T]]:
        return Batch(self.upstream, self.size, False, name=self.name, number=self.number)

    async def run(self, ctx: Context, cursor: Cursor) -> Items[list[T]]:
        # Another task reads the input, since a timeout here would cancel its generator for good.
        queue: Queue[T] = Queue(self.size, ctx.stage_memory, ctx.stats[self.name])
        with ctx.background() as scope:
            scope.spawn(queue.fill_and_end, self.upstream.open(ctx, cursor))
            await queue.wait()
            while (first := queue.pop()) is not None:
                batch = [first]
                with suppress(TimeoutError):
                    async with asyncio.timeout(self.max_wait):
                        while len(batch) < self.size and (queue or not queue.ended):
                            await queue.wait()
                            batch += [item] if queue and (item := queue.pop()) else []
                values, positions, origins = zip(*batch, strict=True)
                yield list(values), positions[-1], origins
                await queue.wait()


class Banded(UnaryStage[T]):
    """`bucket` and `pack`, which must drop the samples of other ranks' bands themselves.

    They resume by rereading their input, so a filter above them would change what they reread.
    """

    # Set only after a change of world size. See distributed/banding.py.
    band: Band = field(default=EVERY_SAMPLE, compare=False, kw_only=True)
