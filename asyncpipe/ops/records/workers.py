"""Worker processes for a build, since parsing every line of a corpus takes many cores."""

import asyncio
import os
from functools import partial
from typing import Any

from asyncpipe.bridge.pools.fork_server import ForkServer
from asyncpipe.bridge.pools.process_pool import TASKS_PER_WORKER, ProcessPool
from asyncpipe.bridge.shipping.packing import remote_job
from asyncpipe.engine import machine
from asyncpipe.engine.concurrency.resources import Resource
from asyncpipe.engine.concurrency.threads import Threads
from asyncpipe.engine.context import Context
from asyncpipe.engine.mapping.steps import Job, Step
from asyncpipe.formats.line_spans import TextFormat, scan_whole_records

WORTH_WORKERS_BYTES = 32 << 20

Guess = asyncio.Future[Any]


class ScanWorkers:
    """They start at the first piece, and end with the build."""

    def __init__(self, ctx: Context, stage: str, total_bytes: int) -> None:
        self._ctx = ctx
        self._stage = stage
        self._size = machine.default_workers()
        self.are_worthwhile = (
            total_bytes >= WORTH_WORKERS_BYTES and self._size > 1 and not ctx.debug
        )
        self._busy = 0
        self._started: list[Resource] = []

    @property
    def have_room(self) -> bool:
        return self._busy < 2 * TASKS_PER_WORKER * self._size

    def submit(self, format: TextFormat, offset: int, data: bytes) -> Guess:
        """Gives a `Report` of `scan_whole_records`. Pass it to `release` once it is used."""
        if not self._started:
            self._start()
        self._busy += 1
        task = [((format, offset, data), ("", "", 0, 0))]
        return asyncio.wrap_future(self._threads.submit(self._run, self._ctx.key, task))

    def release(self, guess: Guess) -> None:
        self._busy -= 1
        if not guess.cancel():
            guess.exception()  # Or asyncio would log it.

    def close(self) -> None:
        for each in self._started:
            each.close()

    def _start(self) -> None:
        # The loader holds them too, and so waits for their end when it is closed.
        get, name = self._ctx.resources.get, f"build {os.urandom(8).hex()}"
        server = get(f"fork server of {name}", ForkServer)
        pool = get(f"workers of {name}", lambda: ProcessPool(self._size, server))
        self._threads = get(f"threads of {name}", lambda: Threads(TASKS_PER_WORKER * self._size))
        self._started = [self._threads, pool, server]
        job = Job((Step(self._stage, 0, scan_whole_records, draws=False),))
        self._run = partial(pool.run, remote_job(self._ctx, f"index of {self._stage}", job))
