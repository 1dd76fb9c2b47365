"""Turns a list of samples into one sample of arrays, as torch's `default_collate` does."""

import copy
import sys
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from functools import reduce
from types import NoneType
from typing import Any

import numpy as np

from asyncpipe.bridge.arrays import Stack, from_tensor, is_plain_tensor
from asyncpipe.engine.fields import get_field
from asyncpipe.engine.items import describe, is_batch
from asyncpipe.engine.randomness import current_call
from asyncpipe.ops.batch.padding import Fill, checked_fill, fill_for, fill_within

_TO_PAD = "; to pad them, pass pad="
_TO_STACK = "; pad= covers only the arrays and lists of numbers in its fields, so make it one array"
_NUMBERS = (int, float, complex, np.number, np.bool_)


@dataclass(frozen=True)
class Collator:
    """Its fields are in the keys of existing caches, so a new option needs a subclass."""

    to: str
    deferred: bool = field(default=False, compare=False)  # The bridge stacks, in shared memory.
    pad: Any = None  # A number, or a dict of them by field.
    lengths: bool = False

    def __call__(self, batch: Any) -> Any:
        if not isinstance(batch, (list, tuple)) or not batch:
            raise TypeError(
                f"collate() takes lists of samples, not {type(batch).__name__}; "
                "put batch() before it"
                + ", or if it is a batch of columns, leave collate() out"
                * isinstance(batch, dict)
            )
        return self._collate(batch, "sample", None if self.pad is None else Fill(self.pad, True))

    def _collate(self, batch: Sequence[Any], path: str, pad: Fill | None) -> Any:
        first = batch[0]
        if NoneType in map(type, batch):
            raise _holds_none(batch, path)
        if pad is not None:
            if is_paddable(batch, pad):
                return self._padded(batch, path, pad)
            for key in pad.value if isinstance(pad.value, Mapping) else ():
                get_field(first, key)
        if isinstance(first, (str, bytes)):
            return batch
        if isinstance(first, (np.ndarray, *_NUMBERS)) or _is_tensor(first):
            return self._stack(batch, path)
        if isinstance(first, Mapping):
            require_alike(batch, path, "fields", _fields_of)
            columns, pad = {}, fill_within(pad, first)
            for key in first:
                column = [sample[key] for sample in batch]
                fill = fill_for(pad, key, len(first) == 1)
                columns[key] = self._collate(column, f"{path}[{key!r}]", fill)
                if self.lengths and is_paddable(column, fill):
                    if (name := f"{key}_lengths") in first:
                        raise ValueError(f"{path} has a field {name!r} already")
                    columns[key], columns[name] = columns[key]
            if not isinstance(first, MutableMapping):
                return columns
            result = copy.copy(first)
            result.update(columns)
            return result
        if is_dataclass(first):
            require_alike(batch, path, "type", lambda sample: type(sample).__name__)
            record = copy.copy(first)  # Not through `__init__`, whose checks are for one sample.
            for name in (each.name for each in fields(first)):
                column = [getattr(sample, name) for sample in batch]
                collated = self._collate(column, f"{path}.{name}", fill_for(pad, name))
                object.__setattr__(record, name, collated)
            return record
        if isinstance(first, Sequence):
            return self._collate_sequences(batch, path, pad)
        raise TypeError(
            f"{path} is a {type(first).__name__}, which can't be collated; convert it to an "
            "array, drop it, or give collate() a function"
            + '. ap.decoders.image(to="torch") gives tensors'
            * hasattr(first, "getbands")
        )

    def _collate_sequences(self, batch: Sequence[Any], path: str, pad: Fill | None) -> Any:
        hint = _TO_PAD if pad is None or isinstance(pad.value, Mapping) else _TO_STACK
        require_alike(batch, path, "length", _length_of, hint)
        first = batch[0]
        columns = [
            self._collate(column, f"{path}[{n}]", fill_for(pad, _field_at(first, n, pad)))
            for n, column in enumerate(zip(*batch, strict=True))
        ]
        if hasattr(first, "_fields"):
            return type(first)(*columns)
        if type(first) is list or not isinstance(first, MutableSequence):
            return columns
        result = copy.copy(first)
        for position, column in enumerate(columns):
            result[position] = column
        return result

    def _padded(self, batch: Sequence[Any], path: str, fill: Fill) -> Any:
        torch: Any = sys.modules.get("torch")
        tensors = any(map(_is_tensor, batch)) and all(_is_tensor(v) or not len(v) for v in batch)
        rows: list[Any] = list(map(torch.as_tensor if tensors else np.asarray, batch))
        if not tensors and (odd := [n for n, row in enumerate(rows) if row.dtype == object]):
            where = sample_name(odd[0], len(batch))
            raise TypeError(f"{path} holds None, or another object, in the batch's {where}")
        # Empty rows don't decide the dtype or the number of axes: theirs may be only a default.
        axes = max(row.ndim for row in rows)
        typed = [row for row in rows if 0 not in row.shape]
        typed = typed or [row for row, v in zip(rows, batch, strict=True) if hasattr(v, "dtype")]
        dtypes = {row.dtype for row in typed} or {np.dtype(np.int64)}
        dtype = reduce(torch.promote_types, dtypes) if tensors else np.result_type(*dtypes)
        rows = [row.reshape((0,) * axes) if row.shape == (0,) else row for row in rows]
        require_alike(rows, path, "a number of axes", lambda row: row.ndim)
        shape, on_left = self._layout(rows, path, fill)
        if not tensors and dtype.kind not in "biufc":
            raise TypeError(f"{path} holds {dtype} values, and only numbers can be padded")
        has_gaps = any(row.shape != shape for row in rows)
        if fill.doubtful and has_gaps and axes > 1 and not str(dtype).endswith("bool"):
            raise ValueError(
                f"{path} may be an image's mask, in which 0 is a class. Name its pad in a dict, "
                'as in pad={"image": 0, "mask": 255}'
            )
        value = checked_fill(fill, dtype, path, has_gaps)
        padded = []
        for row in rows:
            if row.shape == shape:
                padded.append(row.to(dtype) if tensors else row.astype(dtype, copy=False))
                continue
            if tensors:
                padded.append(typed[0].new_full(shape, value, dtype=dtype))
            else:
                padded.append(np.full(shape, value, dtype))
            place = [*map(slice, row.shape)]
            for axis in range(on_left):
                place[axis] = slice(shape[axis] - row.shape[axis], None)
            padded[-1][tuple(place)] = row
        stacked = self._stack(padded, path)
        return (stacked, self._stack(list(map(len, rows)), path)) if self.lengths else stacked

    def _layout(self, rows: list[Any], path: str, fill: Fill) -> tuple[tuple[int, ...], int]:
        """The shape to pad to, and on how many of the first axes the padding comes first."""
        return tuple(map(max, zip(*(row.shape for row in rows), strict=True))), 0

    def _stack(self, batch: Sequence[Any], path: str) -> Any:
        first = batch[0]
        tensor = "" if self.to == "torch" else None
        rows: Any
        if all(isinstance(value, _NUMBERS) for value in batch):
            rows = np.array(batch)
            dtype = rows.dtype
            if dtype.kind not in "iub" and all(isinstance(value, int) for value in batch):
                raise OverflowError(f"{path} holds an integer that does not fit in 64 bits")
        elif all(is_plain_tensor(value) and value.dtype is first.dtype for value in batch):
            rows, names = zip(*map(from_tensor, batch), strict=True)
            dtype = rows[0].dtype
            if names[0] and tensor is None:
                raise TypeError(f"{path} is {first.dtype}, which NumPy has no type for")
            tensor = names[0] or tensor
        elif tensor is not None and any(map(_is_tensor, batch)):
            torch = sys.modules["torch"]  # Let torch handle gradients, devices and mixed dtypes.
            tensors = [torch.as_tensor(value) for value in batch]
            require_alike(tensors, path, "shape", lambda value: tuple(value.shape), _TO_PAD)
            return torch.stack(tensors)
        else:
            rows = [np.asarray(value) for value in batch]
            dtype = np.result_type(*{row.dtype for row in rows})
        if not isinstance(rows, np.ndarray):
            require_alike(rows, path, "shape", lambda row: row.shape, _TO_PAD)
        is_too_wide = tensor is not None and dtype.type in (np.longdouble, np.clongdouble)
        if dtype.kind not in "biufc" or is_too_wide:
            if tensor is None:
                if dtype.kind in "SU":  # NumPy would turn the numbers among them into text.
                    require_alike(rows, path, "type", _text_or_number)
                return np.stack(rows)
            raise TypeError(f"{path} holds {dtype} values in some sample, which a tensor can't")
        stack = Stack(rows, dtype.newbyteorder("="), tensor)
        return stack if self.deferred else stack.build()


