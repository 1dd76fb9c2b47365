"""The stages that read several inputs."""

from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np

from asyncpipe import arguments
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items, locate
from asyncpipe.engine.randomness import derive, hash64
from asyncpipe.engine.stage import Count, Stage
from asyncpipe.ops.cache import Cache
from asyncpipe.ops.indexed import Block, Index, Indexed, Picks, size_of

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Combine(Stage[T]):
    parts: tuple[Stage[Any], ...]

    @property
    def inputs(self) -> tuple[Stage[Any], ...]:
        return self.parts

    def with_inputs(self, inputs: tuple[Stage[Any], ...]) -> Self:
        return replace(self, parts=inputs)

    async def survey(self, ctx: Context) -> None:
        """Lists every input now, so a state covers them all, however far each has been read."""
        for stage in self.parts:
            while len(stage.inputs) == 1 and not isinstance(stage, (Indexed, Cache, Combine)):
                stage = stage.inputs[0]
            if isinstance(stage, Indexed):
                await size_of(stage, ctx)
            elif isinstance(stage, Combine):
                await stage.survey(ctx)

    def lengths(self, count: Count) -> list[int] | None:
        lengths = [length for part in self.parts if (length := part.length(count)) is not None]
        return lengths if len(lengths) == len(self.parts) else None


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


@dataclass(frozen=True, eq=False)
class Zip(Combine[tuple[Any, ...]]):
    strict: bool
    regroups = True

    @property
    def signature(self) -> str:
        return f"zip({len(self.parts)}{', indexed' * self.indexed})"

    @property
    def replays(self) -> bool:
        return True  # Which items meet depends on their order, as a reread does.

    def length(self, count: Count) -> int | None:
        return None if (lengths := self.lengths(count)) is None else min(lengths)

    async def run(self, ctx: Context, cursor: Cursor) -> Items[tuple[Any, ...]]:
        async with aclosing(self._tuples(ctx, cursor or (None,) * len(self.parts))) as items:
            async for item in items:
                ctx.stats[self.name].items += 1
                yield item

    async def _tuples(self, ctx: Context, cursors: tuple[Cursor, ...]) -> Items[tuple[Any, ...]]:
        async with AsyncExitStack() as stack:
            pairs = zip(self.parts, cursors, strict=True)
            inputs = [await stack.enter_async_context(ctx.open(*pair)) for pair in pairs]
            while True:
                row = []
                for items in inputs:
                    row.append(await anext(items, None))
                    if row[-1] is None and (not self.strict or ctx.drain.asked):
                        return
                if all(item is None for item in row):
                    return
                if any(item is None for item in row):
                    ended = next(n for n, item in enumerate(row) if item is None)
                    raise self._uneven(f"input {ended} ended before the others")
                values, positions, origins = zip(*filter(None, row), strict=True)
                yield values, positions, origins[0]

    def _uneven(self, how: str) -> Exception:
        message = f"{how}. To stop with the shortest, pass strict=False"
        return locate(ValueError(message), self.name, None, None)


@dataclass(frozen=True, eq=False)
class ZipIndexed(Indexed[tuple[Any, ...]], Zip):
    async def index(self, ctx: Context) -> Index[tuple[Any, ...]]:
        sizes = [await size_of(part, ctx) for part in self.parts]
        if self.strict and len(set(sizes)) > 1:
            raise self._uneven(f"its inputs have {sizes} items")
        return Index(min(sizes), items=lambda picks: self._tuples(ctx, (picks,) * len(sizes)))


@dataclass(frozen=True, eq=False)
class Mix(Combine[T]):
    """Takes from whichever input is furthest behind its share, give or take a hashed part of one
    item. So the shares hold over any stretch, and the cursor is only each input's totals."""

    weights: tuple[float, ...]
    stop: str
    size: Callable[[Any], Any] | None
    varies = holds_back = True
    keeps_values = True

    @property
    def signature(self) -> str:
        size = "" if self.size is None else f", size by {arguments.key_text(self.size)}"
        return f"mix({list(self.weights)}, stop={self.stop!r}{size})"

    def length(self, count: Count) -> int | None:
        if self.stop == "first" or (lengths := self.lengths(count)) is None:
            return None
        return sum(length for length, weight in zip(lengths, self.weights, strict=True) if weight)

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        await self.survey(ctx)
        totals = list(cursor or [(0, 0, None)] * len(self.parts))  # Items, their size, the cursor.
        seeds = [derive(*ctx.key, self.number, number) for number in range(len(self.parts))]

        def due(number: int) -> float:
            items, size, _ = totals[number]
            jitter = hash64(seeds[number], items) / 2**64 * (size / items if items else 1)
            return float((size + jitter) / self.weights[number])

        dues = {number: due(number) for number, weight in enumerate(self.weights) if weight}
        async with AsyncExitStack() as stack:
            inputs = {
                n: await stack.enter_async_context(ctx.open(self.parts[n], totals[n][2]))
                for n in dues
            }
            while dues:
                number = min(dues, key=dues.__getitem__)
                if (item := await anext(inputs[number], None)) is None:
                    if self.stop == "first" and not ctx.drain.asked:
                        return
                    del dues[number]
                    continue
                value, position, origin = item
                try:
                    size = 1 if self.size is None else arguments.length(self.size(value))
                except Exception as error:
                    raise locate(error, self.name, origin, value) from error
                totals[number] = (totals[number][0] + 1, totals[number][1] + size, position)
                dues[number] = due(number)
                ctx.stats[self.name].items += 1
                yield value, tuple(totals), origin
