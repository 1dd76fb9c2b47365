"""How the inputs of a wide `mix`, which are all open at once, share memory and descriptors."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field

from asyncpipe.engine import machine

FEW = 32  # So many inputs, or open files, may each behave as if it were alone.
_MAX_AT_ONCE = 512
_MAX_KEPT = 256  # Half of a client's connections.
_REREADS_AT_ONCE = 4
_TURNS_TO_SETTLE = 4
_MIN_PIECE, _MAX_PIECE = 4 << 10, 4 << 20


def keepable_files() -> int:
    """How many files and connections may stay open while nobody reads them."""
    return min(machine.open_files() // 4, _MAX_KEPT)


class MixBudget:
    """What all the inputs of the outermost mix have in common."""

    def __init__(self, name: str, memory: int, tight: bool) -> None:
        self.name = name
        self.memory = memory
        self.tight = tight  # Whether files are read a piece at a time, and closed in between.
        at_once = max(1, min(machine.open_files() // 6, _MAX_AT_ONCE))
        self.calls = asyncio.Semaphore(at_once)  # Of async functions, which may each open a socket.
        self.reads = asyncio.Semaphore(at_once)
        self.rereads = asyncio.Semaphore(_REREADS_AT_ONCE)
        self.spare_files = keepable_files() // 2  # For those that can't be read in pieces.
        self.spare_bytes = memory // 4  # For those that need more than their part.
        self.record_bytes = 0  # Of the latest record that filled a reader's queue.


@dataclass
class MixState:
    """One mix's total weight, which falls as its inputs end, and its own seat if it is an input."""

    weight: float
    seat: InputBudget | None
    serving: int | None = None  # The input whose item the mix is waiting for.
    turns: dict[int, asyncio.Event] = field(default_factory=dict)  # Of those that wait for that.


@dataclass(frozen=True)
class InputBudget:
    """One input's part of its crowd, which follows its weight."""

    crowd: MixBudget
    table: MixState
    number: int
    weight: float

    @property
    def part(self) -> float:
        above = 1.0 if self.table.seat is None else self.table.seat.part
        return above * self.weight / max(self.weight, self.table.weight)

    @property
    def memory(self) -> int:
        return int(self.crowd.memory * self.part)

    async def turn(self) -> None:
        for _ in range(_TURNS_TO_SETTLE):  # The last item may still be on its way to the mix.
            await asyncio.sleep(0)
        if self.table.serving != self.number:
            await self.table.turns.setdefault(self.number, asyncio.Event()).wait()

    def scaled(self, count: int) -> int:
        """This input's look-ahead, where one that was alone would have `count`."""
        return min(count, max(1, int(count * self.part * FEW)))


class ReaderMemory:
    """The memory that a reader holds for one file of a tight crowd, beside its queue of records."""

    def __init__(self, seat: InputBudget, files: int) -> None:
        """The input has so many `files` open at once."""
        self.crowd = seat.crowd
        self.sizes: dict[str, int] = {}  # By what they are for.
        self.head_bytes = 0  # What the reader looks at before its first record.
        self.fruitful = True  # Whether the latest piece has given a record.
        self.reopens = True  # Whether the file could be opened again.
        self._seat = seat
        self._files = files
        self._borrowed = 0

    @property
    def memory(self) -> int:
        return self._seat.memory // self._files

    @property
    def piece_bytes(self) -> int:
        """A power of two, so that a disk cache meets the same ranges again."""
        fair = self.memory // 4 if self.fruitful else _MAX_PIECE
        return 1 << min(max(fair, _MIN_PIECE), _MAX_PIECE).bit_length() - 1

    def may_stay(self) -> bool:
        """Whether there is room to hold all this while the file waits for its turn."""
        extra = max(0, sum(self.sizes.values()) - self.piece_bytes) - self._borrowed
        if extra > self.crowd.spare_bytes:
            return False
        self._borrowed += extra
        self.crowd.spare_bytes -= extra
        return True

    def release(self) -> None:
        self.crowd.spare_bytes += self._borrowed
        self._borrowed = 0
        self.sizes.clear()
        self.fruitful = True
