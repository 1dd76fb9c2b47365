"""Parses Parquet's page headers and encodings. pyarrow reveals no sizes until it has decoded."""

from collections.abc import Iterator
from itertools import accumulate
from struct import Struct
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Integers: TypeAlias = np.ndarray[tuple[int, ...], np.dtype[np.int64]]

_DATA, DICTIONARY, _DATA_V2 = 0, 2, 3  # Kinds of page.
_RLE = 3
_LENGTH = Struct("<I")
_AT_ONCE = 1 << 16  # Values that are unpacked together.


class ByteReader:
    """Reads bytes in order, and raises `IndexError` past their end."""

    def __init__(self, data: memoryview) -> None:
        self.data, self.at = data, 0

    def take(self, count: int) -> memoryview:
        if not 0 <= count <= len(self.data) - self.at:
            raise IndexError
        self.at += count
        return self.data[self.at - count : self.at]

    def varint(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            byte = self.data[self.at]
            self.at += 1
            number |= (byte & 127) << shift
            if byte < 128:
                break
        return number

    def signed(self) -> int:
        number = self.varint()
        return number >> 1 ^ -(number & 1)

    def thrift(self, kind: int = 12) -> Any:
        """A value in Thrift's compact protocol. A struct (kind 12) is a dict by field number."""
        if kind in (4, 5, 6):  # Integers.
            return self.signed()
        if kind == 12:
            return self._struct()
        if kind in (9, 10):  # Lists and sets.
            count, kind = divmod(self.take(1)[0], 16)
            return [
                self.thrift(max(3, kind)) for _ in range(count if count < 15 else self.varint())
            ]
        return self.take(self.varint() if kind == 8 else {3: 1, 7: 8}[kind])

    def _struct(self) -> dict[int, Any]:
        """Every page has a header, so its usual fields are read here without a call."""
        data, at, number = self.data, self.at, 0
        fields: dict[int, Any] = {}
        while head := data[at]:
            at += 1
            kind = head & 15
            if head > 15:
                number += head >> 4
            else:
                self.at = at
                number, at = self.signed(), self.at
            if kind == 1 or kind == 2:  # True or false.
                fields[number] = kind & 1
            elif 4 <= kind <= 6 and (byte := data[at]) < 128:
                fields[number] = byte >> 1 ^ -(byte & 1)
                at += 1
            elif kind == 8 and (byte := data[at]) < 128:  # Only statistics are binary.
                at += 1 + byte
            else:
                self.at = at
                fields[number] = self.thrift(kind)
                at = self.at
        self.at = at + 1
        return fields


class ParquetPage(NamedTuple):
    kind: int
    size: int  # In bytes, once decompressed.
    values: int  # Their number, counting nulls and each element of a list.
    encoding: int
    fields: dict[int, Any]  # The data or dictionary page header, by Thrift field number.
    stored: memoryview

    def inflated(self, codec: Any, skip: int = 0) -> ByteReader:
        data = self.stored[skip:]
        if codec is not None and (self.kind != _DATA_V2 or self.fields.get(7, True)):
            data = memoryview(codec.decompress(data, self.size - skip)).cast("B")
        return ByteReader(data)

    def repetition_levels(self, codec: Any, column: Any) -> ByteReader:
        if self.kind == _DATA_V2:
            return ByteReader(self.stored[: self.fields[6]])
        return ByteReader(self._levels(self.inflated(codec), column.max_repetition_level, 4))

    def encoded_values(self, codec: Any, column: Any) -> ByteReader:
        if self.kind == _DATA_V2:
            return self.inflated(codec, self.fields[5] + self.fields[6])
        data = self.inflated(codec)
        self._levels(data, column.max_repetition_level, 4)
        self._levels(data, column.max_definition_level, 3)
        return data

    def _levels(self, data: ByteReader, most: int, field: int) -> memoryview:
        if most and self.fields[field] != _RLE:
            raise ValueError("levels in an obsolete encoding")
        return data.take(int.from_bytes(data.take(4), "little") if most else 0)


def pages_in(chunk: memoryview) -> Iterator[ParquetPage]:
    data = ByteReader(chunk)
    while data.at < len(chunk):
        header = data.thrift()
        kind, stored = header[1], data.take(header[3])
        if kind in (_DATA, DICTIONARY, _DATA_V2):
            fields = header[5 + kind]
            encoding = fields[4 if kind == _DATA_V2 else 2]
            size = max(0, header[2])
            yield ParquetPage(kind, size, max(0, fields[1]), encoding, fields, stored)


def plain_lengths(data: memoryview, count: int) -> Integers:
    """The lengths of PLAIN byte arrays, each of which is stored after its 4-byte length.

    A Python loop over many short values is slow, so NumPy first guesses where the lengths are. The
    guess is used only if each length leads exactly to the next.
    """
    if 4 < len(data) < 256 * count:
        raw = np.frombuffer(data, np.uint8)
        zero = raw == 0  # Text has no zero bytes, and a short length ends in two.
        starts = np.flatnonzero(zero[2:-2] & zero[3:-1] & ~zero[4:])
        lengths = np.diff(starts, append=len(raw)) - 4
        stated = raw[starts] + 256 * raw[starts + 1].astype(np.int64)
        if len(starts) == count and starts[0] == 0 and np.array_equal(lengths, stated):
            return lengths
    return np.fromiter(_walked_lengths(data, count), np.int64)


def _walked_lengths(data: memoryview, count: int) -> Iterator[int]:
    at, unpack = 0, _LENGTH.unpack_from
    for _ in range(count):
        yield (length := unpack(data, at)[0])
        at += 4 + length


def delta_numbers(data: ByteReader, most: int) -> Iterator[int]:
    """Decodes up to `most` DELTA_BINARY_PACKED integers, a miniblock at a time."""
    block, parts, count, last = data.varint(), data.varint(), data.varint(), data.signed()
    each, left = block // parts, min(count, most) - 1
    if not each:
        raise ValueError("an empty miniblock")
    yield last
    while left > 0:
        least = data.signed()
        for width in data.take(parts):
            if left > 0:
                steps = _unpacked(data.take(each * width // 8), width, min(each, left))
                _, *numbers = accumulate((steps + least).tolist(), initial=last)
                last, left = numbers[-1], left - each
                yield from numbers


def runs(data: ByteReader, width: int, count: int) -> Iterator[tuple[Integers, Integers]]:
    """Decodes up to `count` numbers of the RLE/bit-packed hybrid encoding, as arrays of values and
    of their run lengths. Runs are not expanded, since one may stand for billions of values."""
    end, value_bytes, groups = len(data.data), (width + 7) // 8, 0
    while count > 0 and (groups or data.at < end):
        packed, positions, values, repeats, size = bytearray(), [], [], [], 0
        while size < _AT_ONCE and (groups or data.at < end):
            if groups:  # Bit-packed groups of eight values. Some writers cut the last one short.
                now = min(groups, _AT_ONCE // 8)
                packed += data.take(min(now * width, end - data.at))
                groups, size = (groups - now) * (data.at < end), size + 8 * now
            elif (head := data.varint()) < 2:
                end = 0  # Arrow stops at an empty run.
            elif head & 1:
                groups = head >> 1
            else:
                positions.append(size)
                values.append(int.from_bytes(data.take(value_bytes), "little"))
                repeats.append(min(head >> 1, count))
                size += 1
        numbers, times = np.empty(size, np.int64), np.ones(size, np.int64)
        is_packed = np.ones(size, bool)
        is_packed[positions], numbers[positions], times[positions] = False, values, repeats
        numbers[is_packed] = _unpacked(packed, width, size - len(positions))
        times = np.diff(np.minimum(times.cumsum(), count), prepend=0)
        count -= int(times.sum())
        yield numbers[times > 0], times[times > 0]


def _unpacked(data: memoryview | bytearray, width: int, count: int) -> Integers:
    bits = np.unpackbits(np.frombuffer(data, np.uint8), count=count * width, bitorder="little")
    numbers: Integers = bits.reshape(count, width) @ (1 << np.arange(width))
    return numbers
