"""Random access to the rows of one row group. Every call here blocks."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np

from asyncpipe.engine.extras import need
from asyncpipe.errors import FormatError
from asyncpipe.formats.parquet.reader import ParquetReader
from asyncpipe.formats.parquet.sizes import RowGroup
from asyncpipe.formats.records import too_large
from asyncpipe.formats.seekable import Fetched

_MOST_DECODED = 4  # Times the limit on a group's stored bytes.


class GroupRows:
    """Some rows of a group, as Arrow holds them."""

    def __init__(self, table: Any, to_dicts: Callable[[Any], list[dict[str, Any]]]) -> None:
        self._table = table
        self._to_dicts = to_dicts
        self.nbytes: int = table.nbytes

    @classmethod
    def decode(cls, parquet: ParquetReader, group: RowGroup, fetched: Fetched, rows: int) -> Self:
        """Its first `rows`. There are more only if the rest is damaged."""
        slices, size, limit = [], 0, _MOST_DECODED * parquet.limit
        for each in parquet.slices(group, fetched, 0, rows):
            slices.append(each)
            if (size := size + each.nbytes - parquet.dictionary_bytes(each)) > limit:
                what = f"Row group {group.number}, which index() holds whole once it is decoded,"
                raise FormatError(too_large(what, limit))
        table = need("pyarrow", "Parquet").Table.from_batches(slices)
        whole = table.combine_chunks() if table.num_columns else table
        return cls(whole, partial(parquet.rows, group, fetched[0][0] if fetched else 0))

    def take(self, rows: np.ndarray[Any, Any]) -> "GroupRows":
        arrow, table = need("pyarrow", "Parquet"), self._table
        if not table.num_columns:
            return GroupRows(arrow.table({"": arrow.nulls(len(rows))}).select([]), self._to_dicts)
        try:
            return GroupRows(table.take(rows), self._to_dicts)
        except arrow.ArrowException:  # It lacks `take` for some types, and for over 2 GB of text.
            parts = [table.slice(row, 1) for row in rows.tolist()]
            return GroupRows(arrow.concat_tables(parts), self._to_dicts)

    def as_dicts(self, first: int, count: int) -> list[dict[str, Any]]:
        return self._to_dicts(self._table.slice(first, count))
