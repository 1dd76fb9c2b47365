"""Runs work that many requests depend on, such as renewing credentials, outside any of them."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

T = TypeVar("T")

_MAX_SECONDS = 120.0


class DetachedTasks:
    """Runs a call in a task of its own, which outlives the request that began it.

    Otherwise a hedge or a timeout would cancel it, and the next request would start it again.
    """

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    async def run(self, call: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> T:
        async def limited() -> T:
            async with asyncio.timeout(_MAX_SECONDS):
                return await call(*args, **kwargs)

        task = asyncio.create_task(limited())
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        await asyncio.wait([task])  # Cancelling this wait does not cancel the task.
        return task.result()

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # Marks it as retrieved, since its caller may have been cancelled.
