"""Unfinished files in a folder that many machines may share. Every plain function here blocks.

In such a folder, locks may hold within one machine only or not exist, and process ids and clocks
can't be compared. So each draft has a unique name, and one rename or link publishes it. If another
process wrongly deletes it as abandoned, that step fails, and only the work is lost.
"""

import asyncio
import errno
import fcntl
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeVar

from asyncpipe.engine.concurrency.threads import Threads
from asyncpipe.engine.hashing import blake2

DRAFTS = ".asyncpipe-drafts"
_TREE = ".tree"
_ABANDONED_SECONDS = 3600.0
_TRIES = 100

T = TypeVar("T")


def try_lock(descriptor: int) -> bool:
    """False if another holds the lock. On a filesystem without locks it is always True."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EWOULDBLOCK, errno.EACCES)
    return True


def unlock_and_close(descriptor: int) -> None:
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough if a fork holds a copy.
    with suppress(OSError):  # Another machine may have deleted it.
        os.close(descriptor)


def is_gone(error: OSError) -> bool:
    """NFS gives ESTALE for an open file that another machine has deleted or replaced."""
    return error.errno in (errno.ENOENT, errno.ESTALE)


@contextmanager
def suppress_gone() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not is_gone(error):
            raise


def has_name(descriptor: int, path: str) -> bool:
    with suppress_gone():
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    return False


class Draft:
    """A new, locked file in `folder`. To draft a whole folder, build it at the path `tree`."""

    def __init__(self, folder: str) -> None:
        for tries_left in reversed(range(_TRIES)):  # Others remove the folder when it is empty.
            self.path = os.path.join(folder, f"{_machine()}-{os.urandom(12).hex()}")
            self.tree = self.path + _TREE
            try:
                os.makedirs(folder, exist_ok=True)
                self.descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
            except OSError as error:
                if tries_left and (is_gone(error) or error.errno == errno.EEXIST):
                    continue
                raise
            # Before it is locked it looks abandoned, so check that nobody has deleted it.
            if (try_lock(self.descriptor) and self.touch()) or not tries_left:
                return
            self.close()

    def touch(self) -> bool:
        """Marks it as in use. Returns False if another process has deleted it, and so its tree."""
        try:
            os.utime(self.path)
        except OSError as error:
            return not is_gone(error)
        return True

    def add_as(self, path: str) -> bool:
        """Publishes it at `path`. Returns False if that exists, since it may have readers."""
        try:
            os.link(self.path, path)
        except OSError as error:
            if is_gone(error):
                raise
            if error.errno == errno.EEXIST or os.path.lexists(path):
                return False
            os.rename(self.path, path)  # The filesystem has no hard links.
        return True

    def close(self) -> None:
        """Deletes the draft and its tree, apart from what has been published."""
        shutil.rmtree(self.tree, ignore_errors=True)
        unlock_and_close(self.descriptor)
        with suppress(OSError):
            os.unlink(self.path)


def clock(folder: str) -> float:
    """The current time by the clock that dates the files in `folder`, which may be a server's."""
    with closing(Draft(folder)) as draft:
        return os.fstat(draft.descriptor).st_mtime


def sweep(folder: str) -> None:
    """Deletes the drafts of processes that died."""
    with suppress(OSError):
        names = {name.removesuffix(_TREE) for name in os.listdir(folder)}
        now = clock(folder) if names else 0.0
        for path in (os.path.join(folder, name) for name in names):
            with suppress(OSError):
                if os.path.lexists(path):
                    if now - os.path.getmtime(path) < _ABANDONED_SECONDS and not _is_unlocked(path):
                        continue
                    os.unlink(path)  # First, so that its owner never publishes half a tree.
                remove_tree(path + _TREE, folder)


def remove_tree(path: str, drafts: str) -> None:
    """Renames the folder away before deleting it. If that is cut short, a sweep finishes it."""
    if os.path.isdir(path):
        os.makedirs(drafts, exist_ok=True)
        os.rename(path, trash := os.path.join(drafts, os.urandom(12).hex() + _TREE))
        shutil.rmtree(trash, ignore_errors=True)


def remove_if_empty(folder: str) -> None:
    with suppress(OSError):
        os.rmdir(folder)


def _is_unlocked(path: str) -> bool:
    """Whether its owner is surely dead: it ran on this machine, locks work, and it holds none."""
    if not os.path.basename(path).startswith(_machine()):
        return False
    with open(path, "r+b", buffering=0) as first, open(path, "r+b", buffering=0) as second:
        return try_lock(first.fileno()) and not try_lock(second.fileno())


@cache
def _machine() -> str:
    """Identifies the kernel, which its containers share along with its locks."""
    try:
        name = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    except OSError:
        name = os.uname().nodename.encode()
    return blake2(name, size=6).hexdigest()


def write_all(descriptor: int, data: bytes, offset: int) -> None:
    view = memoryview(data)
    while view:
        written = os.pwrite(descriptor, view, offset)
        view, offset = view[written:], offset + written


def drafts_beside(path: str) -> str:
    return os.path.join(os.path.dirname(path), DRAFTS)


def sweep_beside(path: str) -> None:
    sweep(drafts_beside(path))
    remove_if_empty(drafts_beside(path))


class LockedDraft:
    """Holds the lock file at `path`, and a draft, for a file that several processes want to make.
    The lock only saves duplicate work: another machine may hold it too."""

    def __init__(self, threads: Threads, path: str) -> None:
        self.path = path
        self.leaving = False  # Set on exit, so that a long call in a thread can stop early.
        self._threads = threads
        self._lock: int | None = None
        self._draft: Draft | None = None
        self._calling = threading.Lock()  # A cancelled call goes on using the draft.

    @property
    def is_held(self) -> bool:
        return self._lock is not None

    async def __aenter__(self) -> Self:
        await self.try_to_enter(wait=True)
        return self

    async def try_to_enter(self, wait: bool = False) -> None:
        """Without `wait`, `run` does nothing if another process holds the lock."""
        try:
            pause = 0.01
            # Polled, since a thread that waited for the lock could not be cancelled.
            while not await self._threads.run(self._acquire) and wait:
                await asyncio.sleep(pause)
                pause = min(0.5, 1.5 * pause)
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *exc_info: object) -> None:
        self.leaving = True
        await self._threads.finish(self._release)

    async def run(self, fn: Callable[..., T], *args: Any) -> T | None:
        """Calls `fn(draft, *args)` in a thread, if the lock is held."""

        def call() -> T | None:
            with self._calling:
                if self._lock is None:
                    return None
                self._draft = self._draft or Draft(drafts_beside(self.path))
                return fn(self._draft, *args)

        return await self._threads.run(call)

    def _acquire(self) -> bool:
        with self._calling:
            if self.leaving:
                return False
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                # The last holder may have deleted it since it was opened.
                if try_lock(descriptor) and has_name(descriptor, self.path):
                    self._lock = descriptor
            finally:
                if self._lock is None:
                    unlock_and_close(descriptor)
            return self._lock is not None

    def _release(self) -> None:
        with self._calling:
            lock, draft, self._lock, self._draft = self._lock, self._draft, None, None
            if draft is not None:
                draft.close()
                remove_if_empty(drafts_beside(self.path))
            if lock is not None:
                with suppress(OSError):
                    if has_name(lock, self.path):
                        os.unlink(self.path)
                unlock_and_close(lock)
