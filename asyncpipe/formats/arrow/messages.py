"""The headers and the footer of Arrow IPC, by Message.fbs and File.fbs.

pyarrow does not show what they say: a batch's rows, where its buffers lie, and which dictionary a
message changes. Nor does it read a header without its body.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

SCHEMA, DICTIONARY, RECORD_BATCH = 1, 2, 3
V5 = 4  # As `MetadataVersion` numbers it.
MARKER = b"\xff\xff\xff\xff"  # Starts each message since Arrow 0.15.
UNREADABLE = (ValueError, OverflowError, struct.error)

_OLD_COMPRESSION = b"ARROW:experimental_compression"  # A key of Arrow 0.17's.
_BLOCK = np.dtype([("start", "<i8"), ("header", "<i4"), ("", "<i4"), ("body", "<i8")])
_PAIR = np.dtype(("<i8", 2))


class _FlatTable:
    """A table of a FlatBuffer. Its fields are asked for by number."""

    def __init__(self, data: bytearray, pointer: int) -> None:
        self._data = data
        self.at = pointer + self._unpack("<I", pointer)
        self._fields = self.at - self._unpack("<i", self.at)

    def place_of(self, field: int) -> int | None:
        if 6 + 2 * field > self._unpack("<H", self._fields):
            return None
        offset = self._unpack("<H", self._fields + 4 + 2 * field)
        return self.at + offset if offset else None

    def number(self, field: int, format: str) -> int:
        return 0 if (at := self.place_of(field)) is None else self._unpack(format, at)

    def table(self, field: int) -> "_FlatTable":
        if (at := self.place_of(field)) is None:
            raise ValueError("a part of it is missing")
        return _FlatTable(self._data, at)

    def vector(self, field: int, dtype: Any) -> np.ndarray[Any, Any]:
        """A view of the bytes."""
        if (at := self.place_of(field)) is None:
            return np.zeros(0, dtype)
        at += self._unpack("<I", at)
        return np.frombuffer(self._data, dtype, self._unpack("<I", at), at + 4)

    def _unpack(self, format: str, at: int) -> int:
        if not 0 <= at <= len(self._data) - struct.calcsize(format):
            raise ValueError("it points outside itself")
        return int(struct.unpack_from(format, self._data, at)[0])


class MessageHeader:
    """Raises one of `UNREADABLE` if it is damaged."""

    def __init__(self, data: bytearray, start: int, body_start: int) -> None:
        self.data, self.start, self.body_start = data, start, body_start
        self._message = message = _FlatTable(data, 0)
        self.version, self.kind = message.number(0, "<h"), message.number(1, "<B")
        self.body_bytes = message.number(3, "<q")
        self.end = body_start + self.body_bytes
        if self.kind not in (SCHEMA, DICTIONARY, RECORD_BATCH) or self.body_bytes < 0:
            raise ValueError("it is not that of a schema, a dictionary or a record batch")
        if self.kind == SCHEMA:
            return
        batch = message.table(2)
        if self.kind == DICTIONARY:
            self.id, self.is_delta = batch.number(0, "<q"), bool(batch.number(2, "<B"))
            batch = batch.table(1)
        self.rows = batch.number(0, "<q")
        self.buffers = batch.vector(2, _PAIR)  # Each one's offset in the body, and its length.
        self.is_compressed = batch.place_of(3) is not None or _OLD_COMPRESSION in data
        self.view_buffers: list[int] = batch.vector(4, "<i8").tolist()
        nodes = batch.vector(1, _PAIR)
        if self.rows < 0 or (len(nodes) and nodes[0, 0] != self.rows):
            raise ValueError(f"it counts {self.rows} rows, and its first column does not")
        offsets, lengths = self.buffers.T
        if (self.buffers < 0).any() or (lengths > self.body_bytes - offsets).any():
            raise ValueError("a buffer lies outside the message")

    def with_buffers(self, buffers: np.ndarray[Any, Any], body_bytes: int) -> "MessageHeader":
        """A copy, for a body that has been laid out anew."""
        other = MessageHeader(self.data.copy(), self.start, self.body_start)
        other.buffers[:] = buffers
        if (at := other._message.place_of(3)) is not None:
            struct.pack_into("<q", other.data, at, body_bytes)
        return MessageHeader(other.data, self.start, self.body_start)


@dataclass(frozen=True, eq=False)
class IpcMessage:
    header: MessageHeader
    body: memoryview

    @cached_property
    def inflated_bytes(self) -> int:
        """Arrow allocates what the first 8 bytes of each compressed buffer ask for."""
        if not self.header.is_compressed:
            return len(self.body)
        spans = (span for span in self.header.buffers.tolist() if span[1] >= 8)
        return sum(max(size, *struct.unpack_from("<q", self.body, at)) for at, size in spans)


class IpcFooter(NamedTuple):
    schema: MessageHeader
    dictionaries: Sequence[tuple[int, int]]  # Each message's start and end.
    batches: Sequence[tuple[int, int]]


def parse_footer(data: bytearray) -> IpcFooter:
    """Raises one of `UNREADABLE` if it is damaged."""
    footer = _FlatTable(data, 0)
    dictionaries, batches = (
        [(start, start + head + body) for start, head, _, body in footer.vector(n, _BLOCK).tolist()]
        for n in (2, 3)
    )
    # Not every writer starts a file with a schema message, and one that pyarrow made would number
    # the dictionaries anew. So the footer's schema gets the table of a message in front of it.
    fields = struct.pack("<5H2x", 10, 12, 8, 10, 4)
    table = struct.pack("<iIhB5x", 12, 12 + footer.table(1).at, footer.number(0, "<h"), SCHEMA)
    message = bytearray(struct.pack("<I", 16) + fields + table + data + bytes(-len(data) % 8))
    return IpcFooter(MessageHeader(message, 0, 0), dictionaries, batches)
