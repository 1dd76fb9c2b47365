"""Keeps a cache folder within its size, for all processes that share it. Every call blocks.

A shared counter tracks the bytes of entries and drafts. A killed process or a deleted file can only
leave it too high, and the files are recounted whenever the folder seems full.
"""

import errno
import heapq
import os
import re
import shutil
import stat
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial

from asyncpipe.storage import drafts
from asyncpipe.storage.drafts import Draft, is_gone, suppress_gone

_DISK_BLOCK = 4096
_LOCK_SECONDS = 5.0
_RECOUNT_SECONDS = 60.0
_IDLE_SECONDS = 24 * 3600.0
_MAX_EVICTED = 100_000

_NAME = re.compile(r"(\d+)-(\d+)")
_TRIES = 200


class BusyError(Exception):
    """Other processes hold the lock or keep changing the count. The read goes on uncached."""


class _UsageCounter:
    """A byte count that many machines update without a lock. If it is missing, `count` is called.

    The count is the name of an empty folder, `<used>-<ever added>`, and a rename updates it. Of two
    renames from the same name only the first succeeds, so this is a compare-and-swap.
    """

    def __init__(self, folder: str, drafts_folder: str, count: Callable[[], int]) -> None:
        self._folder = folder
        self._drafts = drafts_folder
        self._count = count

    def used(self) -> int:
        return self._change(lambda used, added: (used, added))[0]

    def add(self, size: int, limit: int) -> bool:
        """Adds `size` and returns True, unless that would exceed `limit`."""

        def grown(used: int, added: int) -> tuple[int, int]:
            return (used + size, added + size) if used + size <= limit else (used, added)

        return self._change(grown)[0] + size <= limit

    def subtract(self, size: int) -> None:
        if size:
            self._change(lambda used, added: (max(0, used - size), added))

    def correct(self, count: Callable[[], int]) -> None:
        """Sets it to `count()`, plus what others add meanwhile, which the count may miss."""
        before = self._change(lambda used, added: (used, added))[1]
        counted = count()
        self._change(lambda used, added: (counted + max(0, added - before), added))

    def _change(self, new: Callable[[int, int], tuple[int, int]]) -> tuple[int, int]:
        """Applies `new` to `(used, ever added)` atomically, and returns the old values."""
        for tries in range(_TRIES):
            try:
                found = [m for m in map(_NAME.fullmatch, os.listdir(self._folder)) if m]
                if len(found) == 1:
                    old = int(found[0][1]), int(found[0][2])
                    if (values := new(*old)) != old:
                        target = os.path.join(self._folder, f"{values[0]}-{values[1]}")
                        os.rename(os.path.join(self._folder, found[0][0]), target)
                    return old
                # During a rename, both names or neither may show. If that lasts, start again.
                if tries == _TRIES // 2:
                    shutil.rmtree(self._folder)
            except OSError as error:
                if error.errno == errno.EXDEV:  # A folder of a container's image can't be renamed.
                    shutil.rmtree(self._folder, ignore_errors=True)
                elif not is_gone(error):
                    raise
            if not os.path.isdir(self._folder):
                self._create()
        raise BusyError

    def _create(self) -> None:
        with closing(Draft(self._drafts)) as draft:
            os.makedirs(os.path.join(draft.tree, f"{self._count()}-0"))
            with suppress(OSError):  # Another process was first.
                os.rename(draft.tree, self._folder)


