"""`ap.Origins`: the samples behind an item, as `loader.origins` gives them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain
from typing import TypeAlias

from asyncpipe import errors
from asyncpipe.engine.items import Origin, describe, parts_of

# By a source's number in this epoch: its number in the pipeline as written, and its input's name.
Labels: TypeAlias = Mapping[int, tuple[int, str | None]]


class Origins(tuple[errors.Origin, ...]):
    """The `Origin` of each sample in an item, in order."""

    _rows: tuple["Origins", ...] | None = None

    @property
    def rows(self) -> tuple["Origins", ...]:
        """The same origins, grouped by the batch's row, the packed row's sequence or the `zip`'s
        input. A single sample is one row."""
        return (self,) if self._rows is None else self._rows


def labelled(origins: Origins, labels: Labels) -> Origins:
    if not labels:
        return origins
    new = Origins(origin_labelled(origin, labels) for origin in origins)
    new._rows = origins._rows and tuple(labelled(row, labels) for row in origins._rows)
    return new


def origin_labelled(origin: errors.Origin, labels: Labels) -> errors.Origin:
    number, name = labels.get(origin.input, (origin.input, None))
    samples = tuple(origin_labelled(sample, labels) for sample in origin.samples)
    return replace(origin, input=number, name=name, samples=samples)


def origins_in(origin: Origin) -> Origins:
    if (parts := parts_of(origin)) is None:
        return Origins((describe(origin),))
    return origins_in_rows(parts)


def origins_in_rows(parts: Iterable[Origin]) -> Origins:
    rows = tuple(map(origins_in, parts))
    origins = Origins(chain.from_iterable(rows))
    origins._rows = rows
    return origins
