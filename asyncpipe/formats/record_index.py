"""The stored index of one file's records, in format 1. docs/random-access.md gives the layout."""

import json
import mmap
import os
import shutil
import struct
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np

from asyncpipe.errors import FormatError

FORMAT = 1
MAX_SPAN_BYTES = (1 << 32) - 1

_MAGIC = b"APINDEX%d" % FORMAT
_ENTRY = struct.Struct("<IHII")
_ENTRIES = np.dtype([("low", "<u4"), ("high", "<u2"), ("size", "<u4"), ("tag", "<u4")])
_STORED_BYTES = _ENTRY.size + 1  # With a check byte.
_STORED = np.dtype(f"V{_STORED_BYTES}")
_TRAILER = struct.Struct("<QI8s")
_SPOOL_BYTES = 1 << 20

Array = np.ndarray[Any, Any]


class SpanTooLongError(FormatError):
    """The file is valid, so no `on_error` skips this."""


class EnoughBadRecords(Exception):
    """Ends a scan whose bad records will raise anyway. It never reaches a user."""


class Entries(NamedTuple):
    starts: Array
    sizes: Array
    tags: Array  # A checksum of what the scan saw there, by which a read notices any difference.


def entry(start: int, size: int, tag: int) -> bytes:
    if size > MAX_SPAN_BYTES:
        raise SpanTooLongError(
            f"The record at byte {start:,} spans {size:,} bytes, and index() has a limit of 4 GiB. "
            "Read it without index()."
        )
    return _ENTRY.pack(start & 0xFFFFFFFF, start >> 32, size, tag)


def unpacked(stored: Array) -> Entries:
    """A damaged entry gets an empty span, which fits no record."""
    table = stored.view(np.uint8).reshape(-1, _STORED_BYTES)
    table[table[:, -1] != _check_bytes(table[:, :-1])] = 0
    raw = np.ascontiguousarray(table[:, :-1]).view(_ENTRIES).ravel()
    starts = raw["low"].astype(np.int64) | raw["high"].astype(np.int64) << 32
    return Entries(starts, raw["size"].astype(np.int64), raw["tag"])


def blank_entries(count: int) -> Array:
    return np.empty(count, _STORED)


def _check_bytes(entries: Array) -> Array:
    return np.asarray(~entries.sum(axis=1, dtype=np.uint8))


class IndexWriter:
    """Collects what a scan finds, in bounded memory."""

    def __init__(self, most_in_a_row: int | None, advance: Callable[[int], None]) -> None:
        self.count = 0
        self.about: dict[str, Any] = {}  # What the format needs in order to read a record.
        self.ending: tuple[str, str] | None = (
            None  # The class and text of an error that cut it off.
        )
        self._entries = tempfile.SpooledTemporaryFile(_SPOOL_BYTES)  # noqa: SIM115
        self._extra = tempfile.SpooledTemporaryFile(_SPOOL_BYTES)  # noqa: SIM115
        self._bad: list[tuple[int, str]] = []
        self._in_a_row = self._checksum = self._reached = 0
        self._most_in_a_row = most_in_a_row
        self._advance = advance

    def add(self, entries: bytes) -> None:
        """One or more results of `entry`."""
        self._entries.write(entries)
        self._checksum = zlib.crc32(entries, self._checksum)
        self.count += len(entries) // _ENTRY.size

    def add_bad(self, reason: str) -> None:
        follows_one = bool(self._bad) and self._bad[-1][0] == self.count
        self._in_a_row = self._in_a_row * follows_one + 1
        self._bad.append((self.count, reason))
        if self._in_a_row == self._most_in_a_row:
            raise EnoughBadRecords

    def add_extra(self, data: bytes) -> int:
        """Keeps what does not fit in an entry, and returns its offset."""
        offset = self._extra.tell()
        self._extra.write(data)
        return offset

    def include(self, content: bytes) -> None:
        """Adds some of the file's bytes to the checksum by which a state knows the file."""
        self._checksum = zlib.crc32(content, self._checksum)

    def reach(self, offset: int) -> None:
        """Reports progress: the scan has come so far in the file."""
        self._advance(max(0, offset - self._reached))
        self._reached = max(offset, self._reached)

    def write_to(self, file: IO[bytes]) -> None:
        """Blocks."""
        self._entries.seek(0)
        while data := self._entries.read(_ENTRY.size << 16):
            entries = np.frombuffer(data, np.uint8).reshape(-1, _ENTRY.size)
            file.write(np.column_stack([entries, _check_bytes(entries)]).data)
        self._extra.seek(0)
        shutil.copyfileobj(self._extra, file)
        sizes = [self._entries.tell() // _ENTRY.size * _STORED_BYTES, self._extra.tell()]
        header = {"count": self.count, "sections": sizes, "checksum": self._checksum}
        footer = header | {"about": self.about, "bad": self._bad, "ending": self.ending}
        text = json.dumps(footer, separators=(",", ":")).encode()
        file.write(text + _TRAILER.pack(len(text), zlib.crc32(text), _MAGIC))
        file.flush()

    def close(self) -> None:
        self._entries.close()
        self._extra.close()


@dataclass(frozen=True, eq=False)
class RecordIndex:
    """It holds nothing open, so there may be any number. Its methods block."""

    where: str | int  # A path, or the descriptor of a file that has it from `base` on.
    base: int
    count: int
    sections: tuple[int, int]
    checksum: int
    about: dict[str, Any]
    bad: Array  # For each bad record, how many good ones come before it.
    reasons: list[str]
    ending: tuple[str, str] | None

    @classmethod
    def open(cls, where: str | int, base: int = 0) -> "RecordIndex | None":
        """None if there is none, or if it is not whole."""
        try:
            with _opened(where) as descriptor:
                end = os.fstat(descriptor).st_size - _TRAILER.size
                size, crc, magic = _TRAILER.unpack(os.pread(descriptor, _TRAILER.size, end))
                text = os.pread(descriptor, size, end - size) if size <= end else b""
        except (OSError, struct.error):
            return None
        if magic != _MAGIC or not text or zlib.crc32(text) != crc:
            return None
        footer = json.loads(text)
        if base + sum(footer["sections"]) + size != end:
            return None
        bad = np.array([row for row, _ in footer["bad"]], np.int64)
        known = footer["count"], tuple(footer["sections"]), footer["checksum"], footer["about"]
        return cls(where, base, *known, bad, [text for _, text in footer["bad"]], footer["ending"])

    def entries_at(self, rows: Array) -> Array:
        """As they are stored. `unpacked` reads them."""
        with self.mapped() as memory:
            return np.frombuffer(memory, _STORED, self.sections[0] // _STORED_BYTES).take(rows)

    @contextmanager
    def mapped(self) -> Iterator[mmap.mmap]:
        """The entries and the extra bytes. A map is not kept: its pages would pile up in memory."""
        with _opened(self.where) as descriptor:
            length = sum(self.sections)
            with mmap.mmap(descriptor, length, access=mmap.ACCESS_READ, offset=self.base) as memory:
                memory.madvise(mmap.MADV_RANDOM)
                yield memory


@contextmanager
def _opened(where: str | int) -> Iterator[int]:
    descriptor = os.open(where, os.O_RDONLY) if isinstance(where, str) else os.dup(where)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
