"""Works out, before decoding, how many rows of a row group can safely be decoded at once.

Stored sizes say little: a repeated value is stored once, and a list of a billion zeros in a few
bytes. Arrow has no limit of its own, so each page gets an upper bound on what its rows decode to.
"""

import struct
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from asyncpipe.formats.parquet import pages
from asyncpipe.formats.parquet.pages import ByteReader, Integers, ParquetPage
from asyncpipe.formats.row_groups import MAX_BATCH_ROWS, DecodeLimits

_BATCH_BYTES = 32 << 20  # A batch may take this, plus twice the size of the open pages.
_LARGE_VALUE = 32 << 10  # Values this large come in short batches, so need no measuring.
# The overhead of one value and of one struct, in Arrow and Python together.
_VALUE_BYTES = 40
_DICT_BYTES = 100
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8}
_COMPACT = 3
_BY_DICTIONARY, _BY_PREFIX, _DELTAS = (2, 8), 7, (6, 7)  # Encodings.
# Errors from damaged pages are ignored here. Arrow reports them later, after the good rows.
_BAD_VALUES = (LookupError, ValueError, TypeError, ArithmeticError)
_UNREADABLE = (*_BAD_VALUES, RuntimeError, OSError, struct.error)


class RowGroup(NamedTuple):
    number: int
    rows: int
    size: int  # An estimate of the bytes in the chosen columns.


class _RowSpan(NamedTuple):
    """Rows `first` to `last` take at most `total` bytes from one page, and at most `each` a row."""

    first: int
    last: int
    total: int
    each: int