def is_paddable(column: Sequence[Any], pad: Fill | None) -> bool:
    """Whether it holds arrays or lists of numbers. A tuple counts as a record, unless in a list."""
    if pad is None or isinstance(pad.value, Mapping):
        return False
    for value in column:
        if type(value) is tuple and not value and set(map(type, column)) != {tuple}:
            continue
        if not isinstance(value, list):
            return bool(getattr(value, "ndim", 0))
        while isinstance(value, list) and value:
            value = value[0]
        if type(value) is tuple:
            return all(isinstance(part, _NUMBERS) for part in value)
        if not isinstance(value, list):
            return isinstance(value, _NUMBERS)
    return True


def _field_at(sample: Any, position: int, pad: Fill | None) -> Any:
    """The key of a field's pad: its name in a named tuple, unless `pad` has its position."""
    if pad is None or (isinstance(pad.value, Mapping) and position in pad.value):
        return position
    return sample._fields[position] if hasattr(sample, "_fields") else position


def _holds_none(batch: Sequence[Any], path: str) -> TypeError:
    places = [n for n, value in enumerate(batch) if value is None]
    where = f"the batch's {sample_name(places[0], len(batch))}"
    if len(places) == len(batch):
        what = f"is a NoneType in {where} and all that follow, which can't be collated"
    else:
        what = f"is None in {where}, so it holds object values, which can't be collated"
    return TypeError(f"{path} {what}; fill it in, filter the sample out, or drop the field")


def sample_name(position: int, count: int) -> str:
    """Names a sample by its position, and by its origin unless the batch has changed in length."""
    origin = current_call.get([None] * 3)[2]
    known = origin is not None and is_batch(origin) and len(origin) == count
    return f"sample {position}" + (f" ({describe(origin[position])})" if known else "")


def _is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _fields_of(sample: Any) -> Any:
    return set(sample) if isinstance(sample, Mapping) else type(sample).__name__


def _text_or_number(row: Any) -> str:
    return "text" if row.dtype.kind in "SU" else "number"


def _length_of(sample: Any) -> Any:
    return len(sample) if isinstance(sample, Sequence) else type(sample).__name__


def require_alike(
    batch: Sequence[Any], path: str, aspect: str, measure: Callable[[Any], Any], hint: str = ""
) -> None:
    expected = measure(batch[0])
    for position, sample in enumerate(batch):
        if measure(sample) != expected:
            raise ValueError(
                f"{path} has {aspect} {expected} in the batch's {sample_name(0, len(batch))}, "
                f"but {measure(sample)} in its {sample_name(position, len(batch))}{hint}"
            )
