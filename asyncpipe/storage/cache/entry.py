"""One cached object on disk, in format 1. docs/storage.md describes it. Every call here blocks."""

import os
import struct
import threading
import zlib
from contextlib import suppress
from typing import NamedTuple

from asyncpipe.storage.cache.quota import Quota
from asyncpipe.storage.drafts import Draft, write_all

BLOCK = 1 << 20
_HEADER = struct.Struct("<16sQI")
_CRC = struct.Struct("<I")
_GROWTH = 8 << 20  # The room reserved at a time for an object of unknown size.


class CachedBlock(NamedTuple):
    version: str
    size: int
    data: bytes


def read(path: str, offset: int) -> CachedBlock | None:
    """The block that holds `offset`, with its entry's header. None if missing or damaged."""
    number = offset // BLOCK
    try:
        with open(path, "rb", buffering=0) as file:
            version, size, crc = _HEADER.unpack(file.read(_HEADER.size))
            if crc != _crc(path, version, -1, b"%d" % size):
                return None
            block = b""
            if (length := min(BLOCK, size - number * BLOCK)) > 0:
                file.seek(_HEADER.size + number * (BLOCK + _CRC.size))
                block = file.read(length)
                if _CRC.unpack(file.read(_CRC.size))[0] != _crc(path, version, number, block):
                    return None
            with suppress(OSError):  # Marks it as used, unless another user owns it.
                os.utime(file.fileno())
            return CachedBlock(version.decode(), size, block)
    except (OSError, struct.error):
        return None


class EntryWriter:
    """An entry that is being written. It gets its name only when it is whole."""

    def __init__(self, quota: Quota, path: str, version: str, expected: int | None) -> None:
        self.closed = False  # Once it has been published or discarded.
        self._quota = quota
        self._path = path
        self._version = version.encode()
        self._expected = expected
        self._file: Draft | None = None
        self._reserved = 0
        self._size = 0
        self._rest = b""
        self._lock = threading.Lock()  # A cancelled write may still run when `discard` is called.

    def write(self, chunks: list[bytes], last: bool) -> bool:
        """Returns whether there was room. With `last`, publishes the entry."""
        with self._lock:
            data = b"".join([self._rest, *chunks])
            if self.closed or not self._reserve(self._size + len(data), last):
                return False
            assert self._file is not None
            whole = len(data) if last else len(data) - len(data) % BLOCK
            for start in range(0, whole, BLOCK):
                block = data[start : start + BLOCK]
                crc = _CRC.pack(_crc(self._path, self._version, self._size // BLOCK, block))
                write_all(self._file.descriptor, block + crc, _stored_size(self._size))
                self._size += len(block)
            self._rest = data[whole:]
            if last:
                crc_of_size = _crc(self._path, self._version, -1, b"%d" % self._size)
                header = _HEADER.pack(self._version, self._size, crc_of_size)
                write_all(self._file.descriptor, header, 0)
                self._quota.publish(self._file, self._path, _stored_size(self._size))
                self._file.close()
                self._file, self.closed = None, True
            return True

    def discard(self) -> None:
        with self._lock:
            if self._file is not None:
                self._quota.discard(self._file)
            self._file, self.closed = None, True

    def _reserve(self, size: int, last: bool) -> bool:
        if self._file is None or size > self._reserved:
            wanted = size if last else max(size, self._expected or size + _GROWTH)
            if (file := self._quota.reserve(self._file, _stored_size(wanted))) is None:
                return False
            self._file, self._reserved = file, wanted
        return True


def _stored_size(size: int) -> int:
    return _HEADER.size + size + -(-size // BLOCK) * _CRC.size


def _crc(path: str, version: bytes, number: int, data: bytes) -> int:
    """Covers the entry's name, version and block number, so that a stray block never passes."""
    return zlib.crc32(data, zlib.crc32(b"%s %s %d" % (path[-32:].encode(), version, number)))
