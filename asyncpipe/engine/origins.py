"""`ap.Origins`: the samples behind an item, as `loader.origins` gives them."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain

from asyncpipe import errors
from asyncpipe.engine.items import Origin, describe, parts_of


class Origins(tuple[errors.Origin, ...]):
    """The `Origin` of each sample in an item, in order."""

    _rows: tuple["Origins", ...] | None = None

    @property
    def rows(self) -> tuple["Origins", ...]:
        """The same origins, grouped by the batch's row, the packed row's sequence or the `zip`'s
        input. A single sample is one row."""
        return (self,) if self._rows is None else self._rows


def renumbered(origins: Origins, inputs: Mapping[int, int]) -> Origins:
    """With other numbers for these `inputs`."""
    if not inputs:
        return origins
    new = Origins(origin_renumbered(origin, inputs) for origin in origins)
    new._rows = origins._rows and tuple(renumbered(row, inputs) for row in origins._rows)
    return new


def origin_renumbered(origin: errors.Origin, inputs: Mapping[int, int]) -> errors.Origin:
    samples = tuple(origin_renumbered(sample, inputs) for sample in origin.samples)
    return replace(origin, input=inputs.get(origin.input, origin.input), samples=samples)


def origins_in(origin: Origin) -> Origins:
    if (parts := parts_of(origin)) is None:
        return Origins((describe(origin),))
    return origins_in_rows(parts)


def origins_in_rows(parts: Iterable[Origin]) -> Origins:
    rows = tuple(map(origins_in, parts))
    origins = Origins(chain.from_iterable(rows))
    origins._rows = rows
    return origins
