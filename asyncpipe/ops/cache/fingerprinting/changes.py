"""Remembers how functions changed their own captured values in a pass, as by filling a memo.

The pipeline that made a change keeps hashing the value as it was before, so its cache stays valid.
Any other pipeline hashes it as it is now, since it may read a vocabulary that the first has built.
A value that was None until it was lazily loaded is hashed as None by all.
"""

import itertools
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeAlias

Slot: TypeAlias = tuple[int, Hashable]  # Where a value is kept: its holder's id, and a name.

_REMEMBERED = 16  # Changes for each slot.


class Digest(NamedTuple):
    hash: bytes
    opaque: str | None = None  # The first thing in it that could not be fingerprinted.


class PassId(NamedTuple):
    number: int
    hash: bytes  # Its pipeline's fingerprint when it began.


class Change(NamedTuple):
    before: Digest
    after: Digest
    by: PassId | None  # None for a value that was lazily loaded.


_numbers = itertools.count()
_histories: dict[Slot, tuple[list[Change], "weakref.ref[Any]"]] = {}


def next_pass(fingerprint: bytes) -> PassId:
    return PassId(next(_numbers), fingerprint)


def undone(slot: Slot, digest: Digest, since: PassId | None, others: set[PassId]) -> Digest:
    """The digest from before the pass `since`. Adds earlier passes that changed it to `others`."""
    for change in reversed(_histories[slot][0]) if slot in _histories else ():
        if change.by is not None and (since is None or change.by.number < since.number):
            others.add(change.by)
        elif change.after.hash == digest.hash:
            digest = change.before
    return digest


def remember(slot: Slot, change: Change, anchor: Any) -> None:
    """Keeps the change for as long as `anchor` lives."""
    histories = _histories  # The name may be gone when the callback runs at exit.
    earlier = histories[slot][0][1 - _REMEMBERED :] if slot in histories else []
    histories[slot] = [*earlier, change], weakref.ref(anchor, lambda _: histories.pop(slot, None))
