"""What functions did to their own captures during a pass, such as loading a model.

A later fingerprint takes such a value for what it was before, as long as nothing changes it again.
"""

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeAlias

Slot: TypeAlias = tuple[int, Hashable]


class Digest(NamedTuple):
    hash: bytes
    opaque: str | None = None  # The first thing in it that could not be fingerprinted.


class _Change(NamedTuple):
    before: Digest
    after: Digest
    anchor: "weakref.ref[Any]"


_changes: dict[Slot, _Change] = {}


def undone(slot: Slot, digest: Digest) -> Digest:
    change = _changes.get(slot)
    return change.before if change is not None and change.after.hash == digest.hash else digest


def remember(slot: Slot, before: Digest, after: Digest, anchor: Any) -> None:
    """For as long as `anchor` lives."""
    changes = _changes  # The name may be gone when the callback runs at exit.
    changes[slot] = _Change(before, after, weakref.ref(anchor, lambda _: changes.pop(slot, None)))
