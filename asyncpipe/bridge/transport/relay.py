"""Lends a host's shared memory on to its parent, so that a worker's result is never copied.

The host holds its own lease on a segment until the parent says that it has let go. Arrays that are
not in a segment yet are first written to one of the host's.
"""

import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from asyncpipe.bridge.arrays import Stack
from asyncpipe.bridge.transport.references import memory_owner
from asyncpipe.bridge.transport.shared_memory import (
    Arena,
    Bytes,
    Lease,
    Leases,
    SharedSegment,
    received_segment,
)

_MOST_LOANS = 32  # Past this the parent copies, so that one that keeps its batches holds no more.
# The host hears at once that such a loan has ended, or its workers would have to map more memory.
_LARGE_LOAN = 4 << 20


class NewSegment(NamedTuple):
    """Sent with its descriptor, before the first loan that lies in it."""

    number: int
    size: int


class Loan(NamedTuple):
    number: int
    spans: list[tuple[int, int, int]]  # Each array's segment, start and end.
    gone: list[int]  # Segments that no later loan lies in.


class Lender:
    """The host's side, for all of its channels."""

    def __init__(self) -> None:
        Leases.in_host = True
        self._arena = Arena()
        self._own = Leases(sys.maxsize)
        self._lock = threading.Lock()
        self._numbers = count(1)
        self._lent: dict[int, tuple[object, list[Lease]]] = {}

    def lend(self, stacks: list[Stack], to: "Announcements") -> Loan:
        views = [_in_a_segment(stack) for stack in stacks]
        if rest := [stack for stack, view in zip(stacks, views, strict=True) if view is None]:
            with self._lock:
                placement, _, fd = self._arena.place([stack.nbytes for stack in rest])
                room = self._own.borrow(placement, fd, must_lend=True)
            written = (stack.write(buffer) for stack, buffer in zip(rest, room, strict=True))
            views = [next(written) if view is None else view for view in views]
        leases, spans = [], []
        for view in views:
            assert view is not None
            leases.append(lease := memory_owner(view))
            start = view.ctypes.data - lease.__array_interface__["data"][0]
            spans.append((to.number_of(lease.segment), start, start + view.nbytes))
        number = next(self._numbers)
        if leases:
            self._lent[number] = to, leases
        return Loan(number, spans, list(_popped(to.gone)))

    def take_back(self, numbers: list[int]) -> None:
        for number in numbers:
            self._lent.pop(number, None)

    def take_back_unread(self, to: "Announcements", last_read: int) -> None:
        lent = self._lent.copy().items()
        self.take_back([n for n, (channel, _) in lent if channel is to and n > last_read])


class Announcements:
    """The segments that the other end of one channel has mapped, or is yet to hear of."""

    def __init__(self) -> None:
        self.gone: deque[int] = deque()
        self._new: deque[tuple[NewSegment, int | None]] = deque()
        self._numbers = count()
        self._known: weakref.WeakKeyDictionary[SharedSegment, int] = weakref.WeakKeyDictionary()
        self._watches: dict[int, weakref.ref[SharedSegment]] = {}

    def number_of(self, segment: SharedSegment) -> int:
        if segment not in self._known:
            number = self._known[segment] = next(self._numbers)
            gone, watches = self.gone, self._watches

            def forget(_: object) -> None:
                del watches[number]
                gone.append(number)

            watches[number] = weakref.ref(segment, forget)
            self._new.append((NewSegment(number, segment.size), segment.fd))
        return self._known[segment]

    def new(self) -> Iterator[tuple[NewSegment, int | None]]:
        while self._new:
            yield self._new.popleft()


class Borrower:
    """The parent's side, for all of its channels."""

    def __init__(self, hurry: Callable[[], object]) -> None:
        """`hurry` is called, by a finalizer, when a large loan has ended."""
        self._hurry = hurry
        self._returned: deque[int] = deque()

    def returned(self) -> list[int]:
        """The loans that have ended since the last call."""
        return list(_popped(self._returned))

    def borrow(self, loan: Loan, segments: dict[int, SharedSegment]) -> list[Bytes]:
        for number in loan.gone:
            del segments[number]
        if not loan.spans:
            return []
        leases = {number: Lease(segments[number]) for number, _, _ in loan.spans}
        memory = {number: np.asarray(lease) for number, lease in leases.items()}
        views = [memory[number][start:end] for number, start, end in loan.spans]
        held = sum(owner is self for owner, _ in list(_borrowed))
        # Without a private mapping, a fork and its parent would see each other's writes to a batch.
        if held >= _MOST_LOANS or not all(lease.segment.private for lease in leases.values()):
            views = [view.copy() for view in views]
            self._returned.append(loan.number)
            return views
        token = _LoanToken()
        for lease in leases.values():
            lease.token = token
        _borrowed[self, loan.number] = [lease.segment for lease in leases.values()]
        is_large = sum(map(len, views)) >= _LARGE_LOAN
        weakref.finalize(token, self._end, loan.number, is_large).atexit = False
        return views

    def _end(self, number: int, is_large: bool) -> None:
        del _borrowed[self, number]
        self._returned.append(number)
        if is_large:
            self._hurry()


class _LoanToken:
    """All the leases of one loan refer to it, so it is collected with the last of them."""


def map_segment(new: NewSegment, fd: int | None) -> SharedSegment:
    if fd is None:
        raise OSError("this process has too many open files to receive shared memory")
    return received_segment(fd, new.size)


def _in_a_segment(stack: Stack) -> Bytes | None:
    rows = stack.rows
    if not (isinstance(rows, np.ndarray) and rows.dtype == stack.dtype and rows.flags.c_contiguous):
        return None
    lease = memory_owner(rows)
    return rows if type(lease) is Lease and not lease.segment.retired else None


def _popped(numbers: deque[int]) -> Iterator[int]:
    """Finalizers append to it from any thread."""
    while True:
        try:
            yield numbers.popleft()
        except IndexError:
            return


_borrowed: dict[tuple[Borrower, int], list[SharedSegment]] = {}  # By each loan's number.


def _retire_borrowed() -> None:
    for segments in list(_borrowed.values()):
        for segment in segments:
            segment.retire()


os.register_at_fork(before=_retire_borrowed)
