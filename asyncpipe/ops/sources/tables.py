"""Row access for data frames and Arrow tables, whose `[i]` and iteration go by column or label."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

_Reader = Callable[[int], Any]


class Rows:
    """A table's rows as dicts, or a column's values, by position."""

    def __init__(self, table: Any) -> None:
        self.table = table
        self._read: _Reader | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (self.table,)

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, position: int) -> Any:
        if (read := self._read) is None:
            read = self._read = _reader(self.table)
        return read(position)

    def __iter__(self) -> Iterator[Any]:
        return map(_reader(self.table), range(len(self)))

    def refresh(self) -> None:
        """Look the columns up again, since a frame's can be replaced."""
        self._read = None


def by_row(x: Any) -> Any:
    """The `Rows` of a table or a column. Anything else is returned as it is."""
    if is_instance(x, "datasets.table", "Table"):
        x = x.table
    kind = type(x)
    if is_instance(x, "pandas", "DataFrame") or is_instance(x, "pyarrow", "Table", "RecordBatch"):
        names = list(x.columns if hasattr(kind, "iloc") else x.schema.names)
        if twice := [name for name in dict.fromkeys(names) if names.count(name) > 1]:
            raise ValueError(f"The table has several columns named {twice[0]!r}. Rename them.")
        return Rows(x)
    if is_instance(x, "pandas", "Series") or is_instance(x, "pyarrow", "Array", "ChunkedArray"):
        return Rows(x)
    if all(hasattr(kind, name) for name in ("row", "iter_rows", "__len__")):  # As in polars.
        return Rows(x)
    exports = hasattr(kind, "__arrow_c_stream__") and hasattr(kind, "columns")
    if exports or hasattr(kind, "iloc") or hasattr(kind, "__dataframe__"):
        raise TypeError(
            f"The rows of a {kind.__module__}.{kind.__name__} can't be read by position. Convert "
            "it to a pandas DataFrame or an Arrow table."
        )
    return x


def is_instance(x: Any, module: str, *names: str) -> bool:
    """`isinstance` that never imports: if the module is not loaded, `x` can't be of its classes."""
    loaded = sys.modules.get(module)
    return loaded is not None and any(isinstance(x, getattr(loaded, name, ())) for name in names)


def _reader(table: Any) -> _Reader:
    # By column, since a frame's own row has one dtype, which turns integers into floats.
    if is_instance(table, "pandas", "DataFrame"):
        columns = [(name, _pandas_cells(column)) for name, column in table.items()]
    elif is_instance(table, "pyarrow", "Table", "RecordBatch"):
        columns = list(zip(table.schema.names, map(_reader, table.columns), strict=True))
    elif is_instance(table, "pandas", "Series"):
        return partial(type(table.array).__getitem__, table.array)
    elif is_instance(table, "pyarrow", "Array", "ChunkedArray"):
        return lambda position: table[position].as_py()
    else:
        return partial(table.row, named=True)
    return lambda position: {name: read(position) for name, read in columns}


def _pandas_cells(column: Any) -> _Reader:
    """The values that `to_dict("records")` gives."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biufc":
        return partial(np.ndarray.item, column.to_numpy())
    cells, missing = column.array, sys.modules["pandas"].NA

    def read(position: int) -> Any:
        cell = cells[position]
        if isinstance(cell, (np.number, np.bool_)):
            return cell.item()
        return None if cell is missing else cell

    return read
