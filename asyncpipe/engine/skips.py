"""Applies `on_error`, and remembers skips so that a replay can repeat them.

A fault may not recur when a buffer rereads its window after a resume. So a stage that has skipped
marks its cursors with how far its log had got, and the buffer saves the entries between the marks
at its window's two ends. Marks are not saved: `on_error` may change between a save and a resume.
"""

import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Cursor, Origin, identity
from asyncpipe.engine.stage import Stage
from asyncpipe.errors import Error, MissingPackageError, UsageError

OnError: TypeAlias = Literal["raise", "skip"] | Callable[[Error], object]
Log: TypeAlias = list[tuple[int, ...]]  # Each entry is a stage's number, then a sample's identity.

logger = logging.getLogger("asyncpipe")


class Marked(NamedTuple):
    cursor: Cursor
    log: Log
    length: int


class SkippedBetween(NamedTuple):
    """Part of a cursor: what was skipped between two others. Worked out only when it is saved."""

    first: Cursor
    last: Cursor


class Skipper:
    """The error policy of one stage, or of several that are fused, for one pass."""

    def __init__(self, ctx: Context, stages: Sequence[Stage[Any]], on_error: OnError) -> None:
        self._ctx = ctx
        self._numbers = {stage.name: stage.number for stage in stages}
        self._on_error = on_error
        self.log: Log = ctx.once(("skips", stages[-1].name), list)  # The same in every lap.
        self.in_a_row = 0

    async def skip_or_raise(self, error: Error, stage: str, origin: Origin) -> None:
        if self._on_error == "raise" or isinstance(error, (MissingPackageError, UsageError)):
            raise error
        self.in_a_row += 1
        if self._ctx.max_skips is not None and self.in_a_row >= self._ctx.max_skips:
            error.args = (
                f"{error.args[0]}\nThat makes {self.in_a_row} failures in a row, which looks like "
                "an outage and not like bad samples. To go on regardless, raise max_skips=.",
            )
            raise error
        if not callable(self._on_error):
            logger.warning("Skipped. %s", error)
        elif inspect.isawaitable(handled := self._on_error(error)):
            await handled
        self._record(stage, origin)

    def skips_again(self, origin: Origin) -> bool:
        """Whether the saved pass skipped this sample here. If so, it is counted again."""
        for stage, number in self._numbers.items():
            if (number, *identity(origin)) in self._ctx.skip_again:
                self._record(stage, origin)
                return True
        return False

    def mark(self, cursor: Cursor) -> Cursor:
        return Marked(cursor, self.log, len(self.log)) if self.log else cursor

    def _record(self, stage: str, origin: Origin) -> None:
        self._ctx.stats[stage].skipped += 1
        self.log.append((self._numbers[stage], *identity(origin)))


def cursor_to_json(cursor: Cursor) -> Any:
    if isinstance(cursor, Marked):
        return cursor_to_json(cursor.cursor)
    if isinstance(cursor, SkippedBetween):
        return [list(sample) for sample in sorted(_skipped(cursor))]
    return [cursor_to_json(part) for part in cursor] if isinstance(cursor, tuple) else cursor


def cursor_from_json(data: Any) -> Cursor:
    return tuple(map(cursor_from_json, data)) if isinstance(data, (list, tuple)) else data


def _skipped(window: SkippedBetween) -> set[tuple[int, ...]]:
    starts: dict[int, int] = {}
    for mark in _marks(window.first):
        starts[id(mark.log)] = min(mark.length, starts.get(id(mark.log), mark.length))
    return {
        sample
        for mark in _marks(window.last)
        for sample in mark.log[starts.get(id(mark.log), 0) : mark.length]
    }


def _marks(cursor: Cursor) -> Iterator[Marked]:
    if isinstance(cursor, Marked):
        yield cursor
        yield from _marks(cursor.cursor)
    elif isinstance(cursor, tuple):
        for part in cursor:
            yield from _marks(part)
