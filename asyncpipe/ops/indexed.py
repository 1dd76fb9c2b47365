"""Stages with a length and random access. Their cursor is a position, so resuming is free."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items, Origin, marked
from asyncpipe.engine.randomness import Positions
from asyncpipe.engine.stage import Stage, UnaryStage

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
    items: Callable[[Context, Picks], Items[T]] | None = None
    resolve: Callable[[Block], Block] = lambda block: block

    def through(
        self, size: int, inner: Callable[[Positions], Positions], draws: bool = False
    ) -> Self:
        """The index whose positions `inner` turns into this one's."""

        def resolve(block: Block) -> Block:
            drawn = block.positions if draws and block.draws is None else block.draws
            return self.resolve(Block(inner(block.positions), drawn))

        return replace(self, size=size, resolve=resolve)

    async def pick(self, ctx: Context, wanted: Picks, position: int = 0) -> Items[T]:
        """The wanted items. Their cursors count on from `position`."""
        picks = Picks(lambda: map(self.resolve, wanted.blocks()))
        if self.items is not None:
            async for value, _, origin in ctx.closing(self.items(ctx, picks)):
                yield value, (position := position + 1), origin
            return
        fetch, drain = self.fetch, ctx.drain
        assert fetch is not None
        for positions, draws in picks.blocks():
            for at, number in enumerate(positions.data):
                if drain.asked:
                    return
                value, origin = fetch(number)
                marks = ctx.laps if draws is None else (*ctx.laps, -1 - int(draws[at]))
                yield value, (position := position + 1), marked(origin, marks) if marks else origin
            if ctx.pacer.due():  # A block may be empty.
                await ctx.pacer.pause()


@dataclass(frozen=True, eq=False)
class Indexed(Stage[T]):
    @abstractmethod
    async def index(self, ctx: Context) -> Index[T]: ...

    @property
    def indexed(self) -> bool:
        return True

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        index = await _index_once(self, ctx)
        start = 0 if isinstance(cursor, Picks) else cursor or 0

        def in_order() -> Iterator[Block]:
            first, size = start, max(_LEAST_BLOCK, ctx.scaled(BLOCK))
            while first < index.size:
                yield Block(np.arange(first, min(first + size, index.size), dtype=np.uint64))
                first, size = first + size, min(2 * size, BLOCK)

        wanted = cursor if isinstance(cursor, Picks) else Picks(in_order)
        # These are part of this stage's index, so they are never opened, which would count them.
        counters = [ctx.stats[stage.name] for stage in self.viewed]
        async for item in ctx.closing(index.pick(ctx, wanted, start)):
            for stats in counters:
                stats.items += 1
            yield item

    @property
    def viewed(self) -> list[Stage[Any]]:
        """The stages whose index this one rearranges."""
        return []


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
class View(Indexed[T], UnaryStage[T]):
    """Rearranges an index. The planner moves it up until its upstream is `Indexed`."""

    @abstractmethod
    async def rearrange(self, ctx: Context, index: Index[T]) -> Index[T]: ...

    async def index(self, ctx: Context) -> Index[T]:
        assert isinstance(self.upstream, Indexed)
        return await self.rearrange(ctx, await self.upstream.index(ctx))

    @property
    def viewed(self) -> list[Stage[Any]]:
        assert isinstance(self.upstream, Indexed)
        return [*self.upstream.viewed, self.upstream]


def with_views_raised(stage: Stage[T]) -> Stage[T]:
    """Moves each view above the one-to-one stages before it, so that they do less."""
    stage = stage.on_inputs(with_views_raised)
    if not isinstance(stage, View) or isinstance(stage.upstream, Indexed):
        return stage
    return stage.upstream.on_inputs(lambda above: with_views_raised(stage.with_inputs((above,))))
