"""Arrow record batches as NumPy columns. A column's form follows from its type, never its values.

pyarrow's `to_numpy` would not do: it turns integers into floats wherever it meets a null.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from asyncpipe import arguments
from asyncpipe.engine.extras import need
from asyncpipe.errors import MissingPackageError, UsageError

Column: TypeAlias = np.ndarray[Any, Any]
# By path: a column's name, and then those of the struct fields within it.
Columns: TypeAlias = dict[tuple[str, ...], Column]
Nulls: TypeAlias = float | str | Mapping[str, float | str] | None

NEEDS_PANDAS = "Nanosecond times need a package: pip install pandas"
OBJECTS = "Python objects"
_MASK = "mask"
_IS_NULL = "_is_null"


def checked_nulls(nulls: Any) -> Nulls:
    by_name = isinstance(nulls, Mapping)
    for rule in nulls.values() if by_name else () if nulls is None else (nulls,):
        if not (arguments.is_number(rule) or (isinstance(rule, str) and rule == _MASK)):
            raise TypeError(
                f'nulls must be a number, "mask", or a dict of those by column, not {nulls!r}.'
            )
    if by_name:
        names = arguments.names("The keys of nulls", list(nulls), "column names", True) or ()
        return {name: nulls[name] for name in sorted(names)}
    return nulls  # type: ignore[no-any-return]


class ColumnConverter:
    """For the record batches of one schema. `forms` describes each column that it gives."""

    def __init__(self, schema: Any, nulls: Nulls) -> None:
        self._arrow = need("pyarrow", "Reading columns")
        self.errors = (self._arrow.ArrowException, ValueError, ArithmeticError)  # From bad values.
        self._leaves = [leaf for field in schema for leaf in self._leaves_of(field, (), nulls)]
        self.forms = {leaf.path: leaf.form for leaf in self._leaves}
        for name in nulls if isinstance(nulls, Mapping) else ():
            if not any(name in _names_of(leaf.path) and leaf.is_numeric for leaf in self._leaves):
                raise UsageError(
                    f"nulls= names {name!r}, which is not a column of numbers or booleans. Those "
                    f"are {['.'.join(leaf.path) for leaf in self._leaves if leaf.is_numeric]}."
                )
        for leaf in self._leaves:
            if leaf.mask_path in self.forms:
                raise UsageError(
                    f"The mask of {leaf.path[-1]!r} would replace the column "
                    f"{leaf.path[-1] + _IS_NULL!r}. Give nulls= a number for it."
                )
            if leaf.mask_path is not None:
                self.forms[leaf.mask_path] = "a mask"

    def __call__(self, batch: Any) -> Columns:
        columns: Columns = {}
        arrays = (part for array in batch.columns for part in self._arrays_in(array))
        for leaf, array in zip(self._leaves, arrays, strict=True):
            columns[leaf.path] = leaf.convert(array)
            if leaf.mask_path is not None:
                columns[leaf.mask_path] = leaf.convert(array, as_mask=True)
        return columns

    def _leaves_of(self, field: Any, above: tuple[str, ...], nulls: Nulls) -> Iterator["_Leaf"]:
        path, kind = (*above, field.name), getattr(field.type, "storage_type", field.type)
        if self._arrow.types.is_struct(kind):
            for inner in kind:
                yield from self._leaves_of(inner, path, nulls)
        elif isinstance(nulls, Mapping):
            rules = (nulls[name] for name in _names_of(path) if name in nulls)
            yield _Leaf(self._arrow, path, kind, next(rules, None))
        else:
            yield _Leaf(self._arrow, path, kind, nulls)

    def _arrays_in(self, array: Any) -> list[Any]:
        if isinstance(array, self._arrow.ExtensionArray):
            array = array.storage
        if isinstance(array, self._arrow.StructArray):  # `flatten` makes a null's fields null.
            return [part for inner in array.flatten() for part in self._arrays_in(inner)]
        return [array]


class _Leaf:
    """A column that is not a struct. Its lists, if it has any, are `_levels`, outermost first."""

    def __init__(self, arrow: Any, path: tuple[str, ...], kind: Any, rule: Any) -> None:
        types, self._arrow, self.path = arrow.types, arrow, path
        self._levels: list[int | None] = []  # Each list's size, or None if that varies.
        while True:
            kind = getattr(kind, "storage_type", kind)
            if types.is_fixed_size_list(kind):
                self._levels.append(kind.list_size)
            elif types.is_list(kind) or types.is_large_list(kind):
                self._levels.append(None)
            elif not types.is_dictionary(kind):
                break
            kind = kind.value_type
        self._dtype, self._stored = _dtypes_of(types, kind)
        if None in self._levels:
            ragged = self._levels.index(None)
            if self._dtype.hasobject or None in self._levels[ragged + 1 :]:
                self._dtype = np.dtype(object)
                del self._levels[ragged:]
        self.is_numeric = self._dtype.kind in "biuf"
        rule = rule if self.is_numeric else None
        self.mask_path = (*path[:-1], path[-1] + _IS_NULL) if rule == _MASK else None
        self._fill = 0 if rule == _MASK else rule
        lists = (f"lists of {'' if size is None else f'{size} '}" for size in self._levels)
        in_utc = " in UTC" * bool(getattr(kind, "tz", None))
        self.form = "".join(lists) + (OBJECTS if self._dtype.hasobject else str(self._dtype))
        self.form += in_utc

    def convert(
        self, array: Any, as_mask: bool = False, depth: int = 0, in_null: Column | None = None
    ) -> Column:
        """`in_null` marks the values that only fill out a fixed-size list which is null."""
        if isinstance(array, self._arrow.ExtensionArray):
            array = array.storage
        stays_coded = depth == len(self._levels) and self._dtype.hasobject
        if isinstance(array, self._arrow.DictionaryArray) and not stays_coded:
            # First, since an entry may itself be null.
            return self.convert(array.dictionary_decode(), as_mask, depth, in_null)
        is_null = in_null
        if array.null_count:
            is_null = array.is_null().to_numpy(zero_copy_only=False)
            is_null = is_null if in_null is None else is_null | in_null
        count = len(array)
        if depth == len(self._levels):
            if as_mask:
                return np.zeros(count, bool) if is_null is None else is_null.copy()
            column = self._objects(array) if self._dtype.hasobject else self._numbers(array)
        elif (size := self._levels[depth]) is not None:
            values = array.values.slice(array.offset * size, count * size)
            within = None if is_null is None else is_null.repeat(size)
            flat = self.convert(values, as_mask, depth + 1, within)
            return flat.reshape(count, size, *flat.shape[1:])
        elif not count:  # An empty array need not have offsets.
            return np.empty(0, object)
        else:
            offsets = array.offsets.to_numpy()
            values = array.values.slice(offsets[0], offsets[-1] - offsets[0])
            flat = self.convert(values, as_mask, depth + 1)
            ends = pairwise((offsets - offsets[0]).tolist())
            column = np.fromiter((flat[start:end] for start, end in ends), object, count)
        if is_null is not None:
            column = column.copy()
            column[is_null] = None if column.dtype.hasobject else self._null()
        return column

    def _numbers(self, array: Any) -> Column:
        """Whatever Arrow left in a null's place is still there."""
        start, end = array.offset, array.offset + len(array)
        if start == end:
            return np.empty(0, self._dtype)
        data = array.buffers()[1]
        if self._dtype.kind == "b":
            bits = np.frombuffer(data, np.uint8)[start // 8 : -(-end // 8)]
            return np.unpackbits(bits, bitorder="little")[start % 8 :][: len(array)].view(bool)
        column: Column = np.frombuffer(data, self._stored, end)[start:]
        return column.astype(self._dtype, copy=not column.flags.writeable)

    def _objects(self, array: Any) -> Column:
        if isinstance(array, self._arrow.DictionaryArray) and len(array.dictionary):
            # Each entry in use becomes one object, so a long one takes no more by being repeated.
            indices = array.indices.fill_null(0) if array.null_count else array.indices
            used = indices.dictionary_encode()
            try:
                entries = self._objects(array.dictionary.take(used.dictionary))
            except self._arrow.ArrowNotImplementedError:  # As for string views.
                values = (array.dictionary[n].as_py() for n in used.dictionary.to_pylist())
                entries = np.fromiter(values, object, len(used.dictionary))
            rows: Column = entries.take(used.indices.to_numpy())
            return rows
        if str(array.type).removeprefix("large_") in ("string", "binary"):
            return array.to_numpy(zero_copy_only=False)  # type: ignore[no-any-return]
        try:
            return np.fromiter(array.to_pylist(), object, len(array))
        except ValueError as error:
            if "pandas" not in str(error):
                raise
            raise MissingPackageError(NEEDS_PANDAS) from None

    def _null(self) -> Any:
        """What stands for one."""
        name, dtype = ".".join(self.path), self._dtype
        if self._fill is None and dtype.kind in "fmM":
            return dtype.type("NaN" if dtype.kind == "f" else "NaT")
        if self._fill is None:
            raise UsageError(
                f"The column {name!r} has nulls, which {dtype} can't hold. Give a number to take "
                f"their place, as in nulls={{{name!r}: 0}}, or pass nulls='mask' to get "
                f"{name + _IS_NULL!r} beside it."
            )
        with np.errstate(all="ignore"):
            fill = np.asarray(self._fill).astype(dtype).item()
        if fill != self._fill and (dtype.kind != "f" or np.isinf(fill)):
            raise UsageError(
                f"The column {name!r} is {dtype}, which can't hold {self._fill!r} in place of its "
                "nulls. Give nulls= another number for it, or 'mask'."
            )
        return fill


def _dtypes_of(types: Any, kind: Any) -> tuple[np.dtype[Any], np.dtype[Any]]:
    """The dtype that holds an Arrow type's values exactly, and that in which Arrow keeps them."""
    if types.is_floating(kind) or types.is_integer(kind):
        letter = "f" if types.is_floating(kind) else "iu"[types.is_unsigned_integer(kind)]
        name = f"{letter}{kind.bit_width // 8}"
    elif types.is_date(kind):
        name = "M8[D]" if types.is_date32(kind) else "M8[ms]"
    elif types.is_timestamp(kind) or types.is_time(kind) or types.is_duration(kind):
        name = f"{'mM'[types.is_timestamp(kind)]}8[{kind.unit}]"
    else:
        name = "?" if types.is_boolean(kind) else "O"
    dtype = np.dtype(name)
    return dtype, np.dtype("i4") if dtype.kind in "mM" and kind.bit_width == 32 else dtype


def _names_of(path: tuple[str, ...]) -> list[str]:
    """`a.b.c`, `a.b` and `a`."""
    return [".".join(path[:end]) for end in range(len(path), 0, -1)]


def joined_rows(parts: Sequence[Columns], order: Column | None = None) -> Columns:
    """The rows of all the parts, in that order if one is given."""
    columns = {}
    for path, column in parts[0].items():
        if len(parts) > 1:
            pieces = [part[path] for part in parts]
            column = np.concatenate(pieces, out=_room_for(sum(map(len, pieces)), column))
        if order is not None:  # In its default mode, `take` would fill a copy first.
            column = column.take(order, 0, _room_for(len(order), column), "clip")
        columns[path] = column
    return columns


def _room_for(rows: int, like: Column) -> Column:
    """Arrow's allocator reuses its memory. NumPy's takes new pages, which are slow to fill."""
    shape = rows, *like.shape[1:]
    if like.dtype.hasobject:
        return np.empty(shape, object)
    buffer = need("pyarrow", "Reading columns").allocate_buffer(math.prod(shape) * like.itemsize)
    return np.ndarray(shape, like.dtype, buffer)


def as_batch(columns: Columns, start: int, end: int) -> dict[str, Any]:
    """Those rows as the user gets them, with a dict for each struct."""
    if max(map(len, columns), default=1) == 1:
        return {path[0]: column[start:end] for path, column in columns.items()}
    batch: dict[str, Any] = {}
    for path, column in columns.items():
        within = batch
        for name in path[:-1]:
            within = within.setdefault(name, {})
        within[path[-1]] = column[start:end]
    return batch
