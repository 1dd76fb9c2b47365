"""Inputs one after another."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items
from asyncpipe.engine.stage import LengthQuery, Stage
from asyncpipe.engine.traits import Flow, Traits
from asyncpipe.ops.combine.base import Combine
from asyncpipe.ops.indexed import Block, Index, Indexed, Picks, size_of

T = TypeVar("T")

_NESTED = 32  # Each level costs time for each item, and several frames of the stack.


def unnested(stages: Sequence[Stage[Any]]) -> Iterator[Stage[Any]]:
    """With each `concat` among them replaced by its inputs, at any depth."""
    left = list(reversed(stages))
    while left:
        if isinstance(stage := left.pop(), Concat):
            left += reversed(stage.parts)
        else:
            yield stage


@dataclass(frozen=True, eq=False)
class Concat(Combine[T]):
    flat: bool = False  # Whether it has taken over the inputs of the `concat`s that it was given.
    traits = Traits(Flow.MERGE, keeps_values=True)

    @property
    def signature(self) -> str:
        return f"concat({len(self.parts)}{', indexed' * self.indexed})"

    def length(self, query: LengthQuery) -> int | None:
        return None if (lengths := self.lengths(query)) is None else sum(lengths)

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        await self.survey(ctx)
        first, start = cursor or (0, None)
        for number in range(first, len(self.parts)):
            items = ctx.open(self.parts[number], start if number == first else None)
            async for value, position, origin in items:
                yield value, (number, position), origin
            if ctx.drain.asked:
                return


@dataclass(frozen=True, eq=False)
class ConcatIndexed(Indexed[T], Concat[T]):
    async def index(self, ctx: Context) -> Index[T]:
        # Its cursor is only a position, so this shows in nothing but the stats of the inner ones.
        parts = list(unnested(self.parts) if self.number > _NESTED else self.parts)
        starts = [0]
        for part in parts:
            starts.append(starts[-1] + await size_of(part, ctx))

        async def items(ctx: Context, picks: Picks) -> Items[T]:
            opened: dict[int, Items[T]] = {}
            dealer = _Dealer(picks, starts)
            for block in picks.blocks():
                for number in dealer.deal(block):
                    if number not in opened:
                        opened[number] = ctx.open(parts[number], dealer.picks_of(number))
                    if (item := await anext(opened[number], None)) is None:
                        return  # It is being drained.
                    yield item
                if ctx.pacer.due():
                    await ctx.pacer.pause()

        return Index(starts[-1], items=items)


class _Dealer:
    """Gives each input its part of the wanted positions.

    An input that reads no further than it is asked gets them from one walk through the blocks. One
    that looks ahead walks on by itself, since keeping the others' for them would have no bound.
    """

    def __init__(self, picks: Picks, starts: list[int]) -> None:
        self._picks = picks
        self._starts = np.array(starts, np.uint64)
        self._dealt = 0
        self._hands: defaultdict[int, deque[Block]] = defaultdict(deque)
        self._alone: set[int] = set()

    def deal(self, block: Block) -> list[int]:
        """The input of each position."""
        owners = self._owners(block)
        order = np.argsort(owners, kind="stable")
        numbers, firsts = np.unique(owners[order], return_index=True)
        for number, own in zip(numbers.tolist(), np.split(order, firsts[1:]), strict=False):
            if number not in self._alone:
                self._hands[number].append(self._within(number, block.where(own)))
        self._dealt += 1
        return list(owners.tolist())

    def picks_of(self, number: int) -> Picks:
        first_block, hands = self._dealt - 1, [self._hands[number]]

        def blocks() -> Iterator[Block]:
            start = first_block
            if hands:  # Only the first reader gets the hand. A `zip` has one for each input.
                hand = hands.pop()
                while hand:
                    yield hand.popleft()
                self._alone.add(number)
                start = self._dealt
            for block in islice(self._picks.blocks(), start, None):
                yield self._within(number, block.where(self._owners(block) == number))

        return Picks(blocks)

    def _owners(self, block: Block) -> Any:
        return np.searchsorted(self._starts, block.positions, side="right") - 1

    def _within(self, number: int, block: Block) -> Block:
        return block._replace(positions=block.positions - self._starts[number])
