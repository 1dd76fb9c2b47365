"""Megatron's .idx, which may take gigabytes, and so is only ever looked into.

After its header come each sequence's length in tokens (int32) and start in bytes (int64), and then
the numbers of the sequences at which documents begin and the last one ends (int64).
"""

import struct
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from asyncpipe.bridge.arrays import Array
from asyncpipe.errors import FormatError
from asyncpipe.formats.signatures import SIGNATURE_BYTES
from asyncpipe.formats.tokens.headers import check_dtype, refuse_other_kinds
from asyncpipe.storage.lookups import Lookup

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")  # With the version, the dtype's code, and two tables' lengths.
DTYPES: dict[int, np.dtype[Any]] = {
    code: np.dtype(f"<{name}")
    for code, name in enumerate(("u1", "i1", "i2", "i4", "i8", "f8", "f4", "u2"), 1)
}

_CHECKED = 512  # Sequences at each end.
_STEP = 512  # Entries that a search reads at a time.
_GUESSES = 4  # After so many, every other step of a search halves what is left.
_DAMAGED = "It is damaged: fetch or write the pair again."
_NOT_IN_A_ROW = (
    "Its sequences do not follow each other in the .bin, as those that Megatron writes do. "
    "If it is not damaged, write the documents again with write_tokens()."
)


class MegatronIndex(NamedTuple):
    dtype: np.dtype[Any]
    sequences: int
    boundaries: int  # 0 if it marks no document, so that each sequence is one.
    documents: int
    data_bytes: int  # The size that the .bin must have.

    @property
    def _starts_at(self) -> int:
        return HEADER.size + 4 * self.sequences

    @property
    def _boundaries_at(self) -> int:
        return HEADER.size + 12 * self.sequences

    def document(self, number: int) -> Lookup[tuple[int, int]]:
        """Its first token, and the one after its last."""
        first, end = number, number + 1
        if self.boundaries:
            at, wanted = self._boundaries_at + 8 * number, min(2, self.boundaries - number)
            (data,) = yield [(at, at + 8 * wanted)]
            first, end, *_ = *struct.unpack(f"<{wanted}q", data), self.sequences
            if not 0 <= first <= end <= self.sequences:
                raise FormatError(f"Document {number} has sequences {first} to {end}. {_DAMAGED}")
        return (yield from self.tokens_of(first, end))

    def tokens_of(self, first: int, end: int) -> Lookup[tuple[int, int]]:
        """The span of these sequences, which must fill it up to where the next one starts."""
        at, width, known = self._starts_at, self.dtype.itemsize, min(end + 1, self.sequences)
        lengths, data = yield [
            (HEADER.size + 4 * first, HEADER.size + 4 * end),
            (at + 8 * first, at + 8 * known),
        ]
        starts = *struct.unpack(f"<{known - first}q", data), self.data_bytes
        position = starts[0]
        for number, length in enumerate(struct.unpack(f"<{end - first}i", lengths), 1):
            position += length * width
            if length < 0 or position != starts[number]:
                raise FormatError(_NOT_IN_A_ROW)
        if starts[0] < 0 or starts[0] % width or position > self.data_bytes:
            raise FormatError(_NOT_IN_A_ROW)
        return starts[0] // width, position // width

    def starts_within(self, start: int, end: int) -> Lookup[Array]:
        """The tokens from `start` to `end` at which a document begins."""
        width, sequences = self.dtype.itemsize, self.sequences
        table = _Table(self._starts_at, sequences, self.data_bytes)
        first, starts = yield from table.between(start * width, end * width)
        if self.boundaries and len(starts):
            table = _Table(self._boundaries_at, self.boundaries, sequences)
            starts = starts[(yield from table.between(first, first + len(starts)))[1] - first]
        return starts // width


