"""Batches of like length."""

from collections.abc import Callable
from typing import Any

from asyncpipe import arguments
from asyncpipe.engine.bands import EVERY_SAMPLE, Band
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Item, Items, T, locate
from asyncpipe.engine.randomness import derive, hash64
from asyncpipe.engine.replay import WindowReader, bounds, other_samples, window
from asyncpipe.engine.rewind import NOT_NOTED, CannotRewindError, Rewind
from asyncpipe.engine.stage import LengthQuery
from asyncpipe.engine.traits import Flow, Order, Resume, Traits
from asyncpipe.engine.used import Used
from asyncpipe.errors import StateError
from asyncpipe.ops.batch.batching import STILL_SHARED, Banded, used_members


class Bucket(Banded[list[T]]):
    """Sorts `pool` items at a time by length, cuts them into batches, and shuffles those.

    The cursor has the pool's window, how many of its batches have been given, its band if it has
    one, and a bit in hex for each input in those batches. A pool that was begun before the band
    narrowed is rebuilt as it was then, and each of its batches goes to the rank whose band has its
    first sample.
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
        saved, given, *rest = cursor or (None, 0)
        band = _band_in(rest) if given else self.band
        seed = derive(*ctx.key, self.number)
        reader = WindowReader(self, ctx, saved)
        items = ctx.closing(reader.items())
        while pool := await self._gather(items, band):
            first, last = pool[0][1][1][0], pool[-1][1][1][1]  # The points before and after it.
            if given and last[1] != reader.length:  # The saved run had seen its input end.
                raise StateError(other_samples(self.name))
            last = reader.at_end(last) if len(pool) < self.pool else last
            batches = self._cut(pool, seed + first[1])
            del pool
            of_band = () if band == EVERY_SAMPLE else band
            bits = 0
            for number in range(len(batches)):
                values, points, origins = zip(*batches[number], strict=True)
                batches[number] = []
                places = [before[1] - first[1] for before, _ in points]
                bits += sum(1 << place for place in places)
                more = number + 1 < len(batches)
                within = (window(first, last), number + 1, *of_band, f"{bits:x}")
                if number >= given and self.band.takes(origins[0]):
                    if ctx.journal is not None:
                        ctx.journal.note((first[1], places))
                    yield list(values), within if more else (window(last, last), 0), origins
            given, band = 0, self.band

    def rewind(self, back: Rewind, cursor: Cursor, used: Used) -> Cursor:
        saved, given, *rest = cursor or (None, 0)
        inputs = Used()
        if given and not (rest and type(rest[-1]) is str):
            raise CannotRewindError(NOT_NOTED.format(self.name))
        if given and _band_in(rest) != self.band:
            raise CannotRewindError(STILL_SHARED.format(self.name))
        for place, bit in enumerate(reversed(f"{int(rest[-1], 16):b}") if given else ""):
            inputs.add(bounds(saved)[0] + place, bit == "1")
        for batch, (first, places) in zip(used, back.notes(), strict=False):
            members = used_members(back, self.name, batch, len(places))
            for place, how in zip(places, members, strict=False):
                inputs.add(first + place, how)
        return back.window(saved, inputs), 0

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


def _band_in(rest: list[Any]) -> Band:
    return Band(*(each for each in rest if type(each) is int))
