"""A list of samples to one sample of arrays, as torch's `default_collate` does it."""

import copy
import sys
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, TypeVar

import numpy as np

from asyncpipe.bridge.arrays import Stack, from_tensor, is_plain_tensor
from asyncpipe.engine.context import Context
from asyncpipe.engine.steps import Step
from asyncpipe.ops.mapping import Map

T = TypeVar("T")

_NUMBERS = (int, float, complex, np.number, np.bool_)


@dataclass(frozen=True, eq=False)
class Collate(Map[T]):
    @property
    def signature(self) -> str:
        return "collate"

    @property
    def imports(self) -> tuple[str, ...]:
        return ("torch",) if isinstance(self.fn, Collator) and self.fn.to == "torch" else ()

    def step(self, ctx: Context, in_worker: bool) -> Step:
        if in_worker and isinstance(self.fn, Collator):
            return Step(self.name, self.number, Collator(self.fn.to, deferred=True))
        return super().step(ctx, in_worker)


@dataclass(frozen=True)
class Collator:
    to: str
    deferred: bool = False  # Leaves stacking to the bridge, which does it in shared memory.

    def __call__(self, batch: Any) -> Any:
        if not isinstance(batch, (list, tuple)) or not batch:
            raise TypeError(
                f"collate() takes lists of samples, not {type(batch).__name__}; "
                "put batch() before it"
            )
        return self._collate(batch, "sample")

    def _collate(self, batch: Sequence[Any], path: str) -> Any:
        first = batch[0]
        if isinstance(first, (str, bytes)):
            return batch
        if isinstance(first, (np.ndarray, *_NUMBERS)) or _is_tensor(first):
            return self._stack(batch, path)
        if isinstance(first, Mapping):
            _require_alike(batch, path, "fields", _fields_of)
            columns = {k: self._collate([s[k] for s in batch], f"{path}[{k!r}]") for k in first}
            if not isinstance(first, MutableMapping):
                return columns
            result = copy.copy(first)
            result.update(columns)
            return result
        if is_dataclass(first):
            _require_alike(batch, path, "type", lambda sample: type(sample).__name__)
            record = copy.copy(first)  # Not through `__init__`, whose checks are for one sample.
            for name in (field.name for field in fields(first)):
                column = self._collate([getattr(s, name) for s in batch], f"{path}.{name}")
                object.__setattr__(record, name, column)
            return record
        if isinstance(first, Sequence):
            return self._collate_sequences(batch, path)
        raise TypeError(
            f"{path} is a {type(first).__name__}, which can't be collated; convert it to an "
            "array, drop it, or give collate() a function"
        )

    def _collate_sequences(self, batch: Sequence[Any], path: str) -> Any:
        _require_alike(batch, path, "length", _length_of)
        first = batch[0]
        transposed = enumerate(zip(*batch, strict=True))
        columns = [self._collate(column, f"{path}[{n}]") for n, column in transposed]
        if hasattr(first, "_fields"):
            return type(first)(*columns)
        if type(first) is list or not isinstance(first, MutableSequence):
            return columns
        result = copy.copy(first)
        for position, column in enumerate(columns):
            result[position] = column
        return result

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
            _require_alike(tensors, path, "shape", lambda value: tuple(value.shape))
            return torch.stack(tensors)
        else:
            rows = [np.asarray(value) for value in batch]
            dtype = np.result_type(*{row.dtype for row in rows})
        if not isinstance(rows, np.ndarray):
            _require_alike(rows, path, "shape", lambda row: row.shape)
        if dtype.kind not in "biufc":
            if tensor is None:
                return np.stack(rows)
            raise TypeError(f"{path} holds {dtype} values in some sample, which a tensor can't")
        stack = Stack(rows, dtype.newbyteorder("="), tensor)
        return stack if self.deferred else stack.build()


def _is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _fields_of(sample: Any) -> Any:
    return set(sample) if isinstance(sample, Mapping) else type(sample).__name__


def _length_of(sample: Any) -> Any:
    return len(sample) if isinstance(sample, Sequence) else type(sample).__name__


def _require_alike(
    batch: Sequence[Any], path: str, aspect: str, measure: Callable[[Any], Any]
) -> None:
    expected = measure(batch[0])
    for position, sample in enumerate(batch):
        if measure(sample) != expected:
            raise ValueError(
                f"{path} has {aspect} {expected} in the batch's sample 0, "
                f"but {measure(sample)} in its sample {position}"
            )
