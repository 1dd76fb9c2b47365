"""The base of every pool: sends a task, and runs it again if it was lost with its worker."""

import pickle
import threading
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, cast

from asyncpipe.bridge.pools.fork_server import describe_exit
from asyncpipe.bridge.shipping.packing import RemoteJob
from asyncpipe.bridge.shipping.payload import LoadFailure
from asyncpipe.bridge.transport.serialization import dump_request
from asyncpipe.bridge.transport.unpicklable import culprit
from asyncpipe.bridge.worker.deadline import EXIT_STATUS, WithDeadline
from asyncpipe.engine.concurrency import threads
from asyncpipe.engine.concurrency.resources import Resource
from asyncpipe.engine.items import Origin, without_sequences
from asyncpipe.engine.mapping.steps import Failure, Job, Report, Task
from asyncpipe.engine.randomness import PassKey
from asyncpipe.errors import WorkerError


class TaskRequest(NamedTuple):
    remote: RemoteJob
    key: PassKey
    body: list[Any]  # The parts of the task's pickle.
    isolated: bool  # Whether it is a rerun of one item. The worker then announces each stage.
    sent: threading.Event | None  # To be set once the task is in a worker's queue.


class TaskLostError(Exception):
    """A task gave no result, and one of its samples may be the cause."""

    def __init__(self, reason: str, stage: int | None = None) -> None:
        super().__init__(reason)
        self.stage = stage  # For an isolated task, the number of the last stage that began.


class RecoveringPool(Resource):
    """`run` blocks, and may be called from many threads."""

    same_host = True

    @abstractmethod
    def _send(self, request: TaskRequest) -> Report:
        """Run one task, or raise `TaskLostError`."""

    def run(
        self, remote: RemoteJob, key: PassKey, task: Task, sent: threading.Event | None = None
    ) -> Report:
        threads.only_waits()
        try:
            try:
                return self._send(TaskRequest(remote, key, self._pickle(task), False, sent))
            except TaskLostError:
                return _merge(remote.job, [self._rerun(remote, key, *item) for item in task])
        except WorkerError as error:
            error.stage = error.stage or remote.job.steps[0].name
            raise

    def _rerun(self, remote: RemoteJob, key: PassKey, value: Any, origin: Origin) -> Report:
        """Run one item alone, so that only a sample that is lost a second time is blamed."""
        samples = zip(value, origin, strict=True) if remote.job.batched else ()
        # Each sample of a batch is first tried as a batch of one.
        trials = [(([sample], (its_origin,)), sample, its_origin) for sample, its_origin in samples]
        for item, suspect, its_origin in [*trials, ((value, origin), value, origin)]:
            try:
                report = self._send(TaskRequest(remote, key, self._pickle([item]), True, None))
            except TaskLostError as lost:
                return _blame(remote.job, lost, suspect, its_origin)
        return report

    def _pickle(self, task: Task) -> list[Any]:
        dump = partial(dump_request, same_host=self.same_host, items=True)
        try:
            return dump([(value, without_sequences(origin)) for value, origin in task])
        except Exception as error:
            found = culprit((("item", value) for value, _ in task), dump) or f"{error}."
            raise TaskLostError(f"The item can't be pickled for a worker: {found}") from error


def read_reply(
    problem: str | None, body: bytes, shared: Sequence[Any] = (), stage: int | None = None
) -> Report:
    """The report that a worker sent, or else the error for the `problem` that it sent."""
    if isinstance(problem, LoadFailure):
        raise WorkerError(str(problem))
    if problem is not None:
        raise TaskLostError(problem, stage)
    try:
        return cast(Report, pickle.loads(body, buffers=shared))
    except Exception as error:
        raise TaskLostError(f"The result can't be unpickled: {error!r}", stage) from error


def _merge(job: Job, reports: list[Report]) -> Report:
    total = job.report([outcome for report in reports for outcome in report.outcomes])
    for position in range(len(job.steps)):
        total.items[position] = sum(report.items[position] for report in reports)
        total.busy_s[position] = sum(report.busy_s[position] for report in reports)
    return total


def _blame(job: Job, lost: TaskLostError, value: Any, origin: Origin) -> Report:
    step = next((step for step in job.steps if step.number == lost.stage), job.steps[0])
    reason = str(lost)
    if isinstance(step.fn, WithDeadline) and describe_exit(EXIT_STATUS) in reason:
        reason += f" It does so when native code outruns timeout={step.fn.seconds:g}."
    error = WorkerError(f"{reason}\nIt happened again when this was run by itself.")
    error.__cause__ = lost.__cause__
    return job.report([Failure(step.name, error, value, origin)])
