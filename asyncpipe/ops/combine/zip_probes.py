"""The stages that the planner puts into a `zip`'s inputs. None changes a value or a cursor."""

from collections import deque
from dataclasses import dataclass
from typing import Any, TypeVar

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import (
    Cursor,
    Items,
    Origin,
    identity,
    locate,
    numbers_within,
    with_input_moved,
)
from asyncpipe.engine.stage import Probe, without_probes
from asyncpipe.errors import UsageError
from asyncpipe.ops.sources.foreign_state import mark

T = TypeVar("T")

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
_MAX_LEAD = 100_000  # Of one input over another, as far as a `Witness` remembers.
_MAX_HELD = 32  # Items that a `SameItems` keeps for the other input.


def passed(ctx: Context, zip_name: str, number: int) -> deque[Origin]:
    return ctx.once(("passed", zip_name, number), deque)


@dataclass(frozen=True, eq=False)
class CountItems(Probe[T]):
    """Tells the `zip` which samples have entered the last stages of an input."""

    zip_name: str
    part: int

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        origins = passed(ctx, self.zip_name, self.part)
        async for item in ctx.input(cursor):
            origins.append(identity(item[2]))
            yield item


@dataclass(frozen=True, eq=False)
class Renumber(Probe[T]):
    """Between two of these, a stage's copy sees the first copy's origins and draws as it does."""

    shift: int

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        shift = 0 if ctx.in_format_2_epoch else self.shift
        async for value, position, origin in ctx.input(cursor):
            yield value, position, with_input_moved(origin, shift)


@dataclass(frozen=True, eq=False)
class Witness(Probe[T]):
    """Raises if two copies of a stage, at any distance, follow one sample with different ones."""

    zip_name: str
    pair: tuple[bytes, int, int]  # The stage's token and the two inputs.

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        following: dict[Any, Any] = ctx.once(("following", self.zip_name, self.pair), dict)
        skipped: set[Origin] = ctx.once(("first skips", self.zip_name, self.pair), set)
        stage, first_input = without_probes(self.upstream), self.upstream.input
        last: Any = ctx.laps if cursor is None else None
        async for item in ctx.input(cursor):
            now = numbers_within(item[2], first_input)
            if last is None:  # After a resume: it has no sample to set its first skips beside.
                log = ctx.once(("skips", stage.name), list[tuple[int, ...]])
                skipped.update(numbers_within(("", "", *e[1:]), first_input) for e in log)
                if not skipped.isdisjoint((*following, *following.values())):
                    raise locate(UsageError(DIVERGED), self.zip_name, None, None)
            if skipped and now in skipped:
                raise locate(UsageError(DIVERGED), self.zip_name, None, None)
            if last in following:
                if following.pop(last) != now:
                    raise locate(UsageError(DIVERGED), self.zip_name, None, None)
            elif last is not None and len(following) < _MAX_LEAD:
                following[last] = now
            last = now
            yield item


@dataclass(frozen=True, eq=False)
class SameItems(Witness[T]):
    """Raises if two reads of an iterable differ in an item that its cursor's checksum covers."""

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        held: dict[Any, Any] = ctx.once(("held", self.zip_name, self.pair), dict)
        checksum = None
        async for item in ctx.input(cursor):
            if item[1][2] != checksum:
                value, (count, _, checksum, _), _ = item
                if (key := (count, *ctx.laps)) in held:
                    first, its_mark = held.pop(key)
                    # The other input's maps may have changed a shared object by now.
                    if first is not value and its_mark != mark(value):
                        raise locate(UsageError(_OTHER_ITEMS), self.zip_name, None, None)
                elif len(held) < _MAX_HELD:
                    held[key] = value, mark(value)
            yield item
