"""Inputs one after another."""

from collections.abc import Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items
from asyncpipe.engine.stage import Count
from asyncpipe.ops.combine import Combine
from asyncpipe.ops.indexed import Block, Index, Indexed, Picks, size_of

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Concat(Combine[T]):
    keeps_values = True

    @property
    def signature(self) -> str:
        return f"concat({len(self.parts)}{', indexed' * self.indexed})"

    def length(self, count: Count) -> int | None:
        return None if (lengths := self.lengths(count)) is None else sum(lengths)

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        await self.survey(ctx)
        first, start = cursor or (0, None)
        for number in range(first, len(self.parts)):
            async with ctx.open(self.parts[number], start if number == first else None) as items:
                async for value, position, origin in items:
                    ctx.stats[self.name].items += 1
                    yield value, (number, position), origin
            if ctx.drain.asked:
                return


@dataclass(frozen=True, eq=False)
class ConcatIndexed(Indexed[T], Concat[T]):
    async def index(self, ctx: Context) -> Index[T]:
        ends = np.cumsum([await size_of(part, ctx) for part in self.parts], dtype=np.uint64)

        def owners(block: Block) -> Any:
            return np.searchsorted(ends, block.positions, side="right")

        def share_of(number: int, picks: Picks) -> Iterator[Block]:
            for block in picks.blocks():
                own = block.where(owners(block) == number)
                yield own._replace(positions=own.positions - ends[number - 1]) if number else own

        async def items(picks: Picks) -> Items[T]:
            opened: dict[int, Items[T]] = {}
            async with AsyncExitStack() as stack:
                for block in picks.blocks():
                    for number in owners(block).tolist():
                        if number not in opened:
                            own = Picks(partial(share_of, number, picks))
                            part = ctx.open(self.parts[number], own)
                            opened[number] = await stack.enter_async_context(part)
                        if (item := await anext(opened[number], None)) is None:
                            return  # It is being drained.
                        yield item
                    if ctx.pacer.due():
                        await ctx.pacer.pause()

        return Index(int(ends[-1]), items=items)