def open_index(size: int, given: np.dtype[Any] | None) -> Lookup[MegatronIndex]:
    """Checks its header, its size and the ends of its tables. `given` is the user's dtype."""
    (head,) = yield [(0, min(size, SIGNATURE_BYTES))]
    dtype, sequences, boundaries = _header(head, size)
    check_dtype(dtype, given)
    if not sequences:
        return MegatronIndex(dtype, 0, 0, 0, 0)
    starts_at, boundaries_at = HEADER.size + 4 * sequences, HEADER.size + 12 * sequences
    ends = [(starts_at - 4, starts_at), (boundaries_at - 8, boundaries_at)]
    if boundaries:
        ends += [(at, at + 8) for at in (boundaries_at, boundaries_at + 8 * boundaries - 8)]
    length, start, *edges = [int.from_bytes(data, "little", signed=True) for data in (yield ends)]
    first, last = edges or (0, 0)
    if first or not 0 <= last <= sequences:
        raise FormatError(f"Its documents span sequences {first} to {last}. {_DAMAGED}")
    # A writer that never ended its last document, or any, still has all of its tokens read.
    documents = boundaries - (last == sequences) if last else sequences
    data_bytes = start + length * dtype.itemsize
    index = MegatronIndex(dtype, sequences, boundaries if last else 0, documents, data_bytes)
    if (yield from index.tokens_of(0, min(_CHECKED, sequences)))[0]:
        raise FormatError(_NOT_IN_A_ROW)
    yield from index.tokens_of(max(0, sequences - _CHECKED), sequences)
    return index


def _header(head: bytes, size: int) -> tuple[np.dtype[Any], int, int]:
    if head.startswith(b"TNTIDX"):
        raise FormatError(
            "It is in Megatron's old lazy or cached format. Preprocess the data again with "
            "--dataset-impl mmap, or with write_tokens()."
        )
    if not MAGIC.startswith(head[: len(MAGIC)]):
        refuse_other_kinds(head)
        raise FormatError(
            f"It is not Megatron's index: it starts {head[:16]!r}. If the pair's names are "
            "swapped, swap them back. If it is another tool's, move it away from the .bin."
        )
    if size < HEADER.size:
        raise FormatError("It ends within its header. It is cut: fetch or write the pair again.")
    _, version, code, sequences, boundaries = HEADER.unpack_from(head)
    if version != 1 or code not in DTYPES:
        raise FormatError(
            f"It has version {version} and dtype code {code}, where Megatron has version 1 and "
            "codes 1 to 8. If a fork wrote it, write the documents again with write_tokens()."
        )
    expected = HEADER.size + 12 * sequences + 8 * boundaries
    if size == HEADER.size - 8 + 12 * sequences:
        raise FormatError(
            "It is in fairseq's format, which has no documents. Move it away, and read the .bin as "
            f'a raw array with dtype="{DTYPES[code].name}".'
        )
    if size not in (expected, expected + sequences):  # A multimodal one ends in a byte for each.
        raise FormatError(
            f"Its header promises {expected:,} bytes, but it has {size:,}. It is cut or damaged: "
            "fetch or write the pair again."
        )
    return DTYPES[code], sequences, boundaries


class _Table(NamedTuple):
    """Sorted int64s, which rise about evenly from 0 to `top`."""

    offset: int
    length: int
    top: int

    def between(self, low: int, high: int) -> Lookup[tuple[int, Array]]:
        """The values from `low` to `high`, after the place of the first."""
        first, values = yield from self._find(low)
        parts, end = [values], first + len(values)
        while end < self.length and not (len(parts[-1]) and parts[-1][-1] >= high):
            parts.append((yield from self._read(end, min(self.length, end + end - first + _STEP))))
            end += len(parts[-1])
        values = np.concatenate(parts)
        if (values[1:] < values[:-1]).any() or (len(values) and values[0] < low):
            raise FormatError(_NOT_IN_A_ROW)
        return first, values[: values.searchsorted(high)]

    def _find(self, target: int) -> Lookup[tuple[int, Array]]:
        """The place of the first value that is no lower, and any from there on that it has read.

        It interpolates, which takes about three reads among a billion, where halving takes twenty.
        """
        low, high, below, above = 0, self.length, 0, self.top
        for step in count():
            if low >= high:
                break
            guess = low + (high - low) * (target - below) // max(1, above - below)
            if step >= _GUESSES and step % 2:
                guess = (low + high) // 2
            start = max(low, min(guess - _STEP // 2, high - _STEP))
            values = yield from self._read(start, min(high, start + _STEP))
            at = int(values.searchsorted(target))
            if at == len(values):
                low, below = start + at, int(values[-1])
            elif at or start == low:
                return start + at, values[at:]
            else:
                high, above = start, int(values[0])
        return low, np.empty(0, np.int64)

    def _read(self, start: int, end: int) -> Lookup[Array]:
        (data,) = yield [(self.offset + 8 * start, self.offset + 8 * end)]
        return np.frombuffer(data, "<i8")
