"""How a reader hands its open files back, and takes them up again, when a stage above changes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.cursors import cursor_from_json
from asyncpipe.engine.items import Cursor
from asyncpipe.engine.journal import packed, unpacked
from asyncpipe.engine.replay import bounds
from asyncpipe.engine.used import Used, all_but
from asyncpipe.formats.records import BadRecord

# The events of the slot whose turn it is. With the last, it gives its file's last record.
OPENED, CLOSED, CLOSES = range(3)


def used_files(
    window: Cursor, turn: int, slots: Cursor, used: Used, events: Iterator[list[int]]
) -> Used:
    """Of a reader's inputs, if so many of the records after its cursor are used."""
    numbers: list[int | None] = [slot and slot[0] for slot in slots]
    given = {slot[0]: 0 for slot in slots if slot}  # The records of each open file.
    first, read = bounds(window)
    files = all_but(sorted(given), first, read)

    def open_file() -> int:
        nonlocal turn
        while (number := numbers[turn]) is None:
            turn = (turn + 1) % len(numbers)
        return number

    def close(number: int) -> None:
        numbers[turn] = None
        if files.within(number).count == given.pop(number):
            files.add(number)

    for how, happened in zip(used, events, strict=False):
        for event in happened:
            if event == OPENED:
                numbers[turn], given[read], read = read, 0, read + 1
            elif event == CLOSED:
                close(open_file())
        number = open_file()
        files.within(number).add(given[number], how)
        given[number] += 1
        if CLOSES in happened:
            close(number)
        turn = (turn + 1) % len(numbers)
    for number, count, bookmark, *owed in filter(None, slots):
        earlier = Used.from_json(unpacked(owed[0])).moved(-owed[1]) if owed else Used()
        part = earlier.then(files.within(number))
        part.start = count, bookmark
        files.add(number, part)
    return files


@dataclass
class OwedRecords:
    """Those of an open file that were delivered before the change."""

    text: str  # A packed `Used`.
    passed: int

    def __post_init__(self) -> None:
        self.used = Used.from_json(unpacked(self.text))
        self.end = self.used.end

    def leaves_out(self, record: Any) -> bool:
        if type(record) is BadRecord:
            return False
        self.passed += 1
        return self.used.at(self.passed - 1) is True

    def giving(self, ctx: Context, sample: tuple[int, ...], slot: Any) -> Any:
        """The slot's part of the cursor, for a record that is not left out."""
        if isinstance(part := self.used.at(self.passed - 1), Used):
            ctx.partly_used[sample] = part
        return (*slot, self.text, self.passed) if slot and self.passed < self.end else slot


def opening(used: Used | None, slot: Any) -> tuple[tuple[int, Any], OwedRecords | None]:
    """Where a file is opened, and what it owes. A resume may have a `slot` for it."""
    if slot is not None:
        return slot[1:3], OwedRecords(*slot[3:]) if slot[3:] else None
    start = cursor_from_json(used.start) if used and used.start else (0, None)
    return start, OwedRecords(packed(used.to_json()), 0) if used and used.end else None
