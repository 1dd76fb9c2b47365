"""What Parquet's row groups and Arrow's record batches share: limits, and random access."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from asyncpipe.engine.extras import need
from asyncpipe.errors import FormatError, UsageError
from asyncpipe.formats.records import too_large

MAX_BATCH_ROWS = 256
MAX_INFLATION = 100  # Data that expands by no more than this is allowed whatever the memory.
ROW_COPIES = 4  # Copies of a row that exist at once, in Arrow, Python and the file's queue.


class DecodeLimits(NamedTuple):
    """Limits on the bytes of one decoded row, or of the pages that are open together."""

    fixed: int
    in_memory: int  # Depends on the machine, so it must not decide which rows are skipped.
    # Only these two decide where batches end: the bytes to stay within, and the most rows.
    per_batch: int
    rows: int = MAX_BATCH_ROWS

    def check(self, what: str, size: int) -> None:
        if size > self.fixed:
            raise FormatError(too_large(what, self.fixed))
        if size > self.in_memory:
            raise UsageError(
                f"{what} may take {size:,} bytes once decoded, and there is room for "
                f"{self.in_memory:,}. Raise the loader's memory=, lower interleave=, or allow it "
                "with storage=ap.Storage(max_record_bytes=...)."
            )


class GroupRows:
    """Some rows of a group, as Arrow holds them. Every call blocks."""

    def __init__(self, table: Any, to_dicts: Callable[[Any], Iterable[dict[str, Any]]]) -> None:
        self._table = table
        self._to_dicts = to_dicts
        self.nbytes: int = table.nbytes

    def take(self, rows: np.ndarray[Any, Any]) -> "GroupRows":
        arrow, table = need("pyarrow", "index()"), self._table
        if not table.num_columns:
            return GroupRows(arrow.table({"": arrow.nulls(len(rows))}).select([]), self._to_dicts)
        try:
            return GroupRows(table.take(rows), self._to_dicts)
        except arrow.ArrowException:  # It lacks `take` for some types, and for over 2 GB of text.
            parts = [table.slice(row, 1) for row in rows.tolist()]
            return GroupRows(arrow.concat_tables(parts), self._to_dicts)

    def as_dicts(self, first: int, count: int) -> Iterable[dict[str, Any]]:
        return self._to_dicts(self._table.slice(first, count))
