"""Rewinds a stream whose items the ranks take in turn: that above a `shard()` that is not indexed.

Each rank has got to another place in it, so all their shares are rewound twice. The first time,
each says what it has used. The second time, all are given the same place to start from.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from asyncpipe.engine.items import Cursor
from asyncpipe.engine.journal import LONGEST_PASSAGE
from asyncpipe.engine.rewind import NOT_NOTED, CannotRewindError
from asyncpipe.engine.used import Used


class Taken(NamedTuple):
    """By one rank."""

    turn: int  # Its place in each round.
    rounds: int  # Those in which it has taken an item before `cursor`.
    cursor: Cursor
    used: Used  # Of its own items after that.
    known: Any  # What its state says of the stages above.


@dataclass
class Turns:
    world_size: int
    has_all: bool = False  # Whether every share has been through once.
    _taken: defaultdict[Hashable, list[Taken]] = field(default_factory=lambda: defaultdict(list))
    _starts: dict[Hashable, Cursor] = field(default_factory=dict)

    def start(
        self, name: str, key: Hashable, own: Taken, rewound: Callable[[Cursor, Used, Any], Cursor]
    ) -> Cursor:
        if not self.has_all:
            self._taken[key].append(own)
            return None
        if key not in self._starts:
            taken = self._taken[key]
            if len(taken) < self.world_size:
                raise CannotRewindError(f"the ranks are in different laps or inputs at '{name}'")
            self._starts[key] = rewound(*self._joined(name, taken), [each.known for each in taken])
        return self._starts[key]

    def _joined(self, name: str, taken: list[Taken]) -> tuple[Cursor, Used]:
        """The furthest cursor before which all is used, and what is used after it."""
        ranks = self.world_size
        places = [max(0, (each.rounds - 1) * ranks + each.turn + 1) for each in taken]
        if max(places) - (first := min(places)) > LONGEST_PASSAGE:
            raise CannotRewindError(NOT_NOTED.format(name))
        used = Used((0, first))
        for each in taken:
            for number in range(first // ranks, each.rounds):
                used.add(number * ranks + each.turn)
            for number, how in enumerate(each.used, each.rounds):
                used.add(number * ranks + each.turn, how)
        gapless = used.spans[0][1] if used.at(0) is True else 0
        place = max(place for place in places if place <= gapless)
        return taken[places.index(place)].cursor, used.moved(-place)
