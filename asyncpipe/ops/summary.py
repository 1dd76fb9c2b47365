"""Computes statistics for each field of the samples, in one pass."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np

from asyncpipe.bridge.arrays import Array

_MAX_LABELS = 100_000
_MAX_LABEL_LENGTH = 256


@dataclass(frozen=True)
class Summary:
    """A field's statistics. `count` is the number of values, per channel if there are channels.
    `std` is the population standard deviation. `counts` has the frequency of each label (a single
    integer, boolean or short string), or is None beyond 100,000 distinct labels.
    """

    count: int
    mean: Any = None
    std: Any = None
    min: Any = None
    max: Any = None
    counts: dict[Any, int] | None = None


@dataclass
class FieldStats:
    """Running statistics, merged by Chan's method: a sum of squares is imprecise for big means."""

    count: int = 0
    mean: Any = None
    m2: Any = None  # The sum of squared distances from the mean.
    low: Any = None
    high: Any = None
    labels: Counter[Any] | None = None

    def merge(self, other: "FieldStats", name: Any) -> None:
        if (self.mean is None) != (other.mean is None):
            raise TypeError(f"the field {name!r} holds both text and numbers")
        total = self.count + other.count
        if self.mean is not None:
            if np.shape(self.mean) != np.shape(other.mean):
                sizes = f"{np.size(self.mean)} and {np.size(other.mean)}"
                raise ValueError(f"the field {name!r} has both {sizes} channels along that axis")
            with np.errstate(invalid="ignore"):
                step = other.mean - self.mean
                self.mean = self.mean + step * (other.count / total)
                self.m2 = self.m2 + other.m2 + step**2 * (self.count * other.count / total)
            self.low, self.high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        self.count = total
        if self.labels is None or other.labels is None or len(self.labels) > _MAX_LABELS:
            self.labels = None
        else:
            self.labels.update(other.labels)

    def summary(self) -> Summary:
        counts = None if self.labels is None else dict(self.labels.most_common())
        if self.mean is None:
            return Summary(self.count, counts=counts)
        figures = self.mean, np.sqrt(self.m2 / self.count), self.low, self.high
        plain = (each if np.ndim(each) else np.asarray(each).item() for each in figures)
        return Summary(self.count, *plain, counts=counts)  # type: ignore[misc]


def field_stats(axis: int | None, item: Any) -> dict[Any, FieldStats]:
    found = ((name, _tally(value, axis)) for name, value in _leaves(item, None))
    return {name: tally for name, tally in found if tally is not None}


def _leaves(value: Any, name: Any) -> Iterator[tuple[Any, Any]]:
    members: Any
    if isinstance(value, Mapping):
        members = [pair for pair in value.items() if not str(pair[0]).startswith("__")]
    elif is_dataclass(value):
        members = [(field.name, getattr(value, field.name)) for field in fields(value)]
    elif isinstance(value, tuple) or (name is None and _is_record(value)):
        members = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    else:
        yield "value" if name is None else name, value
        return
    for key, member in members:
        yield from _leaves(member, key if name is None else f"{name}.{key}")


def _is_record(item: Any) -> bool:
    """Whether it lists other things than numbers. A field that does has no statistics."""
    flat = (int, float, np.number, list)
    return isinstance(item, list) and not all(isinstance(member, flat) for member in item)


def _tally(value: Any, axis: int | None) -> FieldStats | None:
    if isinstance(value, str):
        return FieldStats(1, labels=Counter([value]) if len(value) <= _MAX_LABEL_LENGTH else None)
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.double() if value.is_floating_point() else value
    try:
        array: Array = np.asarray(value)
    except ValueError:  # Ragged.
        return None
    if array.dtype.kind not in "biuf" or not array.size:
        return None
    labels = Counter([array.item()]) if not array.ndim and array.dtype.kind != "f" else None
    values: Array
    if axis is None or not -array.ndim <= axis < array.ndim:
        values = array.reshape(-1)
    else:
        values = np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)
    with np.errstate(invalid="ignore"):
        mean = values.mean(-1, np.float64)
        m2 = np.square(values - mean[..., None], dtype=np.float64).sum(-1)
    return FieldStats(values.shape[-1], mean, m2, values.min(-1), values.max(-1), labels)
