"""Which items of an index lie together in storage, so that a shuffle by blocks keeps them so."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from asyncpipe.engine.randomness import Positions

_RUN_ITEMS, _MIXED_RUNS = 256, 32
_COUNTED_AT_ONCE = 1 << 15
_KEPT_POSITIONS = 1 << 20  # Of the latest runs, which a large buffer mixes with each other.


class Layout(NamedTuple):
    """Divides an index into runs of items. Its arrays are of int64."""

    starts: Positions  # How many items come before each run, and then how many there are.
    mixed: int = _MIXED_RUNS  # How many runs to mix with each other, unless the user says.
    # The positions of the items with these offsets in these runs, if they are not consecutive.
    scattered: Callable[[Positions, Positions], Positions] | None = None

    @classmethod
    def of(cls, size: int, length: int | None) -> "Layout":
        return cls(np.append(np.arange(0, size, length or _RUN_ITEMS), size))

    @classmethod
    def joined(cls, parts: Sequence["Layout"]) -> "Layout":
        """Of indexes that follow each other."""
        starts = list(accumulate((int(part.starts[-1]) for part in parts), initial=0))
        firsts = list(accumulate((len(part.starts) - 1 for part in parts), initial=0))

        def locate(runs: Positions, offsets: Positions) -> Positions:
            owners, positions = np.searchsorted(firsts, runs, "right") - 1, np.empty_like(offsets)
            for n in np.unique(owners).tolist():
                own = owners == n
                positions[own] = starts[n] + parts[n].locate(runs[own] - firsts[n], offsets[own])
            return positions

        edges = [part.starts[:-1] + start for part, start in zip(parts, starts, strict=False)]
        scattered = locate if any(part.scattered for part in parts) else None
        return cls(np.concatenate([*edges, starts[-1:]]), min(p.mixed for p in parts), scattered)

    def locate(self, runs: Positions, offsets: Positions) -> Positions:
        if self.scattered is not None:
            return self.scattered(runs, offsets)
        return np.asarray(self.starts[runs] + offsets)

    def stretch(
        self, first: int, size: int, moved: Callable[[Positions], Positions] | None = None
    ) -> "Layout":
        """Of the `size` items from `first` on, once each has been `moved` to another position."""
        if moved is None and self.scattered is None:
            return self._replace(starts=np.clip(self.starts - first, 0, size))

        def own(start: int, end: int) -> tuple[Positions, Positions]:
            """The run and the new position of those that it keeps, from `start` to `end`."""
            places = np.arange(start, end)
            runs = np.searchsorted(self.starts, places, "right") - 1
            positions = self.locate(runs, places - self.starts[runs])
            if moved is not None:
                positions = moved(positions.astype(np.uint64)).astype(np.int64)
            kept = (positions >= first) & (positions < first + size)
            return runs[kept], positions[kept] - first

        counts, total = np.zeros(len(self.starts), np.int64), int(self.starts[-1])
        for start in range(0, total, _COUNTED_AT_ONCE):
            np.add.at(counts, own(start, min(total, start + _COUNTED_AT_ONCE))[0] + 1, 1)
        kept_runs = max(2 * self.mixed, _KEPT_POSITIONS * len(self.starts) // max(1, total))
        members = lru_cache(kept_runs)(lambda run: own(*self.starts[run : run + 2])[1])

        def locate(runs: Positions, offsets: Positions) -> Positions:
            positions = np.empty_like(offsets)
            for run in np.unique(runs).tolist():
                positions[runs == run] = members(run)[offsets[runs == run]]
            return positions

        return Layout(counts.cumsum(), self.mixed, locate)
