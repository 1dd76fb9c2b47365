"""What a `PackedOrigin` may hold in place of a tuple of origins. Caches pickle these by name."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from asyncpipe.engine.items import (
    Lineage,
    Origin,
    PackedOrigin,
    is_batch,
    origins_within,
    parts_of,
    with_input_moved,
    with_members,
)
from asyncpipe.engine.randomness import hash64
from asyncpipe.errors import Error


@dataclass(slots=True, eq=False)
class UnknownLineage(Lineage):
    reason: str

    def origins(self) -> tuple[Origin, ...]:
        raise Error(f"The item's origins are not known. {self.reason}")

    def on(self, origin: Origin) -> Origin:
        """This origin, or each of this batch's, with nothing known of what lies behind it."""
        if is_batch(origin):
            return with_members(origin, map(self.on, origin))
        return PackedOrigin(origin, self)


@dataclass(slots=True, eq=False)
class NestedLineage(Lineage):
    """Of an item of the pipeline that `flat_map`'s function gave for the item `outer`."""

    outer: Origin
    inner: Origin

    def origins(self) -> tuple[Origin, ...]:
        placed = self._placed(self.inner)
        return parts_of(placed) or (placed,)

    def split(self, count: int) -> list[Lineage]:
        return [NestedLineage(self.outer, each) for each in origins_within(self.inner, count)]

    def _placed(self, inner: Origin) -> Origin:
        """The inner pipeline's sources have no numbers in this one, so it gets `outer`'s."""
        if (parts := parts_of(inner)) is not None:
            return tuple(map(self._placed, parts))
        outer = self.outer
        if inner[0]:
            return (inner[0], "", *_first_sample(outer)[2:4], *inner[4:])
        return outer if parts_of(outer) is not None else (*outer, inner[3])


@dataclass(slots=True, eq=False)
class SourceLineage(Lineage):
    """Of an item of a pipeline with one source, which is itself source `input` of another."""

    inner: Origin
    input: int

    def origins(self) -> tuple[Origin, ...]:
        moved = with_input_moved(self.inner, self.input)
        return parts_of(moved) or (moved,)

    def split(self, count: int) -> list[Lineage]:
        return [SourceLineage(each, self.input) for each in origins_within(self.inner, count)]


def _first_sample(origin: Origin) -> Origin:
    return _first_sample(origin[0]) if is_batch(origin) else origin


@dataclass(slots=True, eq=False)
class PoolLineage(Lineage):
    """Of rows `start` to `stop` of a pool. See ops/readers/read_columns.py."""

    runs: tuple[tuple[str, int, int, int, int], ...]  # (url, input, index, first row, rows)
    seed: int | None  # None unless the pool was shuffled.
    start: int
    stop: int

    def __reduce__(self) -> tuple[Any, ...]:
        return PoolLineage, (self.runs, self.seed, self.start, self.stop)  # Faster than by slots.

    def origins(self) -> tuple[Origin, ...]:
        ends = np.cumsum([run[4] for run in self.runs])
        places: Any = np.arange(self.start, self.stop)
        if self.seed is not None:
            places = _latest_order(int(ends[-1]), self.seed)[places]
        owners = np.searchsorted(ends, places, "right")
        runs = (self.runs[owner] for owner in owners.tolist())
        from_ends = (places - ends[owners]).tolist()
        return tuple(
            (url, "", input, index, first + rows + from_end)
            for (url, input, index, first, rows), from_end in zip(runs, from_ends, strict=True)
        )

    def split(self, count: int) -> list[Lineage]:
        if count != self.stop - self.start:
            return [self] * count
        runs, seed = self.runs, self.seed
        return [PoolLineage(runs, seed, row, row + 1) for row in range(self.start, self.stop)]


def pool_order(rows: int, seed: int) -> Any:
    """Sorts by hash, since NumPy's generators may change between its versions. Each row's number is
    in its key's low bits, which is several times faster than `argsort` and leaves no ties."""
    numbers, bits = np.arange(rows, dtype=np.uint64), np.uint64(rows.bit_length())
    keys = hash64(seed, numbers) >> bits << bits | numbers
    keys.sort()
    return (keys - (keys >> bits << bits)).view(np.int64)


_latest_order = lru_cache(maxsize=4)(pool_order)  # A loop may read the origins of every batch.
