"""Checks that the state from each step, through JSON, gives the rest of the epoch."""

from collections.abc import Callable
from typing import Any

from asyncpipe.runtime.loader import Loader
from asyncpipe.verify.recording import Recording
from asyncpipe.verify.report import EXACT_RESUME, Scenario
from asyncpipe.verify.subject import Subject

WRONG_POSITION = {
    "reader": (
        "The reader must yield with each record the position after it, and start at the position "
        "that it is given. It must read again whatever else it needs, such as a header."
    ),
    "operator": (
        "The operator must yield with each item the cursor from which the next is made, and start "
        "at the cursor that it is given. Whatever it carries from item to item must be in that "
        "cursor, or be read again from it. That includes the draws of ap.rng()."
    ),
    "other": "A function or source depends on the items before, which a resume does not repeat.",
}

# To read every resume to its end is quadratic. So in an epoch of over 100 items the resumes share
# this many items, and only a few go on to the end.
RESUMED_ITEMS = 10_000
_LEAST_ITEMS_EACH = 8


def check_resumes(subject: Subject) -> None:
    first, second = subject.epochs
    require_states(subject, first)
    require_states(subject, second)
    every_step, few_steps = range(len(first.items) + 1), first.few_steps()
    is_short = len(first.items) ** 2 <= RESUMED_ITEMS
    if subject.ordered and not is_short:
        limit = max(_LEAST_ITEMS_EACH, RESUMED_ITEMS // len(first.items))
        with subject.loaders(memory=1) as loaders:  # No stage works ahead of the items wanted.
            for step in every_step:
                require_resume(subject, loaders, first, step, limit=limit)
    with subject.loaders() as loaders:
        for step in every_step if is_short else few_steps:
            next_epoch = second if step in few_steps else None
            require_resume(subject, loaders, first, step, next_epoch=next_epoch)
        require_resume(subject, loaders, second, len(second.items) // 2, " of epoch 1")


def require_resume(
    subject: Subject,
    loaders: Callable[[], Loader[Any]],
    epoch: Recording,
    step: int,
    where: str = "",
    limit: int | None = None,
    next_epoch: Recording | None = None,
) -> None:
    scenario = subject.scenario(
        EXACT_RESUME, f"after a resume at step {step}{where}", WRONG_POSITION
    )
    rest = subject.recording(limit, start=step, rank=epoch.rank, keeps_states=True)
    subject.require(scenario, epoch, rest.read(loader := loaders(), epoch.states[step]))
    require_states(subject, rest)
    if next_epoch is not None:
        subject.require(
            scenario.also("in the next epoch"), next_epoch, subject.recording().read(loader)
        )
    pairs = enumerate(zip(rest.states, epoch.states[step:], strict=False), step)
    if subject.ordered and (steps := [at for at, (ours, theirs) in pairs if ours != theirs]):
        require_second_resume(subject, loaders, scenario, epoch, rest, steps)


def require_second_resume(
    subject: Subject,
    loaders: Callable[[], Loader[Any]],
    scenario: Scenario,
    epoch: Recording,
    rest: Recording,
    steps: list[int],
) -> None:
    """At `steps`, a resumed run saved other states than the first run did. They must work too."""
    for step in sorted({steps[0], steps[len(steps) // 2]}):
        again = subject.recording(rest.limit, start=step, rank=epoch.rank)
        again.read(loaders(), rest.states[step - rest.start])
        subject.require(scenario.also(f"and another at step {step}"), epoch, again)


def require_states(subject: Subject, epoch: Recording) -> None:
    if (error := epoch.state_error) is not None:
        causes = {"other": "A position must be JSON data."}
        scenario = subject.scenario(EXACT_RESUME, "after which no state can be saved", causes)
        at = epoch.at(max(0, epoch.start + len(epoch.states) - 1))
        raise scenario.broken(at, f"got {type(error).__name__}: {error}") from error
