"""What a pass has taken from an `asyncio.Queue`, and how that goes back."""

import asyncio
from collections import deque
from contextlib import suppress
from itertools import count
from typing import Any


class Loans:
    """The items that one pass has taken and not yet delivered, oldest first.

    The queue counts each as unfinished until then, so none is counted again when it goes back.
    """

    def __init__(self, queue: "asyncio.Queue[Any]", kept: deque[Any]) -> None:
        self.queue = queue
        self.kept = kept  # The loader's: what comes before the queue's items, and found no room.
        self.called_in = False
        self._open: dict[int, tuple[Any, Any]] = {}
        self._numbers = count()

    def add(self, value: Any) -> int | None:
        """None if the pass has ended while it waited. Then the item has gone back."""
        if self.called_in:
            _put_first(self.queue, value)
            return None
        number = next(self._numbers)
        self._open[number] = value, value.copy() if type(value) is dict else value
        return number

    def settle(self, number: int) -> None:
        if self._open.pop(number, None) is not None:
            task_done(self.queue)

    def call_in(self) -> None:
        """Move all to `kept`. A dict whose fields a map has set goes back as it came."""
        self.called_in = True
        while self._open:
            _, (value, copy) = self._open.popitem()
            self.kept.appendleft(value if value is copy or _same_fields(value, copy) else copy)


def put_back(queue: "asyncio.Queue[Any]", kept: deque[Any], overfill: bool) -> None:
    """The newest go back, so that those left over, and then the queue's, are still in order."""
    while kept and (overfill or not queue.full()):
        _put_first(queue, kept.pop())


def task_done(queue: "asyncio.Queue[Any]") -> None:
    # The consumer may have called it too, or the loop of a `join()` may be closed.
    with suppress(ValueError, RuntimeError):
        queue.task_done()


def _same_fields(value: dict[Any, Any], copy: dict[Any, Any]) -> bool:
    return value.keys() == copy.keys() and all(value.get(key) is copy[key] for key in copy)


def _put_first(queue: Any, value: Any) -> None:
    """asyncio has no call for this. `_put` is how each kind of queue keeps its own order."""
    queue._put(value)
    if isinstance(getattr(queue, "_queue", None), deque):
        queue._queue.rotate()
    with suppress(RuntimeError):  # The getter's loop is closed.
        queue._wakeup_next(queue._getters)
