"""One stage's worker processes, kept for the life of a loader."""

import threading
import time
from contextlib import suppress
from pickle import PickleBuffer
from typing import Any

from asyncpipe.bridge.process import NeverRanError, StartError, TaskLostError, WorkerProcess
from asyncpipe.bridge.serialization import dump_request
from asyncpipe.engine.items import Origin
from asyncpipe.engine.randomness import PassKey
from asyncpipe.engine.steps import Failure, Job, Report, Task
from asyncpipe.errors import WorkerError

# One task running and one ready, so that a worker does not idle while the parent waits for the GIL.
TASKS_PER_WORKER = 2
LOOK_AHEAD_PER_WORKER = 4
_HELD_DOWNSTREAM = 12  # Results in later queues and in the consumer's hands.
_START_TRIES = 2  # Beyond one for each worker, all of which one event may have killed.


class Pool:
    """`run` blocks, and may be called from many threads."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._max_leases = LOOK_AHEAD_PER_WORKER + -(-_HELD_DOWNSTREAM // size)
        self._pickled_job: list[Any] | None = None
        self._workers: list[WorkerProcess] = []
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

    def run(self, job: Job, key: PassKey, task: Task) -> Report:
        try:
            try:
                return self._call(job, key, task)
            except TaskLostError:
                return self._rerun(job, key, task)
        except WorkerError as error:
            error.stage = error.stage or job.steps[0].name
            raise

    def close(self) -> None:
        self._closed = True
        for worker in list(self._workers):
            worker.kill()

    def join(self, deadline: float) -> None:
        for worker in list(self._workers):
            worker.join(deadline)

    def _rerun(self, job: Job, key: PassKey, task: Task) -> Report:
        """Sample by sample, so that only one that is lost a second time takes the blame."""
        total = job.report([])
        for value, origin in task:
            report = self._find_culprit(job, key, value, origin) if job.batched else None
            if report is None:
                try:
                    report = self._call(job, key, [(value, origin)], on_trial=True)
                except TaskLostError as lost:
                    report = _blame(job, lost, value, origin)
            total.outcomes += report.outcomes
            for position in range(len(job.steps)):
                total.items[position] += report.items[position]
                total.busy_s[position] += report.busy_s[position]
        return total

    def _find_culprit(
        self, job: Job, key: PassKey, batch: list[Any], origins: Origin
    ) -> Report | None:
        for value, origin in zip(batch, origins, strict=True):
            try:
                self._call(job, key, [([value], (origin,))], on_trial=True)
            except TaskLostError as lost:
                return _blame(job, lost, value, origin)
        return None

    def _call(self, job: Job, key: PassKey, task: Task, on_trial: bool = False) -> Report:
        try:
            request = dump_request(task)
        except Exception as error:
            raise TaskLostError(f"The item can't be pickled for a worker: {error}.") from error
        failed_starts = 0
        while True:
            worker = self._acquire(job)
            try:
                return worker.call(key, request, on_trial)
            except NeverRanError:
                pass
            except StartError as error:
                failed_starts += 1
                if failed_starts == self._size + _START_TRIES:
                    raise WorkerError(f"Each worker process {error} as it started.") from None
            finally:
                self._release(worker)

    def _acquire(self, job: Job) -> WorkerProcess:
        with self._lock:
            alive = [worker for worker in self._workers if not worker.dead]
            worker = min(alive, key=lambda worker: worker.load, default=None)
            if worker is None or (worker.load and len(alive) < self._size):
                worker = self._add_worker(job)
            worker.load += 1
            return worker

    def _add_worker(self, job: Job) -> WorkerProcess:
        if self._pickled_job is None:
            self._pickled_job = _pickle(job)
        worker = WorkerProcess(self._pickled_job, self._max_leases)
        self._workers.append(worker)
        if self._closed:  # Checked last, since `close` takes no lock.
            worker.kill()
            raise WorkerError("The loader is closed.")
        return worker

    def _release(self, worker: WorkerProcess) -> None:
        with self._lock:
            worker.load -= 1
            finished = worker.dead and not worker.load
        if finished:
            worker.kill()
            worker.join(time.monotonic())
            self._workers.remove(worker)


def _blame(job: Job, lost: TaskLostError, value: Any, origin: Origin) -> Report:
    error = WorkerError(f"{lost}\nIt happened again when this was run by itself.")
    error.__cause__ = lost.__cause__
    step = next((step for step in job.steps if step.number == lost.stage), job.steps[0])
    return job.report([Failure(step.name, error, value, origin)])


def _pickle(job: Job) -> list[Any]:
    try:
        # A copy, so that a replacement worker gets what the others got.
        return [b"".join(PickleBuffer(part).raw() for part in dump_request(job))]
    except Exception as cause:
        step = next((step for step in job.steps if not _can_pickle(step)), job.steps[0])
        way_out = 'use executor="thread"'
        if job.batched and step is job.steps[-1]:
            way_out = "put prefetch() before collate(), which keeps it in this process"
        error = WorkerError(
            f"The function can't be pickled for a worker process: {cause}. "
            f"Create that object inside the function, or {way_out}."
        )
        error.stage = step.name
        raise error from cause


def _can_pickle(value: Any) -> bool:
    try:
        dump_request(value)
    except Exception:
        return False
    return True
