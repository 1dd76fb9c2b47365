"""Which items of a stream have been used up, and which only in part."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

ALL = 1 << 60  # The end of a span that takes in all the rest.


class Used:
    """Spans of item numbers. An item that is used in part, such as a sequence of which some tokens
    have been delivered, has a `Used` of its own for its tokens or children."""

    def __init__(self, *spans: tuple[int, int]) -> None:
        self._spans = [span for span in spans if span[0] < span[1]]
        self._parts: dict[int, Used] = {}
        self._tidy = False
        # For a file that is read in part: where its numbers start, as `(records read, bookmark)`.
        self.start: tuple[int, Any] | None = None

    def add(self, number: int, how: "bool | Used" = True) -> None:
        """`how` is as `at` gives it."""
        if how is True:
            self.add_span(number, number + 1)
        elif how:
            self._parts[number], self._tidy = how, False

    def add_span(self, start: int, stop: int) -> None:
        if start < stop:
            self._spans.append((start, stop))
            self._tidy = False

    def within(self, number: int) -> "Used":
        """What is used of one item, to add to."""
        self._tidy = False
        return self._parts.setdefault(number, Used())

    @property
    def spans(self) -> list[tuple[int, int]]:
        """In order, and apart from each other."""
        if not self._tidy:
            whole = [(n, n + 1) for n, part in self._parts.items() if part.spans == [(0, ALL)]]
            spans: list[tuple[int, int]] = []
            for start, stop in sorted(self._spans + whole):
                if spans and start <= spans[-1][1]:
                    start, stop = spans[-1][0], max(stop, spans.pop()[1])
                spans.append((start, stop))
            self._spans, self._tidy = spans, True
            self._parts = {n: part for n, part in self._parts.items() if part and not self._has(n)}
        return self._spans

    @property
    def parts(self) -> dict[int, "Used"]:
        return self._parts if self.spans is not None else {}

    @property
    def count(self) -> int:
        """Of the items that are used whole."""
        return sum(stop - start for start, stop in self.spans)

    @property
    def end(self) -> int:
        """Nothing is used from this number on."""
        return max(self.spans[-1][1] if self.spans else 0, max(self.parts, default=-1) + 1)

    def __bool__(self) -> bool:
        return bool(self.spans or self.parts or self.start)

    def at(self, number: int) -> "bool | Used":
        return self._has(number) or self._parts.get(number, False)

    def __iter__(self) -> Iterator["bool | Used"]:
        return map(self.at, range(self.end))

    def moved(self, by: int) -> "Used":
        """With `by` added to each number. What then lies before 0 is left out."""
        moved = Used(*((max(0, start + by), stop + by) for start, stop in self.spans))
        moved._parts = {n + by: part for n, part in self.parts.items() if n + by >= 0}
        return moved

    def before(self, end: int) -> "Used":
        early = Used(*((start, min(stop, end)) for start, stop in self.spans))
        early._parts = {number: part for number, part in self.parts.items() if number < end}
        return early

    def then(self, later: "Used") -> "Used":
        """Both, where `later` counts only what this one has left."""
        if later.start is not None:  # It says all that there is to say.
            return later
        both = self.plus(self.renumbered(later))
        both.start = self.start
        return both

    def plus(self, later: "Used") -> "Used":
        """Both. Within an item, `later` counts only what this one has left."""
        both = Used(*self.spans, *later.spans)
        both._parts = dict(self.parts)
        for number, part in later.parts.items():
            both._parts[number] = self.parts.get(number, Used()).then(part)
        return both

    def renumbered(self, later: "Used") -> "Used":
        """`later`, which counts only what this one has left, by the numbers of all items."""
        skipped = [0, *accumulate(stop - start for start, stop in self.spans)]
        left_before = [start - n for (start, _), n in zip(self.spans, skipped, strict=False)]

        def original(number: int) -> int:
            return min(ALL - 1, number + skipped[bisect_right(left_before, number)])

        used = Used(*((original(start), original(stop - 1) + 1) for start, stop in later.spans))
        used._parts = {original(number): part for number, part in later.parts.items()}
        return used

    def to_json(self) -> list[Any]:
        edges = [0, *(edge for span in self.spans for edge in span)]
        steps = [after - before for before, after in pairwise(edges)]
        parts = [[number, part.to_json()] for number, part in sorted(self.parts.items())]
        return [steps, parts, *([self.start] if self.start else [])]

    @classmethod
    def from_json(cls, data: list[Any]) -> "Used":
        edges = list(accumulate(data[0]))
        used = cls(*zip(edges[::2], edges[1::2], strict=True))
        used._parts = {number: cls.from_json(part) for number, part in data[1]}
        used.start = data[2] if data[2:] else None
        return used

    def _has(self, number: int) -> bool:
        spans = self.spans
        place = bisect_right(spans, (number, ALL))
        return place > 0 and number < spans[place - 1][1]


def all_but(numbers: Sequence[int], start: int, stop: int) -> Used:
    """From `start` up to `stop`. The numbers lie in between, in order."""
    return Used(*zip((start, *(number + 1 for number in numbers)), (*numbers, stop), strict=True))
