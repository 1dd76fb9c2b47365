"""Puts a probe on each side of a stage that has a `Tracker`, if it gets a queue's items."""

from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items, T
from asyncpipe.engine.stage import Probe, Stage
from asyncpipe.engine.tracking import Tracker
from asyncpipe.ops.sources.queue_source import queues_in


def tracked(stage: Stage[T]) -> Stage[T]:
    if not queues_in(stage):
        return stage
    stage = stage.on_inputs(tracked)
    return stage if stage.tracker() is None else _After(stage, **_labels(stage))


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
            _Before(part, tracker, number, **_labels(part)) if queues_in(part) else part
            for number, part in enumerate(self.upstream.inputs)
        )
        async for item in ctx.open(self.upstream.with_inputs(inputs), cursor):
            yield item[0], item[1], tracker.gave(item)
        tracker.ended()


def _labels(stage: Stage[Any]) -> dict[str, Any]:
    """A probe takes its upstream's name and numbers, since the next stage may use them."""
    return {"name": stage.name, "number": stage.number, "input": stage.input}
