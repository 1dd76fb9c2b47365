"""In the parent: pickles a job and its variables into a `Payload`, once for each pass."""

import threading
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from itertools import count
from typing import Any, TypeAlias

from asyncpipe.bridge.analysis.names import imports_torch, module_name_of
from asyncpipe.bridge.analysis.reachability import Reachability
from asyncpipe.bridge.shipping import global_settings
from asyncpipe.bridge.shipping.handles import WithoutHandles
from asyncpipe.bridge.shipping.payload import Payload, worker_environment
from asyncpipe.bridge.shipping.snapshot import Host, Pickles, VariableTracker
from asyncpipe.bridge.transport import serialization
from asyncpipe.bridge.transport.primitives import NotSharedError
from asyncpipe.bridge.transport.references import References
from asyncpipe.bridge.transport.unpicklable import culprit
from asyncpipe.engine.concurrency.resources import Resource
from asyncpipe.engine.context import Context, current_pass
from asyncpipe.engine.items import T
from asyncpipe.engine.mapping.steps import Job
from asyncpipe.errors import WorkerError

Explain: TypeAlias = Callable[[T, Exception, bool, bool], Exception]

_versions = count()


class Packer(Resource):
    """One for each stage of a loader. It keeps the last pass's payload, to see what has changed."""

    def __init__(self, stage: str, host: Host) -> None:
        self.lock = threading.Lock()
        self._stage = stage
        self._same_host = host == "same"
        self._last: Payload | None = None
        self._variables = VariableTracker(host)
        self._closed = False

    def pack(self, job: T, pickles: Pickles, reuse_last: bool, explain: Explain[T]) -> Payload:
        """`explain` is given the job, why it can't be pickled, and whether it once could."""
        reach, modules, last = Reachability(), set[str](), self._last
        if self._closed:  # A task that started just before the close must not pickle a dataset.
            raise WorkerError("The loader is closed.")
        if reuse_last and last is not None:
            return last

        def visit(value: Any, by_value: bool) -> None:
            reach.add(value, by_value)
            modules.update([] if by_value else [module_name_of(value)])

        references = References() if self._same_host else None
        try:
            parts = serialization.RequestPickler(visit, references).request(job)
        except Exception as cause:
            try:
                if last is None:
                    raise
                parts = WithoutHandles(visit, references).request(job)
            except Exception:
                raise explain(job, cause, last is not None, self._same_host) from cause
        variables = self._variables.updates(reach, pickles)
        if last is not None and serialization.is_joined(last.job, parts):
            data, version = last.job, last.version
        else:
            data, version = serialization.joined(parts), next(_versions)
        settings, needs_torch = global_settings.current(), imports_torch(modules)
        settings = settings if self._same_host else global_settings.portable(settings)
        self._last = payload = Payload(
            self._stage, data, version, variables, worker_environment(), settings, needs_torch
        )
        return payload

    def close(self) -> None:
        self._closed = True
        self._last = None


class RemoteJob:
    """A job for one pass. The first thread that needs its payload packs it, for all workers."""

    def __init__(self, job: Job, pack: Callable[[], Payload], lock: "threading.Lock") -> None:
        self.job = job
        self._lock = lock
        # In the pass's context, which has NumPy's error state as the consumer set it.
        self._pack = partial(copy_context().run, partial(pack))
        self._payload: Payload | None = None

    def payload(self) -> Payload:
        if self._payload is None:
            with self._lock:
                self._payload = self._payload or self._pack()
        return self._payload


def remote_job(ctx: Context, stage: str, job: Job, *, host: Host = "same") -> RemoteJob:
    if (packed := ctx.payloads.get(stage)) is not None:
        return RemoteJob(job, lambda: packed, threading.Lock())
    packer = ctx.resources.get(f"job of {stage} for {host}", lambda: Packer(stage, host))
    # Kept on the pass's root context, since a pass may open a stage again, as to pad or repeat.
    root, reuse_last = current_pass.get(ctx), ctx.resources.epochs_overlap
    pack = partial(packer.pack, job, pickles_of(root, host), reuse_last, _not_picklable)
    return root.once(packer, lambda: RemoteJob(job, pack, packer.lock))


def pickles_of(root: Context, host: Host) -> Pickles:
    return root.once(("pickled variables", host == "same"), dict)


def _not_picklable(job: Job, cause: Exception, changed: bool, same_host: bool) -> WorkerError:
    failing = (step for step in job.steps if not serialization.can_pickle(step, same_host))
    step = next(failing, job.steps[0])
    found = culprit([("fn", step.fn)], partial(serialization.dump_request, same_host=same_host))
    way_out = 'use executor="thread"'
    if job.batched and step is job.steps[-1]:
        way_out = "put prefetch() before collate(), which keeps it in this process"
    remedy = "Create that object inside the function or with ap.per_worker, or"
    subject = "has changed since the last epoch, and now " * changed
    error = WorkerError(
        f"The function {subject}can't be pickled for a worker process: {found or f'{cause}.'} "
        f"{'Or' if isinstance(cause, NotSharedError) else remedy} {way_out}."
    )
    error.stage = step.name
    return error
