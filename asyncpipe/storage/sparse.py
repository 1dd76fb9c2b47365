"""The parts of a remote object that have been fetched, which can be sent to a worker."""

from bisect import bisect_right
from collections.abc import Iterable
from typing import TypeAlias

Range: TypeAlias = tuple[int, int]


class NotFetchedError(Exception):
    """Names the ranges to fetch before trying again. It is handled, and never reaches a user."""

    def __init__(self, ranges: list[Range], exact: bool) -> None:
        """Unless they are `exact`, there is one, and the reader may stop anywhere in it."""
        self.ranges, self.exact = ranges, exact

    @property
    def gap(self) -> int:
        return self.ranges[0][1] - self.ranges[0][0]


class SparseFile:
    def __init__(self, size: int) -> None:
        self.size = size
        self.nbytes = 0
        self._starts: list[int] = []
        self._data: list[bytes] = []

    def add(self, start: int, data: bytes) -> None:
        """It must lie in one of the `gaps`."""
        at = bisect_right(self._starts, start)
        self._starts.insert(at, start)
        self._data.insert(at, data)
        self.nbytes += len(data)

    def read(self, count: int, start: int) -> bytes:
        """One or more of the bytes from `start` on."""
        at = bisect_right(self._starts, start)
        if at and (skipped := start - self._starts[at - 1]) < len(self._data[at - 1]):
            return self._data[at - 1][skipped : skipped + count]
        end = self._starts[at] if at < len(self._starts) else self.size
        raise NotFetchedError([(start, end)], exact=False)

    def gaps(self, start: int, end: int) -> list[Range]:
        found, end = [], min(end, self.size)
        for at in range(max(0, bisect_right(self._starts, start) - 1), len(self._starts)):
            if (first := self._starts[at]) >= end:
                break
            if first > start:
                found.append((start, first))
            start = max(start, first + len(self._data[at]))
        return found + [(start, end)] * (start < end)

    def require(self, ranges: Iterable[Range]) -> None:
        if gaps := [gap for each in ranges for gap in self.gaps(*each)]:
            raise NotFetchedError(gaps, exact=True)


def joined(ranges: Iterable[Range], gap: int) -> list[Range]:
    """In order, with those that are at most `gap` apart made one."""
    result: list[Range] = []
    for start, end in sorted(ranges):
        if result and start <= result[-1][1] + gap:
            result[-1] = result[-1][0], max(end, result[-1][1])
        else:
            result.append((start, end))
    return result
