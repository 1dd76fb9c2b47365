"""Items by their position."""

from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Items, T
from asyncpipe.engine.rewind import Rewind
from asyncpipe.engine.stage import LengthQuery, Stage, UnaryStage
from asyncpipe.engine.traits import Flow, Order, Runs, Traits
from asyncpipe.engine.used import Used
from asyncpipe.ops.indexed import Index, View


class Take(UnaryStage[T]):
    count: int
    traits = Traits(Flow.SLICE, keeps_values=True)

    @property
    def signature(self) -> str:
        return f"take({self.count}{', indexed' * self.indexed})"

    def length(self, query: LengthQuery) -> int | None:
        length = self.upstream.length(query)
        return None if length is None else min(length, self.count)

    def endless_stage(self, read_whole: bool) -> None:
        return None

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        taken, position = cursor or (0, None)
        if taken == self.count:
            return
        async for value, after, origin in ctx.input(position):
            taken += 1
            yield value, (taken, after), origin
            if taken == self.count:
                return

    def rewind(self, back: Rewind, cursor: Cursor, used: Used) -> Cursor:
        taken, position = cursor or (0, None)
        used = used.before(self.count - taken)
        return taken + used.count, back.input(position, used)

    def input_cursor(self, cursor: Cursor) -> Cursor:
        return cursor[1]


class TakeIndexed(View[T], Take[T]):
    async def rearrange(self, ctx: Context, index: Index[T]) -> Index[T]:
        return index.stretch(0, min(index.size, self.count))


class Skip(UnaryStage[T]):
    count: int
    traits = Traits(Flow.SLICE, keeps_values=True)

    @property
    def signature(self) -> str:
        return f"skip({self.count}{', indexed' * self.indexed})"

    def length(self, query: LengthQuery) -> int | None:
        length = self.upstream.length(query)
        return None if length is None else max(0, length - self.count)

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        to_drop = self.count if cursor is None else 0
        async for item in ctx.input(cursor):
            if to_drop:
                to_drop -= 1
            else:
                yield item

    def rewind(self, back: Rewind, cursor: Cursor, used: Used) -> Cursor:
        return back.input(cursor, Used((0, self.count if cursor is None else 0)).then(used))

    def input_cursor(self, cursor: Cursor) -> Cursor:
        return cursor


class SkipIndexed(View[T], Skip[T]):
    async def rearrange(self, ctx: Context, index: Index[T]) -> Index[T]:
        return index.stretch(first := min(index.size, self.count), index.size - first)


class Pick(View[T]):
    """For `pipe[position]`. It is empty if the position, which may be negative, is out of range."""

    position: int

    traits = Traits(Flow.SLICE, keeps_values=True)
    signature = None

    async def rearrange(self, ctx: Context, index: Index[T]) -> Index[T]:
        size = int(-index.size <= self.position < index.size)
        return index.through(size, lambda at: at + self.position % index.size)


def require_fixed_cut(last: Stage[Any], call: str, has_other_part: bool) -> None:
    """Refuses to split shuffled data by `take` and `skip`: the parts would mix in later epochs.

    A `skip` with no matching `take` is allowed if, say, a `batch` lies between it and the shuffle.
    It most likely skips steps that an earlier run has trained on.
    """
    stage, culprit = last, None
    while _keeps_the_order(stage):
        (stage,) = stage.inputs
    if call == "skip" and stage.traits.shuffles:
        culprit = stage
    elif has_other_part:
        culprit = next(filter(_changes_the_order, stage.chain()), None)
    if culprit is not None:
        raise ValueError(
            f"'{culprit.name}' gives a new order each epoch, so what skip() leaves out in one "
            "epoch it gives in the next, and a validation set from take() would leak into "
            'training. For fixed parts use split({"train": 0.9, "val": 0.1}), and shuffle '
            "after it. If this is meant, pass after_shuffle=True to skip()."
        )


def _keeps_the_order(stage: Stage[Any]) -> bool:
    traits = stage.traits
    in_line = traits.flow in (Flow.ONE_TO_ONE, Flow.FILTER, Flow.SLICE, Flow.SHARD)
    return len(stage.inputs) == 1 and (traits.maps or (in_line and not traits.varies))


def _changes_the_order(stage: Stage[Any]) -> bool:
    """Whether its order is sure to differ by epoch. That of a user's generator only might."""
    traits = stage.traits
    by_itself = traits.runs is Runs.NOTHING and not stage.indexed
    return traits.shuffles or (traits.order is Order.VARIES and by_itself)
