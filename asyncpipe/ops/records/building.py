"""Finds or builds the indexes of many files at once, together with any other ranks."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Protocol

from asyncpipe.engine.ahead import for_each
from asyncpipe.engine.context import Context
from asyncpipe.engine.log import warn
from asyncpipe.engine.outages import is_systemic
from asyncpipe.engine.skips import OnError
from asyncpipe.errors import Error, FormatError, StorageError
from asyncpipe.formats.json_text import NotJsonLines
from asyncpipe.formats.record_index import (
    EnoughBadRecords,
    IndexWriter,
    RecordIndex,
    SpanTooLongError,
)
from asyncpipe.observe.progress import BytesBar
from asyncpipe.ops.records.folder import IndexFolder, IndexOptions, index_name
from asyncpipe.ops.records.workers import ScanWorkers
from asyncpipe.storage.backends.base import Info
from asyncpipe.storage.client import Stream
from asyncpipe.storage.file import File
from asyncpipe.storage.seeking import NotSeekableError, current_infos, stream_for
from asyncpipe.storage.urls import redact

_HEAD_BYTES = 16 << 10
_OPENED_PER_CALL = 256
_LOOKUPS = 64
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 2.0


@dataclass(slots=True)
class IndexedFile:
    file: File
    info: Info | None = None
    name: str = ""  # Of its index in the folder.
    index: RecordIndex | None = None  # If it has an `error` too, of the records before that.
    error: Exception | None = None  # One that may not recur, and so is not kept in the index.
    is_unfinished: bool = False  # Whether the scan has stopped at bad records that will raise.

    @property
    def ending(self) -> Exception | None:
        """What the stream would raise after the file's records."""
        if self.error is not None or self.index is None or self.index.ending is None:
            return self.error
        kind, text = self.index.ending
        return (NotJsonLines if kind == NotJsonLines.__name__ else FormatError)(text)


@dataclass(frozen=True)
class Scan:
    """What the scan of one file is given."""

    stream: Stream
    head: bytes
    index: IndexWriter
    workers: ScanWorkers


