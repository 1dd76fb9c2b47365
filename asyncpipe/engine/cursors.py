"""A cursor's saved form, and the parts of one that are worked out only when it is saved."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from asyncpipe.engine.items import Cursor

# For each skip: the stage's number, and the sample's identity.
SkipLog: TypeAlias = list[tuple[int, ...]]


class CursorWithSkips(NamedTuple):
    """A cursor, with how many skips its stage had logged by then. See `skips.py`."""

    cursor: Cursor
    log: SkipLog
    length: int


class SkippedBetween(NamedTuple):
    """Part of a cursor: what was skipped between two others. Worked out only when it is saved."""

    first: Cursor
    last: Cursor


class PatchedTuple(NamedTuple):
    """Stands for a tuple that is too long to copy for each item, as a wide mix's cursor is.

    It is `base` with the first `length` of `changes` applied. Many cursors share that list of
    `(index, value)`, so it may only be appended to.
    """

    base: tuple[Cursor, ...]
    changes: list[tuple[int, Cursor]]
    length: int

    def whole(self) -> tuple[Cursor, ...]:
        parts = list(self.base)
        for index, value in self.changes[: self.length]:
            parts[index] = value
        return tuple(parts)


def cursor_to_json(cursor: Cursor) -> Any:
    if isinstance(cursor, CursorWithSkips):
        return cursor_to_json(cursor.cursor)
    if isinstance(cursor, PatchedTuple):
        return cursor_to_json(cursor.whole())
    if isinstance(cursor, SkippedBetween):
        return [list(sample) for sample in sorted(_skipped(cursor))]
    return [cursor_to_json(part) for part in cursor] if isinstance(cursor, tuple) else cursor


def cursor_from_json(data: Any) -> Cursor:
    return tuple(map(cursor_from_json, data)) if isinstance(data, (list, tuple)) else data


def settled(cursor: Cursor) -> Cursor:
    """As a saved state would give it back. A stage can't be opened with the lazy parts."""
    return cursor_from_json(cursor_to_json(cursor))


def _skipped(window: SkippedBetween) -> set[tuple[int, ...]]:
    """What each log has gained from the first cursor to the last."""
    starts: dict[int, int] = {}
    for mark in _marks(window.first):
        starts[id(mark.log)] = min(mark.length, starts.get(id(mark.log), mark.length))
    return {
        sample
        for mark in _marks(window.last)
        for sample in mark.log[starts.get(id(mark.log), 0) : mark.length]
    }


def _marks(cursor: Cursor) -> Iterator[CursorWithSkips]:
    if isinstance(cursor, CursorWithSkips):
        yield cursor
        yield from _marks(cursor.cursor)
    elif isinstance(cursor, tuple):
        for part in cursor.whole() if isinstance(cursor, PatchedTuple) else cursor:
            yield from _marks(part)
