"""Running a plan as another rank ran it, and for only some of its batches."""

from collections.abc import Callable, Iterator
from itertools import islice, takewhile
from typing import Any

import numpy as np

from asyncpipe.engine.context import Context
from asyncpipe.engine.dealing import RankInfo
from asyncpipe.engine.items import Cursor, Items, T
from asyncpipe.engine.stage import Stage, UnaryStage
from asyncpipe.engine.traits import Flow, Traits
from asyncpipe.ops.batch.batching import Batch
from asyncpipe.ops.indexed import BLOCK, Block, Indexed, Picks, size_of


def as_rank(stage: Stage[Any], rank_info: RankInfo, among: int = 1) -> Stage[Any]:
    """The plan as that rank ran it, made repeatable. `among` such copies will be open at once."""
    return stage.on_inputs(lambda part: as_rank(part, rank_info, among)).for_rank(rank_info, among)


def only_batches(
    stage: Stage[Any], at: int, wanted: Callable[[], Iterator[int]], unit: int = 1
) -> Stage[Any]:
    """The plan for only the `wanted` batches, to be opened at the cursor after batch `at`.

    The other batches' samples are dropped above `batch` and the maps, so they are never decoded.
    `unit` is how many of this stage's items make one batch.
    """
    if isinstance(stage, Batch):
        return stage.on_inputs(lambda part: only_batches(part, at, wanted, unit * stage.size))
    if stage.traits.one_to_one:
        return stage.on_inputs(lambda part: only_batches(part, at, wanted, unit))

    def numbers() -> Iterator[int]:
        for batch in wanted():
            yield from range((batch - at) * unit, (batch - at + 1) * unit)

    return (_KeepNumberedIndexed if isinstance(stage, Indexed) else _KeepNumbered)(stage, numbers)


class _KeepNumbered(UnaryStage[T]):
    numbers: Callable[[], Iterator[int]]  # The items to keep, counted from the cursor. Endless.
    traits = Traits(Flow.SLICE, keeps_values=True)

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        numbers = self.numbers()
        number, due = 0, next(numbers)
        async for item in ctx.input(cursor):
            if number == due:
                due = next(numbers)
                yield item
            number += 1


class _KeepNumberedIndexed(_KeepNumbered[T]):
    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        size = await size_of(self.upstream, ctx)

        def positions() -> Iterator[int]:
            return takewhile(size.__gt__, ((cursor or 0) + n for n in self.numbers()))

        def blocks() -> Iterator[Block]:
            rest = positions()
            while len(block := np.fromiter(islice(rest, BLOCK), np.uint64)):
                yield Block(block)

        given = positions()
        async for value, _, origin in ctx.input(Picks(blocks)):
            yield value, next(given) + 1, origin
