"""What a stage is given to empty its buffers back into its input, when the pipeline changes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import Any, Protocol

from asyncpipe.engine.items import Cursor
from asyncpipe.engine.used import Used

NOT_NOTED = (
    "the state does not say which samples have passed '{}'. Ranks that read the same data were "
    "saved more than 30 steps apart, or the buffers span over 4 million samples, or the state is "
    "from an earlier release. In that case resume without the change, take a few steps, and save "
    "again. If that release had changed the world size, do so on yet another"
)


class CannotRewindError(Exception):
    """Its text says why, and ends "The change can't be made exactly: ..."."""


class Lap(Protocol):
    """What an order depends on. A `Context` has these too."""

    @property
    def seed(self) -> int: ...
    @property
    def epoch(self) -> int: ...
    @property
    def key(self) -> tuple[int, ...]: ...
    @property
    def lap_numbers(self) -> tuple[int, ...]: ...
    @property
    def in_format_2_epoch(self) -> bool: ...


class Rewind(Lap, Protocol):
    """For one call of `Stage.rewind`. checkpoint/rewinding.py has the real one."""

    @property
    def saved_signature(self) -> str: ...

    @property
    def parts_are_samples(self) -> bool:
        """Whether the parts of an output that is used in part are the samples of that batch."""

    def notes(self) -> Iterator[Any]:
        """What the stage noted in its journal for each output after the cursor."""

    def events(self) -> Iterator[list[Any]]:
        """The events in its journal before each output after the cursor."""

    def input(self, cursor: Cursor, used: Used, number: int = 0, lap: int | None = None) -> Cursor:
        """Where that input goes on from, so as to give all after `cursor` but what is `used`."""

    def window(self, saved: Cursor, used: Used) -> Cursor:
        """An empty window, from which the input gives all from the start of the `saved` one but
        what is `used`. That counts from the input's start, as windows do."""

    def in_turns(self, turn: int, rounds: int, cursor: Cursor, used: Used) -> Cursor:
        """`input`, where all ranks take turns at one input and must start again at one place.

        Rank `turn` is the first, and this one has taken `rounds` items up to `cursor`.
        """

    def set_aside(self, cursor: Cursor, used: Used, slot: int) -> Cursor:
        """For an input that has been removed. `input` takes the result, if it ever comes back."""


def by_input(used: Used, inputs: Iterable[int]) -> defaultdict[int, Used]:
    """For a stage that hands on the items of several inputs, given the input of each output."""
    shares, counts = defaultdict[int, Used](Used), Counter[int]()
    for how, number in zip(used, inputs, strict=False):
        shares[number].add(counts[number], how)
        counts[number] += 1
    return shares


def rewound_in_turn(
    back: Rewind, cursor: Cursor, used: Used, rewound: Callable[[Cursor, Used, int], Cursor]
) -> Cursor:
    """For inputs or laps that follow one another, with an event at the end of each.

    The cursor is the number of one and the cursor there, and then where some later ones start.
    """
    first, *starts = cursor or (0, None)
    shares = by_input(used, (first + ended for ended in accumulate(map(len, back.events()))))
    starts += [None] * (max(shares, default=first) + 1 - first - len(starts))
    return first, *(rewound(start, shares[n], n) for n, start in enumerate(starts, first))
