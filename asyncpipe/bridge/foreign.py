"""Running a job on a pool that is not ours: any `concurrent.futures.Executor`."""

import os
import pickle
import threading
import traceback
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent import futures
from functools import partial
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple

from asyncpipe.bridge.pools.recovery import Recovering
from asyncpipe.bridge.pools.worker_process import Sent, TaskLostError
from asyncpipe.bridge.seeding import GlobalSeeder
from asyncpipe.bridge.shipping import global_settings, variables
from asyncpipe.bridge.shipping.packing import Packed, Parcel
from asyncpipe.bridge.shipping.payload import why_not_loaded
from asyncpipe.bridge.shipping.snapshot import Host
from asyncpipe.bridge.transport.serialization import dump_reply, joined, load_reply, load_request
from asyncpipe.engine.mapping.steps import Job, Report, Task
from asyncpipe.engine.randomness import PassKey
from asyncpipe.errors import WorkerError

_KEPT_JOBS = 8
_SENT_WITH_EACH_TASK = 64 << 10  # A larger job goes only to a worker that lacks it.


class _Loaded(NamedTuple):
    number: int
    version: int
    job: Job
    variables: tuple[variables.Variable, ...]
    settings: global_settings.Values


_numbers = count()
_interpreter = uuid.uuid4().hex  # With the pid, it tells this process from any other, anywhere.
_jobs: dict[str, _Loaded] = {}  # In a worker, with what their `per_worker`s have built.
_seeders: list[GlobalSeeder] = []


class Cluster(futures.Executor, ABC):
    """A pool that outlives its workers, and can hold a value for all of them."""

    lost: tuple[type[Exception], ...]  # What a call raises whose worker has died.

    @abstractmethod
    def share(self, data: bytes) -> Any:
        """A stand-in for `data` among `submit`'s arguments."""


def host_of(pool: futures.Executor) -> Host:
    if isinstance(pool, Cluster):
        return "other"
    return "same" if isinstance(pool, futures.ProcessPoolExecutor) else "unknown"


class Foreign(Recovering):
    """One stage's use of a pool, for the life of a loader."""

    def __init__(self, pool: futures.Executor) -> None:
        self._pool = pool
        self.same_host = host_of(pool) == "same"
        self._name = uuid.uuid4().hex
        self._shared: tuple[Packed, int, Any] | None = None
        self._lock = threading.Lock()

    def call(self, parcel: Parcel) -> Callable[[PassKey, Task], Report]:
        if isinstance(self._pool, futures.ThreadPoolExecutor):
            return lambda key, task: self._result(parcel.job, parcel.job.run, key, task)
        return partial(self.run, parcel)

    def close(self) -> None:
        self._shared = None  # The pool is its owner's to shut down.

    def join(self, deadline: float) -> None:
        pass

    def _send(
        self, parcel: Parcel, key: PassKey, request: list[Any], on_trial: bool, sent: Sent
    ) -> Report:
        number, shared = self._share(parcel.packed())
        serve = partial(self._result, parcel.job, _serve, (_interpreter, os.getpid()), self._name)
        is_large = type(shared) is bytes and len(shared) > _SENT_WITH_EACH_TASK
        kind, reply = serve(number, None if is_large else shared, key, task := joined(request))
        if kind == "unknown":
            kind, reply = serve(number, shared, key, task)
        if kind == "no job":
            raise WorkerError(reply)
        if kind == "lost":
            raise TaskLostError(reply)
        try:
            report: Report = load_reply(reply, ())
        except Exception as error:
            raise TaskLostError(f"The result can't be unpickled: {error!r}") from error
        return report

    def _share(self, packed: Packed) -> tuple[int, Any]:
        with self._lock:
            shared = self._shared
            contents = packed.version, packed.job, packed.variables, packed.settings
            if shared is None or not _is_same(shared[0], packed):
                data: Any = pickle.dumps(contents)
                data = self._pool.share(data) if isinstance(self._pool, Cluster) else data
                shared = self._shared = packed, next(_numbers), data
            return shared[1:]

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


def _is_same(one: Packed, other: Packed) -> bool:
    contents = attrgetter("version", "variables", "settings")
    return one is other or contents(one) == contents(other)


def _load(name: str, number: int, data: bytes) -> _Loaded:
    version, pickled, changes, settings = pickle.loads(data)
    old = _jobs.get(name)
    job = old.job if old and old.version == version else load_request(pickled)
    loaded = _jobs[name] = _Loaded(number, version, job, changes, settings)
    for other in list(_jobs)[:-_KEPT_JOBS]:
        _jobs.pop(other, None)
    return loaded


def _serve(
    home: tuple[str, int], name: str, number: int, data: bytes | None, key: PassKey, request: bytes
) -> tuple[str, Any]:
    is_away = home != (_interpreter, os.getpid())  # The caller's own state is left alone.
    try:
        if (loaded := _jobs.get(name)) is None or loaded.number != number:
            if data is None:
                return "unknown", None
            loaded = _load(name, number, data)
        if is_away:  # For each task, since other loaders may share this worker.
            variables.apply(loaded.variables)
            global_settings.adopt(global_settings.changes(loaded.settings))
    except Exception as error:
        return "no job", str(why_not_loaded(error))
    seeder = None
    if is_away:
        _seeders[:] = _seeders or [GlobalSeeder()]
        seeder = _seeders[0]
    try:
        return "done", joined(dump_reply(loaded.job.run(key, load_request(request), seeder)))
    except Exception:
        return (
            "lost",
            f"The item or its result can't be pickled:\n{traceback.format_exc().rstrip()}",
        )
