"""A weighted blend of inputs."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

from asyncpipe import arguments
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items, locate
from asyncpipe.engine.randomness import derive, hash64
from asyncpipe.engine.stage import Count
from asyncpipe.ops.combine import Combine

T = TypeVar("T")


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
