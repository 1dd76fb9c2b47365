"""The readers of Arrow IPC files and streams: by row, and by batch of columns."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.dealing import WHOLE
from asyncpipe.errors import FormatError, UsageError
from asyncpipe.formats.arrow.decoder import BatchDecoder, FetchedBatch
from asyncpipe.formats.arrow.file import ArrowFile, FoundBatch, StoredBatch
from asyncpipe.formats.arrow.messages import MessageHeader
from asyncpipe.formats.forward import ForwardReader
from asyncpipe.formats.records import BadRecord
from asyncpipe.ops.readers.interleave import Bookmark, Interleave, Records
from asyncpipe.ops.readers.open_groups import ArrowRows
from asyncpipe.ops.readers.read_columns import ReadColumns
from asyncpipe.ops.readers.saved_datasets import SavedDatasets
from asyncpipe.storage.client import Stream
from asyncpipe.storage.file import File
from asyncpipe.storage.partitions import Partition

_MOST_FETCHED_EARLY = 4 << 20  # A larger batch of columns waits until there is room for it.


class ReadArrow(Interleave[dict[str, Any]]):
    """A bookmark is `(start of the walk, record batch, rows given of it, version)`."""

    columns: tuple[str, ...] | None

    @property
    def signature(self) -> str:
        columns = self.columns and list(self.columns)
        return f"read_arrow(columns={columns}, interleave={self.width})"

    async def records(
        self, ctx: Context, file: File, bookmark: Bookmark
    ) -> Records[dict[str, Any]]:
        start, first, given, version = bookmark or (None, 0, 0, "")
        await SavedDatasets.of(ctx, self).check(ctx, file)
        stream = Stream(ctx, ctx.stats[self.name], file, version)
        async with open_arrow(self, stream) as arrow, aclosing(arrow.batches(start, first)) as walk:
            async for found in walk:
                arrow.source.reads_all = arrow.decoder.reads_all
                async with aclosing(self.rows_of(arrow, found, given)) as rows:
                    async for row in rows:
                        yield row
                given = 0

    async def rows_of(
        self, arrow: ArrowFile, found: FoundBatch, row: int
    ) -> Records[dict[str, Any]]:
        """Those of one record batch, from `row` on."""
        stream, number, rows = arrow.source.stream, found.stored.number, found.header.rows
        if isinstance(fetched := await arrow.fetch(found), BadRecord):
            yield fetched, None, ""
            return
        slices, version = arrow.decoder.rows(fetched, row), stream.version
        try:
            while row < rows:
                for record in await stream.ctx.threads.run(next, slices):
                    if (row := row + 1) < rows:
                        yield record, (found.before, number, row, version), version
                    else:
                        yield record, (found.after, number + 1, 0, version), version
        except FormatError as error:
            yield BadRecord(error.args[0]), None, ""


class ReadArrowColumns(ReadColumns):
    """A bookmark is `(start of the walk, record batch, version)`. If a file's batches are shuffled
    or divided, they are listed first. Then it has no start, and counts those that were given."""

    columns: tuple[str, ...] | None
    groups_name = "record batches"

    @property
    def signature(self) -> str:
        columns = self.columns and list(self.columns)
        return f"read_arrow(columns={columns}, interleave={self.width}, {self.options_text})"

    async def records(self, ctx: Context, file: File, bookmark: Bookmark) -> Records[ArrowRows]:
        start, given, version = bookmark or (None, 0, "")
        await SavedDatasets.of(ctx, self).check(ctx, file)
        stream = Stream(ctx, ctx.stats[self.name], file, version)
        in_order = self.shuffle is None and self.of_file[1] == WHOLE
        async with open_arrow(self, stream, seeks=not in_order) as arrow:
            groups = _in_order(arrow, start, given) if in_order else self._listed(arrow, given)
            async with aclosing(groups):
                async for group in groups:
                    yield group

    async def _listed(self, arrow: ArrowFile, given: int) -> Records[ArrowRows]:
        stream, groups, ending = arrow.source.stream, [], None
        try:
            async with aclosing(arrow.batches(only_headers=True)) as walk:
                async for found in walk:
                    groups.append(_as_group(arrow, found, None))
        except (
            FormatError
        ) as error:  # As in a file that is read in order, the rows before it count.
            ending = error.args[0]
        for count, group in enumerate(self.own_groups(stream.ctx, groups)[given:], given + 1):
            yield group, (None, count, stream.version), stream.version
        if ending is not None:
            raise FormatError(ending)


async def _in_order(arrow: ArrowFile, start: Any, first: int) -> Records[ArrowRows]:
    """Small batches are fetched along with their headers, so the file is read once."""
    source, version = arrow.source, arrow.source.stream.version
    async with aclosing(arrow.batches(start, first)) as walk:
        async for found in walk:
            is_early = source.size is None or found.stored.size <= _MOST_FETCHED_EARLY
            source.reads_all = is_early and arrow.decoder.reads_all
            group = _as_group(arrow, found, await arrow.fetch(found) if is_early else None)
            yield group, (found.after, found.stored.number + 1, version), version
            del group


def _as_group(
    arrow: ArrowFile, found: FoundBatch, fetched: FetchedBatch | BadRecord | None
) -> ArrowRows:
    stored, file = found.stored, arrow.source.stream.file
    fetch = partial(_record_batches, arrow, fetched or stored)
    size = stored.size + sum(each.size for each in stored.dictionaries.values())
    place = stored.number, found.first_row, 0, found.header.rows
    return ArrowRows(file, *place, stored.size, fetch, "Record batch", size if fetched else 0)


async def _record_batches(
    arrow: ArrowFile, batch: StoredBatch | FetchedBatch | BadRecord
) -> Iterator[Any]:
    if isinstance(batch, BadRecord):
        raise FormatError(batch.reason)
    fetched = await arrow.fetch_any(batch) if isinstance(batch, StoredBatch) else batch
    return arrow.decoder.record_batches(fetched)


@asynccontextmanager
async def open_arrow(
    stage: ReadArrow | ReadArrowColumns, stream: Stream, seeks: bool = False
) -> AsyncIterator[ArrowFile]:
    """Reads the file's schema. Afterwards it has no request open, and `fetch_any` still works."""
    ctx, file = stream.ctx, stream.file
    partition = file.partition or Partition({})
    if partition.problem is not None:
        raise UsageError(partition.problem)

    def decoder_for(schema: MessageHeader) -> BatchDecoder:
        limits = file.storage.max_record_bytes, ctx.stage_memory, stage.open_files
        return BatchDecoder(schema, stage.columns, partition, *limits)

    async with aclosing(ForwardReader(stream)) as source:
        arrow = await ctx.threads.run(ArrowFile, source)  # It imports pyarrow.
        await arrow.open(decoder_for, seeks)
        yield arrow
