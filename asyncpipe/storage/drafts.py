"""Unfinished files in a folder that many machines may share. Every call here blocks.

There a lock may hold within one machine only, or not exist, and process ids and clocks say
nothing. So each draft has a name of its own, and one rename or link makes it public. If it is
wrongly taken for abandoned, that step fails, and only work is lost.
"""

import errno
import fcntl
import os
import shutil
from contextlib import suppress
from functools import cache
from pathlib import Path

from asyncpipe.engine.hashing import blake2

DRAFTS = ".asyncpipe-drafts"
_TREE = ".tree"
_ABANDONED_SECONDS = 3600.0
_TRIES = 100


def try_lock(descriptor: int) -> bool:
    """False if it is known that another holds it."""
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
    """NFS says ESTALE of an open file that another machine has deleted or replaced."""
    return error.errno in (errno.ENOENT, errno.ESTALE)


def has_name(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except OSError as error:
        if is_gone(error):
            return False
        raise


class Draft:
    """A new file in `folder`. A draft of a whole folder goes in `tree`, beside it."""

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
            # Until it is locked, it looks abandoned.
            if (try_lock(self.descriptor) and self.touch()) or not tries_left:
                return
            self.close()

    def touch(self) -> bool:
        """Shows others that it is in use. Returns whether it is still there, with all its tree."""
        try:
            os.utime(self.path)
        except OSError as error:
            return not is_gone(error)
        return True

    def add_as(self, path: str) -> bool:
        """Gives it that name too, unless a file has it: a reader's file is never replaced."""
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
        """Deletes whatever still has its private name."""
        shutil.rmtree(self.tree, ignore_errors=True)
        unlock_and_close(self.descriptor)
        with suppress(OSError):
            os.unlink(self.path)


def clock(folder: str) -> float:
    """The time by the clock that dates the files there, which may be a server's."""
    draft = Draft(folder)
    try:
        return os.fstat(draft.descriptor).st_mtime
    finally:
        draft.close()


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
                    os.unlink(path)  # First, so that its owner never takes half a tree for whole.
                remove_tree(path + _TREE, folder)


def remove_tree(path: str, drafts: str) -> None:
    """It leaves its name in one step. If this is killed, a later sweep finishes it."""
    if os.path.isdir(path):
        os.makedirs(drafts, exist_ok=True)
        os.rename(path, trash := os.path.join(drafts, os.urandom(12).hex() + _TREE))
        shutil.rmtree(trash, ignore_errors=True)


def remove_if_empty(folder: str) -> None:
    with suppress(OSError):
        os.rmdir(folder)


def _is_unlocked(path: str) -> bool:
    """Whether its owner is sure to be dead: it ran on this machine, where locks do work."""
    if not os.path.basename(path).startswith(_machine()):
        return False
    with open(path, "r+b", buffering=0) as first, open(path, "r+b", buffering=0) as second:
        return try_lock(first.fileno()) and not try_lock(second.fileno())


@cache
def _machine() -> str:
    """The same in all containers on one kernel, as locks are."""
    try:
        name = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    except OSError:
        name = os.uname().nodename.encode()
    return blake2(name, size=6).hexdigest()
