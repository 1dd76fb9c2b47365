"""The base of the indexed readers of Parquet and Arrow, whose index counts the rows of each group.

A row can't be read without its group. So the wanted rows are taken a window at a time, each group
is read once for a window, and the latest groups are kept.
"""

import sys
from abc import abstractmethod
from asyncio import Lock
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from asyncpipe.engine.ahead import for_each
from asyncpipe.engine.concurrency.queue import Queue
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Items, Origin
from asyncpipe.engine.log import logger
from asyncpipe.formats.record_index import Array
from asyncpipe.formats.row_groups import GroupRows
from asyncpipe.ops.indexed import Block, Index, Picks
from asyncpipe.ops.layout import Layout
from asyncpipe.ops.records.catalog import Catalog, by_value
from asyncpipe.ops.records.stage import IndexedReader, origins_of
from asyncpipe.storage.client import Stream
from asyncpipe.storage.file import File
from asyncpipe.storage.seeking import stream_for

Row: TypeAlias = dict[str, Any]
LoadGroup: TypeAlias = Callable[[int, int], Awaitable[GroupRows]]  # By its number and its rows.

_MIXED_GROUPS = 4
_KEPT_BYTES = 512 << 20
_KEPT_FOOTERS = 16
_WINDOW_ROWS, _MOST_WINDOW_ROWS = 4096, 1 << 20
_CHUNK_ROWS, _CHUNK_BYTES = 512, 256 << 10  # Making Python objects holds the GIL.
_REREADS_TO_WARN = 32


class _AllGroups:
    """All files' row groups that have rows, in order."""

    def __init__(self, catalog: Catalog) -> None:
        found = [
            (n, *g)
            for n, part in enumerate(catalog.parts)
            for g in part.index.about.get("groups", ())
        ]
        columns = np.array(found, np.int64).reshape(-1, 4).T
        self.owners, self.numbers, self.rows, self.sizes = columns
        self.starts = np.minimum(np.cumsum(np.append(0, self.rows)), len(catalog))

    def of(self, positions: Array) -> Array:
        return np.asarray(np.searchsorted(self.starts, positions.astype(np.int64), "right") - 1)


