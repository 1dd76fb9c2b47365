"""Anonymous shared memory that a worker writes results into and the parent lends to the consumer.

A segment has no name, so it can't leak, and takes no room in /dev/shm. It is reused, since writing
to a fresh mapping is several times slower. Its last byte tells the worker whether it is free.
One that is on loan when the parent forks is never used again, since the child may be reading it.
"""

import ctypes
import mmap
import os
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, TypeAlias

import numpy as np

Bytes: TypeAlias = np.ndarray[Any, np.dtype[np.uint8]]

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_memfd_create = getattr(_libc, "memfd_create", None)  # conda's Python has none in `os`.
_CLOSE_ON_EXEC = 1
_mremap = getattr(_libc, "mremap", None)  # Only Linux has it.
if _mremap is not None:
    _mremap.restype = ctypes.c_void_p
    _mremap.argtypes = [ctypes.c_void_p, *[ctypes.c_size_t] * 2, ctypes.c_int, ctypes.c_void_p]
_MOVE_TO_ADDRESS = 3  # MREMAP_MAYMOVE | MREMAP_FIXED
_FAILED = ctypes.c_void_p(-1).value
_IN_USE, _FREE, _RETIRED = range(3)
_FRESH_BYTES_PER_SECOND = 500e6  # About how fast a new segment's pages are faulted in.
_POLL_SECONDS = 0.0005


@dataclass(frozen=True)
class Placement:
    """Where a reply's large arrays lie."""

    segment: int
    capacity: int
    spans: list[tuple[int, int]]
    replaces: int | None  # A segment that proved too small, which the parent should unmap.


class SharedSegment:
    """Mapped through libc, because Python's `mmap` would keep a descriptor open for each one."""

    def __init__(self, fd: int, size: int, lent: bool = False) -> None:
        self.size = size
        self._address = address = _map(fd, size, mmap.MAP_SHARED)
        self.state = ctypes.c_uint8.from_address(address + size - 1)
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, False),
        }
        self._unmap_later(address)
        self.fd: int | None = None  # Kept only in a host, which lends the segment on.
        # A private mapping for `retire`, made while `fd` is open. It uses no memory until touched.
        self.private = None
        if lent and _mremap is not None:
            with suppress(OSError):
                self.private = (spare := _map(fd, size, mmap.MAP_PRIVATE)), self._unmap_later(spare)

    def retire(self) -> None:
        """Stop the worker from reusing it, and make it copy-on-write, like ordinary memory."""
        private, self.private = self.private, None
        if private is not None and _mremap is not None:
            self.state.value = _RETIRED
            spare, unmap = private
            if _mremap(spare, self.size, self.size, _MOVE_TO_ADDRESS, self._address) != _FAILED:
                unmap.detach()

    @property
    def retired(self) -> bool:
        return self.state.value == _RETIRED

    def _unmap_later(self, address: int) -> "weakref.finalize[Any, Any]":
        finalizer = weakref.finalize(self, _libc.munmap, address, self.size)
        finalizer.atexit = False
        return finalizer


def received_segment(fd: int, size: int, keep_descriptor: bool = False) -> SharedSegment:
    """Maps another process's segment, and takes over `fd`."""
    try:
        segment = SharedSegment(fd, size, lent=True)
    except BaseException:
        os.close(fd)
        raise
    if keep_descriptor:
        segment.fd = fd
        weakref.finalize(segment, os.close, fd).atexit = False
    else:
        os.close(fd)
    return segment


def _map(fd: int, size: int, flags: int) -> int:
    address: int = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, 0)
    if address == _FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


class Lease:
    """The `base` of every array and tensor in one reply, so it lives as long as any view does."""

    def __init__(self, segment: SharedSegment) -> None:
        self.segment = segment
        self.token: object = None  # In a host's parent: what tells the host of the lease's end.
        self.__array_interface__: dict[str, Any] = segment.__array_interface__


