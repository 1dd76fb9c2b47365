"""What a state notes of the stretch that a resume rereads, in case the pipeline changes.

A buffer's cursor says which of its inputs it holds, by their numbers. Those mean other samples once
a filter or a mix above it has changed. So each stage above a buffer keeps a journal of how it made
its latest outputs, and marks its cursors with their count. A state holds the excerpts between those
marks, by which checkpoint/rewinding.py traces the numbers back to above the change.
"""

import json
import os
import threading
import zlib
from base64 import b64decode, b64encode
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import accumulate, pairwise
from operator import itemgetter, sub
from typing import Any, NamedTuple, TypeAlias

from asyncpipe.engine.items import Cursor
from asyncpipe.engine.used import Used

Key: TypeAlias = tuple[int, ...]  # A stage's input and number, and then the laps that it is in.

# A state holds no longer stretch of one journal. It bounds a journal's memory too, where the
# consumer can't trim it because nothing is delivered, as during a long `skip`.
LONGEST_PASSAGE = 4_000_000


class Tracing(IntEnum):
    """What lies between a stage and the nearest one below it whose outputs may be traced back."""

    OFF = 0  # There is none.
    DIRECT = 1  # Nothing but maps, and that one has a checksum of its own.
    NESTED = 2
    FILTERED = 3  # A stage that drops items, and notes in the journal which it has kept.


def packed(data: Any) -> str:
    return b64encode(zlib.compress(json.dumps(data, separators=(",", ":")).encode(), 3)).decode()


def unpacked(text: str) -> Any:
    return json.loads(zlib.decompress(b64decode(text)))


class Passage(NamedTuple):
    """The entries of one journal, for the outputs from `start` up to `end`."""

    key: Key
    start: int
    end: int
    crc: int | None  # Of all outputs up to `end`, unless the stage below has a checksum of its own.
    notes: list[Any]  # One for each output, or none.
    kept: list[int] | None  # The outputs that passed the filters below. None if there are none.
    events: list[tuple[int, Any]]  # Each with the output that it came before.

    def to_json(self) -> list[Any]:
        gaps = self.kept and list(map(sub, self.kept, [self.start, *self.kept]))
        steps = pairwise([(self.start, None), *self.events])
        return [*self[:5], gaps, [(b - a, event) for (a, _), (b, event) in steps]]

    @classmethod
    def from_json(cls, data: list[Any]) -> "Passage":
        key, start, end, crc, notes, gaps, steps = data
        places = accumulate((step for step, _ in steps), initial=start)
        events = [
            (place + step, event) for place, (step, event) in zip(places, steps, strict=False)
        ]
        kept = gaps and list(accumulate(gaps, initial=start))[1:]
        return cls(tuple(key), start, end, crc, notes, kept, events)

    def continued_by(self, later: "Passage") -> "Passage | None":
        """Both as one, unless something lies between them or they are of other kinds."""
        kinds = [(each.key, bool(each.notes), each.kept is None) for each in (self, later)]
        if kinds[0] != kinds[1] or later.start > self.end:
            return None
        if later.end <= self.end:
            return self
        kept = self.kept and self.kept[: bisect_left(self.kept, later.start)]
        return later._replace(
            start=self.start,
            notes=self.notes[: later.start - self.start] + later.notes,
            kept=None if later.kept is None else (kept or []) + later.kept,
            events=[each for each in self.events if each[0] < later.start] + later.events,
        )


@dataclass(frozen=True)
class Excerpt:
    """Passages of several journals, as a state holds them."""

    text: str

    @classmethod
    def of(cls, entries: Iterable[Passage]) -> "Excerpt":
        joined = joined_passages(entries)
        return cls(packed([each.to_json() for each in joined]) if joined else "")

    @cached_property
    def entries(self) -> list[Passage]:
        return [Passage.from_json(each) for each in unpacked(self.text)] if self.text else []

    def __reduce__(self) -> tuple[Any, ...]:
        return Excerpt, (self.text,)


def joined_passages(entries: Iterable[Passage]) -> list[Passage]:
    joined: list[Passage] = []
    for each in sorted(entries, key=itemgetter(0, 1, 2)):
        if both := joined and joined[-1].continued_by(each):
            joined[-1] = both
        else:
            joined.append(each)
    return joined


