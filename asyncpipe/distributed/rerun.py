"""Running a plan as another rank ran it, and for only some of its batches."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from typing import Any, TypeVar

import numpy as np

from asyncpipe.engine.context import Context
from asyncpipe.engine.dealing import RankInfo
from asyncpipe.engine.items import Cursor, Items
from asyncpipe.engine.stage import Stage, UnaryStage
from asyncpipe.errors import StateError
from asyncpipe.ops.batch.batching import Batch, TimedBatch
from asyncpipe.ops.indexed import BLOCK, Block, Indexed, Picks, size_of
from asyncpipe.ops.order.sample import Sampled
from asyncpipe.ops.sources.iterables import IterableSource
from asyncpipe.ops.transform.mapping import Map

T = TypeVar("T")


def as_rank(stage: Stage[Any], rank_info: RankInfo, among: int = 1) -> Stage[Any]:
    """A plan that gives the same batches on every rank that runs it, `among` so many at once."""
    stage = stage.on_inputs(lambda part: as_rank(part, rank_info, among))
    if isinstance(stage, Map) and stage.timed:
        return replace(stage, keeps_order=True)
    if isinstance(stage, TimedBatch):
        return Batch(stage.upstream, stage.size, False, name=stage.name, number=stage.number)
    if isinstance(stage, Sampled) and stage.divides:
        return stage.for_rank(rank_info)
    if among > 1 and isinstance(stage, IterableSource) and stage.is_an_object:
        try:  # It may keep its position on itself.
            source = copy.deepcopy(stage.source)
        except Exception as error:
            raise StateError(
                f"On another world size '{stage.name}' is read at several positions, but it can't "
                f"be copied ({error}). Give ap.source() a function that makes it."
            ) from error
        return replace(stage, source=source, history=copy.copy(stage.history))
    return stage


def sifted(
    stage: Stage[Any], at: int, wanted: Callable[[], Iterator[int]], unit: int = 1
) -> Stage[Any]:
    """For the `wanted` batches alone, opened after `at`. The rest are dropped before decoding."""
    if isinstance(stage, Batch):
        return stage.on_inputs(lambda part: sifted(part, at, wanted, unit * stage.size))
    if isinstance(stage, UnaryStage) and stage.one_to_one:
        return stage.on_inputs(lambda part: sifted(part, at, wanted, unit))

    def numbers() -> Iterator[int]:
        for batch in wanted():
            yield from range((batch - at) * unit, (batch - at + 1) * unit)

    return (_SiftIndexed if isinstance(stage, Indexed) else _Sift)(stage, numbers)


@dataclass(frozen=True, eq=False)
class _Sift(UnaryStage[T]):
    numbers: Callable[[], Iterator[int]]  # Counted from the cursor, rising, and without end.

    @property
    def signature(self) -> None:
        return None

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        numbers = self.numbers()
        number, due = 0, next(numbers)
        async with ctx.open(self.upstream, cursor) as items:
            async for item in items:
                if number == due:
                    due = next(numbers)
                    yield item
                number += 1


@dataclass(frozen=True, eq=False)
class _SiftIndexed(_Sift[T]):
    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        size = await size_of(self.upstream, ctx)

        def positions() -> Iterator[int]:
            return takewhile(size.__gt__, ((cursor or 0) + n for n in self.numbers()))

        def blocks() -> Iterator[Block]:
            rest = positions()
            while len(block := np.fromiter(islice(rest, BLOCK), np.uint64)):
                yield Block(block)

        given = positions()
        async with ctx.open(self.upstream, Picks(blocks)) as items:
            async for value, _, origin in items:
                yield value, next(given) + 1, origin
