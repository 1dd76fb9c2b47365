"""Dividing samples by a hash of their origins, where ranks may not all see the same sequence.

Saved states depend on who gets what, so it must never change.
"""

from itertools import accumulate
from typing import NamedTuple

from asyncpipe.engine.dealing import RankInfo
from asyncpipe.engine.items import Origin, identity
from asyncpipe.engine.randomness import derive

_HASHES = 2**32
_SLIVER = 64  # A rank does not read a share for less than this part of its work.


class Band(NamedTuple):
    """The samples whose hash is from `low` up to `high`."""

    low: int = 0
    high: int = _HASHES

    def takes(self, origin: Origin) -> bool:
        return self == EVERY_SAMPLE or self.low <= derive(*identity(origin)) >> 96 < self.high


EVERY_SAMPLE = Band()


def deal_bands(
    bands: list[Band], may_cut: list[bool], rank_info: RankInfo
) -> list[tuple[int, Band]]:
    """A rank's parts of these, by number. They are laid end to end and cut into equal stretches."""
    edges = [0, *accumulate(band.high - band.low for band in bands)]
    stretch = edges[-1] // rank_info.world_size

    def cut(rank: int) -> int:
        at = edges[-1] * rank // rank_info.world_size
        for number, divisible in enumerate(may_cut):
            if edges[number] < at < edges[number + 1]:
                nearest = min(edges[number : number + 2], key=lambda edge: abs(edge - at))
                return at if divisible and abs(nearest - at) * _SLIVER > stretch else nearest
        return at

    start, end = cut(rank_info.rank), cut(rank_info.rank + 1)
    parts = []
    for number, band in enumerate(bands):
        low, high = max(start, edges[number]), min(end, edges[number + 1])
        if low < high:
            offset = band.low - edges[number]
            parts.append((number, Band(low + offset, high + offset)))
    return parts
