"""A user's own async generator as a stage. It resumes by running again from its start."""

from collections.abc import AsyncGenerator, Callable
from dataclasses import replace
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items, PackedOrigin, T
from asyncpipe.engine.lineage import UnknownLineage
from asyncpipe.engine.replay import Replay, other_samples
from asyncpipe.engine.stage import UnaryStage
from asyncpipe.engine.traits import CAUTIOUS, Flow
from asyncpipe.ops.transform.user_generator import UserGenerator

_NO_GENERATOR = "pipe() takes an async generator: `async def fn(items):` with `yield`"


class Pipe(UnaryStage[T]):
    """The cursor is the count of outputs, and the count and checksum of the inputs read by then."""

    fn: Callable[[Any], Any]
    traits = replace(CAUTIOUS, flow=Flow.REGROUP)
    signature = "pipe"
    remedy = "which gives one item at a time: move its slow work into a map()"
    resume_cost = "runs all that is above it again from the epoch's start"

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        given, count, crc = cursor or (0, 0, 0)
        message = f"The state is after {given} items of '{self.name}', which now gives"
        made = Replay(given, None, "", lambda _, now: f"{message} {now}.")
        read = Replay(count, crc, other_samples(self.name))
        # Each rank numbers its outputs from 0, so their origins need the rank to be unique.
        rank = (-ctx.rank_info.rank,) if ctx.rank_info.rank and self.divided else ()
        user = UserGenerator(self, ctx, ("", "", 0, 0, *rank))
        # Opened first, and so closed last: a task of the user's generator may still be reading it.
        items = ctx.input(None)

        async def values() -> AsyncGenerator[Any, None]:
            with user.reading_input():
                async for value, _, user.latest in items:
                    assert user.latest is not None
                    read.add(user.latest)
                    yield value

        inputs = ctx.closing(values())
        unknown = UnknownLineage(
            f"'{self.name}' does not say which inputs an output is made of. Use map(), filter() or "
            "flat_map() there, or apply() with an operator, which yields each output's origin."
        )
        async for value in ctx.closing(user.outputs(lambda: self.fn(inputs), _NO_GENERATOR)):
            if made.advance(0):
                origin = ("", "", self.input, made.count - 1, *ctx.laps, *rank)
                yield value, (made.count, read.count, read.crc), PackedOrigin(origin, unknown)
            elif ctx.pacer.due():
                await ctx.pacer.pause()
        if not ctx.drain.asked:
            made.finish()
