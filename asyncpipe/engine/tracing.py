"""Runs a stage that keeps a journal, or that has arrears from a change of the pipeline."""

from collections.abc import Callable, Iterator
from contextlib import aclosing
from typing import Any, Protocol

from asyncpipe.engine.context import Context
from asyncpipe.engine.cursors import CursorWithSkips
from asyncpipe.engine.items import Cursor, Items, checksum, identity
from asyncpipe.engine.journal import Arrears, Journal, Key, MarkedCursor, Tracing
from asyncpipe.engine.traits import Flow, Skips, Traits
from asyncpipe.engine.used import Used
from asyncpipe.errors import StateError

_INDEXED = -1  # In place of a stage's number. The planner may swap the last indexed stages.
_TRIM_EVERY = 1 << 16
_OTHER_SAMPLES = (
    "After the change, stage '{}' gave other samples than the saved run did, so it is not known "
    "which have been delivered. A file has changed since, or only one of the runs skipped a "
    'sample, or a filter above it has changed. For a filter, add "filter" to allow=. If that is '
    "there already, move the new test into a filter of its own below that stage."
)


class Traced(Protocol):
    """A stage, as far as tracing needs one."""

    @property
    def name(self) -> str: ...
    @property
    def input(self) -> int: ...
    @property
    def number(self) -> int: ...
    @property
    def signature(self) -> str | None: ...
    @property
    def traits(self) -> Traits: ...
    @property
    def indexed(self) -> bool: ...
    @property
    def follows_index(self) -> bool: ...
    @property
    def rewinds(self) -> bool: ...
    def passes_cursor(self, world_size: int) -> bool: ...
    def chain(self) -> Iterator["Traced"]: ...
    def supervised(self, ctx: Context, cursor: Cursor) -> Items[Any]: ...


def key_of(stage: Traced, laps: tuple[int, ...]) -> Key:
    """A shard has the number of the stage above it, so that one gets another."""
    number = stage.number if stage.signature else -2 - stage.number
    return stage.input, _INDEXED if stage.indexed else number, *laps


def own_mark(cursor: Cursor, key: Key) -> MarkedCursor:
    """A stage such as `batch` hands on its input's cursor, so a mark may be another's."""
    return (
        cursor if type(cursor) is MarkedCursor and cursor.key == key else MarkedCursor(cursor, key)
    )


def traced(stage: Traced, ctx: Context, cursor: Cursor) -> Items[Any]:
    if stage.passes_cursor(world_size := ctx.rank_info.world_size):
        # A run on one rank has no shards, and its journals must join those of ranks that go on.
        keeps_all = stage.traits.one_to_one or (stage.traits.divides and world_size == 1)
        if keeps_all or ctx.tracing in (Tracing.OFF, Tracing.FILTERED):
            return stage.supervised(ctx, cursor)
        return _noting_kept(stage.supervised(ctx.for_tracing(Tracing.FILTERED), cursor))
    mark, journal = own_mark(cursor, key_of(stage, ctx.lap_numbers)), None
    tracing = Tracing.OFF if stage.follows_index else ctx.tracing
    # The checksum is for its arrears, so it needs none if it would hand those to its input.
    may_owe = bool(tracing) and not (stage.rewinds and stage.traits.in_line)
    sums = (may_owe and tracing > Tracing.DIRECT) or (bool(tracing) and _may_differ(stage))
    if sums or ctx.tracing is Tracing.FILTERED or (tracing and stage.rewinds):
        journal = Journal(mark.key, mark.given, ctx.tracing is Tracing.FILTERED)
    above = Tracing.NESTED if journal is not None and stage.rewinds else Tracing.OFF
    items = stage.supervised(ctx.for_tracing(above, journal if above else None), mark.cursor)
    if mark.arrears is not None:
        return _in_arrears(stage.name, ctx, items, mark, journal, sums)
    return items if journal is None else _marked(items, mark, journal, sums)


def after_arrears(
    usual: Callable[[Cursor], Items[Any]], fast: Callable[[Cursor], Items[Any]], cursor: Cursor
) -> Items[Any]:
    """For a `fast` way to read an index that takes only a plain position."""

    async def both(cursor: Cursor) -> Items[Any]:
        async with aclosing(usual(cursor)) as items:
            async for item in items:
                yield item
                if type(cursor := item[1]) is not MarkedCursor:
                    break
            else:
                return
        async with aclosing(fast(cursor)) as items:
            async for item in items:
                yield item

    return both(cursor) if type(cursor) is MarkedCursor else fast(cursor)


def _may_differ(stage: Traced) -> bool:
    """Whether it may give other items when it is read again, though no file has changed."""
    above = (each.traits for each in stage.chain())
    return any(traits.flow is Flow.FILTER or traits.skips is Skips.ON_ERROR for traits in above)


async def _noting_kept(items: Items[Any]) -> Items[Any]:
    slot: dict[int, Any] = {}  # Not a variable, which would keep each item alive.
    async with aclosing(items):
        async for slot[0] in items:
            mark = slot[0][1]
            while type(mark) is CursorWithSkips:
                mark = mark.cursor
            mark.journal.kept.append(mark.given - 1)
            yield slot.pop(0)


async def _marked(
    items: Items[Any], mark: MarkedCursor, journal: Journal, sums: bool
) -> Items[Any]:
    key, count, crc = mark.key, mark.given, (mark.crc or 0) if sums else None
    slot: dict[int, Any] = {}
    new = tuple.__new__  # It takes half the time that calling `MarkedCursor` does.
    async with aclosing(items):
        async for slot[0], cursor, origin in items:
            journal.count = count = count + 1
            if not count % _TRIM_EVERY:
                journal.keep_within_limit()
            crc = crc if crc is None else checksum(origin, crc)
            yield slot.pop(0), new(MarkedCursor, (cursor, key, count, crc, None, journal)), origin


async def _in_arrears(
    name: str,
    ctx: Context,
    items: Items[Any],
    mark: MarkedCursor,
    journal: Journal | None,
    sums: bool,
) -> Items[Any]:
    """Leaves out the items that are used. `pack` and `flat_map` cut those used in part."""
    assert mark.arrears is not None
    used, check, skips, _ = Arrears.unpacked(mark.arrears)
    checked_at, expected = check or (0, 0)
    end, count, crc = max(used.end, checked_at), mark.given, mark.crc or 0
    ctx.skip_again.update(skips)
    slot: dict[int, Any] = {}
    async with aclosing(items):
        async for slot[0], cursor, origin in items:
            if count >= end and journal is None:
                yield slot.pop(0), cursor, origin
                continue
            how, count, crc = count < end and used.at(count), count + 1, checksum(origin, crc)
            if journal is not None:
                journal.count = count
                if not count % _TRIM_EVERY:
                    journal.keep_within_limit()
            if count == checked_at and crc != expected:
                raise StateError(_OTHER_SAMPLES.format(name))
            if how is True:
                continue
            if how:
                sample = identity(origin)
                ctx.partly_used[sample] = ctx.partly_used.get(sample, Used()).then(how)
            if count < end or journal is not None:
                arrears = mark.arrears if count < end else None
                total = crc if sums or arrears else None
                cursor = MarkedCursor(cursor, mark.key, count, total, arrears, journal)
            yield slot.pop(0), cursor, origin
    if count < checked_at and not ctx.drain.asked:
        raise StateError(_OTHER_SAMPLES.format(name))
