"""The readers of Parquet: by row, and by batch of columns."""

from collections.abc import Iterator
from contextlib import aclosing
from functools import partial
from itertools import accumulate
from operator import attrgetter
from typing import Any

from asyncpipe.engine.ahead import fetched_ahead
from asyncpipe.engine.context import Context
from asyncpipe.engine.extras import need
from asyncpipe.errors import FormatError, UsageError
from asyncpipe.formats.parquet.reader import ParquetReader, has_footer
from asyncpipe.formats.parquet.sizes import RowGroup
from asyncpipe.formats.records import MAX_MEMBER_BYTES, BadRecord
from asyncpipe.formats.seekable import Fetched, Seekable
from asyncpipe.formats.signatures import SIGNATURE_BYTES, describe
from asyncpipe.ops.readers.interleave import Bookmark, Interleave, Records
from asyncpipe.ops.readers.open_groups import ArrowRows
from asyncpipe.ops.readers.read_columns import ReadColumns
from asyncpipe.storage.client import Stream
from asyncpipe.storage.file import File
from asyncpipe.storage.partitions import Partition

_GROUPS_AHEAD = 2
_RANGES_AT_ONCE = 8


class ReadParquet(Interleave[dict[str, Any]]):
    """A bookmark is `(row group, version, rows given of it)`."""

    columns: tuple[str, ...] | None

    @property
    def signature(self) -> str:
        columns = self.columns and list(self.columns)
        return f"read_parquet(columns={columns}, interleave={self.width})"

    async def records(
        self, ctx: Context, file: File, bookmark: Bookmark
    ) -> Records[dict[str, Any]]:
        first, version, given = bookmark or (0, "", 0)
        stream = Stream(ctx, ctx.stats[self.name], file, version)
        source, parquet = await open_parquet(self, stream)
        async with aclosing(self.rows_of(ctx, stream, source, parquet, first, given)) as rows:
            async for row in rows:
                yield row

    async def rows_of(
        self,
        ctx: Context,
        stream: Stream,
        source: Seekable,
        parquet: ParquetReader,
        first: int,
        given: int,
    ) -> Records[dict[str, Any]]:
        async def fetch(group: RowGroup) -> Fetched | BadRecord:
            try:
                return await fetch_group(ctx, source, parquet, group)
            except FormatError as error:
                return BadRecord(error.args[0])

        groups = [g for g in parquet.groups[first:] if g.rows > (given if g.number == first else 0)]
        budget = attrgetter("size"), self.bytes_per_file(ctx)
        async with aclosing(fetched_ahead(ctx, groups, fetch, _GROUPS_AHEAD, budget)) as fetched:
            async for group, data in fetched:
                if isinstance(data, BadRecord):
                    yield data, None, ""
                    continue
                ctx.hold("row group", len(source.tail) + 2 * group.size)  # Stored and decoded.
                row = given if group.number == first else 0
                batches = parquet.batches(group, data, row)
                try:
                    while batch := await ctx.threads.run(next, batches, None):
                        for record in batch:
                            row += 1
                            yield record, (group.number, stream.version, row), stream.version
                except FormatError as error:
                    yield BadRecord(error.args[0]), None, ""
                del data, batches


class ReadParquetColumns(ReadColumns):
    """A bookmark is `(groups given, version)`."""

    columns: tuple[str, ...] | None

    @property
    def signature(self) -> str:
        columns = self.columns and list(self.columns)
        return f"read_parquet(columns={columns}, interleave={self.width}, {self.options_text})"

    async def records(self, ctx: Context, file: File, bookmark: Bookmark) -> Records[ArrowRows]:
        given, version = bookmark or (0, "")
        stream = Stream(ctx, ctx.stats[self.name], file, version)
        source, parquet = await open_parquet(self, stream)

        async def fetch(group: RowGroup) -> Iterator[Any]:
            return parquet.record_batches(group, await fetch_group(ctx, source, parquet, group))

        firsts = accumulate((group.rows for group in parquet.groups), initial=0)
        groups = [
            ArrowRows(file, group.number, first, 0, group.rows, group.size, partial(fetch, group))
            for group, first in zip(parquet.groups, firsts, strict=False)
        ]
        groups, version = self.own_groups(ctx, groups), stream.version
        for count, group in enumerate(groups[given:], given + 1):
            yield group, (count, version) if count < len(groups) else None, version


async def open_parquet(
    stage: ReadParquet | ReadParquetColumns, stream: Stream
) -> tuple[Seekable, ParquetReader]:
    """Reads the file's footer."""
    ctx, file = stream.ctx, stream.file
    partition = file.partition or Partition({})
    if partition.problem is not None:
        raise UsageError(partition.problem)
    limit = file.storage.max_record_bytes
    source = await Seekable.open(stream, max(limit or 0, MAX_MEMBER_BYTES), has_footer)
    if source.tail.endswith(b"PARE"):
        raise FormatError("It is encrypted, which asyncpipe does not support. Decrypt it first.")
    if not has_footer(source.tail):
        head = await source.read(0, min(source.size, SIGNATURE_BYTES))
        if (what := describe(head, "parquet")) is not None:
            raise FormatError(f"It is not Parquet. It is {what}.")
    options = stage.columns, partition, limit, ctx.stage_memory, stage.open_files
    return source, await source.parse(lambda held: ParquetReader(held, *options))


async def fetch_group(
    ctx: Context, source: Seekable, parquet: ParquetReader, group: RowGroup
) -> Fetched:
    spans = await ctx.threads.run(parquet.ranges, group)
    read = partial(source.read_into, need("pyarrow", "Parquet").allocate_buffer)
    ranges = fetched_ahead(ctx, spans, lambda span: read(*span), _RANGES_AT_ONCE)
    async with aclosing(ranges):
        return [(span[0], data) async for span, data in ranges]
