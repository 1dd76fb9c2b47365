"""The cursor of a map that hands on its results as they finish."""

from collections import OrderedDict
from contextlib import aclosing
from typing import Any

from asyncpipe.engine.items import Cursor, Items


class Unordered:
    """Numbers the inputs, and tracks which have been handed on.

    The cursor is the position before the oldest one that hasn't, that one's number, the number
    after the furthest that has, and the gaps between the two.
    """

    def __init__(self, cursor: Cursor) -> None:
        position, number, furthest, gaps = cursor or (None, 0, 0, ())
        self.position: Cursor = position
        self._next: int = number
        self._furthest: int = furthest
        self._gaps = dict.fromkeys(gaps)
        self._before: OrderedDict[int, Cursor] = OrderedDict()

    async def number(self, items: Items[Any]) -> Items[Any]:
        """The items still to do, each with its number in place of its cursor."""
        async with aclosing(items):
            async for value, cursor, origin in items:
                number, before = self._next, self.position
                self._next, self.position = number + 1, cursor
                if number >= self._furthest or number in self._gaps:
                    self._before[number] = before
                    yield value, number, origin

    def hand_on(self, number: int) -> Cursor:
        del self._before[number]
        if number < self._furthest:
            del self._gaps[number]
        else:
            self._gaps.update(dict.fromkeys(range(self._furthest, number)))
            self._furthest = number + 1
        oldest, before = next(iter(self._before.items()), (self._next, self.position))
        return before, oldest, self._furthest, tuple(self._gaps)
