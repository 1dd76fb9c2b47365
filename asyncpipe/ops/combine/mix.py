"""A weighted blend of inputs."""

import heapq
from collections.abc import Callable
from typing import Any

from asyncpipe import arguments
from asyncpipe.engine import machine
from asyncpipe.engine.context import Context
from asyncpipe.engine.cursors import PatchedTuple
from asyncpipe.engine.items import Cursor, Items, T, locate
from asyncpipe.engine.mapping.steps import is_async
from asyncpipe.engine.mapping.tuning import FIRST_LIMIT
from asyncpipe.engine.mix_budget import (
    UNSHARED_INPUTS,
    InputBudget,
    MixBudget,
    MixState,
    max_idle_files,
)
from asyncpipe.engine.randomness import derive, hash64
from asyncpipe.engine.stage import LengthQuery
from asyncpipe.engine.traits import Flow, Order, Traits
from asyncpipe.ops.combine.base import Combine
from asyncpipe.ops.readers.interleave import Interleave
from asyncpipe.ops.transform.expand import Flatten
from asyncpipe.ops.transform.mapping import Map

_OPEN_FILE_BYTES = 2 << 20  # Its chunks and its connection's buffers.


class Mix(Combine[T]):
    """Takes from the input that is furthest behind its weight, with a random offset of up to one
    item. So the weights hold over any stretch, and the cursor needs only each input's totals."""

    weights: tuple[float, ...]
    stop: str
    size: Callable[[Any], Any] | None

    @property
    def traits(self) -> Traits:
        flow = Flow.MERGE if self.stop == "all" else Flow.SLICE
        return Traits(flow, Order.VARIES, keeps_values=True, by_value=self.size is not None)

    def reads_input(self, number: int) -> bool:
        return self.weights[number] > 0

    def tracker(self) -> None:
        """It needs none, since it hands on every item that it reads."""

    @property
    def signature(self) -> str:
        size = "" if self.size is None else f", size by {arguments.key_text(self.size)}"
        return f"mix({list(self.weights)}, stop={self.stop!r}{size})"

    def length(self, query: LengthQuery) -> int | None:
        if self.stop == "first" or (lengths := self.lengths(query)) is None:
            return None
        return sum(length for length, weight in zip(lengths, self.weights, strict=True) if weight)

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        await self.list_inputs(ctx)
        base = cursor.whole() if isinstance(cursor, PatchedTuple) else cursor
        totals = list(base or [(0, 0, None)] * len(self.parts))  # Items, their size, the cursor.
        seeds = [derive(*ctx.key, self.number, number) for number in range(len(self.parts))]

        def due(number: int) -> float:
            items, size, _ = totals[number]
            jitter = hash64(seeds[number], items) / 2**64 * (size / items if items else 1)
            return float((size + jitter) / self.weights[number])

        dues = [(due(number), number) for number, weight in enumerate(self.weights) if weight]
        state = MixState(sum(self.weights), ctx.input_budget)
        budget = self._budget(ctx) if ctx.input_budget is None else ctx.input_budget.mix_budget
        inputs = {}
        for _, n in dues:
            own = ctx.for_input(InputBudget(budget, state, n, self.weights[n])) if budget else ctx
            inputs[n] = own.open(self.parts[n], totals[n][2])
            if ctx.pacer.due():
                await ctx.pacer.pause()
        heapq.heapify(dues)
        base, changes = tuple(totals), list[tuple[int, Cursor]]()
        while dues:
            state.serving = number = dues[0][1]
            if number in state.waiting:
                state.waiting.pop(number).set()
            try:
                value, position, origin = await inputs[number].__anext__()
            except StopAsyncIteration:
                if self.stop == "first" and not ctx.drain.asked:
                    return
                heapq.heappop(dues)
                state.weight -= self.weights[number]
                continue
            finally:
                state.serving = None
            try:
                size = 1 if self.size is None else arguments.length(self.size(value))
            except Exception as error:
                raise locate(error, self.name, origin, value) from error
            items, total, _ = totals[number]
            totals[number] = (items + 1, total + size, position)
            heapq.heapreplace(dues, (due(number), number))
            if len(totals) <= UNSHARED_INPUTS:
                yield value, tuple(totals), origin
                continue
            if len(changes) == len(totals):  # So copying costs O(1) for each item.
                base, changes = tuple(totals), []
            changes.append((number, totals[number]))
            yield value, PatchedTuple(base, changes, len(changes)), origin

    def _budget(self, ctx: Context) -> MixBudget | None:
        """None if the inputs are few enough that they need not share."""
        stages = list(self.chain())
        memory = ctx.stage_memory * max(1, sum(stage.traits.looks_ahead for stage in stages))
        files = sum(stage.open_files for stage in stages if isinstance(stage, Interleave))
        files += sum(isinstance(stage, Flatten) for stage in stages)  # It may run a reader.
        maps = (stage for stage in stages if isinstance(stage, Map) and is_async(stage.fn))
        calls = sum(stage.concurrency or FIRST_LIMIT for stage in maps)
        too_large = files > UNSHARED_INPUTS and files * _OPEN_FILE_BYTES > memory
        in_pieces = too_large or files > max_idle_files()
        wide = sum(not stage.inputs for stage in stages) > UNSHARED_INPUTS
        if in_pieces or wide or calls > machine.open_files() // 2:
            return MixBudget(self.name, memory, files, in_pieces)
        return None
