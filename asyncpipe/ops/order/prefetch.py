"""The stage that is a queue: `prefetch`, and the one that the consumer reads."""

from dataclasses import field, replace

from asyncpipe.engine.concurrency.queue import Queue
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items, T
from asyncpipe.engine.stage import OUTPUT, Probe, Stage, UnaryStage
from asyncpipe.engine.stats import StageCounters
from asyncpipe.engine.traits import Flow, Traits


class Prefetch(UnaryStage[T]):
    max_items: int
    max_bytes: int | None
    # Whether its items come several at a time, as from a host or a gather.
    in_bursts: bool = field(default=False, compare=False)
    traits = Traits(Flow.ONE_TO_ONE, keeps_values=True, looks_ahead=True)
    signature = None

    def for_debugging(self) -> Stage[T]:
        return self.upstream

    def queue(self, share: int, stats: StageCounters) -> Queue[T]:
        room = min(share, self.max_bytes or share)
        stretches = self.in_bursts and self.name == OUTPUT  # A length that the user set is kept.
        return Queue(self.max_items, room, stats, lazy=self.in_bursts, stretches=stretches)

    def counted(self, ctx: Context, cursor: Cursor) -> Items[T]:
        """What goes into the queue. The stage's items are counted there, as they are made."""
        return ctx.supervise(_Input(self.upstream), cursor, ctx.stats[self.name])

    def supervised(self, ctx: Context, cursor: Cursor) -> Items[T]:
        return ctx.supervise(self, cursor, StageCounters())  # Or its items would be counted twice.

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        own = replace(self, max_items=ctx.scaled(self.max_items))
        queue = own.queue(ctx.stage_memory, ctx.stats[self.name])
        with ctx.background() as scope:
            scope.spawn(queue.fill_and_end, self.counted(ctx, cursor))
            async for item in ctx.closing(queue.items()):
                yield item


class _Input(Probe[T]):
    def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        return self.upstream.open(ctx, cursor)
