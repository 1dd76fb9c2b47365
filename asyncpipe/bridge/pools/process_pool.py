"""The worker processes of one stage or of many, kept for the life of a loader."""

import threading
import time
from contextlib import suppress
from typing import Any

from asyncpipe.bridge.pools.recovery import Recovering
from asyncpipe.bridge.pools.worker_process import NeverRanError, Sent, WorkerProcess
from asyncpipe.bridge.shipping.packing import Packed, Parcel
from asyncpipe.bridge.template import StartError, Template
from asyncpipe.engine import machine
from asyncpipe.engine.concurrency.resources import Resources
from asyncpipe.engine.mapping.steps import Report
from asyncpipe.engine.randomness import PassKey
from asyncpipe.errors import WorkerError

# One task running and one ready, so that a worker does not idle while the parent waits for the GIL.
TASKS_PER_WORKER = 2
LOOK_AHEAD_PER_WORKER = 4
_HELD_DOWNSTREAM = 12  # Results in later queues and in the consumer's hands.
_INPUTS_WITH_OWN_POOLS = 4
_START_TRIES = 2  # Beyond one for each worker, all of which one event may have killed.


class Pool(Recovering):
    def __init__(self, size: int, template: Template) -> None:
        self._size = size
        self._max_leases = LOOK_AHEAD_PER_WORKER + -(-_HELD_DOWNSTREAM // size)
        self._workers: list[WorkerProcess] = []
        self._template = template
        self._lock = threading.Lock()
        self._closed = False

    @property
    def missing(self) -> int:
        return self._size - sum(not worker.dead for worker in list(self._workers))

    def start_one(self, parcel: Parcel) -> None:
        """Start a missing worker, so that it boots while the first samples are being fetched."""
        with suppress(WorkerError):  # The first task will meet it again.
            packed = parcel.packed()
            with self._lock:
                if not self.missing:
                    return
                worker = self._add_worker(packed)
            worker.start(packed)

    def close(self) -> None:
        self._closed = True
        for worker in list(self._workers):
            worker.finish()

    def join(self, deadline: float) -> None:
        for worker in list(self._workers):
            worker.join(deadline)

    def _send(
        self, parcel: Parcel, key: PassKey, request: list[Any], on_trial: bool, sent: Sent
    ) -> Report:
        packed, failed_starts = parcel.packed(), 0
        while True:
            worker = self._acquire(packed)
            try:
                return worker.call(packed, key, request, on_trial, sent)
            except NeverRanError:
                pass
            except StartError as error:
                failed_starts += 1
                if failed_starts == self._size + _START_TRIES:
                    raise WorkerError(f"Each worker process {error} as it started.") from None
            finally:
                self._release(worker)

    def _acquire(self, packed: Packed) -> WorkerProcess:
        with self._lock:
            if self._closed:  # A task that one worker has dropped must not go to the next.
                raise WorkerError("The loader is closed.")
            alive = [worker for worker in self._workers if not worker.dead]
            worker = min(alive, key=lambda worker: worker.load, default=None)
            if worker is None or (worker.load and len(alive) < self._size):
                worker = self._add_worker(packed)
            worker.load += 1
            return worker

    def _add_worker(self, packed: Packed) -> WorkerProcess:
        self._template.preload = ["torch"] * packed.needs_torch
        worker = WorkerProcess(self._template, self._max_leases)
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


def pool_owner(resources: Resources, stage: str, source: int, size: int) -> str:
    """The stage itself, unless it is in one of very many inputs, which share their workers."""
    number = resources.inputs_with_workers.setdefault(source, len(resources.inputs_with_workers))
    if number < _INPUTS_WITH_OWN_POOLS:
        return stage
    return f"group {number % max(1, machine.default_workers() // size)} of {size}"


def pool_for(resources: Resources, stage: str, size: int, name: str = "workers") -> Pool:
    """The loader's pool of that name for a stage. A stage's pools share their template."""
    template = resources.get(f"template of {stage}", Template)
    return resources.get(f"{name} of {stage}", lambda: Pool(size, template))
