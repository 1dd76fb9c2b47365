"""A list of samples to one sample of arrays, as torch's `default_collate` does it."""

import copy
import sys
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np

from asyncpipe.bridge.arrays import Stack, from_tensor, is_plain_tensor
from asyncpipe.engine.fields import get_field
from asyncpipe.engine.items import describe, is_batch
from asyncpipe.engine.randomness import current_call

_TO_PAD = "; to pad them, pass pad="
_TO_STACK = "; pad= covers only the arrays and lists of numbers in its fields, so make it one array"
_NUMBERS = (int, float, complex, np.number, np.bool_)


@dataclass(frozen=True)
class Collator:
    to: str
    deferred: bool = False  # Leaves stacking to the bridge, which does it in shared memory.
    pad: Any = None  # A number, or a dict of them by field.
    lengths: bool = False

    def __call__(self, batch: Any) -> Any:
        if not isinstance(batch, (list, tuple)) or not batch:
            raise TypeError(
                f"collate() takes lists of samples, not {type(batch).__name__}; "
                "put batch() before it"
            )
        if isinstance(self.pad, Mapping) and isinstance(batch[0], Mapping):
            for field in self.pad:
                get_field(batch[0], field)
        return self._collate(batch, "sample", self.pad)

    def _collate(self, batch: Sequence[Any], path: str, pad: Any) -> Any:
        first = batch[0]
        if _is_paddable(batch, pad):
            return self._padded(batch, path, pad)
        if isinstance(first, (str, bytes)):
            return batch
        if isinstance(first, (np.ndarray, *_NUMBERS)) or _is_tensor(first):
            return self._stack(batch, path)
        if isinstance(first, Mapping):
            _require_alike(batch, path, "fields", _fields_of)
            columns = {}
            for key in first:
                column, fill = [sample[key] for sample in batch], _pad_for(pad, key)
                columns[key] = self._collate(column, f"{path}[{key!r}]", fill)
                if self.lengths and _is_paddable(column, fill):
                    if (name := f"{key}_lengths") in first:
                        raise ValueError(f"{path} has a field {name!r} already")
                    columns[key], columns[name] = columns[key]
            if not isinstance(first, MutableMapping):
                return columns
            result = copy.copy(first)
            result.update(columns)
            return result
        if is_dataclass(first):
            _require_alike(batch, path, "type", lambda sample: type(sample).__name__)
            record = copy.copy(first)  # Not through `__init__`, whose checks are for one sample.
            for name in (field.name for field in fields(first)):
                column = self._collate(
                    [getattr(s, name) for s in batch], f"{path}.{name}", _pad_for(pad, name)
                )
                object.__setattr__(record, name, column)
            return record
        if isinstance(first, Sequence):
            return self._collate_sequences(batch, path, pad)
        raise TypeError(
            f"{path} is a {type(first).__name__}, which can't be collated; convert it to an "
            "array, drop it, or give collate() a function"
        )

    def _collate_sequences(self, batch: Sequence[Any], path: str, pad: Any) -> Any:
        _require_alike(batch, path, "length", _length_of, _TO_PAD if pad is None else _TO_STACK)
        first = batch[0]
        transposed = enumerate(zip(*batch, strict=True))
        columns = [
            self._collate(column, f"{path}[{n}]", _pad_for(pad, n)) for n, column in transposed
        ]
        if hasattr(first, "_fields"):
            return type(first)(*columns)
        if type(first) is list or not isinstance(first, MutableSequence):
            return columns
        result = copy.copy(first)
        for position, column in enumerate(columns):
            result[position] = column
        return result

    def _padded(self, batch: Sequence[Any], path: str, fill: float) -> Any:
        tensors = all(map(_is_tensor, batch))
        rows: list[Any] = list(batch) if tensors else [np.asarray(value) for value in batch]
        _require_alike(rows, path, "a number of axes", lambda row: row.ndim)
        shape = tuple(map(max, zip(*(row.shape for row in rows), strict=True)))
        # An empty list has no type of its own.
        typed = [row for row, v in zip(rows, batch, strict=True) if len(v) or hasattr(v, "dtype")]
        dtype = None if tensors else np.result_type(*(typed or [np.int64]))
        if (
            dtype is not None
            and dtype.kind in "iu"
            and not np.iinfo(dtype).min <= fill <= np.iinfo(dtype).max
        ):
            raise ValueError(f"{path} is {dtype}, which can't hold pad={fill}")
        is_mask = str(rows[0].dtype if dtype is None else dtype).endswith("bool")
        if is_mask and fill not in (0, 1) and any(row.shape != shape for row in rows):
            raise cannot_pad_booleans(path, fill)
        if fill % 1 and not (rows[0].is_floating_point() if dtype is None else dtype.kind in "fc"):
            raise ValueError(f"{path} holds integers, which can't hold pad={fill}")
        padded = [
            row.new_full(shape, fill) if tensors else np.full(shape, fill, dtype) for row in rows
        ]
        for out, row in zip(padded, rows, strict=True):
            out[tuple(map(slice, row.shape))] = row
        stacked = self._stack(padded, path)
        return (stacked, self._stack(list(map(len, rows)), path)) if self.lengths else stacked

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
            torch = sys.modules["torch"]  # Gradients, devices and mixed types are best left to it.
            tensors = [torch.as_tensor(value) for value in batch]
            _require_alike(tensors, path, "shape", lambda value: tuple(value.shape), _TO_PAD)
            return torch.stack(tensors)
        else:
            rows = [np.asarray(value) for value in batch]
            dtype = np.result_type(*{row.dtype for row in rows})
        if not isinstance(rows, np.ndarray):
            _require_alike(rows, path, "shape", lambda row: row.shape, _TO_PAD)
        if dtype.kind not in "biufc":
            if tensor is None:
                if dtype.kind in "SU":  # NumPy would turn the numbers among them into text.
                    _require_alike(rows, path, "type", _text_or_number)
                return np.stack(rows)
            raise TypeError(f"{path} holds {dtype} values in some sample, which a tensor can't")
        stack = Stack(rows, dtype.newbyteorder("="), tensor)
        return stack if self.deferred else stack.build()


def cannot_pad_booleans(what: str, fill: float) -> ValueError:
    return ValueError(
        f"{what} holds booleans, which can't hold pad={fill}. Give pad= a dict of values by field"
    )


def _pad_for(pad: Any, field: Any) -> Any:
    return pad.get(field) if isinstance(pad, Mapping) else pad


def _is_paddable(column: Sequence[Any], pad: Any) -> bool:
    """Whether it holds arrays or lists of numbers. A tuple is taken for fields."""
    if pad is None or isinstance(pad, Mapping):
        return False
    value = next((each for each in column if not isinstance(each, list) or each), [0])
    if isinstance(value, list):
        while isinstance(value, list) and value:
            value = value[0]
        return isinstance(value, _NUMBERS)
    return bool(getattr(value, "ndim", 0))


def _name(position: int, count: int) -> str:
    """A sample's place in the batch, and where it came from if the batch is as it was made."""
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


def _require_alike(
    batch: Sequence[Any], path: str, aspect: str, measure: Callable[[Any], Any], hint: str = ""
) -> None:
    expected = measure(batch[0])
    for position, sample in enumerate(batch):
        if measure(sample) != expected:
            raise ValueError(
                f"{path} has {aspect} {expected} in the batch's {_name(0, len(batch))}, "
                f"but {measure(sample)} in its {_name(position, len(batch))}{hint}"
            )
