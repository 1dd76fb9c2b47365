"""Keeps the tasks of a single worker in order, for functions that remember earlier items."""

from functools import partial
from threading import Event

from asyncpipe.bridge.pools.process_pool import LOOK_AHEAD_PER_WORKER, TASKS_PER_WORKER, ProcessPool
from asyncpipe.bridge.shipping.packing import RemoteJob
from asyncpipe.engine.context import Context
from asyncpipe.engine.mapping.executors import ThreadExecutor
from asyncpipe.engine.mapping.steps import Job, Report, Task


class OrderedExecutor(ThreadExecutor):
    """Each task is sent from its own thread, so each waits until the one before has been sent."""

    def __init__(
        self, ctx: Context, job: Job, pool: ProcessPool, remote: RemoteJob, owner: str
    ) -> None:
        self._send = partial(pool.run, remote)
        super().__init__(ctx, job, self._send, TASKS_PER_WORKER, LOOK_AHEAD_PER_WORKER, owner=owner)
        self._latest = Event()
        self._latest.set()

    async def _report(self, task: Task) -> Report:
        turn, sent = self._latest, Event()
        self._latest = sent

        def call() -> Report:
            turn.wait()
            return self._send(self._key, task, sent)

        try:
            return await self._threads.run(call)
        finally:
            sent.set()  # It may have failed, or been cancelled, before it was sent.