class Arrears(NamedTuple):
    """What a stage's next outputs owe to the time before a change: some have been delivered."""

    used: Used
    check: tuple[int, int] | None  # The count and the checksum that its outputs must come to.
    skips: list[tuple[int, ...]]  # What the stages above it skipped on the way there.
    entries: list[Passage]  # For a further change, before it gets there.

    def packed(self) -> str:
        entries = [each.to_json() for each in joined_passages(self.entries)]
        return packed([self.used.to_json(), self.check, sorted(set(self.skips)), entries])

    @classmethod
    def unpacked(cls, text: str) -> "Arrears":
        used, check, skips, entries = unpacked(text)
        return cls(
            Used.from_json(used),
            check and tuple(check),
            list(map(tuple, skips)),
            list(map(Passage.from_json, entries)),
        )


class Journal:
    """Of one run of a stage. Its lists grow at the end, and the consumer trims their start."""

    def __init__(self, key: Key, start: int, filtered: bool, token: bytes = b"") -> None:
        self.key = key
        self.token = token or os.urandom(8)  # The same in a host and in its caller.
        self.start = start  # The first output that it still has entries for.
        self.count = start  # Of the outputs so far.
        self.notes: list[Any] = []
        self._first_note = start
        self.kept: list[int] | None = [] if filtered else None
        self.events: list[tuple[int, Any, Cursor]] = []
        self._trimming = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_trimming": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _trimming=threading.Lock())

    def note(self, entry: Any) -> None:
        """JSON data that says how the stage made the output that it is about to yield."""
        self.notes.append(entry)

    def event(self, entry: Any, last: Cursor = None) -> None:
        """As `note`, for what seldom happens. `last` is the cursor at which an input has ended,
        since later cursors will not lead to that input's journals."""
        self.events.append((self.count, entry, last))

    def events_in(self, start: int, end: int) -> list[tuple[int, Any, Cursor]]:
        return [event for event in self.events[:] if start <= event[0] < end]

    def entries(self, start: int, end: int, crc: int | None) -> Passage:
        with self._trimming:
            start, kept = max(start, self.start), self.kept
            notes = self.notes[start - self._first_note : end - self._first_note]
            kept = None if kept is None else kept[bisect_left(kept, start) : bisect_left(kept, end)]
            events = [event[:2] for event in self.events_in(start, end)]
        return Passage(self.key, start, end, crc, notes, kept, events)

    def trim(self, start: int) -> None:
        with self._trimming:
            start = max(start, self.start)
            del self.notes[: max(0, start - self._first_note)]
            self._first_note = max(start, self._first_note)
            del self.events[: bisect_left(self.events, start, key=itemgetter(0))]
            if self.kept:
                del self.kept[: bisect_left(self.kept, start)]
            self.start = start

    def keep_within_limit(self) -> None:
        self.trim(self.count - LONGEST_PASSAGE * 9 // 8)  # The consumer is somewhat behind.

    @property
    def beginning(self) -> tuple[Key, int, bool]:
        """In a host: the arguments for the caller's copy."""
        return self.key, self.start, self.kept is not None

    def hand_over(self) -> tuple[Any, ...]:
        """In a host: its new entries, which only the caller's copy has to keep."""
        new = []
        with self._trimming:
            for entries in (self.notes, self.kept or [], self.events):
                new.append(entries[:])
                del entries[: len(new[-1])]  # The stage may have added more meanwhile.
            self._first_note += len(new[0])
            return self.start, *new

    def take_over(self, start: int, notes: list[Any], kept: list[int], events: list[Any]) -> None:
        self.trim(start)
        self.notes += notes
        self.events += events
        if self.kept is not None:
            self.kept += kept


class MarkedCursor(NamedTuple):
    """A stage's cursor, with the count and the checksum of its outputs."""

    cursor: Cursor
    key: Key
    given: int = 0
    crc: int | None = None
    arrears: str | None = None  # Packed.
    journal: Journal | None = None  # None once it has been saved.
