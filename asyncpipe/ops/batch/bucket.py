"""Batches of like length."""

from collections.abc import Callable
from typing import Any

from asyncpipe import arguments
from asyncpipe.engine.bands import EVERY_SAMPLE, Band
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Item, Items, T, locate
from asyncpipe.engine.randomness import derive, hash64
from asyncpipe.engine.replay import WindowReader, window
from asyncpipe.engine.stage import LengthQuery
from asyncpipe.engine.traits import Flow, Order, Resume, Traits
from asyncpipe.ops.batch.batching import Banded


class Bucket(Banded[list[T]]):
    """Sorts `pool` items at a time by length, cuts them into batches, and shuffles those.

    The cursor has the pool's window, how many of its batches have been given, and its band if it
    has one. A pool that was begun before the band narrowed is rebuilt as it was then, and each of
    its batches goes to the rank whose band has its first sample.
    """

    key: Callable[[Any], Any]
    size: int | None
    max_tokens: float | None
    pool: int
    traits = Traits(Flow.BATCH, Order.VARIES, Resume.BUFFERS, by_value=True)

    @property
    def signature(self) -> str:
        limits = f"size={self.size}, max_tokens={self.max_tokens}, buffer={self.pool}"
        return f"bucket({arguments.key_text(self.key)}, {limits})"

    @property
    def resume_cost(self) -> str:
        return f"rereads at most {self.pool:,} inputs"

    def inputs_for(self, outputs: int) -> int:
        return (outputs - 1) * (self.size or self.pool) + self.pool

    def length(self, query: LengthQuery) -> int | None:
        length = None if self.max_tokens else self.upstream.length(query)
        return None if length is None or self.size is None else -(-length // self.size)

    async def run(self, ctx: Context, cursor: Cursor) -> Items[list[T]]:
        saved, given, *saved_band = cursor or (None, 0)
        band = Band(*saved_band) if given else self.band
        seed = derive(*ctx.key, self.number)
        items = ctx.closing(WindowReader(self, ctx, saved).items())
        while pool := await self._gather(items, band):
            first, last = pool[0][1][1][0], pool[-1][1][1][1]  # The points before and after it.
            batches = self._cut(pool, seed + first[1])
            del pool
            of_band = () if band == EVERY_SAMPLE else band
            for number in range(given, len(batches)):
                values, _, origins = zip(*batches[number], strict=True)
                batches[number] = []
                more = number + 1 < len(batches)
                within = (window(first, last), number + 1, *of_band)
                if self.band.takes(origins[0]):
                    yield list(values), within if more else (window(last, last), 0), origins
            given, band = 0, self.band

    async def _gather(self, items: Items[Any], band: Band) -> list[tuple[float, Item[Any]]]:
        pool = []
        async for item in items:
            if not band.takes(item[2]):
                continue
            try:
                pool.append((arguments.length(self.key(item[0])), item))
            except Exception as error:
                raise locate(error, self.name, item[2], item[0]) from error
            if len(pool) == self.pool:
                break
        return pool

    def _cut(self, pool: list[tuple[float, Item[Any]]], seed: int) -> list[list[Item[Any]]]:
        batches: list[list[Item[Any]]] = []
        for length, item in sorted(pool, key=lambda pair: pair[0]):
            count = len(batches[-1]) + 1 if batches else 0
            too_long = self.max_tokens is not None and count * length > self.max_tokens
            if not batches or too_long or count > (self.size or count):
                batches.append([])
            batches[-1].append(item)
        order = sorted(range(len(batches)), key=lambda number: hash64(seed, number))
        return [batches[number] for number in order]
