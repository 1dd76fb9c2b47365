"""Adds the columns that folders such as `year=2024/` stand for to a file's rows."""

from collections.abc import Collection, Sequence
from typing import Any

from asyncpipe.engine.extras import need
from asyncpipe.storage.partitions import Partition


class PartitionColumns:
    def __init__(
        self, partition: Partition, own: Collection[str], columns: Sequence[str] | None
    ) -> None:
        """A column of the same name among the file's `own` wins. `values` are the chosen ones."""
        self._integers = partition.integers
        self.offered = {key: value for key, value in partition.values.items() if key not in own}
        chosen = self.offered if columns is None else columns
        self.values = {key: self.offered[key] for key in chosen if key in self.offered}
        # The column "a.b" is returned under the key "a".
        self._order = [key for name in columns or () for key in (name, name.split(".")[0])]

    def add_to_rows(self, batch: Any) -> list[dict[str, Any]]:
        """The rows of an Arrow batch or table."""
        rows: list[dict[str, Any]] = batch.to_pylist()
        if not self.values:
            return rows
        blank = dict.fromkeys(self._keys(batch)) | self.values
        return [blank | row for row in rows]

    def add_to_batch(self, batch: Any) -> Any:
        if not self.values:
            return batch
        arrow = need("pyarrow", "Reading columns")
        arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
        for key, value in self.values.items():
            if key in self._integers:
                arrays[key] = arrow.repeat(arrow.scalar(value, "int32"), len(batch))
            else:  # As a category, so that all rows share one string.
                arrays[key] = arrow.repeat(arrow.scalar(value, "string"), len(batch))
                arrays[key] = arrays[key].dictionary_encode()
        return arrow.RecordBatch.from_pydict({key: arrays[key] for key in self._keys(batch)})

    def _keys(self, batch: Any) -> list[str]:
        """In the order of `columns`. A repeated key keeps its first position."""
        keys = [*batch.schema.names, *self.values]
        return list(dict.fromkeys([key for key in self._order if key in keys] + keys))
