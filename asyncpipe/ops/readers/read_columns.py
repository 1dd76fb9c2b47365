"""The base of the readers that give batches of columns, from any format that Arrow can decode.

`Interleave` reads the files' indexes, and gives their row groups as its records. Rows are taken
from those into a pool, which is cut into batches. Without `shuffle` a pool is one batch. With it,
a pool is a whole number of batches from several open groups, and is permuted. So what a pool holds
follows from the groups' lengths alone, and a resume fills only one pool again.
"""

from contextlib import aclosing
from dataclasses import field, replace
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np

from asyncpipe.engine.bands import Band
from asyncpipe.engine.concurrency.queue import Queue
from asyncpipe.engine.concurrency.tasks import Scope
from asyncpipe.engine.context import Context
from asyncpipe.engine.cursors import Between, CursorWithSkips
from asyncpipe.engine.dealing import WHOLE, Stripe
from asyncpipe.engine.items import (
    Cursor,
    Item,
    Items,
    Origin,
    PackedOrigin,
    checksum,
    identity,
    locate,
)
from asyncpipe.engine.lineage import PoolLineage, pool_order
from asyncpipe.engine.randomness import Permutation, derive
from asyncpipe.engine.replay import Point, WindowReader, other_samples, window
from asyncpipe.engine.skips import Skipper
from asyncpipe.engine.stage import Probe
from asyncpipe.engine.stats import StageCounters
from asyncpipe.engine.tracking import BufferTracker, Tracker, made_of
from asyncpipe.engine.traits import Flow, Order, Resume, Traits
from asyncpipe.errors import StateError
from asyncpipe.formats.columns import Columns, Nulls, as_batch, joined_rows
from asyncpipe.ops.batch.batching import Banded
from asyncpipe.ops.order.shard import stripes_for
from asyncpipe.ops.readers.interleave import Interleave, Takes, finished_files
from asyncpipe.ops.readers.open_groups import ArrowRows, FormCheck, OpenGroup, arrow_threads
from asyncpipe.ops.seeded import Seeded

_GROUPS_AHEAD, _BYTES_AHEAD = 4, 128 << 20
_UNEVEN = 0.03  # How far a cut between ranks may move to meet a group's end, as a part of a share.
_JOINED_ON_THE_LOOP = 1 << 20  # Bytes. For less, a thread would cost more than it saves.


class _PoolCursor(NamedTuple):
    """The cursor. Between two pools, only its first four fields are set."""

    window: Cursor = None  # From the oldest group that was open, to the last that has been opened.
    # Before the pool was filled: how many groups had been opened, and each open one's next row.
    opened: int = 0
    rows: tuple[tuple[int, int], ...] = ()
    forms: int | None = None  # See `FormCheck`.
    given: int = 0  # How many of the pool's batches lie before the cursor.
    band: tuple[int, ...] = ()  # The band that the pool was filled from.
    skipped: Cursor = ()  # While it was filled.


class _Pool(NamedTuple):
    columns: Columns
    rows: int
    origin: Origin  # Of its first row, with a checksum of all that it holds as the version.
    lineage: PoolLineage
    within: _PoolCursor
    after: _PoolCursor


