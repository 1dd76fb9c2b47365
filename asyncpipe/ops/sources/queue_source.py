"""The source of what a service puts on an `asyncio.Queue`."""

import asyncio
from collections import deque
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from asyncpipe.engine.context import Context
from asyncpipe.engine.drain import DrainedError, Interruptible
from asyncpipe.engine.items import Cursor, Items, T
from asyncpipe.engine.stage import Stage
from asyncpipe.engine.tracking import Claim, InFlightCount
from asyncpipe.engine.traits import Flow, Resume, Traits
from asyncpipe.errors import Error, UsageError

_SHUT_DOWN = getattr(asyncio, "QueueShutDown", DrainedError)  # From Python 3.13.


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


class QueueSource(Stage[T]):
    queue: "asyncio.Queue[Any]"
    ahead: int | None = None  # How many of the consumer's items may be prepared in advance.
    # Set for each pass: the items that it has taken, and `ahead` converted to samples.
    taken_items: TakenItems | None = None
    most_under_way: int | None = None

    traits = Traits(Flow.SOURCE, resume=Resume.NEVER)
    signature = "source(queue)"

    @property
    def remedy(self) -> str:
        more = ", or raise ahead=" if self.ahead else ""
        return f"whose queue runs empty: put items in faster{more}"

    def endless_stage(self, read_whole: bool) -> Stage[Any]:
        return self

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        if not ctx.on_callers_loop:
            raise Error("An asyncio.Queue belongs to your loop. Read this pipeline by `async for`.")
        taken_items, most, under_way = self.taken_items, self.most_under_way, InFlightCount()
        assert taken_items is not None
        counted_in = () if most is None else (under_way,)
        # A drain reads only what was queued when it began, so producers can't prolong it.
        backlog = None
        with Interruptible(ctx.drain, ctx.spawn) as waits:
            for number in count():
                if most is not None and under_way.count >= most:
                    await under_way.decreased.wait(lambda: under_way.count < most)
                if ctx.drain.asked:
                    waiting = len(taken_items.kept) + self.queue.qsize()
                    backlog = waiting if backlog is None else min(backlog - 1, waiting)
                if backlog == 0 or taken_items.closed:
                    return
                try:
                    value = await self._get(taken_items.kept, waits)
                except (_SHUT_DOWN, DrainedError):
                    return
                if (key := taken_items.add(value)) is None:
                    return
                origin = ("", "", self.input, number, *ctx.laps)
                on_done = partial(taken_items.delivered, key)
                yield value, number + 1, Claim(origin, (), counted_in, on_done)

    async def _get(self, kept: deque[Any], waits: Interruptible) -> Any:
        if kept:
            return kept.popleft()
        if self.queue.empty():
            try:
                return await waits.wait(self.queue.get)
            except DrainedError:
                if self.queue.empty():  # Otherwise an item was put just before the drain.
                    raise
        return self.queue.get_nowait()


def queues_in(last: Stage[Any]) -> list[QueueSource[Any]]:
    return [stage for stage in last.chain() if isinstance(stage, QueueSource)]


def refuse_nested(iterable: Any) -> None:
    """Items count as delivered once the outer pipeline has them, so they couldn't be returned."""
    last = getattr(iterable, "_stage", None)
    if isinstance(last, Stage) and queues_in(last):
        raise UsageError(
            "A pipeline that reads a queue can't run inside another, which would lose what it has "
            "read ahead. Add the stages to the queue's own pipeline, or join several with "
            "ap.concat() or ap.mix()."
        )
