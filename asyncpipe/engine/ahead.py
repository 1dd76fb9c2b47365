"""Runs a list of fetches, a few ahead of the one whose result is in use."""

from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import Any, TypeVar

from asyncpipe.engine.concurrency.queue import Queue
from asyncpipe.engine.context import Context
from asyncpipe.engine.items import Items, T
from asyncpipe.engine.stats import StageCounters

R = TypeVar("R")


async def fetched_ahead(
    ctx: Context,
    jobs: Sequence[T],
    fetch: Callable[[T], Awaitable[R]],
    max_jobs: int,
    budget: tuple[Callable[[T], int], int] | None = None,
) -> AsyncGenerator[tuple[T, R], None]:
    """Each job with its result, in order.

    A `budget` is a function that gives a job's size, and a limit on the bytes fetched ahead. With
    one, no more jobs run ahead than have been used, so an open but unread file holds one result.
    """

    async def result_of(job: T) -> Items[R]:
        yield await fetch(job), None, ()

    running: deque[Queue[Any]] = deque()
    with ctx.background() as scope:
        for done, job in enumerate(jobs):
            while done + len(running) < len(jobs) and len(running) <= max_jobs:
                later = jobs[done + 1 : done + len(running) + 1]
                if budget and (len(later) > done or sum(map(budget[0], later)) > budget[1]):
                    break
                running.append(Queue(2, 1 << 62, StageCounters()))
                scope.spawn(running[-1].fill_and_end, result_of(jobs[done + len(running) - 1]))
            await running[0].wait()
            item = running.popleft().pop()
            assert item is not None
            yield job, item[0]
            del item