class ReadColumns(Interleave[Any], Banded[Any], Seeded[Any]):
    """Its `records` are `ArrowRows`."""

    groups_name = "row groups"
    batch_size: int
    shuffle: int | None
    nulls: Nulls
    # Set in the copy that reads one file: the file's numbers, and this rank's part of it.
    of_file: tuple[tuple[int, ...], Stripe] = field(
        default=((), WHOLE), compare=False, kw_only=True
    )

    @property
    def traits(self) -> Traits:
        traits = replace(super().traits, flow=Flow.BATCH, gives_columns=True)
        if self.shuffle is None:
            return traits
        return replace(traits, order=Order.SHUFFLED, resume=Resume.BUFFERS)

    @property
    def options_text(self) -> str:
        """The end of a signature."""
        return f"batch_size={self.batch_size}, shuffle={self.shuffle}, nulls={self.nulls!r}"

    @property
    def resume_cost(self) -> str:  # type: ignore[override]
        refills = "" if self.shuffle is None else f", and fills its buffer of {self.shuffle:,} rows"
        return f"rereads its open {self.groups_name}{refills}"

    def tracker(self) -> Tracker:
        return _PoolTracker()

    def for_file(self, ctx: Context, file: tuple[int, ...]) -> tuple[Self, Takes | None]:
        stripe = stripes_for(self.name, ctx).get(file)
        takes = super().for_file(ctx, file)[1] if stripe is None else None
        return replace(self, of_file=(file[1:], stripe or WHOLE)), takes

    def own_groups(self, ctx: Context, groups: list[ArrowRows]) -> list[ArrowRows]:
        """This rank's part of all of a file's groups, in the order in which it reads them."""
        numbers, stripe = self.of_file
        groups = [group for group in groups if group.stop]
        if self.shuffle is not None:
            order = Permutation(derive(self.order_key(ctx), *numbers), len(groups))
            groups = [groups[n] for n in order(np.arange(len(groups), dtype=np.uint64)).tolist()]
        return _own(groups, stripe)

    async def run(self, ctx: Context, cursor: Cursor) -> Items[dict[str, Any]]:
        saved = _PoolCursor(*cursor or ())
        with ctx.background() as scope:
            filler = _PoolFiller(self, ctx, scope, saved)
            pools = filler.pools(from_start=cursor is None)
            if self.shuffle is not None:  # The next pool is filled while this one is given.
                ready: Queue[_Pool] = Queue(1, 1, StageCounters())
                scope.spawn(ready.fill_and_end, pools)
                pools = ready.items()
            given = saved.given
            async for pool, marks, _ in ctx.closing(pools):
                # Ranks that have split this band since the pool was filled split its batches.
                filled_from = Band(*pool.within.band)
                for start in range(given * self.batch_size, pool.rows, self.batch_size):
                    end, origin = start + self.batch_size, (*pool.origin, given)
                    given += 1
                    position = pool.within._replace(given=given) if end < pool.rows else pool.after
                    if self.band.takes_from(filled_from, origin):
                        plain = tuple(position)
                        marked = CursorWithSkips(plain, *marks) if marks[1] else plain
                        runs, seed = pool.lineage.runs, pool.lineage.seed
                        rows = PoolLineage(runs, seed, start, min(end, pool.rows))
                        yield as_batch(pool.columns, start, end), marked, PackedOrigin(origin, rows)
                given = 0
                del pool


def _own(groups: list[ArrowRows], stripe: Stripe) -> list[ArrowRows]:
    """A rank's stretch of a file that ranks share. It has whole groups if that is nearly even."""
    edges = [0, *accumulate(group.stop for group in groups)]

    def cut(part: int) -> int:
        even = edges[-1] * part // stripe.period
        nearest = min(edges, key=lambda edge: abs(edge - even))
        return nearest if abs(nearest - even) <= _UNEVEN * edges[-1] / stripe.period else even

    start, stop = cut(stripe.low), cut(stripe.high)
    own = []
    for group in groups:
        if max(start, 0) < min(stop, group.stop):
            own.append(replace(group, start=max(start, 0), stop=min(stop, group.stop)))
        start, stop = start - group.stop, stop - group.stop
    return own


class _Groups(Probe[ArrowRows]):
    """The row groups of a reader's files."""

    reader: ReadColumns

    def run(self, ctx: Context, cursor: Cursor) -> Items[ArrowRows]:
        return Interleave.run(self.reader, ctx, cursor)


