"""What a worker is told before its first task, and again before its first of each later pass."""

import os
import sys
import traceback
from contextlib import suppress
from typing import NamedTuple

from asyncpipe.bridge import variables
from asyncpipe.bridge.serialization import load_request
from asyncpipe.engine.steps import Job


class Surroundings(NamedTuple):
    argv: list[str]
    path: list[str]
    folder: str
    environment: dict[str, str]


class NotLoaded(str):
    """The traceback that stands in for a job."""


_adopted: list[Surroundings] = []


class Update(NamedTuple):
    slot: int
    stage: str  # A worker may serve many.
    surroundings: Surroundings
    variables: list[variables.Variable]

    def apply(self, jobs: dict[str, Job | NotLoaded], pickled: bytes) -> None:
        """`pickled` is empty if the job has not changed."""
        _adopt(self.surroundings)
        try:
            if pickled:
                jobs[self.stage] = load_request(pickled)
            variables.apply(self.variables)
        except Exception:
            jobs[self.stage] = NotLoaded(traceback.format_exc())


def _adopt(new: Surroundings) -> None:
    """Only what the parent has changed, since the user's modules may have set things here too."""
    old = _adopted[0] if _adopted else Surroundings([], [], "", dict(os.environ))
    _adopted[:] = [new]
    if new.argv != old.argv:
        sys.argv = list(new.argv)
    if new.path != old.path:
        own = [entry for entry in sys.path if entry not in old.path] if old.path else []
        sys.path[:] = dict.fromkeys([*new.path, *own])
        sys.path_importer_cache.clear()  # `invalidate_caches` would import dozens of modules.
    if new.folder != old.folder:
        with suppress(OSError):
            os.chdir(new.folder)
    for name in old.environment.keys() - new.environment.keys():
        os.environ.pop(name, None)
    os.environ.update(new.environment.items() - old.environment.items())