class Quota:
    def __init__(self, folder: str, limit: int | None) -> None:
        self._folder = folder
        self._drafts = os.path.join(folder, "drafts")
        self._usage = _UsageCounter(os.path.join(folder, "tally"), self._drafts, self._count)
        self._limit = limit or 0
        self._opened = False
        self._since = time.time()
        self._skew = 0.0  # How far the clock that dates the files is ahead of this machine's.
        self._full_until = 0.0
        self._busy_until = 0.0
        self._lock = threading.Lock()

    def reserve(self, draft: Draft | None, size: int) -> Draft | None:
        """Makes a draft of this size, or grows `draft` to it. None if there is no room."""
        with self._lock:
            if not self._opened:
                self._open()
            extra = _rounded(size) - (0 if draft is None else _size_of(draft))
            if not self._usage.add(extra, self._limit) and not self._make_room(extra):
                return None
            grown = draft or Draft(self._drafts)
            try:
                os.ftruncate(grown.descriptor, size)  # So that a recount includes what is reserved.
            except OSError:
                if draft is None:
                    grown.close()
                raise
            return grown

    def publish(self, draft: Draft, path: str, size: int) -> None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        self._subtract(_size_of(draft) - _rounded(size))
        os.ftruncate(draft.descriptor, size)
        self.remove(path)  # Another process may have cached it meanwhile.
        os.replace(draft.path, path)

    def discard(self, draft: Draft) -> None:
        with suppress(OSError):
            if draft.touch():
                self._subtract(_size_of(draft))
        draft.close()

    def remove(self, path: str) -> None:
        """Renames it to a private name first, so that only one process subtracts its size."""
        with suppress(OSError):
            os.rename(path, private := os.path.join(self._drafts, os.urandom(16).hex()))
            try:
                self._subtract(_rounded(os.path.getsize(private)))
            finally:
                os.unlink(private)

    def _subtract(self, size: int) -> None:
        """Call it before deleting: afterwards, a recount may have left the bytes out already."""
        with suppress(BusyError), self._lock:
            self._usage.subtract(size)

    def _open(self) -> None:
        self._skew = drafts.clock(self._drafts) - time.time()
        with self._counting():
            drafts.sweep(self._drafts)
            used = self._usage.used()
            self._limit = self._limit or (shutil.disk_usage(self._folder).free + used) // 2
            if used > self._limit:  # It was filled under a higher limit.
                self._usage.correct(partial(self._evict, self._limit, time.time(), self._limit))
        self._opened = True

    def _make_room(self, extra: int) -> bool:
        """Evicts only entries that this loader has not used. An epoch reads everything once, so
        rotating through them would evict each entry before its next use."""
        if extra > self._limit or time.monotonic() < self._full_until:
            return False
        enough, used_before = self._limit - extra, max(self._since, time.time() - _IDLE_SECONDS)
        # Free a tenth of the limit more than is needed, so that recounts are rare.
        target = max(0, enough - self._limit // 10)
        with self._counting():
            if self._usage.add(extra, self._limit):  # Another process has just made room.
                return True
            drafts.sweep(self._drafts)
            self._usage.correct(partial(self._evict, target, used_before, enough))
            if self._usage.add(extra, self._limit):
                return True
        self._full_until = time.monotonic() + _RECOUNT_SECONDS
        return False

    @contextmanager
    def _counting(self) -> Iterator[None]:
        """Takes the lock that stops several processes recounting at once, where locks work."""
        descriptor = os.open(os.path.join(self._folder, "ledger"), os.O_RDWR | os.O_CREAT, 0o666)
        try:
            started = time.monotonic()
            while not drafts.try_lock(descriptor):
                if started < self._busy_until:
                    raise BusyError
                if time.monotonic() > started + _LOCK_SECONDS:
                    self._busy_until = time.monotonic() + _RECOUNT_SECONDS
                    raise BusyError
                time.sleep(0.001)
            yield
        finally:
            drafts.unlock_and_close(descriptor)

    def _evict(self, target: int, used_before: float, enough: int) -> int:
        """If over `enough` bytes are used, evicts down to `target`. Returns the bytes left."""
        used, used_before = self._count(), used_before + self._skew
        if used <= enough:
            return used
        while used > target:
            idle = (
                (status.st_mtime, path, status.st_size)
                for path, status in self._files()
                if status.st_mtime < used_before and os.path.dirname(path) != self._drafts
            )
            oldest = heapq.nsmallest(_MAX_EVICTED, idle)
            for _, path, size in oldest:
                if used > target:
                    with suppress_gone():
                        os.unlink(path)
                    used -= _rounded(size)
            if len(oldest) < _MAX_EVICTED:
                break
        return max(0, used)

    def _count(self) -> int:
        return sum(_rounded(status.st_size) for _, status in self._files())

    def _files(self) -> Iterator[tuple[str, os.stat_result]]:
        """Lists drafts first, so that one which is published meanwhile is not missed."""
        for name in sorted(os.listdir(self._folder), key=lambda name: name != "drafts"):
            with suppress_gone(), suppress(NotADirectoryError):
                for entry in list(os.scandir(os.path.join(self._folder, name))):
                    with suppress_gone():
                        if stat.S_ISREG((status := entry.stat()).st_mode):
                            yield entry.path, status


def _size_of(draft: Draft) -> int:
    return _rounded(os.fstat(draft.descriptor).st_size)


def _rounded(size: int) -> int:
    return size + -size % _DISK_BLOCK
