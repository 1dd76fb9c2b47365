"""Reads an object from blocking code, outside any pass, on connections of its own."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn, TypeVar

import anyio

from asyncpipe.engine.concurrency.resources import Connections, Resources
from asyncpipe.engine.concurrency.tasks import Pacer, Tasks
from asyncpipe.engine.context import Context, Memo, Settings, current_pass
from asyncpipe.engine.dealing import ALONE
from asyncpipe.engine.drain import Drain
from asyncpipe.engine.stats import StageCounters
from asyncpipe.storage.client import Stream
from asyncpipe.storage.file import File

T = TypeVar("T")

_MEMORY = 256 << 20


def with_stream(file: File, use: Callable[[Stream], Awaitable[T]]) -> T:
    """What `use` gives. It runs on another thread, since this one may be an event loop's."""
    running = current_pass.get(None)
    memo = Memo(commits={} if running is None else dict(running.memo.commits))
    with ThreadPoolExecutor(1, "asyncpipe") as thread:
        outcome = thread.submit(lambda: asyncio.run(_outcome(file, use, memo))).result()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


async def _outcome(file: File, use: Callable[[Stream], Awaitable[T]], memo: Memo) -> T | Exception:
    resources, connections = Resources(), Connections()
    settings = Settings(
        *(0, 0, 3, _MEMORY, None, False, resources, memo, Drain(), False, ALONE),
        starved=lambda: True,
        run_nested=_no_pipelines,
    )
    outcome: T | Exception
    async with anyio.create_task_group() as group:
        tasks = Tasks(group)
        try:
            ctx = Context(settings, tasks, connections, Pacer(False))
            outcome = await use(Stream(ctx, StageCounters(), file))
        except Exception as error:  # The task group would wrap it.
            outcome = error
        finally:
            await tasks.aclose()
    await connections.aclose()
    resources.close()
    resources.join()
    return outcome


def _no_pipelines(*_: Any) -> NoReturn:
    raise AssertionError("Storage runs no pipeline.")
