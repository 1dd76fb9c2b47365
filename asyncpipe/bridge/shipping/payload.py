"""What a worker is sent before its first task of each pass, and how it applies that."""

import os
import sys
import traceback
from contextlib import suppress
from typing import NamedTuple

from asyncpipe.bridge.shipping import global_settings, variables
from asyncpipe.bridge.shipping.own_generators import load_watched
from asyncpipe.bridge.transport.mappings import FileGoneError
from asyncpipe.engine.mapping.steps import Job

ONE_MATH_THREAD = {
    f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "RAYON")
} | {"VECLIB_MAXIMUM_THREADS": "1"}
# Without these, glibc hands a decoder's buffers back to the kernel after every image.
_KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    "MALLOC_TOP_PAD_": str(16 << 20),
}
_CANNOT_LOAD = (
    "A worker process could not load the function. Modules that it uses must be importable from "
    "sys.path, and a helper under a decorator such as lru_cache must be in such a module, not in "
    "the script."
)


class Environment(NamedTuple):
    argv: list[str]
    path: list[str]
    cwd: str
    environ: dict[str, str]


def worker_environment() -> Environment:
    """In the parent: what a worker would inherit if it were started now."""
    cwd = "."
    with suppress(OSError):  # The folder has been removed.
        cwd = os.getcwd()
    environ = {**_KEEP_FREED_MEMORY, **os.environ, **ONE_MATH_THREAD}
    return Environment(list(sys.argv), list(map(str, sys.path)), cwd, environ)


class LoadFailure(str):
    """Why a job could not be loaded. A worker keeps it in the job's place, to answer tasks with."""


def load_failure(error: Exception) -> LoadFailure:
    if isinstance(error, FileGoneError):
        return LoadFailure(error)
    return LoadFailure(f"{_CANNOT_LOAD}\n{''.join(traceback.format_exception(error)).rstrip()}")


class Payload(NamedTuple):
    stage: str  # One worker may serve many stages.
    job: bytes
    version: int  # Of the job. A worker loads it again only if this differs.
    variables: tuple[variables.VariableUpdate, ...]
    environment: Environment
    settings: global_settings.Values
    needs_torch: bool

    def apply(self, jobs: dict[str, Job | LoadFailure], job: bytes) -> None:
        """In a worker. `job` is sent separately to save a copy, and is empty if unchanged."""
        _apply_environment(self.environment)
        try:
            global_settings.apply(changes := global_settings.changes(self.settings))
            if job:
                jobs[self.stage] = load_watched(self.stage, job)
            variables.apply(self.variables)
            global_settings.apply(changes)  # Again: the script's values override an import's.
        except Exception as error:
            jobs[self.stage] = load_failure(error)


_applied: Environment | None = None


def _apply_environment(new: Environment) -> None:
    """Apply only what the parent has changed, to keep what the user's modules have set here."""
    global _applied
    old, _applied = _applied or Environment([], [], "", dict(os.environ)), new
    if new.argv != old.argv:
        sys.argv = list(new.argv)
    if new.path != old.path:
        own = [entry for entry in sys.path if entry not in old.path] if old.path else []
        sys.path[:] = dict.fromkeys([*new.path, *own])
        sys.path_importer_cache.clear()  # `invalidate_caches` would import dozens of modules.
    if new.cwd != old.cwd:
        with suppress(OSError):
            os.chdir(new.cwd)
    for name in old.environ.keys() - new.environ.keys():
        os.environ.pop(name, None)
    os.environ.update(new.environ.items() - old.environ.items())