class ColumnChunk:
    """One column of a row group."""

    def __init__(
        self, column: Any, values: int, data: memoryview, codec: Callable[[], Any]
    ) -> None:
        self._column = column
        self._codec = cache(codec)
        self._stored_bytes = len(data)
        self._depth = column.max_repetition_level  # How deeply its lists are nested.
        self._is_text = column.physical_type == "BYTE_ARRAY"
        dicts = max(0, column.path.count(".") - 2 * self._depth)
        self._value_bytes = _VALUE_BYTES + _DICT_BYTES * dicts + max(0, column.length)
        self._pages: list[ParquetPage] = []
        self._dictionary: ParquetPage | None = None
        with suppress(*_UNREADABLE):
            for page in pages.pages_in(data):
                if page.kind == pages.DICTIONARY:
                    self._dictionary = self._dictionary or page
                    continue
                self._pages.append(page)
                if (values := values - page.values) <= 0:
                    break
        # The lengths of the dictionary's entries. Until measured, assume that one fills the page.
        self._lengths: Integers = np.zeros(0, np.int64)
        self._longest = self._dictionary.size if self._dictionary and self._is_text else 0

    @property
    def is_all_indices(self) -> bool:
        return not self._depth and all(page.encoding in _BY_DICTIONARY for page in self._pages)

    @property
    def array_bytes(self) -> int:
        """What its values take in an array, not counting the text of strings."""
        width = _WIDTHS.get(self._column.physical_type, max(8, self._column.length))
        return int(width * sum(page.values for page in self._pages))

    @property
    def is_compact(self) -> bool:
        """Whether all of it takes little more in an array than it does as it is stored."""
        return not self._is_text and self.array_bytes <= _COMPACT * self._stored_bytes

    @property
    def open_bytes(self) -> int:
        """What Arrow holds to decode it: one page and the dictionary, with their lengths."""
        sizes = (page.size + 8 * page.values * (page.encoding in _DELTAS) for page in self._pages)
        entries = self._dictionary
        return max(sizes, default=0) + (entries.size + 16 * entries.values if entries else 0)

    def spans(self, rows: int, small: int, limits: DecodeLimits) -> Iterator[_RowSpan]:
        """Bounds for each page. Pages are decompressed only if their headers leave it possible
        that the chunk decodes to more than `small` bytes."""
        total = sum(page.size + page.values * self._most_per_value(page) for page in self._pages)
        if total <= small:
            yield _RowSpan(0, rows, total, total)
            return
        self._measure_dictionary(small // limits.rows, limits.per_batch)
        row, enough = 0, limits.fixed // self._value_bytes
        for page in self._pages:
            continues, begun, most = False, page.values, 1
            if self._depth:
                levels = page.repetition_levels(self._codec(), self._column)
                continues, begun, most = _rows_in(levels, self._depth, page.values, enough)
            first, last, row = row - continues, row + begun - 1, row + begun
            if self._is_text:  # However many rows there are, they share these bytes.
                yield _RowSpan(first, last, page.size, page.size)
            if most > enough:
                yield _RowSpan(first, last, limits.fixed + 1, limits.fixed + 1)
                return
            yield _RowSpan(first, last, *self._bounds(page, most, small))

    def _most_per_value(self, page: ParquetPage) -> int:
        """A bound on one value, with what it copies from the dictionary or the previous value."""
        if page.encoding in _BY_DICTIONARY:
            return self._value_bytes + self._longest
        return self._value_bytes + page.size * (self._is_text and page.encoding == _BY_PREFIX)

    def _measure_dictionary(self, short: int, limit: int) -> None:
        if (page := self._dictionary) is None or not self._longest:
            return
        may_be_short = short < page.size < _LARGE_VALUE * page.values
        if self._depth or may_be_short or page.size > limit // 2:
            entries = page.inflated(self._codec()).data
            self._lengths = pages.plain_lengths(entries, page.values)
            self._longest = int(self._lengths.max(initial=0))

    def _bounds(self, page: ParquetPage, most: int, small: int) -> tuple[int, int]:
        """Bounds on the bytes of the whole page, and of its longest row, of `most` values."""
        each = self._most_per_value(page)
        if self._is_text and page.encoding == _BY_PREFIX and most * each * MAX_BATCH_ROWS > small:
            data = page.encoded_values(self._codec(), self._column)
            shared = Counter(pages.delta_numbers(data, page.values))
        elif self._depth and each > self._value_bytes and most * each > small:
            # One long entry must not make a long list of short ones look too large.
            data = page.encoded_values(self._codec(), self._column)
            shared = _lengths_used(data, self._lengths, page.values)
        else:
            return page.values * each, most * each
        total, row = (n * self._value_bytes + _largest(shared, n) for n in (page.values, most))
        return total, row


class BatchSizer:
    def __init__(
        self, chunks: Sequence[ColumnChunk], group: RowGroup, padding: int, limits: DecodeLimits
    ) -> None:
        """`padding` is the bytes that a row takes even if all of it is null."""
        self._number, rows = group.number, group.rows
        self._limits = limits
        most = min(limits.fixed, limits.per_batch)
        self._budget = min(most, _BATCH_BYTES + 2 * sum(chunk.open_bytes for chunk in chunks))
        spans = [_RowSpan(0, rows, rows * padding, padding)]
        for chunk in chunks:
            with suppress(*_UNREADABLE):
                spans.extend(chunk.spans(rows, min(_BATCH_BYTES, most) // len(chunks), limits))
        self._by_first = sorted(spans)
        self._by_last = sorted(spans, key=lambda span: span.last)
        self._sums: dict[int, list[list[int]]] = {}

    def batch_rows(self, row: int, wanted: int) -> int:
        """How many rows from `row` on fit in a batch. Raises if even one is over the limits."""
        while wanted > 1 and self._bound(row, wanted) > self._budget:
            wanted //= 2
        if wanted == 1:
            self._limits.check(f"A row in row group {self._number}", self._bound(row, 1))
        return wanted

    def _bound(self, row: int, count: int) -> int:
        """A bound on the bytes of `count` rows from `row` on: the sum over the spans that overlap
        them, taken as a difference of two prefix sums."""
        most = 1 << (count - 1).bit_length()
        if most not in self._sums:
            self._sums[most] = [
                list(accumulate((min(s.total, most * s.each) for s in spans), initial=0))
                for spans in (self._by_first, self._by_last)
            ]
        begun = bisect_left(self._by_first, row + count, key=lambda span: span.first)
        ended = bisect_left(self._by_last, row, key=lambda span: span.last)
        return self._sums[most][0][begun] - self._sums[most][1][ended]


def row_width(column: Any) -> int | None:
    """The bytes of a row in an array, for a column that has one number in each."""
    return None if column.max_repetition_level else _WIDTHS.get(column.physical_type)


def padding_of(kind: Any) -> int:
    """The bytes that a null of this type takes: Arrow fills a null fixed-size list with items."""
    kind = getattr(kind, "storage_type", kind)
    inner = sum(padding_of(kind.field(n).type) for n in range(kind.num_fields))
    return int(kind.list_size * max(8, inner)) if hasattr(kind, "list_size") else inner


def _rows_in(levels: ByteReader, depth: int, count: int, enough: int) -> tuple[bool, int, int]:
    """From a page's repetition levels, in which 0 starts a row: whether the page continues the
    previous one's last row, how many rows start in it, and the most values in one row. It stops
    early at a row with more than `enough` values."""
    continues, begun, most = None, 0, 1
    at = start = 0  # Counted in values. `start` is where the latest row began.
    for values, times in pages.runs(levels, depth.bit_length(), count):
        ends, zeros = at + times.cumsum(), values == 0
        if len(values):
            continues, at = bool(values[0]) if continues is None else continues, int(ends[-1])
        starts = np.append(start, ends[zeros] - 1)
        most = max(most, int((np.append((ends - times)[zeros], at) - starts).max()))
        begun, start = begun + int(times[zeros].sum()), int(starts[-1])
        if most > enough:
            return bool(continues), begun + 1, most
    return bool(continues), begun, most


def _lengths_used(data: ByteReader, lengths: Integers, count: int) -> Counter[int]:
    used = np.zeros(len(lengths), np.int64)
    for entries, times in pages.runs(data, data.take(1)[0], count):
        np.add.at(used, entries.clip(0, len(lengths) - 1), times)
    counts: Counter[int] = Counter()
    for length, uses in zip(lengths[used > 0].tolist(), used[used > 0].tolist(), strict=True):
        counts[length] += uses
    return counts


def _largest(lengths: Counter[int], count: int) -> int:
    """The sum of the `count` largest lengths."""
    total = 0
    for length, times in sorted(lengths.items(), reverse=True):
        total, count = total + max(0, length) * min(times, count), max(0, count - times)
    return total
