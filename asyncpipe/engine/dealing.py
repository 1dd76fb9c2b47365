"""Dealing things out to ranks: whole while they divide evenly, and the rest in stripes.

Saved states depend on who gets what, so it must never change.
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
    """The numbers whose slot is from `low` up to `high`. They are evenly spread."""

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

    The leftovers are laid end to end and cut into equal stretches. So a rank opens two at most,
    where striping each over all ranks would have every rank read them all.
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
