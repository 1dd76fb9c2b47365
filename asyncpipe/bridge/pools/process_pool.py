"""The worker processes of one stage or of many, kept for the life of a loader."""

import threading
import time
from contextlib import suppress
from functools import partial

from asyncpipe.bridge.pools.fork_server import ForkServer, StartError
from asyncpipe.bridge.pools.recovery import RecoveringPool, TaskRequest
from asyncpipe.bridge.pools.worker_process import NeverRanError, WorkerProcess
from asyncpipe.bridge.shipping.packing import RemoteJob
from asyncpipe.bridge.shipping.payload import Payload
from asyncpipe.bridge.transport.shared_memory import Leases
from asyncpipe.engine import machine
from asyncpipe.engine.concurrency.resources import Resources
from asyncpipe.engine.context import Context
from asyncpipe.engine.mapping.executors import ThreadExecutor
from asyncpipe.engine.mapping.steps import Job, Report, Task
from asyncpipe.errors import WorkerError

# One task running and one ready, so that a worker does not idle while the parent waits for the GIL.
TASKS_PER_WORKER = 2
LOOK_AHEAD_PER_WORKER = 4
_HELD_DOWNSTREAM = 12  # Results that later queues and the consumer may hold, over all workers.
_INPUTS_WITH_OWN_POOLS = 4
_START_TRIES = 2  # On top of one try for each worker, since one event may kill them all.


class ProcessPool(RecoveringPool):
    def __init__(self, size: int, server: ForkServer) -> None:
        self._size = size
        held = _HELD_DOWNSTREAM * (2 if Leases.in_host else 1)  # Its parent has queues too.
        self._max_leases = LOOK_AHEAD_PER_WORKER + -(-held // size)
        self._workers: list[WorkerProcess] = []
        self._server = server
        self._lock = threading.Lock()
        self._closed = False

    @property
    def missing(self) -> int:
        return self._size - sum(not worker.dead for worker in list(self._workers))

    def start_one(self, remote: RemoteJob) -> None:
        """Start a missing worker, so that it boots while the first samples are being fetched."""
        with suppress(WorkerError):  # The first task will get the same error, and report it.
            payload = remote.payload()
            with self._lock:
                if not self.missing:
                    return
                worker = self._add_worker(payload)
            worker.start(payload)

    def close(self) -> None:
        self._closed = True
        for worker in list(self._workers):
            worker.finish()

    def join(self, deadline: float) -> None:
        for worker in list(self._workers):
            worker.join(deadline)

    def _send(self, request: TaskRequest) -> Report:
        payload, failed_starts = request.remote.payload(), 0
        while True:
            worker = self._acquire(payload)
            try:
                return worker.call(payload, request)
            except NeverRanError:
                pass
            except StartError as error:
                failed_starts += 1
                if failed_starts == self._size + _START_TRIES:
                    raise WorkerError(f"Each worker process {error} as it started.") from None
            finally:
                self._release(worker)

    def _acquire(self, payload: Payload) -> WorkerProcess:
        with self._lock:
            if self._closed:  # Or a task that the close interrupted would start another worker.
                raise WorkerError("The loader is closed.")
            alive = [worker for worker in self._workers if not worker.dead]
            worker = min(alive, key=lambda worker: worker.load, default=None)
            if worker is None or (worker.load and len(alive) < self._size):
                worker = self._add_worker(payload)
            worker.load += 1
            return worker

    def _add_worker(self, payload: Payload) -> WorkerProcess:
        self._server.preload = ["torch"] * payload.needs_torch
        worker = WorkerProcess(self._server, self._max_leases)
        self._workers.append(worker)
        if self._closed:  # Checked last, since `close` takes no lock.
            worker.kill()
            raise WorkerError("The loader is closed.")
        return worker

    def _release(self, worker: WorkerProcess) -> None:
        with self._lock:
            worker.load -= 1
            finished = worker.dead and not worker.load and not worker.finishing
        if finished:
            worker.kill()
            worker.join(time.monotonic())
            self._workers.remove(worker)


class OrderedExecutor(ThreadExecutor):
    """Keeps the tasks of a single worker in order, for functions that remember earlier items.
    Each task is sent from its own thread, so each waits until the one before has been sent."""

    def __init__(
        self, ctx: Context, job: Job, pool: ProcessPool, remote: RemoteJob, owner: str
    ) -> None:
        self._send = partial(pool.run, remote)
        super().__init__(ctx, job, self._send, TASKS_PER_WORKER, LOOK_AHEAD_PER_WORKER, owner=owner)
        self._latest = threading.Event()
        self._latest.set()

    async def _report(self, task: Task) -> Report:
        turn, sent = self._latest, threading.Event()
        self._latest = sent

        def call() -> Report:
            turn.wait()
            return self._send(self._key, task, sent)

        try:
            return await self._threads.run(call)
        finally:
            sent.set()  # It may have failed, or been cancelled, before it was sent.


def pool_owner(resources: Resources, stage: str, source: int, size: int) -> str:
    """The name of a stage's pool: its own, or a shared one if it is in one of many inputs."""
    number = resources.inputs_with_workers.setdefault(source, len(resources.inputs_with_workers))
    if number < _INPUTS_WITH_OWN_POOLS:
        return stage
    return f"group {number % max(1, machine.default_workers() // size)} of {size}"


def pool_for(resources: Resources, stage: str, size: int) -> ProcessPool:
    server = resources.get(f"fork server of {stage}", ForkServer)
    return resources.get(f"workers of {stage}", lambda: ProcessPool(size, server))
