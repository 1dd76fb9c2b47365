"""Reads Parquet by row group with pyarrow. Every call here blocks, but never on the network."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from asyncpipe.engine.extras import need
from asyncpipe.errors import FormatError, MissingPackageError
from asyncpipe.formats.columns import NEEDS_PANDAS
from asyncpipe.formats.parquet import sizes
from asyncpipe.formats.parquet.sizes import BatchSizer, ColumnChunk, RowGroup
from asyncpipe.formats.partition_columns import PartitionColumns
from asyncpipe.formats.records import MAX_INFLATED_BYTES, MAX_MEMBER_BYTES, too_large
from asyncpipe.formats.row_groups import (
    MAX_BATCH_ROWS,
    MAX_INFLATION,
    ROW_COPIES,
    DecodeLimits,
    GroupRows,
)
from asyncpipe.formats.seekable import Fetched, MissingRangeError, PartialFile
from asyncpipe.storage.partitions import Partition

_GAP_BYTES = 8 << 10
_OLD_HEADER_BYTES = 100
# Making Python objects holds the GIL, so it is done in small batches.
_FIRST_BATCH_ROWS = 4
_BATCH_BYTES = 256 << 10
_ARROW_BATCH_ROWS, _ARROW_BATCH_BYTES = 1 << 16, 4 << 20
_WHOLE_GROUP_BYTES = 32 << 20
_MOST_BY_SNAPPY = 22  # It can't expand data by more, which is well under `MAX_INFLATION`.
_INDEX_BYTES = 8
_MOST_DECODED = 4  # For a whole group: times the limit on its stored bytes.
_MAX_THRIFT_LIST = 1_000_000  # Arrow's own limit.


def has_footer(tail: bytes) -> bool:
    return tail.endswith(b"PAR1")


def _slack_in(footer: Any) -> int:
    """What Arrow may read past a column, since early parquet-mr left a header out of its size."""
    with suppress(UnicodeError):
        if "parquet-mr" not in (footer.created_by or "").lower():
            return 0
    return _OLD_HEADER_BYTES


class ParquetReader:
    def __init__(
        self,
        file: PartialFile,
        columns: Sequence[str] | None,
        partition: Partition,
        max_bytes: int | None,
        memory: int,
        open_files: int,
    ) -> None:
        """`partition` has the values from folders such as `year=2024/`; a column of the same name
        in the file wins. Each of the `open_files` has its part of `memory`, which caps data that
        expands by more than `MAX_INFLATION`."""
        self._open = need("pyarrow.parquet", "Parquet").ParquetFile
        arrow_error = need("pyarrow", "Parquet").ArrowException
        self._errors = (arrow_error, OSError, ValueError, ArithmeticError)
        self._size = file.size
        self._memory = max(memory, MAX_INFLATED_BYTES) // open_files
        self._least_memory = MAX_INFLATED_BYTES // open_files  # What it has on any machine.
        self._user_limit = max_bytes or 0
        self.limit = max_bytes or MAX_MEMBER_BYTES
        self._chunks: dict[int, dict[int, tuple[int, int]]] = {}  # By row group and leaf.
        self._batch_rows = _FIRST_BATCH_ROWS
        if not has_footer(tail := bytes(file.view(max(0, file.size - 8), file.size))):
            raise FormatError(
                f"It is not Parquet, or is cut short: it ends at byte {file.size} with {tail!r}."
            )
        try:
            # Thrift allocates a list before reading it. None can be longer than the footer's size.
            longest = min(_MAX_THRIFT_LIST, int.from_bytes(tail[:4], "little") + 1)
            reader = self._open(file, pre_buffer=False, thrift_container_size_limit=longest)
            self._footer = footer = reader.metadata
            self._slack = _slack_in(footer)
            schema = reader.schema_arrow
            self._partition = PartitionColumns(partition, set(schema.names), columns)
            stored = [name for name in columns or () if name not in self._partition.values]
            self._columns = None if columns is None else stored
            self._leaves = self._leaves_in(reader)
            paths = reader.reader.column_paths
            chosen = {paths[leaf][0] for leaf in self._leaves}
            self._padding = sum(sizes.padding_of(f.type) for f in schema if f.name in chosen)
            widths = {leaf: sizes.row_width(footer.schema.column(leaf)) for leaf in self._leaves}
            self._widths = {leaf: width for leaf, width in widths.items() if width}
            self._categories = {field.name for field in schema if hasattr(field.type, "index_type")}
            share = len(self._leaves) / max(1, footer.num_columns)
            self.groups = [
                RowGroup(number, group.num_rows, int(share * group.total_byte_size))
                for number, group in enumerate(map(footer.row_group, range(footer.num_row_groups)))
            ]
            rows = [group.rows for group in self.groups]
            # Some early writers left the total at 0.
            if min(rows, default=0) < 0 or footer.num_rows not in (sum(rows), 0):
                raise ValueError(f"its row groups have {sum(rows)} of {footer.num_rows} rows")
        except self._errors as error:
            raise FormatError(
                f"Its footer, before byte {file.size}, is damaged ({error})."
            ) from error

    def ranges(self, group: RowGroup) -> list[tuple[int, int]]:
        """The byte ranges to fetch. Asking pyarrow about a column whose footer entry is damaged
        aborts the process, so first start a read: that checks each with an ordinary error."""
        reader = self._reader([], buffer_size=1).reader
        try:
            with suppress(MissingRangeError):
                next(reader.iter_batches(1, [group.number], self._leaves, use_threads=False), None)
        except self._errors as error:
            raise self._damaged(group, f"before byte {self._size}", error) from error
        about, chunks = self._footer.row_group(group.number), {}
        for leaf in self._leaves:
            column = about.column(leaf)
            start, dictionary = column.data_page_offset, column.dictionary_page_offset or 0
            start = dictionary if 0 < dictionary < start else start
            end = start + column.total_compressed_size + self._slack
            chunks[leaf] = start, min(self._size, end)
        if sum(end - start for start, end in chunks.values()) > self.limit:
            raise FormatError(too_large(f"Row group {group.number}", self.limit))
        self._chunks[group.number] = chunks
        ranges: list[tuple[int, int]] = []
        for start, end in sorted(chunks.values()):
            if ranges and start - ranges[-1][1] <= _GAP_BYTES:
                start, before = ranges.pop()
                end = max(end, before)
            ranges.append((start, end))
        return ranges

    def batches(
        self, group: RowGroup, fetched: Fetched, skip: int
    ) -> Iterator[list[dict[str, Any]]]:
        """The group's rows after the first `skip`. `fetched` has `(start, bytes)` of its ranges."""
        for each in self.slices(group, fetched, skip, group.rows):
            yield self.rows(group, fetched[0][0] if fetched else 0, each)

    def slices(self, group: RowGroup, fetched: Fetched, skip: int, stop: int) -> Iterator[Any]:
        """Short Arrow batches of the rows from `skip` to `stop`. No later page is decoded."""
        file, where, seen = self._reader(fetched), f"at byte {fetched[0][0] if fetched else 0}", 0
        try:
            chunks, indices, limits = self._checked_chunks(group, fetched)
            limits = limits._replace(per_batch=limits.in_memory)
            sizer = BatchSizer(chunks, group, self._padding + _INDEX_BYTES * len(indices), limits)
            categories = BatchSizer(indices, group, 0, limits)
            size = min(stop, sizer.batch_rows(0, self._batch_rows))
            for batch in file.iter_batches(size, [group.number], self._columns, use_threads=False):
                shared = self.dictionary_bytes(batch)
                row_bytes = self._row_bytes(group, batch, shared)
                most = min(MAX_BATCH_ROWS, 4 * size, _BATCH_BYTES // row_bytes)
                size = self._batch_rows = max(1, most)
                start = max(0, skip - seen)
                while start < len(batch):
                    count = categories.batch_rows(seen + start, min(size, len(batch) - start))
                    yield batch.slice(start, count)
                    start += count
                if (seen := seen + len(batch)) == stop < group.rows:
                    return
                # Arrow copies a category's dictionary for each batch, so those have to be few.
                size_now = sizer.batch_rows(seen, max(size, shared // row_bytes))
                file.reader.set_batch_size(
                    min(size_now, stop - seen) if seen < stop < group.rows else size_now
                )
            if seen != group.rows:
                raise ValueError(f"it gave {seen} of its {group.rows} rows")
        except (*self._errors, MissingRangeError) as error:
            raise self._damaged(group, where, error) from error

    def whole(self, group: RowGroup, fetched: Fetched, rows: int) -> GroupRows:
        """Its first `rows`. There are more only if the rest is damaged."""
        slices, size, limit = [], 0, _MOST_DECODED * self.limit
        for each in self.slices(group, fetched, 0, rows):
            slices.append(each)
            if (size := size + each.nbytes - self.dictionary_bytes(each)) > limit:
                what = f"Row group {group.number}, which index() holds whole once it is decoded,"
                raise FormatError(too_large(what, limit))
        table = need("pyarrow", "Parquet").Table.from_batches(slices)
        whole = table.combine_chunks() if table.num_columns else table
        return GroupRows(whole, partial(self.rows, group, fetched[0][0] if fetched else 0))

    def record_batches(self, group: RowGroup, fetched: Fetched) -> Iterator[Any]:
        """The group as Arrow record batches, whose sizes follow from the file alone."""
        file, where, seen = self._reader(fetched), f"at byte {fetched[0][0] if fetched else 0}", 0
        try:
            widths = self._harmless(group, fetched)
            chunks, categories, limits = self._checked_chunks(group, fetched, widths)
            in_arrays = group.rows * sum(widths.values()) + sum(c.array_bytes for c in chunks)
            decoded = max(group.size, in_arrays)
            wanted = min(_ARROW_BATCH_ROWS, _ARROW_BATCH_BYTES * group.rows // (decoded + 1) + 1)
            # Measuring lists takes about as long as decoding them, so do it only where it matters.
            unknown = [c for c in chunks if not c.is_compact or c.array_bytes > self.limit]
            if decoded <= _WHOLE_GROUP_BYTES and not unknown and not categories:
                wanted = group.rows  # Its numbers take less than its stored bytes and open pages.
            padding = self._padding + _INDEX_BYTES * len(categories)
            sizer = BatchSizer(unknown, group, padding, limits._replace(rows=wanted))
            size = sizer.batch_rows(0, wanted)
            batches = file.iter_batches(size, [group.number], self._columns, use_threads=False)
            for batch in batches:
                if self._user_limit:
                    self._row_bytes(group, batch, self.dictionary_bytes(batch))
                if (seen := seen + len(batch)) < group.rows:
                    file.reader.set_batch_size(sizer.batch_rows(seen, wanted))
                elif (seen := seen + len(next(batches, ()))) > group.rows:
                    break
                yield self._partition.add_to_batch(batch)
            if seen != group.rows:
                raise ValueError(f"it gave {seen} of its {group.rows} rows")
        except (*self._errors, MissingRangeError) as error:
            raise self._damaged(group, where, error) from error

    def _harmless(self, group: RowGroup, fetched: Fetched) -> dict[int, int]:
        """The leaves that are within every limit whatever their pages say, with a row's bytes."""
        if _MOST_BY_SNAPPY * sum(len(data) for _, data in fetched) > MAX_MEMBER_BYTES:
            return {}
        about = self._footer.row_group(group.number)
        return {
            leaf: width
            for leaf, width in self._widths.items()
            if about.column(leaf).compression in ("SNAPPY", "UNCOMPRESSED")
        }

    def _checked_chunks(
        self, group: RowGroup, fetched: Fetched, unchecked: Collection[int] = ()
    ) -> tuple[list[ColumnChunk], list[ColumnChunk], DecodeLimits]:
        """The columns that Arrow expands, the categorical ones, which stay indices until they
        become Python objects, and the limits on a row. Raises if the pages are over theirs."""
        file, ranges = PartialFile(self._size, fetched), self._chunks.pop(group.number)
        schema, about = self._footer.schema, self._footer.row_group(group.number)
        chunks: list[ColumnChunk] = []
        categories: list[ColumnChunk] = []
        for leaf, span in ranges.items():  # Safe to ask: see `ranges`.
            if leaf in unchecked:
                continue
            values, codec = about.column(leaf).num_values, partial(self._codec, group, leaf)
            chunk = ColumnChunk(column := schema.column(leaf), values, file.view(*span), codec)
            is_category = column.path in self._categories and chunk.is_all_indices
            (categories if is_category else chunks).append(chunk)
        usual = MAX_INFLATION * sum(end - start for start, end in ranges.values())
        fixed, allowed = max(self.limit, MAX_MEMBER_BYTES), max(usual, self._user_limit)
        for_pages, for_a_row = (max(allowed, self._memory // n) for n in (1, ROW_COPIES))
        open_bytes = sum(chunk.open_bytes for chunk in chunks + categories)
        what = f"A page of each column in row group {group.number}"
        DecodeLimits(fixed, for_pages, for_pages).check(what, open_bytes)
        anywhere = max(allowed, self._least_memory // ROW_COPIES)
        return chunks, categories, DecodeLimits(fixed, for_a_row, anywhere)

    def _row_bytes(self, group: RowGroup, batch: Any, shared: int) -> int:
        row_bytes: int = max(0, batch.nbytes - shared) // max(1, len(batch)) + 1
        if row_bytes > self.limit:
            raise FormatError(too_large(f"A row in row group {group.number}", self.limit))
        return row_bytes

    def _codec(self, group: RowGroup, leaf: int) -> Any:
        name = self._footer.row_group(group.number).column(leaf).compression
        name = {"UNCOMPRESSED": None, "LZ4": "lz4_raw"}.get(name, name)
        return name and need("pyarrow", "Parquet").Codec(name)

    def dictionary_bytes(self, batch: Any) -> int:
        """Every batch carries each categorical column's whole dictionary, whatever its rows."""
        columns = (n for name in self._categories for n in batch.schema.get_all_field_indices(name))
        return sum(batch.column(number).dictionary.nbytes for number in columns)

    def rows(self, group: RowGroup, offset: int, batch: Any) -> list[dict[str, Any]]:
        try:
            return self._partition.add_to_rows(batch)
        except self._errors as error:
            raise self._damaged(group, f"at byte {offset}", error) from error

    def _reader(self, fetched: Fetched, **options: Any) -> Any:
        options |= {"pre_buffer": False, "page_checksum_verification": True}
        return self._open(PartialFile(self._size, fetched), metadata=self._footer, **options)

    def _damaged(self, group: RowGroup, where: str, error: BaseException) -> Exception:
        if "pandas" in str(error):
            return MissingPackageError(NEEDS_PANDAS)
        return FormatError(
            f"Row group {group.number}, {where}, can't be read ({str(error).strip()})."
        )

    def _leaves_in(self, file: Any) -> list[int]:
        """The stored columns that make up the chosen ones, which may be nested."""
        paths = file.reader.column_paths
        if self._columns is None:
            return list(range(len(paths)))
        within = [{".".join(path[: n + 1]) for n in range(len(path))} for path in paths]
        for name in self._columns:
            if not any(name in names for names in within):
                there = [*file.schema_arrow.names, *self._partition.offered]
                raise FormatError(f"It has no column {name!r}. Its columns are {there}.")
        return [leaf for leaf, names in enumerate(within) if not names.isdisjoint(self._columns)]
