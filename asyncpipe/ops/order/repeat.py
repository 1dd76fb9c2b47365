"""The same pipeline, lap after lap."""

from itertools import count as count_from
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.cursors import bare
from asyncpipe.engine.items import Cursor, Items, T, locate
from asyncpipe.engine.rewind import Rewind, rewound_in_turn
from asyncpipe.engine.stage import LengthQuery, Stage, UnaryStage
from asyncpipe.engine.traits import Flow, Traits
from asyncpipe.engine.used import Used


class Repeat(UnaryStage[T]):
    times: int | None
    traits = Traits(Flow.REORDER, keeps_values=True)

    @property
    def signature(self) -> str:
        return f"repeat({self.times})"

    def endless_stage(self, read_whole: bool) -> Stage[Any] | None:
        return self if self.times is None else self.upstream.endless_stage(read_whole)

    def length(self, query: LengthQuery) -> int | None:
        length = None if self.times is None else self.upstream.length(query)
        return None if length is None or self.times is None else length * self.times

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        first, start, *later = cursor or (0, None)
        for lap in count_from(first) if self.times is None else range(first, self.times):
            empty, position = start is None, None
            items = ctx.for_lap(self.number, lap).open(self.upstream, start)
            async for value, position, origin in items:
                empty = False
                yield value, (lap, position, *later) if later else (lap, position), origin
            if ctx.drain.asked:
                return
            if empty and self.times is None:
                why = "its input has no items, so it would go round for ever"
                if ctx.rank_info.world_size > 1 and self.divided:
                    why += f". That is the share of {ctx.rank_info}: put shard() after repeat()"
                raise locate(ValueError(why), self.name)
            if ctx.journal is not None:
                ctx.journal.event(0, position)
            start = later.pop(0) if later else None
            await ctx.pacer.pause()  # Empty laps would otherwise never let the event loop run.

    def rewind(self, back: Rewind, cursor: Cursor, used: Used) -> Cursor:
        return rewound_in_turn(
            back, cursor, used, lambda start, share, lap: back.input(start, share, lap=lap)
        )


def laps_before(stage: Stage[Any], cursor: Cursor, world_size: int) -> int:
    """How many the nearest `repeat`, from this stage up, has finished at this cursor."""
    while (cursor := bare(cursor)) is not None and len(stage.inputs) == 1:
        if isinstance(stage, Repeat):
            return int(cursor[0])
        cursor = cursor if stage.passes_cursor(world_size) else stage.input_cursor(cursor)
        (stage,) = stage.inputs
    return 0
