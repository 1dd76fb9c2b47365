"""The same pipeline, lap after lap."""

from dataclasses import dataclass
from itertools import count as count_from
from typing import TypeVar

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items, locate
from asyncpipe.engine.stage import LengthQuery, UnaryStage

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Repeat(UnaryStage[T]):
    times: int | None
    keeps_values = True

    @property
    def signature(self) -> str:
        return f"repeat({self.times})"

    @property
    def endless(self) -> bool:
        return self.times is None

    def length(self, count: LengthQuery) -> int | None:
        length = None if self.times is None else self.upstream.length(count)
        return None if length is None or self.times is None else length * self.times

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        first, start = cursor or (0, None)
        for lap in count_from(first) if self.times is None else range(first, self.times):
            empty = start is None
            async with ctx.for_lap(self.number, lap).open(self.upstream, start) as items:
                async for value, position, origin in items:
                    empty = False
                    ctx.stats[self.name].items += 1
                    yield value, (lap, position), origin
            if ctx.drain.asked:
                return
            if empty and self.times is None:
                why = "its input has no items, so it would go round for ever"
                if ctx.rank_info.world_size > 1 and self.divided:
                    why += f". That is the share of {ctx.rank_info}: put shard() after repeat()"
                error = ValueError(why)
                raise locate(error, self.name, None, None)
            start = None
            await ctx.pacer.pause()
