"""A weighted blend of inputs."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from asyncpipe import arguments
from asyncpipe.engine.context import Context
from asyncpipe.engine.crowd import FEW, InputBudget, MixState
from asyncpipe.engine.cursors import Revised
from asyncpipe.engine.items import Cursor, Items, locate
from asyncpipe.engine.randomness import derive, hash64
from asyncpipe.engine.stage import LengthQuery
from asyncpipe.engine.traits import Flow, Order, Traits
from asyncpipe.ops.combine.base import Combine
from asyncpipe.ops.combine.mix_budget import crowd_for

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Mix(Combine[T]):
    """Takes from whichever input is furthest behind its share, give or take a hashed part of one
    item. So the shares hold over any stretch, and the cursor is only each input's totals."""

    weights: tuple[float, ...]
    stop: str
    size: Callable[[Any], Any] | None

    @property
    def traits(self) -> Traits:
        flow = Flow.MERGE if self.stop == "all" else Flow.SLICE
        return Traits(flow, Order.VARIES, keeps_values=True, by_value=self.size is not None)

    @property
    def parts_read(self) -> Sequence[float]:
        return self.weights

    def tracker(self) -> None:
        """It hands on every item that it reads."""

    @property
    def signature(self) -> str:
        size = "" if self.size is None else f", size by {arguments.key_text(self.size)}"
        return f"mix({list(self.weights)}, stop={self.stop!r}{size})"

    def length(self, query: LengthQuery) -> int | None:
        if self.stop == "first" or (lengths := self.lengths(query)) is None:
            return None
        return sum(length for length, weight in zip(lengths, self.weights, strict=True) if weight)

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        await self.survey(ctx)
        base = cursor.whole() if isinstance(cursor, Revised) else cursor
        totals = list(base or [(0, 0, None)] * len(self.parts))  # Items, their size, the cursor.
        seeds = [derive(*ctx.key, self.number, number) for number in range(len(self.parts))]

        def due(number: int) -> float:
            items, size, _ = totals[number]
            jitter = hash64(seeds[number], items) / 2**64 * (size / items if items else 1)
            return float((size + jitter) / self.weights[number])

        dues = [(due(number), number) for number, weight in enumerate(self.weights) if weight]
        table = MixState(sum(self.weights), ctx.seat)
        crowd = crowd_for(self, ctx) if ctx.seat is None else ctx.seat.crowd
        wide = len(totals) > FEW
        changes: list[tuple[int, Cursor]] = []
        base = tuple(totals)
        inputs = {}
        for _, n in dues:
            own = (
                ctx
                if crowd is None
                else ctx.for_input(InputBudget(crowd, table, n, self.weights[n]))
            )
            inputs[n] = own.open(self.parts[n], totals[n][2])
            if ctx.pacer.due():
                await ctx.pacer.pause()
        heapq.heapify(dues)
        while dues:
            table.serving = number = dues[0][1]
            if table.turns and number in table.turns:
                table.turns.pop(number).set()
            item = await anext(inputs[number], None)
            table.serving = None
            if item is None:
                if self.stop == "first" and not ctx.drain.asked:
                    return
                heapq.heappop(dues)
                table.weight -= self.weights[number]
                continue
            value, position, origin = item
            try:
                size = 1 if self.size is None else arguments.length(self.size(value))
            except Exception as error:
                raise locate(error, self.name, origin, value) from error
            totals[number] = (totals[number][0] + 1, totals[number][1] + size, position)
            heapq.heapreplace(dues, (due(number), number))
            if not wide:
                yield value, tuple(totals), origin
                continue
            if len(changes) == len(totals):  # One copy for as many items as there are inputs.
                base, changes = tuple(totals), []
            changes.append((number, totals[number]))
            yield value, Revised(base, changes, len(changes)), origin
