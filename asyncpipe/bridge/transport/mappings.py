"""Finds the file behind an address, and maps the same pages in another process of this host.

It reads /proc/self/maps and does not inspect objects, so it works for any library's mappings.
"""

import ctypes
import mmap
import os
import resource
import stat
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Identity: TypeAlias = tuple[int, int]  # A file's device and inode.
_PAGES_AT_ONCE = 1 << 20
_ACCESS = {b"rw-s": mmap.ACCESS_WRITE, b"rw-p": mmap.ACCESS_COPY}


class _Line(NamedTuple):
    """One line of /proc/self/maps."""

    start: int
    end: int
    permissions: bytes
    offset: int
    identity: Identity
    path: str

    def is_continued_by(self, other: "_Line") -> bool:
        is_next = (self.end, self.offset + self.end - self.start) == (other.start, other.offset)
        return is_next and (self.permissions, self.identity) == (other.permissions, other.identity)


@dataclass(frozen=True)
class FileMapping:
    """Pickled, it becomes an `mmap.mmap` of the same part of the same file."""

    path: str
    identity: Identity
    address: int
    offset: int
    size: int
    access: int

    def holds(self, start: int, end: int) -> bool:
        return self.address <= start and end <= self.address + self.size

    def part(self, address: int, size: int) -> "FileMapping":
        offset = self.offset + address - self.address
        return replace(self, address=address, offset=offset, size=size)

    def __reduce__(self) -> tuple[Any, ...]:
        changed = list(self._changed()) if self.access == mmap.ACCESS_COPY else []
        place = self.offset, self.size, self.access
        return _map, (self.path, self.identity, os.getpid(), *place, changed)

    def _changed(self) -> Iterator[tuple[int, bytes]]:
        """The copy-on-write pages that this process has written to."""
        pages = -(-self.size // mmap.PAGESIZE)
        with open("/proc/self/pagemap", "rb") as pagemap:
            pagemap.seek(8 * (self.address // mmap.PAGESIZE))
            for first in range(0, pages, _PAGES_AT_ONCE):
                entries = np.frombuffer(pagemap.read(8 * min(_PAGES_AT_ONCE, pages - first)), "u8")
                # The top three bits say: present, swapped, backed by a file.
                is_own = np.isin(entries >> np.uint64(61), (0b100, 0b010))
                edges = np.flatnonzero(np.diff(is_own, prepend=False, append=False)) + first
                for start, end in (edges * mmap.PAGESIZE).reshape(-1, 2).tolist():
                    run = ctypes.c_char * (min(end, self.size) - start)
                    yield start, bytes(run.from_address(self.address + start))


class Mappings:
    """This process's file mappings, as they were at the first lookup."""

    def __init__(self) -> None:
        self._found: dict[int, FileMapping | None] = {}  # By the number of the line.

    def around(self, start: int, end: int) -> FileMapping | None:
        """The mapping that holds these addresses, if another process can still open its file."""
        number = bisect_right(self._lines, start, key=lambda line: int(line.split(b"-")[0], 16)) - 1
        if number >= 0 and number not in self._found:
            self._resolve(number)
        found = self._found.get(number)
        return found if found and found.holds(start, end) else None

    @cached_property
    def _lines(self) -> list[bytes]:
        with suppress(OSError), open("/proc/self/maps", "rb") as file:
            return file.read().split(b"\n")[:-1]
        return []

    @cached_property
    def _open_files(self) -> dict[tuple[int, str], str]:
        """The /proc link of each open file, by inode and name. It also opens a deleted file."""
        found = {}
        for link in _descriptors(os.getpid()):
            with suppress(OSError):
                found[os.stat(link).st_ino, os.readlink(link)] = link
        return found

    def _resolve(self, number: int) -> None:
        self._found[number] = None
        line = self._line(number)
        # Our own shared memory is reused, so a reference to it would not stay valid.
        if not line.identity[1] or line.path.startswith("/memfd:asyncpipe"):
            return
        first = last = number  # `madvise` and `mlock` split one mapping into several lines.
        while first and self._line(first - 1).is_continued_by(self._line(first)):
            first -= 1
        end = len(self._lines) - 1
        while last < end and self._line(last).is_continued_by(self._line(last + 1)):
            last += 1
        whole = self._line(first)._replace(end=self._line(last).end)
        self._found.update(dict.fromkeys(range(first, last + 1), self._mapping(whole)))

    def _mapping(self, line: _Line) -> FileMapping | None:
        path, (device, inode) = line.path, line.identity
        if path.endswith(" (deleted)"):
            path = self._open_files.get((inode, path), "")
        access = _ACCESS.get(line.permissions, mmap.ACCESS_READ)
        try:
            status = os.stat(path)
            if access == mmap.ACCESS_COPY:
                os.stat("/proc/self/pagemap")  # Some sandboxes lack it.
        except OSError:
            return None
        # overlayfs and btrfs show another device here, and overlayfs may show another inode.
        if not stat.S_ISREG(status.st_mode) or (status.st_dev == device and status.st_ino != inode):
            return None
        size = min(line.end - line.start, status.st_size - line.offset)
        identity = status.st_dev, status.st_ino
        return FileMapping(path, identity, line.start, line.offset, size, access)

    def _line(self, number: int) -> _Line:
        span, permissions, offset, device, inode, *path = self._lines[number].split(maxsplit=5)
        start, end, major, minor = (int(n, 16) for n in (*span.split(b"-"), *device.split(b":")))
        name = os.fsdecode(b"".join(path)).replace("\\012", "\n")
        identity = os.makedev(major, minor), int(inode)
        return _Line(start, end, permissions, int(offset, 16), identity, name)


class FileGoneError(OSError):
    """A mapped file can no longer be opened."""


def _map(
    path: str,
    identity: Identity,
    parent: int,
    offset: int,
    size: int,
    access: int,
    changed: list[tuple[int, bytes]],
) -> mmap.mmap:
    with open(_open(path, identity, parent, access == mmap.ACCESS_WRITE), "rb", 0) as file:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 < soft < 2 * file.fileno():  # Each `mmap` keeps a descriptor, unlike torch's maps.
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        memory = mmap.mmap(file.fileno(), size, access=access, offset=offset)
    for start, data in changed:
        memory[start : start + len(data)] = data
    return memory


def _open(path: str, identity: Identity, parent: int, writes: bool) -> int:
    """Open it by its path or, if it has been deleted or replaced, by the parent's descriptor."""

    def is_same_file(file: str | int) -> bool:
        return ((status := os.stat(file)).st_dev, status.st_ino) == identity

    for candidate in chain([path], _descriptors(parent)):
        with suppress(FileNotFoundError, PermissionError):
            if is_same_file(candidate):
                if is_same_file(fd := os.open(candidate, os.O_RDWR if writes else os.O_RDONLY)):
                    return fd
                os.close(fd)
    raise FileGoneError(
        f"The memory-mapped file {path} has been deleted, replaced or made unreadable since the "
        "epoch began, so a new worker process can't map it. Keep it until the loader is closed."
    )


def _descriptors(pid: int) -> Iterator[str]:
    with suppress(OSError):
        yield from (f"/proc/{pid}/fd/{name}" for name in os.listdir(f"/proc/{pid}/fd"))
