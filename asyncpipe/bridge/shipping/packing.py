"""A job as it stands at the start of a pass, packed for workers."""

import threading
from collections.abc import Callable
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

from asyncpipe.bridge.analysis.reachability import Reach
from asyncpipe.bridge.shipping import global_settings
from asyncpipe.bridge.shipping.handles import WithoutHandles
from asyncpipe.bridge.shipping.payload import Surroundings
from asyncpipe.bridge.shipping.snapshot import Host, Pickles, Snapshots
from asyncpipe.bridge.shipping.variables import Variable
from asyncpipe.bridge.template import surroundings
from asyncpipe.bridge.transport.primitives import NotSharedError
from asyncpipe.bridge.transport.references import References
from asyncpipe.bridge.transport.serialization import (
    RequestPickler,
    can_pickle,
    dump_request,
    home_of,
    imports_torch,
    is_joined,
    joined,
)
from asyncpipe.bridge.transport.unpicklable import culprit
from asyncpipe.engine.context import Context, current_pass
from asyncpipe.engine.mapping.steps import Job
from asyncpipe.errors import WorkerError

_versions = count()


@dataclass(frozen=True)
class Packed:
    stage: str
    job: bytes
    version: int  # Of the job. A worker loads it again only if this differs.
    variables: tuple[Variable, ...]
    surroundings: Surroundings
    settings: global_settings.Values
    needs_torch: bool


class Packer:
    """One stage's, for the life of a loader. It tells what has changed since the last pass."""

    def __init__(self, stage: str, host: Host) -> None:
        self._stage = stage
        self._same_host = host == "same"
        self.lock = threading.Lock()
        self.last: Packed | None = None
        self._snapshots = Snapshots(host)
        self._closed = False

    def pack(self, job: Job, pickles: Pickles) -> Packed:
        reach, modules, last = Reach(), set[str](), self.last
        if self._closed:  # A task that was just setting out must not pickle a dataset for nothing.
            raise WorkerError("The loader is closed.")

        def met(value: Any, by_value: bool) -> None:
            reach.add(value, by_value)
            modules.update([] if by_value else [home_of(value)])

        references = References() if self._same_host else None
        try:
            parts = RequestPickler(met, references).request(job)
        except Exception as cause:
            try:
                if last is None:
                    raise
                parts = WithoutHandles(met, references).request(job)
            except Exception:
                raise _not_picklable(job, cause, last is not None, self._same_host) from cause
        variables = self._snapshots.take(reach, pickles)
        if last is not None and is_joined(last.job, parts):
            data, version = last.job, last.version
        else:
            data, version = joined(parts), next(_versions)
        settings, needs_torch = global_settings.current(), imports_torch(modules)
        settings = settings if self._same_host else global_settings.portable(settings)
        self.last = packed = Packed(
            self._stage, data, version, variables, surroundings(), settings, needs_torch
        )
        return packed

    def close(self) -> None:
        self._closed = True
        self.last = None

    def join(self, deadline: float) -> None:
        pass


class Parcel:
    """Packed by the first thread that needs it, so that all of a pass's workers get the same."""

    def __init__(self, job: Job, pack: Callable[[], Packed]) -> None:
        self.job = job
        self._pack = pack
        self._packed: Packed | None = None
        self._lock = threading.Lock()

    def packed(self) -> Packed:
        if self._packed is None:
            with self._lock:
                self._packed = self._packed or self._pack()
        return self._packed


def parcel_for(ctx: Context, stage: str, job: Job, *, host: Host = "same") -> Parcel:
    packer = ctx.resources.get(f"job of {stage}", lambda: Packer(stage, host))
    # The pass's own context, since a stage may be opened again, as for padding or another lap.
    once, keep = current_pass.get(ctx).once, ctx.resources.epochs_overlap
    pickles: Pickles = once(("pickled variables", host == "same"), dict)

    def pack() -> Packed:
        with packer.lock:
            return (packer.last if keep else None) or packer.pack(job, pickles)

    # In the pass's context, which has NumPy's error state as the consumer set it.
    return once(packer, lambda: Parcel(job, partial(copy_context().run, pack)))


def _not_picklable(job: Job, cause: Exception, changed: bool, same_host: bool) -> WorkerError:
    step = next((step for step in job.steps if not can_pickle(step, same_host)), job.steps[0])
    found = culprit([("fn", step.fn)], partial(dump_request, same_host=same_host))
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
