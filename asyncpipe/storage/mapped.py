"""Copies rows of one length out of local files, through a bounded set of memory maps."""

import mmap
import os
import threading
from collections import OrderedDict
from typing import Any

import numpy as np

from asyncpipe.engine import machine
from asyncpipe.engine.concurrency.resources import Resource
from asyncpipe.errors import StorageError
from asyncpipe.storage.backends.base import Info
from asyncpipe.storage.backends.local import info_of, read_ranges
from asyncpipe.storage.faults import replaced

_MOST_MAPS = 256  # Each holds a descriptor.
_ROWS_WORTH_A_MAP = 8
# A row read at random may add 4 kB to the page tables, up to 0.2% of what is mapped. So large maps
# are made anew after so many rows.
_LARGE_BYTES, _MOST_ROWS = 16 << 30, 1 << 14
_NEAR_BYTES = 64 << 10

Array = np.ndarray[Any, Any]


class _FileMap(mmap.mmap):
    _is_scattered = False

    def expect(self, scattered: bool) -> None:
        """Reading ahead, as the kernel does by default, wastes the disk on a shuffle."""
        if scattered != self._is_scattered:
            self._is_scattered = scattered
            self.madvise(mmap.MADV_RANDOM if scattered else mmap.MADV_NORMAL)


class MappedFiles(Resource):
    """For all of a loader's stages, and any threads. No view of a map leaves this class."""

    def __init__(self) -> None:
        self._maps: OrderedDict[tuple[str, Info], _FileMap] = OrderedDict()
        self._most = min(_MOST_MAPS, max(1, machine.open_files() // 16))
        self._bytes = self._rows = 0
        self._lock = threading.Lock()

    def close(self) -> None:
        self._maps = OrderedDict()  # Each is unmapped once no thread is reading it.

    def rows(self, path: str, info: Info, starts: Array, size: int) -> Array:
        """A row of `size` bytes from each start. Raises unless the file is as `info` says."""
        try:
            if (whole := self._map(path, info, len(starts))) is None:
                found, pieces = read_ranges(path, [(at, at + size) for at in starts.tolist()])
                rows = np.frombuffer(b"".join(pieces), np.uint8).reshape(-1, size)
            else:
                whole.expect(abs(int(starts[-1] - starts[0])) > len(starts) * _NEAR_BYTES)
                if whole.size() < len(whole):  # A page beyond the new end would be a SIGBUS.
                    raise replaced(path)
                shape = len(whole) - size + 1, size
                rows = np.ndarray(shape, np.uint8, whole, strides=(1, 1))[starts]
                found = info_of(os.stat(path))
        except OSError as error:
            if error.errno is None:  # A read came short.
                raise replaced(path) from None
            raise StorageError(f"Could not read {path}: {error}.") from error
        if found != info:
            raise replaced(path)
        return rows

    def _map(self, path: str, info: Info, rows: int) -> _FileMap | None:
        """None if so few rows are not worth evicting another map, as with thousands of files."""
        with self._lock:
            maps, key = self._maps, (path, info)
            self._rows += rows
            if self._rows > _MOST_ROWS and self._bytes > _LARGE_BYTES:
                maps.clear()
                self._bytes = self._rows = 0
            if key not in maps:
                if len(maps) >= self._most:
                    if rows < _ROWS_WORTH_A_MAP:
                        return None
                    self._bytes -= len(maps.popitem(last=False)[1])
                with open(path, "rb", buffering=0) as file:
                    _require(os.fstat(file.fileno()), path, info)
                    maps[key] = _FileMap(file.fileno(), 0, access=mmap.ACCESS_READ)
                self._bytes += len(maps[key])
            maps.move_to_end(key)
            return maps[key]


def _require(status: os.stat_result, path: str, info: Info) -> None:
    if info_of(status) != info:
        raise replaced(path)
