"""Stages with a length and random access. Their cursor is a position, so resuming is free."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items, Origin, locate
from asyncpipe.engine.randomness import Permutation, Positions, derive
from asyncpipe.engine.stage import Count, Operator, Stage

T = TypeVar("T")

_BLOCK = 1024


@dataclass(frozen=True)
class Index(Generic[T]):
    size: int
    fetch: Callable[[int], tuple[T, Origin]]  # By the source's own numbering.
    resolve: Callable[[Positions], Positions] = lambda positions: positions


@dataclass(frozen=True, eq=False)
class Indexed(Stage[T]):
    @abstractmethod
    async def index(self, ctx: Context) -> Index[T]: ...

    @property
    def indexed(self) -> bool:
        return True

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        index = await self.index(ctx)
        counters = [ctx.stats[stage.name] for stage in self.chain()]
        position = cursor or 0
        while position < index.size:
            block = np.arange(position, min(position + _BLOCK, index.size), dtype=np.uint64)
            for number in index.resolve(block).tolist():
                if ctx.pacer.due():
                    await ctx.pacer.pause()
                value, origin = index.fetch(number)
                position += 1
                for stats in counters:
                    stats.items += 1
                yield value, position, origin


@dataclass(frozen=True, eq=False)
class SequenceSource(Indexed[T]):
    items: Any  # Anything with a length whose `__getitem__` costs nothing.
    slow_len: bool = False

    @property
    def signature(self) -> str:
        return "source(indexed)"

    def length(self, count: Count) -> int:
        return len(self.items)

    async def index(self, ctx: Context) -> Index[T]:
        try:
            size = await ctx.threads.run(len, self.items) if self.slow_len else len(self.items)
        except Exception as error:
            raise locate(error, self.name, None, None) from error
        ctx.check_input(f"a source of {size} items")
        return Index(size, lambda n: (self.items[n], ("", "", ctx.input, n)))


@dataclass(frozen=True, eq=False)
class View(Indexed[T], Operator[T]):
    """Rearranges an index. The planner moves it up until its upstream is `Indexed`."""

    @abstractmethod
    def rearrange(self, ctx: Context, index: Index[Any]) -> Index[T]: ...

    async def index(self, ctx: Context) -> Index[T]:
        assert isinstance(self.upstream, Indexed)
        return self.rearrange(ctx, await self.upstream.index(ctx))


@dataclass(frozen=True, eq=False)
class Permute(View[T]):
    @property
    def signature(self) -> str:
        return "shuffle()"

    def length(self, count: Count) -> int | None:
        return self.upstream.length(count)

    def rearrange(self, ctx: Context, index: Index[T]) -> Index[T]:
        permute = Permutation(derive(*ctx.key, self.number), index.size)
        return replace(index, resolve=lambda positions: index.resolve(permute(positions)))