class IndexedGroups(IndexedReader[Row]):
    """A scan sets `about["groups"]`: the number, the rows and the bytes of each that has rows."""

    files_at_once = 32

    @property
    @abstractmethod
    def group_names(self) -> tuple[str, str]:
        """What the format calls one group, and several."""

    @abstractmethod
    async def open_groups(self, stream: Stream, about: dict[str, Any]) -> LoadGroup:
        """Opens a file whose index has this `about`."""

    async def recipe(self, ctx: Context) -> Callable[[File], object]:
        """To skip damaged groups, the scan has to read them all. A folder may give a column."""
        options = self.signature, self.on_error != "raise"
        return lambda file: (options, sorted(file.partition.values if file.partition else ()))

    def layout_of(self, catalog: Catalog, length: int | None) -> Layout:
        """A shorter run would cost as much as its whole group."""
        return Layout(_AllGroups(catalog).starts, _MIXED_GROUPS)

    def index_of(self, catalog: Catalog) -> Index[Row]:
        """Ranks that took rows in turn would each read every group."""
        return replace(super().index_of(catalog), clusters=((0, len(catalog)),))

    async def fetch(self, ctx: Context, catalog: Catalog, picks: Picks) -> Items[Row]:
        reader = _GroupReader(self, ctx, catalog)
        windows: Queue[Any] = Queue(sys.maxsize, reader.memory // 8, ctx.stats[self.name])
        with ctx.background() as scope:
            scope.spawn(windows.fill_and_end, reader.windows(picks))
            async for window, _, _ in ctx.closing(windows.items()):
                chunks = reader.chunks(window)
                while chunk := await ctx.threads.run(next, chunks, None):
                    for row, origin in chunk:
                        if ctx.drain.asked:
                            return
                        yield row, None, origin


class _RowWindow(NamedTuple):
    block: Block
    groups: Array  # Each row's.
    taken: dict[int, GroupRows | Exception]  # Each group's rows, in the order of their use.
    nbytes: int


class _GroupReader:
    def __init__(self, stage: IndexedGroups, ctx: Context, catalog: Catalog) -> None:
        self._stage = stage
        self._ctx = ctx
        self._catalog = catalog
        self._groups = _AllGroups(catalog)
        budget = ctx.stage_memory if ctx.input_budget is None else ctx.input_budget.memory
        self.memory = min(_KEPT_BYTES, budget // 2, ctx.stage_memory // 2)
        self._kept: OrderedDict[int, GroupRows] = OrderedDict()
        self._kept_bytes = 0
        self._given: Counter[int] = Counter()  # Of each kept group's rows.
        self._footers: OrderedDict[int, LoadGroup] = OrderedDict()
        self._opening: defaultdict[int, Lock] = defaultdict(Lock)
        self._read: set[int] = set()
        self._rereads = 0
        self._row_bytes = 0  # As measured. A group's stored size may be far below its decoded one.

    async def windows(self, picks: Picks) -> Items[_RowWindow]:
        for block in self._in_windows(picks):
            if len(block.positions):
                yield await self._take(block), None, ()
            elif self._ctx.pacer.due():
                await self._ctx.pacer.pause()

    def chunks(self, window: _RowWindow) -> Iterator[list[tuple[Row, Origin]]]:
        """Blocks."""
        catalog, total = self._catalog, len(window.groups)
        size = max(1, min(_CHUNK_ROWS, _CHUNK_BYTES * total // max(1, window.nbytes)))
        owners, _, numbers = catalog.locate(window.block.positions)
        origins = origins_of(self._ctx, catalog, window.block, owners, numbers)
        used: Counter[int] = Counter()
        for at in range(0, total, size):
            groups, chunk = window.groups[at : at + size].tolist(), list[tuple[Row, Origin]]()
            made: dict[int, Iterator[Row]] = {}
            counts = Counter(groups)
            for group, origin in zip(groups, origins, strict=False):
                try:
                    if group not in made:
                        if isinstance(taken := window.taken[group], Exception):
                            raise taken
                        made[group] = iter(taken.as_dicts(used[group], counts[group]))
                        used[group] += counts[group]
                    chunk.append((next(made[group]), origin))
                except Exception as error:
                    yield from [chunk] if chunk else []
                    part = catalog.parts[self._groups.owners[group]]
                    raise self._stage.located(error, part, origin)  # noqa: B904
            yield chunk

    def _in_windows(self, picks: Picks) -> Iterator[Block]:
        """Short ones while their groups can all be kept, and else as long as memory allows."""
        held: list[Block] = []
        touched, count = set[int](), 0
        groups = self._groups
        for block in picks.blocks():
            held.append(block)
            count += len(block.positions)
            touched.update(np.unique(groups.of(block.positions)).tolist())
            numbers = list(touched)
            stored, rows = int(groups.sizes[numbers].sum()), int(groups.rows[numbers].sum())
            row_bytes = max(1, self._row_bytes, stored // max(1, rows))
            is_near = len(touched) <= 2 * _MIXED_GROUPS or rows * row_bytes <= self.memory
            most = min(
                _WINDOW_ROWS if is_near else _MOST_WINDOW_ROWS, self.memory // 2 // row_bytes
            )
            if count >= most:
                whole, most = _joined(held), max(1, most)
                yield from (whole.where(slice(at, at + most)) for at in range(0, count, most))
                held, touched, count = [], set(), 0
            else:
                yield block.where(slice(0))  # So that the loop gets its turn.
        if count:
            yield _joined(held)

    async def _take(self, block: Block) -> _RowWindow:
        groups, threads = self._groups.of(block.positions), self._ctx.threads
        rows = block.positions.astype(np.int64) - self._groups.starts[groups]
        taken: dict[int, GroupRows | Exception] = {}

        async def take(job: tuple[int, Array]) -> None:
            group, own = job
            try:
                whole = self._kept.get(group) or await self._load(group)
                self._keep(group, whole, len(own))
                taken[group] = await threads.run(whole.take, rows[own])
            except Exception as error:
                taken[group] = error

        # Those that are kept go first, or the others would push them out.
        jobs = sorted(by_value(groups), key=lambda job: job[0] not in self._kept)
        await for_each(self._ctx, jobs, take, self._ctx.scaled(_MIXED_GROUPS))
        size = sum(each.nbytes for each in taken.values() if isinstance(each, GroupRows))
        self._row_bytes = size // len(rows)
        return _RowWindow(block, groups, taken, size + 32 * len(rows))

    def _keep(self, group: int, whole: GroupRows, given: int) -> None:
        kept = self._kept
        self._kept_bytes += 0 if group in kept else whole.nbytes
        kept[group] = whole
        kept.move_to_end(group)
        self._given[group] += given
        if self._given[group] == self._groups.rows[group]:  # Most likely each row has come once.
            self._drop(group)
        while self._kept_bytes > self.memory and len(kept) > 2 * _MIXED_GROUPS:
            self._drop(next(iter(kept)))

    def _drop(self, group: int) -> None:
        self._kept_bytes -= self._kept.pop(group).nbytes
        del self._given[group]

    async def _load(self, group: int) -> GroupRows:
        self._rereads += group in self._read
        self._read.add(group)
        if self._rereads > _REREADS_TO_WARN and self._ctx.memo.first_time(
            f"rereads {self._stage.name}"
        ):
            one, several = self._stage.group_names
            logger.warning(
                "Stage '%s' reads the same %s again and again, since the rows that it is "
                'asked for are scattered over more than it can keep. Use shuffle(block="auto"), '
                "which goes by %s.",
                *(self._stage.name, several, one),
            )
        load = await self._footer(int(self._groups.owners[group]))
        return await load(int(self._groups.numbers[group]), int(self._groups.rows[group]))

    async def _footer(self, owner: int) -> LoadGroup:
        async with self._opening[owner]:
            if (opened := self._footers.pop(owner, None)) is None:
                found, ctx = self._catalog.parts[owner].found, self._ctx
                assert found.info is not None
                stream = stream_for(ctx, ctx.stats[self._stage.name], found.file, found.info)
                about = self._catalog.parts[owner].index.about
                opened = await self._stage.open_groups(stream, about)
            self._footers[owner] = opened
        if len(self._footers) > _KEPT_FOOTERS:
            self._footers.popitem(last=False)
        return opened


def _joined(blocks: list[Block]) -> Block:
    positions, draws, _ = zip(*blocks, strict=True)
    return Block(np.concatenate(positions), None if draws[0] is None else np.concatenate(draws))