class _PoolFiller:
    def __init__(self, stage: ReadColumns, ctx: Context, scope: Scope, saved: _PoolCursor) -> None:
        self._stage, self._ctx, self._saved = stage, ctx, saved
        self._skipper = Skipper(ctx, [stage], stage.on_error, shards=True)
        # Apart from the log of skipped files, which is written further ahead.
        self._skipper.log = ctx.once(("skipped rows", stage.name), list)
        ctx.skip_again.update(saved.skipped)
        groups = _Groups(stage.upstream, stage, name=stage.name)
        self._inputs = WindowReader(replace(stage, upstream=groups), ctx, saved.window)
        self._forms = FormCheck(saved.forms)
        self._open: list[OpenGroup] = []
        self._last: Point = self._inputs.end  # After the last group that has been opened.
        self._ahead: Queue[OpenGroup] = Queue(
            ctx.scaled(_GROUPS_AHEAD), min(ctx.stage_memory // 2, _BYTES_AHEAD), StageCounters()
        )
        scope.spawn(self._ahead.fill_and_end, self._open_each(scope))

    async def pools(self, from_start: bool) -> Items[_Pool]:
        """In place of its cursor, each has the log of skips and its length."""
        stage, ctx, log = self._stage, self._ctx, self._skipper.log
        size = -(-(stage.shuffle or 1) // stage.batch_size) * stage.batch_size
        before, first, key = self._saved, self._last, stage.order_key(ctx)
        while True:
            logged = CursorWithSkips(None, log, len(log))
            parts, origins, counts = await self._fill(size, is_refill=bool(before.given))
            if not parts:
                break
            last, forms = max(self._last, self._inputs.end, key=_count), self._forms.checksum
            within = before._replace(
                window=window(first, last),
                forms=forms,
                band=before.band or tuple(stage.band),
                skipped=Between(logged, logged._replace(length=len(log))),
            )
            for group in self._open if before.given else ():
                if not stage.band.takes(group.origin):
                    group.close()
            self._open = [group for group in self._open if not group.ended]
            first = self._open[0].before if self._open else last
            next_rows = tuple((group.number, group.row) for group in self._open)
            before = _PoolCursor(window(first, last), last[1], next_rows, forms)
            origin = (origins[0][0], f"{checksum(tuple(origins), 0):08x}", *identity(origins[0]))
            rows, seed = sum(counts), None
            if stage.shuffle is not None:
                seed = derive(key, *identity(origin)[1:])
                columns = await arrow_threads(ctx).run(_shuffled, parts, rows, seed)
            elif len(parts) > 1 and _bytes_in(parts) > _JOINED_ON_THE_LOOP:
                columns = await arrow_threads(ctx).run(joined_rows, parts)
            else:
                columns = joined_rows(parts)
            del parts
            lineage = PoolLineage(tuple(map(_run, origins, counts)), seed, 0, rows)
            yield _Pool(columns, rows, origin, lineage, within, before), (log, len(log)), ()
            del columns
        await self._skipper.finish(from_start)

    async def _fill(
        self, size: int, is_refill: bool
    ) -> tuple[list[Columns], list[Origin], list[int]]:
        """Up to `size` rows, in equal shares from the open groups: the parts, with each one's
        origin and length."""
        stage, skipper = self._stage, self._skipper
        width = 1 if stage.shuffle is None else stage.width
        parts, origins, counts, rows = [], [], [], 0
        while rows < size and await self._top_up(width):
            share = -(-(size - rows) // len(self._open))
            for group in self._open:
                end = min(size, rows + share)
                while rows < end and not group.ended:
                    origin = (*group.origin, group.row)
                    if self._ctx.skip_again and skipper.skips_again(origin):
                        group.close()
                    elif taken := await self._take(group, end - rows, is_refill):
                        parts.append(taken[0])
                        origins.append(origin)
                        counts.append(taken[1])
                        rows += taken[1]
            self._open = [group for group in self._open if not group.ended]
        return parts, origins, counts

    async def _top_up(self, width: int) -> bool:
        while len(self._open) < width:
            await self._ahead.wait()
            if (item := self._ahead.pop()) is None:
                break
            self._open.append(item[0])
            self._last = item[0].after
        return bool(self._open)

    async def _take(
        self, group: OpenGroup, most: int, is_refill: bool
    ) -> tuple[Columns, int] | None:
        """None if the rest of the group is skipped."""
        name, origin = self._stage.name, (*group.origin, group.row)
        try:
            taken = await group.take(most)
            self._forms.check(group)
        except Exception as error:
            located = locate(error, name, origin, group.file)
            try:
                if isinstance(located, StateError):
                    raise
                await self._skipper.skip_or_raise(located, name, origin)
            finally:
                del located  # Its traceback refers to this frame.
            if is_refill:
                raise StateError(other_samples(name)) from error
            group.close()
            return None
        self._skipper.in_a_row = 0
        return taken

    async def _open_each(self, scope: Scope) -> Items[OpenGroup]:
        stage, saved, stats = self._stage, self._saved, self._ctx.stats[self._stage.name]
        rows = dict(saved.rows)
        items = self._inputs.items(lambda number: number in rows or number >= saved.opened)
        async with aclosing(items):
            async for item in items:
                number = item[1][0][1]
                in_saved_pool = saved.given and number < self._inputs.length
                band = Band(*saved.band) if in_saved_pool else stage.band
                if band.takes((*item[2][:-1], item[0].first_row)):
                    row = rows.get(number, item[0].start)
                    yield OpenGroup(self._ctx, stats, scope, item, row, stage.nulls), None, ()


def _count(point: Point) -> int:
    return point[1]


def _run(origin: Origin, rows: int) -> tuple[str, int, int, int, int]:
    """A part's origin ends with its group's first row in the file, and its own in that group."""
    return origin[0], origin[2], origin[3], origin[-2] + origin[-1], rows


def _bytes_in(parts: list[Columns]) -> int:
    return sum(column.nbytes for part in parts for column in part.values())


def _shuffled(parts: list[Columns], rows: int, seed: int) -> Columns:
    return joined_rows(parts, pool_order(rows, seed))


class _PoolTracker(BufferTracker):
    """A file is finished once it lies before the cursor's window."""

    def gave(self, item: Item[Any]) -> Origin:
        (first, *_), *_ = item[1].cursor if isinstance(item[1], CursorWithSkips) else item[1]
        origin = made_of(item[2], list(self.held.values()))
        if first[0] is not None:
            self.finish(*finished_files(first[0], self.held))
        return origin
