"""One stage's worker processes, kept for the life of a loader."""

import threading
import time
from contextlib import suppress
from itertools import count
from typing import Any

from asyncpipe.bridge.process import NeverRanError, WorkerProcess
from asyncpipe.bridge.recovery import Recovering, pickled
from asyncpipe.bridge.serialization import imports_torch
from asyncpipe.bridge.template import StartError, Template
from asyncpipe.engine.randomness import PassKey
from asyncpipe.engine.resources import Resources
from asyncpipe.engine.steps import Job, Report
from asyncpipe.errors import WorkerError

# One task running and one ready, so that a worker does not idle while the parent waits for the GIL.
TASKS_PER_WORKER = 2
LOOK_AHEAD_PER_WORKER = 4
_HELD_DOWNSTREAM = 12  # Results in later queues and in the consumer's hands.
_START_TRIES = 2  # Beyond one for each worker, all of which one event may have killed.


class Pool(Recovering):
    def __init__(self, size: int, template: Template) -> None:
        self._size = size
        self._max_leases = LOOK_AHEAD_PER_WORKER + -(-_HELD_DOWNSTREAM // size)
        self._pickled_job = b""
        self._renewed: Job | None = None
        self._workers: list[WorkerProcess] = []
        self._template = template
        self._lock = threading.Lock()
        self._closed = False

    @property
    def missing(self) -> int:
        return self._size - sum(not worker.dead for worker in list(self._workers))

    def start_one(self, job: Job) -> None:
        """Start a missing worker, so that it boots while the first samples are being fetched."""
        with suppress(WorkerError):  # The first task will meet it again.
            with self._lock:
                if not self.missing:
                    return
                worker = self._add_worker(job)
            worker.start()

    def renew(self, job: Job) -> None:
        """Have the workers load this job, as it is now, before their next tasks."""
        self._renewed = job

    def close(self) -> None:
        self._closed = True
        for worker in list(self._workers):
            worker.kill()

    def join(self, deadline: float) -> None:
        for worker in list(self._workers):
            worker.join(deadline)

    def _send(self, job: Job, key: PassKey, request: list[Any], on_trial: bool) -> Report:
        failed_starts = 0
        while True:
            worker, pickled_job = self._acquire(job)
            try:
                return worker.call(pickled_job, key, request, on_trial)
            except NeverRanError:
                pass
            except StartError as error:
                failed_starts += 1
                if failed_starts == self._size + _START_TRIES:
                    raise WorkerError(f"Each worker process {error} as it started.") from None
            finally:
                self._release(worker)

    def _acquire(self, job: Job) -> tuple[WorkerProcess, bytes]:
        with self._lock:
            self._pickle(job)
            alive = [worker for worker in self._workers if not worker.dead]
            worker = min(alive, key=lambda worker: worker.load, default=None)
            if worker is None or (worker.load and len(alive) < self._size):
                worker = self._add_worker(job)
            worker.load += 1
            return worker, self._pickled_job

    def _add_worker(self, job: Job) -> WorkerProcess:
        self._pickle(job)
        taken = {worker.slot for worker in self._workers if not worker.dead}
        slot = next(number for number in count() if number not in taken)
        worker = WorkerProcess(self._template, self._pickled_job, self._max_leases, slot)
        self._workers.append(worker)
        if self._closed:  # Checked last, since `close` takes no lock.
            worker.kill()
            raise WorkerError("The loader is closed.")
        return worker

    def _pickle(self, job: Job) -> None:
        renewed, self._renewed = self._renewed, None
        if renewed is not None or not self._pickled_job:
            self._pickled_job = b""  # Should this fail, the old one must not stand in.
            modules: set[str] = set()
            self._pickled_job = pickled(renewed or job, modules)
            self._template.preload = ["torch"] * imports_torch(modules)

    def _release(self, worker: WorkerProcess) -> None:
        with self._lock:
            worker.load -= 1
            finished = worker.dead and not worker.load
        if finished:
            worker.kill()
            worker.join(time.monotonic())
            self._workers.remove(worker)


def pool_for(resources: Resources, stage: str, size: int, name: str = "workers") -> Pool:
    """The loader's pool of that name for a stage. A stage's pools share their template."""
    template = resources.get(f"template of {stage}", Template)
    return resources.get(f"{name} of {stage}", lambda: Pool(size, template))
