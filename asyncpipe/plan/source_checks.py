"""What a pass checks of the user's own lists and iterables, before it reads any of them."""

from dataclasses import replace
from typing import Any, TypeVar

from asyncpipe.engine.context import Context
from asyncpipe.engine.stage import Stage
from asyncpipe.ops.indexed import SequenceSource
from asyncpipe.ops.order.split import SplitByHash
from asyncpipe.ops.order.take import Skip
from asyncpipe.ops.sources.iterables import IterableSource
from asyncpipe.ops.transform.mapping import Map

T = TypeVar("T")


async def check_sources(last: Stage[Any], dealt: bool, ctx: Context) -> None:
    """All at once, since ranks compare them early, and a cache may never open its source."""
    shared = any(isinstance(each, Map) and each.executor != "process" for each in last.chain())
    for stage in last.chain():
        if isinstance(stage, SequenceSource) and stage.check is not None:
            await stage.check.run(ctx, stage.input, shared)
        elif isinstance(stage, IterableSource):
            stage.prepare(ctx, dealt)


def with_sources_told(stage: Stage[T]) -> Stage[T]:
    """If this stage sets samples apart by their position, the iterables above it have to know."""

    def told(above: Stage[Any]) -> Stage[Any]:
        if isinstance(above, IterableSource):
            return replace(above, by_position=stage.name)
        return above.on_inputs(told) if _has_an_iterable(above) else above

    by_position = isinstance(stage, Skip) or (isinstance(stage, SplitByHash) and stage.key is None)
    return told(stage) if by_position else stage


def _has_an_iterable(last: Stage[Any]) -> bool:
    return any(isinstance(stage, IterableSource) for stage in last.chain())
