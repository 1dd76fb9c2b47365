"""What every pool of processes does about a task that was lost with its worker."""

from abc import ABC, abstractmethod
from typing import Any

from asyncpipe.bridge.deadline import EXIT_STATUS, WithDeadline
from asyncpipe.bridge.process import TaskLostError
from asyncpipe.bridge.serialization import dump_request, joined
from asyncpipe.bridge.template import describe_exit
from asyncpipe.engine.items import Origin
from asyncpipe.engine.randomness import PassKey
from asyncpipe.engine.steps import Failure, Job, Report, Task
from asyncpipe.errors import WorkerError


class Recovering(ABC):
    """`run` blocks, and may be called from many threads."""

    @abstractmethod
    def _send(self, job: Job, key: PassKey, request: list[Any], on_trial: bool) -> Report:
        """Run one pickled task, or raise `TaskLostError`."""

    def run(self, job: Job, key: PassKey, task: Task) -> Report:
        try:
            try:
                return self._call(job, key, task)
            except TaskLostError:
                return self._rerun(job, key, task)
        except WorkerError as error:
            error.stage = error.stage or job.steps[0].name
            raise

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
        return self._send(job, key, request, on_trial)


def _blame(job: Job, lost: TaskLostError, value: Any, origin: Origin) -> Report:
    step = next((step for step in job.steps if step.number == lost.stage), job.steps[0])
    reason = str(lost)
    if isinstance(step.fn, WithDeadline) and describe_exit(EXIT_STATUS) in reason:
        reason += f" It does so when native code outruns timeout={step.fn.seconds:g}."
    error = WorkerError(f"{reason}\nIt happened again when this was run by itself.")
    error.__cause__ = lost.__cause__
    return job.report([Failure(step.name, error, value, origin)])


def pickled(job: Job, modules: set[str] | None = None) -> bytes:
    """A copy, so that a later worker gets what the others got."""
    try:
        return joined(dump_request(job, modules))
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
