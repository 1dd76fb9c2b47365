"""Puts a probe on each side of a stage that has a `Tracker`, if it gets a queue's items."""

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items, T
from asyncpipe.engine.stage import Probe, Stage
from asyncpipe.engine.tracking import Tracker
from asyncpipe.ops.sources.queue_source import queues_in


def tracked(stage: Stage[T]) -> Stage[T]:
    if not queues_in(stage):
        return stage
    stage = stage.on_inputs(tracked)
    # A probe takes its upstream's name, since the next stage may use it.
    return stage if stage.tracker() is None else _After.below(stage, name=stage.name)


class _Before(Probe[T]):
    told: Tracker
    part: int

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        async for item in ctx.input(cursor):
            self.told.took(self.part, item)
            yield item
            self.told.asks_again(self.part)


class _After(Probe[T]):
    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        tracker = self.upstream.tracker()
        assert tracker is not None
        inputs = tuple(
            _Before.below(part, tracker, number, name=part.name) if queues_in(part) else part
            for number, part in enumerate(self.upstream.inputs)
        )
        async for item in ctx.open(self.upstream.with_inputs(inputs), cursor):
            yield item[0], item[1], tracker.gave(item)
        tracker.ended()
