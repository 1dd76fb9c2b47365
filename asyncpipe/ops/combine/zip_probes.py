"""The stages that the planner puts into a `zip`'s inputs. None changes a value or a cursor."""

from collections import deque
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import (
    Cursor,
    Items,
    Origin,
    T,
    identity,
    locate,
    numbers_within,
    with_input_moved,
)
from asyncpipe.engine.stage import Probe, without_probes
from asyncpipe.errors import UsageError
from asyncpipe.ops.sources.foreign_state import item_checksum

UNRELATED = "If it does not matter which items meet, pass paired=False."
DIVERGED = (
    "its inputs read one pipeline twice, and got other samples the second time. A fault has come "
    "and gone, or a function chooses by something other than its item and ap.rng(). Read it once, "
    f"as in p.map(lambda x: (x, f(x))). {UNRELATED}"
)
_OTHER_ITEMS = (
    "its inputs read one iterable twice, and it gave other items the second time. Read it once, as "
    "in p.map(lambda x: (x, f(x))), or seed what makes its order. If the items differ only in "
    f"form, as by augmentation, pass verify=False to ap.source(). {UNRELATED}"
)
# How many samples, and values, a check remembers until the other input reaches them.
_MAX_LEAD, _MAX_HELD = 100_000, 32


def entered_samples(ctx: Context, zip_name: str, number: int) -> deque[Origin]:
    """The samples that are in the last stages of that input, oldest first."""
    return ctx.once(("entered_samples", zip_name, number), deque)


class NoteEntries(Probe[T]):
    """Tells the `zip` which samples have entered the last stages of an input."""

    zip_name: str
    part: int

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        origins = entered_samples(ctx, self.zip_name, self.part)
        async for item in ctx.input(cursor):
            origins.append(identity(item[2]))
            yield item


class Renumber(Probe[T]):
    """Shifts the source's number in origins. With one on each side, the second copy of a stage sees
    the same origins as the first copy, and so gets the same numbers from `ap.rng()`."""

    shift: int

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        shift = 0 if ctx.in_format_2_epoch else self.shift
        async for value, position, origin in ctx.input(cursor):
            yield value, position, with_input_moved(origin, shift)


class CheckSameSamples(Probe[T]):
    """Raises if two copies of a stage give different samples.

    One input may be far ahead of the other, or have resumed elsewhere. So positions are not
    compared: each copy notes which sample followed which, and the other must find the same.
    """

    zip_name: str
    pair: tuple[bytes, int, int]  # The stage's token and the two inputs.

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        following: dict[Any, Any] = ctx.once(("following", self.zip_name, self.pair), dict)
        skipped: set[Origin] = ctx.once(("first skips", self.zip_name, self.pair), set)
        stage, first_input = without_probes(self.upstream), self.upstream.input
        last: Any = ctx.laps if cursor is None else None
        async for item in ctx.input(cursor):
            now = numbers_within(item[2], first_input)
            agree = True
            # The first sample after a resume follows no known one. What was skipped on the way to
            # it is compared instead: the other copy must not give those samples.
            if last is None:
                log = ctx.skip_log(stage.name)
                skipped.update(numbers_within(("", "", *e[1:]), first_input) for e in log)
                agree = skipped.isdisjoint((*following, *following.values()))
            elif last in following:
                agree = following.pop(last) == now
            elif len(following) < _MAX_LEAD:
                following[last] = now
            if not agree or (skipped and now in skipped):
                raise locate(UsageError(DIVERGED), self.zip_name)
            last = now
            yield item


class CheckSameValues(CheckSameSamples[T]):
    """Raises if two reads of an iterable give different values.

    It compares only the few items at which the source updates the checksum in its cursor.
    """

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        held: dict[Any, Any] = ctx.once(("held", self.zip_name, self.pair), dict)
        checksum = None
        async for item in ctx.input(cursor):
            if item[1][2] != checksum:
                value, (count, _, checksum, _), _ = item
                if (key := (count, *ctx.laps)) in held:
                    first, its_mark = held.pop(key)
                    # The other input's maps may have changed a shared object by now.
                    if first is not value and its_mark != item_checksum(value):
                        raise locate(UsageError(_OTHER_ITEMS), self.zip_name)
                elif len(held) < _MAX_HELD:
                    held[key] = value, item_checksum(value)
            yield item
