"""The indexed reader of Parquet. Its index has only the number of rows in each row group."""

from contextlib import aclosing
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.errors import FormatError
from asyncpipe.formats.codecs import MAGIC_BYTES, recognise
from asyncpipe.formats.records import BadRecord
from asyncpipe.formats.row_groups import GroupRows
from asyncpipe.ops.readers.read_parquet import ReadParquet, fetch_group, open_parquet
from asyncpipe.ops.records.building import Scan
from asyncpipe.ops.records.row_groups import IndexedGroups, LoadGroup
from asyncpipe.ops.records.stage import refuse_compressed
from asyncpipe.storage.client import Stream


class IndexedParquet(IndexedGroups, ReadParquet):
    group_names = "row group", "row groups"

    async def scan(self, ctx: Context, scan: Scan) -> None:
        stream, index = scan.stream, scan.index
        if len(scan.head) >= MAGIC_BYTES:
            refuse_compressed(recognise(scan.head[:MAGIC_BYTES]), "Decompress it")
        source, parquet = await open_parquet(self, stream)
        index.include(source.tail)
        groups = index.about["groups"] = []
        if self.on_error == "raise":
            groups += (list(group) for group in parquet.groups if group.rows)
            index.count = sum(group.rows for group in parquet.groups)
            return
        async with aclosing(self.rows_of(ctx, stream, source, parquet, 0, 0)) as rows:
            async for row, bookmark, _ in rows:
                if isinstance(row, BadRecord):
                    index.add_bad(row.reason)
                    continue
                if bookmark[2] == 1:
                    groups.append([bookmark[0], 0, parquet.groups[bookmark[0]].size])
                    index.reach(source.size * bookmark[0] // len(parquet.groups))
                groups[-1][1] += 1
                index.count += 1

    async def open_groups(self, stream: Stream, about: dict[str, Any]) -> LoadGroup:
        source, parquet = await open_parquet(self, stream)
        stored = {group.number: group.rows for group in parquet.groups}
        if any(stored.get(number, 0) < rows for number, rows, _ in about["groups"]):
            raise FormatError("Its footer does not fit its index.")

        async def load(number: int, rows: int) -> GroupRows:
            ctx, group = stream.ctx, parquet.groups[number]
            fetched = await fetch_group(ctx, source, parquet, group)
            return await ctx.threads.run(parquet.whole, group, fetched, rows)

        return load
