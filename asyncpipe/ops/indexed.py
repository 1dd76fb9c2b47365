"""Stages with a length and random access. Their cursor is a position, so resuming is free."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items, Origin, locate, marked
from asyncpipe.engine.randomness import Permutation, Positions
from asyncpipe.engine.stage import LengthQuery, Stage, UnaryStage
from asyncpipe.ops.seeded import Seeded
from asyncpipe.ops.sources.dataset_lists import DatasetCheck
from asyncpipe.ops.sources.lists import ListCheck
from asyncpipe.ops.sources.tables import Rows

T = TypeVar("T")

BLOCK = 1024
_LEAST_BLOCK = 16  # The first, in one input among thousands.


class Block(NamedTuple):
    positions: Positions
    draws: Positions | None = None  # Tell apart the times that `sample` gives one item.

    def where(self, mask: Any) -> "Block":
        return Block(self.positions[mask], None if self.draws is None else self.draws[mask])


@dataclass(frozen=True)
class Picks:
    """Asks an indexed stage for chosen positions. It goes in a cursor's place, so one-to-one
    stages pass it up unread, and run only on what is wanted."""

    blocks: Callable[[], Iterator[Block]]


@dataclass(frozen=True)
class Index(Generic[T]):
    """A source has `fetch`, by its own numbering. A stage with several inputs has `items`."""

    size: int
    fetch: Callable[[int], tuple[T, Origin]] | None = None
    items: Callable[[Picks], Items[T]] | None = None
    resolve: Callable[[Block], Block] = lambda block: block

    def through(
        self, size: int, inner: Callable[[Positions], Positions], draws: bool = False
    ) -> Self:
        """The index whose positions `inner` turns into this one's."""

        def resolve(block: Block) -> Block:
            drawn = block.positions if draws and block.draws is None else block.draws
            return self.resolve(Block(inner(block.positions), drawn))

        return replace(self, size=size, resolve=resolve)

    def pick(self, ctx: Context, wanted: Picks) -> Items[T]:
        picks = Picks(lambda: map(self.resolve, wanted.blocks()))
        return self.items(picks) if self.items else _fetch(ctx, self, picks)


@dataclass(frozen=True, eq=False)
class Indexed(Stage[T]):
    @abstractmethod
    async def index(self, ctx: Context) -> Index[T]: ...

    @property
    def indexed(self) -> bool:
        return True

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        index = await _index_once(self, ctx)
        counters = [ctx.stats[stage.name] for stage in self._views()]
        position = start = 0 if isinstance(cursor, Picks) else cursor or 0

        def in_order() -> Iterator[Block]:
            first, size = start, max(_LEAST_BLOCK, ctx.scaled(BLOCK))
            while first < index.size:
                yield Block(np.arange(first, min(first + size, index.size), dtype=np.uint64))
                first, size = first + size, min(2 * size, BLOCK)

        wanted = cursor if isinstance(cursor, Picks) else Picks(in_order)
        async with aclosing(index.pick(ctx, wanted)) as items:
            async for value, _, origin in items:
                position += 1
                for stats in counters:
                    stats.items += 1
                yield value, position, origin

    def _views(self) -> list[Stage[Any]]:
        return [self]


async def _fetch(ctx: Context, index: Index[T], picks: Picks) -> Items[T]:
    assert index.fetch is not None
    fetch, pacer = index.fetch, ctx.pacer
    for positions, draws in picks.blocks():
        for place, number in enumerate(positions.data):
            if perf_counter() > pacer.deadline:
                await ctx.pacer.pause()
            if ctx.drain.asked:
                return
            value, origin = fetch(number)
            marks = ctx.laps if draws is None else (*ctx.laps, -1 - int(draws[place]))
            yield value, None, marked(origin, marks) if marks else origin
        if ctx.pacer.due():
            await ctx.pacer.pause()


async def _index_once(stage: Indexed[T], ctx: Context) -> Index[T]:
    if stage.name not in ctx.indexes:
        ctx.indexes[stage.name] = await stage.index(ctx)
    index: Index[T] = ctx.indexes[stage.name]
    return index


async def size_of(stage: Stage[Any], ctx: Context) -> int:
    while not isinstance(stage, Indexed):
        (stage,) = stage.inputs
    return (await _index_once(stage, ctx)).size


@dataclass(frozen=True, eq=False)
class SequenceSource(Indexed[T]):
    items: Any  # Anything with a length whose `__getitem__` costs nothing.
    slow_len: bool = False
    check: ListCheck | DatasetCheck | None = None

    @property
    def signature(self) -> str:
        return "source(indexed)"

    def length(self, count: LengthQuery) -> int:
        return len(self.items)

    async def index(self, ctx: Context) -> Index[T]:
        if isinstance(rows := getattr(self.items, "dataset", self.items), Rows):
            rows.refresh()
        try:
            size = await ctx.threads.run(len, self.items) if self.slow_len else len(self.items)
        except Exception as error:
            raise locate(error, self.name, None, None) from error
        ctx.memo.check_input(self.input, f"a source of {size} items")
        return Index(size, lambda n: (self.items[n], ("", "", self.input, n)))


@dataclass(frozen=True, eq=False)
class View(Indexed[T], UnaryStage[T]):
    """Rearranges an index. The planner moves it up until its upstream is `Indexed`."""

    keeps_values = True

    @abstractmethod
    async def rearrange(self, ctx: Context, index: Index[T]) -> Index[T]: ...

    async def index(self, ctx: Context) -> Index[T]:
        assert isinstance(self.upstream, Indexed)
        return await self.rearrange(ctx, await self.upstream.index(ctx))

    def _views(self) -> list[Stage[Any]]:
        assert isinstance(self.upstream, Indexed)
        return [*self.upstream._views(), self]


@dataclass(frozen=True, eq=False)
class Permute(View[T], Seeded[T]):
    shuffles = varies = True

    @property
    def signature(self) -> str:
        return "shuffle()" if self.seed is None else f"shuffle(seed={self.seed})"

    def length(self, count: LengthQuery) -> int | None:
        return self.upstream.length(count)

    async def rearrange(self, ctx: Context, index: Index[T]) -> Index[T]:
        return index.through(index.size, Permutation(self.order_key(ctx), index.size))
