"""Dealing things, such as files, to ranks in turn, as cards are dealt.

Those left over after the last full round are split: each rank gets a stripe of their records.
Saved states depend on which rank gets what, so the arithmetic must never change.
"""

from math import gcd
from typing import NamedTuple


class RankInfo(NamedTuple):
    rank: int
    world_size: int

    def __str__(self) -> str:
        return f"rank {self.rank} of {self.world_size}"


ALONE = RankInfo(0, 1)


class Stripe(NamedTuple):
    """An evenly spread subset of 0, 1, 2, ...: those whose `slot` is in `range(low, high)`."""

    step: int
    period: int
    low: int
    high: int

    def slot(self, number: int) -> int:
        return number * self.step % self.period

    def takes(self, number: int) -> bool:
        return self.low <= number * self.step % self.period < self.high

    def count(self, total: int) -> int:
        """How many of `range(total)` it takes."""
        periods, rest = divmod(total, self.period)
        return periods * (self.high - self.low) + sum(map(self.takes, range(rest)))


WHOLE = Stripe(1, 1, 0, 1)


def deal(count: int, rank_info: RankInfo) -> tuple[range, list[tuple[int, Stripe]]]:
    """Which of `count` things a rank gets whole, and its stripes of those that are left over.

    The leftovers are laid end to end and cut into equal stretches, so a rank opens at most two of
    them. If each were striped over all ranks, every rank would have to read them all.
    """
    rank, world_size = rank_info
    left = count % world_size
    whole = range(rank, count - left, world_size)
    if not left:
        return whole, []
    step, period = left // gcd(left, world_size), world_size // gcd(left, world_size)
    first, low = divmod(rank * step, period)
    stripes = [(count - left + first, Stripe(step, period, low, min(low + step, period)))]
    if low + step > period:
        stripes.append((count - left + first + 1, Stripe(step, period, 0, low + step - period)))
    return whole, stripes
