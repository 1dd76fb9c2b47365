"""Runs many fetches, a few at a time."""

from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from itertools import chain, islice
from typing import Any, TypeVar

from asyncpipe.engine.concurrency.queue import Queue
from asyncpipe.engine.concurrency.signal import LoopSignal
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


async def for_each(
    ctx: Context, jobs: Iterable[T], run: Callable[[T], Awaitable[object]], at_once: int
) -> None:
    """Runs the jobs, so many at a time. The first error cancels the rest, and is raised."""
    left, running, ended = iter(jobs), 0, LoopSignal()
    errors: list[Exception] = []

    async def work(first: T) -> None:
        nonlocal running
        try:
            for job in chain([first], left):
                await run(job)
        except Exception as error:
            errors.append(error)
        running -= 1
        ended.notify()

    with ctx.background() as scope:
        for running, job in enumerate(islice(left, max(1, at_once)), 1):  # noqa: B007
            scope.spawn(work, job)
        await ended.wait(lambda: errors or not running)
    if errors:
        raise errors.pop(0)
