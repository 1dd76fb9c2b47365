"""The items that a pass has taken from an `asyncio.Queue`, and how to return them."""

import asyncio
from collections import deque
from contextlib import suppress
from itertools import count
from typing import Any


class TakenItems:
    """The items that one pass has taken and not yet delivered, oldest first.

    `task_done` is called only on delivery, so the queue's count is right if an item is returned.
    """

    def __init__(self, queue: "asyncio.Queue[Any]", kept: deque[Any]) -> None:
        self.queue = queue
        self.kept = kept  # Returned items that did not fit in the queue. They are read first.
        self.closed = False
        self._undelivered: dict[int, tuple[Any, Any]] = {}
        self._numbers = count()

    def add(self, value: Any) -> int | None:
        """The item's number. If the pass has ended, returns it to the queue and gives None."""
        if self.closed:
            _put_first(self.queue, value)
            return None
        number = next(self._numbers)
        self._undelivered[number] = value, value.copy() if type(value) is dict else value
        return number

    def delivered(self, number: int) -> None:
        if self._undelivered.pop(number, None) is not None:
            task_done(self.queue)

    def return_all(self) -> None:
        """Moves all to `kept`. A dict whose fields a map has changed is restored from its copy."""
        self.closed = True
        while self._undelivered:
            _, (value, copy) = self._undelivered.popitem()
            self.kept.appendleft(value if value is copy or _same_fields(value, copy) else copy)


def put_back(queue: "asyncio.Queue[Any]", kept: deque[Any], overfill: bool) -> None:
    """Returns the newest first, so that those left in `kept` still precede the queue's."""
    while kept and (overfill or not queue.full()):
        _put_first(queue, kept.pop())


def task_done(queue: "asyncio.Queue[Any]") -> None:
    # The consumer may have called it too, or the loop of a `join()` may be closed.
    with suppress(ValueError, RuntimeError):
        queue.task_done()


def _same_fields(value: dict[Any, Any], copy: dict[Any, Any]) -> bool:
    return value.keys() == copy.keys() and all(value.get(key) is copy[key] for key in copy)


def _put_first(queue: Any, value: Any) -> None:
    """Puts it at the front, for which asyncio has no call. `_put` suits priority queues too."""
    queue._put(value)
    if isinstance(getattr(queue, "_queue", None), deque):
        queue._queue.rotate()
    with suppress(RuntimeError):  # The getter's loop is closed.
        queue._wakeup_next(queue._getters)
