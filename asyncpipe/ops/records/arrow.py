"""The indexed reader of Arrow. Its index says where the record batches and dictionaries start."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import aclosing
from itertools import accumulate
from operator import itemgetter
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import locate
from asyncpipe.errors import FormatError, UsageError
from asyncpipe.formats.arrow.file import ArrowFile, FoundBatch, StoredBatch, changed
from asyncpipe.formats.codecs import MAGIC_BYTES, recognise
from asyncpipe.formats.records import BadRecord
from asyncpipe.formats.row_groups import GroupRows
from asyncpipe.ops.readers.read_arrow import ReadArrow, open_arrow
from asyncpipe.ops.readers.saved_datasets import SavedDatasets
from asyncpipe.ops.records.building import Scan
from asyncpipe.ops.records.row_groups import IndexedGroups, LoadGroup
from asyncpipe.ops.records.stage import refuse_compressed
from asyncpipe.storage.client import Stream
from asyncpipe.storage.file import File


class IndexedArrow(IndexedGroups, ReadArrow):
    group_names = "record batch", "record batches"

    async def recipe(self, ctx: Context) -> Callable[[File], object]:
        """Also checks the files' names, since one that has an index already is not scanned."""
        recipe, saved = await super().recipe(ctx), SavedDatasets.of(ctx, self)
        try:
            await saved.check_all(ctx)
        except UsageError as error:
            raise locate(error, self.name) from None

        def checked(file: File) -> object:
            try:
                saved.add(file)
            except UsageError as error:
                raise locate(error, self.name) from None
            return recipe(file)

        return checked

    async def scan(self, ctx: Context, scan: Scan) -> None:
        index, only_headers = scan.index, self.on_error == "raise"
        refuse_compressed(recognise(scan.head[:MAGIC_BYTES]), "Decompress it")
        about = index.about = {"groups": [], "starts": [], "dictionaries": []}
        async with open_arrow(self, scan.stream) as arrow:
            arrow.on_dictionary = about["dictionaries"].append
            arrow.source.reads_all = arrow.decoder.reads_all and not only_headers
            async with aclosing(arrow.batches(only_headers=only_headers)) as walk:
                async for found in walk:
                    index.include(bytes(found.header.data))
                    rows, bad = found.header.rows, None
                    if not only_headers:
                        rows, bad = await self._good_rows(arrow, found)
                    if rows:
                        about["groups"].append([found.stored.number, rows, found.stored.size])
                        about["starts"].append(found.stored.start)
                        index.count += rows
                    if bad is not None:
                        index.add_bad(bad.reason)
                    index.reach(found.header.end)

    async def _good_rows(self, arrow: ArrowFile, found: FoundBatch) -> tuple[int, BadRecord | None]:
        count = 0
        async with aclosing(self.rows_of(arrow, found, 0)) as rows:
            async for row, _, _ in rows:
                if isinstance(row, BadRecord):
                    return count, row
                count += 1
        return count, None

    async def open_groups(self, stream: Stream, about: dict[str, Any]) -> LoadGroup:
        groups, changes = about["groups"], about["dictionaries"]
        async with open_arrow(self, stream) as arrow:
            versions = list(accumulate(changes, changed, initial=arrow.dictionaries))

        async def load(number: int, rows: int) -> GroupRows:
            at = bisect_left(groups, number, key=itemgetter(0))
            start = about["starts"][at]
            dictionaries = versions[bisect_left(changes, start, key=itemgetter(0))]
            fetched = await arrow.fetch_any(StoredBatch(number, start, groups[at][2], dictionaries))
            if fetched.message.header.rows < rows:
                raise FormatError(f"{fetched.name} does not fit its index.")
            return await stream.ctx.threads.run(arrow.decoder.whole, fetched)

        return load
