"""Checks that a pipeline gives the same two epochs however it is run."""

import asyncio
import logging
import warnings
from typing import Any

from asyncpipe.runtime.background_loop import run
from asyncpipe.runtime.loader import Loader
from asyncpipe.verify import stages
from asyncpipe.verify.recording import Recording
from asyncpipe.verify.report import (
    EACH_SAMPLE_ONCE,
    GOOD_GUEST,
    SAME_OUTPUT,
    BrokenPromiseError,
    Causes,
)
from asyncpipe.verify.resume import require_resume
from asyncpipe.verify.snapshots import show, snapshot
from asyncpipe.verify.subject import Subject

_IMPURE = {
    "reader": "The reader reuses an object that it has yielded, or keeps something between calls.",
    "operator": (
        "The operator keeps something on `self` or in a global, which all runs share, reuses an "
        "object that it has yielded, or draws from a generator other than ap.rng()."
    ),
    "other": (
        "A function depends on more than its input: on the time, on earlier calls, on an object "
        "that it changes in place, or on a random generator other than ap.rng()."
    ),
}
_IMPURE_OR_MISPLACED = _IMPURE | {
    "other": f"{_IMPURE['other']} If it is not meant to run there, leave that out of executors=."
}
_REUSED = {"other": "An object is reused. Give a new one each time, such as `list(held)`."}
_WRONG_LENGTH = {"other": "A source's len() is not the number of its items."}
_STRAY_TASK = {"other": "Your code starts a task. Cancel it in a `finally` block."}
_CANCELLED_TASK_S = 1.0  # How long one may take to end.

logger = logging.getLogger("asyncpipe")


def check_repeatable(subject: Subject) -> None:
    """The first run must be sound in itself, and later runs must agree with it."""
    epoch = subject.epochs[0]
    for value, item in zip(epoch.values, epoch.items, strict=True):
        if (now := snapshot(value)) != item.value:
            scenario = subject.scenario(
                SAME_OUTPUT, "which changed after it was delivered", _REUSED
            )
            raise scenario.broken(item, f"it was: {show(item.value)}", f"it is:  {show(now)}")
    require_length(subject, epoch, "on one rank")
    with subject.pipe.loader(**subject.loader_options) as loader:
        _require_epochs(subject, loader, "in a second run")
    # With little look-ahead, an object that is reused is seen before its last change.
    options: dict[str, Any] = subject.loader_options | {"memory": 1}
    with subject.copy().loader(**options) as loader:
        _require_epochs(subject, loader, "in a copy that runs with memory=1")


def require_length(subject: Subject, epoch: Recording, description: str) -> None:
    if epoch.length is not None and epoch.length != (count := len(epoch.items)):
        raise subject.scenario(EACH_SAMPLE_ONCE, description, _WRONG_LENGTH).broken(
            epoch.at(min(count, epoch.length)), f"len(loader) is {epoch.length}, but {count} came"
        )


def check_async_for(subject: Subject) -> None:
    reference = subject.epochs[0]
    scenario = subject.scenario(SAME_OUTPUT, "under `async for`", _IMPURE)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", stages.SLOW_CALLS)  # The user may never use `async for`.
        # On a loop of its own, since the caller's may be running.
        subject.require(scenario, reference, run(_read_async(subject)))


async def _read_async(subject: Subject) -> Recording:
    before = asyncio.all_tasks()
    async with subject.copy().loader(**subject.loader_options) as loader:
        epoch = await subject.recording().read_async(loader)
        await subject.recording(limit=1).read_async(loader)
    if tasks := asyncio.all_tasks() - before:
        _, tasks = await asyncio.wait(tasks, timeout=_CANCELLED_TASK_S)
    if names := sorted(getattr(task.get_coro(), "__qualname__", "a task") for task in tasks):
        scenario = subject.scenario(GOOD_GUEST, "after a whole pass and a `break`", _STRAY_TASK)
        raise scenario.broken(None, f"still running: {', '.join(names)}")
    return epoch


def check_executor(subject: Subject, executor: str, resume: bool) -> None:
    subject.epochs  # noqa: B018  Run before the warning becomes an error.
    with warnings.catch_warnings():
        warnings.filterwarnings("error", stages.GLOBAL_DRAWS)
        while subject.movable(executor) and not _runs_on(subject, executor, resume):
            pass
    # `debug` runs every function inline, so none may have been found to need a worker.
    if executor == "inline" and all(where != executor for _, where in subject.pinned):
        options: dict[str, Any] = subject.loader_options | {"debug": True}
        with subject.copy().loader(**options) as loader:
            _require_epochs(subject, loader, "with debug=True")


def _runs_on(subject: Subject, executor: str, resume: bool) -> bool:
    """False if a stage turns out not to run there. It is then pinned to its own executor."""
    description = f'with executor="{executor}"'
    with subject.on(executor).loader(**subject.loader_options) as loader:
        try:
            _require_epochs(subject, loader, description, _IMPURE_OR_MISPLACED)
        except BrokenPromiseError as error:
            name = getattr(cause := error.__cause__, "stage", "")
            if not stages.is_misplaced(cause) or name not in subject.movable(executor):
                raise
            logger.warning("check_pipeline() does not check '%s' %s. %s", name, description, cause)
            subject.pinned.add((name, executor))
            return False
        for step in subject.epochs[0].few_steps() if resume else ():
            require_resume(subject, lambda: loader, subject.epochs[0], step, f" {description}")
    return True


def _require_epochs(
    subject: Subject, loader: Loader[Any], description: str, causes: Causes = _IMPURE
) -> None:
    for epoch, which in zip(subject.epochs, ("", ", in epoch 1"), strict=True):
        scenario = subject.scenario(SAME_OUTPUT, description + which, causes)
        subject.require(scenario, epoch, subject.recording().read(loader))
