"""The records of all of a reader's files in one row, with the errors and skips of its stream."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Origin, identity, locate, was_made_of_another
from asyncpipe.engine.skips import Skipper
from asyncpipe.errors import Error, FormatError, StorageError
from asyncpipe.formats.record_index import Array, Entries, RecordIndex, blank_entries, unpacked
from asyncpipe.formats.records import in_file
from asyncpipe.ops.readers.interleave import Interleave
from asyncpipe.ops.records.building import Build, IndexedFile, Scanner, is_never_skipped
from asyncpipe.ops.records.folder import IndexFolder
from asyncpipe.ops.seeded import shuffles_in
from asyncpipe.storage.file import File, as_file
from asyncpipe.storage.urls import redact, unsigned


@dataclass(frozen=True, slots=True)
class Part:
    """A file that has an index."""

    found: IndexedFile
    index: RecordIndex
    count: int
    value: Any  # As the reader was given it.
    origin: Origin


class Catalog:
    def __init__(self, folder: IndexFolder, parts: list[Part], fault: Error | None) -> None:
        self.folder = folder
        self.parts = parts
        self.fault = fault  # What the stream would raise after these records.
        self.starts = np.cumsum([0, *(part.count for part in parts)])
        self.stored_bytes = sum(part.found.info.size or 0 for part in parts if part.found.info)
        # No version, which would differ between copies of the data on several machines.
        known = sorted((p.origin[2:], unsigned(p.found.file.url), p.index.checksum) for p in parts)
        crc = zlib.crc32(ascii(([each[1:] for each in known], self.stored_bytes)).encode())
        self.summary = f"{len(self)} records in {len(parts)} files ({crc:08x})"
        self.has_made_files = any(was_made_of_another(part.origin[2:]) for part in parts)
        self._with_bad = [number for number, part in enumerate(parts) if len(part.index.bad)]

    def __len__(self) -> int:
        return int(self.starts[-1])

    def locate(self, positions: Array) -> tuple[Array, Array, Array]:
        """Each one's part, its row there, and its number in the file, which counts bad records."""
        positions = positions.astype(np.int64)
        owners = np.searchsorted(self.starts, positions, "right") - 1
        numbers = (rows := positions - self.starts[owners]).copy()
        for owner in np.intersect1d(owners, self._with_bad).tolist() if self._with_bad else ():
            own = owners == owner
            numbers[own] += np.searchsorted(self.parts[owner].index.bad, rows[own], "right")
        return owners, rows, numbers

    def entries(self, owners: Array, rows: Array) -> Entries:
        """Blocks."""
        found = blank_entries(len(rows))
        for owner, own in by_value(owners):
            try:
                found[own] = self.parts[owner].index.entries_at(rows[own])
            except (OSError, ValueError) as error:
                raise StorageError(
                    f"The index of {self.parts[owner].origin[0]} can no longer be read ({error}). "
                    "If it was deleted, a new pass or a resume builds it again."
                ) from error
        return unpacked(found)


def by_value(values: Array) -> Iterator[tuple[int, Array]]:
    """Each distinct value, with the places that have it."""
    order = np.argsort(values, kind="stable")
    distinct, firsts = np.unique(values[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, firsts[1:]), strict=False)


async def open_catalog(
    ctx: Context, stage: Interleave[Any], scanner: Scanner, recipe: Callable[[File], object]
) -> Catalog:
    """Indexes what has changed, and reports each skip as one run of the stream would."""
    listing = ctx.as_epoch_0().in_order_of(ctx) if shuffles_in(stage) else ctx.as_epoch_0()
    async with aclosing(stage.upstream.open(listing, None)) as items:
        inputs = [(value, origin) async for value, _, origin in items]
    files = await ctx.threads.run(_as_files, stage, inputs)
    on_error = stage.on_error
    if ctx.only_counts:
        ctx, on_error = ctx.untracked(ctx.rank_info), on_error if on_error == "raise" else id
    skipper = Skipper(ctx, [stage], on_error, shards=True)
    folder, parts, done = IndexFolder(ctx, scanner.indexing, files[0] if files else None), [], 0
    while done < len(files):
        for found in await Build(ctx, scanner, folder, recipe).run(files[done:]):
            (value, origin), index, done = inputs[done], found.index, done + 1
            version = "" if index is None else f"{index.checksum:08x}"
            origin = (redact(found.file.url), version, *identity(origin))
            count, fault = await _report(stage, skipper, found, value, origin)
            if index is not None:
                parts.append(Part(found, index, count, value, origin))
            if fault is not None:
                return Catalog(folder, parts, fault)
            if ctx.pacer.due():
                await ctx.pacer.pause()
    await skipper.finish(from_start=True)
    return await ctx.threads.run(Catalog, folder, parts, None)


def _as_files(stage: Interleave[Any], inputs: Sequence[tuple[Any, Origin]]) -> list[File]:
    files = []
    for value, origin in inputs:
        try:
            files.append(as_file(value, stage.storage))
        except TypeError as error:
            raise locate(error, stage.name, origin, value) from error
    return files


async def _report(
    stage: Interleave[Any], skipper: Skipper, found: IndexedFile, value: Any, origin: Origin
) -> tuple[int, Error | None]:
    """How many of the file's records the stream would give, and what it would then raise."""
    index, url, given = found.index, origin[0], 0
    bad = [] if index is None else list(zip(index.bad.tolist(), index.reasons, strict=True))
    count, ending = 0 if index is None else index.count, found.ending
    try:
        for before, (row, reason) in enumerate(bad):
            skipper.in_a_row, given = 0 if row > given else skipper.in_a_row, row
            record = (*origin, row + before)
            error = locate(in_file(url, reason), stage.name, record, value)
            await skipper.skip_or_raise(error, stage.name, (*record, 0))
            if skipper.ctx.pacer.due():
                await skipper.ctx.pacer.pause()
        skipper.in_a_row, given = 0 if count > given else skipper.in_a_row, count
        if ending is not None:
            if isinstance(ending, FormatError):
                ending.args = in_file(url, ending.args[0]).args
            record = (*origin, count + len(bad))
            error = locate(ending, stage.name, record if record[-1] else origin, value)
            if is_never_skipped(ending, stage.on_error):
                return count, error
            await skipper.skip_or_raise(error, stage.name, record, whole_file=True)
    except Error as error:
        return given, error
    return count, None
