"""Dividing samples among ranks by a hash of their origins. A band is a range of those hashes.

Unlike dividing by position, this works even if ranks skip different samples. Saved states depend
on which rank gets what, so the arithmetic must never change.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

from asyncpipe.engine.dealing import RankInfo
from asyncpipe.engine.items import Origin, identity
from asyncpipe.engine.randomness import derive

_HASHES = 2**32
_MIN_PART = 64  # A rank gets no part of a band that is under 1/64 of its work: it is not worth it.


class Band(NamedTuple):
    """The samples whose hash is from `low` up to `high`."""

    low: int = 0
    high: int = _HASHES

    def takes(self, origin: Origin) -> bool:
        return self == EVERY_SAMPLE or self.low <= derive(*identity(origin)) >> 96 < self.high

    def takes_from(self, wider: "Band", origin: Origin) -> bool:
        """For an item made of a wider band's samples, whose own hash may lie outside that band."""
        if self == wider:
            return True
        place = wider.low + derive(*identity(origin)) % (wider.high - wider.low)
        return self.low <= place < self.high


EVERY_SAMPLE = Band()


def deal_bands(
    bands: list[Band], may_cut: Callable[[int], bool], rank_info: RankInfo
) -> list[tuple[int, Band]]:
    """A rank's parts of these bands, each with the number of the band that it is from.

    The bands are laid end to end and cut into equal stretches, one for each rank. A cut moves to
    the nearest edge of its band if that may not be cut, or if the part would be tiny.
    """
    edges = [0, *accumulate(band.high - band.low for band in bands)]
    stretch = edges[-1] // rank_info.world_size

    def cut(rank: int) -> int:
        at = edges[-1] * rank // rank_info.world_size
        for number in range(len(bands)):
            if edges[number] < at < edges[number + 1]:
                nearest = min(edges[number : number + 2], key=lambda edge: abs(edge - at))
                is_worth_it = abs(nearest - at) * _MIN_PART > stretch
                return at if is_worth_it and may_cut(number) else nearest
        return at

    start, end = cut(rank_info.rank), cut(rank_info.rank + 1)
    parts = []
    for number, band in enumerate(bands):
        low, high = max(start, edges[number]), min(end, edges[number + 1])
        if low < high:
            offset = band.low - edges[number]
            parts.append((number, Band(low + offset, high + offset)))
    return parts
