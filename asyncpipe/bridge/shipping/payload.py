"""What a worker is told before its first task, and again before its first of each later pass."""

import os
import sys
import traceback
from contextlib import suppress
from typing import NamedTuple

from asyncpipe.bridge.mappings import FileGoneError
from asyncpipe.bridge.shipping import global_settings, variables
from asyncpipe.bridge.transport.serialization import load_request
from asyncpipe.engine.mapping.steps import Job

_CANNOT_LOAD = (
    "A worker process could not load the function. Modules that it uses must be importable from "
    "sys.path, and a helper under a decorator such as lru_cache must be in such a module, not in "
    "the script."
)


class Surroundings(NamedTuple):
    argv: list[str]
    path: list[str]
    folder: str
    environment: dict[str, str]


class NotLoaded(str):
    """The message that stands in for a job."""


def why_not_loaded(error: Exception) -> NotLoaded:
    if isinstance(error, FileGoneError):
        return NotLoaded(error)
    return NotLoaded(f"{_CANNOT_LOAD}\n{''.join(traceback.format_exception(error)).rstrip()}")


_adopted: list[Surroundings] = []


class Update(NamedTuple):
    stage: str  # A worker may serve many.
    surroundings: Surroundings
    settings: global_settings.Values
    variables: list[variables.Variable]

    def apply(self, jobs: dict[str, Job | NotLoaded], pickled: bytes) -> None:
        """`pickled` is empty if the job has not changed."""
        _adopt(self.surroundings)
        try:
            global_settings.adopt(changes := global_settings.changes(self.settings))
            if pickled:
                jobs[self.stage] = load_request(pickled)
            variables.apply(self.variables)
            global_settings.adopt(changes)  # The script may have overridden what a module sets.
        except Exception as error:
            jobs[self.stage] = why_not_loaded(error)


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
