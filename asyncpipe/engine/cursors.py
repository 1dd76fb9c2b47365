"""A cursor's saved form, and the parts of one that are worked out only when it is saved."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from asyncpipe.engine.items import Cursor
from asyncpipe.engine.journal import LONGEST_PASSAGE, Excerpt, Key, MarkedCursor, Passage

# For each skip: the stage's number, and the sample's identity.
SkipLog: TypeAlias = list[tuple[int, ...]]

_MARK, _EXCERPT = "<mark>", "<excerpt>"  # The first member of their saved forms.


class CursorWithSkips(NamedTuple):
    """A cursor, with how many skips its stage had logged by then. See `skips.py`."""

    cursor: Cursor
    log: SkipLog
    length: int


class AfterEnd(NamedTuple):
    """A cursor, with marks for the skips of inputs that have ended. No other leads to those."""

    cursor: Cursor
    marks: tuple[CursorWithSkips, ...]


class Between(NamedTuple):
    """Part of a cursor: what was skipped between two others, and then the `Excerpt` of any
    journals. Worked out only when it is saved."""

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
    if not isinstance(cursor, tuple):
        return [_EXCERPT, cursor.text] if type(cursor) is Excerpt else cursor
    if isinstance(cursor, (CursorWithSkips, AfterEnd)):
        return cursor_to_json(cursor.cursor)
    if isinstance(cursor, PatchedTuple):
        return cursor_to_json(cursor.whole())
    if isinstance(cursor, MarkedCursor):
        return [_MARK, *map(cursor_to_json, cursor[:5])]
    if isinstance(cursor, Between):
        excerpt = Excerpt.of(entries_between(*cursor))
        skips = [list(sample) for sample in sorted(_skipped(*cursor))]
        return [*skips, cursor_to_json(excerpt)] if excerpt.text else skips
    return [cursor_to_json(part) for part in cursor]


def cursor_from_json(data: Any) -> Cursor:
    if not isinstance(data, (list, tuple)):
        return data
    tag = data[0] if data and type(data[0]) is str else None
    if tag == _MARK:
        return MarkedCursor(*map(cursor_from_json, data[1:]))
    return Excerpt(data[1]) if tag == _EXCERPT else tuple(map(cursor_from_json, data))


def settled(cursor: Cursor) -> Cursor:
    """As a saved state would give it back. A stage can't be opened with the lazy parts."""
    return cursor_from_json(cursor_to_json(cursor))


def bare(cursor: Cursor) -> Cursor:
    """As its stage made it, without marks."""
    while type(cursor) in (MarkedCursor, CursorWithSkips, AfterEnd):
        cursor = cursor.cursor
    return cursor


def skips_in(between: Cursor) -> SkipLog:
    """Those of a `Between` that has been saved."""
    return [each for each in between if type(each) is not Excerpt]


def entries_between(first: Cursor, last: Cursor) -> list[Passage]:
    """What each journal has gained from the first cursor to the last."""
    gains = _gains(_reached(first), last)
    gains = ((mark, start) for mark, start in gains if mark.given - start <= LONGEST_PASSAGE)
    return [m.journal.entries(start, m.given, m.crc) for m, start in gains if m.journal is not None]


def excerpts_in(cursor: Cursor) -> list[Passage]:
    """All that a saved cursor holds."""
    return [e for part in _parts_of(cursor) if type(part) is Excerpt for e in part.entries]


def logs_marked_in(cursor: Cursor) -> set[int]:
    """By their `id`."""
    return {id(part.log) for part in _parts_of(cursor) if type(part) is CursorWithSkips}


def in_arrears(cursor: Cursor) -> set[Key]:
    """The stages that have some, each by its input and number."""
    return {p.key[:2] for p in _parts_of(cursor) if type(p) is MarkedCursor and p.arrears}


def trim_journals(cursor: Cursor) -> None:
    """Frees the entries that no state from this cursor on will hold."""
    for part in _parts_of(cursor, ahead=False):
        if type(part) is MarkedCursor and part.journal is not None:
            part.journal.trim(part.given)


def _parts_of(cursor: Cursor, ahead: bool = True) -> Iterator[Any]:
    """Its marks, excerpts and `Between`s. Unless `ahead`, none from within a `Between`, and so
    only the marks that a resume would start from."""
    left = [cursor]
    while left:
        if (kind := type(cursor := left.pop())) is MarkedCursor or kind is CursorWithSkips:
            yield cursor
            left.append(cursor.cursor)
        elif kind is Excerpt:
            yield cursor
        elif kind is Between:
            yield cursor
            left += cursor if ahead else ()
        elif isinstance(cursor, tuple):
            left += cursor.whole() if type(cursor) is PatchedTuple else cursor


def _skipped(first: Cursor, last: Cursor) -> set[tuple[int, ...]]:
    """What each log has gained from the first cursor to the last."""
    starts: dict[int, int] = {}
    for mark in _parts_of(first):
        if type(mark) is CursorWithSkips:
            starts[id(mark.log)] = min(mark.length, starts.get(id(mark.log), mark.length))
    return {
        sample
        for mark in _parts_of(last)
        if type(mark) is CursorWithSkips
        for sample in mark.log[starts.get(id(mark.log), 0) : mark.length]
    }


def _reached(cursor: Cursor) -> dict[Key, int]:
    """How far each journal had got. It is the same whether or not the cursor has been saved."""
    counts = []
    for part in _parts_of(cursor, ahead=False):
        if type(part) is MarkedCursor:
            counts.append((part.key, part.given))
        elif type(part) is Excerpt:
            counts += ((each.key, each.end) for each in part.entries)
        elif type(part) is Between:
            counts += (
                (mark.key, mark.given) for mark, _ in _gains(_reached(part.first), part.last)
            )
    return dict(sorted(counts))


def _gains(starts: dict[Key, int], last: Cursor) -> Iterator[tuple[MarkedCursor, int]]:
    """The furthest mark of each journal that has got beyond its start, and that start."""
    marks = (
        part for part in _parts_of(last) if type(part) is MarkedCursor and part.journal is not None
    )
    for key, mark in {m.key: m for m in sorted(marks, key=lambda mark: mark.given)}.items():
        if mark.journal is not None and (start := starts.get(key, 0)) < mark.given:
            yield mark, start
            for _, _, ended in mark.journal.events_in(start, mark.given):
                yield from () if ended is None else _gains(starts, ended)
