"""Runs a job on a pool that the user owns: any `concurrent.futures.Executor`."""

import os
import pickle
import sys
import threading
import traceback
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent import futures
from functools import cache, partial
from typing import Any, NamedTuple

from asyncpipe.bridge.pools.recovery import RecoveringPool, TaskLostError, TaskRequest, read_reply
from asyncpipe.bridge.shipping import global_settings, own_generators, variables
from asyncpipe.bridge.shipping.packing import RemoteJob
from asyncpipe.bridge.shipping.payload import Payload, load_failure
from asyncpipe.bridge.shipping.snapshot import Host
from asyncpipe.bridge.transport.serialization import dump_reply, joined, load_request
from asyncpipe.bridge.worker.seeding import WorkerSeeder
from asyncpipe.engine.mapping.steps import Job, Report, Task
from asyncpipe.engine.randomness import PassKey
from asyncpipe.errors import WorkerError

_KEPT_JOBS = 8
_SENT_WITH_EACH_TASK = 64 << 10  # A larger job goes only to a worker that lacks it.
_interpreter = uuid.uuid4().hex  # With the pid, it identifies this process among all hosts.


class Cluster(futures.Executor, ABC):
    """A pool that survives the death of its workers, and can store a value for all of them."""

    lost: tuple[type[Exception], ...]  # What a call raises if its worker has died.

    @abstractmethod
    def share(self, data: bytes) -> Any:
        """Store `data`, and return a reference that can take its place in `submit`'s arguments."""


def host_of(pool: object) -> Host:
    if isinstance(pool, Cluster):
        return "other"
    # Not imported here: that is slow, and fails once the main thread has ended.
    kind = getattr(sys.modules.get("concurrent.futures.process"), "ProcessPoolExecutor", ())
    return "same" if isinstance(pool, kind) else "unknown"


class ExternalPool(RecoveringPool):
    """One stage's use of the user's pool, for the life of a loader."""

    def __init__(self, pool: futures.Executor) -> None:
        self._pool = pool
        self.same_host = host_of(pool) == "same"
        self._name = uuid.uuid4().hex
        self._number = 0  # Rises whenever the payload changes.
        self._shared: tuple[object, Any] | None = None  # The payload's contents, and their pickle.
        self._lock = threading.Lock()

    def call(self, remote: RemoteJob) -> Callable[[PassKey, Task], Report]:
        if isinstance(self._pool, futures.ThreadPoolExecutor):
            return partial(self._result, remote.job, remote.job.run)
        return partial(self.run, remote)

    def close(self) -> None:
        self._shared = None  # The user shuts the pool down.

    def _send(self, request: TaskRequest) -> Report:
        number, data = self._share(request.remote.payload())
        caller, task = (_interpreter, os.getpid()), joined(request.body)
        serve = partial(self._result, request.remote.job, _serve, caller, self._name, number)
        is_large = type(data) is bytes and len(data) > _SENT_WITH_EACH_TASK
        reply = serve(None, request.key, task) if is_large else None
        return read_reply(*(reply or serve(data, request.key, task)))

    def _share(self, payload: Payload) -> tuple[int, Any]:
        # Not the environment: these workers keep their own.
        contents = payload.version, payload.job, payload.variables, payload.settings
        with self._lock:
            if (shared := self._shared) is None or shared[0] != contents:
                data: Any = pickle.dumps(contents)
                data = self._pool.share(data) if isinstance(self._pool, Cluster) else data
                shared = self._shared = contents, data
                self._number += 1
            return self._number, shared[1]

    def _result(self, job: Job, fn: Any, *args: Any) -> Any:
        pool = self._pool
        try:
            return pool.submit(fn, *args).result()
        except Exception as cause:
            if isinstance(pool, Cluster) and isinstance(cause, pool.lost):
                raise TaskLostError(f"The worker was lost: {cause}") from cause
            advice = ' executor="process" replaces workers that die.'
            error = WorkerError(
                f"The {type(pool).__name__} failed: {cause!r}."
                + advice * isinstance(cause, futures.BrokenExecutor)
            )
            error.stage = job.steps[0].name
            raise error from cause


class _LoadedJob(NamedTuple):
    number: int
    version: int
    job: Job
    variables: tuple[variables.VariableUpdate, ...]
    settings: global_settings.Values


_jobs: dict[str, _LoadedJob] = {}  # In a worker. Keeping a job keeps its `per_worker` values.
_seeder = cache(WorkerSeeder)


def _load(name: str, number: int, data: bytes) -> _LoadedJob:
    version, pickled, changes, settings = pickle.loads(data)
    old = _jobs.get(name)
    job = old.job if old and old.version == version else own_generators.load_watched(name, pickled)
    loaded = _jobs[name] = _LoadedJob(number, version, job, changes, settings)
    for other in list(_jobs)[:-_KEPT_JOBS]:
        _jobs.pop(other, None)
        own_generators.watch(other, [])
    return loaded


def _serve(
    caller: tuple[str, int], name: str, number: int, data: bytes | None, key: PassKey, task: bytes
) -> tuple[str | None, bytes] | None:
    """In a worker: the arguments for `read_reply`, or None to ask for `data`."""
    # Some executors run calls in the caller's own process, whose state must be left alone.
    is_remote = caller != (_interpreter, os.getpid())
    try:
        if (loaded := _jobs.get(name)) is None or loaded.number != number:
            if data is None:
                return None
            loaded = _load(name, number, data)
        if is_remote:  # For each task, since other loaders may share this worker.
            own_generators.before_task(with_others=True)
            variables.apply(loaded.variables)
            global_settings.apply(global_settings.changes(loaded.settings))
    except Exception as error:
        return load_failure(error), b""
    try:
        report = loaded.job.run(key, load_request(task), _seeder() if is_remote else None)
        return None, joined(dump_reply(report))
    except Exception:
        return f"The item or its result can't be pickled:\n{traceback.format_exc().rstrip()}", b""
