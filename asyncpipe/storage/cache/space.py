"""Holds a cache folder to its size, for every process that shares it. Every call here blocks.

A ledger file, under a lock, counts the bytes of entries and drafts. A kill or a deletion can only
leave it too high, and the folder is counted afresh whenever it seems full.
"""

import heapq
import os
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TypeAlias

from asyncpipe.storage.shared_files import try_lock, unlock_and_close

DraftFile: TypeAlias = tuple[str, int]  # Its path, and a descriptor that holds its lock.

_DISK_BLOCK = 4096
_LOCK_SECONDS = 5.0
_RECOUNT_SECONDS = 60.0
_IDLE_SECONDS = 24 * 3600.0
_MAX_EVICTED = 100_000


class BusyError(Exception):
    """Another process has held the ledger for long. A read does not wait for the cache."""


class Space:
    def __init__(self, folder: str, limit: int | None) -> None:
        self._folder = folder
        self._drafts = os.path.join(folder, "drafts")
        self._limit = limit or 0
        self._opened = False
        self._since = time.time()
        self._full_until = 0.0
        self._busy_until = 0.0
        self._used = 0
        self._lock = threading.Lock()

    def reserve(self, draft: DraftFile | None, size: int) -> DraftFile | None:
        """A draft of this size, new or grown. None if there is no room."""
        with self._ledger():
            extra = _rounded(size) - (0 if draft is None else _size_on_disk(draft[0]))
            if self._used + extra > self._limit and not self._make_room(extra):
                return None
            self._used += extra
            self._save()
            if draft is not None:
                os.ftruncate(draft[1], size)
                return draft
            path = os.path.join(self._drafts, os.urandom(16).hex())
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
            try:
                try_lock(descriptor)
                os.ftruncate(descriptor, size)  # So that a count sees all that is set aside.
            except OSError:
                os.close(descriptor)
                os.unlink(path)
                raise
            return path, descriptor

    def publish(self, draft: DraftFile, path: str, size: int) -> None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with self._ledger():
            freed = _size_on_disk(path) + _size_on_disk(draft[0]) - _rounded(size)
            os.ftruncate(draft[1], size)
            os.replace(draft[0], path)
            self._used -= freed

    def remove(self, path: str) -> None:
        with suppress(OSError, BusyError), self._ledger():
            self._delete(path)
        if os.path.dirname(path) == self._drafts:
            with suppress(OSError):  # Also when the ledger can't be had, as on a full disk.
                os.unlink(path)

    @contextmanager
    def _ledger(self) -> Iterator[None]:
        with self._lock:
            os.makedirs(self._drafts, exist_ok=True)
            path = os.path.join(self._folder, "ledger")
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                self._wait_for_lock()
                saved = os.pread(self._descriptor, 20, 0).strip()
                self._used = int(saved) if saved.isdigit() else self._count()
                if not self._opened:
                    self._open()
                yield
                self._save()
            finally:
                unlock_and_close(self._descriptor)

    def _wait_for_lock(self) -> None:
        started = time.monotonic()
        while not try_lock(self._descriptor):
            if started < self._busy_until:
                raise BusyError
            if time.monotonic() > started + _LOCK_SECONDS:
                self._busy_until = time.monotonic() + _RECOUNT_SECONDS
                raise BusyError
            time.sleep(0.001)

    def _save(self) -> None:
        os.pwrite(self._descriptor, b"%20d" % max(0, self._used), 0)

    def _open(self) -> None:
        self._sweep()
        self._limit = self._limit or (shutil.disk_usage(self._folder).free + self._used) // 2
        if self._used > self._limit:  # It was filled under a higher limit.
            self._evict(self._limit, time.time())
        self._opened = True

    def _make_room(self, extra: int) -> bool:
        """Entries that this loader has used are kept. Each epoch reads everything once, so
        trading them for others would mostly evict what is wanted before it is wanted."""
        if extra > self._limit or time.monotonic() < self._full_until:
            return False
        # A tenth more than is needed, so that the folder is seldom counted.
        target = max(0, self._limit - extra - self._limit // 10)
        self._evict(target, max(self._since, time.time() - _IDLE_SECONDS), self._limit - extra)
        if self._used + extra > self._limit:
            self._full_until = time.monotonic() + _RECOUNT_SECONDS
        return self._used + extra <= self._limit

    def _evict(self, target: int, used_before: float, enough: int | None = None) -> None:
        self._sweep()
        self._used = self._count()
        if enough is not None and self._used <= enough:
            return
        while self._used > target:
            idle = (
                (status.st_mtime, path)
                for path, status in self._files()
                if status.st_mtime < used_before and os.path.dirname(path) != self._drafts
            )
            oldest = heapq.nsmallest(_MAX_EVICTED, idle)
            for _, path in oldest:
                if self._used > target:
                    self._delete(path)
            if len(oldest) < _MAX_EVICTED:
                return

    def _sweep(self) -> None:
        """Deletes the drafts of processes that died."""
        for name in os.listdir(self._drafts):
            path = os.path.join(self._drafts, name)
            with suppress(OSError), open(path, "r+b", buffering=0) as file:
                if try_lock(file.fileno()):
                    self._delete(path)

    def _delete(self, path: str) -> None:
        size = _size_on_disk(path)
        with suppress(FileNotFoundError):
            os.unlink(path)
            self._used -= size

    def _count(self) -> int:
        return sum(_rounded(status.st_size) for _, status in self._files())

    def _files(self) -> Iterator[tuple[str, os.stat_result]]:
        for name in os.listdir(self._folder):
            with suppress(FileNotFoundError, NotADirectoryError):
                for entry in list(os.scandir(os.path.join(self._folder, name))):
                    with suppress(FileNotFoundError):
                        yield entry.path, entry.stat()


def _size_on_disk(path: str) -> int:
    try:
        return _rounded(os.path.getsize(path))
    except FileNotFoundError:
        return 0


def _rounded(size: int) -> int:
    return size + -size % _DISK_BLOCK
