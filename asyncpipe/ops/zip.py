"""Tuples of an item from each input."""

from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items, locate
from asyncpipe.engine.stage import Count
from asyncpipe.ops.combine import Combine
from asyncpipe.ops.indexed import Index, Indexed, size_of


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
