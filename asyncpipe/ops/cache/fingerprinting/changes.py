"""What functions did to their own captures during a pass, such as filling a memo.

The pipeline that made a change goes on counting the value as it was before. Any other pipeline
counts it as it is, since it may read a vocabulary that the first has built. A value that was None
until it was loaded counts as None for all.
"""

import itertools
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeAlias

Slot: TypeAlias = tuple[int, Hashable]

_REMEMBERED = 16  # For each slot.


class Digest(NamedTuple):
    hash: bytes
    opaque: str | None = None  # The first thing in it that could not be fingerprinted.


class Pass(NamedTuple):
    number: int
    hash: bytes  # Its pipeline's fingerprint when it began.


class Change(NamedTuple):
    before: Digest
    after: Digest
    by: Pass | None  # None for a value that was loaded.


_numbers = itertools.count()
_histories: dict[Slot, tuple[list[Change], "weakref.ref[Any]"]] = {}


def next_pass(fingerprint: bytes) -> Pass:
    return Pass(next(_numbers), fingerprint)


def undone(slot: Slot, digest: Digest, since: Pass | None, others: set[Pass]) -> Digest:
    """As it was before that pass. Adds to `others` the earlier passes that changed it."""
    for change in reversed(_histories[slot][0]) if slot in _histories else ():
        if change.by is not None and (since is None or change.by.number < since.number):
            others.add(change.by)
        elif change.after.hash == digest.hash:
            digest = change.before
    return digest


def remember(slot: Slot, change: Change, anchor: Any) -> None:
    """For as long as `anchor` lives."""
    histories = _histories  # The name may be gone when the callback runs at exit.
    earlier = histories[slot][0][1 - _REMEMBERED :] if slot in histories else []
    histories[slot] = [*earlier, change], weakref.ref(anchor, lambda _: histories.pop(slot, None))