class Arena:
    """The worker's side: its segments."""

    def __init__(self) -> None:
        self._segments: dict[int, SharedSegment] = {}
        self._numbers = count()
        self._waited = 0.0  # Seconds, since the last new segment.

    def wait_for_room(self, size: int) -> None:
        """Waits for a segment to come back, until that has cost as much as a new one would.

        A worker that fills a new segment holds up the order, so the others would each need one too.
        """
        fitting = [segment.state for segment in self._segments.values() if segment.size > size]
        while len(fitting) > 1 and all(state.value == _IN_USE for state in fitting):
            if self._waited + _POLL_SECONDS > size / _FRESH_BYTES_PER_SECOND:
                return
            started = time.perf_counter()
            time.sleep(_POLL_SECONDS)
            self._waited += time.perf_counter() - started

    def place(self, sizes: list[int]) -> tuple[Placement, list[Bytes], int | None]:
        """Room for arrays of these sizes, and the descriptor to send if the segment is new."""
        spans, end = [], 0
        for size in sizes:
            start = -(-end // 64) * 64
            end = start + size
            spans.append((start, end))
        fd = replaced = None
        self._segments = {n: s for n, s in self._segments.items() if not s.retired}
        free = [n for n, segment in self._segments.items() if segment.state.value == _FREE]
        number = next((n for n in free if self._segments[n].size > end), None)
        if number is not None:
            self._segments[number].state.value = _IN_USE
        else:
            # Untouched pages cost nothing, so rounding up makes room for sizes that vary.
            capacity, self._waited = 1 << end.bit_length(), 0.0
            number, fd = next(self._numbers), _nameless_file(capacity)
            self._segments[number] = SharedSegment(fd, capacity)
            if free:
                del self._segments[replaced := free[0]]
        memory = np.asarray(self._segments[number])
        placement = Placement(number, len(memory), spans, replaced)
        return placement, [memory[start:end] for start, end in spans], fd


class Leases:
    """The parent's side. At most `limit` segments are on loan; past that, results are copied."""

    in_host = False  # Then the segments are lent on, by their descriptors. See relay.py.

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._segments: dict[int, SharedSegment] = {}

    def borrow(self, placement: Placement, fd: int | None, must_lend: bool = False) -> list[Bytes]:
        number = placement.segment
        if fd is not None:
            self._segments[number] = received_segment(fd, placement.capacity, self.in_host)
        elif number not in self._segments:
            raise OSError("this process has too many open files to receive shared memory")
        if placement.replaces is not None:
            del self._segments[placement.replaces]
        lease = Lease(segment := self._segments[number])
        _loans[segment] = partial(self._segments.pop, number, None)
        on_loan = sum(each in _loans for each in list(self._segments.values()))
        weakref.finalize(lease, _give_back, segment, os.getpid()).atexit = False
        memory = np.asarray(lease)
        views = [memory[start:end] for start, end in placement.spans]
        # Without a private mapping, a fork and its parent would see each other's writes to a batch.
        is_lent = segment.private is not None and on_loan <= self._limit
        return views if is_lent or must_lend else [view.copy() for view in views]

    def clear(self) -> None:
        """Unmap each segment as soon as the consumer has let go of it."""
        self._segments.clear()


# A finalizer and a fork may race to end a loan. Whichever pops it wins, so no lock is needed.
# Each segment comes with a call that makes `Leases` forget it.
_loans: dict[SharedSegment, Callable[[], object]] = {}


def _give_back(segment: SharedSegment, owner: int) -> None:
    if os.getpid() == owner and (forget := _loans.pop(segment, None)) is not None:
        if segment.retired:  # By the process that a host lent it to.
            forget()
        else:
            segment.state.value = _FREE


def _retire_loans() -> None:
    for segment in list(_loans):
        if forget := _loans.pop(segment, None):
            forget()
            segment.retire()


os.register_at_fork(before=_retire_loans, after_in_child=_loans.clear)


def _nameless_file(size: int) -> int:
    fd = -1 if _memfd_create is None else int(_memfd_create(b"asyncpipe", _CLOSE_ON_EXEC))
    if fd < 0:
        import tempfile  # Not at the top: it imports `random`, which each call then has to seed.

        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    os.ftruncate(fd, size)
    return fd
