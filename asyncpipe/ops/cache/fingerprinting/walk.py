"""Hashes a value recursively, from its parts."""

import hashlib
import marshal
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import chain
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from asyncpipe.ops.cache.fingerprinting import changes
from asyncpipe.ops.cache.fingerprinting.changes import Digest, PassId, Slot
from asyncpipe.ops.cache.fingerprinting.code import of_environment
from asyncpipe.ops.cache.fingerprinting.data import of_members
from asyncpipe.ops.cache.fingerprinting.objects import parts_of
from asyncpipe.ops.cache.fingerprinting.parts import (
    SCALARS,
    HashInput,
    HashInputs,
    OpaqueError,
    WalkNotes,
)

_MAX_DEPTH = 100_000
_MANY = 256  # Members of a longer container are not watched for changes one by one.
_CYCLE = Digest(b"cycle")


@dataclass(slots=True)
class _Frame:
    part: HashInput
    parts: HashInputs
    anchor: Any  # The nearest enclosing object that can be weakly referenced.
    in_bulk: bool  # Whether it is inside a long container.
    hasher: Any
    unordered: list[bytes] | None = None
    opaque: str | None = None


class SlotValue(NamedTuple):
    digest: Digest
    kind: type
    holder: Any  # Kept alive, so that its id is not reused.


class Difference(NamedTuple):
    slot: Slot
    before: SlotValue
    after: Digest
    anchor: Any
    part: HashInput
    path: str


@dataclass
class HashWalk:
    """Hashes values as they were before the pass `since`, and notes which differ from `_before`."""

    _root: Callable[[], HashInputs]
    _special: Callable[[Any], HashInputs | None]
    _anchor: object
    since: PassId | None
    _before: dict[Slot, SlotValue]

    def __post_init__(self) -> None:
        self.notes = WalkNotes()
        self.slots: dict[Slot, SlotValue] = {}
        self.differences: list[Difference] = []
        self.changed_by: set[PassId] = set()
        parts = chain(self._root(), of_environment(self.notes))
        self._stack = [_Frame(HashInput("", None), parts, self._anchor, False, hashlib.sha256())]
        self._memo: dict[Hashable, tuple[Digest, Any]] = {}
        self.digest = self._walk()
        if self._before:
            self.notes.exposed.update(key for key in self._memo if isinstance(key, int))
        self._memo.clear()

    def _walk(self) -> Digest:
        """Uses an explicit stack, since data may be nested deeper than Python can recurse."""
        stack = self._stack
        while True:
            frame = stack[-1]
            try:
                part = next(frame.parts, None)
                if len(stack) > _MAX_DEPTH:
                    raise OpaqueError("it has no end")
            except Exception as error:
                kind = type(frame.part.value).__name__
                frame.opaque, part = frame.opaque or f"{self._path()}, a {kind} ({error})", None
            if type(part) is HashInput:
                self._enter(part, frame)
            elif part is not None:
                _update(frame.hasher, part)
            else:
                frame.hasher.update(b"".join(sorted(frame.unordered or ())))
                digest = Digest(frame.hasher.digest(), frame.opaque)
                if len(stack) == 1:
                    return digest
                value = frame.part.value
                if frame.anchor is value and not frame.in_bulk and type(value) is not MethodType:
                    digest = self._watched(HashInput("", value, (value, None)), digest, frame)
                stack.pop()
                self._memo[_identity(value)] = digest, value
                self._add(frame.part, digest, stack[-1])

    def _enter(self, part: HashInput, parent: _Frame) -> None:
        value, kind = part.value, type(part.value)
        if kind in SCALARS:
            if kind is str:
                self.notes.leaves[0].append(value)
            hasher = hashlib.sha256(kind.__name__.encode())
            hasher.update(value if kind is bytes else marshal.dumps(value, 2))
            return self._add(part, Digest(hasher.digest()), parent)
        if (known := self._memo.get(key := _identity(value))) is not None:
            return self._add(part, known[0], parent)
        self._memo[key] = _CYCLE, value
        is_code = kind is FunctionType or issubclass(kind, type)
        is_long = kind in (list, tuple, dict, set, frozenset) and len(value) > _MANY
        frame = _Frame(
            part,
            self._special(value) or parts_of(value, self.notes),
            value if _can_anchor(value) else parent.anchor,
            is_long or (parent.in_bulk and not is_code),
            hashlib.sha256(kind.__name__.encode()),
        )
        if issubclass(kind, (set, frozenset)):
            frame.parts, frame.unordered = self._of_set(value), []
        self._stack.append(frame)
        return None

    def _of_set(self, members: Any) -> HashInputs:
        kinds = set(map(type, members))
        if kinds in ({str}, {int}):
            yield from of_members(sorted(members), self.notes)
        else:
            # Classes first, or a member's hash would depend on which member led to its class.
            yield from (HashInput("", kind) for kind in sorted(kinds | {type(members)}, key=repr))
            yield from (HashInput("", each) for each in list(members))

    def _add(self, part: HashInput, digest: Digest, parent: _Frame) -> None:
        if part.slot is not None and not parent.in_bulk:
            digest = self._watched(part, digest, parent)
        if parent.unordered is None:
            parent.hasher.update(digest.hash)
        else:
            parent.unordered.append(digest.hash)
        if not part.excused:
            parent.opaque = parent.opaque or digest.opaque

    def _watched(self, part: HashInput, found: Digest, parent: _Frame) -> Digest:
        """The digest to use: an earlier one, if only the pipeline has changed the value since."""
        assert part.slot is not None
        holder, name = part.slot
        slot = id(holder), name
        digest = changes.undone(slot, found, self.since, self.changed_by)
        before = self._before.get(slot)
        if before is not None and before.digest.hash != digest.hash:
            anchor = holder if _can_anchor(holder) else parent.anchor
            path = self._path(part.label)
            self.differences.append(Difference(slot, before, found, anchor, part, path))
            digest = before.digest
        self.slots.setdefault(slot, SlotValue(digest, type(part.value), holder))
        return digest

    def _path(self, last: str = "") -> str:
        labels = [label for label in (*(each.part.label for each in self._stack), last) if label]
        return " > ".join(labels if len(labels) < 9 else [*labels[:4], "...", *labels[-4:]])


def _identity(value: Any) -> Hashable:
    """A bound method's id is no use, since each look-up makes a new one."""
    return (id(value.__func__), id(value.__self__)) if type(value) is MethodType else id(value)


def _can_anchor(value: Any) -> bool:
    return bool(type(value).__weakrefoffset__) and type(value) not in (MethodType, memoryview)


def _update(hasher: Any, data: Any) -> None:
    view = memoryview(data.encode(errors="surrogatepass") if isinstance(data, str) else data)
    hasher.update(view.nbytes.to_bytes(8))
    hasher.update(view)
