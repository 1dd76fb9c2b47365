"""Which items of an index lie together in storage, so that a shuffle by blocks keeps them so."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from asyncpipe.engine.randomness import Positions

_RUN_ITEMS, _MIXED_RUNS = 256, 32
_TESTED_AT_ONCE = 1 << 15
_WORD_BITS = 128


class Layout(NamedTuple):
    """Puts an index's items in the order of storage, and divides that into runs.

    An item's *place* is its number in that order. The arrays are of int64.
    """

    starts: Positions  # The first place of each run, and then how many there are.
    mixed: int = _MIXED_RUNS  # How many runs to mix with each other, unless the user says.
    scattered: Callable[[Positions], Positions] | None = None  # If a place is not the position.

    @classmethod
    def of(cls, size: int, length: int | None) -> "Layout":
        return cls(np.append(np.arange(0, size, length or _RUN_ITEMS), size))

    @classmethod
    def joined(cls, parts: Sequence["Layout"]) -> "Layout":
        """Of indexes that follow each other."""
        firsts = list(accumulate((int(part.starts[-1]) for part in parts), initial=0))

        def locate(places: Positions) -> Positions:
            owners, positions = np.searchsorted(firsts, places, "right") - 1, np.empty_like(places)
            for n in np.unique(owners).tolist():
                own = owners == n
                positions[own] = firsts[n] + parts[n].positions_at(places[own] - firsts[n])
            return positions

        edges = [part.starts[:-1] + first for part, first in zip(parts, firsts, strict=False)]
        scattered = locate if any(part.scattered for part in parts) else None
        return cls(np.concatenate([*edges, firsts[-1:]]), min(p.mixed for p in parts), scattered)

    def positions_at(self, places: Positions) -> Positions:
        return places if self.scattered is None else self.scattered(places)

    def stretch(
        self, first: int, size: int, moved: Callable[[Positions], Positions] | None = None
    ) -> "Layout":
        """Of the `size` items from `first` on, once each has been `moved` to another position."""
        if moved is None and self.scattered is None:
            return self._replace(starts=np.clip(self.starts - first, 0, size))

        def new_positions(places: Positions) -> Positions:
            positions = self.positions_at(places)
            if moved is not None:
                positions = moved(positions.astype(np.uint64)).astype(np.int64)
            return positions - first

        def is_kept(places: Positions) -> Positions:
            return np.asarray(new_positions(places).astype(np.uint64) < size)

        kept = _Subset(int(self.starts[-1]), is_kept)
        return Layout(kept.before(self.starts), self.mixed, lambda at: new_positions(kept.nth(at)))


class _Subset:
    """Some of the numbers below `size`, in 1.5 bits for each of those."""

    def __init__(self, size: int, has: Callable[[Positions], Positions]) -> None:
        self._words = np.zeros((size // _WORD_BITS + 1, _WORD_BITS // 8), np.uint8)
        self._counts = np.zeros(len(self._words) + 1, np.int64)  # Of the members before each word.
        for start in range(0, size, _TESTED_AT_ONCE):
            bits = has(np.arange(start, min(size, start + _TESTED_AT_ONCE)))
            bits = np.pad(bits, (0, -len(bits) % _WORD_BITS)).reshape(-1, _WORD_BITS)
            words = slice(start // _WORD_BITS, start // _WORD_BITS + len(bits))
            self._words[words], self._counts[1:][words] = np.packbits(bits, 1), bits.sum(1)
        np.cumsum(self._counts, out=self._counts)

    def before(self, numbers: Positions) -> Positions:
        """How many members lie below each."""
        counts = []
        for start in range(0, len(numbers), _TESTED_AT_ONCE):
            words, bits = np.divmod(numbers[start : start + _TESTED_AT_ONCE], _WORD_BITS)
            below = np.unpackbits(self._words[words], 1) & (np.arange(_WORD_BITS) < bits[:, None])
            counts.append(self._counts[words] + below.sum(1, np.int64))
        return np.concatenate(counts)

    def nth(self, ranks: Positions) -> Positions:
        words = np.searchsorted(self._counts, ranks, "right") - 1
        seen = np.unpackbits(self._words[words], 1).cumsum(1, np.uint8)
        within = (ranks - self._counts[words]).astype(np.uint8)
        return np.asarray(words * _WORD_BITS + (seen > within[:, None]).argmax(1))
