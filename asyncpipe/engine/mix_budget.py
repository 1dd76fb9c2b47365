"""How the inputs of a wide `mix` share memory and file descriptors.

All of a mix's inputs are open at once. With thousands of them, each must look ahead less than it
would alone, and may have to close its files between reads. docs/mixing.md has the user's view.
"""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field

from asyncpipe.engine import machine

UNSHARED_INPUTS = 32  # Up to so many inputs, or open files, each behave as if they were alone.
_MAX_AT_ONCE = 512
_MAX_IDLE_FILES = 256  # Half of an HTTP client's connections.
_REREADS_AT_ONCE = 4
_LOOP_STEPS_TO_DELIVER = 4
_MIN_PIECE, _MAX_PIECE = 4 << 10, 4 << 20


def max_idle_files() -> int:
    """How many files and connections may stay open while nobody reads them."""
    return min(machine.open_files() // 4, _MAX_IDLE_FILES)


class MixBudget:
    """The limits that all inputs share. A mix within a mix uses those of the outer one."""

    def __init__(self, name: str, memory: int, files: int, in_pieces: bool) -> None:
        self.name = name
        self.memory = memory
        self.reads_in_pieces = in_pieces  # Whether files are read in pieces, and closed in between.
        # True or false on every machine and with any `memory`, so it may affect the output.
        self.always_in_pieces = files > _MAX_IDLE_FILES
        at_once = max(1, min(machine.open_files() // 6, _MAX_AT_ONCE))
        self.calls = asyncio.Semaphore(at_once)  # Of async functions, which may each open a socket.
        self.reads = asyncio.Semaphore(at_once)
        self.rereads = asyncio.Semaphore(_REREADS_AT_ONCE)  # Of files that had to be closed.
        self.spare_files = max_idle_files() // 2  # For files that can't be read in pieces.
        self.spare_bytes = memory // 4  # For readers that need more than their input's part.
        self.record_bytes = 0  # The size of the latest record that filled a reader's queue.


@dataclass
class MixState:
    """What a running mix tells its inputs."""

    weight: float  # The total of the inputs that have not ended.
    outer: InputBudget | None  # The mix's own part, if it is an input of another.
    serving: int | None = None  # The input whose item the mix is waiting for.
    waiting: dict[int, asyncio.Event] = field(default_factory=dict)  # Inputs in `wait_for_turn`.


@dataclass(frozen=True)
class InputBudget:
    """One input's part of a `MixBudget`. It follows its weight, and grows as other inputs end."""

    mix_budget: MixBudget
    mix: MixState
    number: int
    weight: float

    @property
    def fraction(self) -> float:
        outer = 1.0 if self.mix.outer is None else self.mix.outer.fraction
        return outer * self.weight / max(self.weight, self.mix.weight)

    @property
    def memory(self) -> int:
        return int(self.mix_budget.memory * self.fraction)

    async def wait_for_turn(self) -> None:
        """Wait until the mix wants this input's next item."""
        for _ in range(_LOOP_STEPS_TO_DELIVER):  # The last item may still be on its way to the mix.
            await asyncio.sleep(0)
        if self.mix.serving != self.number:
            await self.mix.waiting.setdefault(self.number, asyncio.Event()).wait()

    def scaled(self, count: int) -> int:
        """This input's look-ahead, where one that was alone would have `count`."""
        return min(count, max(1, int(count * self.fraction * UNSHARED_INPUTS)))


class ReaderMemory:
    """What a reader holds for one file that is read in pieces, such as its decompressor."""

    def __init__(self, budget: InputBudget, files: int) -> None:
        """The input has so many `files` open at once."""
        self.mix_budget = budget.mix_budget
        self.sizes: dict[str, int] = {}  # In bytes, by what they are for.
        self.head_bytes = 0  # How much the reader must see before it gives its first record.
        self.gave_record = True  # Whether the latest piece gave one. If not, pieces grow.
        self.reopens = True  # Whether the file can be opened again. A named pipe can't.
        self._budget = budget
        self._files = files
        self._borrowed = 0  # From the mix's `spare_bytes`.

    @property
    def memory(self) -> int:
        return self._budget.memory // self._files

    @property
    def piece_bytes(self) -> int:
        """A power of two, so that a disk cache is asked for the same ranges in each epoch."""
        fair = self.memory // 4 if self.gave_record else _MAX_PIECE
        return 1 << min(max(fair, _MIN_PIECE), _MAX_PIECE).bit_length() - 1

    def may_stay(self) -> bool:
        """Reserve memory to keep the reader open while it waits. False if there is not enough."""
        extra = max(0, sum(self.sizes.values()) - self.piece_bytes) - self._borrowed
        if extra > self.mix_budget.spare_bytes:
            return False
        self._borrowed += extra
        self.mix_budget.spare_bytes -= extra
        return True

    def release(self) -> None:
        self.mix_budget.spare_bytes += self._borrowed
        self._borrowed = 0
        self.sizes.clear()
        self.gave_record = True