class Scanner(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def on_error(self) -> OnError: ...
    @property
    def indexing(self) -> IndexOptions: ...
    @property
    def files_at_once(self) -> int: ...

    async def scan(self, ctx: Context, scan: Scan) -> None: ...


def is_never_skipped(error: Exception, on_error: OnError) -> bool:
    needs_another_reader = isinstance(error, NotJsonLines) and on_error == "skip"
    return needs_another_reader or isinstance(error, (NotSeekableError, SpanTooLongError))


class Build:
    """`recipe` is all that decides a file's index beside its bytes. If None, nothing is kept."""

    def __init__(
        self, ctx: Context, stage: Scanner, folder: IndexFolder, recipe: Callable[[File], object]
    ) -> None:
        self._ctx = ctx
        self._stage = stage
        self._stats = ctx.stats[stage.name]
        self._folder = folder
        self._recipe = recipe
        self._files: list[IndexedFile] = []
        self._last = 0  # The number of the last file that is still needed.
        self._taken_by_others: list[int] = []

    async def run(self, files: Sequence[File]) -> list[IndexedFile]:
        """It may stop after a file whose error is likely to end the pass, and give fewer."""
        ctx = self._ctx
        infos = await current_infos(ctx, self._stats, files, self._is_fatal)
        self._files = [IndexedFile(file) for file in files[: len(infos)]]
        self._last = len(infos) - 1
        for at in range(0, len(infos), _OPENED_PER_CALL):
            await ctx.threads.run(self._open_kept, at, infos[at : at + _OPENED_PER_CALL])
        await for_each(ctx, self._missing(), self._find, _LOOKUPS)
        if missing := self._missing():
            await self._build_all(missing)
        return self._files[: self._last + 1]

    def _open_kept(self, first: int, infos: Sequence[Info | Error]) -> None:
        for number, info in enumerate(infos, first):
            each = self._files[number]
            if isinstance(info, Error):
                each.error = info
            else:
                version, recipe = f"{info.version} {info.size}", self._recipe(each.file)
                each.info, each.name = (
                    info,
                    index_name(each.file, version, recipe or self._stage.name),
                )
                each.index = self._folder.at_hand(each.name)
            self._note_faults(number)

    def _missing(self) -> list[int]:
        files = enumerate(self._files[: self._last + 1])
        return [number for number, each in files if each.index is None and each.error is None]

    def _is_keepable(self, each: IndexedFile) -> bool:
        return each.info is not None and each.info.has_version and bool(self._recipe(each.file))

    async def _find(self, number: int) -> bool:
        if self._is_keepable(each := self._files[number]):
            each.index = await self._folder.find(each.name)
            self._note_faults(number)
        return each.index is not None

    async def _build_all(self, missing: list[int]) -> None:
        """Each rank begins with its own share. Then it builds whatever nobody else has taken."""
        ctx, (rank, world_size) = self._ctx, self._ctx.rank_info
        sizes = {n: info.size or 0 for n in missing if (info := self._files[n].info)}
        own = [n for n in missing if n % world_size == rank]
        # Backwards, so as to meet a slow rank's own work as late as possible.
        others = [n for n in reversed(missing) if n % world_size != rank]
        others.sort(key=lambda n: (n - rank) % world_size)
        await ctx.threads.run(self._folder.sweep)
        label, pause = f"Indexing for {self._stage.name}", _FIRST_PAUSE
        with (
            closing(BytesBar(ctx, label, self._stage.indexing.progress)) as bar,
            closing(ScanWorkers(ctx, self._stage.name, sum(sizes.values()))) as workers,
        ):
            bar.advance(sum(sizes.values()), 0)

            async def build(number: int) -> None:
                await self._build(number, sizes[number], bar, workers)

            at_once = ctx.scaled(self._stage.files_at_once)
            await for_each(ctx, own, build, at_once)
            await for_each(ctx, others, build, at_once)
            while waiting := self._taken_by_others:
                await asyncio.sleep(pause := min(_LONGEST_PAUSE, 1.5 * pause))
                self._taken_by_others = []
                await for_each(ctx, waiting, build, at_once)

    async def _build(self, number: int, size: int, bar: BytesBar, workers: ScanWorkers) -> None:
        each = self._files[number]
        if number > self._last:
            return
        if not self._is_keepable(each):
            await self._scan(each, bar, workers)
        elif await self._find(number):
            bar.advance(0, size)
        else:
            async with self._folder.claim(each.name) as is_mine:
                if not is_mine:
                    self._taken_by_others.append(number)
                elif await self._find(number):
                    bar.advance(0, size)
                else:
                    await self._scan(each, bar, workers)
        self._note_faults(number)

    async def _scan(self, each: IndexedFile, bar: BytesBar, workers: ScanWorkers) -> None:
        assert each.info is not None
        ctx, folder, size = self._ctx, self._folder, each.info.size or 0
        stream = stream_for(ctx, self._stats, each.file, each.info)
        stream.cached = False  # No later read has the ranges of a scan.
        most_bad = 1 if self._stage.on_error == "raise" else ctx.max_skips
        with closing(IndexWriter(most_bad, lambda done: bar.advance(0, done))) as index:
            try:
                index.include(head := await stream.read(0, _HEAD_BYTES) if size else b"")
                await self._stage.scan(ctx, Scan(stream, head, index, workers))
            except EnoughBadRecords:
                each.is_unfinished = True
            except Exception as error:
                if type(error) in (FormatError, NotJsonLines):
                    index.ending = type(error).__name__, error.args[0]
                else:
                    each.error = error
            index.reach(size)
            is_whole = each.error is None and not each.is_unfinished
            if is_whole and self._is_keepable(each):
                each.index = await folder.keep(each.name, index.write_to)
                return
            each.index = await ctx.threads.run(folder.scratch.add, index.write_to)
        if is_whole:
            folder.scratch.indexes[each.name] = each.index
            if not each.info.has_version and ctx.memo.first_time(f"unversioned {self._stage.name}"):
                warn(
                    f"{redact(each.file.url)} and its likes are indexed anew by each loader: their "
                    "store gives no ETag or date, so a change could not be told. Use download()."
                )

    def _note_faults(self, number: int) -> None:
        each = self._files[number]
        is_bad = each.index is not None and len(each.index.bad) and self._stage.on_error == "raise"
        if is_bad or each.is_unfinished or ((error := each.ending) and self._is_fatal(error)):
            self._last = min(self._last, number)

    def _is_fatal(self, error: Exception) -> bool:
        if self._stage.on_error == "raise" or is_never_skipped(error, self._stage.on_error):
            return True
        may_be_an_outage = isinstance(error, StorageError) and error._fault is not None
        return may_be_an_outage or (isinstance(error, Error) and is_systemic(error))
