"""Inputs one after another."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from typing import Any

import numpy as np

from asyncpipe.engine.context import Context
from asyncpipe.engine.cursors import AfterEnd, CursorWithSkips
from asyncpipe.engine.items import Cursor, Items, T
from asyncpipe.engine.rewind import Rewind, rewound_in_turn
from asyncpipe.engine.skips import final_marks
from asyncpipe.engine.stage import LengthQuery, Stage
from asyncpipe.engine.traits import Flow, Traits
from asyncpipe.engine.used import Used
from asyncpipe.ops.combine.base import Combine
from asyncpipe.ops.indexed import Block, Index, Indexed, Picks, nearest_index
from asyncpipe.ops.layout import Layout

_MOST_MARKS = 64
_MAX_NESTING = 32  # Deeper `concat`s are flattened: each level costs time and stack for each item.


def unnested(stages: Sequence[Stage[Any]]) -> Iterator[Stage[Any]]:
    """With each `concat` among them replaced by its inputs, at any depth."""
    left = list(reversed(stages))
    while left:
        if isinstance(stage := left.pop(), Concat):
            left += reversed(stage.parts)
        else:
            yield stage


class Concat(Combine[T]):
    flat: bool = False  # Whether the `concat`s that it was given were replaced by their inputs.
    traits = Traits(Flow.MERGE, keeps_values=True)

    @property
    def signature(self) -> str:
        return f"concat({len(self.parts)}{', indexed' * self.indexed})"

    def length(self, query: LengthQuery) -> int | None:
        return None if (lengths := self.lengths(query)) is None else sum(lengths)

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        await self.list_inputs(ctx)
        first, start, *later = cursor or (0, None)
        skips: tuple[CursorWithSkips, ...] = ()  # Of earlier inputs, which a buffer may read again.
        for number in range(first, len(self.parts)):
            position = None
            async for value, position, origin in ctx.open(self.parts[number], start):
                own = (number, position, *later) if later else (number, position)
                yield value, AfterEnd(own, skips) if skips else own, origin
            if ctx.drain.asked:
                return
            skips = (*skips, *final_marks(ctx, self.parts[number]))[-_MOST_MARKS:]
            if ctx.journal is not None:
                ctx.journal.event(0, position)
            start = later.pop(0) if later else None

    def rewind(self, back: Rewind, cursor: Cursor, used: Used) -> Cursor:
        return rewound_in_turn(back, cursor, used, back.input)


class ConcatIndexed(Indexed[T], Concat[T]):
    async def index(self, ctx: Context) -> Index[T]:
        # Its cursor is only a position, so flattening changes nothing but the inner ones' stats.
        parts = list(unnested(self.parts) if self.number > _MAX_NESTING else self.parts)
        indexes = [await nearest_index(part, ctx) for part in parts]
        starts = list(accumulate((index.size for index in indexes), initial=0))

        async def items(ctx: Context, picks: Picks) -> Items[T]:
            opened: dict[int, Items[T]] = {}
            router = _PositionRouter(picks, starts)
            for block in picks.blocks():
                for number in router.route(block):
                    if number not in opened:
                        opened[number] = ctx.open(parts[number], router.picks_of(number))
                    if (item := await anext(opened[number], None)) is None:
                        return  # It is being drained.
                    yield item
                if ctx.pacer.due():
                    await ctx.pacer.pause()

        def runs(length: int | None) -> Layout:
            return Layout.joined([index.in_runs(length) for index in indexes])

        pairs = zip(indexes, starts, strict=False)
        clusters = tuple((at + a, at + b) for index, at in pairs for a, b in index.clusters)
        return Index(starts[-1], items=items, runs=runs, clusters=clusters)


class _PositionRouter:
    """Gives each input the wanted positions that fall within it.

    Normally the blocks are walked once, and each input's part is queued for it. An input that looks
    ahead empties its queue, and from then on walks the blocks by itself: to serve it from the one
    walk, the other inputs' queues would have to grow without bound.
    """

    def __init__(self, picks: Picks, starts: list[int]) -> None:
        self._picks = picks
        self._starts = np.array(starts, np.uint64)
        self._blocks_routed = 0
        self._queues: defaultdict[int, deque[Block]] = defaultdict(deque)
        self._walking_alone: set[int] = set()

    def route(self, block: Block) -> list[int]:
        """Queue each input's part of the block. Returns the input of each position."""
        owners = self._owners(block)
        order = np.argsort(owners, kind="stable")
        numbers, firsts = np.unique(owners[order], return_index=True)
        for number, own in zip(numbers.tolist(), np.split(order, firsts[1:]), strict=False):
            if number not in self._walking_alone:
                self._queues[number].append(self._within(number, block.where(own)))
        self._blocks_routed += 1
        return list(owners.tolist())

    def picks_of(self, number: int) -> Picks:
        first_block, unclaimed = self._blocks_routed - 1, [self._queues[number]]

        def blocks() -> Iterator[Block]:
            start = first_block
            if unclaimed:  # Only the first call gets the queue. A `zip` makes one for each input.
                queue = unclaimed.pop()
                while queue:
                    yield queue.popleft()
                self._walking_alone.add(number)
                start = self._blocks_routed
            for block in islice(self._picks.blocks(), start, None):
                yield self._within(number, block.where(self._owners(block) == number))

        return Picks(blocks)

    def _owners(self, block: Block) -> Any:
        return np.searchsorted(self._starts, block.positions, side="right") - 1

    def _within(self, number: int, block: Block) -> Block:
        return block._replace(positions=block.positions - self._starts[number])
