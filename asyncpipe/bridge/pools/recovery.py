"""What every pool of processes does about a task that was lost with its worker."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any

from asyncpipe.bridge.pools.worker_process import Sent, TaskLostError
from asyncpipe.bridge.shipping.packing import Parcel
from asyncpipe.bridge.template import describe_exit
from asyncpipe.bridge.transport.serialization import dump_request
from asyncpipe.bridge.transport.unpicklable import culprit
from asyncpipe.bridge.worker.deadline import EXIT_STATUS, WithDeadline
from asyncpipe.engine.concurrency import threads
from asyncpipe.engine.items import Origin
from asyncpipe.engine.mapping.steps import Failure, Job, Report, Task
from asyncpipe.engine.randomness import PassKey
from asyncpipe.errors import WorkerError


class Recovering(ABC):
    """`run` blocks, and may be called from many threads."""

    same_host = True

    @abstractmethod
    def _send(
        self, parcel: Parcel, key: PassKey, request: list[Any], on_trial: bool, sent: Sent
    ) -> Report:
        """Run one pickled task, or raise `TaskLostError`."""

    def run(self, parcel: Parcel, key: PassKey, task: Task, sent: Sent = None) -> Report:
        threads.only_waits()
        try:
            try:
                return self._call(parcel, key, task, sent=sent)
            except TaskLostError:
                return self._rerun(parcel, key, task)
        except WorkerError as error:
            error.stage = error.stage or parcel.job.steps[0].name
            raise

    def _rerun(self, parcel: Parcel, key: PassKey, task: Task) -> Report:
        """Sample by sample, so that only one that is lost a second time takes the blame."""
        job = parcel.job
        total = job.report([])
        for value, origin in task:
            report = self._find_culprit(parcel, key, value, origin) if job.batched else None
            if report is None:
                try:
                    report = self._call(parcel, key, [(value, origin)], on_trial=True)
                except TaskLostError as lost:
                    report = _blame(job, lost, value, origin)
            total.outcomes += report.outcomes
            for position in range(len(job.steps)):
                total.items[position] += report.items[position]
                total.busy_s[position] += report.busy_s[position]
        return total

    def _find_culprit(
        self, parcel: Parcel, key: PassKey, batch: list[Any], origins: Origin
    ) -> Report | None:
        for value, origin in zip(batch, origins, strict=True):
            try:
                self._call(parcel, key, [([value], (origin,))], on_trial=True)
            except TaskLostError as lost:
                return _blame(parcel.job, lost, value, origin)
        return None

    def _call(
        self, parcel: Parcel, key: PassKey, task: Task, on_trial: bool = False, sent: Sent = None
    ) -> Report:
        dump = partial(dump_request, same_host=self.same_host, items=True)
        try:
            request = dump(task)
        except Exception as error:
            found = culprit((("item", value) for value, _ in task), dump) or f"{error}."
            raise TaskLostError(f"The item can't be pickled for a worker: {found}") from error
        return self._send(parcel, key, request, on_trial, sent)


def _blame(job: Job, lost: TaskLostError, value: Any, origin: Origin) -> Report:
    step = next((step for step in job.steps if step.number == lost.stage), job.steps[0])
    reason = str(lost)
    if isinstance(step.fn, WithDeadline) and describe_exit(EXIT_STATUS) in reason:
        reason += f" It does so when native code outruns timeout={step.fn.seconds:g}."
    error = WorkerError(f"{reason}\nIt happened again when this was run by itself.")
    error.__cause__ = lost.__cause__
    return job.report([Failure(step.name, error, value, origin)])
