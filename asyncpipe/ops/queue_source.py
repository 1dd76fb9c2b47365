"""The source of what a service puts on an `asyncio.Queue`."""

import asyncio
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeVar

from asyncpipe.engine.context import Context
from asyncpipe.engine.drain import DrainedError, Interruptible
from asyncpipe.engine.items import Cursor, Items
from asyncpipe.engine.stage import Stage
from asyncpipe.errors import Error

T = TypeVar("T")

_SHUT_DOWN = getattr(asyncio, "QueueShutDown", DrainedError)  # From Python 3.13.


@dataclass(frozen=True, eq=False)
class QueueSource(Stage[T]):
    queue: "asyncio.Queue[Any]"

    @property
    def signature(self) -> str:
        return "source(queue)"

    @property
    def remedy(self) -> str:
        return "whose queue runs empty: put items in faster"

    @property
    def endless(self) -> bool:
        return True

    async def run(self, ctx: Context, cursor: Cursor) -> Items[T]:
        if not ctx.guest:
            raise Error("An asyncio.Queue belongs to your loop. Read this pipeline by `async for`.")
        # What was in the queue when the drain began, so that producers can't prolong it.
        backlog = None
        with Interruptible(ctx) as waits:
            for number in count():
                if ctx.drain.asked:
                    backlog = self.queue.qsize() if backlog is None else backlog - 1
                try:
                    if backlog == 0 or (backlog and self.queue.empty()):
                        return
                    value = await self._get(waits)
                except (_SHUT_DOWN, DrainedError):
                    return
                self.queue.task_done()
                ctx.stats[self.name].items += 1
                yield value, number + 1, ("", "", self.input, number, *ctx.laps)
                if ctx.pacer.due():
                    await ctx.pacer.pause()

    async def _get(self, waits: Interruptible) -> Any:
        try:
            return (
                await waits.wait(self.queue.get) if self.queue.empty() else self.queue.get_nowait()
            )
        except DrainedError:
            if self.queue.empty():
                raise
            return self.queue.get_nowait()  # It was put just before the drain was asked for.
