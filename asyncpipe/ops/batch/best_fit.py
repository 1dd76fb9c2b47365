"""Which sequences share a row, from their numbers and lengths alone.

A row begins with the oldest sequence, so none waits long, and ends with those that fit it best.
Saved states depend on every choice made here, so the rules and constants must never change.
"""

from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from asyncpipe.engine.items import Cursor

Span: TypeAlias = tuple[int, int, int]  # An input's number, and a start and stop in its tokens.

_BLOCK = 512  # Inputs in one bit mask of a cursor.
# Two sequences are tried in place of one only for a gap of over 1/50 of the row. Closing smaller
# gaps uses up the short sequences, which later rows need more.
_SMALL_GAPS_IN_A_ROW = 50
_PAIRS_TRIED = 16


def longest_wait(row_length: int, buffer: int) -> int:
    """The most inputs from a held one to the latest. A row of short ones may need `row_length`."""
    return max(2 * buffer, row_length)


def held_inputs(cursor: Cursor) -> list[int]:
    """The numbers of the inputs that have tokens in no row yet, in order."""
    if cursor is None:
        return []
    ((_, first, _), *_), masks, *_ = cursor
    return [
        block * _BLOCK + place
        for block, mask in enumerate(masks, first // _BLOCK)
        for place, bit in enumerate(reversed(f"{int(mask, 16):b}"))
        if bit == "1"
    ]


class BestFit:
    """Call `add` for each input in turn, and after each take all of `rows()`.

    A sequence of `row_length` or more gives its full rows at once, and its rest is held like any
    other. The cursor is `(window, masks, taken)`, where the window begins at `oldest`.
    """

    def __init__(self, row_length: int, buffer: int) -> None:
        self._row_length, self._buffer = row_length, buffer
        self._longest_wait = longest_wait(row_length, buffer)
        self.read = 0  # How many inputs there have been.
        self.taken = 0  # The latest input's tokens that are in rows, if it is still held.
        self._held: OrderedDict[int, int] = OrderedDict()  # Each one's whole length, by number.
        self._masks = _Masks()
        self._cutting = False  # Whether the latest input has full rows yet to give.
        # The sequences and rests that are shorter than a row, by their size.
        self._by_size: dict[int, deque[int]] = {}
        self._sizes: list[int] = []
        self._tokens = 0

    def restore(self, cursor: Cursor, lengths: Mapping[int, int]) -> None:
        """Go on from a cursor. `lengths` has what `add` was given, at least for `held_inputs`."""
        (_, read, *_), _, taken, *_ = cursor
        for number in held_inputs(cursor):
            length = lengths[number]
            is_latest = number == read - 1
            self.add(number, length, taken if is_latest else length - length % self._row_length)
        if self.read < read:
            self.add(read - 1, 0)

    def add(self, number: int, length: int, taken: int = 0) -> None:
        """`length` is how many of its tokens go into rows: 0 for an input that is left out."""
        self.read, self.taken = number + 1, 0
        if taken < length:
            self._held[number], self.taken = length, taken
            self._masks.flip(number)
            self._cut_or_keep(number, length - taken)

    def drop(self, number: int) -> None:
        """Forget a held input, which another rank now has."""
        if self._cutting and number == self.read - 1:
            self._cutting = False
            self._release(number)
        else:
            self._take(self._held[number] % self._row_length, number)

    def rows(self, ended: bool = False) -> Iterator[list[Span]]:
        """The rows that are due, or all that are left once the input has `ended`."""
        while self._held and (self._cutting or ended or self._is_due()):
            yield self._full_row() if self._cutting else self._best_row()

    def __contains__(self, number: int) -> bool:
        return number in self._held

    @property
    def oldest(self) -> int:
        """The first input that is held, or else the next to come."""
        return next(iter(self._held), self.read)

    @property
    def masks(self) -> tuple[str, ...]:
        """The held inputs, in the form that `held_inputs` reads."""
        masks = self._masks.between(self.oldest, self.read)
        return masks if self._held else ()

    def _is_due(self) -> bool:
        waited = self.read - self.oldest
        if self._tokens < self._row_length:
            return waited >= self._longest_wait
        return len(self._held) >= self._buffer or waited >= 2 * self._buffer

    def _full_row(self) -> list[Span]:
        number, start = self.read - 1, self.taken
        self.taken = stop = start + self._row_length
        self._cut_or_keep(number, self._held[number] - stop)
        return [(number, start, stop)]

    def _cut_or_keep(self, number: int, left: int) -> None:
        self._cutting = left >= self._row_length
        if not left:
            self._release(number)
        elif not self._cutting:
            if left not in self._by_size:
                self._by_size[left] = deque()
                insort(self._sizes, left)
            self._by_size[left].append(number)
            self._tokens += left

    def _best_row(self) -> list[Span]:
        row: list[Span] = []
        room, sizes = self._row_length, self._sizes
        while sizes and sizes[0] <= room:
            # While any two would fit, going by age keeps a spread of sizes for the row's end.
            if not row or room > 2 * sizes[-1]:
                size = next(iter(self._held.values())) % self._row_length
            else:
                size = self._best_size(room)
            row.append(self._take(size, self._by_size[size][0]))
            room -= size
        return row

    def _best_size(self, room: int) -> int:
        """The largest that fits or, if that leaves a wide gap, the larger of a pair that fits."""
        sizes = self._sizes
        best = sizes[bisect_right(sizes, room) - 1]
        gap = room - best
        if gap >= sizes[0] or gap * _SMALL_GAPS_IN_A_ROW <= self._row_length:
            return best
        for first in range(bisect_right(sizes, room - sizes[0]))[: -_PAIRS_TRIED - 1 : -1]:
            size = sizes[first]
            if not gap or 2 * size < room - gap:
                break
            second = bisect_right(sizes, room - size) - 1
            second -= second == first and len(self._by_size[size]) == 1
            if second >= 0 and (left := room - size - sizes[second]) < gap:
                best, gap = size, left
        return best

    def _take(self, size: int, number: int) -> Span:
        numbers = self._by_size[size]
        numbers.remove(number)
        if not numbers:
            del self._by_size[size], self._sizes[bisect_left(self._sizes, size)]
        self._tokens -= size
        length = self._release(number)
        return number, length - size, length

    def _release(self, number: int) -> int:
        self._masks.flip(number)
        if number == self.read - 1:
            self.taken = 0
        return self._held.pop(number)


class _Masks:
    """A set of numbers as bit masks in hex. A row rewrites only the few that it has changed."""

    def __init__(self) -> None:
        self._changed: dict[int, int] = {}  # The bits to flip, by block.
        self._texts: list[str] = []
        self._first = 0  # The block of the first text.

    def flip(self, number: int) -> None:
        block, place = divmod(number, _BLOCK)
        self._changed[block] = self._changed.get(block, 0) ^ (1 << place)

    def between(self, start: int, stop: int) -> tuple[str, ...]:
        """The blocks that cover these numbers. `start` never goes back."""
        first, texts = start // _BLOCK, self._texts
        del texts[: first - self._first]
        self._first = first
        texts += ["0"] * ((stop - 1) // _BLOCK + 1 - first - len(texts))
        for block, bits in self._changed.items():
            if block >= first:
                texts[block - first] = f"{int(texts[block - first], 16) ^ bits:x}"
        self._changed.clear()
        return tuple(texts)
