"""Running a job on a pool that is not ours: any `concurrent.futures.Executor`."""

import os
import threading
import traceback
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent import futures
from functools import partial
from typing import Any

from asyncpipe.bridge.process import CANNOT_LOAD, TaskLostError
from asyncpipe.bridge.recovery import Recovering, pickled
from asyncpipe.bridge.seeding import GlobalSeeder
from asyncpipe.bridge.serialization import dump_reply, joined, load_reply, load_request
from asyncpipe.engine.randomness import PassKey
from asyncpipe.engine.steps import Job, Report, Task
from asyncpipe.errors import WorkerError

_KEPT_JOBS = 8

_interpreter = uuid.uuid4().hex  # With the pid, it tells this process from any other, anywhere.
_jobs: dict[str, Job] = {}  # In a worker, with what their `per_worker`s have built.
_seeders: list[GlobalSeeder] = []


class Cluster(futures.Executor, ABC):
    """A pool that outlives its workers, and can hold a value for all of them."""

    lost: tuple[type[Exception], ...]  # What a call raises whose worker has died.

    @abstractmethod
    def share(self, data: bytes) -> Any:
        """A stand-in for `data` among `submit`'s arguments."""


class Foreign(Recovering):
    """One stage's use of a pool, for the life of a loader."""

    def __init__(self, pool: futures.Executor) -> None:
        self._pool = pool
        self._name = uuid.uuid4().hex
        self._shared: Any = None
        self._lock = threading.Lock()

    def call(self, job: Job) -> Callable[[PassKey, Task], Report]:
        if isinstance(self._pool, futures.ThreadPoolExecutor):
            return lambda key, task: self._result(job, job.run, key, task)
        return partial(self.run, job)

    def close(self) -> None:
        self._shared = None  # The pool is its owner's to shut down.

    def join(self, deadline: float) -> None:
        pass

    def _send(self, job: Job, key: PassKey, request: list[Any], on_trial: bool) -> Report:
        with self._lock:
            if (shared := self._shared) is None:
                shared = pickled(job)
                if isinstance(self._pool, Cluster):
                    shared = self._pool.share(shared)
                self._shared = shared
        home = _interpreter, os.getpid()
        kind, reply = self._result(job, _serve, home, self._name, shared, key, joined(request))
        if kind == "no job":
            raise WorkerError(f"{CANNOT_LOAD}\n{reply}")
        if kind == "lost":
            raise TaskLostError(reply)
        try:
            report: Report = load_reply(reply, ())
        except Exception as error:
            raise TaskLostError(f"The result can't be unpickled: {error!r}") from error
        return report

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


def _serve(
    home: tuple[str, int], name: str, job: bytes, key: PassKey, request: bytes
) -> tuple[str, Any]:
    try:
        if (loaded := _jobs.get(name)) is None:
            loaded = _jobs[name] = load_request(job)
            for old in list(_jobs)[:-_KEPT_JOBS]:
                _jobs.pop(old, None)
    except Exception:
        return "no job", traceback.format_exc().rstrip()
    seeder = None
    if home != (_interpreter, os.getpid()):  # The caller's own generators are left alone.
        _seeders[:] = _seeders or [GlobalSeeder()]
        seeder = _seeders[0]
    try:
        return "done", joined(dump_reply(loaded.run(key, load_request(request), seeder)))
    except Exception:
        return (
            "lost",
            f"The item or its result can't be pickled:\n{traceback.format_exc().rstrip()}",
        )
