"""Parquet by row group, through pyarrow. Every call here blocks, but never on the network."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from asyncpipe.errors import FormatError
from asyncpipe.extras import need
from asyncpipe.formats.records import too_large
from asyncpipe.formats.seekable import Patchwork

_GAP_BYTES = 8 << 10
_PADDING = 100  # Arrow reads this much past a column of files by old versions of parquet-mr.
# Making Python objects holds the GIL, so it is done in small batches.
_BATCH_ROWS = 256
_BATCH_VALUES = 4096
_BATCH_BYTES = 1 << 20


class RowGroup(NamedTuple):
    number: int
    rows: int
    ranges: list[tuple[int, int]]
    batch_rows: int
    problem: str | None

    @property
    def size(self) -> int:
        return sum(end - start for start, end in self.ranges)


def ends_well(tail: bytes) -> bool:
    return tail.endswith(b"PAR1")


class Parquet:
    def __init__(self, file: Patchwork, columns: Sequence[str] | None, limit: int) -> None:
        parquet = need("pyarrow.parquet", "Parquet")
        self._errors = (
            need("pyarrow", "Parquet").ArrowException,
            OSError,
            ValueError,
            OverflowError,
        )
        self._file = file
        self._columns = None if columns is None else list(columns)
        if not ends_well(tail := bytes(file.view(max(0, file.size - 8), file.size))):
            raise FormatError(
                f"It is not Parquet, or is cut short: it ends at byte {file.size} with {tail!r}."
            )
        try:
            self._reader = parquet.ParquetFile(
                file, pre_buffer=False, page_checksum_verification=True
            )
            leaves = self._leaves()
            count = self._reader.num_row_groups
            self.groups = [self._describe(number, leaves, limit) for number in range(count)]
        except self._errors as error:
            raise FormatError(
                f"Its footer, before byte {file.size}, is damaged ({error})."
            ) from error

    def batches(
        self, group: RowGroup, fetched: list[bytes], skip: int
    ) -> Iterator[list[dict[str, Any]]]:
        """The group's rows after the first `skip`, given the bytes of its ranges."""
        self._file.held = [
            (span[0], data) for span, data in zip(group.ranges, fetched, strict=True)
        ]
        subject = f"Row group {group.number}, at byte {group.ranges[0][0] if group.ranges else 0},"
        seen = 0
        try:
            for batch in self._reader.iter_batches(
                group.batch_rows, [group.number], self._columns, use_threads=False
            ):
                if seen + len(batch) > skip:
                    yield batch.slice(max(0, skip - seen)).to_pylist()
                seen += len(batch)
        except self._errors as error:
            raise FormatError(f"{subject} can't be read ({str(error).strip()}).") from error
        finally:
            self._file.held = []
        if seen != group.rows:
            raise FormatError(f"{subject} is damaged: it gave {seen} of its {group.rows} rows.")

    def _leaves(self) -> list[int]:
        """The stored columns that make up the chosen ones, which may be nested."""
        paths = self._reader.reader.column_paths
        if self._columns is None:
            return list(range(len(paths)))
        within = [{".".join(path[: n + 1]) for n in range(len(path))} for path in paths]
        for name in self._columns:
            if not any(name in names for names in within):
                there = self._reader.schema_arrow.names
                raise FormatError(f"It has no column {name!r}. Its columns are {there}.")
        return [leaf for leaf, names in enumerate(within) if not names.isdisjoint(self._columns)]

    def _describe(self, number: int, leaves: list[int], limit: int) -> RowGroup:
        group = self._reader.metadata.row_group(number)
        chunks = [group.column(leaf) for leaf in leaves]
        ranges: list[tuple[int, int]] = []
        for start, length in sorted(
            (_start(chunk), chunk.total_compressed_size) for chunk in chunks
        ):
            end = min(self._file.size, start + length + _PADDING)
            if ranges and start - ranges[-1][1] <= _GAP_BYTES:
                start, before = ranges.pop()
                end = max(end, before)
            ranges.append((start, end))
        rows = group.num_rows
        size = max(1, sum(chunk.total_uncompressed_size for chunk in chunks))
        values = max(1, sum(chunk.num_values for chunk in chunks))
        batch = max(
            1, min(_BATCH_ROWS, _BATCH_BYTES * rows // size, _BATCH_VALUES * rows // values)
        )
        if max(sum(chunk.total_compressed_size for chunk in chunks), size // max(1, rows)) > limit:
            return RowGroup(number, rows, [], batch, too_large(f"Row group {number}", limit))
        return RowGroup(number, rows, ranges, batch, None)


def _start(chunk: Any) -> int:
    dictionary = chunk.dictionary_page_offset if chunk.has_dictionary_page else None
    return int(min(dictionary or chunk.data_page_offset, chunk.data_page_offset))
