"""Cuts a record batch into slices by what its rows take as Python objects.

A batch's own bytes say little: rows may share a dictionary's entry, a run or a view, and nulls
take no bytes at all.
"""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

# The bytes of each value of an array, or one number for them all. Floats, which can't overflow.
Sizes: TypeAlias = float | np.ndarray[Any, Any]

_POINTER_BYTES, _OBJECT_BYTES = 8.0, 56.0


def row_sizes(arrow: Any, batch: Any) -> Sizes:
    """The batch must have been validated."""
    return sum((_sizes_of(arrow, column) for column in batch.columns), _POINTER_BYTES)


def slice_ends(sizes: Sizes, rows: int, most_rows: int, most_bytes: int) -> Iterator[int]:
    """Each slice has at least one row."""
    totals, end = np.append(0, np.cumsum(sizes)) if np.ndim(sizes) else None, 0
    while end < rows:
        if totals is None:
            fitting = int(most_bytes // sizes)
        else:
            fitting = int(totals.searchsorted(totals[end] + most_bytes, "right")) - 1 - end
        yield (end := min(rows, end + max(1, min(most_rows, fitting))))


def _sizes_of(arrow: Any, array: Any) -> Sizes:
    if isinstance(array, arrow.ExtensionArray):
        array = array.storage
    kind, count = array.type, len(array)
    if not count or isinstance(array, (arrow.NumericArray, arrow.BooleanArray, arrow.NullArray)):
        return _POINTER_BYTES
    if isinstance(array, arrow.StructArray):
        fields = (_sizes_of(arrow, array.field(n)) for n in range(kind.num_fields))
        return sum(fields, _OBJECT_BYTES)
    if isinstance(array, arrow.UnionArray):
        fields = (_sizes_of(arrow, array.field(n)) for n in range(kind.num_fields))
        return max((float(np.max(sizes)) for sizes in fields), default=_POINTER_BYTES)
    if isinstance(array, arrow.RunEndEncodedArray):
        return float(np.max(_sizes_of(arrow, array.values)))
    if isinstance(array, arrow.DictionaryArray):
        entries = _sizes_of(arrow, array.dictionary)
        if not isinstance(entries, np.ndarray):
            return entries
        indices = array.indices.cast("int64").fill_null(-1).to_numpy()
        return np.asarray(np.where(indices < 0, _POINTER_BYTES, entries[indices]))
    name = str(kind).partition("<")[0]
    if name in ("string_view", "binary_view"):  # A null's view may say anything.
        lengths = _numbers(array, 1, "u4", 4 * count, 4)[::4]
        return np.asarray(_OBJECT_BYTES + lengths * array.is_valid().to_numpy(zero_copy_only=False))
    width = "i8" if name.startswith("large_") else "i4"
    if name.removeprefix("large_") in ("string", "binary"):
        return np.asarray(_OBJECT_BYTES + np.diff(_numbers(array, 1, width, count + 1)))
    if not kind.num_fields:
        return _OBJECT_BYTES + int(kind.byte_width)
    values = _sizes_of(arrow, array.values)
    if name == "fixed_size_list":
        if not isinstance(values, np.ndarray):
            return _OBJECT_BYTES + values * int(kind.list_size)
        starts = (array.offset + np.arange(count)) * kind.list_size
        ends = starts + kind.list_size
    elif name.endswith("list_view"):
        starts = _numbers(array, 1, width, count)
        ends = starts + _numbers(array, 2, width, count).astype("i8")
    else:
        offsets = _numbers(array, 1, width, count + 1)
        starts, ends = offsets[:-1], offsets[1:]
    if isinstance(values, np.ndarray):
        totals = np.append(0, np.cumsum(values))
        return np.asarray(
            _OBJECT_BYTES + totals.take(ends, mode="clip") - totals.take(starts, mode="clip")
        )
    return np.asarray(_OBJECT_BYTES + values * (ends - starts))


def _numbers(array: Any, buffer: int, dtype: str, count: int, per_value: int = 1) -> Any:
    skipped = array.offset * per_value
    return np.frombuffer(array.buffers()[buffer], dtype, skipped + count)[skipped:]
