"""Stages with a length and random access. Their cursor is a position, so resuming is free.

Such a stage builds an `Index` at the start of each epoch. A `View`, such as `shuffle()` or `take`,
only maps its own positions to its input's, so a chain of views fetches just the wanted items.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, Self, TypeAlias

import numpy as np

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items, Origin, T, marked
from asyncpipe.engine.randomness import Positions
from asyncpipe.engine.stage import Probe, Stage, UnaryStage
from asyncpipe.ops.layout import Layout

BLOCK = 1024  # Positions are mapped so many at a time, with NumPy.
_LEAST_BLOCK = 16  # The inputs of a wide `mix` start with smaller blocks, to save memory.


class Block(NamedTuple):
    positions: Positions
    draws: Positions | None = None  # Which draw of a `sample` each is, since an item may recur.
    groups: Positions | None = None  # From a shuffle by blocks. See storage/scattered.py.

    def where(self, mask: Any) -> "Block":
        return Block(*(None if each is None else each[mask] for each in self))  # type: ignore[arg-type]


class PickedRows(NamedTuple):
    """Rows of one source's array, not yet read."""

    array: Any  # Or a function that reads the rows at some positions, as a NumPy array.
    block: Block
    input: int
    files: int = 1  # That such a function reads from.


Rows: TypeAlias = PickedRows | list["Rows"]  # For a `zip`, those of each input.


@dataclass(frozen=True)
class Picks:
    """Asks an indexed stage for chosen positions.

    It is passed in place of a cursor. One-to-one stages such as `map` hand their cursor to their
    input unread, so they run only on the chosen items without knowing of this.
    """

    blocks: Callable[[], Iterator[Block]]

    def growing(self, most: int) -> Iterator[Block]:
        """The blocks in pieces that start small, for a stage that fetches a whole piece at once."""
        size = min(_LEAST_BLOCK, most)
        for block in self.blocks():
            while len(block.positions) > size:
                yield block.where(slice(size))
                block, size = block.where(slice(size, None)), min(4 * size, most)
            yield block


@dataclass(frozen=True)
class Index(Generic[T]):
    """Random access to a stage's items. It has either `fetch` or `items`."""

    size: int
    fetch: Callable[[int], tuple[T, Origin]] | None = None  # For a source: one item.
    items: Callable[[Context, Picks], Items[T]] | None = None  # For `concat` and `zip`.
    # Maps this index's positions to those that `fetch` or `items` takes.
    resolve: Callable[[Block], Block] = lambda block: block
    rows: Callable[[Block], Rows] | None = None  # If the stage has `arrays`: what to gather.
    # Its runs, if the source knows better ones than any. It takes the length that is asked for.
    runs: Callable[[int | None], Layout] | None = None
    # Spans of positions that are cheap to read only in a row. Each rank takes one stretch of each.
    clusters: tuple[tuple[int, int], ...] = ()
    # Makes a rank's stretch of the whole from its start and size, if it can do better than a slice.
    share: Callable[[int, int], "Index[T]"] | None = None

    def in_runs(self, length: int | None) -> Layout:
        """It may block."""
        return self.runs(length) if self.runs else Layout.of(self.size, length)

    def stretch(self, first: int, size: int) -> Self:
        """A view of `size` items in a row."""
        view = self.through(size, lambda at: at + first)
        spans = ((max(0, start - first), min(size, end - first)) for start, end in self.clusters)
        view = replace(view, clusters=tuple(span for span in spans if span[0] < span[1]))
        return replace(view, runs=lambda length: self.in_runs(length).stretch(first, size))

    def pick_rows(self, block: Block) -> Rows:
        assert self.rows is not None
        return self.rows(self.resolve(block))

    def through(
        self, size: int, inner: Callable[[Positions], Positions], draws: bool = False
    ) -> Self:
        """A view of `size` items, where `inner` maps its positions to this index's.

        With `draws`, an item may come several times, and gets another origin each time.
        """

        def resolve(block: Block) -> Block:
            drawn = block.positions if draws and block.draws is None else block.draws
            return self.resolve(Block(inner(block.positions), drawn, block.groups))

        return replace(self, size=size, resolve=resolve, runs=None, clusters=(), share=None)


