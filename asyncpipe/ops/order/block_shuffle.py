"""Shuffling an index by blocks: runs of items that are read together.

The blocks are permuted, and each few of them make a window, whose items are permuted again. A rank
takes one stretch of the permuted blocks, so no other rank reads them.
"""

from dataclasses import replace
from functools import lru_cache, partial
from typing import Literal

import numpy as np

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import T
from asyncpipe.engine.randomness import Permutation, Positions, derive
from asyncpipe.engine.traits import Flow, Order, Traits
from asyncpipe.ops.indexed import Block, Index, View
from asyncpipe.ops.layout import Layout
from asyncpipe.ops.seeded import Seeded


class PermuteBlocks(View[T], Seeded[T]):
    block: int | Literal["auto"]
    buffer: int | None

    traits = Traits(Flow.REORDER, Order.SHUFFLED, keeps_values=True)

    @property
    def signature(self) -> str:
        seed = "" if self.seed is None else f", seed={self.seed}"
        return f"shuffle({self.buffer}, block={self.block!r}{seed})"

    async def rearrange(self, ctx: Context, index: Index[T]) -> Index[T]:
        length = None if self.block == "auto" else self.block
        runs = await ctx.threads.run(index.in_runs, length)
        order = await ctx.threads.run(_BlockOrder, runs, self.order_key(ctx), self.buffer)

        def share(first: int, size: int) -> Index[T]:
            resolve = partial(order.resolve, first, first + size)
            view = index.through(size, lambda at: at)
            return replace(view, resolve=lambda block: index.resolve(resolve(block)))

        return replace(share(0, index.size), share=share, clusters=((0, index.size),))


class _BlockOrder:
    def __init__(self, runs: Layout, key: int, buffer: int | None) -> None:
        self._runs = runs
        lengths = np.diff(runs.starts)
        filled = np.flatnonzero(lengths)
        self._blocks = filled[Permutation(key, len(filled))(np.arange(len(filled), dtype="u8"))]
        # Where each block begins, and the last one ends, once they are permuted.
        self._edges = np.cumsum(np.append(0, lengths[self._blocks]))
        typical = max(1, int(self._edges[-1]) // max(1, len(filled)))
        self._mixed = runs.mixed if buffer is None else max(1, round(buffer / typical))
        self._permutation = lru_cache(2)(
            lambda low, high: Permutation(derive(key, low), high - low)
        )

    def resolve(self, first: int, end: int, block: Block) -> Block:
        """For the items from `first` to `end` of the permuted blocks. No window reaches beyond."""
        places = block.positions.astype(np.int64) + first
        windows = self._slots(places) // self._mixed
        for window in np.unique(windows).tolist():
            slot, own = window * self._mixed, windows == window
            low = max(first, int(self._edges[slot]))
            high = min(end, int(self._edges[min(slot + self._mixed, len(self._blocks))]))
            within = self._permutation(low, high)((places[own] - low).astype(np.uint64))
            places[own] = within.astype(np.int64) + low
        slots = self._slots(places)
        stored = self._runs.starts[self._blocks[slots]] + places - self._edges[slots]
        positions = self._runs.positions_at(stored)
        groups = windows << 32 | slots % self._mixed
        return Block(positions.astype(np.uint64), block.draws, groups)

    def _slots(self, places: Positions) -> Positions:
        return np.asarray(np.searchsorted(self._edges, places, "right") - 1)
