"""Items to lists of items."""

import asyncio
import re
from contextlib import suppress
from dataclasses import field

from asyncpipe.engine.bands import EVERY_SAMPLE, Band
from asyncpipe.engine.concurrency.queue import Queue
from asyncpipe.engine.context import Context
from asyncpipe.engine.dealing import RankInfo
from asyncpipe.engine.items import Cursor, Items, T
from asyncpipe.engine.rewind import CannotRewindError, Rewind
from asyncpipe.engine.skips import at_end
from asyncpipe.engine.stage import LengthQuery, Stage, UnaryStage
from asyncpipe.engine.traits import Flow, Order, Traits
from asyncpipe.engine.used import Used

STILL_SHARED = (
    "ranks still share what '{}' held when the world size changed. Resume without the change, and "
    "make it some steps later"
)


def size_in(signature: str) -> int | None:
    """That of a `batch`, if this is the signature of one."""
    return int(match[1]) if (match := re.match(r"batch\((\d+)", signature)) else None


def used_members(back: Rewind, name: str, batch: bool | Used, size: int) -> Used:
    """The samples that are used, of a batch that is so used."""
    if not isinstance(batch, Used):
        return Used((0, size * batch))
    if not back.parts_are_samples:
        raise CannotRewindError(
            f"a batch of '{name}' has been taken apart by a function, so it is not known which of "
            "its samples have been delivered. For a function of lists, use map(batch_size=)"
        )
    return batch.before(size)


class Batches(UnaryStage[list[T]]):
    """Of so many inputs in a row. A batch's cursor is that of its last."""

    size: int

    def rewind(self, back: Rewind, cursor: Cursor, used: Used) -> Cursor:
        size = size_in(back.saved_signature) or self.size
        samples = Used(*((start * size, stop * size) for start, stop in used.spans))
        for number, part in used.parts.items():
            for place, how in enumerate(used_members(back, self.name, part, size)):
                samples.add(number * size + place, how)
        return back.input(cursor, samples)

    def input_cursor(self, cursor: Cursor) -> Cursor:
        return cursor


class Batch(Batches[T]):
    drop_last: bool
    traits = Traits(Flow.BATCH)

    @property
    def signature(self) -> str:
        return f"batch({self.size}{', drop_last=True' * self.drop_last})"

    @property
    def follows_index(self) -> bool:
        return self.upstream.indexed

    def length(self, query: LengthQuery) -> int | None:
        length = self.upstream.length(query)
        return None if length is None else self.count_in(length)

    def count_in(self, samples: int) -> int:
        return samples // self.size if self.drop_last else -(-samples // self.size)

    def inputs_for(self, outputs: int) -> int:
        return outputs * self.size

    async def run(self, ctx: Context, cursor: Cursor) -> Items[list[T]]:
        values, origins = [], []
        async for value, position, origin in ctx.input(cursor):
            values.append(value)
            origins.append(origin)
            if len(values) == self.size:
                yield values, position, tuple(origins)
                values, origins = [], []
        if self.drop_last:
            ctx.stats[self.name].skipped += len(values)
        elif values:
            yield values, at_end(ctx, self.upstream, position), tuple(origins)


class TimedBatch(Batches[T]):
    max_wait: float
    traits = Traits(Flow.BATCH, Order.TIMED, looks_ahead=True)

    @property
    def signature(self) -> str:
        return f"batch({self.size}, max_wait)"

    def inputs_for(self, outputs: int) -> int:
        return outputs * self.size

    def for_rank(self, rank_info: RankInfo, among: int) -> Stage[list[T]]:
        return Batch(
            self.upstream, self.size, False, name=self.name, number=self.number, input=self.input
        )

    async def run(self, ctx: Context, cursor: Cursor) -> Items[list[T]]:
        # Another task reads the input, since a timeout here would cancel its generator for good.
        queue: Queue[T] = Queue(self.size, ctx.stage_memory, ctx.stats[self.name])
        with ctx.background() as scope:
            scope.spawn(queue.fill_and_end, self.upstream.open(ctx, cursor))
            await queue.wait()
            while (first := queue.pop()) is not None:
                batch = [first]
                with suppress(TimeoutError):
                    async with asyncio.timeout(self.max_wait):
                        while len(batch) < self.size and (queue or not queue.ended):
                            await queue.wait()
                            batch += [item] if queue and (item := queue.pop()) else []
                values, positions, origins = zip(*batch, strict=True)
                yield list(values), positions[-1], origins
                await queue.wait()


class Banded(UnaryStage[T]):
    """`bucket` and `pack`, which must drop the samples of other ranks' bands themselves.

    They resume by rereading their input, so a filter above them would change what they reread.
    """

    # Set only after a change of world size. See distributed/banding.py.
    band: Band = field(default=EVERY_SAMPLE, compare=False, kw_only=True)