class Indexed(Stage[T]):
    @abstractmethod
    async def index(self, ctx: Context) -> Index[T]: ...

    @property
    def indexed(self) -> bool:
        return True

    @property
    def arrays(self) -> tuple[Any, ...]:
        """The arrays or tensors of numbers whose rows are its items. Empty if they are not."""
        return ()

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        index = await index_once(self, ctx)
        position = start = 0 if isinstance(cursor, Picks) else cursor or 0

        def in_order() -> Iterator[Block]:
            first, size = start, max(_LEAST_BLOCK, ctx.scaled(BLOCK))
            while first < index.size:
                yield Block(np.arange(first, min(first + size, index.size), dtype=np.uint64))
                first, size = first + size, min(2 * size, BLOCK)

        wanted = cursor.blocks if isinstance(cursor, Picks) else in_order
        picks = Picks(lambda: map(index.resolve, wanted()))
        # Those stages are folded into this one's index and never opened, so count for them.
        counters = [ctx.stats[stage.name] for stage in _viewed_by(self)]
        if index.items is not None:
            async for value, _, origin in ctx.closing(index.items(ctx, picks)):
                for stats in counters:
                    stats.items += 1
                yield value, (position := position + 1), origin
            return
        fetch, drain, laps = index.fetch, ctx.drain, ctx.laps
        assert fetch is not None
        for positions, draws, _ in picks.blocks():
            for at, number in enumerate(positions.data):
                if drain.asked:
                    return
                value, origin = fetch(number)
                marks = laps if draws is None else (*laps, -1 - int(draws[at]))
                for stats in counters:
                    stats.items += 1
                yield value, (position := position + 1), marked(origin, marks) if marks else origin
            if ctx.pacer.due():  # A block may be empty.
                await ctx.pacer.pause()


async def index_once(stage: Indexed[T], ctx: Context) -> Index[T]:
    if stage.name not in ctx.indexes:
        ctx.indexes[stage.name] = await stage.index(ctx)
    index: Index[T] = ctx.indexes[stage.name]
    return index


async def nearest_index(stage: Stage[Any], ctx: Context) -> Index[Any]:
    """Its own, or that of the stage above it whose positions it shares."""
    while not isinstance(stage, Indexed):
        (stage,) = stage.inputs
    return await index_once(stage, ctx)


async def size_of(stage: Stage[Any], ctx: Context) -> int:
    return (await nearest_index(stage, ctx)).size


class Size(Probe[int]):
    """Gives one item: the size of its input, which is listed but not read."""

    async def run(self, ctx: Context, cursor: Cursor) -> Items[int]:
        yield await size_of(self.upstream, ctx.for_counting()), None, ("", "", self.input, 0)


class View(Indexed[T], UnaryStage[T]):
    """Rearranges an index. The planner moves it up until its upstream is `Indexed`."""

    @abstractmethod
    async def rearrange(self, ctx: Context, index: Index[T]) -> Index[T]: ...

    @property
    def arrays(self) -> tuple[Any, ...]:
        return self.upstream.arrays if isinstance(self.upstream, Indexed) else ()

    async def index(self, ctx: Context) -> Index[T]:
        assert isinstance(self.upstream, Indexed)
        return await self.rearrange(ctx, await self.upstream.index(ctx))


def _viewed_by(stage: Stage[Any]) -> list[Stage[Any]]:
    """The stages whose index this one rearranges."""
    return [*_viewed_by(stage.upstream), stage.upstream] if isinstance(stage, View) else []


def with_views_raised(stage: Stage[T]) -> Stage[T]:
    """Moves each view above the one-to-one stages before it, so they run only on what it keeps."""
    stage = stage.on_inputs(with_views_raised)
    if not isinstance(stage, View) or isinstance(stage.upstream, Indexed):
        return stage
    return stage.upstream.on_inputs(lambda above: with_views_raised(stage.with_inputs((above,))))
